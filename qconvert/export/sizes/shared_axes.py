"""Finds the axes of different inputs that a model ties to one size, such as the length of tokens and of their mask.

Torch finds a tie only among axes that are already dynamic, and only where an operator demands it. So the model is
asked: it is run with an axis resized alone, and if it refuses that, with other axes of the same size resized too.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, islice

import torch
from torch import Tensor

from qconvert.errors import BadInput
from qconvert.export.example import Axis, Example
from qconvert.export.model_outputs import outputs_of
from qconvert.torch_compat import assume

MOST_GUESSES = 32  # for each axis and size


def shared_axes(example: Example, axes: Collection[Axis]) -> list[set[Axis]]:
    """Groups of axes that must vary together. Each holds one of `axes` or more."""
    groups: list[set[Axis]] = []
    for axis in sorted(axes):
        if len(example.inputs) > 1 and not any(axis in group for group in groups):
            found = _needed_with(example, axis, axes)
            merged = found.union(*(group for group in groups if group & found))
            groups = [group for group in groups if not group & found] + [merged] * (len(merged) > 1)
    return groups


def assume_shared(groups: Sequence[set[Axis]], inputs: Mapping[str, Tensor]) -> None:
    """On fake tensors, gives the axes of each group one symbol."""
    for group in groups:
        first, *others = (inputs[name].shape[index] for name, index in sorted(group))
        for other in others:
            assume(first == other)


def with_size(tensor: Tensor, index: int, size: int) -> Tensor:
    """Growing repeats the last slice, so offsets stay sorted and indices in range."""
    return tensor.index_select(index, torch.arange(size).clamp(max=tensor.shape[index] - 1))


def _needed_with(example: Example, axis: Axis, dynamic: Collection[Axis]) -> set[Axis]:
    """`axis`, and the axes without which it cannot be resized."""
    size = example.inputs[axis[0]].shape[axis[1]]
    shapes = {name: tensor.shape for name, tensor in example.inputs.items() if name != axis[0]}
    alike = [(name, index) for name, shape in shapes.items() for index, each in enumerate(shape) if each == size]
    if not (size and alike):
        return {axis}
    # A model may take only multiples of some size, or nothing larger than the example. A size of 1 would broadcast.
    for other_size in (size + 1, size * 2, *[size - 1] * (size > 2)):
        for guess in islice(_guesses(axis, alike, dynamic), MOST_GUESSES):
            if _takes(example, group := {axis, *guess}, other_size):
                for member in guess if len(guess) > 1 else ():
                    if _takes(example, group - {member}, other_size):
                        group.remove(member)
                return group
    return {axis}


def _guesses(axis: Axis, alike: list[Axis], dynamic: Collection[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The likeliest first. Some axes may have the same size by chance, and be fixed."""
    likely = dict.fromkeys(
        [
            (),
            tuple(each for each in alike if each[1] == axis[1]),
            tuple(each for each in alike if each in dynamic),
            tuple(alike),
        ]
    )
    yield from likely
    for count in range(1, len(alike)):
        yield from (guess for guess in combinations(alike, count) if guess not in likely)


def _takes(example: Example, axes: set[Axis], size: int) -> bool:
    inputs = dict(example.inputs)
    for name, index in axes:
        inputs[name] = with_size(inputs[name], index, size)
    try:
        outputs_of(example, list(inputs.values()))
    except BadInput:
        return False
    return True
