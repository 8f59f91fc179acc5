"""Moves the dynamic linear layers that read one input next to each other, such as a transformer's query, key and value.

A backend can then run them in one call, and quantize that input once. No layer moves across a node that writes. It may
move across a guard, since it takes every input that the first layer takes.
"""

from qconvert.ir import Graph, Node, Value

MOST_TOGETHER = 3  # since their results are then in memory at once, however late each is needed


def gather_dynamic_layers(graph: Graph) -> Graph:
    groups: list[list[Node]] = []
    readers: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.writes:
            readers.clear()
        if node.op != "linear_dynamic" or len(node.inputs) != 1:
            groups.append([node])
        elif 0 < len(readers.get(node.inputs[0], [])) < MOST_TOGETHER:
            readers[node.inputs[0]].append(node)
        else:
            groups.append([node])
            readers[node.inputs[0]] = groups[-1]
    return Graph(graph.inputs, [node for group in groups for node in group], graph.outputs)
