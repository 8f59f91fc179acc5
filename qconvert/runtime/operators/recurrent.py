"""Dynamic LSTM and GRU layers, and the recurrent cells."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend, Kernel
from qconvert.errors import BadInput
from qconvert.model import HalfLinear, Linear, RecurrentCell
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.prim_ops import tolist
from qconvert.runtime.operators.weighted import linear_dynamic
from qconvert.runtime.registry import ADAPTERS, define

State = list[Tensor]  # the hidden state, and for an LSTM also the cell state


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + hiddens[2] * reset).tanh()
    return [(state[0] - candidate) * update + candidate]


GATES: dict[str, Callable[[Tensor, Tensor, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}


@define()
def gates(backend: Backend, from_input: Tensor, from_hidden: Tensor, state: State, kind: str) -> State:
    return GATES[kind](from_input, from_hidden, state)


@define()
def rnn_layer(
    backend: Backend,
    from_input: Tensor,
    state: State,
    hidden_layer: Linear | HalfLinear,
    kind: str,
    reduce_range: bool,
    reverse: bool,
    batch_sizes: list[int] | None,
) -> tuple[Tensor, State]:
    """One layer in one direction. `from_input` is (time, batch, gates), or with `batch_sizes` a packed sequence."""
    if done := backend.time_steps(hidden_layer, reduce_range, from_input, state, batch_sizes, reverse):
        return done

    def product_for(hidden: Tensor) -> Kernel:
        return backend.dynamic(hidden_layer, hidden, reduce_range)

    return each_time_step(product_for, from_input, state, kind, reverse, batch_sizes)


def each_time_step(
    product_for: Callable[[Tensor], Kernel],
    from_input: Tensor,
    state: State,
    kind: str,
    reverse: bool,
    batch_sizes: list[int] | None,
) -> tuple[Tensor, State]:
    """Runs the time steps in Python. `product_for` gives the hidden layer's kernel for hidden states of one shape."""
    times = from_input.unbind() if batch_sizes is None else from_input.split(batch_sizes)
    outputs, products = [], {}  # a kernel for each batch size
    for now in reversed(times) if reverse else times:
        count, is_full = len(now), len(now) == len(state[0])
        active = state if is_full else [part[:count] for part in state]
        if count not in products:
            products[count] = product_for(active[0])
        active = GATES[kind](now, products[count](active[0]), active)
        state = active if is_full else [torch.cat([new, old[count:]]) for new, old in zip(active, state, strict=True)]
        outputs.append(active[0])
    join = torch.stack if batch_sizes is None else torch.cat
    return join(outputs[::-1] if reverse else outputs), state


def _layers(kind: str, ops: Dispatcher, x: Tensor, *args: Any, **_: Any) -> tuple[Tensor, ...]:
    """`args` is (state, cells, ..., batch_first), or (batch_sizes, state, cells, ...) for a packed sequence."""
    if isinstance(args[2], bool):
        initial, cells, _biased, depth, _dropout, _train, bidirectional, batch_first = args
        batch_sizes = None
    else:
        sizes, initial, cells, _biased, depth, _dropout, _train, bidirectional = args
        batch_sizes, batch_first = tolist(ops, sizes), False
    initial, directions = list(initial) if kind == "lstm" else [initial], (False, True)[: 1 + bidirectional]
    x = ops.call("aten::transpose", x, 0, 1) if batch_first else x
    _check_state(x, initial, cells, depth * len(directions), batch_sizes)
    finals, indices = [], itertools.count()
    for _layer in range(depth):
        outputs = []
        for reverse, index in zip(directions, indices, strict=False):
            cell, state = cells[index], [ops.call("aten::select", part, 0, index) for part in initial]
            from_input = linear_dynamic(ops, x, cell.ih, cell.reduce_range)
            output, final = rnn_layer(ops, from_input, state, cell.hh, kind, cell.reduce_range, reverse, batch_sizes)
            outputs.append(output)
            finals.append(final)
        x = ops.call("aten::cat", outputs, -1) if bidirectional else outputs[0]
    x = ops.call("aten::transpose", x, 0, 1) if batch_first else x
    return x, *(ops.call("aten::stack", list(parts)) for parts in zip(*finals, strict=True))


def _check_state(
    x: Tensor, state: State, cells: list[RecurrentCell], count: int, batch_sizes: list[int] | None
) -> None:
    if x.ndim != (3 if batch_sizes is None else 2):
        raise BadInput(f"its input has the shape {tuple(x.shape)}, but it takes a batch of sequences")
    expected = (count, x.shape[1] if batch_sizes is None else batch_sizes[0], cells[0].hh.weight.shape[1])
    if any(tuple(part.shape) != expected for part in state):
        raise BadInput(f"its state has the shape {tuple(state[0].shape)}, but it takes {expected}")


def _cell(
    kind: str, ops: Dispatcher, x: Tensor, state: Any, input_layer: Linear, hidden_layer: Linear, *biases: Any
) -> Any:
    """Runs one time step. The packed layers already hold the `biases`, and current torch always reduces the range."""
    state = list(state) if kind == "lstm" else [state]
    result = gates(
        ops, linear_dynamic(ops, x, input_layer, True), linear_dynamic(ops, state[0], hidden_layer, True), state, kind
    )
    return tuple(result) if kind == "lstm" else result[0]


ADAPTERS |= {
    "aten::quantized_lstm": partial(_layers, "lstm"),
    "aten::quantized_gru": partial(_layers, "gru"),
    **{f"quantized::quantized_{kind}_cell_dynamic": partial(_cell, kind) for kind in GATES},
}
