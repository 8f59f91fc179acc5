"""Runs each quantized node's oracle on the node's arguments, and adds the comparison to the report."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from qconvert.backends import Backend
from qconvert.errors import summary
from qconvert.ir.ops import op_def, reported_name
from qconvert.model import Convolution, Layer
from qconvert.runtime.dispatcher import ExecutedNode, WatchedDispatcher
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import QTensor, data_of, dtype_name, tensors_in, to_numpy
from qconvert.verify import calibration, hazards, mapping
from qconvert.verify.judge import measure
from qconvert.verify.oracles import ORACLES
from qconvert.verify.oracles.answer import Context, Integers
from qconvert.verify.oracles.ort import NoAnswer
from qconvert.verify.report import Check, Hazard, Report


class Checker:
    def __init__(self, report: Report, backend: Backend) -> None:
        self.report, self.backend, self.engine = report, backend, backend.engine
        self.is_seeded = False  # whether the inputs are made up
        self.checks_calibration = False
        self.checks_clipping = True  # it says nothing on an input that is not the user's
        self.on_node: Callable[[ExecutedNode], None] = lambda node: None
        self.not_in_stock: set[Layer] = set()  # stock torch cannot run these as they are called, so has no hazards
        self._reached: set[Layer | str] = set()
        self._hazards: dict[tuple[str, str], Hazard] = {}

    def check_node(self, node: ExecutedNode) -> None:
        # An empty result has nothing to check, unless its shape is the answer: `nms` may wrongly drop every box.
        op = op_def(node.op)
        if op.computes and not is_empty(node.args if op.is_shaped_by_values else node.result):
            self.on_node(node)
            place = {"layer": node.layer, "operator": label(node), "seeded": self.is_seeded}
            with self._failing_on_error(**place), np.errstate(all="ignore"):
                self._compare_with_oracle(node, **place)

    def has_reached(self, name: str, layer: Layer) -> bool:
        """Matches by identity, for a layer with two names, or by name, for a layer that was copied into a `--model`."""
        return layer in self._reached or name in self._reached

    def add(self, **fields: Any) -> None:
        self.report.steps.append(Check(len(self.report.steps), **fields))

    def warn(self, found: Iterable[Hazard]) -> None:
        """Add hazards to the report. Of several of one kind in one layer, only the worst is kept."""
        for hazard in (each for each in found if self.checks_clipping or each.kind != "clipping"):
            known = self._hazards.setdefault((hazard.kind, hazard.layer), hazard)
            if (hazard.share or 0) > (known.share or 0):
                self._hazards[hazard.kind, hazard.layer] = hazard
        self.report.hazards = list(self._hazards.values())

    def check_mapping(
        self, name: str, layer: str, args: Any, kwargs: Any, executed: list[ExecutedNode], result: Any, falls_back: bool
    ) -> None:
        """`executed` holds the nodes that the runtime ran for the torch operator `name`."""
        with self._failing_on_error(layer=layer, operator=name):
            find_fault = mapping.fallback_fault if falls_back else mapping.fault
            if fault := find_fault(name, args, kwargs, executed, result):
                self.add(layer=layer, operator=name, verdict="failed", reason=f"for {name}, {fault}")

    def _compare_with_oracle(self, node: ExecutedNode, **place: Any) -> None:
        layer, operator = layer_of(node), node.op
        if layer is not None:
            self._reached |= {layer, node.layer}
        args, result = map_leaves(for_oracle, (tuple(node.args.values()), node.result))
        try:
            answer = ORACLES[operator](Context(self.engine.rounding(), result), *args)
        except NoAnswer as error:
            self.add(**place, verdict="unchecked", reason=f"not checked: {error}. Give another --input")
            return
        found = measure(list(leaves(result)), answer, self.report.max_steps)
        if layer not in self.not_in_stock:
            self.warn(hazards.of_node(self.engine, node.layer, operator, args, answer, place["seeded"]))
        figures = {"worst_error": found.worst_error, "differing": found.differing, "reason": found.fault}
        self.add(**place, **figures, oracle=answer.oracle, verdict="failed" if found.fault else "passed")
        if self.checks_calibration and not self.is_seeded and calibration.is_uncalibrated(operator, node.args, answer):
            self.add(
                layer=node.layer, operator="calibration", verdict="failed", reason=calibration.LAYER_NOT_CALIBRATED
            )

    @contextmanager
    def _failing_on_error(self, **place: Any) -> Iterator[None]:
        """Turns an exception into a failed check. Otherwise a bug in an oracle would be blamed on the model."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {summary(error)}"
            reason = f"not checked: internal error in verify ({cause}). Please report it as a bug in qconvert"
            self.add(**place, verdict="failed", reason=reason)


class CheckedDispatcher(WatchedDispatcher):
    """Checks each node, and checks that each of torch's quantized operators has run the right nodes."""

    def __init__(self, *args: Any, checker: Checker) -> None:
        super().__init__(*args, watch=self._check_node)
        self._checker = checker
        self._executed: list[ExecutedNode] | None = None  # the nodes of the torch operator that is running

    def _check_node(self, node: ExecutedNode) -> None:
        if self._executed is not None:
            self._executed.append(node)
        self._checker.check_node(node)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._executed is not None or not mapping.is_quantized(name, (args, kwargs)):
            return super().call(name, *args, **kwargs)
        executed = self._executed = []
        falls_back = self.falls_back(name, args, kwargs)
        if falls_back:
            self._checker.not_in_stock.update(value for value in args if isinstance(value, Layer))
        try:
            result = super().call(name, *args, **kwargs)
        finally:
            self._executed = None
        layer = self.layer_of([value for each in executed for value in each.args.values()])
        self._checker.check_mapping(name, layer, args, kwargs, executed, result, falls_back)
        return result


def is_empty(result: object) -> bool:
    return any(not data_of(tensor).numel() for tensor in tensors_in(result))


def layer_of(node: ExecutedNode) -> Layer | None:
    return next((value for value in node.args.values() if isinstance(value, Layer)), None)


def label(node: ExecutedNode) -> str:
    """The operator's name in reports."""
    layer = layer_of(node)
    if node.op in ("activation", "rnn_layer", "gates"):
        return node.args.get("function") or node.args["kind"] + " cell" * (node.op == "gates")
    if layer is None:
        return reported_name(node.op).replace("_", " ")
    kind = "transposed convolution" if isinstance(layer, Convolution) and layer.transposed else layer.kind
    mode = op_def(node.op).mode
    if mode == "weight_only":
        return f"weight-only {kind}"
    return f"dynamic {kind}" if mode == "dynamic" and "float16" not in kind else kind


def for_oracle(value: Any) -> Any:
    """Converts a tensor or a dtype to the NumPy form that oracles take."""
    match value:
        case QTensor(axis=None):
            return Integers.of(to_numpy(value.data), value.scale, value.zero_point)
        case QTensor() | torch.Tensor():
            return to_numpy(value)
        case torch.dtype():
            return np.dtype(dtype_name(value))
    return value
