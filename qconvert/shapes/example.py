"""An example of a method's arguments, and how inputs are described to a user."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qconvert.model import QuantizedArray
from qconvert.model.arrays import TensorSpec
from qconvert.script.values import map_leaves, named_leaves
from qconvert.shapes.sizes import Axis

SHAPE_DTYPES = ("float32", "float16", "int64", "int32", "uint8", "bool")  # those that --shape takes
GUESSES = ("dtype", "rank", "open sizes")


@dataclass(frozen=True)
class InputSpec:
    """None stands for a dtype, a rank or a size that is open or not known."""

    name: str
    dtype: str | None
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class ExampleCall:
    arguments: dict[str, Any]  # by parameter. A tensor in them is a TensorSpec or an array.
    guessed: tuple[str, ...]  # which of GUESSES the file does not state
    is_sure: bool  # whether the file states it, or all of the code was followed
    open_axes: frozenset[Axis] = frozenset()  # those that may have other sizes, without the batch
    arbitrary_axes: frozenset[Axis] = frozenset()  # those of them for whose size the file gives no reason at all
    is_only_shape: bool = False  # whether the file fixes every size, that of the batch too
    has_stored_values: bool = False
    batch_axes: frozenset[Axis] = frozenset()  # those of a stored example that may have other sizes

    @property
    def inputs(self) -> list[InputSpec]:
        found = ((name, type_of(leaf)) for name, leaf in named_inputs(self.arguments))
        return [InputSpec(name, kind.dtype, kind.shape) for name, kind in found if kind]

    @property
    def options(self) -> str | None:
        """The same on a command line, unless --shape cannot say it."""
        has_only_tensors = len(self.inputs) == len(named_inputs(self.arguments))
        if not has_only_tensors or any(isinstance(value, dict) for value in self.arguments.values()):
            return None
        if any(not each.shape or each.dtype not in SHAPE_DTYPES for each in self.inputs):
            return None
        shapes = (f"{'x'.join(map(str, each.shape or ()))}:{each.dtype}" for each in self.inputs)
        return " ".join(f"--shape {shape.removesuffix(':float32')}" for shape in shapes)

    def suggestion(self) -> str:
        return f"Choose them with --input{f' or --shape, as in {self.options}' if self.options else ''}."

    def call(self, parameters: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
        """By position if possible, since hooks see only those."""
        are_first = list(self.arguments) == list(parameters)[: len(self.arguments)]
        return (list(self.arguments.values()), {}) if are_first else ([], self.arguments)

    def resized(self, axes: frozenset[Axis], change: Callable[[int], int]) -> Self:
        """An array keeps its sizes."""

        def changed(name: str, x: Any) -> Any:
            if not isinstance(x, TensorSpec):
                return x
            return TensorSpec(x.dtype, tuple(change(n) if (name, i) in axes else n for i, n in enumerate(x.sizes)))

        return replace(self, arguments=map_inputs(changed, self.arguments))


def doubts(guessed: Sequence[str]) -> str:
    *first, last = guessed
    verb = "are" if first or last.endswith("s") else "is"
    return f"its {' and '.join(filter(None, [', '.join(first), last]))} {verb} a guess"


def named_inputs(arguments: dict[str, Any]) -> list[tuple[str, Any]]:
    """The values within tuples, lists and dicts get the names that an export gives them, such as `state_0`."""
    return [each for name, value in arguments.items() for each in named_leaves(name, value)]


def map_inputs(change: Callable[[str, Any], Any], arguments: dict[str, Any]) -> dict[str, Any]:
    pending = iter(named_inputs(arguments))
    return map_leaves(lambda _: change(*next(pending)), arguments)


def type_of(value: Any) -> TensorSpec | None:
    if isinstance(value, np.ndarray | QuantizedArray):
        return TensorSpec.of(value)
    return value if isinstance(value, TensorSpec) else None
