"""Joins a static convolution or linear layer, or an add, with the clamp and residual add that directly follow it.

The result is one `fused` node. It holds the original nodes, so a kernel for it keeps each of their roundings.
"""

from qconvert.ir import Graph, Node
from qconvert.ir.ops import layers_in
from qconvert.passes.subgraphs import subgraph_node

EPILOGUES = (("clamp",), ("add",), ("clamp", "add"), ("add", "clamp"), ("clamp", "add", "clamp"))
PATTERNS = {("add", "clamp"), *((layer, *epilogue) for layer in layers_in("static") for epilogue in EPILOGUES)}


def fuse_epilogues(graph: Graph) -> Graph:
    use_counts = graph.use_counts()

    def continues(chain: list[Node], node: Node) -> bool:
        if tuple(each.op for each in (*chain, node)) not in PATTERNS:
            return False
        result = chain[-1].outputs[0]
        return use_counts[result] == 1 and result in node.inputs

    chains: list[list[Node]] = []
    for node in graph.nodes:
        if chains and continues(chains[-1], node):
            chains[-1].append(node)
        else:
            chains.append([node])
    nodes = [subgraph_node("fused", chain, chain[-1].outputs) if len(chain) > 1 else chain[0] for chain in chains]
    return Graph(graph.inputs, nodes, graph.outputs)
