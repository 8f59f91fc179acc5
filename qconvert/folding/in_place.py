"""Removes the in-place operators that hide a pattern, and finds the tensors that the remaining ones may change."""

from dataclasses import replace
from typing import Any

from qconvert.folding.graphs import call
from qconvert.folding.quantizers import MOVING_AVERAGE, QUANTIZERS
from qconvert.ir.graph import RETURN, Graph, Node, Value
from qconvert.script.values import leaves, map_leaves

LITERALS = bool | int | float | str | None
ELEMENTWISE = [f"aten::{name}" for name in "add sub mul div relu relu6 hardtanh clamp hardswish leaky_relu".split()]
LAYERS = "_convolution convolution conv1d conv2d conv3d linear addmm matmul batch_norm dequantize cat size dim"
# The result of each of these shares memory with no operand.
NO_VIEW = {*ELEMENTWISE, *(f"aten::{name}" for name in LAYERS.split()), *QUANTIZERS, MOVING_AVERAGE, RETURN}


def without_in_place(graph: Graph) -> Graph:
    """`relu_(x)` becomes `relu(x)` if `x` is a new tensor of which no view has been taken."""
    unshared: set[Value] = set()
    oldest: dict[Value, Value] = {}  # maps each version of a tensor to its first version
    newer: dict[Value, Value] = {}  # maps a tensor's first version to its latest

    def newest(leaf: Any) -> Any:
        return newer.get(oldest.get(leaf, leaf), leaf) if isinstance(leaf, Value) else leaf

    nodes = []
    for node in graph.nodes:
        node = replace(node, args=map_leaves(newest, node.args))
        target = node.positional[0] if node.positional and isinstance(node.positional[0], Value) else None
        if node.op.removesuffix("_") in ELEMENTWISE and node.op.endswith("_") and target and target in unshared:
            oldest[node.result] = first = oldest.get(target, target)
            newer[first] = node.result
            node = replace(call(node.op[:-1], node.positional, node.keywords, node.layer), outputs=node.outputs)
        if node.op in NO_VIEW and not node.writes:
            unshared.add(node.result)
        else:
            unshared.difference_update(node.inputs)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def changing(nodes: list[Node]) -> set[int]:
    """The `id` of each value and array that may be written in place, itself or through a view."""
    group: dict[int, set[int]] = {}  # each value, with all that may share its memory
    written = []
    for node in nodes:
        viewed = node.positional[: 2 if node.op == "aten::einsum" else 1]  # its equation comes first
        tensors = [x for x in leaves(viewed) if not isinstance(x, LITERALS)]
        if node.writes:
            outputs = [*leaves(node.keywords.get("out", ())), *node.positional[-1:] * node.op.endswith("_out")]
            written += [*tensors, *outputs, node.result]
        for shared in tensors if node.op not in NO_VIEW else ():
            members, joined = sorted((group.setdefault(id(x), {id(x)}) for x in (shared, node.result)), key=len)
            joined |= members
            group.update(dict.fromkeys(members, joined))
    found: set[int] = set()
    for each in written:
        if id(each) not in found:
            found |= group.get(id(each), {id(each)})
    return found
