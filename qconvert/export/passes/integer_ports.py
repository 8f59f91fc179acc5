"""Takes the `quantize` of each float input and the `dequantize` of each float output out of a graph, for `--io`.

Between a port and that node the model may only rearrange the values, which is then done to the integers.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from qconvert.errors import Unsupported
from qconvert.export.input_checks import checked
from qconvert.export.operators import cond, layer_output
from qconvert.export.passes.rewrite import Rewriter, rewritten, substituted
from qconvert.ir import Graph, Node, TensorType, Value
from qconvert.ir.ops import REARRANGING, VIEWING
from qconvert.passes import eliminate_dead_code
from qconvert.tensors import QUANTIZED_NAMES, QParams, qparams_of

MOVING = {f"aten::{name}" for name in (*REARRANGING, *VIEWING)}
BYTES = ("quint8", "qint8")
REMEDY = "Leave out --io, or export the quantized part with --module and compute the rest outside it."


def with_integer_ports(graph: Graph, names: list[str], dtype: torch.dtype) -> tuple[Graph, dict[str, QParams]]:
    """`names` are those of the inputs and then the outputs. Also returns the model's qparams for each changed port."""
    flow, found = DataFlow(graph), dict[str, QParams]()
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    first: list[Node] = []
    last: list[Node] = []
    integers: dict[Value, Value] = {}  # what replaces each float input
    quantizing: set[Value] = set()
    for place, value in enumerate(graph.inputs):
        if "float" in value.type.dtype:
            results = list(flow.quantized_from(value, names[place]))
            found[names[place]] = own = _only_qparams(results, f"its input {names[place]}")
            inputs[place] = Value(_typed(value, dtype))
            integers[value] = _converted(first, inputs[place], as_dtype(own, dtype), own)
            quantizing.update(results)
    copies: dict[Value, list[Node]] = {}
    for place, value in enumerate(graph.outputs):
        if "float" in value.type.dtype:
            name = names[len(inputs) + place]
            found[name] = own = _only_qparams(list(flow.dequantized_to(value, name)), f"its output {name}")
            outputs[place] = _converted(last, _integers_of(value, own, flow, copies), own, as_dtype(own, dtype))

    def assembled(emit: Rewriter, x: Value, *_: Any) -> Value | None:
        result = emit.node.result
        if result not in quantizing:
            return None
        return emit.add("assemble", integers=x, scale=result.type.scale, zero_point=result.type.zero_point)

    nodes = [each for node in graph.nodes for each in (node, *(n for x in node.outputs for n in copies.get(x, ())))]
    changed = substituted(Graph(inputs, [*first, *nodes, *last], outputs), integers)
    return eliminate_dead_code(rewritten(changed, {"quantize": assembled})), found


def as_dtype(qparams: QParams, dtype: torch.dtype) -> QParams:
    """The same range of real values, in another 8-bit type."""
    return QParams(qparams.scale, qparams.zero_point - qparams.bounds[0] + torch.iinfo(dtype).min, dtype)


class DataFlow:
    """The nodes that use and make each value, within the sides of a `cond` too."""

    def __init__(self, graph: Graph) -> None:
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.producers: dict[Value, Node] = {}
        self._add(graph)

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.producers |= dict.fromkeys(node.outputs, node)
            for side in node.args["sides"] if node.op == cond.name else ():
                self._add(side)
            for value in node.inputs if node.op not in (cond.name, "size") else ():
                self.users[value].append(node)

    def quantized_from(self, value: Value, name: str) -> Iterator[Value]:
        for node in self.users[value]:
            if node.op == "quantize":
                yield node.result
            elif _moved_by(node) is value:
                for result in node.outputs:
                    yield from self.quantized_from(result, name)
            else:
                raise _refusal(f"its input {name} is used as floats, by {_operator(node)}", node.layer)

    def dequantized_to(self, value: Value, name: str) -> Iterator[Value]:
        node = self.producers.get(value)
        if node is None or value.storage.is_written:
            how = "changed in place as floats" if node else "never quantized"
            raise _refusal(f"its output {name} is {how}", node.layer if node else "")
        if node.op == "dequantize":
            yield node.args["x"]
        elif node.op == cond.name:
            for side in node.args["sides"]:
                yield from self.dequantized_to(side.outputs[node.outputs.index(value)], name)
        elif source := _moved_by(node):
            yield from self.dequantized_to(source, name)
        else:
            raise _refusal(f"its output {name} is computed in float, by {_operator(node)}", node.layer)


def _moved_by(node: Node) -> Value | None:
    """The tensor whose elements the node only rearranges, if it is such a node."""
    is_moving = _operator(node) in MOVING or node.args.get("function") is checked
    return node.inputs[0] if is_moving else None


def _operator(node: Node) -> str:
    return (node.args["op"] if node.op == layer_output.name else node.op).partition(".")[0]


def _only_qparams(quantized: list[Value], port: str) -> QParams:
    if not quantized:
        raise _refusal(f"{port} is never quantized")
    if any(each.type.dtype not in BYTES or each.type.scale is None for each in quantized):
        raise _refusal(f"{port} is quantized per channel or to 32 bits")
    if len(found := {qparams_of(each.type) for each in quantized}) > 1:
        raise _refusal(f"{port} is quantized with {len(found)} different scales or zero points")
    return found.pop()


def _refusal(cause: str, layer: str = "") -> Unsupported:
    return Unsupported(f"{cause}, so --io cannot make it 8-bit integers", REMEDY, layer=layer or None)


def _integers_of(value: Value, qparams: QParams, flow: DataFlow, copies: dict[Value, list[Node]]) -> Value:
    """The integers that a float output stands for. Other nodes may still need the floats, so their nodes are copied.

    `copies` gets the new nodes, each under the value that they must follow.
    """
    node, nodes = flow.producers[value], copies.setdefault(value, [])
    if source := _moved_by(node):
        results = [Value(_typed(each, qparams.dtype)) for each in node.outputs]
        nodes += substituted(
            Graph([], [replace(node, outputs=results)], []), {source: _integers_of(source, qparams, flow, copies)}
        ).nodes
        return results[node.outputs.index(value)]
    x = node.args["x"] if node.op == "dequantize" else _quantized(nodes, value, qparams)  # a `cond` gives floats
    return _added(nodes, "part", _typed(value, qparams.dtype), x=x, name="data")


def _converted(nodes: list[Node], integers: Value, old: QParams, new: QParams) -> Value:
    """Between int8 and uint8 by way of floats, which is exact, and the form in which runtimes know it."""
    if old == new:
        return integers
    x = _added(
        nodes, "make_quantized", _typed(integers, old), data=integers, scale=old.scale, zero_point=old.zero_point
    )
    values = _added(nodes, "dequantize", _typed(x, torch.float32), x=x)
    return _added(nodes, "int_repr", _typed(x, new.dtype), x=_quantized(nodes, values, new))


def _quantized(nodes: list[Node], values: Value, qparams: QParams) -> Value:
    return _added(nodes, "quantize", _typed(values, qparams), x=values, **qparams._asdict())


def _added(nodes: list[Node], op: str, result: TensorType, **args: Any) -> Value:
    nodes.append(Node(op, args, [Value(result)], ""))
    return nodes[-1].result


def _typed(like: Value, element: torch.dtype | QParams) -> TensorType:
    layout = like.type.shape, like.type.strides
    if isinstance(element, QParams):
        return TensorType(QUANTIZED_NAMES[element.dtype], *layout, element.scale, element.zero_point)
    return TensorType(str(element).removeprefix("torch."), *layout)
