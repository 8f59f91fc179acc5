"""Unpickling that imports and calls nothing: every global, and every call of one, becomes an inert record."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

from qconvert import limits
from qconvert.errors import BadFile, malformed, summary


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __call__(self, *args: Any) -> "Record":
        return Record(self, args)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Record:
    """What `maker(*args)` would have made, or with `is_new`, `maker.__new__(maker, *args, **kwargs)`.

    The rest is what the pickle then did to it: `items` appended, `entries` set, and `state` given.
    """

    maker: "Global | Record"
    args: tuple[Any, ...]
    is_new: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    state: Any = None

    def __call__(self, *args: Any) -> "Record":
        return Record(self, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items += items

    @property
    def name(self) -> str:
        return str(self.maker) if isinstance(self.maker, Global) else "an object"


ORDERED_DICT = Global("collections", "OrderedDict")
SET, FROZEN_SET = Global("builtins", "set"), Global("builtins", "frozenset")


def mapping(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, an OrderedDict or another kind of dict. None for all else."""
    if isinstance(value, Record) and (value.entries or value.maker == ORDERED_DICT):
        return value.entries
    return value if isinstance(value, dict) else None


def unpickle(stream: IO[bytes], storage: Callable[[Any], Any]) -> Any:
    """Read one pickle. `storage` stands in for each persistent id."""
    unpickler = _InertUnpickler(stream, encoding="latin-1")
    unpickler.steps = limits.Budget(limits.PICKLE_STEPS)
    unpickler.persistent_load = storage  # type: ignore[method-assign,assignment]
    with malformed("its pickle"):
        try:
            return unpickler.load()
        except Exception as error:
            if isinstance(error, EOFError | pickle.UnpicklingError) or not stream.read(1):
                raise BadFile(f"its pickle is truncated or damaged ({summary(error)})") from error
            raise


def _check_keys(keys: Iterable[Any]) -> None:
    """Hashing nested tuples can overflow the C stack, or take time exponential in the pickle's size."""
    for key in keys:
        if isinstance(key, tuple):
            budget, pending = limits.Budget(limits.KEY_VALUES), [key]
            while pending:
                budget.spend(len(pending[-1]))
                pending += [item for item in pending.pop() if isinstance(item, tuple)]


def _build(self: Any) -> None:
    state, target = self.stack.pop(), self.stack[-1]
    if not isinstance(target, Record):
        raise ValueError(f"it gives a state to a {type(target).__name__}")
    target.state = state


def _new(self: Any, has_kwargs: bool = False) -> None:
    kwargs = self.stack.pop() if has_kwargs else {}
    args, maker = self.stack.pop(), self.stack.pop()
    if not (isinstance(maker, Global | Record) and isinstance(args, tuple) and isinstance(kwargs, dict)):
        raise ValueError("it makes an object without a class")
    self.append(Record(maker, args, is_new=True, kwargs=kwargs))


def _reduce(self: Any) -> None:
    args, maker = self.stack.pop(), self.stack.pop()
    # TorchScript gives an enum its value without a tuple around it.
    record = maker(*args) if isinstance(args, tuple) else maker(args)
    if maker == ORDERED_DICT and record.args:  # as Python 2 saved it
        (pairs,), record.args = record.args, ()
        self.steps.spend(len(pairs))
        _check_keys(key for key, _ in pairs)
        record.entries = dict(pairs)
    self.append(record)


def _add_to_set(self: Any) -> None:
    items = self.pop_mark()
    self.stack[-1].args[0].extend(items)


def _frozen_set(self: Any) -> None:
    record = FROZEN_SET(self.pop_mark())
    self.append(record)


def _bytearray(self: Any) -> None:
    # The standard one allocates the length that the file claims before it reads.
    self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))


OWN_INSTRUCTIONS: dict[bytes, Callable[[Any], None]] = {
    pickle.BUILD: _build,
    pickle.NEWOBJ: _new,
    pickle.NEWOBJ_EX: lambda self: _new(self, has_kwargs=True),
    pickle.REDUCE: _reduce,
    pickle.BYTEARRAY8: _bytearray,
    # Sets become the records that protocol 2 gives, which keep their order.
    pickle.EMPTY_SET: lambda self: self.append(SET([])),
    pickle.ADDITEMS: _add_to_set,
    pickle.FROZENSET: _frozen_set,
}
# Where on the stack are the values that an instruction hashes.
HASHED = {
    pickle.SETITEM: slice(-2, -1),
    pickle.SETITEMS: slice(0, None, 2),
    pickle.DICT: slice(0, None, 2),
}


def _guarded(code: bytes, standard: Callable[[Any], None]) -> Callable[[Any], None]:
    instruction, hashed = OWN_INSTRUCTIONS.get(code, standard), HASHED.get(code)

    def run(self: Any) -> None:
        self.steps.spend()
        if hashed:
            _check_keys(self.stack[hashed])
        instruction(self)

    return run


class _InertUnpickler(pickle._Unpickler):
    """The unpickler written in Python, since the one in C lets no instruction be checked."""

    steps: limits.Budget
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        code: _guarded(bytes([code]), standard) for code, standard in pickle._Unpickler.dispatch.items()
    }

    def find_class(self, module: str, name: str) -> Global:
        return Global(module, name)
