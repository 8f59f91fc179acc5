"""Names the values by which a detector chooses its boxes, so that the self-check can find them in the file."""

from collections import Counter
from dataclasses import replace
from operator import mul

from qconvert.export.boxes import CHOICE, box_operator, is_detector
from qconvert.export.layer_outputs import as_layer_name
from qconvert.export.operators import call_node, layer_output
from qconvert.ir import Graph, Node, Value
from qconvert.script.values import map_leaves

CASTS = ("cast", "aten::to", "aten::_to_copy")
CHOOSING = {f"aten::{name}" for name in "topk sort argsort argmax max gt ge lt le floor".split()}


def name_choices(graph: Graph) -> Graph:
    """In a detector, adds a `layer_output` for each float operand of a choice, and for the result of `roi_align`."""
    if not is_detector(graph):
        return graph
    nodes, named, counts = list[Node](), dict[Value, Value](), Counter[str]()

    def mark(value: Value, result: Value, layer: str) -> Node:
        counts[owner := as_layer_name(layer)] += 1
        name = f"{owner}.choice.output_{counts[owner]}"
        return Node(layer_output.name, {"x": value, "name": name, "op": CHOICE}, [result], layer)

    for node in graph.nodes:
        operator = box_operator(node)
        if operator or _chooses(node):
            operands = node.inputs[1:] if operator == "roi_align" else node.inputs  # the images decide nothing
            for value in filter(_can_be_named, operands):
                if value not in named:
                    # A copy or a view may be simplified away, and its name with it. A product stays.
                    named[value], product = Value(value.type), Value(value.type)
                    nodes += call_node(mul, [value, 1], [product], node.layer), mark(product, named[value], node.layer)
            node = replace(node, args=map_leaves(lambda x: named.get(x, x) if isinstance(x, Value) else x, node.args))
        if operator == "roi_align":
            nodes.append(replace(node, outputs=[unnamed := Value(node.result.type, node.result.storage)]))
            node = mark(unnamed, node.result, node.layer)
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _chooses(node: Node) -> bool:
    name = node.op.partition(".")[0]
    return name in CHOOSING or (name in CASTS and "int" in node.result.type.dtype)


def _can_be_named(value: Value) -> bool:
    """Later choices share the named copy, which would miss a write."""
    is_floats = "float" in value.type.dtype and bool(value.type.shape)
    return is_floats and value.storage.depends_on_input and not value.storage.is_written
