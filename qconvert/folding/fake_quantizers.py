"""Infers the range of integers and the scheme with which a saved `FakeQuantize` module was set up.

A state dict lacks `quant_min`, `quant_max` and the `qscheme`. But it has both the observed range and the scale that
training computed from that range, and only a few settings give that scale.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qconvert.errors import Unsupported
from qconvert.folding.observers import EPS, observed_qparams, quantized, range_after_observing
from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array

USUAL_AVERAGING_CONSTANT = 0.01
# The fused operator raises a smaller scale to the first of these on the CPU, and gives an empty range the second.
SMALLEST_FUSED_SCALE, EMPTY_FUSED_SCALE = 6.1e-5, 0.1
CONVERT_IT = "Load it in torch, call torch.ao.quantization.convert on it, and save the result."


class Scheme(NamedTuple):
    bounds: tuple[int, int]
    is_symmetric: bool


SCHEMES = [
    Scheme(bounds, is_symmetric)
    for half in (128, 64, 32, 16, 8, 4, 2)
    for bounds in ((0, 2 * half - 1), (-half, half - 1), (1 - half, half - 1))
    for is_symmetric in (False, True)
]


@dataclass(eq=False)
class FakeQuantizer:
    scale: Array
    zero_point: Array
    smallest: Array
    largest: Array
    is_weight: bool
    is_fused: bool = False  # a FusedMovingAvgObsFakeQuantize, whose saved scale is not the one that `convert` takes
    is_observing: bool = True
    eps: float = EPS
    averaging_constant: float | None = USUAL_AVERAGING_CONSTANT  # None for an observer that keeps the extremes
    stated: Scheme | None = None  # a pickled module states its scheme

    @property
    def has_range(self) -> bool:
        return bool(self.smallest.size and np.isfinite(self.smallest).all() and np.isfinite(self.largest).all())

    def candidates(self) -> list[Scheme]:
        """The schemes that lead from the saved range to the saved scale and zero point."""
        if self.stated:
            return [self.stated]
        schemes = [scheme for scheme in SCHEMES if scheme.bounds[0] < 0 or not self.is_weight]
        if not self.has_range:
            return schemes
        return list(filter(self._fits, schemes)) if self.smallest.size == self.scale.size else []

    def _fits(self, scheme: Scheme) -> bool:
        if self.is_fused:
            scale, zero_point = _fused_qparams(self.smallest, self.largest, scheme)
            is_stand_in = _near(self.scale, SMALLEST_FUSED_SCALE) | _near(self.scale, EMPTY_FUSED_SCALE)
            is_replaced = is_stand_in & (scale < SMALLEST_FUSED_SCALE)
        else:
            scale, zero_point = observed_qparams(self.smallest, self.largest, *scheme, self.eps)
            is_replaced = np.asarray(False)
        return bool(np.all(is_replaced | (_near(self.scale, scale) & (abs(self.zero_point - zero_point) <= 1))))

    def output(self, scheme: Scheme) -> tuple[Array, Array]:
        return observed_qparams(self.smallest, self.largest, *scheme, self.eps)

    def weight(self, x: Array, scheme: Scheme, axis: int | None) -> QuantizedArray:
        """Quantizes a weight as `convert` does, which first runs the observer on it once more."""
        smallest, largest = self.smallest, self.largest
        if self.is_observing or not self.has_range:
            smallest, largest = range_after_observing(smallest, largest, x, axis, self.averaging_constant)
        return quantized(x, *observed_qparams(smallest, largest, *scheme, self.eps), axis, scheme.bounds)


def chosen_scheme(candidates: list[Scheme], settled: Collection[Scheme], is_weight: bool) -> Scheme:
    """Returns the only candidate, or else the one that the model's other weights or activations have `settled` on.

    Several fit if the range is empty or has one sign, as after a ReLU.
    """
    if not candidates:
        raise Unsupported(
            "it was never converted, and its saved scale does not follow from its observer's range for any 8-bit or "
            "narrower setting. It has a custom observer, or last ran with fake quantization off",
            CONVERT_IT,
        )
    alike = [scheme for scheme in candidates if scheme in settled]
    usual = [scheme for scheme in candidates if scheme.is_symmetric == is_weight]
    left = alike or usual or candidates
    if len(left) > 1:
        cause = "it was never converted, and the file does not show its observer's quant_min, quant_max and qscheme"
        raise Unsupported(cause, CONVERT_IT)
    return left[0]


def _fused_qparams(smallest: Array, largest: Array, scheme: Scheme) -> tuple[Array, Array]:
    """Returns the scale and the unrounded zero point that the fused operator trains with."""
    (quant_min, quant_max), is_symmetric = scheme
    low, high = np.minimum(smallest, 0, dtype=np.float64), np.maximum(largest, 0, dtype=np.float64)
    steps, is_centered = quant_max - quant_min, is_symmetric & (low < 0) & (high > 0)
    half = steps // 2
    scale = np.where(is_centered, np.maximum(-low / (half + 1), high / half) * (2 * half + 1), high - low) / steps
    return scale, np.where(is_centered, (quant_min + quant_max) / 2, quant_min - low / np.where(scale, scale, 1))


def _near(a: Array, b: Array | float) -> Array:
    # The closest two schemes differ by one part in 255.
    return np.asarray(np.isclose(a, b, rtol=1e-4, atol=0))
