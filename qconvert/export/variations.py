"""Other values for an example's inputs, to reach branches and state that the example does not."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

FLOATS: list[Callable[[Tensor], Tensor]] = [
    lambda x: x * 3 + 1,
    lambda x: -x.abs() - 1,
    lambda x: x.flatten().flip(0).view(x.shape),
    lambda x: x * 100,
    lambda x: x / 100,
]


def variations(inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """Lists of inputs of the same shapes. The model may refuse some of them."""
    return [[_varied(each, change, turn % 2 == 0) for each in inputs] for turn, change in enumerate(FLOATS)]


def first_inputs(inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """With silence, and with other integers for the 0 and 1 that `variations` leaves as they are."""
    raised = [~each if each.dtype == torch.bool else each + 1 for each in inputs]
    return [*variations(inputs), list(map(torch.zeros_like, inputs)), raised]


def _varied(x: Tensor, change: Callable[[Tensor], Tensor], with_integers: bool) -> Tensor:
    """Integers are halved, which keeps offsets in order and indices in range."""
    if x.is_floating_point() or x.is_complex():
        return change(x)
    return x if not with_integers else ~x if x.dtype == torch.bool else x - x // 2
