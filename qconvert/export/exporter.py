"""Captures a model, runs a target's passes, and writes the file. It is moved into place only once it is checked."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from qconvert.agreement import Agreement, Tolerance
from qconvert.errors import BadInput, CheckFailed, QconvertWarning, Unsupported, about, printable
from qconvert.export.boxes import is_detector, refuse_box_operators
from qconvert.export.capture import CapturedModel, capture
from qconvert.export.checks.other_sizes import NotDynamic, axis_names, try_other_sizes
from qconvert.export.checks.same_bits import SameBits, same_bits
from qconvert.export.checks.self_check import SelfCheck, Verdict
from qconvert.export.exact.rules import EngineRounding
from qconvert.export.example import Axis, Example
from qconvert.export.input_checks import SizeCheck
from qconvert.export.model_outputs import repeatable_outputs
from qconvert.export.passes.layers import settle_layers
from qconvert.export.ports import Ports
from qconvert.export.side_files import check_side_file, own_side_files
from qconvert.export.sizes.dynamic import free_axes
from qconvert.export.state.values import MoreState, UnfitState
from qconvert.export.state_search import with_state
from qconvert.export.target import Options, Request, Target
from qconvert.export.targets import SUFFIXES, TARGETS
from qconvert.export.tracing import trace
from qconvert.formats.containers.files import replacing
from qconvert.formats.tensor_files import write_named_arrays
from qconvert.frontends.eager.generation import step_of
from qconvert.ir import Graph
from qconvert.messages import quietly
from qconvert.model import RecurrentCell
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.tensors import flat_arrays
from qconvert.torch_compat import symbolic_ones

FIXED_BY_MODEL = "the model hard-codes that size, or loops over that axis"
ANOTHER_TRY = (
    "Nothing was written. Try a real input or another format, or set limits with --mean-error and --worst-error."
)
TIED_SCORES = (
    "Each layer and each choice of boxes is right: onnxruntime ranks equal scores in its own way, "
    "and the last bits of its floats differ from torch's."
)
WRONG_LAYER = "Nothing was written. Try another format, or export the other parts with --module."


@dataclass(frozen=True)
class Exported:
    files: dict[str, int]  # sizes in bytes, by file name
    inputs: dict[str, tuple[int | None, ...]]  # each input's shape, with None for a dynamic axis
    outputs: list[str]
    agreement: Agreement  # between the file and the model, on the example
    layers: int  # how many were compared on their own
    state: list[str]  # the last inputs, whose new values are the last outputs
    notes: Sequence[str]  # what the target has to say, such as what it left in float


def export(
    model: CompiledModel,
    path: Path,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] = {},
    *,
    method: str = "forward",
    dynamic: Iterable[Axis] = (),
    target: str | None = None,
    output_names: Sequence[str] = (),
    tolerance: Tolerance | None = None,
    sources: Iterable[Path] = (),
    **choices: Any,
) -> Exported:
    """Write the model to `path`, in the format of its suffix, provided that file and model agree on these arguments.

    The file takes the arguments' tensors, flattened in order. `dynamic` names axes that must vary, besides the batch.
    `target` is a `Target.variant`.
    `tolerance` limits the outputs' errors. `sources` are files besides the model's own that must not be replaced.
    `choices` are the fields of `Options`.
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
    inputs = [*sources, *([Path(model.path)] if model.path else [])]
    with replacing(path) as draft, about(file=model.path):
        job = _Job(chosen, path, draft, required, options, output_names, tolerance)
        exported = job.finish(example)
        earlier = own_side_files(path, inputs)
        for name in exported.files.keys() - {path.name}:
            check_side_file(path, draft.with_name(name), earlier, inputs)
    for side in earlier:
        if side.name not in exported.files:
            with contextlib.suppress(OSError):  # nothing uses it any more
                side.unlink()
    for message in job.warnings:
        warnings.warn(printable(message), QconvertWarning, stacklevel=1)
    return exported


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
    target: Target
    path: Path  # as the user gave it
    draft: Path  # the temporary file; if `path` is a link, it is named after the link's target
    required: set[Axis]  # the axes that must be dynamic
    options: Options
    output_names: Sequence[str]
    tolerance: Tolerance | None
    warnings: list[str] = field(default_factory=list)
    latest: CapturedModel | None = None
    fallback_reason: str | None = None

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
        """Export with every batch axis dynamic. After a failure, fix the batch axes at fault and try again."""
        growing = {(example.state_inputs[place], axis) for place, axis in example.state.growing}
        if growing and not self.target.has_dynamic_axes:
            raise UnfitState([min(growing)[0]], f"which changes its size, and a {self.path.suffix} has fixed sizes")
        batch_axes = self._batch_axes(example) if self.target.has_dynamic_axes else set()
        optional, reason = batch_axes - self.required, ""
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
                blamed = optional & error.axes if isinstance(error, NotDynamic) else optional
                if not blamed:
                    raise
                optional, reason = optional - blamed, reason if error.cause.endswith(FIXED_BY_MODEL) else error.cause
            else:
                break
        fixed = [axis for axis in sorted(batch_axes) if exported.inputs[axis[0]][axis[1]] is not None]
        if self.latest and is_detector(self.latest.graph):  # it takes each image on its own, channels first
            fixed = [(name, index) for name, index in fixed if example.inputs[name].ndim != 3]
        if fixed and (reason or len(fixed) == len(batch_axes)):
            self.warnings.append(f"the size of {axis_names(fixed)} is fixed in the export: {reason or FIXED_BY_MODEL}.")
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

    def _attempt(
        self,
        example: Example,
        expected: list[Array],
        required: set[Axis],
        optional: set[Axis],
        size_checks: Sequence[SizeCheck] = (),
    ) -> Exported:
        inputs, target = example.inputs, self.target
        traced_example, axes, shared = free_axes(example, required | optional)
        captured = self._captured(traced_example, axes, shared)
        if captured.changes.resized:
            raise _ResizedState(captured.changes.resized)
        if target.suffix != ".onnx":
            refuse_box_operators(captured.graph)
        names = self._output_names(captured)
        ports = Ports(settle_layers(captured.graph, example.model.backend), example, names, self.options)
        (graph, bits), with_ports = self._lowered(captured, ports.graph), ports.for_tracing(traced_example)
        traced = trace(graph, with_ports, names, captured.sizes, axes, target.decompositions, size_checks)
        sizes, traced.encodings = traced.sizes, ports.encodings
        # If torch fixed a batch axis, the trace is still usable, unless that axis was enlarged from 1 for tracing.
        changed = {(name, i) for name, i in axes if traced_example.inputs[name].shape[i] != inputs[name].shape[i]}
        if fixed := sizes.pinned() | ((required | changed) - sizes.formulas.keys()):
            blamed = axis_names(sorted(fixed & required or fixed))
            raise NotDynamic(fixed, f"{blamed} cannot vary: {FIXED_BY_MODEL}")
        written = target.write(Request(traced, self.draft, flat_arrays(inputs), self.options))
        check = SelfCheck(
            example, captured.graph, expected, target, ports.for_check(written.file), self.tolerance, bits
        )
        verdict = check.on_example()
        constant = check.constant_outputs()
        depends_on_values = captured.paths > 1 or is_detector(captured.graph)
        has_more_to_try = verdict.ok and (example.state_inputs or depends_on_values or constant)
        if not (worst := (has_more_to_try and check.on_other_values()) or verdict).ok:
            remedy = WRONG_LAYER if worst.first_difference and target.keeps_rounding else ANOTHER_TRY
            failure = CheckFailed(f"the export disagrees with the model: {worst.describe()}", remedy)
            if not target.fallback:
                raise failure
            return self._in_exact_form(worst, failure, example, expected, required, optional)

        def recapture(other: Example) -> CapturedModel:
            """0 and 1 are fixed. Code such as `is_causal = length > 1 and ...` would pass a symbol on for a bool."""
            free = {axis for axis in axes if other.size(axis) > 1}
            return capture(other, free, shared, target.has_branches)

        needed_checks = try_other_sizes(check, traced_example, captured, sizes, recapture)
        if needed_checks and not size_checks:
            return self._attempt(example, expected, required, optional, needed_checks)
        remarks = self.fallback_reason, written.warning, *self._remarks(captured, verdict, constant)
        self.warnings = [each for each in remarks if each]
        if not verdict.agreement.ok:
            self.warnings.append(f"{verdict.agreement.other_answers or 'the detections differ'}. {TIED_SCORES}")
        if example.state_inputs:
            arrays = zip(example.state_inputs, flat_arrays(example.state.first_values), strict=True)
            first_values = {name: ports.encoded(name, array) for name, array in arrays}
            write_named_arrays(first_values, self.draft.with_name(self.path.with_suffix(".state.npz").name))
        shapes = {
            name: ports.shape(name, [None if (name, i) in sizes.formulas else size for i, size in enumerate(x.shape)])
            for name, x in inputs.items()
        }
        in_folder = sorted(self.draft.parent.iterdir())
        files = {(self.path if file == self.draft else file).name: file.stat().st_size for file in in_folder}
        state, notes = example.state_inputs, [*ports.notes(), *written.notes, *[bits.describe()] * bool(target.exact)]
        return Exported(files, shapes, traced.outputs, verdict.agreement, verdict.layers, state, notes)

    def _lowered(self, captured: CapturedModel, graph: Graph) -> tuple[Graph, SameBits]:
        backend, bits = captured.example.model.backend, SameBits()
        if primitives := self.target.exact:
            rounding = EngineRounding(captured.graph, backend, list(captured.example.inputs.values()), primitives)
            graph, bits = rounding.applied(graph), same_bits(captured.graph, rounding.keeps_bits)
        for each in self.target.passes:
            graph = each(graph)
        return graph, bits

    def _in_exact_form(self, verdict: Verdict, failure: CheckFailed, *attempt: Any) -> Exported:
        """Goes on with the target's fallback. If that cannot hold the model, the first `failure` is what to report."""
        first, self.target = self.target, TARGETS[self.target.suffix, self.target.fallback]
        self.fallback_reason = (
            f"the default form is over its limits ({verdict.describe()}), so the file has the slower form of --exact."
        )
        try:
            return self._attempt(*attempt)
        except (NotDynamic, MoreState):
            raise
        except Unsupported as error:
            self.target, self.fallback_reason = first, None
            raise failure from error

    def _output_names(self, captured: CapturedModel) -> list[str]:
        given, usual = list(self.output_names), captured.outputs
        own = usual[: len(usual) - len(captured.example.state_inputs)]
        if given and len(given) not in (len(own), len(usual)):
            cause = f"--output-names gives {len(given)}, and the number of the model's outputs is {len(own)}"
            raise BadInput(cause, f"Give one name for each of {', '.join(own)}.")
        names = [*given, *usual[len(given) :]]
        if repeated := [name for name in given if [*captured.example.inputs, *names].count(name) > 1]:
            raise BadInput(f"{repeated[0]} names two of the inputs and outputs", "Choose other --output-names.")
        return names

    def _remarks(self, captured: CapturedModel, verdict: Verdict, constant: dict[int, bool]) -> Iterator[str]:
        names = self._output_names(captured)
        if verdict.own_noise:
            yield (
                f"the export is over the limits, though every layer agrees. The model itself moves by "
                f"{verdict.own_noise:.2%} of the range on average when its floats change in their last bits, as they "
                "do between runtimes. Check the export's accuracy on your own data."
            )
        for place, can_move in constant.items():
            others = "It agrees on scaled inputs that move it" if can_move else "No scaled input moves it either"
            yield (
                f"{names[place]} is constant on the example, so comparing it there shows nothing. "
                f"{others}. A real input makes the better check."
            )
        if captured.left_out and step_of(captured.example.call.module, "decode"):
            yield "the model's cache is left out. To generate with it, export with --method decode."
        elif captured.left_out:
            yield f"the model's {captured.left_out[0]} is left out: an export returns only tensors."
        if self.output_names and not self.target.has_output_names:
            yield f"a {self.path.suffix} keeps no names for its outputs, only their order."
