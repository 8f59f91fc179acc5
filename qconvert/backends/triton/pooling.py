"""Max and average pooling. Each function takes a (batch, channels, *size), and its result is channels last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.averages import Windows
from qconvert.backends.triton import formulas, strides, tiles
from qconvert.backends.triton.formulas import Quantizing
from qconvert.backends.triton.launch import device_function, encoded, index_type, kernel, launch
from qconvert.backends.triton.windows import Axis, decoded_axes, located
from qconvert.engines import pooling as torch_pooling
from qconvert.engines.pooling import MOST_SUMMED, AveragingRule, window_count
from qconvert.tensors import QParams

MOST_LARGE_WINDOWS = 4  # in an image
VECTOR_CHANNELS = tl.constexpr(torch_pooling.VECTOR_CHANNELS)


class Average(NamedTuple):
    target: Quantizing
    scale: float
    divisor: float  # if it is 0, each window is divided by its own length
    counts_padding: float


def sliding_axes(size: Sequence[int], *window: Any) -> list[Axis] | None:
    """`window` is the kernel size, stride, padding, dilation and ceil_mode. None if torch refuses them."""
    *sizes, ceil_mode = window
    axes = [
        Axis(length, window_count(length, *numbers, ceil_mode), *numbers)  # type: ignore[call-arg]
        for length, *numbers in zip(size, *sizes, strict=True)
    ]
    return axes if all(axis.output_size > 0 for axis in axes) else None


def adaptive_axes(size: Sequence[int], output_size: Sequence[int]) -> list[Axis]:
    """The kernel of each is its longest window."""
    pairs = zip(size, output_size, strict=True)
    return [Axis(length, count, triton.cdiv(length, count) + bool(length % count), 1, 0, 1) for length, count in pairs]


def fits(axes: list[Axis]) -> bool:
    return math.prod(axis.kernel for axis in axes) <= MOST_SUMMED


def max_pool(x: Tensor, axes: list[Axis]) -> Tensor:
    return _pool(x, axes, None, None, is_adaptive=False)


def average(x: Tensor, axes: list[Axis], qparams: QParams, rule: AveragingRule, windows: Windows | None) -> Tensor:
    """Without `windows` it is adaptive."""
    how = (windows.divisor or 0, windows.count_include_pad) if windows else (0, False)
    constants = Average(Quantizing.of(qparams), rounding.single(qparams.scale), *map(float, how))
    return _pool(x, axes, constants, rule, is_adaptive=windows is None)


def _pool(
    x: Tensor, axes: list[Axis], constants: Average | None, rule: AveragingRule | None, is_adaptive: bool
) -> Tensor:
    batch, channels = x.shape[:2]
    result = strides.empty([batch, channels, *(axis.output_size for axis in axes)], True, x)
    pixels, unit = result.numel() // channels, math.gcd(channels, tiles.VECTOR_BYTES)
    columns = tiles.CHANNELS if channels > 1 else 1
    has_large_windows = is_adaptive and pixels // batch <= MOST_LARGE_WINDOWS  # a program's threads then share one
    rows, taps = (1, tiles.ELEMENTS // columns) if has_large_windows else (tiles.ELEMENTS // columns, 1)
    reach = [axis.output_size * axis.stride + axis.kernel * axis.dilation for axis in axes]
    launch(
        pool,
        triton.cdiv(pixels, rows) * triton.cdiv(channels, columns),
        x.device,
        x=strides.with_channels_innermost(x),
        result=result,
        average=constants,
        axes=tuple(encoded(*axis) for axis in axes),
        pixels=pixels,
        channel_units=channels // unit,
        taps=math.prod(axis.kernel for axis in axes),
        VECTOR_LOOP=rule and rule.vector_loop,
        SCALAR_LOOP=rule and rule.scalar_loop,
        IS_ADAPTIVE=is_adaptive,
        LOWEST=torch.iinfo(x.dtype).min,
        UNIT=unit,
        PIXELS=rows,
        TAPS=taps,
        CHANNELS=columns,
        INDEX=index_type(x.numel(), result.numel(), *reach),
    )
    return result


@kernel
def pool(
    x: tl.tensor,
    result: tl.tensor,
    average: Average,
    axes: tl.tuple,
    pixels: int,
    channel_units: int,
    taps: int,
    VECTOR_LOOP: tl.constexpr,
    SCALAR_LOOP: tl.constexpr,
    IS_ADAPTIVE: tl.constexpr,
    LOWEST: tl.constexpr,
    UNIT: tl.constexpr,
    PIXELS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Without an `average` it takes the maximum. Its tiles are (pixels, taps, channels)."""
    channels = channel_units * UNIT
    program, channel_tiles = tl.program_id(0).to(INDEX), tl.cdiv(channels, CHANNELS)
    pixel = program // channel_tiles * PIXELS + tl.arange(0, PIXELS)[:, None, None]
    channel = program % channel_tiles * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    mask = (pixel < pixels) & (channel < channels)

    axes = decoded_axes(axes)
    image, positions = located(pixel, axes)
    starts: tl.tuple = ()
    ends: tl.tuple = ()
    for index in tl.static_range(len(axes)):
        axis, position = axes[index], positions[index]
        if IS_ADAPTIVE:
            start = (position.to(tl.int64) * axis.input_size // axis.output_size).to(INDEX)
            end = tl.cdiv((position.to(tl.int64) + 1) * axis.input_size, axis.output_size).to(INDEX)
        else:
            start = position * axis.stride - axis.padding
            end = start + axis.kernel * axis.dilation
        starts, ends = starts + (start,), ends + (end,)

    neutral: tl.constexpr = LOWEST if average is None else 0
    total = tl.full((PIXELS, TAPS, CHANNELS), neutral, tl.int32)
    for first_tap in range(0, taps, TAPS):
        tap = first_tap + tl.arange(0, TAPS)[None, :, None]
        source, is_inside, taps_within = image, mask & (tap < taps), taps
        for index in tl.static_range(len(axes)):
            axis = axes[index]
            taps_within //= axis.kernel
            at = starts[index] + tap // taps_within % axis.kernel * axis.dilation
            is_inside &= (at >= 0) & (at < tl.minimum(ends[index], axis.input_size))
            source = source * axis.input_size + at
        values = tl.load(x + source * channels + channel, is_inside, neutral).to(tl.int32)
        total = tl.maximum(total, values) if average is None else total + values

    if average is None:
        y = tl.max(total, 1, keep_dims=True).to(result.dtype.element_ty)
    else:
        sums = tl.sum(total, 1, keep_dims=True)
        y = _averaged(sums, starts, ends, axes, average, SCALAR_LOOP)
        if VECTOR_LOOP != SCALAR_LOOP:
            in_vectors = _averaged(sums, starts, ends, axes, average, VECTOR_LOOP)
            y = tl.where(channel < channels // VECTOR_CHANNELS * VECTOR_CHANNELS, in_vectors, y)
        y = formulas.as_stored(y, result)
    tl.store(result + pixel * channels + channel, y, mask)


@device_function
def _averaged(
    sums: tl.tensor, starts: tl.tuple, ends: tl.tuple, axes: tl.tuple, average: Average, FORMULA: tl.constexpr
) -> tl.tensor:
    """Each of the formulas of `engines/pooling.py`."""
    count, padded_count, one = 1, 1, tl.full(starts[0].shape, 1.0, tl.float32)
    inverse_lengths = one
    for index in tl.static_range(len(axes)):
        axis, start, end = axes[index], starts[index], ends[index]
        length = tl.minimum(end, axis.input_size) - tl.maximum(start, 0)
        count *= length.to(tl.int32)
        padded_count *= (tl.minimum(end, axis.input_size + axis.padding) - start).to(tl.int32)
        inverse_lengths = tl.div_rn(inverse_lengths, length.to(tl.float32))
    divisor = tl.where(average.counts_padding != 0, padded_count, count).to(tl.float32)
    divisor = tl.where(average.divisor != 0, average.divisor, divisor)
    target, shift = average.target, 0.0
    centred = (sums - count * tl.cast(target.zero_point, tl.int32)).to(tl.float32)
    inverse = tl.div_rn(one, divisor)
    thrice_inverted = tl.div_rn(one, tl.div_rn(one, inverse))
    if FORMULA == "qnnpack":
        steps, shift = centred * tl.div_rn(one * average.scale, divisor * average.scale), target.zero_point
    elif FORMULA == "zero point after":
        steps, shift = centred * inverse, target.zero_point
    elif FORMULA == "zero point before":
        steps = centred * thrice_inverted + target.zero_point
    elif FORMULA == "zero point fused":
        steps = formulas.fma(centred, thrice_inverted, target.zero_point)
    elif FORMULA == "sum times factor":
        steps = sums.to(tl.float32) * inverse_lengths
    else:
        steps = tl.div_rn(sums.to(tl.float32), divisor)
    return formulas.to_integers(steps, shift, target)
