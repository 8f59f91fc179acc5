"""Gathers each run of nodes that a backend can compile into one `subgraph` node.

No node moves across one that is not compiled, so in-place writes keep their order. A subgraph's outputs never share
memory. So a view that must share memory with another tensor is made again after the subgraph.
"""

import math
from collections import Counter
from collections.abc import Callable
from itertools import groupby

from qconvert.ir import Graph, Node, TensorType, Value
from qconvert.passes.eliminate_dead_code import eliminate_dead_code, needed_nodes
from qconvert.passes.subgraphs import subgraph_node


def partition(graph: Graph, can_compile: Callable[[Node], bool], is_view: Callable[[Node], bool]) -> Graph:
    last_uses, end = graph.last_uses(), 0
    nodes: list[Node] = []
    for is_compiled, group in groupby(graph.nodes, lambda node: not node.writes and can_compile(node)):
        run = list(group)
        end += len(run)
        needed = [value for node in run for value in node.outputs if last_uses[value] >= end]
        nodes += _gathered(run, needed, is_view) if is_compiled else run
    return Graph(graph.inputs, nodes, graph.outputs)


def _gathered(run: list[Node], needed: list[Value], is_view: Callable[[Node], bool]) -> list[Node]:
    """Returns the subgraph of this run of nodes, followed by its views. `needed` are the values used after the run."""
    computed = {(v.storage, math.prod(v.type.shape)) for node in run if not is_view(node) for v in node.outputs}
    whole = {v for v in needed if (v.storage, math.prod(v.type.shape)) in computed}  # `as_strided` can see past a part
    sharers = Counter(value.storage for value in needed)
    shared = [v for v in needed if v not in whole or sharers[v.storage] > 1 or not _is_dense(v.type)]
    views = needed_nodes(list(filter(is_view, run)), shared)
    wanted = {*needed, *(value for view in views for value in view.inputs)}
    repeated = set(views)
    outputs = [value for node in run if node not in repeated for value in node.outputs if value in wanted]
    if not outputs:
        return run
    return [subgraph_node("subgraph", eliminate_dead_code(Graph([], run, outputs)).nodes, outputs), *views]


def _is_dense(tensor: TensorType) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return last + 1 == math.prod(tensor.shape)
