"""Average pooling and `mean`: each window's exact sum, rounded by the formula that torch's kernel would use."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.backends.rounding import single
from qconvert.engines.pooling import VECTOR_CHANNELS, AveragingRule, Formula
from qconvert.export.exact import formulas
from qconvert.tensors import QTensor


class Sums(NamedTuple):
    total: Tensor  # of each window's integers less the zero point, in float64
    divisors: list[Tensor]  # in float32, with a factor for each axis. They broadcast against `total`.
    x: QTensor

    @property
    def divisor(self) -> Tensor:
        return reduce(torch.mul, self.divisors)

    @property
    def multiplier(self) -> Tensor:
        """Torch inverts each divisor three times, which can change its last bit."""
        return self.divisor.reciprocal().reciprocal().reciprocal()

    @property
    def with_zero_point(self) -> Tensor:
        return (self.total + self.divisor.double() * self.x.zero_point).float()


def _as_qnnpack(sums: Sums) -> Tensor:
    scale = torch.full_like(sums.divisor, single(sums.x.scale))
    return (sums.total.float() * (scale / (scale * sums.divisor))).round() + sums.x.zero_point


def _times_factor(sums: Sums) -> Tensor:
    first, *others = sums.divisors
    return sums.with_zero_point * reduce(torch.div, others, first.reciprocal())


# Each gives steps that include the zero point.
FORMULAS: dict[Formula, Callable[[Sums], Tensor]] = {
    "qnnpack": _as_qnnpack,
    "zero point after": lambda sums: (sums.total.float() * sums.divisor.reciprocal()).round() + sums.x.zero_point,
    "zero point before": lambda sums: sums.total.float() * sums.multiplier + sums.x.zero_point,
    "zero point fused": lambda sums: formulas.fused_steps(
        sums.total.float(), sums.multiplier.double(), sums.x.zero_point
    ),
    "sum times factor": _times_factor,
    "sum over count": lambda sums: sums.with_zero_point / sums.divisor,
}


def avg_pool(
    rule: AveragingRule,
    x: QTensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    total, divisors = formulas.centered(x, torch.float64), []
    for axis, size, step, margin in zip(range(-len(kernel), 0), kernel, stride, padding, strict=True):
        length = x.shape[axis]
        overhang = min(step, size - margin) - 1 if ceil_mode else 0  # the last window must start within the input
        starts = torch.arange((length + 2 * margin + overhang - size) // step + 1) * step - margin
        ends = (starts + size).clamp(max=length + margin)
        inner = starts.clamp(min=0), ends.clamp(max=length)
        total = _window_sums(total, axis, *inner)
        divisors.append(_lengths(axis, *((starts, ends) if count_include_pad else inner)))
    return _rounded(rule, Sums(total, [_number(divisor)] if divisor else divisors, x))


def adaptive_avg_pool(if_divisible: AveragingRule, otherwise: AveragingRule, x: QTensor, size: Sequence[int]) -> Tensor:
    """The first rule is for an input whose lengths are multiples of `size`."""
    axes, total = range(-len(size), 0), formulas.centered(x, torch.float64)
    if all(type(count) is int and count == 1 for count in size):
        return _rounded(if_divisible, Sums(total.sum(list(axes), True), [_number(x.shape[axis]) for axis in axes], x))
    divisors = []
    for axis, count in zip(axes, size, strict=True):
        bounds = torch.arange(count + 1) * x.shape[axis]
        starts, ends = bounds[:-1] // count, (bounds[1:] + (count - 1)) // count
        total = _window_sums(total, axis, starts, ends)
        divisors.append(_lengths(axis, starts, ends))
    steps = _rounded(otherwise, sums := Sums(total, divisors, x))
    if if_divisible == otherwise:
        return steps
    remainders = sum(x.shape[axis] % count for axis, count in zip(axes, size, strict=True))
    return torch.where(_number(remainders) == 0, _rounded(if_divisible, sums), steps)


def mean(rule: AveragingRule, x: QTensor, dims: list[int], keepdim: bool) -> Tensor:
    total = formulas.centered(x, torch.float64).sum(dims, keepdim)
    return _rounded(rule, Sums(total, [_number(math.prod(x.shape[dim] for dim in dims))], x))


def _rounded(rule: AveragingRule, sums: Sums) -> Tensor:
    if rule.vector_loop == rule.scalar_loop:
        return FORMULAS[rule.scalar_loop](sums)
    channels = sums.x.shape[1]
    vectorized = 0 if sums.x.data.dtype == torch.int32 else channels // VECTOR_CHANNELS * VECTOR_CHANNELS
    if type(channels) is int and vectorized in (0, channels):
        return FORMULAS[rule.vector_loop if vectorized else rule.scalar_loop](sums)
    is_vectorized = (torch.arange(channels) < vectorized).reshape(-1, *[1] * (sums.x.ndim - 2))
    return torch.where(is_vectorized, FORMULAS[rule.vector_loop](sums), FORMULAS[rule.scalar_loop](sums))


def _window_sums(x: Tensor, axis: int, starts: Tensor, ends: Tensor) -> Tensor:
    running = x.cumsum(axis)
    return running.index_select(axis, ends - 1) - (running - x).index_select(axis, starts)


def _lengths(axis: int, starts: Tensor, ends: Tensor) -> Tensor:
    return (ends - starts).float().reshape(-1, *[1] * (-axis - 1))


def _number(value: Any) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float32)
