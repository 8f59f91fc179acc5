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

SIZE_RATIO = 4  # values that are this many times larger than the rest form a part of their own
CHANCE = 1e-4  # the accepted probability of splitting off channels that are small by accident
ADDED_MASK_RATIO = 100  # values this many times larger than the scores are masked, even if they are not all equal
MOST_SPLITS = 4  # how deeply a part may be split again
FEW_VALUES = 8  # this many distinct values are too few to show a range
ENOUGH_VALUES = 32  # a channel with so many distinct values shows how much it varies
CHANNEL_SLACK = 2  # how much less a channel may vary than the others, and share their range
GRID_SLACK = 3  # a channel that spans many quantization steps is judged against at most this many times its range
FLOAT32_NOISE = 1e-6
FEWEST_STEPS = 32  # a range counts as at least this many steps, so that one step is within the default tolerance
MOST_STEPS = 255
LOW_CONFIDENCE = 0.1  # the least range of probabilities beside larger values, as when a detector sees nothing


@dataclass(frozen=True)
class Part:
    where: Mask
    ranges: Values  # the range for each of the part's values
    step: float  # the quantization step of its values, or 0 if they show none


def parts(actual: Values, expected: Values) -> Iterator[Part]:
    """Splits the finite values of `expected` into parts, and finds the ranges of each."""
    is_finite = np.isfinite(expected)
    errors = np.abs(np.subtract(actual, expected, out=np.zeros_like(expected), where=is_finite))
    common_step = _grid_step(actual[is_finite], expected[is_finite])
    for where in _split(expected, errors, is_finite, MOST_SPLITS):
        values = expected[where]
        step = common_step or _grid_step(actual[where], values)
        is_confidence = _are_probabilities(values) and (np.abs(expected) > 1).any()
        least = max(FEWEST_STEPS * step, LOW_CONFIDENCE * is_confidence)
        yield Part(where, np.maximum(_ranges(expected, where), least), step)


def _split(expected: Values, errors: Values, where: Mask, splits_left: int) -> Iterator[Mask]:
    if not where.any():
        return
    # Probabilities differ in size by many powers of ten, and still belong in one part.
    if splits_left and not _are_probabilities(expected[where]):
        sizes = np.where(where, np.abs(expected), 0)
        channels = (_large_channels(sizes, errors * where, axis) for axis in _channel_axes(sizes))
        for large in (_masked(sizes), *channels):
            if large.any() and not _are_nearly_certain(expected[where & ~large], expected[where]):
                yield from _split(expected, errors, where & ~large, splits_left - 1)
                yield from _split(expected, errors, where & large, splits_left - 1)
                return
    yield where


def _masked(sizes: Values) -> Mask:
    """Finds masked values, which are far larger than the rest and alike. Their channels may differ between rows."""
    is_far_out = sizes > sizes.max() / SIZE_RATIO
    far_out, rest = sizes[is_far_out], sizes[~is_far_out & (sizes > 0)]
    if far_out.size < 2 or _has_at_most(1, rest):
        return np.zeros_like(is_far_out)
    return is_far_out & (np.ptp(far_out) == 0 or rest.max() * ADDED_MASK_RATIO < far_out.min())


def _large_channels(sizes: Values, errors: Values, axis: int) -> Mask:
    """Sorts the channels by their largest value, and cuts where the next ones are many times larger."""
    of_channels, channel_errors = (_along(each, axis).max(axis=1) for each in (sizes, errors))
    ordered = np.unique(of_channels[of_channels > 0])
    small_counts = np.arange(1, ordered.size)  # one for each place to cut
    # Compare with the median of equally many larger channels, so that one box near a picture's edge hides no gap.
    next_up = ordered[small_counts + np.minimum(small_counts, ordered.size - small_counts) // 2]
    ratios = ordered[:-1] / next_up
    # Among channels of one kind, each is that much smaller than the next with a chance of about its ratio.
    is_no_accident = ratios**small_counts <= CHANCE
    # Channels of one kind also have errors of one size, so a cut is real if only the small channels have errors.
    is_no_accident |= ordered[:-1] >= of_channels[channel_errors > 0].max(initial=0)
    is_cut = (ratios <= 1 / SIZE_RATIO) & is_no_accident
    limit = ordered[np.where(is_cut, ratios, 1).argmin()] if is_cut.any() else np.inf
    return _for_each_value(of_channels, axis, sizes) > limit


def _ranges(expected: Values, where: Mask) -> Values:
    """Returns each value's range: the range of the whole part, or a smaller one if its channel varies little."""
    values = expected[where]
    # A few values may lie close together by accident, and a quantized range always holds zero.
    whole = float(np.ptp(np.append(values, 0) if _has_at_most(FEW_VALUES, values) else values)) or 1.0
    ranges = np.full_like(expected, whole)
    for axis in () if _are_probabilities(values) else _channel_axes(expected):
        channels = np.sort(_along(np.where(where, expected, np.nan), axis), axis=1)
        gaps = np.diff(channels, axis=1)
        is_known = (gaps > 0).sum(axis=1) + 1 >= ENOUGH_VALUES
        if is_known.any():
            widths = np.fmax.reduce(channels, axis=1) - channels[:, 0]
            own = CHANNEL_SLACK * whole * widths / np.nanmax(widths)
            # Floats that barely vary may be mostly rounding noise. Values that vary by many steps are not.
            steps = np.where(gaps > 0, gaps, np.inf).min(axis=1)
            is_on_grid = (widths <= MOST_STEPS * steps) & (steps > FLOAT32_NOISE * np.abs(channels[:, 0]))
            if is_on_grid[is_known].all():
                own = np.minimum(own, GRID_SLACK * widths)
            ranges = np.minimum(ranges, _for_each_value(np.where(is_known, own, whole), axis, expected))
    return ranges[where]


def _has_at_most(count: int, values: Values) -> bool:
    """Whether there are at most `count` distinct values. Checking the first thousand often avoids sorting millions."""
    return all(np.unique(each).size <= count for each in (values[:1000], values))


def _grid_step(actual: Values, expected: Values) -> float:
    """The scale of values that were dequantized, or 0."""
    for values in (np.concatenate([actual, expected]), expected):
        values = values.astype(np.float32).astype(np.float64)  # equal steps may differ in float64's last bits
        if not _has_at_most(MOST_STEPS + 1, values):
            continue
        levels = np.unique(np.append(values, 0))
        if not (levels % 0.25).any():  # such values are labels or ratings: calibration gives no round scale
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
    """Reshapes the array to one row for each channel."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _for_each_value(of_channels: Values, axis: int, like: Values) -> Values:
    return np.broadcast_to(of_channels.reshape(-1, *[1] * (like.ndim - axis - 1)), like.shape)
