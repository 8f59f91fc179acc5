"""Ties a graph to the sizes of the call that it was captured from, so that it need not compute or check them."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from qconvert.ir import Graph, Value
from qconvert.script.values import map_leaves


def fix_sizes(graph: Graph, numbers: Mapping[Value, Any], copies: Container[Value]) -> Graph:
    """`numbers` has the value of each number that follows from the sizes of the inputs alone.

    `copies` are the results that are copies at these sizes but may be views at others, as with `reshape`.
    """
    nodes = []
    for node in graph.nodes:
        results = node.inputs if node.op == "guard" else node.outputs
        if not (results and all(value in numbers for value in results)):
            args = map_leaves(lambda leaf: numbers.get(leaf, leaf) if isinstance(leaf, Value) else leaf, node.args)
            nodes.append(replace(node, args=args))
    outputs = [replace(value, const=numbers[value]) if value in numbers else value for value in graph.outputs]
    return _with_own_storages(Graph(graph.inputs, nodes, outputs), copies)


def _with_own_storages(graph: Graph, copies: Container[Value]) -> Graph:
    moved: dict[Value, Value] = {}
    for node in graph.nodes:
        for value in node.outputs:
            base = next((each for each in (*node.written, *node.inputs) if each.storage is value.storage), None)
            if value in copies:
                moved[value] = replace(value, storage=replace(value.storage, is_external=False))
            elif base in moved:
                moved[value] = replace(value, storage=moved[base].storage)
    return graph.substituted(moved)
