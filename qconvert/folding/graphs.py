"""A model whose methods are graphs without types, and how their nodes are made.

Each node applies one of TorchScript's operators, named without an overload, and has one output. An argument is a value,
a literal, an array, a packed layer, or a list or tuple of these. A dtype is an index into DTYPE_NAMES.
"""

from dataclasses import dataclass, field
from typing import Any

from qconvert import limits
from qconvert.ir.graph import RETURN, Graph, Node, Value

GET_ITEM = "aten::__getitem__"  # (sequence, index): one of an operator's several results
CHECK = "qconvert::check"  # (condition, expected, message): raises unless the condition is as expected
OR_ELSE = "qconvert::or_else"  # (an optional input of the method, the value to take if that is None)


@dataclass(eq=False, kw_only=True)
class MethodInput(Value):
    annotation: str = "Tensor"  # as TorchScript source
    default: str | None = None  # as TorchScript source


@dataclass
class ModelGraphs:
    methods: dict[str, Graph] = field(default_factory=dict)
    names: dict[int, tuple[Any, str]] = field(default_factory=dict)  # arrays and layers by `id`, with their paths
    attributes: dict[str, tuple[Any, str]] = field(default_factory=dict)  # other attributes, with their annotations

    @property
    def nodes(self) -> list[Node]:
        return [node for graph in self.methods.values() for node in graph.nodes]

    def name(self, value: Any, path: str) -> Any:
        """Gives an array or a layer its path, such as `stem.0._packed_params`, unless it has one. Returns it."""
        self.names.setdefault(id(value), (value, path))
        return value

    def path_of(self, value: Any) -> str:
        return self.names.get(id(value), (None, ""))[1]


def call(op: str, args: list[Any], kwargs: dict[str, Any] | None = None, layer: str = "") -> Node:
    """Makes a node. There is no schema here, so the operator's name decides whether it writes in place."""
    name, arguments = op.partition("::")[2], {"args": args, "kwargs": kwargs or {}}
    is_augmented = name.startswith("__i") and name not in ("__is__", "__isnot__", "__interpolate")
    is_in_place = is_augmented or (name.endswith("_") and not name.endswith("__"))
    writes = is_in_place or name.endswith("_out") or "out" in arguments["kwargs"]
    return Node(op, arguments, [Value()], layer, tuple(arguments) if writes else (), is_guard=op in (CHECK, RETURN))


class NodeRecorder:
    """Calling a recorder adds a node, and returns the node's result. An operator without a namespace is ATen's."""

    def __init__(self, graphs: ModelGraphs) -> None:
        self.graphs, self.nodes = graphs, list[Node]()
        self.layer = ""  # the path of the module that makes the calls, which names a layer that is folded from them
        self._budget = limits.Budget(limits.LISTED_CALLS)

    def __call__(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        self._budget.spend()
        self.nodes.append(call(op if "::" in op else f"aten::{op}", list(args), kwargs, self.layer))
        return self.nodes[-1].result

    def check(self, condition: Any, message: str) -> None:
        self(CHECK, condition, True, message)

    def finish(self, method: str, inputs: list[MethodInput], result: Any) -> None:
        self.graphs.methods[method] = Graph([*inputs], [*self.nodes, call(RETURN, [result])], [])
