"""Compares an exported file with the model, one layer at a time.

One value that rounds the other way moves a deep model's outputs by several steps, so end to end a right file can look
wrong. Here the model takes the file's result after each layer, so that every layer is judged on the same input.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qconvert.agreement import Tolerance, compare
from qconvert.backends import Backend
from qconvert.errors import BadInput
from qconvert.export.boxes import CHOICE
from qconvert.export.checks.detections import beyond_noise, with_ties_in_order
from qconvert.export.operators import layer_output
from qconvert.export.runner import ExportedFile
from qconvert.ir import Graph, Node
from qconvert.model.arrays import Array
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.failures import explained
from qconvert.tensors import AnyTensor, QTensor, data_of, flat_arrays, to_numpy

# In steps. Runtimes break ties in their own ways, and a quarter of a 2x2 average's values are ties.
SAME_ROUNDING = Tolerance(mean=0.3, worst=1)
OTHER_ROUNDING = Tolerance(mean=1.5, worst=8)
FEW_VALUES = 32  # of so few, all may be ties
# As a share of the range, for a float result. A recurrent layer rounds at each time step.
FLOAT_LAYER = Tolerance(mean=0.01, worst=0.1)


@dataclass
class LayerCheck:
    count: int  # of the layers that were compared
    first_difference: tuple[str, str] | None  # the layer, and how it differs
    file_outputs: list[Array]  # of the run that gave the layers
    model_outputs: list[Array]  # from the file's last layers on


def check_layers(
    graph: Graph,
    backend: Backend,
    file: ExportedFile,
    inputs: Sequence[Array],
    keeps_rounding: bool | None = None,
    equal: Container[str] = (),
) -> LayerCheck | None:
    """None if the file shows none of the graph's layers. By default its values tell whether it rounds as the model.

    The layers in `equal` must have the model's bits.
    """
    if (shown := file.run_layers(inputs)) is None:
        return None
    checker = _Checker(backend, shown[1], keeps_rounding, equal)
    outputs = graph_outputs(graph, checker, inputs)
    return LayerCheck(checker.count, checker.first_difference, shown[0], outputs) if checker.count else None


def graph_outputs(graph: Graph, interpreter: GraphInterpreter, inputs: Sequence[Array]) -> list[Array]:
    """There are none if the graph fails, as it may at sizes for which it was not captured."""
    tensors = [torch.tensor(each) for each in inputs[: len(graph.inputs)]]
    try:
        with torch.no_grad(), explained("the graph", "", tensors):
            return flat_arrays(interpreter.run(graph, tensors))
    except BadInput:
        return []


class _Checker(GraphInterpreter):
    def __init__(
        self, backend: Backend, layers: dict[str, Array], keeps_rounding: bool | None, equal: Container[str]
    ) -> None:
        super().__init__(backend)
        self.layers, self.keeps_rounding, self.equal = layers, keeps_rounding, equal
        self.count, self._is_detector = 0, False
        self.first_difference: tuple[str, str] | None = None

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        self._is_detector |= node.op == layer_output.name and args["op"] == CHOICE
        if self._is_detector and (ranked := with_ties_in_order(node, args)) is not None:
            return ranked
        if node.op != layer_output.name or args["name"] not in self.layers or self.first_difference:
            return super().run_node(node, args)
        self.count += args["op"] != CHOICE
        return self._replaced(node, self.layers[args["name"]], args["x"])

    def _replaced(self, node: Node, theirs: Array, ours: AnyTensor) -> AnyTensor:
        data = data_of(ours)
        if theirs.size != data.numel():
            fault: str | None = f"shape {theirs.shape} against {tuple(data.shape)}"
        elif isinstance(ours, QTensor):
            steps = _in_steps(theirs.reshape(data.shape), ours)
            fault, theirs = self._step_fault(steps, to_numpy(data)), np.clip(np.rint(steps), *ours.qparams.bounds)
        elif node.args["op"] == CHOICE and self.keeps_rounding:
            fault = beyond_noise(theirs.reshape(data.shape), to_numpy(data))
        else:
            found = compare([theirs.reshape(data.shape)], [to_numpy(data)], self._float_tolerance())
            fault = None if found.ok or not theirs.size else found.describe()
        if not fault and node.args["name"] in self.equal:
            fault = _other_bits(theirs.reshape(data.shape), to_numpy(data))
        if fault:
            self.first_difference = node.layer, f"{node.args['op'].removeprefix('packed_').replace('_', ' ')}: {fault}"
            return ours
        data = torch.empty_like(data).copy_(torch.tensor(theirs).view(data.shape))
        return ours.with_data(data) if isinstance(ours, QTensor) else data

    def _float_tolerance(self) -> Tolerance:
        return FLOAT_LAYER if self.keeps_rounding else Tolerance()

    def _step_fault(self, theirs: Array, ours: Array) -> str | None:
        if not ours.size:
            return None
        is_rounded = np.abs(theirs - np.rint(theirs)).max() < 0.01
        self.keeps_rounding = self.keeps_rounding is not False and bool(self.keeps_rounding or is_rounded)
        limit = SAME_ROUNDING if self.keeps_rounding else OTHER_ROUNDING
        errors = np.abs((np.rint(theirs) if self.keeps_rounding else theirs) - ours)
        if errors.max() <= limit.worst and errors.sum() <= limit.mean * errors.size + FEW_VALUES:
            return None
        return f"{np.mean(errors > 0.5):.1%} of its values differ, the worst by {errors.max():.3g} steps"


def _other_bits(theirs: Array, ours: Array) -> str | None:
    if np.array_equal(theirs, ours, equal_nan=True):
        return None
    return f"it must have the model's bits, and {np.count_nonzero(theirs != ours)} of {ours.size} values differ"


def _in_steps(values: Array, like: QTensor) -> Array:
    """The integers that `like` would hold for these values, before rounding."""
    if values.dtype.kind == "f":
        return values.astype(np.float64) / like.scale + like.zero_point
    is_shifted = values.dtype == np.int8 and like.data.dtype == torch.uint8
    return values.astype(np.float64) + 128 * is_shifted
