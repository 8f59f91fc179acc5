"""The types that the runtime shares with backends that compile graphs. Backends cannot import the runtime."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from qconvert.ir import Graph, Node, TensorType, Value


class GuardFailed(Exception):
    """A graph does not hold for these inputs."""


class NodeByNode(Protocol):
    """Runs the graph of a fused node one operator at a time, for inputs that the fused kernel does not take."""

    def bind(self, graph: Graph) -> Callable[[list[Any]], list[Any]]: ...

    def run_noting_types(self, graph: Graph, inputs: Sequence[Any]) -> tuple[list[Any], dict[Value, TensorType]]: ...


def ranks_of(node: Node) -> list[int | None]:
    """The rank of each output, or None for one that is a number."""
    return [None if value.is_number else len(value.type.shape) for value in node.outputs]
