"""The passes that run on a finished LiteRT graph, before it is written."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from qconvert.export.litert.elementwise import ACTIVATIONS
from qconvert.export.litert.graph import BYTES, FLOAT, INT32, LiteGraph, Tensor, constant

WITH_ACTIVATION = ("ADD", "MUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def subgraphs(graph: LiteGraph) -> Iterator[LiteGraph]:
    """The graph, and then those of its loops."""
    yield graph
    for operator in graph.operators:
        for option in operator.options.values():
            if isinstance(option, LiteGraph):
                yield from subgraphs(option)


def tensors_of(graph: LiteGraph) -> list[Tensor]:
    used = [tensor for operator in graph.operators for tensor in (*operator.inputs, *operator.outputs) if tensor]
    return list(dict.fromkeys([*graph.inputs, *used, *graph.outputs]))


def eliminate_dead_code(graph: LiteGraph) -> None:
    needed: set[Tensor | None] = set(graph.outputs)
    kept = []
    for operator in reversed(graph.operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            kept.append(operator)
    graph.operators = kept[::-1]


def skip_round_trips(graph: LiteGraph) -> None:
    """A QUANTIZE that only undoes a DEQUANTIZE, as between torch's uint8 and an int8 port, takes the integers instead.

    It is dropped if its result is then written as its input is.
    """
    sources = {each.outputs[0]: each.inputs[0] for each in graph.operators if each.code == "DEQUANTIZE"}
    same: dict[Tensor, Tensor] = {}
    for operator in graph.operators:
        source, result = sources.get(operator.inputs[0]), operator.outputs[0]  # type: ignore[arg-type]
        if operator.code != "QUANTIZE" or source is None or source.data is not None:
            continue
        if Tensor((), source.element).as_written == Tensor((), result.element).as_written:
            operator.inputs, source = [source], same.get(source, source)
            if source.as_written == result.as_written and not (source.is_port and result.is_port):
                kept, dropped = (result, source) if result.is_port else (source, result)
                same = {old: kept if new is dropped else new for old, new in same.items()} | {dropped: kept}
    for operator in graph.operators:
        operator.inputs = [each and same.get(each, each) for each in operator.inputs]
        operator.outputs = [same.get(each, each) for each in operator.outputs]
    graph.operators = [each for each in graph.operators if each.outputs[0] not in each.inputs]
    for name, value in graph.layer_outputs.items():
        graph.layer_outputs[name] = replace(value, tensor=same.get(value.tensor, value.tensor))


def fuse_activations(graph: LiteGraph) -> None:
    """Fuses each activation into the operator before it, unless the self-check needs that operator's own output."""
    uses = Counter([*(tensor for operator in graph.operators for tensor in operator.inputs), *graph.outputs])
    uses.update(value.tensor for value in graph.layer_outputs.values())
    producers = {operator.outputs[0]: operator for operator in graph.operators if operator.code in WITH_ACTIVATION}
    kept = []
    for operator in graph.operators:
        source = operator.inputs[0]
        if operator.code in ACTIVATIONS.values() and source in producers and uses[source] == 1:
            producers[source].outputs = operator.outputs
            producers[source].options["fusedActivationFunction"] = operator.code
            continue
        if operator.code in ACTIVATIONS.values() and source and source.element.dtype in BYTES:
            # XNNPACK takes an int8 activation only as part of another operator.
            operator.inputs.append(constant([source.element.zero_point], source.element).tensor)
            operator.code, operator.options = "ADD", {"fusedActivationFunction": operator.code}
        kept.append(operator)
    graph.operators = kept


def remove_quantization(graph: LiteGraph) -> None:
    """For `--weights float`, turns the remaining 8-bit tensors, such as an image, into floats. Their scale is 1."""
    for operator in graph.operators:
        for tensor in (*operator.inputs, *operator.outputs):
            if tensor and tensor.element.dtype in BYTES and not tensor.is_plain:
                tensor.element, tensor.data = FLOAT, None if tensor.data is None else tensor.data.float()
    sources: dict[Tensor | None, Tensor | None] = {}
    for operator in graph.operators:
        operator.inputs = [sources.get(tensor, tensor) for tensor in operator.inputs]
        if operator.code in ("QUANTIZE", "DEQUANTIZE"):
            sources[operator.outputs[0]] = operator.inputs[0]
            shape = constant(operator.outputs[0].shape, INT32).tensor
            operator.code, operator.inputs = "RESHAPE", [operator.inputs[0], shape]  # dead code, unless it is an output
    for name, value in graph.layer_outputs.items():
        graph.layer_outputs[name] = replace(value, tensor=sources.get(value.tensor) or value.tensor)
