"""Simulates how stock torch's x86 kernels saturate when they add two neighbouring products in int16.

Those kernels are never run here, so every CPU gives the same figures.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qconvert.engines import Engine
from qconvert.model import Convolution
from qconvert.model.arrays import Array
from qconvert.verify.oracles.answer import Answer
from qconvert.verify.oracles.weighted import LayerProduct, Weighted

LOWEST, HIGHEST = -(2**15), 2**15 - 1
SAFE_INPUT, SAFE_WEIGHT = 127, 64
MOST_PRODUCTS = 2**23  # for a larger layer, only a sample of the output positions is computed
MOST_TIME_STEPS = 16  # for a longer sequence, only a sample of the time steps is computed
FBGEMM_DEPTHWISE_KERNELS = ((3, 3), (5, 5), (3, 3, 3))


@dataclass
class Saturation:
    share: float  # the share of the outputs that saturation changes
    despite_vnni: bool


def saturation(engine: Engine, layer: Weighted, answer: Answer) -> Saturation | None:
    """Estimates how many outputs saturation changes. Returns None if no sum saturates on this input."""
    if engine.int16_pairs is None:
        return None
    if answer.time_steps:
        sample = answer.time_steps[:: math.ceil(len(answer.time_steps) / MOST_TIME_STEPS)]
        shares = [found.share for each in sample if (found := saturation(engine, layer, each))]
        return Saturation(sum(shares) / len(sample), despite_vnni=False) if shares else None
    x, weight = answer.operand, layer.weight.values
    if x is None or x.values.max() <= SAFE_INPUT or -SAFE_WEIGHT <= weight.min() <= weight.max() <= SAFE_WEIGHT:
        return None
    is_depthwise = isinstance(layer, Convolution) and layer.groups == layer.in_channels > 1
    pairs_within_taps = engine.int16_pairs == "within a tap"
    if is_depthwise and pairs_within_taps:
        return None
    product = LayerProduct.of(layer, x)
    real = np.moveaxis(answer.real, 1, -1) if product.attributes else answer.real
    positions = _sample(real.size // real.shape[-1], MOST_PRODUCTS // weight.size)
    rows, weights = _operands(product, positions)
    if isinstance(layer, Convolution) and layer.transposed:  # torch visits the kernel positions in reverse
        rows, weights = rows[:, :, ::-1], weights[:, :, ::-1]
    error = _saturation_error(_paired(rows, pairs_within_taps), _paired(weights, pairs_within_taps))
    if not error.any():
        return None
    changed = error != 0
    if answer.qparams:
        exact = real.reshape(-1, real.shape[-1])[positions]
        changed = answer.rounded(exact + error * product.scale) != answer.rounded(exact)
    is_on_fbgemm = isinstance(layer, Convolution) and engine.rounding(layer) == "fbgemm"
    despite_vnni = is_depthwise and is_on_fbgemm and weight.shape[2:] in FBGEMM_DEPTHWISE_KERNELS
    return Saturation(float(changed.mean()), despite_vnni)


def _sample(count: int, most: int) -> Array:
    return np.random.default_rng(0).permutation(count)[: max(most, 8)]


def _operands(product: LayerProduct, positions: Array) -> tuple[Array, Array]:
    """The input at each of these output positions, and the weights, as (groups, count, kernel positions, inputs)."""
    x, (channels, inputs, *kernel), geometry = product.x.values, product.weight.shape, product.attributes
    groups, taps = geometry.get("group", 1), math.prod(kernel)
    if geometry:
        pads = [(0, 0), (0, 0), *((pad, pad) for pad in geometry.get("pads", (0,) * len(kernel))[: len(kernel)])]
        reach = [spacing * (size - 1) + 1 for spacing, size in zip(geometry["dilations"], kernel, strict=True)]
        padded = np.pad(x, pads, constant_values=product.x.qparams.zero_point)
        windows = sliding_window_view(padded, reach, tuple(range(2, x.ndim)))
        spacings = (*geometry.get("strides", (1,) * len(kernel)), *geometry["dilations"])
        windows = np.moveaxis(windows[:, :, *(slice(None, None, spacing) for spacing in spacings)], 1, x.ndim - 1)
        rows = windows[np.unravel_index(positions, windows.shape[: x.ndim - 1])]
    else:
        rows = x.reshape(-1, inputs)[positions]
    weights = product.weight.reshape(groups, channels // groups, inputs, taps)
    return rows.reshape(-1, groups, inputs, taps).transpose(1, 0, 3, 2), weights.swapaxes(2, 3)


def _paired(values: Array, within_taps: bool) -> Array:
    """Neighbouring values paired, as (2, groups, count, pairs). An odd one out is paired with zero."""
    runs = values if within_taps else values.reshape(*values.shape[:2], 1, -1)
    even = np.pad(runs, [(0, 0)] * 3 + [(0, runs.shape[-1] % 2)]).reshape(*values.shape[:2], -1)
    return np.stack([even[..., ::2], even[..., 1::2]]).astype(np.int32)


def _saturation_error(rows: Array, weights: Array) -> Array:
    """The error that clamping each pair to int16 adds to each sum, as (positions, channels)."""
    _, groups, count, _ = rows.shape
    outputs = weights.shape[2]
    # Only compute the few pairs of weights that are large enough to saturate with inputs of 255.
    largest = np.maximum(weights.clip(min=0).sum(axis=0), -weights.clip(max=0).sum(axis=0))
    group, output, pair = np.nonzero(largest > 2 * SAFE_WEIGHT)
    sums = sum(rows[side, group, :, pair] * weights[side, group, output, pair][:, None] for side in (0, 1))
    error = np.zeros((groups * outputs, count), np.int64)
    channels, starts = np.unique(group * outputs + output, return_index=True)
    error[channels] = np.add.reduceat(np.clip(sums, LOWEST, HIGHEST) - sums, starts)
    return error.T
