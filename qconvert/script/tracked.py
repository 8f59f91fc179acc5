"""Runs a program on numbers that may be different at the next call, such as the sizes of its input.

Arithmetic on them is recorded. Any other use of such a number records a guard: later calls must have the same value.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from qconvert.script.builtins import ACCEPTS_TENSORS, MUTATING
from qconvert.script.interpreter import Host, Interpreter, Variables
from qconvert.script.program import Program
from qconvert.script.values import Instance, NamedValues, leaves, map_leaves

SCALARS = (bool, int, float, str)
# These move a container's items without reading them. Each maps to the position of its item argument, if it has one.
CARRYING: dict[str, int | None] = {
    **dict.fromkeys(
        """__getitem__ add add_ clear copy Delete extend items keys len list list_with_default mul mul_ reverse Size
        slice update values""".split()
    ),
    "append": 1,
    **dict.fromkeys("_set_item get insert pop setdefault".split(), 2),
}


class Tracker(Protocol):
    def compute(self, name: str, args: list[Any], result: Any) -> Any:
        """Record that this builtin gave `result`. Returns it with each number tracked."""

    def give_up(self, reason: str) -> None:
        """Record that no later call can rely on what was recorded so far."""

    def guard(self, number: "Tracked") -> Any:
        """Returns the number's value, and records that every later call must have the same."""


class Tracked:
    """A number that may differ between calls. It is not an `int` or a `float`, so no code can use it unnoticed."""

    __slots__ = ("hint", "tracker", "value")

    def __init__(self, hint: Any, value: Any, tracker: Tracker) -> None:
        """`hint` is the number in this call, and `value` stands for it in the graph."""
        self.hint, self.value, self.tracker = hint, value, tracker

    def __index__(self) -> int:
        return guarded(self)

    def __bool__(self) -> bool:
        return bool(guarded(self))

    def __eq__(self, other: object) -> bool:
        return bool(guarded(self) == guarded(other))

    def __hash__(self) -> int:
        return hash(guarded(self))


def guarded(value: Any) -> Any:
    return value.tracker.guard(value) if type(value) is Tracked else value


def hint(value: Any) -> Any:
    return value.hint if type(value) is Tracked else value


def has_tracked(value: Any) -> bool:
    return any(type(leaf) is Tracked for leaf in leaves(value))


def replaced_within(value: Any, plain: Callable[[Tracked], Any], seen: set[int] | None = None) -> Any:
    """Replaces each tracked number in `value` with `plain(number)`. Lists, dicts and objects are changed in place."""
    seen = set() if seen is None else seen
    if isinstance(value, tuple):
        items = [replaced_within(item, plain, seen) for item in value]
        return NamedValues(items, value._fields) if isinstance(value, NamedValues) else tuple(items)
    if isinstance(value, list | dict | Instance) and id(value) not in seen:
        seen.add(id(value))
        held: Any = value.attributes if isinstance(value, Instance) else value
        for key in list(held) if isinstance(held, dict) else range(len(held)):
            held[key] = replaced_within(held[key], plain, seen)
    return plain(value) if type(value) is Tracked else value


class TrackingInterpreter(Interpreter):
    def __init__(self, program: Program, constants: Sequence[Any], host: Host, tracker: Tracker) -> None:
        super().__init__(program, constants, host)
        self.tracker = tracker

    def _call_builtin(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        short, call = name.removeprefix("aten::"), super()._call_builtin
        kwargs = replaced_within(kwargs, guarded)
        if short in ("__is__", "__isnot__") and all(map(self.host.is_tensor, args)):
            # Whether `contiguous` returns its very input depends on the sizes.
            return self.tracker.compute(name, args, call(name, args, kwargs))
        if short in ("__is__", "__isnot__") and not any(arg is None for arg in args):  # numbers compare by value
            return call(name, list(map(guarded, args)), kwargs)
        if len(args) > 1 and isinstance(args[0], dict):
            self._check_keys(args[1:2])
        if name in ACCEPTS_TENSORS and short != "str":
            return call(name, args, kwargs)
        if short in CARRYING and args and isinstance(args[0], list | tuple | dict):
            return call(name, [arg if at == CARRYING[short] else guarded(arg) for at, arg in enumerate(args)], kwargs)
        if not has_tracked(args):
            return call(name, args, kwargs)
        is_data = all(isinstance(hint(leaf), SCALARS) for leaf in leaves(args))
        if is_data and not kwargs and name not in MUTATING and short != "warn":
            result = call(name, map_leaves(hint, args), kwargs)
            if all(isinstance(leaf, SCALARS) for leaf in leaves(result)) and not isinstance(result, dict):
                return self.tracker.compute(name, args, result)
        return call(name, replaced_within(args, guarded), kwargs)

    def _check_keys(self, keys: list[Any]) -> None:
        if any(map(self.host.is_tensor, keys)):
            self.tracker.give_up("it uses a tensor as the key of a dict")

    def _truth(self, node: ast.expr, variables: Variables) -> bool:
        return bool(guarded(super()._truth(node, variables)))

    def _member(self, owner: Any, name: str) -> Any:
        return super()._member(owner, guarded(name))

    def _item(self, container: Any, index: Any) -> Any:
        return super()._item(guarded(container), index if self.host.is_tensor(container) else guarded(index))

    def _has_type(self, value: Any, annotation: ast.expr) -> bool:
        return super()._has_type(map_leaves(hint, value), annotation)

    def _dict_of(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        self._check_keys(keys)
        return super()._dict_of(replaced_within(keys, guarded), values)
