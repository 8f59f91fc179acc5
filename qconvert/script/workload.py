"""Limits the work done on lists, dicts and strings. Counting statements cannot, since one may visit many items."""

from collections.abc import Iterable
from typing import Any

from qconvert import limits
from qconvert.script.values import NamedValues

NESTED_TYPES = frozenset({list, tuple, dict, NamedValues})
SIZED_TYPES = NESTED_TYPES | {str}
# Visiting a container takes about as long as visiting this many items.
CONTAINER_COST = 20
# Operators that do not traverse their first argument.
CONSTANT_TIME = {
    *(f"aten::{name}" for name in "len __getitem__ _set_item append extend add_ update __is__ __isnot__".split()),
    *("aten::_unwrap_optional", "prim::unchecked_unwrap_optional"),
}
# Operators that do not traverse their first argument if it is a dict.
BY_KEY = {f"aten::{name}" for name in "__contains__ get pop setdefault Delete".split()}


class Workload:
    """A few lines can build a list that contains itself, or 2**64 values. Comparing or hashing it would never end."""

    def __init__(self) -> None:
        self._items, self._max_depth = limits.Budget(limits.ITEMS), limits.NESTING.value

    def count(self, values: Iterable[Any]) -> None:
        """Count every item nested in these values. An item that is reachable twice counts twice."""
        pending = [(value, 1) for value in values if type(value) in SIZED_TYPES]
        while pending:
            value, depth = pending.pop()
            if depth > self._max_depth:
                raise limits.NESTING.error()
            self._items.spend(len(value) + CONTAINER_COST * (type(value) is not str))
            items = () if type(value) is str else value.values() if type(value) is dict else value
            if not SIZED_TYPES.isdisjoint(map(type, items)):
                pending += [(item, depth + 1) for item in items if type(item) in SIZED_TYPES]

    def count_arguments(self, name: str, args: list[Any]) -> None:
        skips_first = name in CONSTANT_TIME or (name in BY_KEY and bool(args) and type(args[0]) is dict)
        self.count(args[skips_first:])

    def count_allocated(self, value: Any) -> None:
        """Count the items of a newly created container or string."""
        if type(value) in SIZED_TYPES:
            self._items.spend(len(value))
