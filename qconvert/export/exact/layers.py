"""Convolutions and linear layers: the exact sums of their integers, and then the engine's rounding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.int_gemm import centred_weight
from qconvert.engines.base import Dense, Rounding
from qconvert.engines.releases import ZeroPoint
from qconvert.export.exact import formulas
from qconvert.export.passes.lower import convolve, stored_weights
from qconvert.model import Geometry, Linear
from qconvert.model.arrays import along_axis
from qconvert.tensors import QParams

CPU = torch.device("cpu")
WHOLE_FLOATS = 2**24  # float32 holds every integer up to this


class Product(NamedTuple):
    """How a target computes `sum((x - zero_point) * (weight - weight_zero_point))` for one layer."""

    weight: Tensor
    weight_zero_point: Tensor | None
    # Takes the 8-bit `x`, its zero point and the two tensors above. Its result may have any dtype that holds the sums.
    sums: Callable[[Tensor, Tensor | int, Tensor, Tensor | None], Tensor]


def largest_weight_sum(layer: Dense) -> int:
    """No partial sum is larger than this times the span of the input, in whichever order the products are added."""
    rows = centred_weight(layer).reshape(layer.out_channels, -1)
    return int(max(each.clip(min=0).sum(1, dtype=np.int64).max() for each in (rows, -rows)))


def product_in_floats(layer: Dense, highest_input: int) -> Product:
    """Core ATen has no int8 product. Where float32 could not hold the sums, the input is taken a few bits at a time."""
    weight, _, zero_point, _ = stored_weights(layer, transpose=isinstance(layer, Linear))
    span = WHOLE_FLOATS // max(largest_weight_sum(layer), 1)
    base = 2 ** max(span.bit_length() - 1, 1)

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        if isinstance(layer, Linear):
            return x @ weight
        # Rounding changes no value here. It stops a runtime from folding the scales that follow into the weight.
        return convolve(x, weight, None, layer.geometry or Geometry.plain(layer.rank)).round()

    def by_digits(x: Tensor, weight: Tensor, largest: int) -> Tensor:
        if largest < max(span, 2):
            return multiply(x, weight)
        high = (x * (1 / base)).round()
        upper, lower = by_digits(high, weight, round(largest / base)), multiply(x - high * base, weight)
        return upper.double() * base + lower.double()

    def sums(x: Tensor, x_zero_point: Tensor | int, weight: Tensor, zero_point: Tensor | None) -> Tensor:
        values, weight = x.float(), weight.float()
        if zero_point is not None:
            axis = 1 if isinstance(layer, Linear) else layer.weight.axis or 0
            weight = weight - zero_point.float().reshape(along_axis(axis, weight.ndim))
        is_centered = isinstance(x_zero_point, int) and not x_zero_point
        return by_digits(values if is_centered else values - x_zero_point, weight, highest_input + 1)

    return Product(weight, zero_point, sums)


def sums_of(x: Tensor, zero_point: Tensor | int, product: Product) -> Tensor:
    return product.sums(x, zero_point, product.weight, product.weight_zero_point)


class Requantization(NamedTuple):
    """A static layer's vectors, which broadcast along the channels of its sums."""

    multiplier: Tensor
    scaled_bias: Tensor  # float64 if adding it in float32 would round otherwise than the engine
    input_scale: float
    rule: Rounding


def requantization(layer: Dense, source: QParams, target: QParams, rule: Rounding) -> Requantization:
    multiplier, bias, bias_factor, input_scale = rounding.SCALINGS[rule](
        rounding.Channels.of(layer, CPU), source, target
    )
    if bias_factor is not None:
        # The engine's fused multiply-add. With so few fractional bits, float64 adds the product to a sum exactly.
        fractions = (multiplier.double() * formulas.FRACTIONS).log2().ceil().clamp(min=0).exp2()
        bias = formulas.to_odd(bias.double() * bias_factor * fractions) / fractions
    holds_sums = rule != "qnnpack" or 255 * largest_weight_sum(layer) <= WHOLE_FLOATS
    bias = bias.float() if holds_sums and torch.equal(bias.float().to(bias.dtype), bias) else bias
    return Requantization(*_along_channels(layer, multiplier, bias), input_scale, rule)


def requantized(sums: Tensor, constants: Requantization, target: QParams) -> tuple[Tensor, int]:
    """The steps, and what to add to them once they are rounded."""
    bias, rule = constants.scaled_bias, constants.rule
    if rule == "onednn":
        values = sums.float() * constants.input_scale * constants.multiplier + bias
        # oneDNN's formula is for uint8, which holds the values of int8 with 128 added.
        lowest = target.bounds[0]
        return values * rounding.inverse(target.scale) + (target.zero_point - lowest), lowest
    sums = sums if rule == "qnnpack" else sums.float()  # qnnpack adds its bias to the integers
    return (sums.to(bias.dtype) + bias).float() * constants.multiplier, target.zero_point


class Rescaling(NamedTuple):
    """The vectors of a layer whose result is float."""

    weight_scale: Tensor
    bias: Tensor | None
    rule: Rounding


def rescaling(layer: Dense, rule: Rounding) -> Rescaling:
    channels = rounding.Channels.of(layer, CPU)
    scale, bias = _along_channels(layer, channels.scale, channels.bias)
    return Rescaling(scale if channels.per_channel else scale[:1].clone(), bias if bias.any() else None, rule)


def rescaled(sums: Tensor, input_scale: Tensor | float, constants: Rescaling) -> Tensor:
    sums, scale = sums.float(), constants.weight_scale * input_scale
    if constants.bias is None:
        return sums * scale
    if constants.rule == "fbgemm":
        return formulas.fma(sums, scale, constants.bias)
    return (sums.double() * scale.double()).float() + constants.bias  # in float32, onnxruntime would fuse the two


def dynamic(
    to_integers: Callable[[Tensor, int, torch.dtype], Tensor],
    x: Tensor,
    constants: tuple[Product, Rescaling, ZeroPoint],
    reduce_range: bool,
) -> Tensor:
    product, vectors, input_rounding = constants
    scale, zero_point = formulas.dynamic_qparams(x, reduce_range)
    if input_rounding == "fused":
        steps = formulas.fused_steps(x, scale.reciprocal().double(), zero_point.double())
    else:
        steps = (x * scale.reciprocal()).round() + zero_point
    return rescaled(sums_of(to_integers(steps, 0, torch.uint8), zero_point, product), scale, vectors)


def _along_channels(layer: Dense, *vectors: Tensor) -> tuple[Tensor, Tensor]:
    shape = [-1] if isinstance(layer, Linear) else [-1, *[1] * layer.rank]
    first, second = (each.reshape(shape).clone() for each in vectors)
    return first, second
