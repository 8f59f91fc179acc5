"""Converts a trace to an ONNX file, and loads that file in onnxruntime."""

import re
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from onnxscript import opset20 as op

from qconvert.errors import BadFile, CheckFailed, Unsupported, summary
from qconvert.export.encodings import as_metadata
from qconvert.export.example import unique_name
from qconvert.export.failures import OTHER_PARTS, reraise_own_bug, root_cause
from qconvert.export.input_checks import CHECKED
from qconvert.export.layer_outputs import MARK
from qconvert.export.onnx import retracing
from qconvert.export.onnx.biases import round_biases
from qconvert.export.onnx.lowering import OPSET, TRANSLATIONS
from qconvert.export.onnx.opsets import in_opset
from qconvert.export.onnx.runner import OnnxFile
from qconvert.export.onnx.saturation import (
    WEIGHT_AND_ZERO_POINT,
    choose_weights_by_cpu,
    has_int8_weight,
    keep_float_layers_float,
    saturating_nodes,
)
from qconvert.export.target import Request, Written
from qconvert.export.tracing import Trace
from qconvert.formats.pt2.program import LAYER_OUTPUT

LARGEST_WEIGHTS = 2**31 - 2**26  # a protobuf is limited to 2 GiB, including the graph
COMPRESSED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT16)
LAYER_NODES = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "Gather")
SATURATES = (
    "on an x86 CPU without VNNI, onnxruntime's int8 products can saturate in this file. "
    "Leave out --weights int8 for one that is right there too."
)


def write(request: Request) -> Written:
    model = convert(request.trace)
    keep_float_layers_float(model.graph)
    weights, opset = request.options.weights, request.options.opset or OPSET
    if opset < OPSET:
        round_biases(model.graph)
    if weights == "uint8":
        store_weights(model, unsigned=True)
    if weights is None:
        choose_weights_by_cpu(model)
    can_saturate = weights == "int8" and bool(saturating_nodes(model.graph))
    save(in_opset(model, opset), request.path)
    file = load(request.path)
    if not can_saturate:
        return Written(file)
    # The self-check gets a copy that cannot saturate, or its verdict would depend on this CPU.
    choose_weights_by_cpu(model)
    folder = tempfile.TemporaryDirectory()
    save(in_opset(model, opset), checked := Path(folder.name, request.path.name))
    weakref.finalize(file := load(checked), folder.cleanup)
    return Written(file, SATURATES)


def write_as_traced(request: Request) -> Written:
    """For a float network, which has no integer products that could saturate."""
    save(in_opset(convert(request.trace), request.options.opset), request.path)
    return Written(load(request.path))


def convert(trace: Trace) -> ir.Model:
    try:
        exported = torch.onnx.export(
            retracing.decomposed_only_if_needed(trace.program),
            input_names=trace.inputs,
            output_names=trace.outputs,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS | retracing.TRANSLATIONS | {MARK: _mark, CHECKED: _checked},
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except Exception as error:
        reraise_own_bug(error, has_symbols=True)
        reason = summary(root_cause(error))
        raise Unsupported(f"it cannot be converted to ONNX ({reason})", f"Try a .pt2. {OTHER_PARTS}") from error
    assert exported is not None
    model = exported.model
    model.metadata_props.update(as_metadata(trace.encodings))
    owners = _name_constants(model.graph, trace.labels)
    last_layers = _name_layer_outputs(model.graph)
    _simplify(model)
    _vectors_as_matrices(model.graph)
    store_weights(model, unsigned=False)
    _name_layers(model.graph, owners)
    _name_axes(model.graph)
    for place, name in last_layers.items():
        model.graph.outputs[place].doc_string = name
    return model


def store_weights(model: ir.Model, unsigned: bool) -> None:
    """Gives each int8 weight a zero point of its own, and with `unsigned` moves both to uint8.

    `_simplify` merges equal constants, but onnxruntime's x64quantprecision option fails on a shared zero point.
    """
    made: dict[tuple[ir.Value, str], ir.Value] = {}
    for node in model.graph.all_nodes():
        if has_int8_weight(node):
            places = WEIGHT_AND_ZERO_POINT[node.op_type]
            operands: list[Any] = [node.inputs[place] for place in places]
            for place, operand, suffix in zip(places, operands, ("", "_zero_point"), strict=True):
                key = operand, f"{operands[0].name}{suffix}"
                if key not in made:
                    values = operand.const_value.numpy()
                    values = np.asarray(values.view(np.uint8) ^ 128) if unsigned else values
                    made[key] = ir.val(key[1], const_value=ir.tensor(values))
                node.replace_input_with(place, made[key])
    common.RemoveUnusedNodesPass()(model)
    for (_, name), value in made.items():
        value.name = unique_name(name, model.graph.initializers)
        model.graph.register_initializer(value)


def save(model: ir.Model, path: Path) -> None:
    _strip_metadata(model)
    # A runtime refuses a newer IR version than it knows, whatever the file uses of it.
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if size > LARGEST_WEIGHTS else None)


def load(path: Path) -> OnnxFile:
    try:
        onnx.checker.check_model(path)
        return OnnxFile(path)
    except (onnx.checker.ValidationError, BadFile) as error:
        reason = summary(error.__cause__ or error)
        raise CheckFailed(f"the exported ONNX file does not load ({reason})", "Try a .pt2.") from error


def _mark(x: Any, name: str) -> Any:
    copy: Any = op.Identity(x)
    copy.producer().metadata_props[LAYER_OUTPUT] = name
    return copy


def _checked(x: Any, condition: Any, message: str) -> Any:
    """ONNX has no assertion, so this reads out of bounds, in a node whose name is the message.

    A runtime that gives 0 for such a read still passes `x` on.
    """
    zeros: Any = op.Constant(value_ints=[0])
    index: Any = op.Cast(op.Not(condition), to=ir.DataType.INT64)
    zero: Any = op.Gather(zeros, index)
    zero.producer().name = message
    return op.Gather(op.Unsqueeze(x, zeros), zero)


def _name_layer_outputs(graph: ir.Graph) -> dict[int, str]:
    """Names each layer's output. Graph outputs keep their own names, so for those it returns the layer's, by index."""
    outputs = {}
    for node in [node for node in graph if LAYER_OUTPUT in node.metadata_props]:
        (source,), (copy,), name = node.inputs, node.outputs, node.metadata_props[LAYER_OUTPUT]
        if copy.is_graph_output():
            outputs[list(graph.outputs).index(copy)] = name
        elif source and source.producer() and not source.is_graph_output():
            source.name = name
    return outputs


def _simplify(model: ir.Model) -> None:
    """onnxscript's optimizer without its rewriting rules, which break a graph that clips one tensor in two ways."""
    ir.passes.Sequential(common.InlinePass(), common.IdentityEliminationPass(), common.RemoveUnusedNodesPass())(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
    )(model)


def _vectors_as_matrices(graph: ir.Graph) -> None:
    """onnxruntime fuses a transposition into the MatMul after it, wrongly if the other operand is a vector.

    So a vector on the left becomes a row, and one on the right a column. All of torch's products export as MatMul.
    """
    for node in [node for node in graph.all_nodes() if node.op_type == "MatMul"]:
        owner, added_axes = node.graph, []
        assert owner is not None
        for place, (operand, axis) in enumerate(zip(node.inputs, (-2, -1), strict=True)):
            if operand is not None and operand.shape is not None and len(operand.shape) == 1:
                nodes = _along_axes("Unsqueeze", operand, [axis])
                owner.insert_before(node, nodes)
                node.replace_input_with(place, nodes[-1].outputs[0])
                added_axes.append(axis)
        if added_axes:
            product = ir.node("MatMul", node.inputs)
            nodes = [product, *_along_axes("Squeeze", product.outputs[0], added_axes)]
            ir.convenience.replace_nodes_and_values(owner, node, [node], nodes, node.outputs, nodes[-1].outputs)


def _along_axes(op_type: str, value: ir.Value, axes: list[int]) -> list[ir.Node]:
    constant = ir.node("Constant", [], {"value_ints": axes})
    return [constant, ir.node(op_type, [value, constant.outputs[0]])]


def _should_fold(node: ir.Node) -> bool | None:
    """Stops constant folding from turning a small int8, uint8 or float16 weight into float32."""
    source = node.inputs[0] if node.op_type in ("Cast", "DequantizeLinear") else None
    return False if source is not None and source.dtype in COMPRESSED else None


def _name_constants(graph: ir.Graph, names: dict[str, tuple[str, str]]) -> dict[str, str]:
    """Rename initializers to LAYER.ROLE. Returns the layer of each weight, by the weight's new name."""
    owners = {}
    for target, (layer, role) in names.items():
        if target in graph.initializers:
            name = unique_name(f"{layer or 'model'}.{role}".encode(errors="replace").decode(), graph.initializers)
            graph.initializers[target].name = name
            if layer and role == "weight":
                owners[name] = name.rpartition(".")[0]
    return owners


def _name_layers(graph: ir.Graph, owners: dict[str, str]) -> None:
    taken = {node.name or "" for node in graph.all_nodes()}
    for node in graph.all_nodes():
        layers = (owners.get(_origin(value)) for value in node.inputs[:2] if value is not None)
        if node.op_type in LAYER_NODES and (layer := next(filter(None, layers), None)):
            node.name = unique_name(layer, taken)
            taken.add(node.name)


def _origin(value: ir.Value) -> str:
    producer = value.producer()
    if producer and producer.op_type in ("DequantizeLinear", "Cast", "Transpose") and producer.inputs[0] is not None:
        return _origin(producer.inputs[0])
    return value.name or ""


def _name_axes(graph: ir.Graph) -> None:
    """Torch's symbols s0, s1 become `x_axis0`, after the first input that has them."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        for index, size in enumerate(value.shape or ()):
            if not isinstance(size, int) and (size.value or "").isidentifier():
                names.setdefault(str(size.value), f"{value.name}_axis{index}")

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    for value in _values(graph):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))


def _values(graph: ir.Graph) -> list[ir.Value]:
    inputs = [value for each in (graph, *graph.subgraphs()) for value in (*each.inputs, *each.initializers.values())]
    return [*inputs, *(value for node in graph.all_nodes() for value in node.outputs)]


def _strip_metadata(model: ir.Model) -> None:
    """Remove torch's metadata, whose stack traces contain paths on this machine."""
    common.ClearMetadataAndDocStringPass()(model)
    common.NameFixPass()(model)
    for value in _values(model.graph):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "qconvert", None
