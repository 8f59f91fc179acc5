"""A graph as text, one node to a line."""

from qconvert.ir.graph import Graph, TensorType, Value
from qconvert.model import Layer


def format_graph(graph: Graph) -> list[str]:
    names: dict[Value, str] = {}

    def define(values: list[Value]) -> str:
        for value in values:
            names[value] = f"%{len(names)}"
        return ", ".join(f"{names[value]}: {_format_type(value.type)}" for value in values)

    def show(argument: object) -> str:
        match argument:
            case Value():
                return names.get(argument) or f"<constant {_format_type(argument.type)}>"
            case list() | tuple():
                return f"[{', '.join(map(show, argument))}]"
            case float():
                return f"{argument:.6g}"
        return f"<{argument.kind}>" if isinstance(argument, Layer) else repr(argument)

    lines = [f"graph({define(graph.inputs)}):"]
    for node in graph.nodes:
        call = f"{node.op}({', '.join(f'{name}={show(argument)}' for name, argument in node.args.items())})"
        outputs = f"{define(node.outputs)} = " if node.outputs else ""
        lines.append(f"  {outputs}{call}" + (f"  # {node.layer}" if node.layer else ""))
    return [*lines, f"  return {', '.join(map(show, graph.outputs))}"]


def _format_type(tensor: TensorType) -> str:
    text = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
    if tensor.channel_axis is not None:
        return f"{text}{{per channel, axis {tensor.channel_axis}}}"
    return text if tensor.scale is None else f"{text}{{{tensor.scale:.6g}, {tensor.zero_point}}}"
