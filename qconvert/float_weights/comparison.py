"""Runs the float class with its new weights beside the quantized model."""

import textwrap
import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from torch import nn

from qconvert.agreement import Agreement, Tolerance, compare
from qconvert.errors import BadInput, QconvertError, Unsupported
from qconvert.float_weights.probe import call_on
from qconvert.formats.inputs import bind, seeded_inputs
from qconvert.frontends import compile_model
from qconvert.model import Model
from qconvert.runtime import CompiledModel
from qconvert.runtime.quantizers import quantizer_inputs
from qconvert.shapes.first_layer import ShapeAndDtype
from qconvert.tensors import flat_arrays

MOST_TRIES = 3
DEVIATIONS = 8  # how many standard deviations of a seeded input fill the range that was calibrated


class NotCompared(Exception):
    """The two models could not be compared. The message says why."""


class FloatCheck:
    """Compares the two models' outputs. It hides the quantized model's warnings, as the user did not ask to run it."""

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
                call = self.compiled.prepare("forward", *_arguments(self.compiled, values))
                expected = flat_arrays(self.compiled.interpret(call))  # building a plan costs more than one call saves
        except Unsupported as error:
            raise _does_not_run(error) from error
        return compare(flat_arrays(call_on(self.filled, values)), expected, self.tolerance)

    def on_made_up_inputs(self, shapes: list[ShapeAndDtype]) -> tuple[Agreement, ShapeAndDtype]:
        """Tries a few shapes, since a pooled layer's values leave their range at a size that was not calibrated."""
        found: list[tuple[Agreement, ShapeAndDtype]] = []
        for shape in shapes:
            with suppress(BadInput):
                found.append((self.on_example(seeded_inputs([shape]), is_seeded=True), shape))
                if found[-1][0].ok and not found[-1][0].is_constant:
                    return found[-1]
            if len(found) == MOST_TRIES:
                break
        if not found:
            raise NotCompared("no input was given, and none that was tried fits the model")
        return min(
            found, key=lambda each: (each[0].ok, each[0].mean_error)
        )  # prefer a failure: any pass here was constant


def _does_not_run(error: QconvertError) -> NotCompared:
    cause = textwrap.shorten(error.cause, 160, placeholder=" ...")
    return NotCompared(f"the quantized model does not run ({cause})")


def _arguments(compiled: CompiledModel, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return bind(deepcopy(values), compiled.parameters("forward"))


def _in_calibrated_range(compiled: CompiledModel, values: dict[str, Any]) -> dict[str, Any]:
    """Rescales each input that goes straight to a quantizer to fit its range, since the float class does not clip."""
    moved: dict[str, Any] = {}
    for x, (scale, zero_point, dtype) in quantizer_inputs(compiled.copy(), "forward", *_arguments(compiled, values)):
        zero_point += 128 * dtype.is_signed
        # A file does not say whether the range was reduced to 0..127. That half is safe unless it lacks zero.
        steps = 255 if dtype.is_signed or zero_point > 96 else 127
        for name, value in values.items():
            if np.array_equal(value, x.numpy(force=True)):
                in_steps = (steps / 2 + value * (steps / DEVIATIONS)).clip(0, steps)
                moved.setdefault(name, ((in_steps - zero_point) * scale).astype(value.dtype))
    return values | moved
