"""Average pooling and `mean` in torch, by the rules of `engines/pooling.py`."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.rounding import fma, inverse, quantize, single, to_integers
from qconvert.engines.base import Rounding
from qconvert.engines.pooling import ON_QNNPACK, VECTOR_CHANNELS, PoolInput, adaptive_rule, avg_pool_rule, mean_rule
from qconvert.tensors import QParams, QTensor, is_channels_last

Pools = tuple[Callable[..., Tensor], ...]  # for one, two and three spatial axes
AVERAGE_POOLS: Pools = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)
ADAPTIVE_POOLS: Pools = (functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d)
MOST_GLOBAL_PIXELS = 1 << 16  # float32 holds the sum of so many bytes exactly


class Windows(NamedTuple):
    """The arguments of `avg_pool1d`, `avg_pool2d` or `avg_pool3d`."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    ceil_mode: bool
    count_include_pad: bool
    divisor: int | None

    def with_height_of_one(self) -> "Windows":
        return self._replace(kernel=[1, *self.kernel], stride=[1, *self.stride], padding=[0, *self.padding])


def pool_input(x: QTensor, rounding: Rounding) -> PoolInput:
    is_on_qnnpack = rounding == "qnnpack" and x.data.dtype == torch.uint8
    return PoolInput(x.shape, is_on_qnnpack, is_channels_last(x.data), x.data.is_contiguous())


def with_height_of_one(x: QTensor) -> QTensor:
    """Torch pools a sequence as an image of height 1."""
    return x.with_data(x.data.unsqueeze(-2))


def avg_pool(x: QTensor, windows: Windows, rounding: Rounding) -> Tensor:
    rank, qparams = len(windows.kernel), x.qparams
    if rank == 1:
        return avg_pool(with_height_of_one(x), windows.with_height_of_one(), rounding).squeeze(-2)

    def pool(values: Tensor, divisor: int | None) -> Tensor:
        return AVERAGE_POOLS[rank - 1](values, *windows._replace(divisor=divisor))

    rule = avg_pool_rule(pool_input(x, rounding), rank, windows.ceil_mode)
    values = x.data.double().sub_(qparams.zero_point)
    ones = values.new_ones(1, *x.shape[-rank:])
    sums, divisors = pool(values, 1).float(), (pool(ones, 1) / pool(ones, windows.divisor)).round().float()[0]
    if rule == ON_QNNPACK:
        return _as_qnnpack(sums, divisors, qparams)
    result = _as_scalar_loop(sums, divisors, qparams)
    if rule.vector_loop == "zero point after":
        channels = _vectorized_channels(x.data)
        result[:, channels] = to_integers(sums[:, channels] * divisors.reciprocal(), qparams, shift=qparams.zero_point)
    return result


def adaptive_avg_pool(x: QTensor, size: Sequence[int], rounding: Rounding) -> Tensor:
    rank, qparams = len(size), x.qparams
    if rank == 1:
        return adaptive_avg_pool(with_height_of_one(x), [1, *size], rounding).squeeze(-2)
    if list(size) == [1, 1, 1]:
        return mean(x, [-1, -2, -3], True, rounding)
    lengths, rule = x.shape[-rank:], adaptive_rule(pool_input(x, rounding), size)
    if list(size) == [1, 1] and rule != ON_QNNPACK and _is_small_and_vectorized(x.data):
        return _global_average(x)
    extents = [
        _window_lengths(length, count, x.data.device).view(-1, *[1] * (rank - 1 - axis))
        for axis, (length, count) in enumerate(zip(lengths, size, strict=True))
    ]
    counts = reduce(torch.mul, extents)
    if math.prod(size) == 1 and x.data.numel() and x.data.ndim in (rank + 1, rank + 2):
        sums = x.data.sum(list(range(-rank, 0)), keepdim=True)
    else:
        sums = (ADAPTIVE_POOLS[rank - 1](x.data.double(), size) * counts).round().long()
    centred = (sums - counts.long() * qparams.zero_point).float()
    if rule == ON_QNNPACK:
        return _as_qnnpack(centred, counts, qparams)
    if rule.scalar_loop == "sum times factor":
        return to_integers(sums.float() * reduce(torch.div, extents, torch.ones_like(counts)), qparams)
    result, channels = _as_scalar_loop(centred, counts, qparams), _vectorized_channels(x.data)
    result[:, channels] = to_integers(fma(centred[:, channels], _multipliers(counts), qparams.zero_point), qparams)
    return result


def mean(x: QTensor, dims: list[int], keepdim: bool, rounding: Rounding) -> Tensor:
    data, qparams, rule = x.data, x.qparams, mean_rule(pool_input(x, rounding), dims)
    if rule is None:
        values = x.dequantize()
        return quantize((values if is_channels_last(values) else values.contiguous()).mean(dims, keepdim), qparams)
    sums, count = data.sum(dims, keepdim), math.prod(data.shape[dim] for dim in dims)
    counts = torch.full((), count, dtype=torch.float32, device=data.device)
    if rule == ON_QNNPACK:
        return _as_qnnpack((sums - count * qparams.zero_point).float(), counts, qparams)
    return to_integers(sums.float() / counts, qparams)


def _is_small_and_vectorized(x: Tensor) -> bool:
    is_small = x.ndim == 4 and x.element_size() == 1 and 0 < x.shape[2] * x.shape[3] <= MOST_GLOBAL_PIXELS
    return is_small and x.shape[1] % VECTOR_CHANNELS == 0 and is_channels_last(x)


def _global_average(x: QTensor) -> Tensor:
    """Global average pooling, with the result of the general case in a quarter of its operations."""
    pixels, zero_point = x.shape[2] * x.shape[3], x.zero_point
    multiplier, sums = inverse(inverse(inverse(pixels))), x.data.sum((2, 3), keepdim=True, dtype=torch.float32)
    # float64 holds this product and sum exactly, so the cast is their only rounding, as in a fused multiply-add.
    steps = sums.double().mul_(multiplier).add_(zero_point - pixels * zero_point * multiplier)
    return to_integers(steps.float(), x.qparams)


def _window_lengths(length: int, count: int, device: torch.device) -> Tensor:
    """The length of each of the `count` windows into which adaptive pooling divides an axis."""
    lengths = [-(-(index + 1) * length // count) - index * length // count for index in range(count)]
    return torch.tensor(lengths, dtype=torch.float32, device=device)


def _as_scalar_loop(sums: Tensor, divisors: Tensor, qparams: QParams) -> Tensor:
    """Torch quantizes the sum using the divisor as the scale, so the zero point is added before rounding."""
    return to_integers(sums * _multipliers(divisors) + qparams.zero_point, qparams)


def _multipliers(divisors: Tensor) -> Tensor:
    """Torch inverts each divisor three times, which can change its last bit."""
    return divisors.reciprocal().reciprocal().reciprocal()


def _vectorized_channels(x: Tensor) -> slice:
    """The channels that torch's channels-last kernel handles in whole vectors. The rest go through its scalar loop."""
    return slice(0 if x.dtype == torch.int32 else x.shape[1] // VECTOR_CHANNELS * VECTOR_CHANNELS)


def _as_qnnpack(sums: Tensor, divisors: Tensor, qparams: QParams) -> Tensor:
    scale = torch.full_like(divisors, single(qparams.scale))
    return to_integers(sums * (scale / (scale * divisors)), qparams, shift=qparams.zero_point)
