"""Drops the nodes that no output needs, such as a trace's arithmetic on sizes.

Guards and in-place writes are kept. So is a node that draws random numbers, since it changes what later nodes draw.
"""

from collections.abc import Callable

from qconvert.ir import Graph, Node, Value


def eliminate_dead_code(graph: Graph) -> Graph:
    nodes = needed_nodes(graph.nodes, graph.outputs, lambda node: bool(node.is_guard or node.writes or node.is_random))
    return Graph(graph.inputs, nodes, graph.outputs)


def needed_nodes(
    nodes: list[Node], outputs: list[Value], stays: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if stays(node) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
