"""Warns if most of the input lies outside the range that the model was calibrated for, as raw pixels often do."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from qconvert.errors import BadInput
from qconvert.evaluate.runners import ModelRunner, Runner
from qconvert.ir import Node
from qconvert.runtime.backends import Backend
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.failures import warn
from qconvert.script.values import map_leaves

MOST_CLIPPED = 0.5  # of the values that are not zero, since a picture's black background lies within any range
ADVICE = "Is it preprocessed as the data that the model was calibrated on?"


def warn_if_clipped(runner: Runner, values: dict[str, Any]) -> None:
    """`values` are those of one batch."""
    finding = None
    # The batches have shown the model's own warnings. A model that keeps state may refuse another call.
    with warnings.catch_warnings(action="ignore"), suppress(BadInput):
        finding = _at_quantizers(runner, values) if isinstance(runner, ModelRunner) else _from_outside(runner, values)
    if finding:
        warn("", f"{runner.file}: {finding}. {ADVICE}")


def _at_quantizers(runner: ModelRunner, values: dict[str, Any]) -> str | None:
    model = runner.model
    model.interpret(model.prepare(runner.method, *runner.arguments(values)), watcher := _Quantizers(model.backend))
    return watcher.finding


class _Quantizers(GraphInterpreter):
    """Looks at what is quantized before the model first returns to floats."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.finding: str | None = None
        self._is_at_input = True

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        result = super().run_node(node, args)
        self._is_at_input &= node.is_constant or not node.op.endswith(("dequantize", "_to_float"))
        if node.op == "quantize" and self._is_at_input and not node.is_constant and args["x"].any():
            x, scale = args["x"][args["x"] != 0], result.scale
            low, high = ((bound - result.zero_point) * scale for bound in result.qparams.bounds)
            share = float(((x < low - scale) | (x > high + scale)).float().mean())
            if share > MOST_CLIPPED:
                self.finding = (
                    f"{share:.0%} of the first batch's nonzero values are clipped: they go from {x.min():.3g} to "
                    f"{x.max():.3g}, and the range of its quantizer from {low:.3g} to {high:.3g}"
                )
        return result


def _from_outside(runner: Runner, values: dict[str, Any]) -> str | None:
    """An export shows no quantizer. But to halve values that it clips changes nothing, and to shrink them more does."""
    given, halved, small = (runner.outputs(_larger_half_times(each, values)) for each in (1, 1 / 2, 1 / 1000))
    if all(map(np.array_equal, given, halved)) and not all(map(np.array_equal, given, small)):
        return "most of the first batch's values seem clipped: to halve the larger half of them changes no output"
    return None


def _larger_half_times(factor: float, values: dict[str, Any]) -> Any:
    def scaled(x: Any) -> Any:
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.any()):
            return x
        return np.where(np.abs(x) >= np.median(np.abs(x[x != 0])), x * x.dtype.type(factor), x)

    return map_leaves(scaled, values)
