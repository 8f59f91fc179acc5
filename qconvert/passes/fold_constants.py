"""Computes once what does not depend on the input, such as a transposed weight or a table of positions."""

import math
from collections.abc import Callable
from typing import Any

from qconvert.ir import Graph, Value

MOST_ELEMENTS = 1 << 16  # a model may have several graphs, so a large result would be held many times


def fold_constants(graph: Graph, evaluate: Callable[[Value], Any]) -> Graph:
    """`evaluate` gives the tensor of a constant value."""
    returned = {value.storage for value in graph.outputs}  # the caller may write to these, so each call makes its own

    def is_foldable(value: Value) -> bool:
        is_small = math.prod(value.type.shape) <= MOST_ELEMENTS or value.storage.is_external  # a view costs nothing
        return value.is_constant and is_small and value.storage not in returned

    constants: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        if node.outputs and all(map(is_foldable, node.outputs)):
            constants |= {value: Value(value.type, value.storage, evaluate(value)) for value in node.outputs}
        else:
            kept.append(node)
    return Graph(graph.inputs, kept, graph.outputs).substituted(constants)
