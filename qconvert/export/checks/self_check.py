"""Decides whether a written file computes what the model does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qconvert.agreement import DEFAULT_TOLERANCE, Agreement, Tolerance, compare
from qconvert.errors import BadInput
from qconvert.export.boxes import is_detector
from qconvert.export.checks.detections import beyond_noise, compare_detections
from qconvert.export.checks.layers import LayerCheck, check_layers, graph_outputs
from qconvert.export.checks.own_noise import MARGIN, own_noise
from qconvert.export.checks.same_bits import SameBits
from qconvert.export.example import Example
from qconvert.export.model_outputs import outputs_of
from qconvert.export.runner import ExportedFile
from qconvert.export.target import Target
from qconvert.export.variations import variations
from qconvert.ir import Graph
from qconvert.model.arrays import Array
from qconvert.runtime.executor import GraphInterpreter
from qconvert.tensors import flat_arrays

AS_NOISY_ITSELF = (
    "the export is over the limits, though every layer agrees. The model itself moves by {:.2%} of the range on "
    "average when its floats change in their last bits, as they do between runtimes. Check the export's accuracy on "
    "your own data."
)
TIED_SCORES = (
    "{}. Each layer and each choice of boxes is right: onnxruntime ranks equal scores in its own way, "
    "and the last bits of its floats differ from torch's."
)


@dataclass(frozen=True)
class Verdict:
    ok: bool
    agreement: Agreement  # end to end
    outputs: Sequence[Array] = ()  # the file's
    layers: int = 0  # how many were compared on their own
    first_difference: tuple[str, str] | None = None
    is_drift: bool = False  # the outputs differ, though each layer is right and so is all after the last one
    excuse: str | None = None  # a warning that says why the file is accepted over the default limits

    def describe(self) -> str:
        if self.first_difference is None:
            agree = f", though all {self.layers} layers agree and only their rounding adds up" if self.is_drift else ""
            return self.agreement.describe() + agree
        layer, detail = self.first_difference
        return f"the first layer that differs is {layer or 'the model itself'} ({detail}); {self.agreement.describe()}"


@dataclass
class SelfCheck:
    """The outputs must be within the tolerance, and each layer must be right wherever the runtime shows them."""

    example: Example
    graph: Graph  # as it was captured, before the target's passes
    example_outputs: list[Array]
    target: Target
    file: ExportedFile
    tolerance: Tolerance | None
    same_bits: SameBits

    def on_example(self) -> Verdict:
        inputs = list(self.example.inputs.values())
        return self.on(
            inputs, self.example_outputs, with_layers=self.target.shows_layers and self.target.keeps_rounding
        )

    def constant_outputs(self) -> dict[int, bool]:
        """The places of the outputs that show nothing on the example, each with whether another input moves it."""
        own = self.example_outputs[: len(self.example_outputs) - len(self.example.state_inputs)]
        has_floats = any(each.dtype.kind == "f" for each in own)  # beside those, integers are sizes or answers
        flat = [
            place
            for place, each in enumerate(own)
            if (each.dtype.kind == "f" or not has_floats) and each.size and (each == each.flat[:1]).all()
        ]
        moved, state = set[int](), list(self.example.inputs.values())[len(self.example.own_inputs) :]
        for inputs in variations(self.example.own_inputs) if flat else ():
            with suppress(BadInput):
                outputs = outputs_of(self.example, [*inputs, *state])
                moved |= {place for place in flat if not np.array_equal(outputs[place], own[place])}
        return {place: place in moved for place in flat if own[place].size != 1 or place not in moved}

    def on_other_values(self) -> Verdict | None:
        """The first failure, over calls in a row. Model and file both take the state that the file last returned."""
        own, state = self.example.own_inputs, self.example.state.first_values
        for inputs in (own, *variations(own), own):
            try:
                expected = outputs_of(self.example, [*inputs, *state])
            except BadInput:
                continue  # the model does not take these values either
            if not all(np.isfinite(each).all() for each in expected):
                continue
            if not (verdict := self.on([*inputs, *state], expected)).ok:
                return verdict
            state = [torch.tensor(each) for each in verdict.outputs[len(expected) - len(state) :]]
        return None

    def on(self, inputs: Sequence[Tensor], expected: list[Array], with_layers: bool = False) -> Verdict:
        arrays, tolerance = flat_arrays(inputs), self.tolerance or DEFAULT_TOLERANCE
        try:
            outputs = self.file.run(arrays)
        except BadInput as error:
            return Verdict(False, Agreement(tolerance, mismatch=error.cause))
        agreement = self._compare(outputs, expected)
        if other_bits := not agreement.mismatch and self.same_bits.difference(outputs, expected):
            agreement = replace(agreement, mismatch=other_bits)
        if agreement.ok and not with_layers:
            return Verdict(True, agreement, outputs)
        backend = self.example.model.backend
        layers = check_layers(self.graph, backend, self.file, arrays, self.target.keeps_rounding, self.same_bits.layers)
        if layers is None:
            return Verdict(agreement.ok, agreement, outputs)
        if agreement.ok or other_bits or layers.first_difference:
            is_right = agreement.ok and not layers.first_difference
            return Verdict(is_right, agreement, outputs, layers.count, layers.first_difference)
        judge = self._drift_of_detector if is_detector(self.graph) else self._drift
        return judge(arrays, outputs, expected, layers) or Verdict(False, agreement, outputs, layers.count)

    def _drift(
        self, inputs: list[Array], outputs: list[Array], expected: list[Array], layers: LayerCheck
    ) -> Verdict | None:
        """For outputs that are over the limits though each layer is right. None unless only rounding adds up."""
        backend, agreement = self.example.model.backend, self._compare(outputs, expected)
        # The run that shows the layers is optimized otherwise, so it must agree with the ordinary one too.
        # And the layers were judged by the graph, so that must give the model's own outputs.
        if not (
            all(self._compare(each, layers.file_outputs).ok for each in (layers.model_outputs, outputs))
            and self._compare(graph_outputs(self.graph, GraphInterpreter(backend), inputs), expected).ok
        ):
            return None
        verdict = Verdict(self._is_made_up(expected), agreement, outputs, layers.count, is_drift=True)
        if verdict.ok or self.tolerance:
            return verdict
        if 0 < agreement.mean_error <= MARGIN * (noise := own_noise(self.graph, backend, inputs, expected)):
            return replace(verdict, ok=True, excuse=AS_NOISY_ITSELF.format(noise))
        return verdict

    def _is_made_up(self, expected: list[Array]) -> bool:
        """The default limits are for real inputs. Another is to find a wrong branch or size, which the layers show."""
        return expected is not self.example_outputs and not self.tolerance

    def _drift_of_detector(
        self, inputs: list[Array], outputs: list[Array], expected: list[Array], layers: LayerCheck
    ) -> Verdict | None:
        """None unless all that differs is rounding and ties. No file does better on those than an exact one."""
        if self.target.fallback and expected is self.example_outputs and not self.tolerance:
            return None
        paired = partial(compare_detections, self.graph, tolerance=DEFAULT_TOLERANCE)
        graphs = graph_outputs(self.graph, GraphInterpreter(self.example.model.backend), inputs)
        is_drift = (
            len(layers.file_outputs) == len(layers.model_outputs)
            and not any(map(beyond_noise, layers.file_outputs, layers.model_outputs))
            and paired(outputs, layers.file_outputs).ok
            and paired(graphs, expected).ok
        )
        agreement = paired(outputs, expected, tolerance=self.tolerance or DEFAULT_TOLERANCE)
        verdict = Verdict(agreement.ok or self._is_made_up(expected), agreement, outputs, layers.count, is_drift=True)
        if not (verdict.ok or self.tolerance) and self.target.exact:
            excuse = TIED_SCORES.format(agreement.other_answers or "the detections differ")
            verdict = replace(verdict, ok=True, excuse=excuse)
        return verdict if is_drift else None

    def _compare(self, outputs: list[Array], expected: list[Array]) -> Agreement:
        """Error is relative to an output's range, which a small trial underestimates. So it may use the example's."""
        found = compare(outputs, expected, tolerance := self.tolerance or DEFAULT_TOLERANCE)
        if found.ok or found.mismatch or expected is self.example_outputs or len(expected) != len(self.example_outputs):
            return found
        if all(map(partial(_agrees_beside, tolerance), outputs, expected, self.example_outputs)):
            return Agreement(tolerance)
        return found


def _agrees_beside(tolerance: Tolerance, got: Array, wanted: Array, example: Array) -> bool:
    """With the example's output joined to both, along the axis whose size differs. It must not dilute the mean."""
    if not wanted.size or compare([got], [wanted], tolerance).ok:
        return True
    got, wanted, example = np.atleast_1d(got, wanted, example)
    axes = [axis for axis, (a, b) in enumerate(zip(wanted.shape, example.shape, strict=False)) if a != b] or [0]
    axis = axes[0] if len(axes) == 1 and wanted.ndim == example.ndim else None
    limits = replace(tolerance, mean=tolerance.mean * wanted.size / (wanted.size + example.size))
    return compare([np.append(got, example, axis)], [np.append(wanted, example, axis)], limits).ok
