"""Which layers and outputs of an exact export must equal the model's bit for bit.

Runtimes differ in the last bits of a float operator, so that holds up to the first one. It holds again from the next
layer's output on, if the model goes on from the file's result there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from qconvert.export.boxes import CHOICE
from qconvert.export.operators import cond, layer_output
from qconvert.ir import Graph, Node, Storage
from qconvert.ir.ops import REARRANGING, VIEWING, op_def
from qconvert.messages import counted
from qconvert.model.arrays import Array

# Besides the operators that only move data, these give one of their inputs or a constant.
SELECTING = """cat stack constant_pad_nd pad copy relu clamp clamp_min clamp_max hardtanh relu6 where masked_fill to
_to_copy zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full embedding""".split()
KEEP_BITS = {"clamp", *(f"aten::{name}" for name in (*REARRANGING, *VIEWING, *SELECTING))}


@dataclass
class SameBits:
    outputs: list[int] = field(default_factory=list)  # the places of those that no float operator leads to
    layers: set[str] = field(default_factory=set)  # those with no float operator since the layers before them
    first_float: Node | None = None  # None if all outputs have the model's bits
    layers_before: int = 0  # how many come before `first_float`

    def difference(self, got: Sequence[Array], expected: Sequence[Array]) -> str | None:
        """For outputs whose number and shapes agree."""
        for place in self.outputs:
            if not np.array_equal(got[place], expected[place], equal_nan=True):
                count = np.count_nonzero(got[place] != expected[place])
                return f"output {place} must have the model's bits, and {count} of {got[place].size} values differ"
        return None

    def describe(self) -> str:
        if not (node := self.first_float):
            return "same bits: every output equals the model's"
        operator = f"{_name(node)} in {node.layer}" if node.layer else _name(node)
        later = len(self.layers) - self.layers_before
        text = f"same bits: up to the first float operator, {operator}, after {counted(self.layers_before, 'layer')}"
        return f"{text}; and in {counted(later, 'later layer')}, given the same input" if later else text


def same_bits(graph: Graph, is_exact: Callable[[Node], bool]) -> SameBits:
    """`is_exact` says whether the export keeps the bits of one of qconvert's own operators."""
    found, layers = SameBits(), 0
    since_inputs, since_layers = set[Storage](), set[Storage]()  # what float operators have written to, or led to

    def visit(node: Node) -> None:
        nonlocal layers
        results, read = [each.storage for each in (*node.outputs, *node.written)], [*node.inputs]
        if node.op == layer_output.name and node.args["op"] != CHOICE:
            layers += 1
            if node.result.storage not in since_layers:
                found.layers.add(node.args["name"])
            since_layers.discard(node.result.storage)
            return
        if node.op == cond.name:
            read = [node.args["condition"], *(each for side in node.args["sides"] for each in side.outputs)]
            for inner in (inner for side in node.args["sides"] for inner in side.nodes):
                visit(inner)
        is_float = node.op != cond.name and not (is_exact(node) or _keeps_bits(node))
        if is_float and not found.first_float:
            found.first_float, found.layers_before = node, layers
        for inexact in since_inputs, since_layers:
            if is_float or any(each.storage in inexact for each in read):
                inexact.update(results)

    for node in graph.nodes:
        visit(node)
    found.outputs = [place for place, value in enumerate(graph.outputs) if value.storage not in since_inputs]
    if len(found.outputs) == len(graph.outputs):
        found.first_float = None
    return found


def _keeps_bits(node: Node) -> bool:
    if _name(node) in KEEP_BITS or not (op_def(node.op).computes or _may_compute(node)):
        return True
    values = [each.type for each in (*node.inputs, *node.outputs)]
    return not any(each.is_quantized or "float" in each.dtype or "complex" in each.dtype for each in values)


def _may_compute(node: Node) -> bool:
    return "::" in node.op or node.op in ("call", "packed_rnn_layer")


def _name(node: Node) -> str:
    return node.op.partition(".")[0].removesuffix("_")
