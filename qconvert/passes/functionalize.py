"""Removes the copy with which an in-place quantized operator ends.

`x.relu_()` is captured as `y = clamp(x)` and `z = assign(x, y)`. If nothing reads the old `x` afterwards, `clamp` can
give `z` itself. Any other write stays, and later passes must not move a node across it.
"""

from collections import defaultdict

from qconvert.ir import Graph, Node, Storage, Value
from qconvert.ir.ops import op_def


def functionalize(graph: Graph) -> Graph:
    last_uses = graph.last_uses()
    use_counts = graph.use_counts()
    views: dict[Storage, list[Value]] = defaultdict(list)  # the values that each storage has so far
    viewed: set[Storage] = set()
    elementwise_of = {node.outputs[0]: node.inputs for node in graph.nodes if op_def(node.op).is_elementwise}
    replacements: dict[Value, Value] = {}

    def is_removable(index: int, assign: Node) -> bool:
        target, source = assign.args["target"], assign.args["source"]
        if target.storage.is_external or source.storage.is_external or source.type != assign.outputs[0].type:
            return False
        is_temporary = views[source.storage] == [source] and use_counts[source] == 1 and not source.storage.is_written
        # At other sizes a view may have gaps between its elements, while an operator's result is always dense.
        is_whole = target.storage not in viewed
        # Only an element-wise result surely has the target's shape at other sizes. The source of `copy_` may not.
        return (
            is_temporary
            and is_whole
            and elementwise_of.get(source) == [target]
            and all(last_uses[view] <= index for view in views[target.storage])
        )

    kept = []
    for index, node in enumerate(graph.nodes):
        if node.op == "assign" and is_removable(index, node):
            replacements[node.args["source"]] = node.outputs[0]
        else:
            kept.append(node)
        for value in node.outputs:
            if views[value.storage] and node.op != "assign":
                viewed.add(value.storage)
            views[value.storage].append(value)
    return Graph(graph.inputs, kept, graph.outputs).substituted(replacements)
