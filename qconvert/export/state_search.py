"""Finds a model's state, and the values with which an export must start.

Writes are found by comparing the model with a snapshot of it. Reads are found by calling the model again, with an
unusable value in each attribute that was written.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from qconvert.errors import BadInput, Unsupported
from qconvert.export.example import Example
from qconvert.export.state.outside import Bound
from qconvert.export.state.snapshot import Attribute, Snapshot
from qconvert.export.state.values import State, UnfitState, as_tensors, can_be_state, copied, layout_of
from qconvert.export.variations import first_inputs
from qconvert.model.arrays import Array
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.script.values import leaves
from qconvert.tensors import flat_arrays

CALLS_TO_SEE_GROWTH = 7
Contents = dict[str, list[Array]]  # the numbers in some attributes, by name


class _Beginning(NamedTuple):
    """The model's first two calls: their inputs and outputs, and what has been written after each."""

    inputs: tuple[list[Tensor], list[Tensor]]
    outputs: list[list[Array]]
    written: list[Contents]


def with_state(example: Example, initial: Snapshot, known: Collection[str]) -> Example:
    """The example with the model's state as further inputs. `known` names state that these calls may not reveal.

    The model is left as it is after a few calls, so a cache that the first one fills is a constant of the export.
    `initial` is a snapshot of it before any call.
    """
    inputs = example.own_inputs
    _from_the_start(example, initial, [inputs])
    if not (initial.written() or known):
        return example
    beginnings = []
    for first in first_inputs(inputs):
        with suppress(BadInput):
            beginnings.append(_begin(example, initial, first))
    beginnings.append(_begin(example, initial, inputs))
    warm_up = [*beginnings[0].inputs, inputs]

    with initial, example.snapshot() as later:
        run(example, warm_up[0])
        run(example, inputs)
    changing = _depending_on_inputs(beginnings) | {each.name for each in later.written()}
    written = changing.union(*(found for each in beginnings for found in each.written))
    attributes = example.snapshot().attributes()
    read = attributes_read(example, [each for name, each in attributes.items() if name in written])
    needed = [each for name, each in attributes.items() if (each in read and name in changing) or name in known]
    _check_inside(needed)
    _check_fit(example, needed)

    # What stops changing after two calls, as a count of warm-up calls does, is state only if nothing less will do.
    settled = [each for each in read if each not in needed and can_be_state(each.value) and not each.is_outside]
    for held in needed, [*needed, *settled]:
        for state in _states(example, initial, [each.name for each in held], warm_up):
            if all(_begins_alike(example.with_state(state), each) for each in beginnings):
                return example.with_state(state)
    _check_inside(read)
    raise UnfitState([each.name for each in held] or sorted(written), "and gives other outputs when that is passed in")


def run(example: Example, inputs: Sequence[Tensor]) -> list[Array]:
    """The model's outputs, and then its new state. What the call writes to the model stays written."""
    model = example.model
    call = example.call_with(inputs, model.backend.quantize)
    # Under a snapshot's dispatch mode, dynamo would mark `torch.cond` as code to skip, and fail on it later.
    with torch.compiler.set_stance("force_eager"):
        if model.source.get_state():
            result = model.interpret(call, dispatcher=WriteOnlyDispatcher)
        else:  # TorchScript then runs from a plan, and its code only once
            result = model.call(call.method, call.args, call.kwargs, call.module)
    return [each.copy() for each in flat_arrays((result, example.state.read(example.model)))]


def attributes_read(example: Example, written: Sequence[Attribute], inputs: Sequence[Tensor] = ()) -> list[Attribute]:
    given = inputs or list(example.inputs.values())
    if not (written and _reads(example, written, given)):
        return []
    return [each for each in written if _reads(example, [each], given)] or list(written)


def are_equal(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)
    )


def _from_the_start(example: Example, initial: Snapshot, calls: list[list[Tensor]]) -> None:
    initial.restore()
    with initial:
        for inputs in calls:
            run(example, inputs)


def _begin(example: Example, initial: Snapshot, first: list[Tensor]) -> _Beginning:
    initial.restore()
    found = _Beginning((first, example.own_inputs), [], [])
    for inputs in found.inputs:
        with initial:
            found.outputs.append(run(example, inputs))
        found.written.append({each.name: each.contents() for each in initial.written()})
    return found


def _depending_on_inputs(beginnings: list[_Beginning]) -> set[str]:
    return {
        name
        for after_a_call in zip(*(each.written for each in beginnings), strict=True)
        for written in after_a_call
        for name, values in written.items()
        if not all(name in other and are_equal(values, other[name]) for other in after_a_call)
    }


def _states(example: Example, initial: Snapshot, names: list[str], warm_up: list[list[Tensor]]) -> tuple[State, State]:
    """These attributes as state, without and with a flag for the first call. The model is left after `warm_up`."""
    _from_the_start(example, initial, warm_up)
    attributes, replaced = example.snapshot().attributes(), initial.written()
    state = State({name: copied(attributes[name].value) for name in names})
    initial.restore()
    before = [(each, copied(each.value)) for each in replaced]
    saved = {name: copied(each.value) for name, each in initial.attributes().items() if name in names}
    state = replace(state, growing=_growing_axes(example, initial, state))
    state = replace(state, first_values=_first_values(state, saved))
    _from_the_start(example, initial, warm_up)
    return state, replace(state, first_values=[*state.first_values, torch.tensor(False)], before_first_call=before)


def _check_inside(held: list[Attribute]) -> None:
    """Other code may read and write what is outside the model, so an export cannot take it over."""
    if outside := [each.name for each in held if each.is_outside]:
        raise Unsupported(
            f"it keeps state between calls outside the model, in {' and '.join(outside[:3])}",
            "Keep that in an attribute of a module, and it becomes an input and an output of the export.",
        )


def _check_fit(example: Example, held: list[Attribute]) -> None:
    if not held:
        return
    if unfit := [each.name for each in held if not can_be_state(each.value)]:
        raise UnfitState(unfit, "which is not made of plain tensors and numbers")
    holders = Counter(storage for each in held for storage in each.storages())
    with (snapshot := example.snapshot()):
        run(example, list(example.inputs.values()))
    reassigned = [each.name for each in held if snapshot.has_new_data(each)]
    shared = {storage for storage, count in holders.items() if count > 1 and snapshot.is_overwritten(storage)}
    snapshot.restore()
    if reassigned:
        raise UnfitState(reassigned, "and assigns to its .data, which torch cannot trace")
    if shared:
        raise UnfitState(snapshot.holding(shared), "which share memory that is changed in place")


def _growing_axes(example: Example, initial: Snapshot, state: State) -> frozenset[tuple[int, int]]:
    """From the first call on, since a window may be full after two."""
    history = []
    for _ in range(CALLS_TO_SEE_GROWTH if state.templates else 0):
        with initial:
            run(example, example.own_inputs)
        with suppress(UnfitState):  # a part of it may still be None
            history.append(state.read(example.model))
    return frozenset(
        (place, axis)
        for before, after in pairwise(history)
        for place, (old, new) in enumerate(zip(before, after, strict=True))
        for axis in range(old.ndim)
        if old.shape[axis] != new.shape[axis]
    )


def _first_values(state: State, saved: dict[str, Any]) -> list[Tensor]:
    """Where the model starts with None or an empty tensor, zeros usually do the same."""
    values: list[Tensor] = []
    for name, template in state.templates.items():
        later = as_tensors(template)
        own = as_tensors(saved[name]) if layout_of(saved.get(name)) == layout_of(template) else [None] * len(later)
        for first, tensor in zip(own, later, strict=True):
            fixed = {axis: size for axis, size in enumerate(tensor.shape) if (len(values), axis) not in state.growing}
            fits = first is not None and all(first.shape[axis] == size for axis, size in fixed.items())
            zeros = tensor.new_zeros([fixed.get(axis, 0) for axis in range(tensor.ndim)])
            values.append(first if first is not None and fits else zeros)
    return values


def _begins_alike(example: Example, real: _Beginning) -> bool:
    """Whether two calls from the first values give the same outputs and state as from the model's own start."""
    state, snapshot = example.state.first_values, example.snapshot()
    for inputs, wanted in zip(real.inputs, real.outputs, strict=True):
        try:
            with snapshot:
                outputs = run(example, [*inputs, *state])
            attributes = example.snapshot().attributes()
            left = {name: attributes[name].contents() for name in example.state.templates}
        except BadInput:
            return False
        finally:
            snapshot.restore()
        state = [torch.tensor(each) for each in outputs[len(wanted) :]]
        if not are_equal(outputs[: len(wanted)], wanted):
            return False
    return all(are_equal(values, real.written[-1].get(name, values)) for name, values in left.items())


class _WriteOnly:
    """Replaces an attribute's value to detect reads. Incrementing it or appending to it works; other uses raise."""

    def _itself(self, *_: Any, **__: Any) -> Self:
        return self

    def _fail(self, *_: Any) -> NoReturn:
        raise TypeError("an attribute from an earlier call is read")

    __add__ = __setitem__ = append = extend = clear = add_ = copy_ = _itself
    __bool__ = __eq__ = _fail


class WriteOnlyDispatcher(Dispatcher):
    """Lets TorchScript code increment or append to a `_WriteOnly`, as Python code can."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("aten::add", "aten::append", "aten::_set_item") and isinstance(args[0], _WriteOnly):
            return args[0]
        return super().call(name, *args, **kwargs)


def _reads(example: Example, attributes: Sequence[Attribute], inputs: Sequence[Tensor]) -> bool:
    if any(isinstance(each.holder, Bound) for each in attributes):
        return True  # it cannot be replaced, to find out
    snapshot = example.snapshot()
    try:
        with snapshot:
            expected = run(example, inputs)
        snapshot.restore()
        for each in attributes:
            each.set(_WriteOnly())
        try:
            with snapshot:
                outputs = run(example, inputs)
        except Exception:  # the same call has just worked, so it must have read a `_WriteOnly`
            return True
        others = [each.value for each in snapshot.written() if each not in attributes]
        return any(isinstance(leaf, _WriteOnly) for leaf in leaves(others)) or not are_equal(outputs, expected)
    finally:
        snapshot.restore()
