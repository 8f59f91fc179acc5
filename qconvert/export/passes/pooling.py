"""Pooling that a trace or a runtime gets wrong, as padding and then pooling in floor mode.

With `ceil_mode`, torch drops a last window that would start in the padding. That depends on the size, and a trace holds
only the example's case. So the original operator is called only where its result is used.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.averages import AVERAGE_POOLS
from qconvert.backends.exact import MAX_POOLS
from qconvert.script.values import leaves


def avg_pool(
    for_onnx: bool,
    rank: int,
    original: Callable[[], Tensor],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The ONNX exporter also ignores `divisor_override`, and onnxruntime miscounts the windows of `ceil_mode`."""
    kernel, stride, padding = (each_axis(rank, sizes) for sizes in (kernel_size, stride or kernel_size, padding))
    if not ((ceil_mode or divisor_override) if for_onnx else ceil_mode and _may_drop(input, kernel, stride, padding)):
        return original()
    margins = _margins(padding)
    overhang = _overhang(kernel, stride, padding) if ceil_mode else [0] * len(margins)

    def mean(padded: Tensor) -> Tensor:
        return AVERAGE_POOLS[rank - 1](functional.pad(padded, overhang), kernel, stride)

    means = mean(functional.pad(input, margins))
    if divisor_override:
        return means * (torch.Size(kernel).numel() / divisor_override)
    counted = functional.pad(input.new_ones(1, 1, *input.shape[-rank:]), margins, value=float(count_include_pad))
    return means / mean(counted)[0, 0]


def max_pool(
    has_dilation: bool,
    rank: int,
    original: Callable[[], Any],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """For a runtime without dilation, a dilated window is the largest of several slices."""
    sizes = (kernel_size, stride or kernel_size, padding, dilation)
    kernel, stride, padding, dilation = (each_axis(rank, each) for each in sizes)
    if rank == 1 and not (return_indices or is_fixed(input, 1)):  # tracing max_pool1d would fix the length
        image: Any = input.unsqueeze(-2), [1, *kernel], [1, *stride], [0, *padding], [1, *dilation], ceil_mode
        return max_pool(has_dilation, 2, partial(MAX_POOLS[1], *image), *image).squeeze(-2)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    by_slices = not has_dilation and max(dilation) > 1
    if return_indices or not (by_slices or (ceil_mode and _may_drop(input, spans, stride, padding))):
        return original()
    sides = zip(_margins(padding), _overhang(spans, stride, padding), strict=True)
    input = functional.pad(input, [margin + extra * ceil_mode for margin, extra in sides], value=-math.inf)
    if not by_slices:
        return MAX_POOLS[rank - 1](input, kernel, stride, [0] * rank, dilation)
    for axis, span, step, gap in zip(range(-rank, 0), spans, stride, dilation, strict=True):
        ends = [(start, start + 1 - span or None) for start in range(0, span, gap)]
        input = reduce(torch.maximum, [torch.ops.aten.slice(input, axis, *pair, step) for pair in ends])
    return input


def each_axis(rank: int, sizes: Any) -> list[Any]:
    listed = list(leaves(sizes))
    return listed * (rank // len(listed))


def is_fixed(input: Tensor, rank: int) -> bool:
    return all(type(size) is int for size in input.shape[-rank:])


def _may_drop(input: Tensor, spans: list[int], stride: list[int], padding: list[int]) -> bool:
    axes = zip(spans, stride, padding, strict=True)
    return not is_fixed(input, len(spans)) and any(margin + step > span for span, step, margin in axes)


def _margins(padding: list[int]) -> list[int]:
    return [size for size in reversed(padding) for _ in range(2)]


def _overhang(spans: list[int], stride: list[int], padding: list[int]) -> list[int]:
    """The further padding with which floor mode has the windows of `ceil_mode`, at any size."""
    axes = reversed(list(zip(spans, stride, padding, strict=True)))
    return [size for span, step, margin in axes for size in (0, min(step, span - margin) - 1)]
