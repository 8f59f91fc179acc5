"""Finds a dynamic layer's scale and zero point on the device, as `rounding.dynamic_qparams` does."""

import triton
import triton.language as tl
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.triton.launch import index_type, kernel, launch
from qconvert.backends.triton.tiles import ELEMENTS

MOST_PARTS = 1024
INFINITY = tl.constexpr(float("inf"))
SMALLEST_SCALE = tl.constexpr(rounding.SMALLEST_DYNAMIC_SCALE)
ROUNDER_OF_FLOAT64 = tl.constexpr(1.5 * 2**52)


def choose_qparams(values: Tensor, reduce_range: bool) -> Tensor:
    """The scale, the zero point and the scale's inverse, for contiguous values."""
    count, device = values.numel(), values.device
    parts = min(triton.cdiv(count, ELEMENTS), MOST_PARTS)
    extremes, qparams = values.new_empty(parts, 2), values.new_empty(3)
    index = index_type(count + MOST_PARTS * ELEMENTS)
    launch(find_extremes, parts, device, values=values, extremes=extremes, count=count, BLOCK=ELEMENTS, INDEX=index)
    steps = 127.0 if reduce_range else 255.0
    launch(find_qparams, 1, device, extremes=extremes, qparams=qparams, parts=parts, steps=steps, BLOCK=MOST_PARTS)
    return qparams


@kernel
def find_extremes(values: tl.tensor, extremes: tl.tensor, count: int, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    """Each program finds the range of its share of the values, and of zero."""
    part, stride = tl.program_id(0), tl.num_programs(0) * BLOCK
    low, high = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(part.to(INDEX) * BLOCK, count, stride):
        at = tl.cast(start, INDEX) + tl.arange(0, BLOCK)
        x = tl.load(values + at, at < count, 0.0)
        x = tl.where(x == x, x, INFINITY)  # a GPU's maximum drops NaN. Both make the layer's whole result NaN.
        low, high = tl.minimum(low, x), tl.maximum(high, x)
    tl.store(extremes + 2 * part, tl.min(low))
    tl.store(extremes + 2 * part + 1, tl.max(high))


@kernel
def find_qparams(extremes: tl.tensor, qparams: tl.tensor, parts: int, steps: float, BLOCK: tl.constexpr) -> None:
    """Divides in float64, where Triton rounds correctly. The quotients stay correct when rounded to float32."""
    part = tl.arange(0, BLOCK)
    low = tl.min(tl.load(extremes + 2 * part, part < parts, 0.0)).to(tl.float64)
    high = tl.max(tl.load(extremes + 2 * part + 1, part < parts, 0.0)).to(tl.float64)
    scale = (high - low) / steps
    is_too_small = (1.0 / scale.to(tl.float32).to(tl.float64)).to(tl.float32) == INFINITY
    scale = tl.where(is_too_small, tl.full((), 0.1, tl.float64), scale)
    zero_point = (-low / scale + ROUNDER_OF_FLOAT64) - ROUNDER_OF_FLOAT64
    zero_point = tl.where(zero_point == zero_point, tl.minimum(zero_point, steps), 0.0)
    scale = tl.maximum(scale, SMALLEST_SCALE).to(tl.float32)
    tl.store(qparams, scale)
    tl.store(qparams + 1, zero_point.to(tl.float32))
    tl.store(qparams + 2, (1.0 / scale.to(tl.float64)).to(tl.float32))
