"""Warns if most of the input lies outside the range that the model was calibrated for, as raw pixels often do."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from qconvert.errors import BadInput
from qconvert.evaluate.model_runner import ModelRunner
from qconvert.evaluate.runners import Runner
from qconvert.messages import warn
from qconvert.runtime.quantizers import quantizer_inputs
from qconvert.script.values import map_leaves

MOST_CLIPPED = 0.5  # a share of the nonzero values, since a picture's black background lies within any range
ADVICE = "Is it preprocessed as the data that the model was calibrated on?"


def warn_if_clipped(runner: Runner, values: dict[str, Any]) -> None:
    """`values` are the inputs of one batch."""
    finding = None
    # The batches have shown the model's own warnings. A model that keeps state may refuse another call.
    with warnings.catch_warnings(action="ignore"), suppress(BadInput):
        finding = _at_quantizers(runner, values) if isinstance(runner, ModelRunner) else _from_outside(runner, values)
    if finding:
        warn("", f"{runner.file}: {finding}. {ADVICE}")


def _at_quantizers(runner: ModelRunner, values: dict[str, Any]) -> str | None:
    found = quantizer_inputs(runner.model, runner.method, *runner.arguments(values), until_float=True)
    for given, qparams in reversed(found):
        x, scale = given[given != 0], qparams.scale
        low, high = ((bound - qparams.zero_point) * scale for bound in qparams.bounds)
        if len(x) and (share := float(((x < low - scale) | (x > high + scale)).float().mean())) > MOST_CLIPPED:
            return (
                f"{share:.0%} of the first batch's nonzero values are clipped: they go from {x.min():.3g} to "
                f"{x.max():.3g}, and the range of its quantizer from {low:.3g} to {high:.3g}"
            )
    return None


def _from_outside(runner: Runner, values: dict[str, Any]) -> str | None:
    """Without access to the quantizers, inputs seem clipped if halving changes no output but dividing by 1000 does."""
    given, halved, small = (runner.outputs(_larger_half_times(each, values)) for each in (1, 1 / 2, 1 / 1000))
    if all(map(np.array_equal, given, halved)) and not all(map(np.array_equal, given, small)):
        return "most of the first batch's values seem clipped: halving the larger half of them changes no output"
    return None


def _larger_half_times(factor: float, values: dict[str, Any]) -> Any:
    def scaled(x: Any) -> Any:
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.any()):
            return x
        return np.where(np.abs(x) >= np.median(np.abs(x[x != 0])), x * x.dtype.type(factor), x)

    return map_leaves(scaled, values)
