"""The strides that torch gives its results. Rounding in later operators depends on them, even on an axis of size 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.backends.native.programs.values import channels_last, dense_strides


def empty(shape: Sequence[int], is_last: bool, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor on the device of `like`: channels last if `is_last`, and otherwise contiguous."""
    order = channels_last(len(shape)) if is_last else range(len(shape))
    return like.new_empty_strided(shape, dense_strides(tuple(shape), order), dtype=dtype)


def empty_for_elementwise(operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    first, shape = operands[0], torch.broadcast_shapes(*(x.shape for x in operands))
    operands = [x if _is_dense(x) else torch.empty_like(x) for x in operands]  # as `exact`'s float copy of it
    if all(x.shape == shape for x in operands):
        for layout in (torch.contiguous_format, torch.channels_last):
            if all(x.is_contiguous(memory_format=layout) for x in operands):
                return torch.empty(shape, dtype=dtype, device=first.device, memory_format=layout)
    order = _order_of_result(shape, [_broadcast_strides(x, shape) for x in operands])
    return first.new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def _broadcast_strides(x: Tensor, shape: Sequence[int]) -> list[int]:
    missing = len(shape) - x.ndim
    axes = zip(x.shape, x.stride(), shape[missing:], strict=True)
    return [*[0] * missing, *(stride * (size == wanted) for size, stride, wanted in axes)]


def _order_of_result(shape: Sequence[int], all_strides: list[list[int]]) -> list[int]:
    """The result's axes, outermost first. As in TensorIterator's insertion sort, earlier operands decide."""

    def is_outside(axis: int, other: int) -> bool | None:
        for strides in all_strides:
            if strides[axis] and strides[other] and (strides[axis] != strides[other] or shape[axis] > shape[other]):
                return strides[axis] >= strides[other]
        return None

    inner_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        at = start
        for before in reversed(range(start)):
            if (swaps := is_outside(inner_first[before], inner_first[at])) is False:
                break
            if swaps:
                inner_first[before], inner_first[at], at = inner_first[at], inner_first[before], before
    return inner_first[::-1]


def _is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def is_laid_out_as(x: Tensor, other: Tensor) -> bool:
    axes = zip(x.shape, x.stride(), other.stride(), strict=False)
    return x.shape == other.shape and all(size == 1 or stride == wanted for size, stride, wanted in axes)


def laid_out_as(x: Tensor, other: Tensor) -> Tensor:
    """`x`, or a copy of it, with each element at the same offset as in `other`."""
    return x if is_laid_out_as(x, other) else x.new_empty_strided(other.shape, other.stride()).copy_(x)


def in_format(x: Tensor, is_last: bool) -> Tensor:
    """`x`, or a copy of it, with exactly the strides that `empty` gives."""
    wanted = empty(x.shape, is_last, x)
    return x.as_strided(x.shape, wanted.stride()) if is_laid_out_as(x, wanted) else wanted.copy_(x)


def with_channels_innermost(x: Tensor) -> Tensor:
    """A contiguous (batch, *size, channels)."""
    return x.movedim(1, -1).contiguous()
