"""The kernels of convolutions and linear layers. A linear layer is a convolution without spatial axes.

Inputs and results are channels last. Each is quint8, held either as uint8 or as int8 that is 128 lower. The tensor
cores take the latter straight from shared memory.
"""

from typing import Any, NamedTuple

import triton.language as tl

from qconvert.backends.triton import formulas
from qconvert.backends.triton.launch import device_function, kernel
from qconvert.backends.triton.windows import decoded_axes, located

PADDING_ROWS = tl.constexpr(128)  # so that the loads of padding do not all wait for one cache line
PADDING_COLUMNS = tl.constexpr(256)  # at least any tile's depth


class Epilogue(NamedTuple):
    """What turns a layer's sums into its results. `rounding.Scaling` explains the four fields that it shares."""

    weight_sums: Any  # of each output channel, less the weight's zero point
    multiplier: Any
    bias: Any
    bias_factor: float
    input_scale: float
    target: Any = None  # a `Quantizing`, if the layer's result is quantized
    with_residual: Any = None  # a `Binary`, whose `a` is the layer's result


class Dimensions(NamedTuple):
    """The sizes of a layer for which its kernel is compiled."""

    kernel: tuple[int, ...]
    spread: tuple[int, ...]  # a transposed convolution's stride
    taps: int  # the positions in its kernel
    input_unit: int  # a power of two that divides a group's input channels
    output_unit: int
    channels_per_turn: int  # if that is less than the tile's depth, a turn takes several taps


@kernel
def dense(
    x: tl.tensor,
    weight: tl.tensor,
    weight_zero_point: tl.tensor,
    padding: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    dynamic_qparams: tl.tensor,
    epilogue: Epilogue,
    axes: tl.tuple,
    rows: int,
    zero_point: int,
    groups: int,
    input_units: int,
    output_units: int,
    depth_units: int,
    LAYER: tl.constexpr,
    FORMULA: tl.constexpr,
    RESIDUAL_FORMULA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """An implicit GEMM. `weight` is (output channels, depth), and `padding` is filled with the input's zero point.

    Sizes come in units, from which the compiler learns how far loads and stores may be vectorized.
    """
    inputs, outputs = input_units * LAYER.input_unit, output_units * LAYER.output_unit
    # Neighbouring programs read the same rows, which then come from the cache.
    program, column_tiles = tl.program_id(0).to(INDEX), tl.cdiv(outputs, COLUMNS)
    group = program // column_tiles % groups
    row = program // (column_tiles * groups) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel, has_column = group * outputs + column, column < outputs

    axes = decoded_axes(axes)
    image, positions = located(tl.minimum(row, rows - 1), axes)
    weight += channel * depth_units * DEPTH + tl.arange(0, DEPTH)[:, None]
    lane, turns_per_tap = tl.arange(0, DEPTH)[None, :], tl.cdiv(inputs, DEPTH)
    sums, row_sums = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    for turn in range(depth_units):
        if LAYER.channels_per_turn < DEPTH:
            tap = (turn * DEPTH + lane) // LAYER.channels_per_turn
            input_channel = lane % LAYER.channels_per_turn
        elif LAYER.taps == 1:
            tap, input_channel = 0, turn * DEPTH + lane
        else:
            tap, input_channel = turn // turns_per_tap, turn % turns_per_tap * DEPTH + lane
        pixel, is_inside = _input_pixel(image, positions, tap, axes, LAYER)
        source = x + (pixel * groups + group) * inputs + input_channel
        if len(axes) > 0:  # a load that fills in anything but zeros could not go straight to shared memory
            source = tl.where(is_inside, source, padding + row % PADDING_ROWS * PADDING_COLUMNS + lane)
        left = tl.load(source, input_channel < inputs, 0)
        if x.dtype.element_ty == tl.uint8:
            left = (left ^ 128).to(tl.int8, bitcast=True)
        sums = tl.dot(left, tl.load(weight + turn * DEPTH, has_column, 0), sums, out_dtype=tl.int32)
        if weight_zero_point is not None:
            row_sums += tl.sum(left.to(tl.int32), 1, keep_dims=True)
    if weight_zero_point is not None:
        sums -= row_sums * tl.load(weight_zero_point + channel, has_column, 0)

    zero_point = _zero_point(zero_point, dynamic_qparams)
    at, mask = row * groups * outputs + channel, (row < rows) & has_column
    y = _scaled(sums, zero_point - 128, channel, has_column, epilogue, dynamic_qparams, FORMULA)
    _finish(y, residual, result, at, mask, epilogue, RESIDUAL_FORMULA)


@kernel
def depthwise(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    dynamic_qparams: tl.tensor,
    epilogue: Epilogue,
    axes: tl.tuple,
    rows: int,
    zero_point: int,
    output_units: int,
    LAYER: tl.constexpr,
    OUTPUTS_PER_INPUT: tl.constexpr,
    FORMULA: tl.constexpr,
    RESIDUAL_FORMULA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """`weight` is (taps, output channels), less its zero point."""
    outputs = output_units * LAYER.output_unit
    inputs = outputs // OUTPUTS_PER_INPUT
    program, column_tiles = tl.program_id(0).to(INDEX), tl.cdiv(outputs, COLUMNS)
    row = program // column_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    channel = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_column = channel < outputs
    mask = (row < rows) & has_column

    axes = decoded_axes(axes)
    image, positions = located(row, axes)
    zero_point = _zero_point(zero_point, dynamic_qparams) - (128 if x.dtype.element_ty == tl.int8 else 0)
    sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    for tap in tl.range(LAYER.taps, loop_unroll_factor=3):
        pixel, is_inside = _input_pixel(image, positions, tap, axes, LAYER)
        source = x + pixel * inputs + channel // OUTPUTS_PER_INPUT
        values = tl.load(source, mask & is_inside, zero_point.to(x.dtype.element_ty))
        sums += values.to(tl.int32) * tl.load(weight + tap * outputs + channel, has_column, 0).to(tl.int32)

    y = _scaled(sums, zero_point, channel, has_column, epilogue, dynamic_qparams, FORMULA)
    _finish(y, residual, result, row * outputs + channel, mask, epilogue, RESIDUAL_FORMULA)


@device_function
def _input_pixel(
    image: tl.tensor, positions: tl.tuple, tap: tl.tensor, axes: tl.tuple, LAYER: tl.constexpr
) -> tl.tuple:
    """The index of the pixel under this tap of each window, and whether there is one, or only padding."""
    offsets: tl.tuple = ()
    for index in tl.static_range(len(axes) - 1, -1, -1):
        offsets = (tap % LAYER.kernel[index],) + offsets
        tap //= LAYER.kernel[index]
    pixel, is_inside = image, True
    for index in tl.static_range(len(axes)):
        axis = axes[index]
        at = positions[index] * axis.stride - axis.padding + offsets[index] * axis.dilation
        is_inside = (at >= 0) & is_inside
        if LAYER.spread[index] > 1:
            is_inside &= at % LAYER.spread[index] == 0
            at //= LAYER.spread[index]
        is_inside &= at < axis.input_size
        pixel = pixel * axis.input_size + at
    return pixel, is_inside


@device_function
def _zero_point(zero_point: int, dynamic_qparams: tl.tensor) -> tl.tensor:
    if dynamic_qparams is None:
        return zero_point
    else:
        return tl.load(dynamic_qparams + 1).to(tl.int32)


@device_function
def _scaled(
    sums: tl.tensor,
    zero_point: tl.tensor,
    channel: tl.tensor,
    has_column: tl.tensor,
    epilogue: Epilogue,
    dynamic_qparams: tl.tensor,
    FORMULA: tl.constexpr,
) -> tl.tensor:
    """`rounding.requantize` or `rounding.to_float`, of sums from which the input's zero point is yet to be taken."""
    sums -= zero_point * tl.load(epilogue.weight_sums + channel, has_column, 0)
    multiplier = tl.load(epilogue.multiplier + channel, has_column, 0)
    bias, target = tl.load(epilogue.bias + channel, has_column, 0), epilogue.target
    if dynamic_qparams is not None:
        multiplier *= tl.load(dynamic_qparams)
    if FORMULA == "bias added":  # the bias's type decides that of the sum
        return formulas.to_integers((sums + bias).to(tl.float32) * multiplier, target.zero_point, target)
    elif FORMULA == "bias fused":
        with_bias = formulas.fma(bias, epilogue.bias_factor, sums.to(tl.float32))
        return formulas.to_integers(with_bias * multiplier, target.zero_point, target)
    elif FORMULA == "onednn":
        values = sums.to(tl.float32) * epilogue.input_scale * multiplier + bias
        return formulas.to_integers(values * target.inverse_scale + target.zero_point, 0.0, target)
    elif FORMULA == "float fused":
        return formulas.fma(sums.to(tl.float32), multiplier, bias)
    else:
        return sums.to(tl.float32) * multiplier + bias


@device_function
def _finish(
    y: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    epilogue: Epilogue,
    RESIDUAL_FORMULA: tl.constexpr,
) -> None:
    if residual is not None:
        other, constants = tl.load(residual + at, mask).to(tl.float32), epilogue.with_residual
        if residual.dtype.element_ty == tl.int8:
            other += 128.0
        if RESIDUAL_FORMULA == "float add":
            y = formulas.quantize(y + formulas.dequantize(other, constants.b), constants.target)
        else:
            y = formulas.binary(y, other, constants, RESIDUAL_FORMULA)
    if result.dtype.element_ty == tl.int8:
        y -= 128.0
    if result.dtype.element_ty != tl.float32:
        y = formulas.as_stored(y, result)
    tl.store(result + at, y, mask)
