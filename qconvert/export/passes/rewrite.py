"""Replaces nodes of a graph by rules. Every pass of an export is a table of such rules."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from qconvert.export.operators import call_node, cond, cond_node
from qconvert.ir import Graph, Node, TensorType, Value, values_in
from qconvert.script.values import NamedValues, map_leaves
from qconvert.tensors import is_tensor, type_of

# A rule takes the `Rewriter` and then the node's arguments. It returns the values that replace the node's outputs, or
# None to keep the node.
Rule = Callable[..., Any]
FLOATS = TensorType("float32", (), ())


def rewritten(graph: Graph, rules: Mapping[str, Rule], otherwise: Rule | None = None) -> Graph:
    """`rules` are by operator. They also apply within the sides of each `cond`."""
    return Rewriter(rules, otherwise).graph(graph, {})


def substituted(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    return Rewriter({}, None).graph(graph, replacements)


def calling(function: Callable[..., Any]) -> Rule:
    """The rule that replaces a node with this function of its arguments."""
    return lambda emit, *args: emit.call(function, *args)


class Rewriter:
    node: Node  # the one that is being replaced

    def __init__(self, rules: Mapping[str, Rule], otherwise: Rule | None) -> None:
        self._rules, self._otherwise = rules, otherwise
        self._nodes: list[Node] = []
        self._cache: dict[Hashable, Any] = {}

    def graph(self, graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
        known, nodes = dict(replacements), list[Node]()

        def replaced(values: Any) -> Any:
            return map_leaves(lambda leaf: known.get(leaf, leaf) if isinstance(leaf, Value) else leaf, values)

        for original in graph.nodes:
            node = replace(original, args=replaced(original.args))
            if node.op == cond.name:
                sides = [self.graph(side, known) for side in node.args["sides"]]
                node = cond_node(node.args["condition"], sides, node.outputs, node.layer)
            self.node, self._nodes, rule = node, nodes, self._rules.get(node.op, self._otherwise)
            if rule and (results := rule(self, *node.args.values())) is not None:
                known.update(zip(node.outputs, values_in(results), strict=True))
            else:
                nodes.append(node)
                for value in node.outputs:
                    known.pop(value, None)  # a side may make a value again that was replaced outside it
        return Graph(graph.inputs, nodes, replaced(graph.outputs))

    def add(self, op: str, result: TensorType | None = None, /, **args: Any) -> Any:
        """Adds a node with one `result` of this type, or by default with those of the node that is being replaced."""
        return self._added(Node(op, args, [], self.node.layer), result)

    def call(self, function: Callable[..., Any], *args: Any, result: TensorType | None = None) -> Any:
        """As `add`, for a node that calls a function of tensors."""
        return self._added(call_node(function, args, [], self.node.layer), result)

    def again(self, **changes: Any) -> Any:
        """Adds the node that is being replaced, with some other arguments."""
        return self.add(self.node.op, **self.node.args | changes)

    def cached(self, make: Callable[..., Any], *key: Hashable) -> Any:
        """`make(*key)`, made once, so that a layer that is called twice is stored once."""
        if (make, key) not in self._cache:
            self._cache[make, key] = make(*key)
        return self._cache[make, key]

    def constants(self, make: Callable[..., Any], *key: Hashable) -> Any:
        """As `cached`, for a named tuple. Each of its tensors becomes a constant that is named after its field."""
        return self.cached(self._as_constants, make, *key)

    def _as_constants(self, make: Callable[..., Any], *key: Hashable) -> NamedValues:
        made, layer = make(*key), self.node.layer
        fields = zip(made._fields, made, strict=True)
        items = [Value(type_of(x), const=x, name=f"{layer}.{role}") if is_tensor(x) else x for role, x in fields]
        return NamedValues(items, made._fields)

    def _added(self, node: Node, result: TensorType | None) -> Any:
        node.outputs = [Value(result)] if result else [Value(value.type) for value in self.node.outputs]
        self._nodes.append(node)
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs
