"""Writes `Record`s as a protocol 2 pickle, using only the opcodes that all of torch's unpicklers support."""

import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from qconvert import limits
from qconvert.errors import BadFile
from qconvert.formats.containers.records import FX_BUILDERS, Global, Record
from qconvert.formats.containers.torch_files import SavedStorage

SHORT_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
LONGEST_REPEATED_TUPLE = 16
_FINISHED = object()


@dataclass
class Pickle:
    data: bytes
    storages: list[SavedStorage]  # a storage's key in the pickle is its index here


def dumps(value: Any, *, for_archive: bool = False, rewrite: Callable[[Any], Any] = lambda value: value) -> Pickle:
    """Pickle deterministically. Each dict and record is first passed through `rewrite`."""
    pickler = _Pickler(for_archive, rewrite)
    pending, max_bytes = [iter([value])], limits.PICKLE_BYTES.value
    # Use an explicit stack, since a user's objects can be nested deeper than Python's recursion limit.
    while pending:
        item = next(pending[-1], _FINISHED)
        if item is _FINISHED:
            pending.pop()
        elif parts := pickler.save(item):
            pending.append(parts)
        if len(pickler.out) > max_bytes:
            raise limits.PICKLE_BYTES.error()
    return Pickle(bytes(pickler.out + pickle.STOP), list(pickler.storages))


class _Pickler:
    """Writer methods are generators: each yields a nested value, and resumes once `dumps` has written that value."""

    def __init__(self, for_archive: bool, rewrite: Callable[[Any], Any]) -> None:
        self.for_archive, self.rewrite = for_archive, rewrite
        self.out = bytearray(pickle.PROTO + b"\2")
        self.storages: dict[SavedStorage, int] = {}
        self._memo: dict[Any, int] = {}
        self._written_as: dict[int, tuple[Any, Any]] = {}  # keeps the original alive, so its id is not reused
        self._steps = limits.Budget(limits.PICKLE_STEPS)

    def save(self, value: Any) -> Iterator[Any] | None:
        self._steps.spend()
        if value is None or isinstance(value, int | float):
            self.out += _scalar(value)
            return None
        key = value if isinstance(value, str | Global) else id(value)
        if key in self._memo:
            self._get(key)
            return None
        if isinstance(key, int):
            if key not in self._written_as:
                self._written_as[key] = value, self.rewrite(value) if isinstance(value, dict | Record) else value
            value = self._written_as[key][1]
        return WRITERS[type(value)](self, value, key)

    def _put(self, key: Any) -> None:
        index = self._memo[key] = len(self._memo)
        self.out += pickle.BINPUT + bytes([index]) if index < 256 else pickle.LONG_BINPUT + struct.pack("<I", index)

    def _get(self, key: Any) -> None:
        index = self._memo[key]
        self.out += pickle.BINGET + bytes([index]) if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)

    def _memoize(self, key: Any) -> bool:
        """Memoize the value just written. If a reference cycle already did, use that copy instead and return False."""
        if key not in self._memo:
            self._put(key)
            return True
        self.out += pickle.POP
        self._get(key)
        return False

    def _marked(self, values: Iterable[Any], instruction: bytes) -> Iterator[Any]:
        self.out += pickle.MARK
        yield from values
        self.out += instruction

    def _fill(self, items: list[Any], entries: dict[Any, Any]) -> Iterator[Any]:
        if items:
            yield from self._marked(items, pickle.APPENDS)
        if entries:
            yield from self._marked(chain.from_iterable(entries.items()), pickle.SETITEMS)

    def _text(self, text: str, key: Any) -> None:
        data = text.encode(errors="surrogatepass")
        self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        self._put(key)

    def _global(self, named: Global, key: Any) -> Iterator[Any]:
        if not (named.module + named.name).isprintable():  # a line break would end the instruction early
            raise BadFile(f"its pickle refers to {str(named)!r}, which is not the name of a class or function")
        owner, _, name = named.name.rpartition(".")
        if owner:  # a nested class
            yield from self._record(Global("builtins", "getattr")(Global(named.module, owner), name), key)
        else:
            self.out += pickle.GLOBAL + f"{named.module}\n{name}\n".encode()
            self._put(key)

    def _bytes(self, data: bytes | bytearray | memoryview, key: Any) -> Iterator[Any]:
        """Protocol 2 has no opcode for bytes, so write a call to `_codecs.encode`, as Python does."""
        encoded = Global("_codecs", "encode")(str(data, "latin-1"), "latin1")
        return self._record(Global("builtins", "bytearray")(encoded) if type(data) is bytearray else encoded, key)

    def _storage(self, storage: SavedStorage, key: Any) -> Iterator[Any]:
        index = self.storages.setdefault(storage, len(self.storages))
        yield from self._marked(("storage", storage.kind, str(index), "cpu", storage.count), pickle.TUPLE)
        self.out += pickle.BINPERSID

    def _items(self, items: tuple[Any, ...]) -> Iterator[Any]:
        if len(items) < len(SHORT_TUPLES):
            yield from items
            self.out += SHORT_TUPLES[len(items)]
        else:
            yield from self._marked(items, pickle.TUPLE)

    def _tuple(self, items: tuple[Any, ...], key: Any) -> Iterator[Any]:
        yield from self._items(items)
        # Do not memoize short tuples of numbers, or the output would depend on whether equal shapes are one object.
        if len(items) > LONGEST_REPEATED_TUPLE or not all(isinstance(item, int | float) for item in items):
            self._memoize(key)

    def _list(self, items: list[Any], key: Any) -> Iterator[Any]:
        self.out += pickle.EMPTY_LIST
        self._put(key)
        return self._fill(items, {})

    def _dict(self, entries: dict[Any, Any], key: Any) -> Iterator[Any]:
        self.out += pickle.EMPTY_DICT
        self._put(key)
        return self._fill([], entries)

    def _record(self, record: Record, key: Any) -> Iterator[Any]:
        maker, args, is_new = record.maker, record.args, record.is_new
        if record.kwargs:
            maker, args, is_new = Global("copyreg", "__newobj_ex__"), (maker, args, record.kwargs), False
        if record.name in FX_BUILDERS:
            # A GraphModule's hooks refer back to it, so it is built again while its attribute dict is half written.
            # As in torch's own pickle, each of the two calls needs a complete dict of its own.
            args = tuple(dict(arg) if isinstance(arg, dict) else arg for arg in args)
        yield maker
        yield from self._items(args) if isinstance(args, tuple) else [args]
        self.out += pickle.NEWOBJ if is_new else pickle.REDUCE
        # TorchScript's unpickler creates an object only at BUILD, so the object cannot be memoized earlier.
        memoize_after_state = self.for_archive and is_new
        if not memoize_after_state and not self._memoize(key):
            return
        yield from self._fill(record.items, record.entries)
        if memoize_after_state or record.state is not None:
            yield record.state
            self.out += pickle.BUILD
        if memoize_after_state:
            self._put(key)


WRITERS: dict[type, Callable[[_Pickler, Any, Any], Iterator[Any] | None]] = {
    str: _Pickler._text,
    Global: _Pickler._global,
    SavedStorage: _Pickler._storage,
    Record: _Pickler._record,
    tuple: _Pickler._tuple,
    list: _Pickler._list,
    dict: _Pickler._dict,
    **dict.fromkeys((bytes, bytearray, memoryview), _Pickler._bytes),
}


def _scalar(value: float | None) -> bytes:
    if value is None or isinstance(value, bool):
        return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
    if not isinstance(value, int):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -(2**31) <= value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    # TorchScript's unpickler wants exactly eight bytes.
    data = value.to_bytes(8 if -(2**63) <= value < 2**63 else value.bit_length() // 8 + 1, "little", signed=True)
    header = pickle.LONG1 + bytes([len(data)]) if len(data) < 256 else pickle.LONG4 + struct.pack("<i", len(data))
    return header + data
