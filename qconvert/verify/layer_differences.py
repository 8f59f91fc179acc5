"""Compares the layers of two models: where they first differ at all, and whether any differs by more than rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qconvert.ir import Node
from qconvert.model.arrays import Array
from qconvert.runtime.agreement import Tolerance, compare
from qconvert.runtime.backends import Backend
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.tensors import QTensor, data_of, flat_arrays, tensors_in
from qconvert.verify.judge import FLOAT_STEP
from qconvert.verify.report import Difference, percent
from qconvert.verify.steps import is_empty, is_step, label, layer_of


@dataclass
class StepResult:
    layer: str
    operator: str
    has_weights: bool
    values: Array
    step: float  # the unit of error: the scale, or a share of a float result's largest value


class StepResults(GraphInterpreter):
    """Keeps each quantized node's result, to find the first layer at which two models differ."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.steps: list[StepResult] = []

    @property
    def operators(self) -> list[str]:
        return [each.operator for each in self.steps]

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        result = super().run_node(node, args)
        if is_step(node) and not is_empty(result):
            self.keep(node, result)
        return result

    def keep(self, node: Node, result: Any) -> None:
        for first in tensors_in(result)[:1]:
            values = flat_arrays(first)[0].copy()  # a later step may overwrite it
            scale = getattr(first, "scale", None)
            step = scale if isinstance(scale, float) else FLOAT_STEP * (float(np.abs(values).max()) or 1.0)
            self.steps.append(StepResult(node.layer, label(node), layer_of(node) is not None, values, step))

    def first_difference(self, other: "StepResults") -> Difference | None:
        """Pairs steps in order, since freezing drops names. If the operators differ, only steps with weights count."""
        ours, theirs = self.steps, other.steps
        if self.operators != other.operators:
            ours, theirs = ([each for each in steps if each.has_weights] for steps in (ours, theirs))
        for one, two in zip(ours, theirs, strict=False):
            if one.values.shape != two.values.shape:
                return Difference(one.layer, f"{one.operator}: shape {one.values.shape} against {two.values.shape}")
            with np.errstate(all="ignore"):
                errors = np.abs(one.values - two.values) / one.step
            if share := float(np.mean(errors > 0.5)):
                detail = f"{percent(share)} of its values, worst step error {np.nanmax(errors):.3g}"
                return Difference(one.layer, f"{one.operator}: {detail}")
        if len(ours) != len(theirs):
            return Difference(max(ours, theirs, key=len)[min(len(ours), len(theirs))].layer, "only one model calls it")
        return None


class Follower(GraphInterpreter):
    """Goes on from the other model's result after each step, so that each is judged on the same input."""

    def __init__(self, backend: Backend, leader: StepResults, tolerance: Tolerance) -> None:
        super().__init__(backend)
        self._leading_steps, self._tolerance = iter(leader.steps), tolerance
        self.difference: Difference | None = None  # the first that is over the tolerance

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        result = super().run_node(node, args)
        if is_step(node) and not is_empty(result) and not self.difference:
            for first, leading in zip(tensors_in(result)[:1], self._leading_steps, strict=False):
                self._follow(first, leading)
        return result

    def _follow(self, own: Any, leading: StepResult) -> None:
        values = flat_arrays(own)[0]
        if np.array_equal(values, leading.values, equal_nan=True):
            return
        # Flat, since a layer's largest value is no answer.
        found = compare([leading.values.ravel()], [values.ravel()], self._tolerance)
        if not found.ok:
            self.difference = Difference(leading.layer, f"{leading.operator}, on the same input: {found.describe()}")
            return
        wanted = torch.tensor(leading.values, device=self.backend.device).reshape(own.shape)
        if not isinstance(own, QTensor):
            own.copy_(wanted)
        elif own.axis is None:
            data_of(own).copy_(self.backend.quantize(wanted, own.qparams).data)
