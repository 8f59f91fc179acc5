"""Max and average pooling of a (batch, channels, *size) tensor. The result is channels last.

How an average rounds depends on `is_channels_last`: the memory format that torch would see, whatever the program's is.
"""

from collections.abc import Sequence
from ctypes import c_float, c_int32, c_int64
from math import prod
from typing import Any

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import CKernel, Footprint
from qconvert.backends.native.programs.movement import dense, reshape
from qconvert.backends.native.programs.sizes import minimum
from qconvert.backends.native.programs.structs import struct
from qconvert.backends.native.programs.values import UINT8, View, ceil_div, channels_last, supported
from qconvert.engines.base import Rounding
from qconvert.engines.pooling import (
    INTEGER_MEAN,
    MOST_SUMMED,
    ON_QNNPACK,
    VECTOR_CHANNELS,
    AveragingRule,
    PoolInput,
    adaptive_rule,
    avg_pool_rule,
    window_count,
)

MOST_WINDOWS = 1 << 24  # along one axis
TASK_BYTES = 32768
POOL_AXES = 3

# The types of csrc/pool.h, which says what each field means.
PoolAxis = struct("PoolAxis", (c_int64, "input_size output_size kernel stride padding dilation"))
Pool = struct(
    "Pool",
    (structs.Span, "span"),
    (PoolAxis.c_type * POOL_AXES, "axes"),
    (c_int64, "channels vector_channels divisor counts_padding"),
    (c_int32 * 2, "averaging"),
    (c_int32, "zero_point"),
    (c_float, "scale"),
)
AVERAGING = ["zero point after", "zero point before", "zero point fused", "sum times factor", "sum over count"]


def _footprint(pool: Any, _: bool) -> Footprint:
    images = ceil_div(pool.span.count, prod(axis.output_size for axis in pool.axes))
    pixels = images * prod(axis.input_size for axis in pool.axes)
    return Footprint(pool.span.count * pool.channels, pixels * pool.channels)


MAX_POOL, AVG_POOL = CKernel("max_pool", _footprint), CKernel("avg_pool", _footprint)


def max_pool(
    builder: Builder,
    x: View,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> View:
    return _pool(builder, x, _sliding_axes(x, kernel, stride, padding, dilation, ceil_mode))


def avg_pool(
    builder: Builder,
    x: View,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    rounding: Rounding,
    is_channels_last: bool,
) -> View:
    supported(divisor is None or 0 < divisor <= MOST_SUMMED, "the divisor is out of range")
    axes = _sliding_axes(x, kernel, stride, padding, [1] * len(kernel), ceil_mode)
    rule = avg_pool_rule(PoolInput(x.shape, rounding == "qnnpack", is_channels_last), len(axes), ceil_mode)
    return _pool(builder, x, axes, rule, divisor=divisor or 0, counts_padding=count_include_pad)


def adaptive_avg_pool(
    builder: Builder, x: View, size: Sequence[int], rounding: Rounding, is_channels_last: bool
) -> View:
    supported(len(x.shape) == len(size) + 2 and min(size) > 0 and max(size) <= MOST_WINDOWS, "the size is out of range")
    supported(list(size) != [1, 1, 1], "torch computes this as a mean")
    rule = adaptive_rule(PoolInput(x.shape, rounding == "qnnpack", is_channels_last), size)
    return _pool(builder, x, list(map(_adaptive_axis, x.shape[2:], size)), rule)


def innermost_mean(builder: Builder, x: View, axes: int, as_qnnpack: bool) -> View:
    """The mean over the last `axes` axes, which are dropped."""
    kept, count = x.shape[: len(x.shape) - axes], prod(x.shape[len(x.shape) - axes :])
    rule = ON_QNNPACK if as_qnnpack else INTEGER_MEAN
    if len(kept) != 2 or axes > POOL_AXES:
        x = reshape(builder, x, (1, prod(kept), count))
    return reshape(builder, _pool(builder, x, [_adaptive_axis(length, 1) for length in x.shape[2:]], rule), kept)


def _sliding_axes(x: View, *window: Any) -> list[Any]:
    *sizes, ceil_mode = window
    supported({len(part) for part in sizes} == {len(x.shape) - 2}, "the window does not fit the input")
    return [_sliding_axis(*numbers, ceil_mode) for numbers in zip(x.shape[2:], *sizes, strict=True)]  # type: ignore[call-arg]


def _sliding_axis(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Any:
    supported(max(kernel, stride, dilation) <= MOST_WINDOWS, "the window is too large")
    supported(length + 2 * padding > dilation * (kernel - 1), "the input is too small for the window")
    supported(
        (windows := window_count(length, kernel, stride, padding, dilation, ceil_mode)) > 0, "the window is invalid"
    )
    return PoolAxis(length, windows, kernel, stride, padding, dilation)


def _adaptive_axis(length: int, windows: int) -> Any:
    supported(length <= MOST_WINDOWS, "the input is too large")
    return PoolAxis(length, windows, kernel=0, dilation=1)


def _longest_window(axis: Any) -> int:
    return minimum(axis.kernel or ceil_div(axis.input_size, axis.output_size) + 1, axis.input_size)


def _pool(builder: Builder, x: View, axes: list[Any], rule: AveragingRule | None = None, **fields: int) -> View:
    """Averages by `rule`, or without one takes the maximum. `fields` are further fields of the Pool struct."""
    supported(0 < len(axes) <= POOL_AXES, "it pools too many axes")
    qparams, order, (batch, channels, *_) = x.quantized, channels_last(len(x.shape)), x.shape
    result = View.empty((batch, channels, *(axis.output_size for axis in axes)), UINT8, qparams, order)
    window_pixels, pixels = prod(map(_longest_window, axes)), batch * prod(result.shape[2:])
    supported(window_pixels <= MOST_SUMMED, "the window is too large")
    chunk = ceil_div(TASK_BYTES, window_pixels * channels)
    pool = Pool(
        span=structs.Span(pixels, chunk),
        axes=[_adaptive_axis(1, 1)] * (POOL_AXES - len(axes)) + axes,
        channels=channels,
        vector_channels=channels // VECTOR_CHANNELS * VECTOR_CHANNELS,
        zero_point=qparams.zero_point,
        **fields,
    )
    if rule == ON_QNNPACK:
        pool.averaging, pool.scale = [AVERAGING.index("zero point after")] * 2, qparams.scale
    elif rule:
        pool.averaging, pool.scale = list(map(AVERAGING.index, rule)), 1.0
    kernel, work = AVG_POOL if rule else MAX_POOL, pixels * window_pixels * ceil_div(channels, 32)
    builder.emit(kernel, ceil_div(pixels, chunk), pool, result, dense(builder, x, order), work=work)
    return result
