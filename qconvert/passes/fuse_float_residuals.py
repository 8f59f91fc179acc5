"""Joins a layer whose result stays float with the residual add, the ReLU and the quantizer that follow it.

PT2E's x86 quantizer and torch's `conv2d_add` round only once in a residual block. The result is one `float_residual`
node, whose graph is the layer, the dequantizer of the other input, the add, any ReLU, and the quantizer.
"""

from collections.abc import Callable
from dataclasses import replace

from qconvert.ir import Graph, Node, Value
from qconvert.ir.ops import layers_in
from qconvert.passes.eliminate_dead_code import eliminate_dead_code
from qconvert.passes.subgraphs import subgraph_node


def fuse_float_residuals(graph: Graph, can_compile: Callable[[Node], bool]) -> Graph:
    if any(node.writes for node in graph.nodes):  # fusing moves the layer down to the quantizer, perhaps across a write
        return graph
    use_counts = graph.use_counts()
    producers = {value: node for node in graph.nodes for value in node.outputs}

    def sole_producer(value: Value, *ops: str) -> Node | None:
        """The node that makes the value, if it is one of `ops` and the value has only one use."""
        node = producers.get(value)
        return node if node and node.op in ops and use_counts[value] == 1 else None

    def fused(quantize: Node) -> Node:
        relu = sole_producer(quantize.inputs[0], "aten::relu")
        add = sole_producer((relu or quantize).inputs[0], "aten::add.Tensor")
        if add is None or len(add.inputs) != 2 or add.args.get("alpha", 1) != 1:
            return quantize
        for first, second in (add.inputs, add.inputs[::-1]):
            layer, other = sole_producer(first, *layers_in("static_to_float")), producers.get(second)
            if layer and other and other.op == "dequantize":
                chain = [layer, other, add, *filter(None, [relu]), quantize]
                node = subgraph_node("float_residual", chain, quantize.outputs)
                return node if can_compile(node) else quantize
        return quantize

    nodes = [fused(node) if node.op == "quantize" else node for node in graph.nodes]
    return eliminate_dead_code(replace(graph, nodes=nodes))
