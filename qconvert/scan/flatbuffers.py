"""Follows a flatbuffer's offsets to see that all of it is there. The format does not record its own length."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from mmap import mmap
from typing import Any, NamedTuple

from qconvert import limits
from qconvert.model.arrays import require

CUT_OFF = "it is truncated or damaged: a part of it lies beyond its end"
OFFSET_BYTES = 4
STRING = "string"
# What a field of a table points to:
#   STRING      text
#   a number    a vector of items with that many bytes each
#   a dict      a table, with the same for each of its fields that points to something, by the field's index
#   a list      a vector of the one thing that the list holds
#   a Union     a table, whose kind is in the field before
Layout = Any


class Union(NamedTuple):
    tables: dict[int, Layout]  # by kind. Other kinds need no check, and may not be tables.


@dataclass(frozen=True)
class FlatbufferTable:
    content: mmap
    start: int

    def number(self, index: int, code: str) -> int:
        """Reads a field with a `struct` format code. A field that is absent is 0."""
        position = self._position(index)
        return _number(self.content, position, code) if position else 0

    def text(self, index: int) -> bytes:
        if not (start := self._target(index)):
            return b""
        return self.content[start + OFFSET_BYTES : start + OFFSET_BYTES + _number(self.content, start, "I")]

    def tables(self, index: int) -> Iterator["FlatbufferTable"]:
        start = self._target(index)
        return (FlatbufferTable(self.content, each) for each in (_targets(self.content, start) if start else ()))

    def check(self, layout: dict[int, Layout], budget: limits.Budget) -> None:
        vtable = self._vtable()
        require_bytes(self.content, vtable + _number(self.content, vtable, "H"))
        require_bytes(self.content, self.start + _number(self.content, vtable + 2, "H"))
        for index, held in layout.items():
            inner = held.tables.get(self.number(index - 1, "B")) if isinstance(held, Union) else held
            if inner is not None and (target := self._target(index)):
                _check(self.content, target, inner, budget)

    def _vtable(self) -> int:
        """The vtable holds its own size, the table's size, and where each field lies in the table."""
        return self.start - _number(self.content, self.start, "i")

    def _position(self, index: int) -> int | None:
        vtable, slot = self._vtable(), 4 + 2 * index
        offset = _number(self.content, vtable + slot, "H") if slot < _number(self.content, vtable, "H") else 0
        return self.start + offset if offset else None

    def _target(self, index: int) -> int | None:
        position = self._position(index)
        return position and _target(self.content, position)


def checked_root(content: mmap, layout: dict[int, Layout]) -> FlatbufferTable:
    root = FlatbufferTable(content, _target(content, 0))
    root.check(layout, limits.Budget(limits.VALUES))
    return root


def require_bytes(content: mmap, end: int) -> None:
    require(end <= len(content), CUT_OFF)


def _check(content: mmap, start: int, layout: Layout, budget: limits.Budget) -> None:
    budget.spend()
    if isinstance(layout, dict):
        FlatbufferTable(content, start).check(layout, budget)
    elif isinstance(layout, list):
        for item in _targets(content, start):
            _check(content, item, layout[0], budget)
    else:
        count = _number(content, start, "I")
        require_bytes(content, start + OFFSET_BYTES + (count + 1 if layout == STRING else count * layout))


def _targets(content: mmap, vector: int) -> Iterator[int]:
    for index in range(_number(content, vector, "I")):
        yield _target(content, vector + OFFSET_BYTES * (1 + index))


def _target(content: mmap, position: int) -> int:
    offset = _number(content, position, "I")
    require(offset, "it is truncated or damaged: a part of it is zeros")
    return position + offset


def _number(content: mmap, position: int, code: str) -> int:
    require(0 <= position <= len(content) - struct.calcsize(f"<{code}"), CUT_OFF)
    return struct.unpack_from(f"<{code}", content, position)[0]
