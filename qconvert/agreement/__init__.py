"""Whether two runs of a model gave the same outputs, judged end to end. docs/verify.md gives the method.

Rounding differs a little between engines and accumulates over a deep model, so errors are measured as a fraction of
the expected values' range. Stock torch's own engines differ by up to 3% on average and 11% at worst.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qconvert.agreement.output_ranges import FEW_VALUES, FEWEST_STEPS, Mask, Values, parts

TIE_IN_STEPS = 2.5  # in quantization steps: each of two scores may round the other way
TIE_IN_MEAN_ERRORS = 4  # noise seldom moves two scores further apart than this
CHANGED_ANSWERS = 0.1  # the share of top-1 answers that may differ without a near tie
WIDEST_LOGITS = 4  # caps the range of logits, which a probability of nearly 0 would stretch
NEAR_INTEGER = 0.01  # integers within this share of the range count as equal, as rounded pixel coordinates do


@dataclass(frozen=True)
class Tolerance:
    """The errors allowed, each as a fraction of a range. `mean` is also the share of integers that may differ."""

    mean: float = 0.04
    worst: float = 0.20


DEFAULT_TOLERANCE = Tolerance()


@dataclass(frozen=True)
class Agreement:
    """The largest mean and worst errors among the outputs, and how many top-1 predictions agree over all of them."""

    tolerance: Tolerance
    mean_error: float = 0.0
    worst_error: float = 0.0
    top1_agreed: int = 0
    top1_total: int = 0
    mismatch: str | None = None  # why the outputs cannot be compared at all: their count, a shape, a NaN
    other_answers: str | None = None  # which top-1 answers or integers differ, if too many do
    is_constant: bool = False  # every expected output repeats one value, so agreement shows nothing

    @property
    def ok(self) -> bool:
        is_close = self.mean_error <= self.tolerance.mean and self.worst_error <= self.tolerance.worst
        return self.mismatch is None and self.other_answers is None and is_close

    def describe(self) -> str:
        if self.mismatch is not None:
            return self.mismatch
        text = (
            f"mean error {self.mean_error:.2%} of the range (limit {self.tolerance.mean:.2%}), "
            f"worst {self.worst_error:.2%} (limit {self.tolerance.worst:.2%})"
        )
        if self.top1_total:
            text += f", {self.top1_agreed} of {self.top1_total} top-1 answers agree"
        if self.is_constant and self.ok:
            text += "; but the outputs are constant, so this shows nothing"
        return f"{text}; {self.other_answers}" if self.other_answers else text


def compare(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: Tolerance = DEFAULT_TOLERANCE
) -> Agreement:
    """Compare a model's outputs, in order, with the expected ones."""
    if len(actual) != len(expected):
        return Agreement(tolerance, mismatch=f"{len(actual)} outputs, expected {len(expected)}")
    if not any(np.size(array) for array in (*actual, *expected)):
        return Agreement(tolerance, mismatch="there are no output values to compare")

    found = []
    for index, (got, wanted) in enumerate(zip(map(np.asarray, actual), map(np.asarray, expected), strict=True)):
        if reason := _mismatch(got, wanted):
            return Agreement(tolerance, mismatch=f"output {index} {reason}")
        if wanted.size and wanted.dtype.kind != "U":
            compare_output = _compare_integers if _holds_answers(got, wanted) else _compare_values
            found.append(compare_output(got, wanted, tolerance, f"output {index}"))
    return Agreement(
        tolerance,
        max((each.mean_error for each in found), default=0.0),
        max((each.worst_error for each in found), default=0.0),
        sum(each.top1_agreed for each in found),
        sum(each.top1_total for each in found),
        other_answers=next((each.other_answers for each in found if each.other_answers), None),
        is_constant=all(_is_constant(np.asarray(each)) for each in expected),
    )


def _mismatch(got: NDArray[Any], wanted: NDArray[Any]) -> str | None:
    if "U" in (got.dtype.kind, wanted.dtype.kind):
        return None if got.tolist() == wanted.tolist() else f"is {got!s:.80}, expected {wanted!s:.80}"
    got, wanted = _real(got), _real(wanted)
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, expected {wanted.shape}"
    special = ~(np.isfinite(got) & np.isfinite(wanted))
    if not np.array_equal(got[special], wanted[special], equal_nan=True):
        return "has NaN or infinity in other places than expected"
    if wanted.size and np.isnan(wanted).all():
        return "is all NaN"
    return None


def _real(array: NDArray[Any]) -> Values:
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], axis=-1)
    return np.atleast_1d(array).astype(np.float64)


def _is_constant(array: NDArray[Any]) -> bool:
    """An output of a single value counts as constant only if it is a float zero, as a ReLU may give."""
    if array.size == 1 and array.dtype.kind != "f":
        return False
    return not array.any() if array.size <= 1 else bool((array == array.flat[0]).all())


def _holds_answers(got: NDArray[Any], wanted: NDArray[Any]) -> bool:
    """Whether these are labels, tokens or flags. Narrow integers with a wide range are signals, such as pixels."""
    integers = [each for each in (got, wanted) if each.dtype.kind in "biu"]
    return bool(integers) and bool(integers[0].itemsize > 2 or np.ptp(_real(wanted)) < FEWEST_STEPS)


def _compare_integers(got: NDArray[Any], wanted: NDArray[Any], tolerance: Tolerance, name: str) -> Agreement:
    """A neighbouring label is as wrong as a distant one, so the error is the share that differs."""
    differs = got != wanted
    if differs.mean() < 0.5:  # forgive rounding, but not a small shift of most of the values
        differs = differs & (np.abs(_real(got) - _real(wanted)) > NEAR_INTEGER * np.ptp(_real(wanted)))
    share = float(differs.mean())
    fault = f"{differs.sum()} of the {differs.size} integers of {name} differ" if share > tolerance.mean else None
    return Agreement(tolerance, share, share, other_answers=fault)


def _compare_values(actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance, name: str) -> Agreement:
    got, wanted = _real(actual), _real(expected)
    mean = worst = 0.0
    near_ties = np.zeros_like(wanted)  # for each score, how far below it another is still a near tie
    for part in () if np.array_equal(got, wanted) else parts(got, wanted):
        errors = np.abs(got[part.where] - wanted[part.where]) / part.ranges
        if _is_softmax(wanted):
            errors = np.fmin(errors, _errors_of_logits(got, wanted)[part.where])
        # The mean of a part with one or two values would be a worst error under the stricter limit.
        mean = max(mean, float(errors.sum()) / max(errors.size, min(wanted.size, FEW_VALUES)))
        worst = max(worst, float(errors.max()))
        tie = max(tolerance.mean, TIE_IN_MEAN_ERRORS * float(errors.mean()))
        near_ties[part.where] = np.maximum(tie * part.ranges, TIE_IN_STEPS * part.step)
    if not _holds_scores(expected):
        return Agreement(tolerance, mean, worst)
    same, changed = _top1(got, wanted, near_ties)
    is_faulty = changed.sum() > max(1, max(CHANGED_ANSWERS, tolerance.mean) * changed.size)
    fault = f"{changed.sum()} top-1 answers of {name} differ without a near tie" if is_faulty else None
    return Agreement(tolerance, mean, worst, int(same.sum()), same.size, other_answers=fault)


def _is_softmax(values: Values) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=1e-3))


def _errors_of_logits(got: Values, wanted: Values) -> Values:
    """A softmax turns a small error of a wide range of logits into a large share of the top probability."""
    with np.errstate(all="ignore"):
        logits = np.log(wanted)
        return np.abs(np.log(got) - logits) / min(np.ptp(logits), WIDEST_LOGITS)


def _holds_scores(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and array.ndim in (2, 3) and array.shape[-1] > 1


def _top1(got: Values, wanted: Values, near_ties: Values) -> tuple[Mask, Mask]:
    """Which answers are the same, and which changed. Quantized scores often tie, and any of the tied is right."""
    best, chosen = (each.argmax(axis=-1, keepdims=True) for each in (wanted, got))
    best_score, chosen_score = (np.take_along_axis(wanted, each, axis=-1) for each in (best, chosen))
    return chosen_score == best_score, chosen_score < best_score - np.take_along_axis(near_ties, best, axis=-1)
