"""The range against which each value of an output is judged. docs/verify.md gives the method.

The range of the whole output would not do: a masked logit or a column of pixel boxes stretches it until any error in
the other channels looks small. Nor would each channel's own: at batch 1 it has none, and a channel that barely varies
is rounded as coarsely as its neighbours. So channels of like size are judged together, as one *part* of the output.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]

SIZE_RATIO = 4  # values that are this many times larger than the rest are another kind of thing
CHANCE = 1e-4  # of splitting off channels that are small by accident
ADDED_MASK_RATIO = 100  # to the scores. A mask that is added to them leaves many distinct values.
MOST_SPLITS = 4  # one inside the other
FEW_VALUES = 8  # so few distinct values may lie close together by accident
ENOUGH_VALUES = 32  # a channel with so many distinct values shows how much it varies
CHANNEL_SLACK = 2  # how much less a channel may vary than the others, and share their range
FEWEST_STEPS = 32  # of a quantized output's range, so that one step is within the default tolerance
MOST_STEPS = 255
LOW_CONFIDENCE = 0.1  # the least range of probabilities beside larger values, as when a detector sees nothing


@dataclass(frozen=True)
class Part:
    where: Mask
    ranges: Values  # one for each value in it
    step: float  # of the grid that its values lie on, or 0


def parts(actual: Values, expected: Values) -> Iterator[Part]:
    """Together they cover the finite values of `expected`. `actual` only helps to find the quantization step."""
    for where in _split(expected, np.isfinite(expected), MOST_SPLITS):
        values = expected[where]
        step = _grid_step(actual[where], values)
        ranges = _range(values) * _channel_shares(expected, where)
        is_confidence = _are_probabilities(values) and (np.abs(expected) > 1).any()
        yield Part(where, np.maximum(ranges, max(FEWEST_STEPS * step, LOW_CONFIDENCE * is_confidence)), step)


def _split(expected: Values, where: Mask, splits_left: int) -> Iterator[Mask]:
    if not where.any():
        return
    # Probabilities differ in size by many powers of ten, and are still one kind of thing.
    if splits_left and not _are_probabilities(expected[where]):
        sizes = np.where(where, np.abs(expected), 0)
        for large in (_masked(sizes), *(_large_channels(sizes, axis) for axis in _channel_axes(sizes))):
            if large.any() and not _are_nearly_certain(expected[where & ~large], expected[where]):
                yield from _split(expected, where & ~large, splits_left - 1)
                yield from _split(expected, where & large, splits_left - 1)
                return
    yield where


def _masked(sizes: Values) -> Mask:
    """The values that lie far out and close together. They need not be the same channels in every row."""
    far_out = sizes > sizes.max() / SIZE_RATIO
    rest = np.unique(sizes[~far_out & (sizes > 0)])
    is_alike = np.ptp(sizes[far_out]) == 0 if far_out.any() else False
    is_mask = rest.size > 1 and far_out.sum() > 1 and (is_alike or rest[-1] * ADDED_MASK_RATIO < sizes[far_out].min())
    return far_out & is_mask


def _large_channels(sizes: Values, axis: int) -> Mask:
    """Sorts the channels by their largest value, and cuts where the next ones are many times larger."""
    of_channels = _along(sizes, axis).max(axis=1)
    ordered = np.unique(of_channels[of_channels > 0])
    small_counts = np.arange(1, ordered.size)  # one for each place to cut
    # The median of as many channels again, so that one box near the picture's edge does not hide the gap.
    next_up = ordered[small_counts + np.minimum(small_counts, ordered.size - small_counts) // 2]
    ratios = ordered[:-1] / next_up
    # Among channels of one kind, each is that much smaller than the next with a chance of about its ratio.
    is_cut = (ratios <= 1 / SIZE_RATIO) & (ratios**small_counts <= CHANCE)
    limit = ordered[np.where(is_cut, ratios, 1).argmin()] if is_cut.any() else np.inf
    return _for_each_value(of_channels, axis, sizes) > limit


def _range(values: Values) -> float:
    if np.unique(values).size <= FEW_VALUES:
        values = np.append(values, 0)  # a quantized range always holds zero
    return float(np.ptp(values)) or 1.0


def _channel_shares(expected: Values, where: Mask) -> Values:
    """For each value, the share of its part's range that applies. It is below 1 in a channel that varies little."""
    shares = np.ones_like(expected)
    if _are_probabilities(expected[where]):
        return shares[where]
    for axis in _channel_axes(expected):
        channels = np.sort(_along(np.where(where, expected, np.nan), axis), axis=1)
        is_known = (np.diff(channels, axis=1) > 0).sum(axis=1) + 1 >= ENOUGH_VALUES
        if is_known.any():
            widths = np.fmax.reduce(channels, axis=1) - channels[:, 0]
            own = np.where(is_known, CHANNEL_SLACK * widths / np.nanmax(widths), 1)
            shares = np.minimum(shares, _for_each_value(own, axis, expected))
    return shares[where]


def _grid_step(actual: Values, expected: Values) -> float:
    """The scale of values that were dequantized, or 0."""
    for values in (np.concatenate([actual, expected]), expected):
        levels = np.unique(np.append(values, 0).astype(np.float32)).astype(np.float64)
        is_round = not (levels % 0.25).any()  # such values are labels or ratings: calibration gives no round scale
        if is_round or levels.size > MOST_STEPS + 1:
            continue
        count = round(np.ptp(levels) / np.diff(levels).min())
        if count > MOST_STEPS:
            continue
        step = float(np.ptp(levels) / count)
        steps = levels / step
        # One or two values lie on some coarse grid by accident, as a value and its double do.
        is_evident = actual[actual == expected].any() or (count > 2 and (levels.size > 3 or expected.size == 1))
        if is_evident and np.abs(steps - steps.round()).max() < 1e-3:
            return step
    return 0


def _are_probabilities(values: Values) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _are_nearly_certain(small: Values, every: Values) -> bool:
    """The logarithm of a probability near 1 is tiny, and belongs with the others."""
    return bool(every.max() <= 0 and small.min() > -1 and every.min() > -ADDED_MASK_RATIO)


def _channel_axes(array: Values) -> list[int]:
    """Channels come first or last."""
    return sorted({1, array.ndim - 1}) if array.ndim > 1 else [0]


def _along(array: Values, axis: int) -> Values:
    """One row for each channel."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _for_each_value(of_channels: Values, axis: int, like: Values) -> Values:
    return np.broadcast_to(of_channels.reshape(-1, *[1] * (like.ndim - axis - 1)), like.shape)
