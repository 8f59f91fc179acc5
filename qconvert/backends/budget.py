"""Limits the time spent compiling when every call is of a new kind."""

from collections import deque
from collections.abc import Hashable

REFUSALS_FOR_ONE_MORE = 64  # so that a kind of call which appears late is not slow for ever


class CompileBudget:
    """Allows the first `free` compilations. After those it allows a case that keeps coming back, and few others."""

    def __init__(self, free: int) -> None:
        self._free, self._recent = float(free), deque[int](maxlen=16)

    def allows(self, case: Hashable) -> bool:
        self._recent.append(hash(case))
        is_free = self._free >= 1
        self._free += -1 if is_free else 1 / REFUSALS_FOR_ONE_MORE
        return is_free or self._recent.count(hash(case)) > 2
