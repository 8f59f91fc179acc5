"""LSTM and GRU layers. Each time step starts from the runtime's own hidden state, so that errors do not add up."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qconvert.model import HalfLinear, Linear
from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, oracle
from qconvert.verify.oracles.weighted import FLOAT_NOISE, dynamic

# (input product, hidden product, hidden, cell) -> (next hidden, next cell, the share of the cell that is kept)
Gates = Callable[[Array, Array, Array, Array], tuple[Array, Array, Array | float]]


def _lstm(from_input: Array, from_hidden: Array, hidden: Array, cell: Array) -> tuple[Array, Array, Array | float]:
    total = from_input + from_hidden
    remember, forget, _, output = np.split(ort.run("Sigmoid", total), 4, axis=-1)
    cell = forget * cell + remember * ort.run("Tanh", np.split(total, 4, axis=-1)[2])
    return output * ort.run("Tanh", cell), cell, forget


def _gru(from_input: Array, from_hidden: Array, hidden: Array, cell: Array) -> tuple[Array, Array, Array | float]:
    reset, update, _ = np.split(ort.run("Sigmoid", from_input + from_hidden), 3, axis=-1)
    candidate = ort.run("Tanh", np.split(from_input, 3, axis=-1)[2] + reset * np.split(from_hidden, 3, axis=-1)[2])
    return (1 - update) * candidate + update * hidden, cell, 0.0


def _rnn(
    operator: str, from_input: Array, from_hidden: Array, hidden: Array, cell: Array
) -> tuple[Array, Array, Array | float]:
    return ort.run(operator, from_input + from_hidden), cell, 0.0


GATES: dict[str, Gates] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_rnn, "Tanh"),
    "rnn_relu": partial(_rnn, "Relu"),
}


@oracle()
def gates(context: Context, from_input: Array, from_hidden: Array, state: list[Array], kind: str) -> Answer:
    """One time step of a cell module, such as LSTMCell."""
    hidden, cell, _ = GATES[kind](from_input, from_hidden, state[0], state[-1])
    states = [Answer("float gates", cell, margin=FLOAT_NOISE)] * (kind == "lstm")
    return Answer("float gates", hidden, margin=FLOAT_NOISE, states=states)


@oracle()
def rnn_layer(
    context: Context,
    from_input: Array,
    state: list[Array],
    hidden_layer: Linear | HalfLinear,
    kind: str,
    reduce_range: bool,
    reverse: bool,
    batch_sizes: list[int] | None,
) -> Answer:
    """The hidden state at every time step, and then the final hidden and cell states."""
    width, outputs = state[0].shape[-1], context.result[0]
    sizes = batch_sizes or [from_input.shape[1]] * len(from_input)
    inputs, given = from_input.reshape(sum(sizes), -1), outputs.reshape(sum(sizes), width)
    slices = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    hidden, cell, cell_margin = state[0].copy(), state[-1].copy(), np.zeros_like(state[0])
    real, margin, products = np.empty_like(given), np.empty_like(given), []
    for time in reversed(slices) if reverse else slices:
        batch = slice(time.stop - time.start)
        product = dynamic(context, hidden[batch], hidden_layer, reduce_range)
        # A bound on the gates' slope, and so on the error from a hidden value that rounds either way at a tie.
        steepness = 1 + np.abs(cell[batch]) + np.abs(hidden[batch]) + np.abs(product.real[:, -width:])
        moved = np.broadcast_to(product.margin, product.real.shape).reshape(len(product.real), -1, width).sum(axis=1)
        real[time], cell[batch], kept = GATES[kind](inputs[time], product.real, hidden[batch], cell[batch])
        margin[time] = cell_margin[batch] = cell_margin[batch] * kept + (moved + FLOAT_NOISE) * steepness
        hidden[batch] = given[time]
        products.append(product)
    real, margin = real.reshape(outputs.shape), margin.reshape(outputs.shape)
    name = f"{product.oracle}, float gates"
    states = [Answer(name, hidden), *[Answer(name, cell, margin=cell_margin)] * (kind == "lstm")]
    return Answer(name, real, margin=margin, time_steps=products, states=states)
