"""An ONNX file in the form that TensorRT's explicit quantization takes: int8, with every zero point 0."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import ClassVar

import onnx_ir as ir
from onnx_ir.passes import common

from qconvert.agreement import compare
from qconvert.errors import BadFile, BadInput, CheckFailed, Unsupported
from qconvert.export.onnx import writer as onnx_writer
from qconvert.export.onnx.opsets import in_opset
from qconvert.export.onnx.runner import OnnxFile
from qconvert.export.onnx.tensorrt import rules, symmetric
from qconvert.export.onnx.tensorrt.symmetric import Activation
from qconvert.export.target import Request, Written
from qconvert.model.arrays import Array

WITHOUT_TARGET = "Export without --target, and run that file in onnxruntime. Or export a part, with --module."
COARSER = 1.01  # a scale that grows by less is not reported


class Unfused(OnnxFile):
    """Runs each node as it is written. On an x86 CPU without VNNI, onnxruntime's fused int8 kernels saturate."""

    settings: ClassVar[dict[str, str]] = {"session.disable_quant_qdq": "1"}


def write(request: Request) -> Written:
    model = onnx_writer.convert(request.trace)
    if lacking := rules.unsupported(model.graph):
        raise Unsupported(f"TensorRT does not support {' or '.join(lacking)}, which it needs", WITHOUT_TARGET)
    before, codes = _run_showing_codes(model, request.inputs)
    activations = symmetric.activations_of(model.graph, codes)
    symmetric.move_activations(model.graph, activations)
    weight_factors = symmetric.move_weights(model.graph)
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
    if fault := next(rules.quantization_faults(model.graph), None):
        raise CheckFailed(f"the export breaks a rule of TensorRT: {fault}", WITHOUT_TARGET)
    onnx_writer.save(in_opset(model, request.options.opset), request.path)
    onnx_writer.load(request.path)
    file = Unfused(request.path)
    notes = [*_scale_notes(activations, weight_factors), *_float_layer_notes(model.graph)]
    if before and (activations or weight_factors) and not (cost := compare(file.run(request.inputs), before)).mismatch:
        notes.append(
            f"on the example, symmetric scales move the outputs by {cost.mean_error:.2%} of their range on average, "
            f"and by {cost.worst_error:.2%} at worst"
        )
    return Written(
        file, notes=[*notes, "checked against TensorRT's documented rules and run in onnxruntime, not in TensorRT"]
    )


def _run_showing_codes(model: ir.Model, inputs: list[Array]) -> tuple[list[Array], dict[ir.Node, Array]]:
    """The outputs, and the result of each QuantizeLinear outside branches."""
    nodes, count = [node for node in model.graph if node.op_type == "QuantizeLinear"], len(model.graph.outputs)
    model.graph.outputs.extend(node.outputs[0] for node in nodes)
    with tempfile.TemporaryDirectory() as folder:
        onnx_writer.save(model, path := Path(folder, "model.onnx"))
        for _ in nodes:
            model.graph.outputs.pop()
        try:
            results = Unfused(path).run(inputs)
        except (BadFile, BadInput):
            return [], {}  # the checks of the written file report it
    return results[:count], dict(zip(nodes, results[count:], strict=True))


def _scale_notes(activations: list[Activation], weight_factors: list[float]) -> Iterator[str]:
    for kind, factors in (
        ("activations", [each.factor for each in activations]),
        ("changed weights", weight_factors),
    ):
        if coarser := [factor for factor in factors if factor > COARSER]:
            yield (
                f"symmetric scales give {len(coarser)} of {len(factors)} {kind} coarser steps: "
                f"{median(coarser):.2f} times in the median, and {max(coarser):.2f} times at most"
            )
        elif factors:
            yield f"symmetric scales give none of {len(factors)} {kind} coarser steps"
    if cut := sum(each.is_cut for each in activations):
        yield (
            f"the model appears to be calibrated with reduce_range, so {cut} activations keep their own scale. "
            "They clip values above the calibrated range sooner than the model does; the example has none that clip"
        )


def _float_layer_notes(graph: ir.Graph) -> Iterator[str]:
    """A weight is used in int8 only together with another tensor that comes from DequantizeLinear."""
    dequantized = {node.outputs[0]: node.inputs[0] for node in graph.all_nodes() if node.op_type == "DequantizeLinear"}
    weights = [value for value, source in dequantized.items() if source and source.is_initializer()]
    layers = {node for node in graph.all_nodes() if node.op_type in onnx_writer.LAYER_NODES}
    in_float = {node for node in layers if len(dequantized.keys() & node.inputs) == 1}
    alone = [each for each in weights if in_float.intersection(each.consumers())]
    if alone:
        yield (
            f"{len(alone)} of {len(weights)} weights are used in float, since TensorRT has no int8 form of a dynamic "
            "layer or an embedding. They stay int8 in the file, behind DequantizeLinear"
        )
