"""Captures the graph that an export is made from, by running the model's code on fake tensors with symbolic sizes.

The code runs once, or once for each path through its branches on a tensor's values. TorchScript and a float class are
captured in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import BadInput, QconvertError, Unsupported
from qconvert.export.boxes import limit_suppression
from qconvert.export.capture.choices import name_choices
from qconvert.export.capture.detection import with_stand_ins
from qconvert.export.capture.modes import CapturingDispatcher, recording
from qconvert.export.capture.paths import Path, joined_paths, with_own_copies
from qconvert.export.capture.recorder import PathRecorder
from qconvert.export.example import Axis, Example, unique_name
from qconvert.export.failures import OTHER_PARTS, reraise_own_bug, root_cause, untraceable
from qconvert.export.layer_outputs import name_layer_outputs
from qconvert.export.names import identifier
from qconvert.export.operators import tensor_from
from qconvert.export.sizes.dynamic import DynamicSizes
from qconvert.export.sizes.shared_axes import assume_shared
from qconvert.export.state.snapshot import Attribute
from qconvert.export.state.values import FROM_SIZES, MoreState, UnfitState
from qconvert.export.state_search import attributes_read
from qconvert.ir import Graph, Value
from qconvert.passes import eliminate_dead_code
from qconvert.runtime.operators import conversion
from qconvert.script.values import leaves
from qconvert.tensors import SYMBOLS, QTensor, is_tensor, storage_of
from qconvert.torch_compat import SymbolicTensors, depends_on_values, is_data_dependent_error, untraced


@dataclass
class StateChanges:
    """What the captured paths do to the model's attributes, beyond the state that the example already has."""

    written: set[str] = field(default_factory=set)
    from_values: set[Attribute] = field(default_factory=set)  # given a number that depends on the inputs' values
    from_sizes: set[Attribute] = field(default_factory=set)  # given a number that depends on their sizes
    resized: set[tuple[int, int]] = field(default_factory=set)  # further axes for `State.growing`


@dataclass
class CapturedModel:
    example: Example
    axes: set[Axis]  # those that were left free. The model may have fixed some of them.
    graph: Graph  # its inputs are the example's, and its outputs are plain tensors
    outputs: list[str]  # their names
    left_out: list[str]  # the names of the results that no tensor can hold, such as strings
    sizes: DynamicSizes
    paths: int  # through its branches on values
    returning_paths: int  # the others end in an error that the model raises
    recurrent_batches: set[Any]  # the batch size of each recurrent layer, as a formula of `sizes`
    changes: StateChanges
    has_unguarded_assumptions: bool  # if so, fewer free axes might have given another graph

    def holds_for(self, example: Example, axes: set[Axis]) -> bool:
        """Whether it can take the place of a capture of that example, with those axes free."""
        fits = axes == self.axes or (axes < self.axes and not self.has_unguarded_assumptions)
        return fits and example.state is self.example.state and self.sizes.hold_for(example.inputs)

    def require_all_state(self) -> None:
        """Raises if a path writes an attribute that a later call may read, and that is not an input yet."""
        example, changes = self.example, self.changes
        # With `has_started`, one of the paths is the first call's, and runs only once.
        if changes.written and self.returning_paths > 1 + (example.state.before_first_call is not None):
            raise MoreState(changes.written)
        if read := attributes_read(example, list(changes.from_values)):
            raise MoreState([each.name for each in read])
        if read := attributes_read(example, list(changes.from_sizes)):
            raise UnfitState([each.name for each in read], FROM_SIZES)


def capture(
    example: Example, axes: set[Axis], shared: Sequence[set[Axis]] = (), may_branch: bool = True
) -> CapturedModel:
    """Each of `axes` stays symbolic unless the model fixes it. The axes of each group in `shared` grow together."""
    capturer = _Capturer(example, axes, may_branch)
    try:
        with torch.no_grad(), capturer.symbolic.as_in_export():
            assume_shared(example, shared, capturer.inputs)
            path = joined_paths(capturer.run_path)
    except Exception as error:
        raise capturer.explained(error) from error
    graph = Graph(path.inputs, path.nodes, list(path.outputs.values()))
    graph = with_own_copies(graph, capturer.written_constants())
    recorders, shapes = capturer.recorders, [each.shape for each in capturer.inputs.values()]
    on_sizes = {capturer.symbolic.simplified(guard) for each in recorders for guard in each.branches_on_sizes}
    guards = dict.fromkeys(capturer.symbolic.guards(), False) | dict.fromkeys(on_sizes, True)
    return CapturedModel(
        example,
        axes,
        name_choices(limit_suppression(eliminate_dead_code(name_layer_outputs(graph)))),
        list(path.outputs),
        capturer.left_out,
        DynamicSizes.of(example.inputs, shapes, guards),
        len(recorders),
        capturer.returning_paths,
        {capturer.symbolic.simplified(size) for each in recorders for size in each.recurrent_batches},
        capturer.changes,
        any(each.has_unguarded_assumptions for each in recorders),
    )


class _Capturer:
    def __init__(self, example: Example, axes: set[Axis], may_branch: bool) -> None:
        self.example, self.may_branch, self.snapshot = example, may_branch, example.snapshot()
        self.symbolic = SymbolicTensors()
        self.inputs = {
            name: self.symbolic.input(tensor, identifier(name), {index for owner, index in axes if owner == name})
            for name, tensor in example.inputs.items()
        }
        self.recorders: list[PathRecorder] = []  # one for each path
        self.returning_paths, self.changes = 0, StateChanges()
        self.left_out: list[str] = []

    def run_path(self, choices: list[bool]) -> Path:
        """Runs the model, whose first branches on values take these sides. Any later one takes its true side."""
        model = self.example.model
        recorder = PathRecorder(model.backend, self.symbolic, list(self.inputs.values()), choices, self.may_branch)
        self.recorders.append(recorder)
        try:
            with recording(recorder), with_stand_ins(recorder, getattr(model.source, "program", None)):
                outputs = self._named_outputs(CapturingDispatcher(model.backend, model.names, recorder))
        except BadInput as error:
            if not (recorder.branches and recorder.is_raised_by_model(error)):
                raise
            return recorder.failed_path(error)
        finally:
            with untraced():
                self.snapshot.restore()  # or the model would keep fake tensors
        self.returning_paths += 1
        return recorder.finished_path(outputs)

    def _named_outputs(self, ops: CapturingDispatcher) -> dict[str, Tensor]:
        example, inputs = self.example, list(self.inputs.values())
        call = example.call_with(inputs, lambda x, qparams: conversion.quantize(ops, x, *qparams))
        results = list(example.named_results(example.model.source.run(ops, call)))
        state = example.state.read(example.model, lambda x: conversion.dequantize(ops, x))
        with untraced():
            written = self.snapshot.written()
        self._note_changes(example.state.without(written, inputs), state)
        outputs: dict[str, Tensor] = {}
        for name, leaf in (*results, *zip(map("next_{}".format, example.state_inputs), state, strict=True)):
            tensor = tensor_from(leaf) if isinstance(leaf, (int, float, *SYMBOLS)) else leaf
            if is_tensor(tensor):
                plain = conversion.dequantize(ops, tensor) if isinstance(tensor, QTensor) else tensor
                outputs[unique_name(name, [*example.inputs, *outputs])] = plain
            elif leaf is not None:
                self.left_out.append(name)
        return outputs

    def _note_changes(self, written: list[Attribute], new_state: list[Tensor]) -> None:
        """A number that depends on the input is a symbol here, even if the example leaves its value unchanged."""
        for each in written:
            self.changes.written.add(each.name)
            if any(map(depends_on_values, leaves(each.value))):
                self.changes.from_values.add(each)
            elif any(isinstance(leaf, SYMBOLS) for leaf in leaves(each.value)):
                self.changes.from_sizes.add(each)
        for place, (name, new) in enumerate(zip(self.example.state_inputs, new_state, strict=True)):
            for axis, (before, after) in enumerate(zip(self.inputs[name].shape, new.shape, strict=True)):
                are_fixed = isinstance(before, int) and isinstance(after, int)
                is_resized = before != after if are_fixed else depends_on_values(after)
                if is_resized and (place, axis) not in self.example.state.growing:
                    self.changes.resized.add((place, axis))

    def written_constants(self) -> list[Value]:
        """The model's own tensors that it changes in place, but that no later call reads. Raises for any others."""
        values = [value for each in self.recorders for value in each.constants if value.storage.is_written]
        storages = {storage_of(value.const) for value in values}
        holders = self.snapshot.holding(storages) if values else []
        if values and (not holders or len(self.recorders) > 1 or len(storages) < len(values)):
            raise MoreState(holders or ["a constant"])
        return values

    def explained(self, error: Exception) -> Exception:
        """The example has already run on real tensors, so the input is not at fault."""
        recorder = self.recorders[-1] if self.recorders else None
        if recorder and is_data_dependent_error(root_cause(error)):
            place = "it" if recorder.deciding_layer else f"the model's own {self.example.call.method}"
            cause = f"{place} makes a size or a Python number from a tensor's values, which cannot be traced"
            return Unsupported(cause, OTHER_PARTS, layer=recorder.deciding_layer or None)
        if isinstance(error, Unsupported):
            raise error
        if not isinstance(error, QconvertError):  # the frontends report the errors of the model's own code as these
            reraise_own_bug(error, self.symbolic.has_symbols)
        return untraceable(error, recorder.layer if recorder else "")
