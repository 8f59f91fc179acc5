"""Finds the state, the dynamic axes and the form with which a model exports. Only a checked file is put in place."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qconvert.agreement import Tolerance
from qconvert.errors import CheckFailed, QconvertWarning, Unsupported, about, printable
from qconvert.export.boxes import is_detector
from qconvert.export.capture import CapturedModel, capture
from qconvert.export.checks.other_sizes import NotDynamic, axis_names
from qconvert.export.draft import FIXED_BY_MODEL, Disagrees, Draft, Exported, FreeAxes, Order
from qconvert.export.example import Axis, Example
from qconvert.export.model_outputs import repeatable_outputs
from qconvert.export.names import identifier
from qconvert.export.side_files import check_side_file, own_side_files
from qconvert.export.sizes.dynamic import free_axes
from qconvert.export.state.values import MoreState, UnfitState
from qconvert.export.state_search import with_state
from qconvert.export.target import Options, Target
from qconvert.export.targets import SUFFIXES, TARGETS
from qconvert.formats.containers.files import replacing
from qconvert.messages import quietly
from qconvert.model import RecurrentCell
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.shapes import ExampleCall
from qconvert.torch_compat import symbolic_ones


def export(
    model: CompiledModel,
    path: Path,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] = {},
    *,
    method: str = "forward",
    dynamic: Iterable[Axis] = (),
    own_example: ExampleCall | None = None,
    target: str | None = None,
    output_names: Sequence[str] = (),
    tolerance: Tolerance | None = None,
    sources: Iterable[Path] = (),
    **choices: Any,
) -> Exported:
    """Write the model to `path`, in the format of its suffix, provided that file and model agree on these arguments.

    The file takes the arguments' tensors, flattened in order. `dynamic` names axes that must vary, besides the batch.
    If the arguments are the file's `own_example`, its open axes vary too, and no size is fixed at an arbitrary guess.
    `tolerance` limits the outputs' errors. `sources` are files besides the model's own that must not be replaced.
    `target` is a `Target.variant`, and `choices` are the fields of `Options`.
    """
    options = Options(**choices)
    with about(file=model.path):
        chosen = TARGETS.get((path.suffix, "float" if options.weights == "float" else target))
        if chosen is None or model.device.type != "cpu":
            raise Unsupported(f"an export is made on the CPU, as {' or '.join(SUFFIXES)}")
        chosen.require()
        model = copy(model)  # the copy has plans of its own, and shares everything else
        model.plans.expect_any_size()
        example = Example.of(model, method, args, kwargs)
        if example.lengths and not chosen.has_dynamic_axes:
            raise Unsupported(f"a {path.suffix} has fixed sizes, and those of {method} vary", "Export to ONNX or .pt2.")
        required = {example.axis(*axis) for axis in dynamic} | example.lengths
        if required and not chosen.has_dynamic_axes:
            raise Unsupported(f"a {path.suffix} has fixed sizes", "Leave out --dynamic, and export once for each size.")
    open_axes = _as_exported(own_example.open_axes if own_example else (), example)
    arbitrary = _as_exported(own_example.arbitrary_axes if own_example else (), example)
    inputs = [*sources, *([Path(model.path)] if model.path else [])]
    with replacing(path) as draft, about(file=model.path):
        job = _Job(Order(path, draft, options, output_names, tolerance), chosen, required, open_axes, arbitrary)
        job.has_guessed_sizes = bool(own_example and own_example.guessed)
        exported = job.finish(example)
        if own_example and (fixed := _fixed(arbitrary, exported)):
            cause = f"the file gives no size for {axis_names(fixed)}, and it cannot stay free: {job.reason}"
            raise Unsupported(cause, f"Nothing was written. {own_example.suggestion()}")
        earlier = own_side_files(path, inputs)
        for name in exported.files.keys() - {path.name}:
            check_side_file(path, draft.with_name(name), earlier, inputs)
    for side in earlier:
        if side.name not in exported.files:
            with contextlib.suppress(OSError):  # nothing uses it any more
                side.unlink()
    for message in exported.warnings:
        warnings.warn(printable(message), QconvertWarning, stacklevel=1)
    return exported


def _as_exported(axes: Iterable[Axis], example: Example) -> set[Axis]:
    return {(identifier(name), index) for name, index in axes if identifier(name) in example.inputs}


def _fixed(axes: set[Axis], exported: Exported) -> list[Axis]:
    return [axis for axis in sorted(axes) if exported.inputs[axis[0]][axis[1]] is not None]


def _has_recurrent_layers(model: CompiledModel) -> bool:
    """Files from before torch 1.6 hold an LSTM's weights as linear layers, so only their code shows it."""
    program = getattr(model.source, "program", None)
    has_cells = any(isinstance(layer, RecurrentCell) for layer, _ in model.source.named)
    return has_cells or bool(program and program.operators & {"aten::quantized_lstm", "aten::quantized_gru"})


class _ResizedState(Exception):
    """State changes its size on a path that the first calls did not take."""

    def __init__(self, axes: set[tuple[int, int]]) -> None:
        self.axes = axes


@dataclass
class _Job:
    order: Order
    target: Target
    required: set[Axis]  # the axes that must be dynamic
    open_axes: set[Axis]  # further ones, which are dynamic if they can be
    arbitrary: set[Axis]  # those of them that are given up last
    has_guessed_sizes: bool = False
    latest: CapturedModel | None = None
    reason: str = FIXED_BY_MODEL  # why the last of the optional axes was fixed

    def finish(self, example: Example) -> Exported:
        """Start again whenever tracing finds more state. The model is left as it was."""
        initial, known = example.snapshot(), set[str]()
        while True:
            try:
                with torch.no_grad():
                    stateful = with_state(example, initial, known)
                    return self._with_free_batch(stateful, repeatable_outputs(stateful))
            except MoreState as error:
                if error.names <= known:
                    raise
                known |= error.names
            finally:
                initial.restore()

    def _with_free_batch(self, example: Example, expected: list[Array]) -> Exported:
        """Export with every batch axis and open axis dynamic. After a failure, fix those at fault and try again."""
        growing = {(example.state_inputs[place], axis) for place, axis in example.state.growing}
        if growing and not self.target.has_dynamic_axes:
            raise UnfitState([min(growing)[0]], f"which changes its size, and a {self.target.suffix} has fixed sizes")
        batch_axes = self._batch_axes(example) if self.target.has_dynamic_axes else set()
        open_axes = self.open_axes - batch_axes
        if open_axes and batch_axes:  # time may come first
            open_axes |= {(name, 0) for name, _ in self.open_axes} - batch_axes
        optional, reason = (batch_axes | open_axes) - self.required, ""
        while True:
            try:
                with quietly(), symbolic_ones():
                    exported = self._attempt(example, expected, self.required | growing, optional)
            except _ResizedState as error:
                state = replace(example.state, growing=example.state.growing | error.axes)
                return self._with_free_batch(replace(example, state=state), expected)
            except MoreState:
                raise
            except (Unsupported, CheckFailed) as error:
                if isinstance(error, NotDynamic) and (stuck := (error.axes & growing) - self.required):
                    raise UnfitState([min(stuck)[0]], f"which changes its size, but {error.cause}") from error
                suspects = optional & (self.open_axes - self.arbitrary) or optional & open_axes or optional
                blamed = optional & error.axes if isinstance(error, NotDynamic) else suspects
                if not blamed:
                    raise
                optional, reason = optional - blamed, reason if error.cause.endswith(FIXED_BY_MODEL) else error.cause
            else:
                break
        fixed, self.reason = _fixed(batch_axes | open_axes, exported), reason or FIXED_BY_MODEL
        if self.latest and is_detector(self.latest.graph):  # it takes each image on its own, channels first
            fixed = [(name, index) for name, index in fixed if example.inputs[name].ndim != 3]
        if fixed and (reason or len(fixed) >= len(batch_axes) or not open_axes.isdisjoint(fixed)):
            warning = f"the size of {axis_names(fixed)} is fixed in the export: {self.reason}."
            if self.has_guessed_sizes and not self.open_axes.isdisjoint(fixed):
                warning += " That size is a guess. --input or --shape gives another."
            return replace(exported, warnings=[*exported.warnings, warning])
        return exported

    def _batch_axes(self, example: Example) -> set[Axis]:
        """The first axis of each input. A recurrent layer's batch is its second, unless it was built `batch_first`."""
        if example.state_inputs:  # the state's first values are for one batch size
            return set()
        leading = {(name, index) for name, tensor in example.inputs.items() for index in range(min(tensor.ndim, 2))}
        batches = self._recurrent_batches(example, leading) if _has_recurrent_layers(example.model) else set()
        matching = {(name, index) for name, index in leading if example.inputs[name].shape[index] in batches}
        return matching | {(name, 0) for name, _ in leading if not matching & {(name, 0), (name, 1)}}

    def _recurrent_batches(self, example: Example, leading: set[Axis]) -> set[Any]:
        """A capture with all `leading` axes free can be used again for the export, so that is tried first."""
        for axes in leading | self.required, set():
            with contextlib.suppress(Unsupported), quietly(), symbolic_ones():  # `_attempt` reports what is wrong
                captured = self._captured(*free_axes(example, axes))
                return {each.subs(captured.sizes.at(example.inputs)) for each in captured.recurrent_batches}
        return set()

    def _captured(self, example: Example, axes: set[Axis], shared: list[set[Axis]]) -> CapturedModel:
        """The model's code runs again only if the latest graph does not hold for this example."""
        if self.latest and self.latest.holds_for(example, axes):
            return self.latest
        captured = capture(example, axes, shared, self.target.has_branches)
        captured.require_all_state()
        self.latest = captured
        return captured

    def _attempt(self, example: Example, expected: list[Array], required: set[Axis], optional: set[Axis]) -> Exported:
        """A file that is over the default limits is written again in the target's exact form."""
        free = FreeAxes(*free_axes(example, required | optional), required)
        captured = self._captured(free.example, free.axes, free.shared)
        if captured.changes.resized:
            raise _ResizedState(captured.changes.resized)
        try:
            return Draft(self.order, self.target, example, captured, free).write(expected)
        except Disagrees as failure:
            if not self.target.fallback or self.order.tolerance:
                raise
            exact = TARGETS[self.target.suffix, self.target.fallback]
            try:
                exported = Draft(self.order, exact, example, captured, free).write(expected)
            except (NotDynamic, MoreState):
                raise
            except Unsupported as error:  # so the first failure is the one that the user can do something about
                raise failure from error
            cause = f"the default form is over its limits ({failure.verdict.describe()})"
        return replace(exported, warnings=[f"{cause}, so the file has the slower form of --exact.", *exported.warnings])
