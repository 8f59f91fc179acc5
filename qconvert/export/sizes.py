"""Which axes of a trace stayed symbolic, and at which other sizes to try them.

A trace holds the path that the example took. Torch notes what that assumed of each size, but neither file format
keeps those notes, so an export is tried wherever one of them fails.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from qconvert.errors import BadInput
from qconvert.export.ports import Axis, Example
from qconvert.export.survey import outputs_of

LARGEST_TRIAL = 2**24  # in elements of one input
SMALL_SIZES = range(1, 65)


def widened(example: Example, axes: Iterable[Axis]) -> Example:
    """With 2 for each size of 1 among `axes`, if the model takes that. Many operators have a special path for a 1."""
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


class Sizes:
    def __init__(self, example: Example, program: ExportedProgram) -> None:
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        shapes = [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]
        self.inputs = example.inputs
        self.formulas: dict[Axis, Any] = {}
        self._assumed: list[Any] = []
        for name, shape in zip(example.inputs, shapes, strict=True):
            for index, size in enumerate(shape):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    self.formulas[name, index] = size.node.expr
                    environment = size.node.shape_env
                    self._assumed = [environment.replace(guard.expr) for guard in environment.guards]
        self._examples = {
            formula: self.inputs[name].shape[index]
            for (name, index), formula in self.formulas.items()
            if formula.is_Symbol
        }

    def pinned(self) -> set[Axis]:
        """The axes that are symbolic in name only: torch leaves a size of 1 a symbol even if the model needs a 1."""
        equations = [each for each in self._assumed if each.is_Equality and each.rhs.is_Integer]
        return {axis for axis, formula in self.formulas.items() if any(each.lhs == formula for each in equations)}

    def trials(self) -> Iterator[tuple[list[Axis], list[Tensor]]]:
        """Inputs of other sizes, each with the axes that differ from the example's."""
        for symbol, usual in self._examples.items():
            axes = [axis for axis, formula in self.formulas.items() if symbol in formula.free_symbols]
            largest = LARGEST_TRIAL * usual // max(self.inputs[name].numel() or 1 for name, _ in axes)
            for size in sorted({1, usual + 1, *self._breaking(symbol, largest)} - {usual}):
                yield axes, self._resized(self._examples | {symbol: size})
        if len(self._examples) > 1:  # sizes that must be equal need not share a symbol
            yield list(self.formulas), self._resized({symbol: size + 1 for symbol, size in self._examples.items()})

    def _breaking(self, symbol: Any, largest: int) -> Iterator[int]:
        """For each assumption, the nearest size at which it fails."""
        usual = self._examples[symbol]
        others = {other: size for other, size in self._examples.items() if other != symbol}
        for assumption in {each.subs(others) for each in self._assumed if symbol in each.free_symbols}:
            edges = {abs(int(atom)) + step for atom in assumption.atoms() if atom.is_Integer for step in (-1, 0, 1)}
            sizes = {*SMALL_SIZES, *edges, *(usual + step for step in SMALL_SIZES), *(2**power for power in range(24))}
            nearest_first = sorted((size for size in sizes if 0 < size <= largest), key=lambda size: abs(size - usual))
            yield next((size for size in nearest_first if _fails(assumption, symbol, size)), usual)

    def _resized(self, sizes: dict[Any, int]) -> list[Tensor]:
        """The last slice is repeated, which keeps offsets in order and indices in range."""
        inputs = dict(self.inputs)
        for (name, index), formula in self.formulas.items():
            size, usual = formula.subs(sizes), inputs[name].shape[index]
            if size.is_Integer and size > 0 and usual:
                inputs[name] = inputs[name].index_select(index, torch.arange(int(size)).clamp(max=usual - 1))
        return list(inputs.values())


def _fails(assumption: Any, symbol: Any, size: int) -> bool:
    try:
        return not assumption.subs(symbol, size)
    except (ZeroDivisionError, AssertionError):  # torch's own functions refuse a size that makes no sense
        return False
