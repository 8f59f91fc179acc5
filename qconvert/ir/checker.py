"""The rules that every graph obeys. A graph that breaks one is a bug in qconvert, never a fault of the model."""

from qconvert.ir.graph import Graph, Node, Value


class InvalidGraph(Exception):
    pass


def check_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    for index, node in enumerate(graph.nodes):
        if problem := _problem(node, defined):
            raise InvalidGraph(f"node {index} ({node.op}) {problem}")
        defined.update(node.outputs)
    if not all(value in defined or value.const is not None for value in graph.outputs):
        raise InvalidGraph("an output is never defined")


def _problem(node: Node, defined: set[Value]) -> str | None:
    if not all(value in defined or value.const is not None for value in node.inputs):
        return "uses a value before it is defined"
    if any(value in defined or value.const is not None for value in node.outputs):
        return "defines a value twice"
    if not all(value.storage.is_written for value in node.written):
        return "writes to a storage that is not marked as written"
    for output in (value.type for value in node.outputs):
        if len(output.shape) != len(output.strides):
            return "has an output whose strides do not fit its shape"
        if output.is_quantized != (output.scale is not None or output.channel_axis is not None):
            return "has an output whose qparams do not fit its dtype"
        asked = node.args.get("scale", output.scale), node.args.get("zero_point", output.zero_point)
        if output.scale is not None and asked != (output.scale, output.zero_point):
            return "has an output with other qparams than its arguments give"
    return None
