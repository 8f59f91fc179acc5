"""Tracks symbolic sizes through the 0-d tensors in which `torch.jit.trace` keeps sizes.

A traced program computes with sizes as tensors, and then calls `item()`, which on a fake tensor gives a new symbol.
So the same arithmetic is repeated on the symbolic sizes, and `item()` returns that result.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qconvert.ir import Node, Value
from qconvert.torch_compat import untraced


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" or (a >= 0 and b > 0) else math.trunc(a / b)


def _clamp(value: Any, low: Any = None, high: Any = None) -> Any:
    value = value if low is None else torch.sym_max(value, low)
    return value if high is None else torch.sym_min(value, high)


def _same(value: Any, *_: Any, **__: Any) -> Any:
    return value


# The operators that a traced program applies to sizes, as functions of numbers.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("new_tensor", "cast", "clone", "contiguous", "detach"), _same),
    **{name: getattr(operator, name) for name in "abs mul neg pow eq ne lt le gt ge".split()},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "true_divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("max", "maximum"), lambda a, b=None: _clamp(a, low=b)),
    **dict.fromkeys(("min", "minimum", "clamp_max"), lambda a, b=None: _clamp(a, high=b)),
    "relu": lambda a: torch.sym_max(a, 0),
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}


class SizesInTensors:
    def __init__(self, evaluate: Callable[[Value], Tensor]) -> None:
        self._evaluate = evaluate  # gives the real tensor of a constant value
        self._numbers: dict[Value, Any] = {}

    def number_in(self, value: Value) -> Any:
        """The number or symbolic size that the tensor holds, or None if it is not tracked."""
        return self._numbers.get(value)

    def track(self, node: Node, number: Any) -> None:
        """Call it once the node has its outputs, with what `computed` gave."""
        if written := {value.storage for value in node.written}:
            self._numbers = {value: each for value, each in self._numbers.items() if value.storage not in written}
        if number is not None:
            self._numbers[node.result] = number

    def computed(self, node: Node, args: dict[str, Any], result: Any) -> Any:
        """The number that the node's result holds, or None if that does not follow from sizes and constants."""
        compute = ARITHMETIC.get(node.op.removeprefix("aten::").partition(".")[0].removesuffix("_"))
        # A constant node is evaluated later, and only if its result is read.
        if node.is_constant or not (compute and isinstance(result, Tensor) and result.ndim == 0):
            return None
        tensors = {name: x for name, x in node.args.items() if isinstance(x, Value) and not x.is_number}
        if not all(x in self._numbers or (x.is_constant and not x.type.is_quantized) for x in tensors.values()):
            return None
        operands = args | {name: self._number(value) for name, value in tensors.items()}
        options = {name: operands.pop(name) for name in ("alpha", "rounding_mode") if name in operands}
        number = compute(*operands.values(), **options)
        if result.dtype == torch.bool:
            return number if isinstance(number, bool | torch.SymBool) else number != 0
        if result.is_floating_point():
            return torch.sym_float(number)
        return math.trunc(number) if isinstance(number, float | torch.SymFloat) else number

    def _number(self, value: Value) -> Any:
        if value in self._numbers:
            return self._numbers[value]
        with untraced():
            return self._evaluate(value).item()
