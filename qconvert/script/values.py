"""Python classes for the TorchScript values that have no built-in equivalent."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

# TorchScript represents a dtype as an integer: its index in this list.
DTYPE_NAMES = """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
qint8 quint8 qint32 bfloat16 quint4x2 quint2x4""".split()
MEMORY_FORMATS = ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"]  # numbered likewise


@dataclass(eq=False, repr=False)
class Instance:
    """A module, or an object of another scripted class."""

    class_name: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Device:
    name: str


@dataclass(frozen=True)
class EnumMember:
    class_name: str
    name: str
    value: int | float | str


class NamedValues(tuple[Any, ...]):
    """A named tuple. `collections.namedtuple` is avoided because it evaluates code built from the field names."""

    _fields: tuple[str, ...]

    def __new__(cls, values: Iterable[Any], fields: Iterable[str] = ()) -> Self:
        made = super().__new__(cls, values)
        made._fields = tuple(fields)
        return made

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(name)
        return self[self._fields.index(name)]


CONTAINERS = (list, tuple, dict)


def leaves(value: Any) -> Iterator[Any]:
    """Yield every value inside nested lists, tuples and dicts, in order."""
    if not isinstance(value, CONTAINERS):
        yield value
        return
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, CONTAINERS):
            yield from leaves(item)
        else:
            yield item


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the same values as `leaves`, each with a name such as `name_0` or `name_key`."""
    if isinstance(value, list | tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_leaves(f"{name}_{key}", item)
    else:
        yield name, value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested lists, tuples and dicts, applying `change` to every value inside them."""
    if not isinstance(value, CONTAINERS):
        return change(value)
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    items = [map_leaves(change, item) for item in value]
    if isinstance(value, list):
        return items
    return NamedValues(items, value._fields) if hasattr(value, "_fields") else tuple(items)
