"""Max and average pooling of a (batch, channels, *size) tensor. The result is channels last.

Torch picks the kernel of an average by the engine and the input's memory format, and each rounds in its own way.
So averages take `is_channels_last`: the format that torch would see, whatever the program's own is.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from qconvert.engines.base import Rounding
from qconvert.native import structs
from qconvert.native.builder import Builder
from qconvert.native.movement import dense, reshape
from qconvert.native.sizes import any_of, minimum
from qconvert.native.structs import Averaging, Opcode
from qconvert.native.values import UINT8, Value, ceil_div, channels_last, supported

VECTOR_CHANNELS = 16  # that torch's channels-last kernel takes at once. The rest go through its scalar loop.
MOST_SUMMED = 1 << 23  # bytes whose sum fits int32
MOST_WINDOWS = 1 << 24  # along one axis
TASK_BYTES = 32768


class Average(NamedTuple):
    """How torch's loop over whole vectors of channels rounds, and how its scalar loop for the rest does."""

    vector_loop: Averaging
    scalar_loop: Averaging
    scale: float = 1.0
    divisor: int = 0  # if it is 0, each window is divided by its own length
    counts_padding: bool = False


def max_pool(
    builder: Builder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Value:
    return _pool(builder, x, _sliding_axes(x, kernel, stride, padding, dilation, ceil_mode))


def avg_pool(
    builder: Builder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
    rounding: Rounding,
    is_channels_last: bool,
) -> Value:
    supported(divisor is None or 0 < divisor <= MOST_SUMMED, "the divisor is out of range")
    axes = _sliding_axes(x, kernel, stride, padding, [1] * len(kernel), ceil_mode)
    if rounding == "qnnpack" and len(axes) < 3 and not ceil_mode:
        average = _as_qnnpack(x)
    else:
        vector_loop = Averaging.ZERO_POINT_AFTER if len(axes) == 3 or is_channels_last else Averaging.ZERO_POINT_BEFORE
        average = Average(vector_loop, Averaging.ZERO_POINT_BEFORE)
    return _pool(builder, x, axes, average._replace(divisor=divisor or 0, counts_padding=count_include_pad))


def adaptive_avg_pool(
    builder: Builder, x: Value, size: Sequence[int], rounding: Rounding, is_channels_last: bool
) -> Value:
    supported(len(x.shape) == len(size) + 2 and min(size) > 0 and max(size) <= MOST_WINDOWS, "the size is out of range")
    supported(list(size) != [1, 1, 1], "torch computes this as a mean")
    axes = list(map(_adaptive_axis, x.shape[2:], size))
    if rounding == "qnnpack" and len(axes) < 3 and not any_of(axis.input_size % axis.output_size for axis in axes):
        return _pool(builder, x, axes, _as_qnnpack(x))
    if is_channels_last:
        return _pool(builder, x, axes, Average(Averaging.ZERO_POINT_FUSED, Averaging.ZERO_POINT_BEFORE))
    return _pool(builder, x, axes, Average(Averaging.SUM_TIMES_FACTOR, Averaging.SUM_TIMES_FACTOR))


def innermost_mean(builder: Builder, x: Value, axes: int, as_qnnpack: bool) -> Value:
    """The mean over the last `axes` axes, which are dropped."""
    kept, count = x.shape[: len(x.shape) - axes], prod(x.shape[len(x.shape) - axes :])
    average = _as_qnnpack(x) if as_qnnpack else Average(Averaging.SUM_OVER_FACTOR, Averaging.SUM_OVER_FACTOR)
    if len(kept) != 2 or axes > structs.POOL_AXES:
        x = reshape(builder, x, (1, prod(kept), count))
    return reshape(builder, _pool(builder, x, [_adaptive_axis(length, 1) for length in x.shape[2:]], average), kept)


def _sliding_axes(x: Value, *window: Any) -> list[Any]:
    *sizes, ceil_mode = window
    supported({len(part) for part in sizes} == {len(x.shape) - 2}, "the window does not fit the input")
    return [_sliding_axis(*numbers, ceil_mode) for numbers in zip(x.shape[2:], *sizes, strict=True)]  # type: ignore[call-arg]


def _sliding_axis(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Any:
    sizes = kernel, stride, dilation
    supported(min(sizes) > 0 and max(sizes) <= MOST_WINDOWS and 0 <= 2 * padding <= kernel, "the window is invalid")
    room = length + 2 * padding - dilation * (kernel - 1) - 1
    supported(room >= 0, "the input is too small for the window")
    windows = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
    windows -= (windows - 1) * stride >= length + padding  # the last window must start before the right padding
    return structs.PoolAxis(length, windows, kernel, stride, padding, dilation)


def _adaptive_axis(length: int, windows: int) -> Any:
    supported(length <= MOST_WINDOWS, "the input is too large")
    return structs.PoolAxis(length, windows, kernel=0, dilation=1)


def _longest_window(axis: Any) -> int:
    return minimum(axis.kernel or ceil_div(axis.input_size, axis.output_size) + 1, axis.input_size)


def _as_qnnpack(x: Value) -> Average:
    return Average(Averaging.ZERO_POINT_AFTER, Averaging.ZERO_POINT_AFTER, x.quantized.scale)


def _pool(builder: Builder, x: Value, axes: list[Any], average: Average | None = None) -> Value:
    """Without an `average`, take the maximum."""
    supported(0 < len(axes) <= structs.POOL_AXES, "it pools too many axes")
    qparams, order, (batch, channels, *_) = x.quantized, channels_last(len(x.shape)), x.shape
    result = Value.empty((batch, channels, *(axis.output_size for axis in axes)), UINT8, qparams, order)
    window_pixels, pixels = prod(map(_longest_window, axes)), batch * prod(result.shape[2:])
    supported(window_pixels <= MOST_SUMMED, "the window is too large")
    chunk = ceil_div(TASK_BYTES, window_pixels * channels)
    pool = structs.Pool(
        span=structs.Span(pixels, chunk),
        axes=[_adaptive_axis(1, 1)] * (structs.POOL_AXES - len(axes)) + axes,
        channels=channels,
        vector_channels=channels // VECTOR_CHANNELS * VECTOR_CHANNELS,
        zero_point=qparams.zero_point,
    )
    if average:
        *pool.averaging, pool.scale, pool.divisor, pool.counts_padding = average
    opcode, work = Opcode.AVG_POOL if average else Opcode.MAX_POOL, pixels * window_pixels * ceil_div(channels, 32)
    builder.emit(opcode, ceil_div(pixels, chunk), pool, result, dense(builder, x, order), work=work)
    return result
