"""Converts a trace to a .tflite file of LiteRT's builtin operators."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.export.graph_signature import InputKind

from qconvert.errors import BadFile, Unsupported
from qconvert.export.litert import decompositions, passes
from qconvert.export.litert.converter import RULES, TRY_ANOTHER_FORMAT, Converter
from qconvert.export.litert.elementwise import cast
from qconvert.export.litert.graph import BYTES, FLOAT, INT32, Element, LiteGraph, LiteValue, Tensor
from qconvert.export.litert.rules import element_of
from qconvert.export.litert.runner import LiteRtFile
from qconvert.export.pt2.writer import decomposed
from qconvert.export.target import Request, Written
from qconvert.export.tracing import Trace
from qconvert.messages import listed
from qconvert.tensors import storage_of

PORT_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, *BYTES, torch.bool)
MOVING = """BROADCAST_TO CONCATENATION DEQUANTIZE DYNAMIC_UPDATE_SLICE GATHER PAD PADV2 RESHAPE SLICE STRIDED_SLICE TILE
TRANSPOSE WHILE""".split()


def write(request: Request, keeps_integers: bool) -> Written:
    from qconvert.export.litert.flatbuffer import flatbuffer  # it imports LiteRT

    graph = LiteGraph(keeps_integers)
    _convert(request.trace, graph)
    for each in list(passes.subgraphs(graph)):
        if not keeps_integers:
            passes.remove_quantization(each)
        passes.eliminate_dead_code(each)
        passes.fuse_activations(each)
    for name, value in graph.layer_outputs.items():
        value.tensor.name = value.tensor.name or name
    request.path.write_bytes(flatbuffer(graph, request.trace.inputs, request.trace.outputs))
    try:
        file = LiteRtFile(request.path)
    except BadFile as error:
        raise Unsupported(f"it was converted, but {error.cause}", TRY_ANOTHER_FORMAT) from error
    notes = [f"{note}: {listed(layers)}" for note, layers in graph.notes.items()]
    return Written(file, notes=[*notes, *(_float_operators(graph) if keeps_integers else [])])


def _convert(trace: Trace, graph: LiteGraph) -> None:
    program = decomposed(trace.program, decompositions.table(RULES))
    constants, port_names = program.state_dict | program.constants, iter(trace.inputs)
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    inputs = [
        _input(graph, next(port_names), node.meta["val"])
        if spec.kind == InputKind.USER_INPUT
        else constants[spec.target]
        for node, spec in zip(nodes, specs, strict=True)
    ]
    names = {
        storage_of(constants[key]): ".".join(filter(None, label))
        for key, label in trace.labels.items()
        if key in constants
    }
    results = Converter(graph, names).run(program.graph_module, inputs)
    for name, value, node in zip(trace.outputs, results, program.graph.output_node().args[0], strict=True):
        _output(graph, name, value, node.meta["val"].dtype)


def _input(graph: LiteGraph, name: str, example: torch.Tensor) -> LiteValue:
    _check_port(name, example.dtype)
    graph.inputs.append(port := Tensor(tuple(example.shape), Element(example.dtype), name=name, is_plain=True))
    if example.dtype in (*BYTES, torch.float64):
        return cast(graph, graph.like(LiteValue.of(port), "CAST", element=FLOAT), element_of(example.dtype))
    return LiteValue.of(port)


def _output(graph: LiteGraph, name: str, value: LiteValue, dtype: torch.dtype) -> None:
    _check_port(name, dtype)
    if dtype in (*BYTES, torch.float64):
        numbers = graph.stored(cast(graph, value, INT32 if dtype in BYTES else FLOAT))
        port = graph.add("CAST", [numbers], numbers.shape, Element(dtype))
    elif (port := graph.stored(value)).data is not None or port.is_plain:  # each output needs a tensor of its own
        port = graph.add("RESHAPE", [port, port.shape], port.shape, port.element)
    port.name, port.is_plain = name, True
    graph.outputs.append(port)


def _check_port(name: str, dtype: torch.dtype) -> None:
    if dtype not in PORT_TYPES:
        raise Unsupported(f"{name} is {dtype}, which a .tflite cannot take or return", TRY_ANOTHER_FORMAT)


def _float_operators(graph: LiteGraph) -> Iterator[str]:
    operators = [operator for each in passes.subgraphs(graph) for operator in each.operators]
    counts = Counter(
        each.code
        for each in operators
        if each.code not in MOVING
        and each.outputs[0].element == FLOAT
        and "asymmetricQuantizeInputs" not in each.options
    )
    if counts:
        yield "float operators: " + ", ".join(f"{count} {code}" for code, count in counts.most_common())
