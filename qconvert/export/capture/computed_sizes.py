"""Sizes that a model computes in floats, as a detector does to fit an image into a frame.

Torch's ONNX exporter would compute them in float32, where Python has float64, and the result is often one pixel off.
So they are computed as float64 tensors, and all that follows sees a new symbol, as for any size that depends on values.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

DIVISIONS = ("IntTrueDiv", "FloatTrueDiv")
# By the names of sympy's and torch's functions.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(DIVISIONS, operator.truediv),
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *terms: reduce(operator.mul, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "FloorDiv": lambda a, b: (a / b).floor(),
    "ToFloat": lambda x: x,
    "FloorToInt": torch.floor,
    "CeilToInt": torch.ceil,
    "TruncToInt": lambda x: x.long().double(),
}


def needs_float64(formula: Any, is_resampled: bool) -> bool:
    """Whether it has a float from a tensor, or scales an image by a quotient of sizes, and can be computed here."""
    parts = _parts(formula)
    has_floats = any(not symbol.is_integer for symbol in formula.free_symbols)
    has_quotient = is_resampled and any(
        type(each).__name__ in DIVISIONS and each.args[1].free_symbols for each in parts
    )
    return (has_floats or has_quotient) and all(each.is_Atom or type(each).__name__ in FUNCTIONS for each in parts)


def in_float64(formula: Any, numbers: dict[Any, Any]) -> Any:
    """The integer that the formula gives, with these numbers for its symbols."""

    def computed(part: Any) -> Tensor:
        if part.is_Symbol:
            return torch.scalar_tensor(numbers[part], dtype=torch.float64)
        if part.is_Number:
            return torch.tensor(float(part), dtype=torch.float64)
        return FUNCTIONS[type(part).__name__](*map(computed, part.args))

    return computed(formula).long().item()


def _parts(formula: Any) -> list[Any]:
    return [formula, *(part for each in formula.args for part in _parts(each))]
