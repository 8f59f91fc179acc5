"""TorchScript's arithmetic on plain numbers, which is C's where C and Python differ."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# Where Python raises an error for these, C gives an infinity or NaN.
PARTIAL_FUNCTIONS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in "sqrt exp expm1 log1p log10 sin cos tan sinh cosh fmod".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos cosh tanh".split()},
}
OTHER_FUNCTIONS = """floor ceil atan atan2 tanh erf fabs isnan isinf isfinite copysign degrees radians asinh erfc gamma
lgamma gcd modf frexp ldexp"""
LARGEST_FACTORIAL = 20  # that fits in 64 bits


def _total(function: Callable[..., Any], in_c: np.ufunc) -> Callable[..., Any]:
    def either(*numbers: Any) -> Any:
        try:
            return function(*numbers)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(in_c(*map(float, numbers)))

    return either


_divide, _log = _total(operator.truediv, np.divide), _total(math.log, np.log)
_floor = _total(lambda value: float(math.floor(value)), np.floor)


def _floor_divide(left: Any, right: Any) -> Any:
    """1 // 0.1 is 10, and in Python 9."""
    return _floor(_divide(left, right)) if {type(left), type(right)} in ({float}, {int, float}) else left // right


def _power(base: Any, exponent: Any) -> Any:
    if type(base) in (int, float) and type(exponent) in (int, float):
        return _total(math.pow, np.power)(base, exponent)
    return (base * 1.0) ** exponent


def _factorial(number: int) -> int:
    if number > LARGEST_FACTORIAL:
        raise OverflowError("a factorial left the range of 64-bit integers")
    return math.factorial(number)


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    """That of an integer and a float is a float."""
    return lambda *values: choose(*values) * 1.0 if float in map(type, values) else choose(*values)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": _total(getattr(math, name), in_c) for name, in_c in PARTIAL_FUNCTIONS.items()},
    **{f"aten::{name}": getattr(math, name) for name in OTHER_FUNCTIONS.split()},
    "aten::div": _divide,
    "aten::floordiv": _floor_divide,
    "aten::divmod": divmod,
    "aten::mathremainder": math.remainder,
    "aten::log": lambda value, base=None: _log(value) if base is None else _divide(_log(value), _log(base)),
    "aten::pow": _power,
    "aten::factorial": _factorial,
    "aten::round": _total(lambda value: float(round(value)), np.rint),
    "aten::Complex": complex,
    "prim::abs": abs,
    "prim::min": _extreme(min),
    "prim::max": _extreme(max),
}
