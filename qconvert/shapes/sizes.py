"""Sizes that depend on an input's axes, and the conditions that a model's code puts on them.

Nothing is solved by algebra. Each axis has an array of candidate sizes, and a condition strikes out those that fail it.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from qconvert.model.arrays import Array

T = TypeVar("T")
Axis = tuple[str, int]  # an input's name, and one of its axes
DENSE = 2**17
# Every size up to DENSE, and a few larger ones, which show whether an axis has an upper bound.
CANDIDATES = np.concatenate([np.arange(1, DENSE + 1), 2 ** np.arange(18, 25)])
MOST_COMPUTED = 500_000_000  # numbers, in all the arrays of one analysis
MOST_AT_ONCE = 50_000_000  # numbers, in the arrays of one formula
FAR = 4  # a size is not held to a few values if this many times as much fits too
KEEPING_INTEGERS = (operator.add, operator.sub, operator.mul, np.floor_divide, np.remainder, np.minimum, np.maximum)


class Lost(Exception):
    """The code cannot be followed any further. The conditions found up to here still hold."""


class Rejected(Exception):
    """The model fails on every input that takes this path through its code."""


class Allowance:
    """Bounds the work of an analysis, whatever the file holds."""

    def __init__(self, amount: int) -> None:
        self.left = amount

    def spend(self, amount: int = 1) -> None:
        self.left -= amount
        if self.left < 0:
            raise Lost


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "SymSize", *others: Any) -> Any:
        return self.conditions.apply(function, *((*others, self) if is_reflected else (self, *others)))

    return method


def _rounding(function: np.ufunc) -> Callable[[Any], Any]:
    """A trace converts each size to a tensor and back, after which it must still be the same object."""
    rounded = _operator(lambda number: np.asarray(function(number)).astype(np.int64))
    return lambda size: size if size.is_integer else rounded(size)


class SymSize:
    """A number that is computed from the sizes of `axes`, like torch's SymInt. Without axes, nothing is known of it."""

    def __init__(
        self,
        conditions: "Conditions",
        axes: frozenset[Axis] = frozenset(),
        function: Callable[..., Any] | None = None,
        operands: Sequence[Any] = (),
    ) -> None:
        self.conditions, self.axes, self.function, self.operands = conditions, axes, function, operands
        self.is_integer: bool = function in (None, *KEEPING_INTEGERS) and all(
            each.is_integer if isinstance(each, SymSize) else type(each) is int for each in operands
        )

    @property
    def axis(self) -> Axis | None:
        """The axis whose size this is, unchanged."""
        return None if self.function else next(iter(self.axes), None)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(np.true_divide), _operator(np.true_divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __floor__, __ceil__, __trunc__ = map(_rounding, (np.floor, np.ceil, np.trunc))
    __neg__, negated = _operator(operator.neg), _operator(np.logical_not)
    __sym_min__, __sym_max__ = _operator(np.minimum), _operator(np.maximum)

    def __bool__(self) -> bool:
        return self.conditions.decide(self)

    def __index__(self) -> int:
        if type(number := self.conditions.resolved(self)) is not int:
            raise Lost
        return number

    def __hash__(self) -> int:
        raise Lost


class Argument(SymSize):
    """An input that is no tensor. Nothing is known of it, and it may be None."""


def require(condition: Any) -> None:
    """The operator fails unless this holds. `condition` is a bool, or a SymSize."""
    if isinstance(condition, SymSize):
        condition.conditions.require(condition)
    elif not condition:
        raise Rejected


@dataclass
class Conditions:
    """What one path through the code asks of the inputs. `choices` says which side the path takes at each fork."""

    choices: list[int] = field(default_factory=list)
    computed: Allowance = field(default_factory=lambda: Allowance(MOST_COMPUTED))
    ranks: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    candidates: dict[Axis, Array] = field(default_factory=dict)
    joint: list[SymSize] = field(default_factory=list)  # the conditions on several axes at once
    one_row: list[SymSize] = field(default_factory=list)  # each holds if a `view` to a matrix gives each sample one row
    equations: list[SymSize] = field(default_factory=list)  # each compares a size with a layer's own
    batch: set[Axis] = field(default_factory=set)  # the axes that a recurrent layer takes for its batch
    named: set[int] = field(default_factory=set)  # the large sizes that the code compares an axis with
    is_complete: bool = True  # false if the code may put further conditions on the sizes
    gains_axes: bool = False  # whether an input is broadcast to a higher rank, which is seldom meant
    others: list["Conditions"] = field(default_factory=list)  # the sides not taken, as they were at their forks

    def __post_init__(self) -> None:
        self._forks = 0
        self._sizes: dict[tuple[Any, ...], SymSize] = {}
        self._decided: dict[int, bool] = {}

    def again(self) -> Self:
        """A fresh start down the same path."""
        return type(self)(self.choices, self.computed)

    def choose(self, options: Sequence[T]) -> T:
        if len(options) == 1:
            return options[0]
        if self._forks == len(self.choices):
            self.others += [
                self.copy(choices=[*self.choices, index], is_complete=False) for index in range(1, len(options))
            ]
            self.choices = [*self.choices, 0]
        self._forks += 1
        return options[self.choices[self._forks - 1]]

    def copy(self, **changes: Any) -> Self:
        names = ("ranks", "dtypes", "candidates", "joint", "one_row", "equations", "batch", "named")
        self.computed.spend(10_000 + 100 * sum(len(getattr(self, name)) for name in names))
        return replace(self, others=[], **{name: getattr(self, name).copy() for name in names}, **changes)

    def new_shape(self, name: str, rank: int) -> list[Any]:
        self.ranks[name] = rank
        self.candidates |= {(name, index): CANDIDATES for index in range(rank)}
        return [SymSize(self, frozenset([(name, index)])) for index in range(rank)]

    def fixed(self, axis: Axis) -> int | None:
        """The only size that the axis can have. A large one may just be the only one among the candidates."""
        size, *others = self.candidates[axis][:2].tolist()
        return size if not others and (size <= DENSE // 2 or size in self.named) else None

    def open_axes(self, size: SymSize) -> list[Axis]:
        self.computed.spend(500 * len(size.axes))
        return [axis for axis in size.axes if self.fixed(axis) is None]

    def held(self, sizes: Mapping[Axis, int]) -> set[Axis]:
        """The axes that a layer holds near these sizes, as a linear layer holds an image's to 32 to 35."""
        found = {axis for axis, left in self.candidates.items() if left[0] > 1 and left[-1] < FAR * left[0]}
        with suppress(Lost, RecursionError):
            for condition in (each for each in (*self.equations, *self.one_row) if each.axes <= sizes.keys()):
                own = {axis: np.int64(sizes[axis]) for axis in condition.axes}
                if own.keys() - found and self.evaluate(condition, own):
                    found |= {axis for axis in own if not self.evaluate(condition, own | {axis: FAR * sizes[axis]})}
        return found

    def resolved(self, value: Any) -> Any:
        """A plain number, if the value is a SymSize whose axes are all fixed by now."""
        if isinstance(value, SymSize) and value.axes and not self.open_axes(value):
            return np.asarray(self.evaluate(value, {})).item()
        return value

    def apply(self, function: Callable[..., Any], *given: Any) -> Any:
        """Equal formulas are one object, so that the two sides of a residual add need no comparison."""
        self.computed.spend(2000)
        operands = list(map(self.resolved, given))
        if not all(isinstance(each, SymSize | int | float) for each in operands):
            raise Lost
        if not (sizes := [each for each in operands if isinstance(each, SymSize)]):
            with np.errstate(all="ignore"):
                return np.asarray(function(*operands)).item()
        if not all(size.axes for size in sizes):
            return SymSize(self)
        if function in (operator.eq, operator.ne):
            self._add_candidate(*operands)
        key = (function, *(id(each) if isinstance(each, SymSize) else repr(each) for each in operands))
        axes = frozenset().union(*(size.axes for size in sizes))
        return self._sizes.setdefault(key, SymSize(self, axes, function, operands))

    def _add_candidate(self, size: Any, number: Any) -> None:
        is_large = isinstance(size, SymSize) and type(number) is int and number > DENSE // 2
        if is_large and (axis := size.axis) and self.candidates[axis][-1] >= DENSE:
            self.computed.spend(8 * DENSE)
            self.candidates[axis] = np.union1d(self.candidates[axis], [number])
            self.named.add(number)

    def evaluate(self, size: SymSize, values: Mapping[Axis, Any]) -> Any:
        """An axis that `values` lacks takes all of its candidates."""
        results, at_once = dict[int, Any](), Allowance(MOST_AT_ONCE)

        def value_of(each: Any) -> Any:
            if not isinstance(each, SymSize):
                return each
            if axis := each.axis:
                return values.get(axis, self.candidates[axis])
            if id(each) not in results and each.function:
                results[id(each)] = each.function(*map(value_of, each.operands))
                self.computed.spend(1000 + np.size(results[id(each)]))
                at_once.spend(np.size(results[id(each)]))
            return results[id(each)]

        try:
            with np.errstate(all="ignore"):
                return value_of(size)
        finally:
            results.clear()  # `value_of` refers to itself, so they would wait for the garbage collector

    def all_hold(self, conditions: Iterable[SymSize], values: Mapping[Axis, Any]) -> Any:
        holds = np.True_
        for condition in conditions:
            holds = holds & np.asarray(self.evaluate(condition, values), bool)
        return holds

    def decide(self, condition: SymSize) -> bool:
        if id(condition) in self._decided:
            return self._decided[id(condition)]
        outcomes = [True, False]
        if condition.axes and len(self.open_axes(condition)) <= 1:
            holds = self.all_hold([condition], {})
            outcomes = [outcome for outcome in outcomes if (holds == outcome).any()]
        outcome = self.choose(outcomes)
        require(condition if outcome else condition.negated())
        if condition.axes:
            self._decided[id(condition)] = outcome
        return outcome

    def require(self, condition: SymSize) -> None:
        if not condition.axes or self._decided.get(id(condition)):
            return
        self._decided[id(condition)] = True
        if len(self.open_axes(condition)) > 1:
            self.joint.append(condition)
        else:
            self._strike_out(condition)

    def settle(self) -> None:
        """Applies the joint conditions of which only one axis is still open."""
        while single := [each for each in self.joint if len(self.open_axes(each)) <= 1]:
            self.joint = [each for each in self.joint if len(self.open_axes(each)) > 1]
            for condition in single:
                self._strike_out(condition)

    def _strike_out(self, condition: SymSize) -> None:
        holds, (axis, *_) = self.all_hold([condition], {}), self.open_axes(condition) or list(condition.axes)
        if not holds.any():  # an axis without an upper bound may still have a size beyond the candidates
            raise Lost if self.fixed(axis) is None and self.candidates[axis][-1] > DENSE // 2 else Rejected
        if not holds.all():
            self.candidates[axis] = self.candidates[axis][holds]
