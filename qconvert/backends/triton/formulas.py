"""The formulas of `rounding`, within a kernel. An 8-bit integer is held as a float32 from its load to its store."""

from typing import Literal, NamedTuple

import triton.language as tl

from qconvert.backends import rounding
from qconvert.backends.fused import Bounds
from qconvert.backends.triton import has_version
from qconvert.backends.triton.launch import IS_INTERPRETED, device_function
from qconvert.engines.base import Rounding
from qconvert.engines.releases import ZeroPoint
from qconvert.tensors import QParams

ROUNDER = tl.constexpr(rounding.ROUNDER)
FMA_ROUNDS_TWICE = tl.constexpr(IS_INTERPRETED and not has_version("3.9"))


class Quantizing(NamedTuple):
    """A quantized result. All are floats, since Triton would specialize a kernel for some integers."""

    inverse_scale: float
    zero_point: float
    low: float
    high: float
    adds_zero_point_after: float  # 1 or 0, for `quantize`

    @classmethod
    def of(cls, qparams: QParams, bounds: Bounds | None = None, zero_point: ZeroPoint = "fused") -> "Quantizing":
        numbers = qparams.zero_point, *(bounds or qparams.bounds), zero_point == "after"
        return cls(rounding.inverse(qparams.scale), *map(float, numbers))


class Operand(NamedTuple):
    factor: float
    offset: float


class Binary(NamedTuple):
    """The constants of `binary`."""

    a: Operand
    b: Operand
    target: Quantizing
    bits: float = 0.0  # the number of fraction bits in a fixed-point sum


BinaryFormula = Literal["add", "fixed-point add", "mul"]


def addition(
    a: QParams, b: QParams, target: QParams, bounds: Bounds, rule: Rounding, broadcasts: bool = False
) -> tuple[Binary, BinaryFormula]:
    if not broadcasts and (fixed := rounding.fixed_point(a, b, target, rule)):
        left, right = (Operand(float(by), float(x.zero_point)) for x, by in zip((a, b), fixed.multipliers, strict=True))
        return Binary(left, right, Quantizing.of(target, bounds), float(fixed.bits)), "fixed-point add"
    single = rounding.single
    left, right = (Operand(single(x.scale), single(-x.zero_point * single(x.scale))) for x in (a, b))
    return Binary(left, right, Quantizing.of(target, bounds)), "add"


def multiplication(a: QParams, b: QParams, target: QParams, bounds: Bounds) -> tuple[Binary, BinaryFormula]:
    left = Operand(rounding.single(rounding.mul_multiplier(a, b, target)), float(a.zero_point))
    return Binary(left, Operand(1.0, float(b.zero_point)), Quantizing.of(target, bounds)), "mul"


@device_function
def fma(factor: tl.tensor, other: tl.tensor, addend: tl.tensor) -> tl.tensor:
    other, addend = tl.cast(other, tl.float32), tl.cast(addend, tl.float32)
    if FMA_ROUNDS_TWICE:  # the interpreter's own fma is wrong, so this follows `rounding.fma`
        product = factor.to(tl.float64) * other.to(tl.float64)
        total = product + addend
        part = total - product
        error = (product - (total - part)) + (addend - part)
        bits = total.to(tl.int64, bitcast=True)
        odd = (bits - ((error < 0) != (total < 0)).to(tl.int64)) | 1
        return tl.where(tl.abs(error) > 0, odd, bits).to(tl.float64, bitcast=True).to(tl.float32)
    else:
        return tl.fma(factor, other, addend)


@device_function
def to_integers(steps: tl.tensor, shift: float, target: Quantizing) -> tl.tensor:
    """Round half to even, add `shift`, and clamp."""
    clamped = tl.minimum(tl.maximum(steps, target.low - shift), target.high - shift)
    return (clamped + ROUNDER) - (ROUNDER - shift)


@device_function
def as_stored(integers: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Takes the low byte of each integer from its bits. A cast from float takes a GPU several times as long."""
    return (integers + ROUNDER).to(tl.int32, bitcast=True).to(pointer.dtype.element_ty)


@device_function
def quantize(values: tl.tensor, target: Quantizing) -> tl.tensor:
    shift = target.zero_point * target.adds_zero_point_after
    steps = fma(values, target.inverse_scale, target.zero_point - shift)
    return to_integers(tl.where(steps == steps, steps, -shift), shift, target)  # NaN becomes 0, as on a CPU


@device_function
def dequantize(integers: tl.tensor, source: Operand) -> tl.tensor:
    return (integers - source.offset) * source.factor


@device_function
def binary(a: tl.tensor, b: tl.tensor, constants: Binary, FORMULA: tl.constexpr) -> tl.tensor:
    left, right, target = constants.a, constants.b, constants.target
    if FORMULA == "add":
        steps = (fma(a, left.factor, left.offset) + fma(b, right.factor, right.offset)) * target.inverse_scale
    elif FORMULA == "mul":
        steps = (a - left.offset) * (b - right.offset) * left.factor
    else:
        total = (a - left.offset).to(tl.int32) * tl.cast(left.factor, tl.int32)
        total += (b - right.offset).to(tl.int32) * tl.cast(right.factor, tl.int32)
        # Halves round away from zero. Shifting in two parts keeps the sum within 32 bits.
        size = ((tl.abs(total) >> tl.minimum(tl.cast(constants.bits, tl.int32) - 1, 31)) + 1) >> 1
        steps = tl.where(total < 0, -size, size).to(tl.float32)
    return to_integers(steps, target.zero_point, target)
