"""Compares the layers of two models: where they first differ at all, and whether any differs by more than rounding."""

from dataclasses import dataclass

import numpy as np
import torch

from qconvert.agreement import Tolerance, compare
from qconvert.backends import Backend
from qconvert.ir.ops import op_def
from qconvert.model.arrays import Array
from qconvert.runtime.dispatcher import ExecutedNode
from qconvert.tensors import AnyTensor, QTensor, data_of, flat_arrays, tensors_in
from qconvert.verify.judge import FLOAT_STEP
from qconvert.verify.nodes import is_empty, label, layer_of
from qconvert.verify.report import Difference, percent


@dataclass
class NodeResult:
    layer: str
    operator: str
    has_weights: bool
    values: Array
    step: float  # the unit of error: the scale, or a share of a float result's largest value


class NodeResults:
    """Keeps each quantized node's result, to find the first layer at which two models differ."""

    def __init__(self) -> None:
        self.nodes: list[NodeResult] = []

    @property
    def operators(self) -> list[str]:
        return [each.operator for each in self.nodes]

    def keep(self, node: ExecutedNode) -> None:
        if (first := _compared_result(node)) is not None:
            values = flat_arrays(first)[0].copy()  # a later node may overwrite it
            scale = getattr(first, "scale", None)
            step = scale if isinstance(scale, float) else FLOAT_STEP * (float(np.abs(values).max()) or 1.0)
            self.nodes.append(NodeResult(node.layer, label(node), layer_of(node) is not None, values, step))

    def first_difference(self, other: "NodeResults") -> Difference | None:
        """Pairs nodes in order, since freezing drops names. If the operators differ, only nodes with weights count."""
        ours, theirs = self.nodes, other.nodes
        if self.operators != other.operators:
            ours, theirs = ([each for each in nodes if each.has_weights] for nodes in (ours, theirs))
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


def _compared_result(node: ExecutedNode) -> AnyTensor | None:
    """The first tensor that the node returns, if the node does quantized arithmetic and its result is not empty."""
    return next(iter(tensors_in(node.result)), None) if op_def(node.op).computes and not is_empty(node.result) else None


class Follower:
    """Overwrites each node's result with the other model's, so that the next node is judged on the same input."""

    def __init__(self, backend: Backend, leader: NodeResults, tolerance: Tolerance) -> None:
        self.backend, self._leading_nodes, self._tolerance = backend, iter(leader.nodes), tolerance
        self.difference: Difference | None = None  # the first node whose error exceeds the tolerance

    def follow(self, node: ExecutedNode) -> None:
        own = _compared_result(node)
        if own is None or self.difference or (leading := next(self._leading_nodes, None)) is None:
            return
        values = flat_arrays(own)[0]
        if np.array_equal(values, leading.values, equal_nan=True):
            return
        # The values are flattened, so that a layer's channels are not taken for class scores.
        found = compare([leading.values.ravel()], [values.ravel()], self._tolerance)
        if not found.ok:
            self.difference = Difference(leading.layer, f"{leading.operator}, on the same input: {found.describe()}")
            return
        wanted = torch.tensor(leading.values, device=self.backend.device).reshape(own.shape)
        if not isinstance(own, QTensor):
            own.copy_(wanted)
        elif own.axis is None:
            data_of(own).copy_(self.backend.quantize(wanted, own.qparams).data)
