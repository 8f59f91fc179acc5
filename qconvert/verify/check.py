"""Verifies one model: each quantized node, each weight's layout, and the outputs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qconvert.agreement import Tolerance
from qconvert.backends import choose_backend, choose_device
from qconvert.engines import choose_engine
from qconvert.engines.releases import ROUNDINGS, input_rounding
from qconvert.errors import QconvertError, QconvertWarning, about
from qconvert.formats.tensor_files import read_values
from qconvert.model import Convolution, Layer, Linear, Model
from qconvert.model.catalog import unsupported_operators
from qconvert.runtime import CompiledModel
from qconvert.runtime.dispatcher import Dispatcher, WatchedDispatcher
from qconvert.runtime.failures import explained
from qconvert.runtime.submodules import is_within, layers_within
from qconvert.script.values import map_leaves
from qconvert.verify import calibration, end_to_end, hazards
from qconvert.verify.layer_differences import Follower, NodeResults
from qconvert.verify.layouts import has_right_layout
from qconvert.verify.nodes import CheckedDispatcher, Checker
from qconvert.verify.oracles.weighted import Weighted
from qconvert.verify.outputs import Output, named_outputs
from qconvert.verify.report import Comparison, Report
from qconvert.verify.seeded import UNUSED_QPARAMS, SeededInputs


@dataclass
class ModelCall:
    """A compiled model, with the method and arguments to call it with."""

    compiled: CompiledModel
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def outputs(self, dispatcher: Callable[..., Dispatcher] = Dispatcher) -> list[Output]:
        """The outputs when the model's code runs, node by node. `dispatcher` is the class that runs each node."""
        with warnings.catch_warnings(), self._calling():
            warnings.filterwarnings("ignore", ".*torch.cat is given", QconvertWarning)  # it becomes a hazard
            call = self.compiled.prepare(self.method, *deepcopy((self.args, self.kwargs)))
            return named_outputs(self.compiled.interpret(call, dispatcher=dispatcher))

    def plan_outputs(self) -> list[Output]:
        """The outputs of an ordinary call. The first one captures a graph, and later ones run its plan."""
        with self._calling():
            return named_outputs(self.compiled.call(self.method, *deepcopy((self.args, self.kwargs))))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Every call draws the same random numbers, so that those of a random model can be compared."""
        device = self.compiled.device
        with about(file=self.compiled.path), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield

    def rolled(self) -> "ModelCall":
        """The call with each array rolled by one element: other values, with the same shapes and ranges."""
        given = self.args, self.kwargs
        args, kwargs = map_leaves(lambda x: np.roll(x, 1) if isinstance(x, np.ndarray) and x.ndim else x, given)
        return replace(self, args=args, kwargs=kwargs)


def verify(
    model: Model,
    example: ModelCall | None = None,
    *,
    own_input: str = "",
    module: str = "",
    expect: Path | None = None,
    against: ModelCall | Model | Path | None = None,
    tolerance: Tolerance = Tolerance(),  # noqa: B008
    max_steps: int = 1,
    strict: bool = False,
    engine: str | None = None,
    like_torch: str | None = None,
    backend: str | None = None,
    device: str = "cpu",
) -> Report:
    """Runs every check. With an `example`, the engine, backend and device are those of its compiled model.

    `against` is a call of another model, or an export. Without an example, it is a model whose weights are compared.
    Only the layers within `module` are checked. An example is then a call of that submodule.
    `own_input` describes an example that is not the user's. That one only adds to the checks of each layer alone.
    """
    if example:
        kernels = example.compiled.backend
    else:
        kernels = choose_backend(backend, choose_engine(model, engine, like_torch), choose_device(device))
    report = Report(str(model.path), kernels.engine.name, kernels.name, str(kernels.device), max_steps, strict)
    checker = Checker(report, kernels)
    has_input = example is not None and not own_input
    _check_whole_model(model, checker, has_input)
    if own_input:
        checker.checks_clipping = False
        report.notes.append(f"{own_input[0].upper()}{own_input[1:]}.")
    if example:
        _check_example(example, checker, expect, against, tolerance)
    elif isinstance(against, Model):
        report.comparisons.append(end_to_end.same_weights(model, against, module))
    if example:
        layers = {name: layer for name, layer in model.layers.items() if is_within(name, module)}
    else:
        layers = layers_within(model, module)
    # A layer that is held under several names is checked under the first.
    first_names = {layer: name for name, layer in reversed(layers.items())}
    layers = {name: layer for name, layer in layers.items() if first_names[layer] == name}
    unreached = {name: layer for name, layer in layers.items() if not (has_input and checker.has_reached(name, layer))}
    if example:  # a state dict's convolutions get their geometry from the architecture
        in_use = {name: layer for layer, name in example.compiled.source.named if isinstance(layer, Convolution)}
        unreached = {name: in_use.get(name, layer) for name, layer in unreached.items()}
    _check_on_seeded_inputs(unreached, checker, SeededInputs(model, kernels))
    if not has_input:
        between = (
            "With --input, the operators between layers and any weights that are packed at run time are checked too."
        )
        report.notes.append(
            f"Each layer was {'also ' * bool(example)}checked alone, on seeded inputs that include the extremes."
            + f" {between}" * (not example)
        )
    elif unreached:
        report.notes.append(
            f"The input did not reach {len(unreached)} of the layers. They were checked on seeded inputs."
        )
    for name, layer in layers.items():
        if isinstance(layer, Convolution | Linear) and not has_right_layout(kernels.engine, layer):
            reason = f"its packed weight is not in the layout of {report.engine}"
            checker.add(layer=name, operator="layout", verdict="failed", reason=reason)
    if any((check.oracle or "").startswith("float") for check in report.steps):
        report.notes.append(
            "An oracle marked float is onnxruntime's float operator, between DequantizeLinear and QuantizeLinear "
            "where the operator takes integers: onnxruntime has no quantized one that fits."
        )
    return report


def _check_whole_model(model: Model, checker: Checker, has_input: bool) -> None:
    if calibration.was_never_calibrated(model):
        checker.add(layer="", operator="calibration", verdict="failed", reason=calibration.NEVER_CALIBRATED)
    else:
        checker.checks_calibration = calibration.has_quantizer(model)
    if model.program and not has_input and (names := unsupported_operators(model.program)):
        reason = (
            f"qconvert cannot run a call that reaches {', '.join(names)}. "
            "If yours does not, show that with --input or --shape"
        )
        checker.add(layer="", operator="unsupported operator", verdict="failed", reason=reason)


def _check_example(
    example: ModelCall,
    checker: Checker,
    expect: Path | None,
    against: ModelCall | Model | Path | None,
    tolerance: Tolerance,
) -> None:
    comparisons, results = checker.report.comparisons, NodeResults()
    expected = named_outputs(read_values(expect)) if expect else None
    # A call may change the model's state, so the plan, an export and another rounding are each checked on a copy.
    copy = example.compiled.copy()
    uncalled = replace(example, compiled=example.compiled.copy()) if isinstance(against, Path) or expect else None
    if isinstance(against, ModelCall):
        checker.on_node = results.keep
    outputs = example.outputs(partial(CheckedDispatcher, checker=checker))
    if example.compiled.source.can_be_replayed and (fault := _plan_fault(example, copy, outputs)):
        checker.add(layer="", operator="replay", verdict="failed", reason=fault)
    if expected is not None:
        comparisons.append(found := end_to_end.comparison("expect", str(expect), outputs, expected, tolerance))
        if found.worst_error and uncalled and (release := _release_that_gives(expected, uncalled)):
            found.summary += f"; --like-torch {release} gives exactly these outputs"
    if uncalled and isinstance(against, Path):
        from qconvert.verify.exported import compare_with_export  # imported late, since it takes a second

        call = uncalled.compiled, uncalled.method, uncalled.args, uncalled.kwargs
        comparisons.append(compare_with_export(against, *call, outputs, tolerance))
    elif isinstance(against, ModelCall):
        comparisons.append(_compare_with_model(against, outputs, results, tolerance))


def _release_that_gives(expected: list[Output], uncalled: ModelCall) -> str | None:
    """Finds a release of torch whose way of rounding inputs gives exactly the expected outputs."""
    engine = uncalled.compiled.engine
    for release in (each for each in reversed(ROUNDINGS) if input_rounding(each) != input_rounding(engine.like_torch)):
        other = uncalled.compiled.copy()
        other.engine = engine.like(release)
        other.move_to(other.device)  # this rebuilds its backend for that engine
        with warnings.catch_warnings(action="ignore", category=QconvertWarning):  # the checked call already warned
            outputs = replace(uncalled, compiled=other).outputs()
        if end_to_end.comparison("expect", "", outputs, expected, Tolerance()).worst_error == 0:
            return release
    return None


def _compare_with_model(
    other: ModelCall, outputs: list[Output], results: NodeResults, tolerance: Tolerance
) -> Comparison:
    uncalled, other_results = replace(other, compiled=other.compiled.copy()), NodeResults()
    reference = f"{other.compiled.path} on {other.compiled.engine.describe()}"
    other_outputs = other.outputs(partial(WatchedDispatcher, watch=other_results.keep))
    found = end_to_end.comparison("against", reference, outputs, other_outputs, tolerance)
    found.first_difference = results.first_difference(other_results)
    if found.passed and found.first_difference and results.operators == other_results.operators:
        follower = Follower(other.compiled.backend, results, tolerance)
        uncalled.outputs(partial(WatchedDispatcher, watch=follower.follow))
        if follower.difference:
            found.passed, found.first_difference = False, follower.difference
    return found


def _plan_fault(example: ModelCall, copy: CompiledModel, checked: list[Output]) -> str | None:
    """Makes ordinary calls of `copy`, and describes the first whose outputs differ from the interpreter's."""
    calls = dict.fromkeys(["first call", "second call", "third call"], example)
    calls["call with other values"] = example.rolled()
    with warnings.catch_warnings(action="ignore", category=QconvertWarning):  # the checked call already warned
        for index, (which, each) in enumerate(calls.items()):
            try:
                wanted = each.outputs() if index else checked
            except QconvertError:  # the model rejects a second call, or these values
                return None
            if difference := end_to_end.plan_difference(replace(each, compiled=copy).plan_outputs(), wanted):
                return f"an ordinary {which} does not give the outputs of the interpreted one: {difference}"
    return None


def _check_on_seeded_inputs(layers: dict[str, Layer], checker: Checker, seeded: SeededInputs) -> None:
    checker.is_seeded = True
    for name, layer in layers.items():
        ops = WatchedDispatcher(checker.backend, watch=checker.check_node)
        ops.layer = name
        with explained("the check on seeded inputs", name, []):
            for operator, *args in seeded.calls(name, layer):
                operator(ops, *args)
        # The layer's real input scale is unknown, so assume the worst case: the smallest of the other layers' scales.
        others = [qparams for owner, qparams in seeded.all_qparams.items() if owner != name]
        scales = [qparams[0] for qparams in others if qparams != UNUSED_QPARAMS]
        if scales and isinstance(layer, Weighted) and False in seeded.dynamic_modes(name, layer):
            checker.warn(hazards.bias_overflow(name, layer, min(scales), "the model's smallest activation scale"))
    if any(isinstance(layer, Convolution) and not layer.geometry for layer in layers.values()):
        checker.report.notes.append(
            "A state dict holds no geometry, so its convolutions were checked with stride 1 and one group. "
            "--model checks the true geometry."
        )
