"""Pooling, means and resampling. Each result keeps its input's scale and zero point."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends.averages import ADAPTIVE_POOLS, AVERAGE_POOLS, Windows
from qconvert.backends.exact import MAX_POOLS
from qconvert.errors import BadInput
from qconvert.ir.ops import NEAREST
from qconvert.model.catalog import RANKS
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.movement import int_repr, make_quantized, move, with_out
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, define, define_by_float_op
from qconvert.script.values import leaves
from qconvert.tensors import QTensor

Sizes = list[int]
GivenSizes = int | Sequence[int]  # one size for all axes, or one for each


def _float_max_pool(x: Tensor, kernel: Sizes, *window: Any) -> Tensor:
    return MAX_POOLS[len(kernel) - 1](x, kernel, *window)


def _float_avg_pool(x: Tensor, kernel: Sizes, *window: Any) -> Tensor:
    return AVERAGE_POOLS[len(kernel) - 1](x, kernel, *(window if window[-1] else window[:-1]))  # 1-d takes no divisor


@define(float_op=_float_max_pool)
def max_pool(
    backend: Backend, x: QTensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> QTensor:
    return backend.max_pool(x, len(kernel), kernel, stride, padding, dilation, ceil_mode)


@define(float_op=_float_avg_pool)
def avg_pool(
    backend: Backend,
    x: QTensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> QTensor:
    return backend.avg_pool(x, Windows(kernel, stride, padding, ceil_mode, count_include_pad, divisor))


@define(float_op=lambda x, size: ADAPTIVE_POOLS[len(size) - 1](x, size))
def adaptive_avg_pool(backend: Backend, x: QTensor, size: Sizes) -> QTensor:
    return backend.adaptive_avg_pool(x, size)


@define(float_op=torch.mean)
def mean(backend: Backend, x: QTensor, dims: Sizes, keepdim: bool) -> QTensor:
    return backend.mean(x, dims, keepdim)


@define_by_float_op(keeps_qparams=True)
def std(x: Tensor, dims: Sizes, correction: float, keepdim: bool) -> Tensor:
    return x.std(dims, correction=correction, keepdim=keepdim)


@define_by_float_op(keeps_qparams=True)
def bilinear(x: Tensor, size: Sizes, align_corners: bool, scales: list[float | None]) -> Tensor:
    return torch.ops.aten.upsample_bilinear2d(x, size, align_corners, *scales)


@define_by_float_op(keeps_qparams=True)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return torch.grid_sampler(x, grid.to(x.dtype), mode, padding, align_corners)


def _per_axis(ops: Dispatcher, rank: int, sizes: GivenSizes) -> Sizes:
    """One size for each spatial axis. A single number is repeated."""
    sizes = [ops.number(size) for size in (sizes if isinstance(sizes, list | tuple) else [sizes])]
    if len(sizes) not in (1, rank):
        raise BadInput(f"a {rank}-d pooling is given the sizes {sizes}", "Give one size, or one for each spatial axis.")
    return sizes * (rank // len(sizes))


def _window(
    ops: Dispatcher, rank: int, x: QTensor, kernel: GivenSizes, stride: GivenSizes | None, padding: GivenSizes
) -> list[Sizes]:
    if x.ndim not in (rank + 1, rank + 2):
        raise BadInput(f"its input has the shape {tuple(x.shape)}, but it takes rank {rank + 1} or {rank + 2}")
    return [_per_axis(ops, rank, sizes) for sizes in (kernel, stride or kernel, padding)]


def _max_pool(
    rank: int,
    ops: Dispatcher,
    x: QTensor,
    kernel_size: GivenSizes,
    stride: GivenSizes | None = None,
    padding: GivenSizes = 0,
    dilation: GivenSizes = 1,
    ceil_mode: bool = False,
) -> QTensor:
    window = _window(ops, rank, x, kernel_size, stride, padding)
    return max_pool(ops, x, *window, _per_axis(ops, rank, dilation), ceil_mode)


def _avg_pool(
    rank: int,
    ops: Dispatcher,
    x: QTensor,
    kernel_size: GivenSizes,
    stride: GivenSizes | None = None,
    padding: GivenSizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> QTensor:
    window = _window(ops, rank, x, kernel_size, stride, padding)
    return avg_pool(ops, x, *window, ceil_mode, count_include_pad, divisor_override)


def _adaptive_pool(rank: int, ops: Dispatcher, x: QTensor, output_size: GivenSizes) -> QTensor:
    return adaptive_avg_pool(ops, x, _per_axis(ops, rank, output_size))


def _dims(x: QTensor, dim: GivenSizes | None) -> Sizes:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _mean(
    ops: Dispatcher, x: QTensor, dim: GivenSizes | None = None, keepdim: bool = False, dtype: object = None
) -> QTensor:
    return mean(ops, x, _dims(x, dim), keepdim)


def _std(
    ops: Dispatcher, x: QTensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> QTensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return std(ops, x, _dims(x, dim), int(unbiased) if correction is None else correction, keepdim)


def scaled_sizes(lengths: Sequence[int], scales: Sequence[float]) -> Sizes:
    """Each length times its scale factor, rounded down. Unlike `int()`, `math.trunc` keeps a symbolic size symbolic."""
    pairs = zip(lengths, scales, strict=True)
    return [math.trunc(length * scale) if scale % 1 else length * int(scale) for length, scale in pairs]


def _resample(
    ops: Dispatcher, x: QTensor, size: Any, scales: Any, resample: Callable[..., QTensor], is_bilinear: bool
) -> QTensor:
    """Calls `resample(size, scales)`. Torch's overloads give the scale factors as one list or as separate arguments.

    When an axis keeps or doubles its length, torch's float kernels ignore its scale factor, but its quantized kernels
    use it. To make the float kernel use it too, such an axis is resampled one element longer and then cut back.
    """
    lengths = list(x.shape[2:])
    given = list(scales[0] if scales and isinstance(scales[0], list | tuple) else scales)
    size = size or scaled_sizes(lengths, given)
    size, given = _per_axis(ops, len(lengths), size), [*given, *[None] * len(lengths)][: len(lengths)]
    longer = [axis for axis, scale in enumerate(given) if scale and scale % 1 and size[axis] / lengths[axis] in (1, 2)]
    # When no axis changes its length, torch just copies, except in its channels-last bilinear kernel.
    if longer and size == lengths and not (is_bilinear and x.data.is_contiguous(memory_format=torch.channels_last)):
        return move("aten::clone", ops, x)
    result = resample([length + (axis in longer) for axis, length in enumerate(size)], given)
    for axis in longer:
        result = move("aten::narrow", ops, result, axis + 2, 0, size[axis])
    return result


def _bilinear(ops: Dispatcher, x: QTensor, size: Any, align_corners: bool, *scales: Any) -> QTensor:
    def resample(size: Sizes, scales: list[float | None]) -> QTensor:
        return bilinear(ops, x, size, align_corners, scales)

    if align_corners:  # the scale factors then set only the output size
        size = size or scaled_sizes(x.shape[2:], scales[0])
    return _resample(ops, x, size, () if align_corners else scales, resample, is_bilinear=True)


def _nearest(name: str, ops: Dispatcher, x: QTensor, size: Any, *scales: Any) -> QTensor:
    def resample(*args: Any) -> QTensor:
        if x.qparams.dtype == torch.uint8:  # the only integer dtype that torch can upsample
            return move(name, ops, x, *args)
        resampled = ops.call(name, ops.call("aten::to", int_repr(ops, x), torch.float64), *args)
        return make_quantized(ops, ops.call("aten::to", resampled, x.qparams.dtype), x.scale, x.zero_point)

    if not any(scale and scale % 1 for scale in leaves(scales)):
        return resample(size, *scales)
    return _resample(ops, x, size, scales, lambda size, scales: resample(size, *scales), is_bilinear=False)


ADAPTERS |= {
    **{f"aten::quantized_max_pool{rank}d": partial(_max_pool, rank) for rank in RANKS},
    **{f"quantized::max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2)},
}
QUANTIZED_ADAPTERS |= {
    **{f"aten::max_pool{rank}d": partial(_max_pool, rank) for rank in RANKS},
    **{f"aten::avg_pool{rank}d": partial(_avg_pool, rank) for rank in RANKS},
    **{f"aten::adaptive_avg_pool{rank}d": with_out(partial(_adaptive_pool, rank)) for rank in RANKS},
    **{f"aten::_adaptive_avg_pool{rank}d": partial(_adaptive_pool, rank) for rank in (2, 3)},
    **{f"aten::{name}": partial(_nearest, f"aten::{name}") for name in NEAREST},
    "aten::mean": with_out(_mean),
    "aten::std": with_out(_std),
    "aten::upsample_bilinear2d": _bilinear,
    "aten::grid_sampler": grid_sample,
    "aten::grid_sampler_2d": grid_sample,
}
