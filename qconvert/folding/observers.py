"""The scale and zero point that `torch.ao.quantization.convert` takes from an observer, and how it quantizes."""

import numpy as np

from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array, require

EPS = float(np.finfo(np.float32).eps)


def observed_qparams(
    smallest: Array, largest: Array, bounds: tuple[int, int], is_symmetric: bool, eps: float = EPS
) -> tuple[Array, Array]:
    """Computes in float32, as torch does. `bounds` are the observer's `quant_min` and `quant_max`."""
    is_observed = np.size(smallest) and np.shape(smallest) == np.shape(largest) and np.all(smallest <= largest)
    require(is_observed, "one of its observers has seen no data, so it has no scale")
    low, high = np.minimum(smallest, 0, dtype=np.float32), np.maximum(largest, 0, dtype=np.float32)
    steps = bounds[1] - bounds[0]
    if is_symmetric:
        scale = np.maximum(np.maximum(-low, high) / np.float32(steps / 2), np.float32(eps))
        return scale, np.full(scale.shape, 0 if bounds[0] < 0 else sum(bounds) // 2)
    scale = np.maximum((high - low) / np.float32(steps), np.float32(eps))
    return scale, np.clip(bounds[0] - np.rint(low / scale), *bounds).astype(np.int64)


def range_after_observing(
    smallest: Array, largest: Array, x: Array, axis: int | None, averaging_constant: float | None
) -> tuple[Array, Array]:
    """An observer's range after it sees `x`. `convert` runs each weight's observer on the weight once more."""
    others = tuple(index for index in range(x.ndim) if index != axis)
    low, high = x.min(others), x.max(others)
    if np.size(smallest) != np.size(low) or np.isinf(smallest).any():
        return low, high
    if averaging_constant is None:
        return np.minimum(smallest, low), np.maximum(largest, high)
    rate = np.float32(averaging_constant)
    return smallest + rate * (low - smallest), largest + rate * (high - largest)


def quantized(x: Array, scale: Array, zero_point: Array, axis: int | None, bounds: tuple[int, int]) -> QuantizedArray:
    """The integers are int8 if `bounds` includes negative ones, and otherwise uint8."""
    shape = [-1 if index == axis else 1 for index in range(x.ndim)]
    scale, zero_point = (np.reshape(part, () if axis is None else -1) for part in (scale, zero_point))
    steps = np.rint(x.astype(np.float32) * (np.float32(1) / scale.astype(np.float32)).reshape(shape))
    integers = np.clip(steps + zero_point.astype(np.float32).reshape(shape), *bounds)
    return QuantizedArray(np.asarray(integers, np.int8 if bounds[0] < 0 else np.uint8), scale, zero_point, axis)
