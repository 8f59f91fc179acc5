"""Which axes of a trace stayed symbolic, and at which other sizes to try them.

A graph holds only the path that the example's sizes take. Torch records its assumptions about sizes as guards, but
no file format keeps them. So the export is compared with the model at sizes that violate each guard.
"""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Self

from torch import Tensor
from torch.export import ExportedProgram

from qconvert.export.example import Axis, Example
from qconvert.export.input_checks import SizeCheck
from qconvert.export.sizes.shared_axes import grown, shared_axes, takes, with_size
from qconvert.torch_compat import assume, evaluated, formula_of, guards_behind

LARGEST_TRIAL = 2**24  # in elements of one input
POWERS_OF_TWO = [2**power for power in range(31)]
NEARBY, NEARBY_FOR_BRANCHES = 64, 1024  # how many consecutive sizes are searched, for guards such as `size % 50 != 7`


@dataclass(frozen=True)
class Trial:
    """Other sizes at which to compare the export with the model."""

    axes: list[Axis]  # those that differ from the traced example's
    shapes: dict[str, tuple[int, ...]]
    is_too_large: bool = False

    def resized(self, example: Example) -> Example:
        inputs = dict(example.inputs)
        for name, shape in self.shapes.items():
            for index, (size, traced_size) in enumerate(zip(shape, inputs[name].shape, strict=True)):
                tensor = inputs[name]
                if size != traced_size and self.is_too_large:  # it is only traced, so an expanded view will do
                    inputs[name] = tensor.narrow(index, 0, 1).expand(*shape[: index + 1], *tensor.shape[index + 1 :])
                elif size != traced_size:
                    inputs[name] = with_size(tensor, index, size)
        return replace(example, inputs=inputs)


def free_axes(example: Example, axes: set[Axis]) -> tuple[Example, set[Axis], list[set[Axis]]]:
    """The example to trace, `axes` with those that the model ties to them, and the groups that grow together."""
    first = _enlarged(example, axes, example.ties)
    shared = shared_axes(first, axes)
    enlarged = _enlarged(first, every := axes.union(*shared), shared)
    if first is example and enlarged is not example:  # sizes of 0 and 1 may have hidden ties, or made them up
        shared = shared_axes(enlarged, every)
    return enlarged, every.union(*shared), shared


def _enlarged(example: Example, axes: set[Axis], groups: list[set[Axis]]) -> Example:
    """Enlarge each of `axes` to size 2, if the model allows. Many operators special-case a size of 0 or 1."""
    inputs = example.inputs
    for group in [*(each for each in groups if each & axes), *({axis} for axis in axes.difference(*groups))]:
        size, (name, _) = min((example.size(axis), axis) for axis in group)
        if size == 1 or (size == 0 and name not in example.state_inputs):
            inputs = grown(inputs, group, 2 - size)
    return replace(example, inputs=inputs) if inputs is not example.inputs and takes(example, inputs) else example


@dataclass
class DynamicSizes:
    inputs: dict[str, Tensor]  # the example that was captured or traced
    formulas: dict[Axis, Any]  # the size of each dynamic axis, as a sympy expression
    _guards: dict[Any, bool]  # true for a guard that comes from a branch in the model's own code

    @classmethod
    def of(cls, inputs: dict[str, Tensor], shapes: Sequence[Sequence[Any]], guards: dict[Any, bool]) -> Self:
        """`shapes` are those of the inputs' fake tensors."""
        sizes = {
            (name, i): formula_of(size)
            for name, shape in zip(inputs, shapes, strict=True)
            for i, size in enumerate(shape)
        }
        formulas = {axis: formula for axis, formula in sizes.items() if formula.free_symbols}
        return cls(inputs, formulas, {guard: is_branch for guard, is_branch in guards.items() if guard.free_symbols})

    def as_traced(self, inputs: dict[str, Tensor], program: ExportedProgram) -> Self:
        """The sizes of a program that was traced from the captured graph, with the guards of both in its symbols."""
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        shapes = [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]
        by_name = dict(zip(inputs, shapes, strict=True))
        renamed = {symbol: formula_of(by_name[name][index]) for symbol, (name, index) in self._owners.items()}
        guards = dict.fromkeys(guards_behind(shapes), False)
        for guard, is_branch in self._guards.items():
            own = guard.xreplace(renamed)
            guards[own] = is_branch or guards.get(own, False)
        return self.of(inputs, shapes, guards)

    @cached_property
    def _owners(self) -> dict[Any, Axis]:
        """For each symbol, the first axis whose size it is."""
        return {formula: axis for axis, formula in reversed(self.formulas.items()) if formula.is_Symbol}

    def at(self, inputs: Mapping[str, Tensor]) -> dict[Any, Any]:
        """The value of each symbol for these inputs."""
        return {symbol: inputs[name].shape[index] for symbol, (name, index) in self._owners.items()}

    def assume_relations(self, inputs: Mapping[str, Tensor]) -> None:
        """Under torch.export, ties together the axes whose sizes depend on each other."""
        for (name, index), formula in self.formulas.items():
            if self._owners.get(formula) != (name, index) and formula.free_symbols <= self._owners.keys():
                assume(inputs[name].shape[index] == evaluated(formula, self.at(inputs)))

    def hold_for(self, inputs: dict[str, Tensor]) -> bool:
        """Whether what was captured is right for inputs of these shapes too."""
        values, shapes = self.at(inputs), {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        return self._shapes(values) == shapes and all(guard.subs(values) == True for guard in self._guards)  # noqa: E712

    def pinned(self) -> set[Axis]:
        """The symbolic axes that a guard fixes to one size. Torch keeps a symbol even where the model requires 1."""
        equations = [each for each in self._guards if each.is_Equality and each.rhs.is_Integer]
        return {axis for axis, formula in self.formulas.items() if any(each.lhs == formula for each in equations)}

    def trials(self, may_be_empty: Collection[Axis] = ()) -> Iterator[Trial]:
        traced_sizes = dict(reversed(self.at(self.inputs).items()))
        for symbol, traced_size in traced_sizes.items():
            axes = [axis for axis, formula in self.formulas.items() if symbol in formula.free_symbols]
            largest = LARGEST_TRIAL * traced_size // max(self.inputs[name].numel() or 1 for name, _ in axes)
            others = {other: size for other, size in traced_sizes.items() if other != symbol}
            guards = [(each.subs(others), each) for each in self._guards if symbol in each.free_symbols]
            branches = {guard for guard, source in guards if self._guards[source]}
            sizes, distinct = {1, traced_size + 1}, {guard for guard, _ in guards}
            if any(self.formulas.get(axis) == symbol for axis in may_be_empty):
                sizes.add(0)
            for guard in distinct:
                sizes |= _violating_sizes(
                    guard, symbol, traced_size, distinct - {guard} if guard in branches else None, largest
                )
            for size in sorted(sizes - {traced_size}):
                is_too_large = size > max(largest, traced_size + 1)
                yield Trial(axes, self._shapes(others | {symbol: size}), is_too_large)
        if len(traced_sizes) > 1:  # sizes that must be equal need not share a symbol
            yield Trial(list(self.formulas), self._shapes({each: size + 1 for each, size in traced_sizes.items()}))

    def covers(self, trial: Trial) -> bool:
        """Whether the model takes the traced path at the trial's sizes."""
        sizes = {formula: trial.shapes[name][index] for (name, index), formula in self.formulas.items()}
        fixed = [(name, index) for name, index in trial.axes if (name, index) not in self.formulas]
        if any(trial.shapes[name][index] != self.inputs[name].shape[index] for name, index in fixed):
            return False
        if any(self.inputs[name].shape[index] and not trial.shapes[name][index] for name, index in trial.axes):
            return False  # torch takes a size for positive without a guard
        return all(guard.subs(sizes) == True for guard, is_branch in self._guards.items() if is_branch)  # noqa: E712

    def size_checks(self, refused: list[Trial], taken: list[Trial]) -> list[SizeCheck]:
        """The guards of the model's code that fail at a size that it refuses, and at none that it takes."""
        axes = self._owners

        def fails(guard: Any, trial: Trial) -> bool:
            return not guard.subs({symbol: trial.shapes[name][index] for symbol, (name, index) in axes.items()})

        return [
            SizeCheck(guard, axes)
            for guard, is_branch in self._guards.items()
            if is_branch and guard.free_symbols <= axes.keys()
            if any(fails(guard, each) for each in refused) and not any(fails(guard, each) for each in taken)
        ]

    def _shapes(self, sizes: dict[Any, int]) -> dict[str, tuple[int, ...]]:
        shapes = {name: list(tensor.shape) for name, tensor in self.inputs.items()}
        for (name, index), formula in self.formulas.items():
            size = formula.subs(sizes)
            if size.is_Integer and (size > 0 or (size == 0 and formula.is_Symbol)) and shapes[name][index]:
                shapes[name][index] = int(size)
        return {name: tuple(shape) for name, shape in shapes.items()}


def _violating_sizes(guard: Any, symbol: Any, traced_size: int, others: set[Any] | None, largest: int) -> set[int]:
    """The nearest sizes below and above `traced_size` at which a guard fails.

    For a branch in the model's code, `others` holds the remaining guards. The search then goes beyond `largest`, and
    also finds the nearest failing sizes that satisfy `others`, since the model may reject all other sizes.
    """
    reach = NEARBY if others is None else NEARBY_FOR_BRANCHES
    boundaries = {abs(int(atom)) for atom in guard.atoms() if atom.is_Integer}
    if others is not None:
        boundaries.update(_crossings(guard, symbol))
    sizes = {*range(1, reach + 1), *range(traced_size, traced_size + reach + 1), *POWERS_OF_TWO}
    sizes |= {
        edge + step for edge in boundaries for step in ((-1, 0, 1) if others is None else range(-NEARBY, NEARBY + 1))
    }
    below = sorted((size for size in sizes if 0 < size < traced_size), reverse=True)
    above = sorted(size for size in sizes if traced_size < size <= (largest if others is None else POWERS_OF_TWO[-1]))
    found: set[int] = set()
    for side in (below, above):
        failing = list(islice((size for size in side if _fails(guard, symbol, size)), 1 if others is None else NEARBY))
        found.update(failing[:1])
        if others:
            found.update(islice((size for size in failing if not any(_fails(x, symbol, size) for x in others)), 1))
    return found


def _crossings(guard: Any, symbol: Any) -> Iterator[int]:
    """Where the two sides of a comparison cross, as at 1000 for `3 * size + 5 != 3005`."""
    if not guard.is_Relational:
        return
    is_below = guard.lhs < guard.rhs
    for low, high in pairwise(POWERS_OF_TWO):
        if (end := _fails(is_below, symbol, high)) != _fails(is_below, symbol, low):
            yield low + bisect.bisect(range(low, high), False, key=lambda size: _fails(is_below, symbol, size) == end)


def _fails(guard: Any, symbol: Any, size: int) -> bool:
    try:
        return not guard.subs(symbol, size)
    except (ZeroDivisionError, AssertionError):  # torch's own functions reject an impossible size
        return False
