"""Reads the parameters of each of the operators with which torch quantizes or simulates quantizing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qconvert.folding.observers import EPS, observed_qparams, range_after_observing
from qconvert.model.arrays import Array
from qconvert.script.values import DTYPE_NAMES

BOUNDS = {DTYPE_NAMES.index("quint8"): (0, 255), DTYPE_NAMES.index("qint8"): (-128, 127)}
MOVING_AVERAGE = "aten::fused_moving_avg_obs_fake_quant"


class Quantizer(NamedTuple):
    scale: Any
    zero_point: Any
    axis: int | None
    bounds: tuple[int, int]


def _per_tensor(scale: Any, zero_point: Any, quant_min: int, quant_max: int, *_: Any, **__: Any) -> Quantizer:
    return Quantizer(scale, zero_point, None, (quant_min, quant_max))


def _per_channel(
    scales: Array, zero_points: Array | None, axis: int, quant_min: int, quant_max: int, *_: Any, **__: Any
) -> Quantizer:
    zero_points = np.zeros(scales.shape, np.int64) if zero_points is None else zero_points
    return Quantizer(scales, zero_points, axis, (quant_min, quant_max))


def moving_average(
    x: Array | None,
    observer_on: Array,
    fake_quant_on: Array,
    smallest: Array,
    largest: Array,
    scale: Array,
    zero_point: Array,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
    *,
    eps: float = EPS,
) -> Quantizer:
    """Returns the qparams that `convert` takes, which differ from training's. `x` is None unless it is a weight."""
    axis = ch_axis if per_row_fake_quant else None
    if x is not None and observer_on.any():
        smallest, largest = range_after_observing(smallest, largest, x, axis, averaging_const)
    qparams = observed_qparams(smallest, largest, (quant_min, quant_max), symmetric_quant, eps)
    return Quantizer(*qparams, axis, _dtype_bounds(quant_min) if x is None else (quant_min, quant_max))


def _dtype_bounds(quant_min: int) -> tuple[int, int]:
    """A converted model's activations may use all 8 bits, even if they were trained with `reduce_range`."""
    return (-128, 127) if quant_min < 0 else (0, 255)


# Each takes the operator's arguments after the tensor.
QUANTIZE: dict[str, Callable[..., Quantizer]] = {
    "aten::quantize_per_tensor": lambda scale, zero_point, dtype: Quantizer(scale, zero_point, None, BOUNDS[dtype]),
    "aten::quantize_per_channel": lambda scales, points, axis, dtype: Quantizer(scales, points, axis, BOUNDS[dtype]),
}
# These two kinds take and give plain integers.
QUANTIZE_DECOMPOSED: dict[str, Callable[..., Quantizer]] = {
    "quantized_decomposed::quantize_per_tensor": _per_tensor,
    "quantized_decomposed::quantize_per_channel": _per_channel,
}
DEQUANTIZE_DECOMPOSED: dict[str, Callable[..., Quantizer]] = {
    "quantized_decomposed::dequantize_per_tensor": _per_tensor,
    "quantized_decomposed::dequantize_per_channel": _per_channel,
}
FAKE_QUANTIZE: dict[str, Callable[..., Quantizer]] = {
    "aten::fake_quantize_per_tensor_affine": _per_tensor,
    "aten::fake_quantize_per_channel_affine": _per_channel,
}
QUANTIZERS = QUANTIZE | QUANTIZE_DECOMPOSED | DEQUANTIZE_DECOMPOSED | FAKE_QUANTIZE
