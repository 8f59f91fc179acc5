"""Runs the float class with its new weights beside the quantized model."""

import textwrap
import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor, nn

from qconvert.errors import BadInput, QconvertError, Unsupported
from qconvert.float_weights.probe import Shape, call_float
from qconvert.frontends import compile_model
from qconvert.ir import Node
from qconvert.model import Model
from qconvert.runtime import CompiledModel
from qconvert.runtime.agreement import Agreement, Tolerance, compare
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.inputs import bind, seeded_inputs
from qconvert.runtime.tensors import flat_arrays

MOST_TRIES = 3
DEVIATIONS = 8  # how many standard deviations of a seeded input fill the range that was calibrated


class NotCompared(Exception):
    """Its text says why."""


class Comparison:
    """The model's warnings are hidden: they are about running it, which was not asked for."""

    def __init__(self, model: Model, architecture: nn.Module, filled: nn.Module, tolerance: Tolerance) -> None:
        self.filled, self.tolerance = filled, tolerance
        try:
            with warnings.catch_warnings(action="ignore"):
                self.compiled = compile_model(model, None if model.program else architecture)
        except QconvertError as error:
            raise _does_not_run(error) from error

    def on_example(self, values: dict[str, Any], is_seeded: bool) -> Agreement:
        try:
            with warnings.catch_warnings(action="ignore"):
                values = _in_calibrated_range(self.compiled, values) if is_seeded else values
                expected = flat_arrays(_call(self.compiled, values))
        except Unsupported as error:
            raise _does_not_run(error) from error
        return compare(flat_arrays(call_float(self.filled, values)), expected, self.tolerance)

    def on_made_up_inputs(self, shapes: list[Shape]) -> tuple[Agreement, Shape]:
        """The best of a few. At another size than it was calibrated for, a pooled layer's values leave their range."""
        found: list[tuple[Agreement, Shape]] = []
        for shape in shapes:
            with suppress(BadInput):
                found.append((self.on_example(seeded_inputs([shape]), is_seeded=True), shape))
                if found[-1][0].ok and not found[-1][0].is_constant:
                    return found[-1]
            if len(found) == MOST_TRIES:
                break
        if not found:
            raise NotCompared("no input was given, and none that was tried fits the model")
        return min(found, key=lambda each: (each[0].ok, each[0].mean_error))  # what is ok here is constant


def _does_not_run(error: QconvertError) -> NotCompared:
    cause = textwrap.shorten(error.cause, 160, placeholder=" ...")
    return NotCompared(f"the quantized model does not run ({cause})")


def _call(compiled: CompiledModel, values: dict[str, Any], interpreter: GraphInterpreter | None = None) -> Any:
    args, kwargs = bind(deepcopy(values), compiled.parameters("forward"))
    return compiled.interpret(compiled.prepare("forward", args, kwargs), interpreter)


def _in_calibrated_range(compiled: CompiledModel, values: dict[str, Any]) -> dict[str, Any]:
    """Only the quantized model clips its input, so noise outside that range would make the two differ."""
    copy = compiled.copy()
    _call(copy, values, watcher := _InputRanges(copy, values))
    return values | watcher.moved


class _InputRanges(GraphInterpreter):
    """Moves each input that is quantized as it is into the range of its quantizer."""

    def __init__(self, model: CompiledModel, values: dict[str, Any]) -> None:
        super().__init__(model.backend)
        self.values, self.moved = values, dict[str, Any]()

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        result = super().run_node(node, args)
        if node.op == "quantize" and isinstance(x := args["x"], Tensor):
            is_signed = result.data.dtype.is_signed
            zero_point, steps = result.zero_point + 128 * is_signed, 255 if is_signed else 127
            # A file does not say whether the range was reduced to 0..127. That half is safe unless it lacks zero.
            steps = 255 if zero_point > 96 else steps
            for name, value in self.values.items():
                if np.array_equal(value, x.numpy(force=True)):
                    in_steps = (steps / 2 + value * (steps / DEVIATIONS)).clip(0, steps)
                    self.moved.setdefault(name, ((in_steps - zero_point) * result.scale).astype(value.dtype))
        return result
