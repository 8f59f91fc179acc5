"""Convolutions and linear layers, static and dynamic. A convolution's result is channels last."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.native.programs import elementwise, epilogues
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.elementwise import FULL_RANGE, Bounds
from qconvert.backends.native.programs.movement import dense, reshape
from qconvert.backends.native.programs.structs import Struct
from qconvert.backends.native.programs.values import (
    FLOAT32,
    UINT8,
    ByteQParams,
    Shape,
    View,
    ceil_div,
    channels_last,
    supported,
)
from qconvert.backends.native.programs.weights import PackedWeights, geometry_of, packed
from qconvert.backends.native.programs.windows import ConvWindows, emit_conv
from qconvert.engines.base import Dense, Rounding
from qconvert.engines.releases import ZeroPoint
from qconvert.model import Convolution


class Residual(NamedTuple):
    """An add that follows a layer: its other input, and its own qparams, bounds and rounding."""

    other: View
    qparams: ByteQParams
    bounds: Bounds
    rounding: Rounding


def static(
    builder: Builder,
    x: View,
    layer: Dense,
    rounding: Rounding,
    qparams: ByteQParams,
    bounds: Bounds = FULL_RANGE,
    residual: Residual | None = None,
) -> View:
    """The layer's result is requantized to `qparams` and clamped to `bounds` before any residual is added."""
    if residual and (geometry_of(layer).transposed or residual.other.shape != _output_shape(x, layer)):
        return elementwise.add(builder, static(builder, x, layer, rounding, qparams, bounds), *residual)
    weights = packed(layer, builder.isa)
    epilogue = epilogues.to_uint8(builder, layer, weights, rounding, x.quantized, qparams, bounds)
    other = None
    if residual:
        other, *add = residual
        epilogue.add, qparams = elementwise.add_parameters(qparams, other.quantized, *add), residual.qparams  # type: ignore[arg-type]
    result = _apply(builder, x, elementwise.constant_qparams(x.quantized), layer, weights, epilogue, UINT8, other)
    return replace(result, qparams=qparams)


def static_to_float(builder: Builder, x: View, layer: Dense, rounding: Rounding) -> View:
    return to_float(builder, x, elementwise.constant_qparams(x.quantized), layer, rounding)


def with_float_residual(
    builder: Builder,
    x: View,
    layer: Dense,
    rounding: Rounding,
    other: View,
    qparams: ByteQParams,
    bounds: Bounds,
    zero_point: ZeroPoint = "fused",
) -> View:
    """`other` is dequantized and added to the layer's float result, and only the sum is quantized."""
    supported(not geometry_of(layer).transposed and other.shape == _output_shape(x, layer), "the shapes differ")
    weights = packed(layer, builder.isa)
    epilogue = epilogues.to_sum(builder, layer, weights, rounding, x.quantized, other.quantized, qparams, bounds)
    epilogue.adds_zero_point_after = int(zero_point == "after")
    result = _apply(builder, x, elementwise.constant_qparams(x.quantized), layer, weights, epilogue, UINT8, other)
    return replace(result, qparams=qparams)


def dynamic(
    builder: Builder, x: View, layer: Dense, rounding: Rounding, reduce_range: bool, zero_point: ZeroPoint = "fused"
) -> View:
    return to_float(builder, *elementwise.quantize_dynamic(builder, x, reduce_range, zero_point), layer, rounding)


def to_float(builder: Builder, x: View, qparams: View, layer: Dense, rounding: Rounding) -> View:
    """Runs a layer with a float result. `qparams` is the operand that holds the scale and zero point of `x`."""
    weights = packed(layer, builder.isa)
    return _apply(builder, x, qparams, layer, weights, epilogues.to_float(builder, layer, weights, rounding), FLOAT32)


def has_height_of_one(layer: object) -> bool:
    """Whether this may be a 1-d convolution, which torch packs as a 2-d one of height 1."""
    if not (isinstance(layer, Convolution) and layer.rank == 2 and layer.kernel[0] == 1):
        return False
    geometry = geometry_of(layer)
    return (geometry.stride[0], geometry.padding[0], geometry.output_padding[0]) == (1, 0, 0)


def _as_images(x: View) -> View:
    return replace(x, shape=(*x.shape[:2], 1, x.shape[2]), strides=(*x.strides[:2], 0, x.strides[2]))


def _output_shape(x: View, layer: Dense) -> Shape:
    if len(x.shape) == 3 and has_height_of_one(layer):
        batch, channels, _, length = _output_shape(_as_images(x), layer)
        return batch, channels, length
    if not isinstance(layer, Convolution):
        supported(x.shape[-1:] == (layer.in_channels,), "the input does not fit the layer")
        return (*x.shape[:-1], layer.out_channels)
    supported(len(x.shape) == layer.rank + 2 and x.shape[1] == layer.in_channels, "the input does not fit the layer")
    g = geometry_of(layer)
    axes = zip(x.shape[2:], layer.kernel, g.stride, g.padding, g.dilation, g.output_padding, strict=True)
    if g.transposed:
        size = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in axes]
    else:
        size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes]
    supported(all(length > 0 for length in size), "the input is too small for the kernel")
    return (x.shape[0], layer.out_channels, *size)


def _apply(
    builder: Builder,
    x: View,
    qparams: View,
    layer: Dense,
    weights: PackedWeights,
    epilogue: Struct,
    dtype: np.dtype[Any],
    residual: View | None = None,
) -> View:
    if len(x.shape) == 3 and has_height_of_one(layer):
        images = _apply(
            builder, _as_images(x), qparams, layer, weights, epilogue, dtype, residual and _as_images(residual)
        )
        return replace(images, shape=_output_shape(x, layer), strides=(*images.strides[:2], images.strides[3]))
    shape, geometry = _output_shape(x, layer), geometry_of(layer)
    if isinstance(layer, Convolution):
        order, size = channels_last(len(shape)), shape[2:]
        x = x.permute(order)
    else:
        order, size = tuple(range(len(shape))), (prod(shape[:-1]),)
        x = reshape(builder, x, (1, *size, x.shape[-1]))
    if weights.is_depthwise:  # with a channel multiplier, each input channel is repeated for each of its outputs
        x = replace(x, shape=(*x.shape, weights.group_outputs // layer.in_channels), strides=(*x.strides, 0))
        x = reshape(builder, x, (*x.shape[:-2], weights.group_outputs))
    x = reshape(builder, x, x.shape)
    if geometry.transposed:
        return _transposed(builder, x, qparams, layer, weights, epilogue, dtype, shape)
    windows = ConvWindows(size, geometry.stride, geometry.dilation, geometry.padding)
    result, residual = View.empty(shape, dtype, None, order), residual and dense(builder, residual, order)
    emit_conv(builder, weights, windows, epilogue, result, x, residual, qparams)
    return result


def _transposed(
    builder: Builder,
    x: View,
    qparams: View,
    layer: Dense,
    weights: PackedWeights,
    epilogue: Struct,
    dtype: np.dtype[Any],
    shape: Shape,
) -> View:
    """Compute every phase of the stride as channels of its own, move the phases into place, and crop the padding."""
    geometry, (batch, channels, *size) = geometry_of(layer), shape
    rank, groups, strides = len(size), geometry.groups, geometry.stride
    counts = tuple(ceil_div(p + n, s) for p, n, s in zip(geometry.padding, size, strides, strict=True))
    phases = View.empty((batch, *counts, groups, *strides, channels // groups), dtype)
    windows = ConvWindows(counts, (1,) * rank, (1,) * rank, tuple(length - 1 for length in weights.kernel))
    emit_conv(builder, weights, windows, epilogue, phases, x, None, qparams)
    spatial_axes = (axis for index in range(1, rank + 1) for axis in (index, index + rank + 1))
    interleaved = phases.permute((0, *spatial_axes, rank + 1, 2 * rank + 2))
    result = reshape(builder, interleaved, (batch, *(n * s for n, s in zip(counts, strides, strict=True)), channels))
    for axis, (start, length) in enumerate(zip(geometry.padding, size, strict=True), 1):
        result = result.narrow(axis, start, length)
    return result.permute((0, rank + 1, *range(1, rank + 1)))
