"""Which axes of a trace stayed symbolic, and at which other sizes to try them.

A trace holds the path that the example took. Torch notes what that assumed of each size, but neither file format
keeps those notes, so an export is tried wherever one of them fails.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from qconvert.export.ports import Axis, Example

LARGEST_TRIAL = 2**24  # in elements of one input
SMALL_SIZES = range(1, 65)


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
