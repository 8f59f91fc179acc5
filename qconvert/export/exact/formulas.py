"""The arithmetic between an operator's integers and its result, in steps of the output's scale.

Each rounding is an operator of its own. No format has a fused multiply-add, so that is made of float64 arithmetic.
"""

import torch
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.rounding import FixedPoint, inverse
from qconvert.engines.releases import ZeroPoint
from qconvert.tensors import QParams, QTensor

# A sum that is then rounded to float32 and to 8 bits needs no finer fractions of a step than these.
FRACTIONS = 2.0**30


def to_odd(x: Tensor) -> Tensor:
    """Keeps a whole number, and makes any other the half between its neighbors.

    A later rounding to fewer bits then sees no tie where there was none.
    """
    return (x.floor() + x.ceil()) * 0.5


def fma(factor: Tensor, other: Tensor, addend: Tensor) -> Tensor:
    """As `rounding.fma`, which reads the bits of a float."""
    product, addend = factor.double() * other.double(), addend.double()
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    # If `total` is a tie between two float32 and is not exact, the error shows which of them is nearer.
    nearest = total.float()
    excess = total - nearest.double()
    mirrored = total + excess
    other_side = mirrored.float()
    return torch.where((other_side.double() == mirrored) & (error * excess > 0), other_side, nearest)


def fused_steps(x: Tensor, inverse_scale: Tensor | float, zero_point: Tensor | int) -> Tensor:
    """`fma(x, inverse_scale, zero_point)` as far as 8 bits can tell, in half of its operators."""
    return (to_odd(x.double() * (inverse_scale * FRACTIONS)) * (1 / FRACTIONS) + zero_point).float()


def quantized(x: Tensor, target: QParams, zero_point: ZeroPoint) -> tuple[Tensor, int]:
    """The steps, and what to add to them once they are rounded."""
    x, factor = x.float(), inverse(target.scale)
    if zero_point != "fused" or not target.zero_point:
        return x * factor, target.zero_point
    if target.dtype == torch.int32:
        return fma(x, x.new_tensor(factor), torch.tensor(target.zero_point)), 0
    return fused_steps(x, factor, target.zero_point), 0


def centered(x: QTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The integers less their zero point. Only float64 holds those of qint32."""
    dtype = torch.float64 if x.data.dtype == torch.int32 else dtype
    return x.data.to(dtype) - x.zero_point if x.zero_point else x.data.to(dtype)


def vector_dequantized(x: QTensor) -> Tensor:
    is_one_product = not x.zero_point and x.data.dtype != torch.int32
    return x.data.float() * x.scale if is_one_product else rounding.vector_dequantize(x)


def add(a: QTensor, b: QTensor, target: QParams, fixed: FixedPoint | None) -> Tensor:
    """`fixed` is what qnnpack uses, but only where neither operand is broadcast."""
    if fixed is None:
        return (vector_dequantized(a) + vector_dequantized(b)) * inverse(target.scale)
    left, right = (centered(x, torch.float64) * by for x, by in zip((a, b), fixed.multipliers, strict=True))
    # It rounds a tie away from zero. The sum is below 2**31, so this factor moves a tie outward and crosses no other.
    return ((left + right) * left.new_tensor(2.0**-fixed.bits * (1 + 2.0**-40))).round().float()


def add_if_not_broadcast(a: QTensor, b: QTensor, target: QParams, fixed: FixedPoint) -> Tensor:
    """For operands of one rank, whose shapes may be equal at some sizes only."""
    in_floats = add(a, b, target, None)
    extra = 2 * in_floats.numel() - a.data.numel() - b.data.numel()
    return torch.where(torch.scalar_tensor(extra, dtype=torch.int64) == 0, add(a, b, target, fixed), in_floats)


def mul(a: QTensor, b: QTensor, target: QParams) -> Tensor:
    product = centered(a) * centered(b)
    return product * product.new_tensor(rounding.mul_multiplier(a.qparams, b.qparams, target))


def dynamic_qparams(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    axes = list(range(x.ndim))
    return rounding.qparams_for_range(x.amin(axes), x.amax(axes), reduce_range)


def fake_quantize_dynamic(result: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
    scale, zero_point = dynamic_qparams(x, reduce_range)
    return (((result / scale).round() + zero_point).clamp(0.0, 255.0) - zero_point) * scale


def looked_up(x: QTensor, table: Tensor) -> Tensor:
    """`table` has a result for each value of the dtype, from the lowest on."""
    lowest, indices = x.qparams.bounds[0], x.data.reshape(-1).long()
    return table.gather(0, indices - lowest if lowest else indices).reshape(x.shape)
