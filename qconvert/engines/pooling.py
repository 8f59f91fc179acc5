"""How torch 2.13 pools: the number of windows along an axis, and which of its kernels rounds an average.

Torch picks among several kernels by engine, memory format and channel count. Each rounds exact halves in its own
way, and a quarter of all 2x2 averages are exact halves, so every backend makes the same choice.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

VECTOR_CHANNELS = 16  # the vector width of torch's channels-last kernel with AVX-512
MOST_SUMMED = 1 << 23  # the number of bytes whose sum surely fits int32
Formula = Literal[
    "qnnpack", "zero point after", "zero point before", "zero point fused", "sum times factor", "sum over count"
]


class PoolInput(NamedTuple):
    """What torch looks at when it picks a kernel."""

    shape: Sequence[int]
    is_on_qnnpack: bool  # which takes only quint8
    is_channels_last: bool
    is_contiguous: bool = False


class AveragingRule(NamedTuple):
    """How torch's loop over whole vectors of channels rounds, and how its scalar loop for the other channels does."""

    vector_loop: Formula
    scalar_loop: Formula


ON_QNNPACK, INTEGER_MEAN = AveragingRule("qnnpack", "qnnpack"), AveragingRule("sum over count", "sum over count")


def avg_pool_rule(x: PoolInput, rank: int, ceil_mode: bool) -> AveragingRule:
    if x.is_on_qnnpack and rank < 3 and not ceil_mode:
        return ON_QNNPACK
    is_vectorized = len(x.shape) == rank + 2 and (rank == 3 or x.is_channels_last)
    return AveragingRule("zero point after" if is_vectorized else "zero point before", "zero point before")


def adaptive_rule(x: PoolInput, size: Sequence[int]) -> AveragingRule:
    remainders = (length % count for length, count in zip(x.shape[-len(size) :], size, strict=True))
    if x.is_on_qnnpack and len(size) < 3 and min(size) > 0 and not sum(remainders):
        return ON_QNNPACK
    if len(x.shape) == len(size) + 2 and x.is_channels_last:
        return AveragingRule("zero point fused", "zero point before")
    return AveragingRule("sum times factor", "sum times factor")


def mean_rule(x: PoolInput, dims: list[int]) -> AveragingRule | None:
    """None if torch sums floats. Otherwise `dims` are the last axes."""
    ndim = len(x.shape)
    if x.is_on_qnnpack and ndim == 4 and dims == [2, 3]:
        return ON_QNNPACK
    is_innermost = sorted(dim % max(ndim, 1) for dim in dims) == list(range(ndim - len(dims), ndim))
    return INTEGER_MEAN if is_innermost and x.is_contiguous else None


def window_count(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> int:
    """The length of the result along one axis. It is less than 1 if torch refuses these arguments."""
    if min(kernel, stride, dilation) < 1 or not 0 <= 2 * padding <= kernel:
        return 0
    room = length + 2 * padding - dilation * (kernel - 1) - 1
    count = (room + (stride - 1) * ceil_mode) // stride + 1
    return count - ((count - 1) * stride >= length + padding)  # the last window must start before the right padding
