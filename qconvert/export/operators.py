"""The operators that only an export's graph has. Their kernels here run such a graph on real tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.ir import Graph, Node, Value
from qconvert.model import HalfLinear, Linear
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.operators.recurrent import State, rnn_layer
from qconvert.runtime.registry import define
from qconvert.tensors import AnyTensor

_LIBRARY = torch.library.Library("qconvert", "DEF")


@define()
def call(backend: Backend, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a function that torch.export can trace."""
    return function(*args, **kwargs)


@define()
def cond(backend: Backend, condition: bool, operands: list[Any], sides: list[Graph]) -> list[Any]:
    """Runs the first side if the condition holds, and otherwise the second. Neither side writes to an operand."""
    return GraphInterpreter(backend).run(sides[0] if condition else sides[1], operands)


@define()
def layer_output(backend: Backend, x: AnyTensor, name: str, op: str) -> AnyTensor:
    """Names the result of a layer, whose operator is `op`, so that the self-check can find it in the file."""
    return x


@define()
def packed_rnn_layer(
    backend: Backend,
    from_input: Tensor,
    state: State,
    hidden_layer: Linear | HalfLinear,
    kind: str,
    reduce_range: bool,
    reverse: bool,
    batch_sizes: list[Tensor],
) -> tuple[Tensor, State]:
    """`rnn_layer` on a packed sequence whose lengths are an input. `batch_sizes` are the fields of a `Packing`."""
    return rnn_layer.function(
        backend, from_input, state, hidden_layer, kind, reduce_range, reverse, batch_sizes[0].tolist()
    )


def traced_operator(schema: str, fake_kernel: Callable[..., Any]) -> Any:
    """A custom operator of torch, which stays whole in a trace until a target's writer translates or removes it."""
    name = _LIBRARY.define(schema)
    torch.library.register_fake(f"qconvert::{name}", fake_kernel, lib=_LIBRARY)
    return getattr(torch.ops.qconvert, name).default


def floats_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def tensor_from(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.tensor`, which would fix a symbolic number to the example's value."""
    if isinstance(values, list | tuple):
        return torch.tensor(values, dtype=dtype)
    kinds = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
    return torch.scalar_tensor(values, dtype=dtype or kinds.get(type(values), torch.float32))


def call_node(function: Callable[..., Any], args: Sequence[Any], outputs: list[Value], layer: str = "") -> Node:
    return Node(call.name, {"function": function, "args": list(args), "kwargs": {}}, outputs, layer)


def cond_node(condition: Value, sides: Sequence[Graph], outputs: list[Value], layer: str) -> Node:
    """Its operands are all that either side reads from outside, constants included."""
    operands = list(dict.fromkeys(value for side in sides for value in free_values(side)))
    closed = [Graph(operands, side.nodes, side.outputs) for side in sides]
    return Node(cond.name, {"condition": condition, "operands": operands, "sides": closed}, outputs, layer)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """With those in the sides of each `cond`."""
    for node in graph.nodes:
        yield node
        for side in node.args["sides"] if node.op == cond.name else ():
            yield from all_nodes(side)


def free_values(graph: Graph) -> Iterator[Value]:
    """The values that the graph uses and that none of its nodes makes."""
    made = {value for node in graph.nodes for value in node.outputs}
    used = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    return (value for value in dict.fromkeys(used) if value not in made)
