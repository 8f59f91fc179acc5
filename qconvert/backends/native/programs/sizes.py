"""Sizes that are known only when a program is called.

A program is built once, in Python, for an example. Its `Size`s note the arithmetic that is done on them, and C repeats
that for each call. A branch on one becomes a guard, and so does any use of its plain value. A `Size` is no `int`, so
nothing can read it unnoticed. As with torch's `SymInt`, annotations say `int` where one may be given.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

from qconvert.backends.native.programs.structs import SizeOperator


def _largest_divisor(number: int, limit: int) -> int:
    return next((each for each in range(min(number, limit), 1, -1) if number % each == 0), 1)


FUNCTIONS: dict[SizeOperator, Callable[[int, int], int]] = {
    SizeOperator.PLUS: operator.add,
    SizeOperator.MINUS: operator.sub,
    SizeOperator.TIMES: operator.mul,
    SizeOperator.FLOOR_DIVIDE: operator.floordiv,
    SizeOperator.MAXIMUM: max,
    SizeOperator.EQUAL: operator.eq,
    SizeOperator.LESS: operator.lt,
    SizeOperator.LARGEST_DIVISOR: _largest_divisor,
    SizeOperator.REQUIRE: operator.eq,
}


class SizeOperation(NamedTuple):
    """`left` and `right` are the indices of two variables."""

    operator: SizeOperator
    left: int
    right: int


class SizeArithmetic:
    """The inputs, constants and operations of one program. Each is a variable, and none occurs twice."""

    def __init__(self) -> None:
        self.hints: list[int] = []  # each variable's value in the example
        self.inputs: list[int] = []
        self.operations: dict[SizeOperation, int] = {}
        self._constants: dict[int, int] = {}

    def input(self, hint: int) -> Any:
        self.inputs.append(self._new_variable(hint))
        return Size(self, self.inputs[-1])

    def variable(self, number: "Size | int") -> int:
        if not isinstance(number, Size):
            if number not in self._constants:
                self._constants[number] = self._new_variable(int(number))
            return self._constants[number]
        if number.offset:
            return self.compute(SizeOperator.PLUS, Size(self, number.variable), number.offset).variable
        return number.variable

    def compute(self, operator: SizeOperator, left: Any, right: Any) -> "Size":
        operation = SizeOperation(operator, self.variable(left), self.variable(right))
        if operation not in self.operations:
            result = FUNCTIONS[operator](self.hints[operation.left], self.hints[operation.right])
            self.operations[operation] = self._new_variable(int(result))
        return Size(self, self.operations[operation])

    def _new_variable(self, hint: int) -> int:
        self.hints.append(hint)
        return len(self.hints) - 1


class Size:
    """A variable plus a constant. Keeping the constant separate lets `size + 2 - 2` simplify to `size`.

    A comparison gives a `Size` of 0 or 1, which may be used as a number without a guard.
    """

    __slots__ = ("arithmetic", "offset", "variable")
    __array_ufunc__ = None  # so that a NumPy number leaves the arithmetic to this class
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, arithmetic: SizeArithmetic, variable: int, offset: int = 0) -> None:
        self.arithmetic, self.variable, self.offset = arithmetic, variable, offset

    def __repr__(self) -> str:
        return f"~{hint(self)}"

    def __index__(self) -> int:
        self.arithmetic.compute(SizeOperator.REQUIRE, self, hint(self))
        return hint(self)

    def __bool__(self) -> bool:
        return not operator.index(self == 0)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Size):
            return self.arithmetic.compute(SizeOperator.PLUS, self, other)
        return Size(self.arithmetic, self.variable, self.offset + int(other))

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Size):
            return self + -other
        if other.variable == self.variable:
            return self.offset - other.offset
        return self.arithmetic.compute(SizeOperator.MINUS, self, other)

    def __rsub__(self, other: int) -> Any:
        return self.arithmetic.compute(SizeOperator.MINUS, other, self)

    def __neg__(self) -> Any:
        return 0 - self

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Size) and other in (0, 1):
            return self if other else 0
        return self.arithmetic.compute(SizeOperator.TIMES, self, other)

    def __floordiv__(self, other: Any) -> Any:
        if not isinstance(other, Size) and other == 1:
            return self
        return self.arithmetic.compute(SizeOperator.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return self.arithmetic.compute(SizeOperator.FLOOR_DIVIDE, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Size) and other.variable == self.variable:
            return self.offset == other.offset
        return self.arithmetic.compute(SizeOperator.EQUAL, self, other)

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __lt__(self, other: Any) -> Any:
        return self.arithmetic.compute(SizeOperator.LESS, self, other)

    def __gt__(self, other: Any) -> Any:
        return self.arithmetic.compute(SizeOperator.LESS, other, self)

    def __le__(self, other: Any) -> Any:
        return self < other + 1

    def __ge__(self, other: Any) -> Any:
        return self > other - 1

    __radd__, __rmul__ = __add__, __mul__


def hint(size: Any) -> int:
    """The size's value in the example, without a guard. Use it only to choose between ways that are all correct."""
    return size.arithmetic.hints[size.variable] + size.offset if isinstance(size, Size) else size


def guard(*sizes: int) -> None:
    """Restricts the program to calls in which each of these sizes has the example's value."""
    for size in sizes:
        operator.index(size)


def is_same(left: Any, right: Any) -> bool:
    """Whether the two are known to be equal in every call. This records no operation and no guard."""
    if isinstance(left, Size) and isinstance(right, Size):
        return (left.variable, left.offset) == (right.variable, right.offset)
    return not (isinstance(left, Size) or isinstance(right, Size)) and left == right


def _apply(which: SizeOperator, left: Any, right: Any) -> Any:
    size = left if isinstance(left, Size) else right
    return size.arithmetic.compute(which, left, right) if isinstance(size, Size) else FUNCTIONS[which](left, right)


# Python's own `max`, `min`, `or` and `if` would branch, so a program would take only calls that branch alike.


def maximum(left: int, right: int) -> int:
    return left if is_same(left, right) else _apply(SizeOperator.MAXIMUM, left, right)


def minimum(left: int, right: int) -> int:
    return -maximum(-left, -right)


def any_of(conditions: Iterable[Any]) -> int:
    return reduce(maximum, conditions, 0)


def where(condition: Any, if_true: int, if_false: int) -> int:
    return condition * if_true + (1 - condition) * if_false


def largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`."""
    return _apply(SizeOperator.LARGEST_DIVISOR, number, limit)
