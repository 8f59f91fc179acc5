"""Which axes of a trace stayed symbolic, and at which other sizes to try them.

A trace holds only the path that the example took. torch.export records its assumptions about sizes as guards, but
neither file format keeps them. So the export is compared with the model at sizes that violate each guard.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

import qconvert
from qconvert.errors import BadInput
from qconvert.export.analysis import outputs_of
from qconvert.export.branches.input_checks import SizeCheck
from qconvert.export.signature import Axis, Example
from qconvert.export.sizes.shared_axes import shared_axes, with_size
from qconvert.torch_compat import formula_and_guards

LARGEST_TRIAL = 2**24  # in elements of one input
POWERS_OF_TWO = [2**power for power in range(31)]
NEARBY, NEARBY_FOR_BRANCHES = 64, 1024  # how many consecutive sizes are searched, for guards such as `size % 50 != 7`
TORCH, QCONVERT = Path(torch.__file__).parent, Path(qconvert.__file__).parent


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
    """The example to trace, `axes` with those that the model ties to them, and the groups that share a size."""
    enlarged = _without_size_one(example, axes)
    shared = shared_axes(enlarged, axes)
    if (every := axes.union(*shared)) != axes:
        enlarged = _without_size_one(enlarged, every)
    return enlarged, every, shared


def _without_size_one(example: Example, axes: Iterable[Axis]) -> Example:
    """Enlarge each of `axes` from size 1 to 2, if the model allows. Many operators special-case a size of 1."""
    inputs = dict(example.inputs)
    ones = [(name, index) for name, index in axes if inputs[name].shape[index] == 1]
    for name, index in ones:
        inputs[name] = torch.cat([inputs[name]] * 2, index)  # a view would leave stray symbols in a .pt2
    try:
        if ones:
            outputs_of(example, list(inputs.values()))
    except BadInput:
        return example
    return replace(example, inputs=inputs)


class DynamicSizes:
    def __init__(self, example: Example, program: ExportedProgram) -> None:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        shapes = [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]
        self.inputs = example.inputs
        self.formulas: dict[Axis, Any] = {}
        self._guards: dict[Any, bool] = {}  # true for a guard that comes from a branch in the model's code
        for name, shape in zip(example.inputs, shapes, strict=True):
            for index, size in enumerate(shape):
                if isinstance(size, torch.SymInt) and (found := formula_and_guards(size))[0].free_symbols:
                    self.formulas[name, index] = found[0]
                    self._guards = {guard: _is_branch(Path(file or TORCH)) for guard, file in found[1].items()}
        self._traced_sizes = {
            formula: self.inputs[name].shape[index]
            for (name, index), formula in self.formulas.items()
            if formula.is_Symbol
        }

    def pinned(self) -> set[Axis]:
        """The symbolic axes that a guard fixes to one size. Torch keeps a symbol even where the model requires 1."""
        equations = [each for each in self._guards if each.is_Equality and each.rhs.is_Integer]
        return {axis for axis, formula in self.formulas.items() if any(each.lhs == formula for each in equations)}

    def trials(self) -> Iterator[Trial]:
        for symbol, traced_size in self._traced_sizes.items():
            axes = [axis for axis, formula in self.formulas.items() if symbol in formula.free_symbols]
            largest = LARGEST_TRIAL * traced_size // max(self.inputs[name].numel() or 1 for name, _ in axes)
            others = {other: size for other, size in self._traced_sizes.items() if other != symbol}
            guards = [(each.subs(others), each) for each in self._guards if symbol in each.free_symbols]
            branches = {guard for guard, source in guards if self._guards[source]}
            sizes, distinct = {1, traced_size + 1}, {guard for guard, _ in guards}
            for guard in distinct:
                sizes |= _violating_sizes(
                    guard, symbol, traced_size, distinct - {guard} if guard in branches else None, largest
                )
            for size in sorted(sizes - {traced_size}):
                is_too_large = size > max(largest, traced_size + 1)
                yield Trial(axes, self._shapes(others | {symbol: size}), is_too_large)
        if len(self._traced_sizes) > 1:  # sizes that must be equal need not share a symbol
            yield Trial(
                list(self.formulas), self._shapes({each: size + 1 for each, size in self._traced_sizes.items()})
            )

    def covers(self, trial: Trial) -> bool:
        """Whether the model takes the traced path at the trial's sizes."""
        sizes = {formula: trial.shapes[name][index] for (name, index), formula in self.formulas.items()}
        fixed = [(name, index) for name, index in trial.axes if (name, index) not in self.formulas]
        if any(trial.shapes[name][index] != self.inputs[name].shape[index] for name, index in fixed):
            return False
        return all(guard.subs(sizes) == True for guard, is_branch in self._guards.items() if is_branch)  # noqa: E712

    def size_checks(self, refused: list[Trial], taken: list[Trial]) -> list[SizeCheck]:
        """The guards of the model's code that fail at a size that it refuses, and at none that it takes."""
        axes = {formula: axis for axis, formula in self.formulas.items() if formula.is_Symbol}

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
            if size.is_Integer and size > 0 and shapes[name][index]:
                shapes[name][index] = int(size)
        return {name: tuple(shape) for name, shape in shapes.items()}


def _is_branch(file: Path) -> bool:
    """Whether a guard was made by the TorchScript interpreter or the user's module, and not inside an operator."""
    return file.is_relative_to(QCONVERT / "script") or not (file.is_relative_to(TORCH) or file.is_relative_to(QCONVERT))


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
