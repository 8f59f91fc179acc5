"""A node that stands for several others."""

from qconvert.ir import Graph, Node, Value


def subgraph_node(op: str, nodes: list[Node], outputs: list[Value]) -> Node:
    """The node's arguments are the `inputs` that the nodes read from outside, and the `graph` of the nodes."""
    defined = {value for node in nodes for value in node.outputs}
    inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in defined))
    return Node(
        op,
        {"inputs": inputs, "graph": Graph(inputs, nodes, outputs)},
        outputs,
        nodes[0].layer,
        is_guard=any(node.is_guard for node in nodes),
    )
