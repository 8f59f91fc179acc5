"""The loop over the time steps of a recurrent layer. `product(hidden, matrix)` is the target's dynamic linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qconvert.export.packed_sequences import Packing
from qconvert.runtime.operators.recurrent import GATES, State, each_time_step
from qconvert.script.values import map_leaves
from qconvert.tensors import tensors_in
from qconvert.torch_compat import scan

Product = Callable[[Tensor, Any], Tensor]


def unrolled(product: Product, matrix: Any, kind: str, from_input: Tensor, state: State, *order: Any) -> Any:
    return each_time_step(lambda _: lambda hidden: product(hidden, matrix), from_input, state, kind, *order)


def scanned(
    product: Product, matrix: Any, kind: str, from_input: Tensor, state: State, reverse: bool, batch_sizes: Any
) -> Any:
    """A scan of one time step, so that the graph's size does not grow with the length of the sequence."""
    if batch_sizes is not None:  # a packed sequence with constant lengths
        return unrolled(product, matrix, kind, from_input, state, reverse, batch_sizes)
    return _scan(product, matrix, kind, [from_input], state, reverse)


def scanned_packed(
    product: Product, matrix: Any, kind: str, from_input: Tensor, state: State, reverse: bool, fields: list[Tensor]
) -> Any:
    packing = Packing(*fields)
    outputs, last = _scan(
        product, matrix, kind, [packing.unpack(from_input), packing.present[..., None]], state, reverse
    )
    return packing.pack(outputs), last


def _scan(product: Product, matrix: Any, kind: str, sequences: list[Tensor], state: State, reverse: bool) -> Any:
    """`sequences` are the input's part of the gates and, for a packed sequence, whether each row is present."""
    # A scan's body can use only the tensors passed to it, and they must be traced values: hence the aliases.
    aliases = tuple(map(torch.ops.aten.alias, tensors_in(matrix)))

    def time_step(*operands: Tensor) -> list[Tensor]:
        before, (gates, *present) = list(operands[: len(state)]), operands[len(state) : -len(aliases)]
        given = iter(operands[-len(aliases) :])
        own_matrix = map_leaves(lambda leaf: next(given) if isinstance(leaf, Tensor) else leaf, matrix)
        hidden = before[0] * present[0] if present else before[0]  # finished sequences must not affect the scale
        after = GATES[kind](gates, product(hidden, own_matrix), before)
        if present:
            after = [torch.where(present[0], new, old) for new, old in zip(after, before, strict=True)]
        return [*after, after[0].clone()]

    first = [part.clone(memory_format=torch.contiguous_format) for part in state]
    *last, outputs = scan(time_step, first, [each.flip(0) if reverse else each for each in sequences], aliases)
    return outputs.flip(0) if reverse else outputs, last
