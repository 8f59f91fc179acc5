"""Requantization for each engine, with every intermediate result rounded as that engine's kernels round it.

Each rounding is a separate torch operation, and none divides by a scalar, so that all devices give the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.engines.base import Dense, Rounding
from qconvert.engines.releases import ZeroPoint
from qconvert.model import Linear
from qconvert.model.layers import per_output_channel
from qconvert.tensors import QParams, QTensor, from_array

SMALLEST_DYNAMIC_SCALE = float(np.float32(6.1e-5))
ONE = np.float32(1)
# Adding this rounds a float32 half to even, and leaves the integer in its lowest bits.
ROUNDER = 1.5 * 2**23


def single(value: float) -> float:
    """Rounds to float32."""
    return float(np.float32(value))


def inverse(value: float) -> float:
    return float(ONE / np.float32(value))


def fma(factor: Tensor, other: Tensor | float, addend: Tensor | float) -> Tensor:
    """`factor * other + addend` of float32 values, rounded once, as a CPU's fused multiply-add does."""
    product = factor.double() * other  # the product is exact
    total = product + addend
    # The float64 sum may round onto a tie between two float32. So if it is inexact, take its odd neighbor.
    part = total - product
    error = (product - (total - part)) + (addend - part)
    bits = total.view(torch.int64)
    odd = (bits - (error * total.sign() < 0).long()) | 1
    return torch.where(error.abs() > 0, odd, bits).view(torch.float64).float()


def to_integers(steps: Tensor, qparams: QParams, *, shift: int = 0, relu: bool = False) -> Tensor:
    """Round half to even, add `shift`, and clamp. Overwrites `steps`."""
    low, high = qparams.bounds
    steps = steps.round_().double() if qparams.dtype == torch.int32 else steps.round_()
    if shift:
        steps += shift
    return steps.clamp_(qparams.zero_point if relu else low, high).to(qparams.dtype)


def quantize(values: Tensor, qparams: QParams, zero_point: ZeroPoint = "fused") -> Tensor:
    if zero_point == "after":  # `fma` is used here too, so that the result has the same strides
        return to_integers(fma(values.float(), inverse(qparams.scale), 0), qparams, shift=qparams.zero_point)
    return to_integers(fma(values.float(), inverse(qparams.scale), qparams.zero_point), qparams)


def quantize_scalar(value: float, qparams: QParams) -> int:
    low, high = qparams.bounds
    steps = min(high, max(low, value * inverse(qparams.scale) + qparams.zero_point))
    return min(round(single(steps)), high)


def clamp_bounds(qparams: QParams, low: float | None, high: float | None) -> tuple[int, int]:
    """The integers between which `clamp` keeps a quantized tensor."""
    lowest, highest = qparams.bounds
    return (
        lowest if low is None else quantize_scalar(low, qparams),
        highest if high is None else quantize_scalar(high, qparams),
    )


def every_byte(qparams: QParams) -> QTensor:
    """The 256 values of an 8-bit type, in the order of their bytes, from which a table of results is computed."""
    return QTensor.of(qparams, torch.arange(256, device="cpu").to(qparams.dtype))


def vector_dequantize(x: QTensor) -> Tensor:
    """Dequantizes with one fused multiply-add, as the vectorized x86 kernels do."""
    scale = single(x.scale)
    return (x.data.double() * scale + single(-x.zero_point * scale)).float()  # an fma, since float64 holds this sum


def dynamic_qparams(values: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover the range of `values`, as float32 tensors on the same device."""
    low, high = values.aminmax() if values.numel() else (values.new_zeros(()),) * 2
    return qparams_for_range(low, high, reduce_range)


def qparams_for_range(low: Tensor, high: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    low, high = low.double().clamp(max=0), high.double().clamp(min=0)
    steps = torch.full_like(low, 127 if reduce_range else 255)
    scale = (high - low) / steps
    scale = torch.where(scale.float().reciprocal().isinf(), 0.1, scale)
    zero_point = torch.minimum((-low / scale).round(), steps)
    return scale.clamp(min=SMALLEST_DYNAMIC_SCALE).float(), zero_point.float()


@dataclass(frozen=True)
class Channels:
    """A layer's weight scale and bias, as float32 vectors with one element for each output channel."""

    scale: Tensor
    bias: Tensor
    per_channel: bool
    is_linear: bool

    @classmethod
    def of(cls, layer: Dense, device: torch.device) -> "Channels":
        bias = np.zeros(layer.out_channels, np.float32) if layer.bias is None else layer.bias
        scale, is_per_channel = per_output_channel(layer)[0], layer.weight.axis is not None
        return cls(from_array(scale, device), from_array(bias, device), is_per_channel, isinstance(layer, Linear))


class Scaling(NamedTuple):
    """The constants that turn a layer's int32 sums into steps of its output scale. `requantize` has the formulas."""

    multiplier: Tensor
    bias: Tensor
    bias_factor: Tensor | None = None  # used by fbgemm, if the weight has one scale
    input_scale: float = 1.0  # used by oneDNN


def _fbgemm(channels: Channels, source: QParams, target: QParams) -> Scaling:
    scale = channels.scale * single(source.scale)
    multiplier = scale / torch.full_like(scale, target.scale)
    if channels.per_channel:
        return Scaling(multiplier, channels.bias / scale)
    return Scaling(multiplier, channels.bias, scale.reciprocal())


def _qnnpack(channels: Channels, source: QParams, target: QParams) -> Scaling:
    scale = channels.scale * single(source.scale)
    bias = (channels.bias * scale.reciprocal()).round().double()  # not int32, which overflows in qnnpack
    return Scaling(scale * inverse(target.scale), bias)


def _onednn(channels: Channels, source: QParams, target: QParams) -> Scaling:
    # Torch hands oneDNN the inverses of scales, and oneDNN inverts them back.
    scale = channels.scale.reciprocal().reciprocal() if channels.is_linear else channels.scale
    return Scaling(scale, channels.bias, input_scale=inverse(inverse(source.scale)))


SCALINGS: dict[Rounding, Callable[[Channels, QParams, QParams], Scaling]] = {
    "fbgemm": _fbgemm,
    "qnnpack": _qnnpack,
    "onednn": _onednn,
}


def requantize(sums: Tensor, scaling: Scaling, target: QParams, relu: bool, rounding: Rounding) -> Tensor:
    multiplier, bias, bias_factor, input_scale = scaling
    if rounding == "onednn":
        values = sums.float().mul_(input_scale).mul_(multiplier).add_(bias)
        return to_integers(values.mul_(inverse(target.scale)).add_(target.zero_point), target, relu=relu)
    with_bias = (sums + bias).float() if bias_factor is None else fma(bias, bias_factor, sums.float())
    return to_integers(with_bias.mul_(multiplier), target, shift=target.zero_point, relu=relu)


def to_float(sums: Tensor, channels: Channels, input_scale: Tensor | float, rounding: Rounding) -> Tensor:
    scale = channels.scale * input_scale
    return fma(sums.float(), scale, channels.bias) if rounding == "fbgemm" else sums * scale + channels.bias


class FixedPoint(NamedTuple):
    """qnnpack's add multiplies each operand by an integer, and shifts their sum right by so many `bits`."""

    multipliers: list[int]
    bits: int


def fixed_point(a: QParams, b: QParams, target: QParams, rounding: Rounding) -> FixedPoint | None:
    """Returns None if torch adds in floats. Torch also does that when it broadcasts, which the caller checks."""
    ratios = [float(np.float32(x.scale) / np.float32(target.scale)) for x in (a, b)]
    if not (rounding == "qnnpack" and target.dtype == torch.uint8 and 2**-14 <= max(ratios) < 2**8):
        return None
    bits = 21 - int(np.floor(np.log2(max(ratios))))
    return FixedPoint([round(ratio * 2**bits) for ratio in ratios], bits)


def add(a: QTensor, b: QTensor, target: QParams, relu: bool, rounding: Rounding) -> Tensor:
    if (fixed := fixed_point(a.qparams, b.qparams, target, rounding)) and a.shape == b.shape:
        left, right = ((x.data.int() - x.zero_point) * by for x, by in zip((a, b), fixed.multipliers, strict=True))
        total = left + right
        steps = ((total.abs().long() + (1 << fixed.bits - 1)) >> fixed.bits) * total.sign()
        return to_integers(steps.float(), target, shift=target.zero_point, relu=relu)
    steps = (vector_dequantize(a) + vector_dequantize(b)).mul_(inverse(target.scale))
    return to_integers(steps, target, shift=target.zero_point, relu=relu)


def mul_multiplier(a: QParams, b: QParams, target: QParams) -> float:
    return single(single(a.scale) * single(b.scale)) * inverse(target.scale)


def mul(a: QTensor, b: QTensor, target: QParams, relu: bool) -> Tensor:
    left, right = (x.data.to(torch.float64 if target.dtype == torch.int32 else torch.float32) for x in (a, b))
    steps = (left.sub_(a.zero_point) * right.sub_(b.zero_point)).mul_(mul_multiplier(a.qparams, b.qparams, target))
    return to_integers(steps, target, shift=target.zero_point, relu=relu)


def is_along_last_channels(tensors: Sequence[QTensor], dim: int) -> bool:
    """Whether torch concatenates with its channels-last kernel, which rounds in another order."""
    return dim == 1 and all(x.data.is_contiguous(memory_format=torch.channels_last) for x in tensors)


def for_cat(x: QTensor, target: QParams, relu: bool, along_last_channels: bool, zero_point: ZeroPoint) -> Tensor:
    """Requantizes one input of `cat` to the qparams of the result."""
    if x.qparams == target and not relu:
        return x.data
    if along_last_channels:
        steps = vector_dequantize(x).mul_(inverse(target.scale))
        return to_integers(steps, target, shift=target.zero_point, relu=relu)
    return quantize(x.dequantize().relu() if relu else x.dequantize(), target, zero_point)
