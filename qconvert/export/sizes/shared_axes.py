"""Finds the axes of different inputs that a model ties together, such as the length of tokens and of their mask.

Torch finds a tie only among axes that are already dynamic, and only where an operator demands it. So the model is
asked: it is run with an axis resized alone, and if it refuses that, with other axes resized too.

The axes of a *group* grow by the same amount. One that is in two groups is a sum, as is the length of a mask that
covers both a cache and the new tokens.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    if example.ties:
        return [group for group in example.ties if not group.isdisjoint(axes)]
    groups: list[set[Axis]] = []
    for axis in sorted(axes, key=lambda each: (example.size(each), each)):  # the parts of a sum before the sum
        if len(example.inputs) > 1 and not any(axis in group for group in groups):
            found = _needed_with(example, axis, axes)
            alike = {each for each in found if example.size(each) == example.size(axis)}
            same = [group for group in groups if group & alike and min(map(example.size, group)) == example.size(axis)]
            merged = found.union(*same)
            groups = [group for group in groups if group not in same] + [merged] * (len(merged) > 1)
    return groups


def assume_shared(example: Example, groups: Sequence[set[Axis]], inputs: Mapping[str, Tensor]) -> None:
    """On fake tensors, leaves each group one symbol: that of its shortest axis."""
    sizes = {axis: inputs[axis[0]].shape[axis[1]] for group in groups for axis in sorted(group)}
    leaders = [min(group, key=lambda axis: (example.size(axis), axis)) for group in groups]
    for axis, size in sizes.items():
        own = [leader for leader, group in zip(leaders, groups, strict=True) if axis in group]
        if axis not in own:
            assume(size == example.size(axis) + sum(sizes[each] - example.size(each) for each in own))


def grown(inputs: Mapping[str, Tensor], axes: Iterable[Axis], amount: int) -> dict[str, Tensor]:
    inputs = dict(inputs)
    for name, index in axes:
        inputs[name] = with_size(inputs[name], index, inputs[name].shape[index] + amount)
    return inputs


def with_size(tensor: Tensor, index: int, size: int) -> Tensor:
    """Growing repeats the last slice, so offsets stay sorted and indices in range. An empty axis gets new values."""
    if tensor.shape[index]:
        return tensor.index_select(index, torch.arange(size).clamp(max=tensor.shape[index] - 1))
    shape = *tensor.shape[:index], size, *tensor.shape[index + 1 :]
    if not tensor.is_floating_point():
        return tensor.new_ones(shape)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)


def takes(example: Example, inputs: Mapping[str, Tensor]) -> bool:
    try:
        outputs_of(example, list(inputs.values()))
    except BadInput:
        return False
    return True


def _needed_with(example: Example, axis: Axis, dynamic: Collection[Axis]) -> set[Axis]:
    """`axis`, and the axes without which it cannot be resized."""
    size = example.size(axis)
    others = [(name, index) for name, x in example.inputs.items() if name != axis[0] for index in range(x.ndim)]
    alike = [each for each in others if example.size(each) == size]
    sums = _possible_sums(example, size, others, dynamic)
    if not (alike or sums) or (not size and axis[0] in example.state_inputs):
        return {axis}
    known = {axis, *_tokens_and_mask(example, axis)}
    guesses = list(islice(_guesses(axis, alike, dynamic), MOST_GUESSES))
    with_sums = ((*guess, *longer) for guess in guesses for longer in sums)
    guesses += islice(with_sums, MOST_GUESSES)
    # A model may take only multiples of some size, or nothing larger than the example. A size of 1 would broadcast.
    for amount in dict.fromkeys([1, size, *[-1] * (size > 2)] if size else [2]):
        for guess in guesses:
            if takes(example, grown(example.inputs, group := {*known, *guess}, amount)):
                for member in sorted(group - known) if len(guess) > 1 else ():
                    if takes(example, grown(example.inputs, group - {member}, amount)):
                        group.remove(member)
                return group
    return {axis}


def _tokens_and_mask(example: Example, axis: Axis) -> list[Axis]:
    """Transformers pads or cuts a mask of another length, and so refuses none."""
    names = [re.sub("input_ids|attention_mask", word, axis[0]) for word in ("input_ids", "attention_mask")]
    shapes = {example.inputs[name].shape if name in example.inputs else None for name in names}
    return [(name, axis[1]) for name in names] if len(shapes) == 1 else []


def _possible_sums(example: Example, size: int, others: list[Axis], dynamic: Collection[Axis]) -> list[Sequence[Axis]]:
    """Axes that are longer than `size` by the size of a third input's axis, or are dynamic: singly, and by size."""

    def is_sum(axis: Axis) -> bool:
        return any(example.size(axis) == size + example.size(each) for each in others if each[0] != axis[0])

    longer = [each for each in others if example.size(each) > size and (each in dynamic or is_sum(each))]
    by_size = [tuple(each for each in longer if example.size(each) == example.size(axis)) for axis in longer]
    return list(dict.fromkeys([*by_size, *zip(longer)]))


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
