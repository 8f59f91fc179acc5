"""Turns a checkpoint's other entries into JSON and arrays for an artifact, and back into pickle records.

An object of any class is stored as the calls that its pickle asks for. Those calls are never made.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, QconvertError
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.encoder import Encoder
from qconvert.formats.containers.files import SAFETENSORS_DTYPES, tensor_name
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record, as_bytes, check_keys
from qconvert.formats.containers.states import USUAL_CONVOLUTION_VERSION
from qconvert.formats.containers.torch_files import SavedStorage
from qconvert.model.arrays import Array, named_dtype, require
from qconvert.model.checks import checked, entry
from qconvert.model.tree import OtherEntries, join

PREFIX = "checkpoint/"  # the names of these tensors in an artifact start with this
# An array of up to this many bytes, such as an optimizer's step, is written in the JSON, like a number.
INLINE_BYTES = 64
LONGEST_INLINE_TEXT = 1024
PARTS = ("saved", "among_weights", "attributes")  # the fields of a `Checkpoint` that an artifact stores
RECORD_PARTS = {"args": tuple, "kwargs": dict, "items": list, "entries": dict, "state": Any}


@dataclass
class Checkpoint:
    """The pickle records of a file that holds more than a model."""

    saved: Any  # all that the file holds
    model: Any  # the record of the model within `saved`
    among_weights: dict[Any, Any] = field(default_factory=dict)  # the state dict's entries that a `Model` cannot hold
    attributes: dict[str, Any] = field(default_factory=dict)  # a pickled module's extra attributes, by path


def kept_entries(checkpoint: Checkpoint, key: str) -> OtherEntries | None:
    """Returns everything but the model under `key`, or None if the file holds nothing else."""
    if checkpoint.saved is checkpoint.model and not checkpoint.among_weights and not checkpoint.attributes:
        return None
    writer = _EntryWriter(checkpoint.model)
    try:
        others = OtherEntries({name: writer.value(getattr(checkpoint, name), "") for name in PARTS}, writer.tensors)
        restored(others, ORDERED_DICT())  # raises for a damaged pickle that could not be given back
    except QconvertError as error:
        error.cause = f"its other entries cannot be kept: {error.cause}"
        error.remedy += f" Or take the model alone with --key {key!r}, and keep this file."
        raise
    return others


def restored(others: OtherEntries | None, model: Record) -> Checkpoint:
    """Rebuilds the checkpoint's records, with `model` in the model's place."""
    if others is None:
        return Checkpoint(model, model)
    reader = _EntryReader(others.tensors, model)
    saved, among_weights, attributes = (reader.value(entry(others.described, name)) for name in PARTS)
    checked((among_weights, attributes), tuple[dict[Any, Any], dict[str, Any]], "the checkpoint")
    return Checkpoint(saved, model, among_weights, attributes)


class _EntryWriter:
    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, Decoder()
        self.tensors: dict[str, Array] = {}
        self._written: dict[int, tuple[Any, dict[str, Any]]] = {}  # keeps each value alive, so its id is not reused
        self._shared = 0
        self._values, self._depth = limits.Budget(limits.VALUES), limits.Budget(limits.NESTING)
        self._text = limits.Budget(limits.PICKLE_BYTES)

    def value(self, value: Any, path: str) -> Any:
        self._values.spend()
        match value:
            case None | bool():
                return value
            case int():
                return value if value.bit_length() <= 64 else {"int": self._counted(hex(value))}
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case str() if len(value) <= LONGEST_INLINE_TEXT:
                return self._counted(value)
            case Global():
                return {"global": [self._counted(value.module), self._counted(value.name)]}
            case _ if value is self.model:
                return {"model": True}
            case Record() if _is_plain_tensor(value):
                value = self.decoder.decode(value, path)  # tied tensors decode to one array
        if id(value) in self._written:
            return {"same": self._number(self._written[id(value)][1])}
        made: dict[str, Any] = {}
        if not isinstance(value, tuple):  # as in a pickle, a tuple can be referred to only once it is complete
            self._written[id(value)] = value, made
        self._depth.spend()
        made |= self._fields(value, path)
        self._depth.spend(-1)
        if isinstance(value, tuple) and not all(isinstance(item, int | float) for item in value):
            self._written[id(value)] = value, made
        return made

    def _counted(self, text: str) -> str:
        self._text.spend(len(text))
        return text

    def _number(self, made: dict[str, Any]) -> int:
        if "id" not in made:
            made["id"], self._shared = self._shared, self._shared + 1
        return made["id"]

    def _fields(self, value: Any, path: str) -> dict[str, Any]:
        if (content := as_bytes(value)) is not None:
            return {"bytearray" if isinstance(value, bytearray) else "bytes": self._bytes(content, path)}
        match value:
            case str():
                return {"text": self._bytes(value.encode(errors="surrogatepass"), path)}
            case np.ndarray():
                return {"tensor": self._array(value, path)}
            case SavedStorage():
                stored = self._array(value.read().view(np.uint8), path)
                return {"storage": stored, "class": self.value(value.kind, ""), "size": value.count}
            case list() | tuple():
                return {type(value).__name__: [self.value(item, join(path, str(at))) for at, item in enumerate(value)]}
            case dict():
                return {"dict": [[self.value(k, path), self.value(v, join(path, label(k)))] for k, v in value.items()]}
        fields = {"new" if value.is_new else "call": self.value(value.maker, path)}
        usual = Record(value.maker, ())
        parts = {name: getattr(value, name) for name in RECORD_PARTS if getattr(value, name) != getattr(usual, name)}
        return fields | {name: self.value(part, path) for name, part in parts.items()}

    def _bytes(self, content: bytes, path: str) -> str | dict[str, Any]:
        return self._array(np.frombuffer(content, np.uint8), path)

    def _array(self, array: Array, path: str) -> str | dict[str, Any]:
        if array.nbytes <= INLINE_BYTES:
            return {"dtype": array.dtype.name, "shape": list(array.shape), "hex": array.tobytes().hex()}
        name = tensor_name(self._counted(PREFIX + path), self.tensors)
        self.tensors[name] = np.asarray(array, order="C")
        return name


def label(key: Any) -> str:
    """Returns the part of a dotted path that stands for a dict's key."""
    if isinstance(key, tuple):
        return ".".join(map(label, key))
    if isinstance(key, int) and key.bit_length() > 64:  # `str` refuses an integer of thousands of digits
        key = hex(key)
    return str(key)[:LONGEST_INLINE_TEXT] if isinstance(key, str | int | float | Global | None) else "key"


def _is_plain_tensor(record: Record) -> bool:
    """Whether a dtype, shape and values describe this tensor fully. Others are stored as a call and a storage."""
    match record.name, record.args:
        case "torch._utils._rebuild_tensor_v2", (SavedStorage() as storage, _, _, _, False, _):
            return storage.dtype.name in SAFETENSORS_DTYPES.values()
    return False


class _EntryReader:
    def __init__(self, tensors: dict[str, Array], model: Record) -> None:
        self.tensors, self.model, self.encoder = tensors, model, Encoder(USUAL_CONVOLUTION_VERSION)
        self._shared: dict[int, Any] = {}
        self._depth = limits.Budget(limits.NESTING)
        # Many values could refer to one tensor, and each would be written again.
        self._bytes = limits.Budget(limits.VIEW_BYTES)
        self._bytes.spend(-sum(tensor.nbytes for tensor in tensors.values()))

    def value(self, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return checked(fields, bool | int | float | str | None, "a value of the checkpoint")
        if (simple := self._without_children(fields)) is not None:
            return self._noted(simple, fields)
        self._depth.spend()
        value = self._with_children(fields)
        self._depth.spend(-1)
        return value

    def _noted(self, value: Any, fields: dict[str, Any]) -> Any:
        if "id" in fields:
            self._shared[entry(fields, "id", int)] = value
        return value

    def _without_children(self, fields: dict[str, Any]) -> Any:
        match fields:
            case {"same": int(number)} if number in self._shared:
                return self._shared[number]
            case {"model": True}:
                return self.model
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"int": str(text)}:
                return _parsed(int, text, 16)
            case {"global": [str(module), str(name)]}:
                return Global(module, name)
            case {"tensor": stored}:
                return self.encoder.encode(self._array(stored))
            case {"bytes": stored}:
                return self._array(stored).tobytes()
            case {"bytearray": stored}:
                return bytearray(self._array(stored).tobytes())
            case {"text": stored}:
                return _parsed(str, self._array(stored).tobytes(), "utf-8", "surrogatepass")
            case {"storage": stored, "class": {"global": [str(module), str(name)]}, "size": int(count)} if count >= 0:
                content = np.ascontiguousarray(self._array(stored)).reshape(-1).view(np.uint8).data
                storage = SavedStorage(Global(module, name), "of the checkpoint", "cpu", count, lambda: content)
                storage.check_size(len(content))
                return storage
        return None

    def _with_children(self, fields: dict[str, Any]) -> Any:
        """A list, dict or record is registered before its children are read, since they may refer back to it."""
        match fields:
            case {"tuple": list(items)}:
                return self._noted(tuple(map(self.value, items)), fields)
            case {"list": list(items)}:
                (made := self._noted([], fields)).extend(map(self.value, items))
                return made
            case {"dict": list(pairs)}:
                made = self._noted({}, fields)
                for key, item in checked(pairs, list[tuple[Any, Any]], "a dict of the checkpoint"):
                    key = _checked_key(self.value(key))
                    made[key] = self.value(item)
                return made
            case {"new": maker} | {"call": maker}:
                record = self._noted(Record(Global("", ""), (), is_new="new" in fields), fields)
                record.maker = checked(self.value(maker), Global | Record, "a class of the checkpoint")
                for name in (name for name in RECORD_PARTS if name in fields):
                    setattr(record, name, checked(self.value(fields[name]), RECORD_PARTS[name], f"an object's {name}"))
                return record
        raise BadFile("the artifact's checkpoint holds a value of an unknown kind")

    def _array(self, stored: Any) -> Array:
        if isinstance(stored, str):
            self._bytes.spend((tensor := entry(self.tensors, stored)).nbytes)
            return tensor
        dtype = entry(checked(stored, dict, "an array of the checkpoint"), "dtype", str)
        require(dtype in SAFETENSORS_DTYPES.values(), "it is damaged: an array of its checkpoint has no known dtype")
        content = _parsed(bytes.fromhex, entry(stored, "hex", str))
        return _parsed(np.ndarray, entry(stored, "shape", list[int]), named_dtype(dtype), content)


def _checked_key(key: Any) -> Any:
    check_keys([key])
    _parsed(hash, key)
    return key


def _parsed(parse: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return parse(*arguments)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadFile("it is damaged: a value of its checkpoint is malformed") from error
