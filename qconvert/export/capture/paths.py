"""Joins the paths through a model's branches on values into one graph, with a `cond` node for each branch.

A side holds all the rest of its path, so the code after a branch is in both sides. If one side ends in an error that
the model raises, the branch becomes a check of the input.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

from qconvert.errors import Unsupported
from qconvert.export.failures import ANOTHER_PART
from qconvert.export.input_checks import checked
from qconvert.export.operators import call_node, cond_node, free_values
from qconvert.export.passes.rewrite import substituted
from qconvert.ir import Graph, Node, Value
from qconvert.passes import eliminate_dead_code
from qconvert.tensors import cloned

MOST_PATHS = 64


class Branch(NamedTuple):
    condition: Value
    side: bool  # the one that the path takes
    position: int  # how many of the path's nodes come before it
    layer: str


@dataclass
class Path:
    inputs: list[Value]
    nodes: list[Node]
    outputs: dict[str, Value]
    branches: list[Branch]
    error: str = ""  # the model's message, if the path ends in an error


def joined_paths(run: Callable[[list[bool]], Path]) -> Path:
    """`run` gives the path that starts with these sides, and takes the true side of every later branch."""
    numbers = count(1)

    def all_that_start_with(sides: list[bool]) -> Path:
        path = run(sides)
        if next(numbers) > MOST_PATHS:
            cause = f"it has more than {MOST_PATHS} paths through its branches on the values in a tensor"
            raise Unsupported(cause, ANOTHER_PART, layer=path.branches[-1].layer or None)
        taken = [branch.side for branch in path.branches]
        for depth in reversed(range(len(sides), len(taken))):
            path = _joined(path, all_that_start_with([*taken[:depth], False]), depth)
        return path

    if (path := all_that_start_with([])).error:
        raise Unsupported("it raises an error on every path through its branches", ANOTHER_PART)
    return path


def with_own_copies(graph: Graph, values: Iterable[Value]) -> Graph:
    """The graph first copies these values, and then uses only the copies."""
    copies = {value: Value(value.type) for value in values}
    first = [call_node(cloned, [value], [copy]) for value, copy in copies.items()]
    rest = substituted(graph, copies)
    return Graph(graph.inputs, first + rest.nodes, rest.outputs)


def _joined(if_true: Path, if_false: Path, depth: int) -> Path:
    if if_true.error or if_false.error:
        path, failing = (if_false, if_true) if if_true.error else (if_true, if_false)
        return path if path.error else _checked(path, path.branches[depth], failing.error)
    branch = if_true.branches[depth]
    if _signature(if_true) != _signature(if_false):
        cause = "it branches on the values in a tensor, and the two sides give outputs of another number, type or rank"
        raise Unsupported(cause, ANOTHER_PART, layer=branch.layer or None)
    outputs = {name: Value(value.type) for name, value in if_true.outputs.items()}
    sides = [_side(path, if_true, depth) for path in (if_true, if_false)]
    node = cond_node(branch.condition, sides, list(outputs.values()), branch.layer)
    return replace(if_true, nodes=[*if_true.nodes[: branch.position], node], outputs=outputs)


def _checked(path: Path, branch: Branch, message: str) -> Path:
    name, first = next(iter(path.outputs.items()))
    node = call_node(checked, [first, branch.condition, message, branch.side], [result := Value(first.type)])
    return replace(path, nodes=[*path.nodes, node], outputs=path.outputs | {name: result})


def _signature(path: Path) -> list[Any]:
    return [(name, value.type.dtype, len(value.type.shape)) for name, value in path.outputs.items()]


def _side(path: Path, kept: Path, depth: int) -> Graph:
    """The nodes of `path` after its branch. They take what they need from the nodes of `kept` before that branch."""
    position, outputs = path.branches[depth].position, list(path.outputs.values())
    side = eliminate_dead_code(Graph([], path.nodes[position:], outputs))
    ours, theirs = (_operator_nodes(each.nodes[: each.branches[depth].position]) for each in (path, kept))
    written = {value.storage for node in side.nodes for value in node.written}
    changed = [value for value in free_values(side) if value.storage in written]
    has_aliases = any(sharers > 1 for sharers in Counter(value.storage for value in changed).values())
    replacements = dict(zip(path.inputs, kept.inputs, strict=True))
    begin_alike = [(node.op, len(node.outputs)) for node in ours] == [(node.op, len(node.outputs)) for node in theirs]
    # A side writes only to copies, and copies of aliases would not share memory. Such a side starts from the inputs.
    if has_aliases or not begin_alike:
        return substituted(eliminate_dead_code(Graph([], path.nodes, outputs)), replacements)
    for our, their in zip(ours, theirs, strict=True):
        replacements.update(zip(our.outputs, their.outputs, strict=True))
    return substituted(with_own_copies(side, changed), replacements)


def _operator_nodes(nodes: list[Node]) -> list[Node]:
    """Leaves out arithmetic on sizes, of which a path has less once an earlier path has fixed a size."""
    return [
        node
        for node in nodes
        if node.op != "size" and not all(value.is_number for value in (*node.inputs, *node.outputs))
    ]
