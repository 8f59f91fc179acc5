"""An example of a method's arguments, and how inputs are described to a user."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qconvert.model import QuantizedArray
from qconvert.model.arrays import TensorType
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

    def as_option(self) -> str:
        return f"--shape {'x'.join(map(str, self.shape or ()))}" + (f":{self.dtype}" if self.dtype != "float32" else "")


@dataclass(frozen=True)
class ExampleCall:
    arguments: dict[str, Any]  # by parameter. A tensor in them is a TensorType or an array.
    guessed: tuple[str, ...]  # which of GUESSES the file does not state
    is_sure: bool  # whether the file states it, or all of the code was followed
    open_axes: frozenset[Axis] = frozenset()  # those that may have other sizes, without the batch
    arbitrary_axes: frozenset[Axis] = frozenset()  # those of them for whose size the file gives no reason at all
    is_only_shape: bool = False  # whether the file fixes every size, that of the batch too
    has_stored_values: bool = False

    @property
    def inputs(self) -> list[InputSpec]:
        found = ((name, type_of(leaf)) for name, leaf in named_inputs(self.arguments))
        return [InputSpec(name, kind.dtype, kind.shape) for name, kind in found if kind]

    def suggestion(self) -> str:
        if any(not each.shape or each.dtype not in SHAPE_DTYPES for each in self.inputs):
            return "Choose them with --input."
        return f"Choose them with --input or --shape, as in {' '.join(each.as_option() for each in self.inputs)}."

    def call(self, parameters: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
        """By position if possible, since hooks see only those."""
        are_first = list(self.arguments) == list(parameters)[: len(self.arguments)]
        return (list(self.arguments.values()), {}) if are_first else ([], self.arguments)

    def with_doubled_axes(self) -> Self:
        def doubled(name: str, kind: Any) -> Any:
            sizes = (size * (2 if (name, index) in self.open_axes else 1) for index, size in enumerate(kind.sizes))
            return TensorType(kind.dtype, tuple(sizes))

        return replace(
            self, arguments=map_inputs(lambda name, x: doubled(name, x) if type_of(x) else x, self.arguments)
        )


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


def type_of(value: Any) -> TensorType | None:
    if isinstance(value, np.ndarray | QuantizedArray):
        return TensorType.of(value)
    return value if isinstance(value, TensorType) else None
