"""Converts a trace to a .tflite file of LiteRT's builtin operators."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.export.graph_signature import InputKind

from qconvert.errors import BadFile, Unsupported
from qconvert.export.encodings import NHWC, PLAIN, Encoding
from qconvert.export.litert import decompositions, passes
from qconvert.export.litert.converter import RULES, TRY_ANOTHER_FORMAT, Converter
from qconvert.export.litert.elementwise import cast, quantized
from qconvert.export.litert.graph import BYTES, FLOAT, INT32, Element, LiteGraph, LiteValue, Tensor, arranged
from qconvert.export.litert.micro import micro_note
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
    passes.skip_round_trips(graph)
    for each in list(passes.subgraphs(graph)):
        if not keeps_integers:
            passes.remove_quantization(each)
        passes.eliminate_dead_code(each)
        passes.fuse_activations(each)
    for name, value in graph.layer_outputs.items():
        value.tensor.name = value.tensor.name or name
    images = [name for name, each in request.trace.encodings.items() if each.is_channels_last]
    request.path.write_bytes(flatbuffer(graph, request.trace.inputs, request.trace.outputs, images))
    try:
        file = LiteRtFile(request.path)
    except BadFile as error:
        raise Unsupported(f"it was converted, but {error.cause}", TRY_ANOTHER_FORMAT) from error
    notes = [f"{note}: {listed(layers)}" for note, layers in graph.notes.items()]
    notes += _float_operators(graph) if keeps_integers else []
    return Written(file, notes=[*notes, *micro_note(graph, lists_operators=bool(request.options.io))])


def _convert(trace: Trace, graph: LiteGraph) -> None:
    program = decomposed(trace.program, decompositions.table(RULES))
    constants, port_names = program.state_dict | program.constants, iter(trace.inputs)
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    inputs = [
        _input(graph, name := next(port_names), node.meta["val"], trace.encodings.get(name, PLAIN))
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
        _output(graph, name, value, node.meta["val"].dtype, trace.encodings.get(name, PLAIN))


def _input(graph: LiteGraph, name: str, example: torch.Tensor, encoding: Encoding) -> LiteValue:
    _check_port(name, dtype := example.dtype)
    order = NHWC if encoding.is_channels_last else range(example.ndim)
    element = Element(dtype, encoding.scale, encoding.zero_point)
    port = Tensor(arranged(example.shape, order), element, name=name, is_port=True, is_plain=not encoding.dtype)
    graph.inputs.append(port)
    x = LiteValue.of(port, order)
    if encoding.dtype:
        return x if dtype == torch.int8 else quantized(graph, x, element)  # LiteRT computes in int8
    if dtype in (*BYTES, torch.float64):
        return cast(graph, graph.like(x, "CAST", element=FLOAT), element_of(dtype))
    return x


def _output(graph: LiteGraph, name: str, value: LiteValue, dtype: torch.dtype, encoding: Encoding) -> None:
    _check_port(name, dtype)
    order = NHWC if encoding.is_channels_last else None
    if encoding.dtype:
        value = cast(graph, value, Element(dtype, encoding.scale, encoding.zero_point))
    if encoding.dtype == "uint8":
        port = graph.add("QUANTIZE", [integers := graph.stored(value, order)], integers.shape, value.element)
    elif not encoding.dtype and dtype in (*BYTES, torch.float64):
        numbers = graph.stored(cast(graph, value, INT32 if dtype in BYTES else FLOAT), order)
        port = graph.add("CAST", [numbers], numbers.shape, Element(dtype))
    elif (port := graph.stored(value, order)).data is not None or port.is_port:  # each needs a tensor of its own
        port = graph.add("RESHAPE", [port, port.shape], port.shape, port.element)
    port.name, port.is_port, port.is_plain = name, True, not encoding.dtype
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
