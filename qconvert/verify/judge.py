"""Measures a node's result against its oracle's answer. Errors are in steps of the result's scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qconvert.model.arrays import Array, QuantizedArray
from qconvert.verify.oracles.answer import Answer, Integers
from qconvert.verify.report import percent

# For a float or int32 result, one step is this share of the largest value.
FLOAT_STEP = 1e-3
# Correct kernels may round differently within this distance of a tie, in steps.
NEAR_TIE = 0.05
# The share of values that may be misrounded. A kernel that truncates is within one step, so `max_steps` misses it.
MOST_MISROUNDED = 0.01


@dataclass
class Measure:
    worst_error: float | None = None
    differing: float | None = None
    fault: str | None = None


def measure(results: Sequence[Integers | QuantizedArray | Array], answer: Answer, max_steps: int) -> Measure:
    """The figures of the first output that fails, or else of the one with the largest error."""
    answers = [answer, *answer.states]
    if len(results) != len(answers):
        return Measure(fault=f"it has {len(results)} outputs, and should have {len(answers)}")
    found = [_of_output(*pair, max_steps) for pair in zip(results, answers, strict=True)]
    for index, each in enumerate(found):
        if each.fault:
            return replace(each, fault=f"in its {answers[index].name}, {each.fault}") if index else each
    return max(found, key=lambda each: each.worst_error or 0)


def _of_output(result: Integers | QuantizedArray | Array, answer: Answer, max_steps: int) -> Measure:
    result = result.dequantize() if isinstance(result, QuantizedArray) else result
    result = np.array([result]) if isinstance(result, int | float) else result
    values, qparams = (result.values, result.qparams) if isinstance(result, Integers) else (result, None)
    if values.shape != answer.real.shape:
        return Measure(fault=f"its result has the shape {values.shape}, and {answer.oracle} gives {answer.real.shape}")
    if qparams != answer.qparams:
        expected = answer.qparams and answer.qparams[:2]
        return Measure(
            fault=f"its result has the scale and zero point {qparams and qparams[:2]}, and should have {expected}"
        )
    if values.dtype == np.int64:  # indices and zero points, which are right or wrong
        share = float(np.mean(values != answer.real))
        fault = f"{percent(share)} of its indices differ from those of {answer.oracle}"
        return Measure(None, share, fault) if share else Measure(0.0, 0.0)
    if not isinstance(result, Integers):
        return _on_floats(result, answer.real, answer, max_steps)
    if result.is_bytes:
        return _on_bytes(result, answer, max_steps)
    return _on_floats(values, answer.rounded(), answer, max_steps, margin=1.0)


def _on_bytes(result: Integers, answer: Answer, max_steps: int) -> Measure:
    errors = np.abs(result.values.astype(np.int16) - answer.rounded())
    found = _measured(errors, answer, max_steps)
    if found.worst_error and not found.fault:
        scale, zero_point, _ = result.qparams
        ideal = np.clip(answer.real / scale + zero_point, zero_point if answer.relu else 0, 255)
        allowed = max_steps - 0.5 + NEAR_TIE + answer.margin / scale
        misrounded = float(np.mean((errors > 0) & (np.abs(result.values - ideal) > allowed)))
        if misrounded > MOST_MISROUNDED:
            found.fault = f"it rounds {percent(misrounded)} of its values the wrong way, far from any tie"
    return found


def _on_floats(values: Array, expected: Array, answer: Answer, max_steps: int, margin: float = 0.0) -> Measure:
    finite = np.isfinite(expected)
    if not (np.isfinite(values) == finite).all():
        return Measure(fault=f"it has NaN or infinity in other places than {answer.oracle}")
    values, expected = np.where(finite, values, 0), np.where(finite, expected, 0)
    step = FLOAT_STEP * (float(np.abs(expected).max()) or 1.0)
    # Less than a hundredth of a step is float32's own noise.
    errors = np.floor(100 * np.fmax(np.abs(values - expected) - answer.margin - margin, 0) / step) / 100
    return _measured(errors, answer, max_steps)


def _measured(errors: Array, answer: Answer, max_steps: int) -> Measure:
    found = Measure(round(min(float(errors.max()), 1e30), 2), float(np.mean(errors > 0)))
    if errors.max() > max_steps:
        share = percent(float(np.mean(errors > max_steps)))
        found.fault = (
            f"{share} of its values are further from {answer.oracle} than allowed, by up to {found.worst_error:g} steps"
        )
    return found
