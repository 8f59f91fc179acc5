"""Writes one draft of the file from a captured model, and checks it. `exporter` decides what to try after a failure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qconvert.agreement import Agreement, Tolerance
from qconvert.errors import BadInput, CheckFailed
from qconvert.export.boxes import is_detector, refuse_box_operators
from qconvert.export.capture import CapturedModel, capture
from qconvert.export.checks.other_sizes import NotDynamic, axis_names, try_other_sizes
from qconvert.export.checks.same_bits import SameBits, same_bits
from qconvert.export.checks.self_check import SelfCheck, Verdict
from qconvert.export.exact.rules import EngineRounding
from qconvert.export.example import Axis, Example
from qconvert.export.input_checks import SizeCheck
from qconvert.export.passes.layers import settle_layers
from qconvert.export.ports import Ports
from qconvert.export.sizes.dynamic import DynamicSizes
from qconvert.export.target import Options, Request, Target
from qconvert.export.tracing import Trace, trace
from qconvert.formats.tensor_files import write_named_arrays
from qconvert.frontends.eager.generation import generating_method
from qconvert.model.arrays import Array
from qconvert.tensors import flat_arrays

FIXED_BY_MODEL = "the model hard-codes that size, or loops over that axis"
OTHER_LIMITS = "or set limits with --mean-error and --worst-error."


@dataclass(frozen=True)
class Exported:
    files: dict[str, int]  # sizes in bytes, by file name
    inputs: dict[str, tuple[int | None, ...]]  # each input's shape, with None for a dynamic axis
    outputs: list[str]
    agreement: Agreement  # between the file and the model, on the example
    layers: int  # how many were compared on their own
    state: list[str]  # the last inputs, whose new values are the last outputs
    notes: Sequence[str]  # what the target has to say, such as what it left in float
    warnings: Sequence[str]


class Order(NamedTuple):
    """What the user asked for."""

    path: Path
    draft: Path  # the temporary file; if `path` is a link, it is named after the link's target
    options: Options
    output_names: Sequence[str]
    tolerance: Tolerance | None


class FreeAxes(NamedTuple):
    example: Example  # with each of `axes` enlarged from size 1, where the model allows
    axes: set[Axis]
    shared: list[set[Axis]]  # the groups that have one size
    required: set[Axis]  # those of `axes` that must stay dynamic


class Disagrees(CheckFailed):
    def __init__(self, verdict: Verdict, target: Target) -> None:
        if verdict.first_difference and target.keeps_rounding:
            remedy = "Try another format, or export the other parts with --module."
        else:
            remedy = f"Try {'--exact, ' * bool(target.fallback)}a real input or another format, {OTHER_LIMITS}"
        super().__init__(f"the export disagrees with the model: {verdict.describe()}", f"Nothing was written. {remedy}")
        self.verdict = verdict


class Draft:
    def __init__(self, order: Order, target: Target, example: Example, captured: CapturedModel, free: FreeAxes) -> None:
        self._order, self._target, self._example, self._captured, self._free = order, target, example, captured, free
        if target.suffix != ".onnx":
            refuse_box_operators(captured.graph)
        self._outputs, backend = self._output_names(), example.model.backend
        self._ports = Ports(settle_layers(captured.graph, backend), example, self._outputs, order.options)
        self._graph, self._bits = self._ports.graph, SameBits()
        if target.exact:
            rounding = EngineRounding(captured.graph, backend, list(captured.example.inputs.values()), target.exact)
            self._graph, self._bits = rounding.applied(self._graph), same_bits(captured.graph, rounding.keeps_bits)
        for each in target.passes:
            self._graph = each(self._graph)

    def write(self, expected: list[Array], size_checks: Sequence[SizeCheck] = ()) -> Exported:
        """`expected` are the model's outputs on the example."""
        order, target, example, captured = self._order, self._target, self._example, self._captured
        traced = self._traced(size_checks)
        written = target.write(Request(traced, order.draft, flat_arrays(example.inputs), order.options))
        file = self._ports.for_check(written.file)
        check = SelfCheck(example, captured.graph, expected, target, file, order.tolerance, self._bits)
        verdict, constant = check.on_example(), check.constant_outputs()
        has_more_to_try = example.state_inputs or captured.paths > 1 or is_detector(captured.graph) or constant
        if not (worst := (verdict.ok and has_more_to_try and check.on_other_values()) or verdict).ok:
            raise Disagrees(worst, target)
        needed_checks = try_other_sizes(check, self._free.example, captured, traced.sizes, self._captured_again)
        if needed_checks and not size_checks:
            return self.write(expected, needed_checks)
        if example.state_inputs:
            self._write_first_state()
        in_folder = sorted(order.draft.parent.iterdir())
        return Exported(
            {(order.path if each == order.draft else each).name: each.stat().st_size for each in in_folder},
            self._shapes(traced.sizes),
            self._outputs,
            verdict.agreement,
            verdict.layers,
            example.state_inputs,
            [*self._ports.notes(), *written.notes, *([self._bits.describe()] if target.exact else [])],
            [each for each in (written.warning, verdict.excuse, *self._remarks(constant)) if each],
        )

    def _traced(self, size_checks: Sequence[SizeCheck]) -> Trace:
        (enlarged, axes, _, required), target = self._free, self._target
        given = self._ports.for_tracing(enlarged)
        traced = trace(
            self._graph, given, self._outputs, self._captured.sizes, axes, target.decompositions, size_checks
        )
        traced.encodings = self._ports.encodings
        # If torch fixed a batch axis, the trace is still usable, unless that axis was enlarged from 1 for tracing.
        changed = {axis for axis in axes if enlarged.size(axis) != self._example.size(axis)}
        if fixed := traced.sizes.pinned() | ((required | changed) - traced.sizes.formulas.keys()):
            raise NotDynamic(fixed, f"{axis_names(sorted(fixed & required or fixed))} cannot vary: {FIXED_BY_MODEL}")
        return traced

    def _captured_again(self, other: Example) -> CapturedModel:
        """0 and 1 are fixed. Code such as `is_causal = length > 1 and ...` would pass a symbol on for a bool."""
        axes = {axis for axis in self._free.axes if other.size(axis) > 1}
        return capture(other, axes, self._free.shared, self._target.has_branches)

    def _write_first_state(self) -> None:
        arrays = zip(self._example.state_inputs, flat_arrays(self._example.state.first_values), strict=True)
        path = self._order.draft.with_name(self._order.path.with_suffix(".state.npz").name)
        write_named_arrays({name: self._ports.encoded(name, array) for name, array in arrays}, path)

    def _shapes(self, sizes: DynamicSizes) -> dict[str, tuple[int | None, ...]]:
        return {
            name: self._ports.shape(name, [None if (name, i) in sizes.formulas else n for i, n in enumerate(x.shape)])
            for name, x in self._example.inputs.items()
        }

    def _output_names(self) -> list[str]:
        given, usual = list(self._order.output_names), self._captured.outputs
        own = usual[: len(usual) - len(self._example.state_inputs)]
        if given and len(given) not in (len(own), len(usual)):
            cause = f"--output-names gives {len(given)}, and the number of the model's outputs is {len(own)}"
            raise BadInput(cause, f"Give one name for each of {', '.join(own)}.")
        names = [*given, *usual[len(given) :]]
        if repeated := [name for name in given if [*self._example.inputs, *names].count(name) > 1]:
            raise BadInput(f"{repeated[0]} names two of the inputs and outputs", "Choose other --output-names.")
        return names

    def _remarks(self, constant: dict[int, bool]) -> Iterator[str]:
        for place, can_move in constant.items():
            others = "It agrees on scaled inputs that move it" if can_move else "No scaled input moves it either"
            yield (
                f"{self._outputs[place]} is constant on the example, so comparing it there shows nothing. "
                f"{others}. A real input makes the better check."
            )
        if (left_out := self._captured.left_out) and generating_method(self._example.call.module, "decode"):
            yield "the model's cache is left out. To generate with it, export with --method decode."
        elif left_out:
            yield f"the model's {left_out[0]} is left out: an export returns only tensors."
        if self._order.output_names and not self._target.has_output_names:
            yield f"a {self._order.path.suffix} keeps no names for its outputs, only their order."
