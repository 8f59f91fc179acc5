"""Unpickles without importing or calling anything. A global becomes a `Global`, and a call becomes a `Record`."""

import io
import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from qconvert import limits
from qconvert.errors import BadFile, summary
from qconvert.model.checks import fits

FX_BUILDERS = ("torch.fx.graph_module.reduce_graph_module", "torch.fx.graph_module.deserialize_graphmodule")
# Python's opcode handlers raise these for a damaged pickle, besides UnpicklingError.
OPCODE_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error)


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
    """A call that the pickle asked for: `maker(*args)`, or with `is_new`, `maker.__new__(maker, *args, **kwargs)`.

    The call is never made. `items`, `entries` and `state` record what the pickle appended, set and passed to BUILD.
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


@dataclass
class Vocabulary:
    """The opcodes and the globals that a pickle uses. The globals are in the order of their first use."""

    opcodes: set[bytes] = field(default_factory=set)
    globals: dict[Global, None] = field(default_factory=dict)


ORDERED_DICT = Global("collections", "OrderedDict")
SET, FROZEN_SET = Global("builtins", "set"), Global("builtins", "frozenset")


def mapping(value: Any) -> dict[Any, Any] | None:
    """Returns the entries of a dict, an OrderedDict or another kind of dict, and None for anything else."""
    if isinstance(value, Record) and (value.entries or value.maker == ORDERED_DICT):
        return value.entries
    return value if isinstance(value, dict) else None


def named_children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    entries = mapping(value) or mapping(getattr(value, "state", None)) or {}
    return [(key, child) for key, child in entries.items() if isinstance(key, str | int)]


def as_bytes(value: Any) -> bytes | None:
    """Returns the content of a bytes object, which protocol 2 pickles as a call, and None for anything else."""
    match value:
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case Record(name="_codecs.encode", args=(str(text), "latin1")):
            return text.encode("latin-1", "replace")
        case Record(name="builtins.bytes" | "__builtin__.bytes", args=()):
            return b""
    return None


def unpickle(stream: io.BytesIO, storage: Callable[[Any], Any], vocabulary: Vocabulary | None = None) -> Any:
    """Read one pickle, and add to `vocabulary`. `storage` is its `persistent_load`: it turns an id into a value."""
    unpickler = _InertUnpickler(stream, vocabulary or Vocabulary())
    unpickler.persistent_load = storage  # type: ignore[method-assign,assignment]
    try:
        return unpickler.load()
    except (EOFError, pickle.UnpicklingError) as error:
        raise BadFile(f"its pickle is truncated or damaged ({summary(error)})") from error


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise pickle.UnpicklingError(cause)


def _pop(self: Any) -> Any:
    _require(self.stack, "its stack is empty")
    return self.stack.pop()


def _pop_mark(self: Any) -> list[Any]:
    _require(self.metastack, "a mark is missing")
    return self.pop_mark()


def check_keys(keys: Iterable[Any]) -> None:
    """Hashing nested tuples can overflow the C stack, or take time exponential in the pickle's size."""
    for key in keys:
        if isinstance(key, tuple):
            budget, pending = limits.Budget(limits.KEY_VALUES), [key]
            while pending:
                budget.spend(len(pending[-1]))
                pending += [item for item in pending.pop() if isinstance(item, tuple)]


def _build(self: Any) -> None:
    state, target = _pop(self), _pop(self)
    _require(isinstance(target, Record), "it gives a state to something other than an object")
    target.state = state
    self.append(target)


def _new(self: Any, has_kwargs: bool = False) -> None:
    kwargs = _pop(self) if has_kwargs else {}
    args, maker = _pop(self), _pop(self)
    is_valid = isinstance(maker, Global | Record) and isinstance(args, tuple) and isinstance(kwargs, dict)
    _require(is_valid, "it makes an object without a class")
    self.append(Record(maker, args, is_new=True, kwargs=kwargs))


def _reduce(self: Any) -> None:
    args, maker = _pop(self), _pop(self)
    _require(isinstance(maker, Global | Record), "it calls something other than a class or function")
    # TorchScript pickles an enum's value bare, not in an argument tuple.
    record = Record(maker, args if isinstance(args, tuple) else (args,))
    if record.args and maker == ORDERED_DICT:  # as Python 2 saved it
        _require(fits(record.args, tuple[list[tuple[Any, Any]]]), "an OrderedDict is not made of pairs")
        (pairs,), record.args = record.args, ()
        self.steps.spend(len(pairs))
        check_keys(key for key, _ in pairs)
        try:
            record.entries = dict(pairs)
        except (TypeError, ValueError) as error:
            raise pickle.UnpicklingError("a key cannot be hashed") from error
    self.append(record)


def _add_to_set(self: Any) -> None:
    items, target = _pop_mark(self), _pop(self)
    is_set = isinstance(target, Record) and len(target.args) == 1 and isinstance(target.args[0], list)
    _require(is_set, "it adds items to something other than a set")
    target.args[0].extend(items)
    self.append(target)


def _frozen_set(self: Any) -> None:
    record = FROZEN_SET(_pop_mark(self))  # first, because popping a mark rebinds self.append
    self.append(record)


def _bytearray(self: Any) -> None:
    # Python's handler allocates the length that the file claims before it reads any bytes.
    self.append(bytearray(self.read(min(int.from_bytes(self.read(8), "little"), sys.maxsize))))


OVERRIDDEN_OPCODES: dict[bytes, Callable[[Any], None]] = {
    pickle.BUILD: _build,
    pickle.NEWOBJ: _new,
    pickle.NEWOBJ_EX: lambda self: _new(self, has_kwargs=True),
    pickle.REDUCE: _reduce,
    pickle.FRAME: lambda self: self.read(8),  # its length is only a hint for buffering
    pickle.BYTEARRAY8: _bytearray,
    pickle.BINPERSID: lambda self: self.append(self.persistent_load(_pop(self))),
    # Record a set as protocol 2 does, as `set([...])`, which preserves the order of its items.
    pickle.EMPTY_SET: lambda self: self.append(SET([])),
    pickle.ADDITEMS: _add_to_set,
    pickle.FROZENSET: _frozen_set,
}
# For each opcode that builds dict entries, the stack positions of the keys that it will hash.
HASHED = {
    pickle.SETITEM: slice(-2, -1),
    pickle.SETITEMS: slice(0, None, 2),
    pickle.DICT: slice(0, None, 2),
}


STANDARD_OPCODES = {bytes([code]): handler for code, handler in pickle._Unpickler.dispatch.items()}
HANDLERS: dict[bytes, Callable[[Any], None]] = STANDARD_OPCODES | OVERRIDDEN_OPCODES


class _InertUnpickler(pickle._Unpickler):
    """Extends the pure Python unpickler, since the C one has no way to check each opcode."""

    def __init__(self, stream: io.BytesIO, vocabulary: Vocabulary) -> None:
        super().__init__(stream, encoding="latin-1")
        self.read, self.readline, self.vocabulary = stream.read, stream.readline, vocabulary
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append, self.steps = self.stack.append, limits.Budget(limits.PICKLE_STEPS)

    def load(self) -> Any:
        """Python's own loop takes several calls for each opcode, which would be most of the time of a scan."""
        read, steps, note = self.read, self.steps, self.vocabulary.opcodes.add
        while (code := read(1)) != pickle.STOP:
            steps.left -= 1
            if steps.left < 0:
                raise steps.limit.error()
            if code not in HANDLERS:
                raise pickle.UnpicklingError(f"{code!r} is not an instruction" if code else "it ends too early")
            note(code)
            if code in HASHED:
                check_keys(self.stack[HASHED[code]])
            try:
                HANDLERS[code](self)
            except OPCODE_ERRORS as error:
                if code in OVERRIDDEN_OPCODES:  # our handlers validate their input, so this is a bug of ours
                    raise
                raise pickle.UnpicklingError(summary(error)) from error
        return _pop(self)

    def find_class(self, module: str, name: str) -> Global:
        self.vocabulary.globals[Global(module, name)] = None
        return Global(module, name)
