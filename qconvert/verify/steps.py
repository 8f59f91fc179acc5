"""Runs each quantized node's oracle on the node's arguments, and reports the comparison as a step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from qconvert.errors import summary
from qconvert.ir import Node
from qconvert.model import Convolution, Layer
from qconvert.runtime.backends import Backend
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.operators import reported_name
from qconvert.runtime.tensors import QTensor, data_of, dtype_name, tensors_in, to_numpy
from qconvert.script.values import leaves, map_leaves
from qconvert.verify import calibration, hazards, mapping
from qconvert.verify.judge import measure
from qconvert.verify.oracles import NO_QUANTIZED_ARITHMETIC, ORACLES
from qconvert.verify.oracles.answer import Context, Quantized
from qconvert.verify.oracles.ort import NoAnswer
from qconvert.verify.report import Hazard, Report, Step


class Checker(GraphInterpreter):
    def __init__(self, report: Report, backend: Backend) -> None:
        super().__init__(backend)
        self.report, self.engine = report, backend.engine
        self.is_seeded = False  # whether the inputs are made up
        self.checks_calibration = False
        self.executed: list[mapping.ExecutedNode] | None = None  # the nodes of the torch operator that is running
        self.on_step: Callable[[Node, Any], None] = lambda node, result: None
        self._reached: set[Layer | str] = set()
        self._hazards: dict[tuple[str, str], Hazard] = {}

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        result = super().run_node(node, args)
        if self.executed is not None:
            self.executed.append(mapping.ExecutedNode(node.op.partition(".")[0], args, result))
        if is_step(node) and not is_empty(args if node.op == "nms" else result):  # to keep no box may be wrong
            self.on_step(node, result)
            place = {"layer": node.layer, "operator": label(node), "seeded": self.is_seeded}
            with self._failing_on_error(**place), np.errstate(all="ignore"):
                self._check(node, args, result, **place)
        return result

    def has_reached(self, name: str, layer: Layer) -> bool:
        """Matches by identity, for a layer with two names, or by name, for a layer that was copied into a `--model`."""
        return layer in self._reached or name in self._reached

    def add(self, **fields: Any) -> None:
        self.report.steps.append(Step(len(self.report.steps), **fields))

    def warn(self, found: Iterable[Hazard]) -> None:
        """Add hazards to the report. Of several of one kind in one layer, only the worst is kept."""
        for hazard in found:
            known = self._hazards.setdefault((hazard.kind, hazard.layer), hazard)
            if (hazard.share or 0) > (known.share or 0):
                self._hazards[hazard.kind, hazard.layer] = hazard
        self.report.hazards = list(self._hazards.values())

    def check_mapping(self, name: str, layer: str, args: Any, kwargs: Any, executed: list[Any], result: Any) -> None:
        """`executed` holds the nodes that the runtime ran for the torch operator `name`."""
        with self._failing_on_error(layer=layer, operator=name):
            if fault := mapping.fault(name, args, kwargs, executed, result):
                self.add(layer=layer, operator=name, verdict="failed", reason=f"for {name}, {fault}")

    def _check(self, node: Node, named: dict[str, Any], result: Any, **place: Any) -> None:
        layer, operator = layer_of(node), node.op
        if layer is not None:
            self._reached |= {layer, node.layer}
        args, result = map_leaves(for_oracle, (tuple(named.values()), result))
        try:
            answer = ORACLES[operator](Context(self.engine.rounding(), result), *args)
        except NoAnswer as error:
            self.add(**place, verdict="unchecked", reason=f"not checked: {error}. Give another --input")
            return
        found = measure(list(leaves(result)), answer, self.report.max_steps)
        self.warn(hazards.of_step(self.engine, node.layer, operator, args, answer, place["seeded"]))
        figures = {"worst_error": found.worst_error, "differing": found.differing, "reason": found.fault}
        self.add(**place, **figures, oracle=answer.oracle, verdict="failed" if found.fault else "passed")
        if self.checks_calibration and not self.is_seeded and calibration.is_uncalibrated(operator, named, answer):
            self.add(
                layer=node.layer, operator="calibration", verdict="failed", reason=calibration.LAYER_NOT_CALIBRATED
            )

    @contextmanager
    def _failing_on_error(self, **place: Any) -> Iterator[None]:
        """An exception in a check fails that step. Outside `run_node`, it would be reported as the model's error."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {summary(error)}"
            reason = f"not checked: internal error in verify ({cause}). Please report it as a bug in qconvert"
            self.add(**place, verdict="failed", reason=reason)


class CheckedDispatcher(Dispatcher):
    """Collects the nodes of each quantized torch operator for the mapping check. Its interpreter is a `Checker`."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        checker = self.builder and self.builder.interpreter
        assert isinstance(checker, Checker)
        if checker.executed is not None or not mapping.is_quantized(name, (args, kwargs)):
            return super().call(name, *args, **kwargs)
        executed = checker.executed = []
        try:
            result = super().call(name, *args, **kwargs)
        finally:
            checker.executed = None
        layer = self.layer_of([value for each in executed for value in each.args.values()])
        checker.check_mapping(name, layer, args, kwargs, executed, result)
        return result


def is_step(node: Node) -> bool:
    return "::" not in node.op and node.op not in NO_QUANTIZED_ARITHMETIC


def is_empty(result: Any) -> bool:
    return any(not data_of(tensor).numel() for tensor in tensors_in(result))


def layer_of(node: Node) -> Layer | None:
    return next((value for value in node.args.values() if isinstance(value, Layer)), None)


def label(node: Node) -> str:
    """The operator's name in reports."""
    layer = layer_of(node)
    if node.op in ("activation", "rnn_layer", "gates"):
        return node.args.get("function") or node.args["kind"] + " cell" * (node.op == "gates")
    if layer is None:
        return reported_name(node.op).replace("_", " ")
    kind = "transposed convolution" if isinstance(layer, Convolution) and layer.transposed else layer.kind
    if node.op.endswith("_weight_only"):
        return f"weight-only {kind}"
    return f"dynamic {kind}" if node.op.endswith("_dynamic") and "float16" not in kind else kind


def for_oracle(value: Any) -> Any:
    match value:
        case QTensor(axis=None):
            return Quantized.of(to_numpy(value.data), value.scale, value.zero_point)
        case QTensor() | torch.Tensor():
            return to_numpy(value)
        case torch.dtype():
            return np.dtype(dtype_name(value))
    return value
