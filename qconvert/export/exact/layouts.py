"""Finds the memory format in which the model holds each operand of the operators that torch rounds by it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from qconvert.backends import Backend
from qconvert.errors import BadInput
from qconvert.export.operators import all_nodes, cond
from qconvert.ir import Graph, Node, TensorType, Value
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.failures import explained
from qconvert.tensors import AnyTensor, QTensor, cloned, placeholder, tensors_in, type_of

ROUNDED_BY_LAYOUT = ("avg_pool", "adaptive_avg_pool", "mean", "cat", "unequal_cat")


def operands_as_held(graph: Graph, backend: Backend, inputs: list[torch.Tensor]) -> dict[Value, list[Any]]:
    """For each such operator's result, meta tensors like its operands. The capture knows their shapes only."""
    nodes = [node for node in all_nodes(graph) if node.op in ROUNDED_BY_LAYOUT]
    interpreter = _NotingOperands(backend)
    if nodes:
        interpreter.run(graph, list(map(cloned, inputs)))
    # A side of a branch may fail on the example. Its images are then taken to come from convolutions.
    assumed = {node.result: [_channels_last(each.type) for each in node.tensor_inputs] for node in nodes}
    return assumed | interpreter.operands


class _NotingOperands(GraphInterpreter):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.operands: dict[Value, list[AnyTensor]] = {}

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        if node.op in ROUNDED_BY_LAYOUT:
            self.operands[node.result] = [placeholder(type_of(each)) for each in tensors_in(args)]
        if node.op != cond.name:
            return super().run_node(node, args)
        taken, other = args["sides"] if args["condition"] else reversed(args["sides"])
        with suppress(BadInput), explained(cond.name, node.layer, []):
            self.run(other, args["operands"])
        return self.run(taken, args["operands"])


def _channels_last(tensor: TensorType) -> AnyTensor:
    x = placeholder(tensor)
    if not isinstance(x, QTensor) or x.ndim < 3:
        return x
    return replace(x, data=x.data.movedim(1, -1).contiguous().movedim(-1, 1))
