"""Takes the tensors, NumPy arrays and plain values out of a checkpoint's records, each under its dotted path."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.formats.checkpoint.other_entries import label, restored
from qconvert.formats.checkpoint.pickled_module import flatten_module, module_state, other_attributes
from qconvert.formats.checkpoint.search import is_saved_weight
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.numpy_records import numpy_value
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record, as_bytes, mapping
from qconvert.formats.containers.torch_files import SavedStorage
from qconvert.model import Model
from qconvert.model.arrays import Array
from qconvert.model.tree import join, unused_name

VALUES_KEY = "values"  # a key in the metadata of a safetensors file
PLAIN = bool | int | float | str | Global | None


@dataclass
class FlatEntries:
    tensors: dict[str, Any] = field(default_factory=dict)  # arrays, quantized arrays and layers
    values: dict[str, Any] = field(default_factory=dict)  # numbers, strings and lists of them

    def add_tensor(self, path: str, tensor: Any) -> None:
        self.tensors[unused_name(path or "tensor", self.tensors)] = tensor

    @property
    def metadata(self) -> dict[str, str] | None:
        return {VALUES_KEY: json.dumps(self.values)} if self.values else None


def flat_entries(saved: Any, *, with_attributes: bool = True) -> FlatEntries:
    """Flattens a checkpoint. A module contributes its state dict, and if `with_attributes`, its other attributes."""
    flattener = _Flattener(with_attributes)
    pending, max_depth = [("", saved, 0)], limits.NESTING.value
    while pending:
        path, value, depth = pending.pop()
        if depth > max_depth:
            raise limits.NESTING.error()
        children = flattener.visit(path, value)
        pending += [(join(path, name), child, depth + 1) for name, child in reversed(children)]
    return flattener.flat


def flat_other_entries(model: Model) -> FlatEntries:
    """Returns the entries that the model's checkpoint held beside it."""
    checkpoint = restored(model.others, place := ORDERED_DICT())
    place.entries = checkpoint.among_weights | checkpoint.attributes
    return flat_entries(checkpoint.saved)


class _Flattener:
    def __init__(self, with_attributes: bool) -> None:
        self.with_attributes, self.flat, self.decoder = with_attributes, FlatEntries(), Decoder()
        self._seen: dict[int, Any] = {}  # keeps each value alive, so its id is not reused
        self._text, self._bytes = limits.Budget(limits.PICKLE_BYTES), limits.Budget(limits.VIEW_BYTES)
        self._arrays: dict[int, Any] = {}

    def visit(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Adds a tensor or a plain value to the result. For any other value, returns the children to visit next."""
        if id(value) in self._seen:
            return []
        if isinstance(value, Record) and is_saved_weight(value):  # a tied weight is given under each of its names
            self.flat.add_tensor(path, self.decoder.decode(value, path))
        elif (array := self._array(value)) is not None:
            self._add_array(path, array)
        elif isinstance(value, PLAIN):
            self._add_value(path, self._plain(value))
        elif isinstance(value, list | tuple) and all(isinstance(item, PLAIN) for item in value):
            self._add_value(path, list(map(self._plain, value)))
        else:
            self._seen[id(value)] = value
            return _children(value) if module_state(value) is None else self._module(path, value)
        return []

    def _module(self, path: str, module: Record) -> list[tuple[str, Any]]:
        attributes, _, unsaved = flatten_module(module, self.decoder)
        left_out = set(unsaved)
        for name, value in attributes.items():
            if name not in left_out:
                self.flat.add_tensor(join(path, name), value)
        return list(other_attributes(module, attributes).items()) if self.with_attributes else []

    def _array(self, value: Any) -> Any:
        """Decodes a NumPy value, a bare storage or bytes, or returns None. Each repeat counts against the limit."""
        if id(value) in self._arrays:
            self._bytes.spend(self._arrays[id(value)].nbytes)
            return self._arrays[id(value)]
        if isinstance(value, SavedStorage):
            array: Any = value.data
        elif (content := as_bytes(value)) is not None:
            array = np.frombuffer(content, np.uint8)
        elif not isinstance(value, Record) or (array := numpy_value(value)) is None:
            return None
        self._arrays[id(value)] = array
        return array

    def _add_array(self, path: str, array: Array | np.generic) -> None:
        if array.dtype.kind == "U":
            self._text.spend(array.nbytes)
            self._add_value(path, array.tolist() if array.size else [])
        elif isinstance(array, np.generic) and array.dtype.kind != "c":
            self._add_value(path, array.item())
        else:
            self.flat.add_tensor(path, np.asarray(array))

    def _add_value(self, path: str, value: Any) -> None:
        self._text.spend(len(path))
        self.flat.values[unused_name(path, self.flat.values)] = value

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Global):
            value = str(value)
        elif isinstance(value, int) and value.bit_length() > 64:  # other programs would round it
            value = hex(value)
        self._text.spend(len(value) if isinstance(value, str) else 1)
        return value


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(label(key), item) for key, item in value.items()]
    if not isinstance(value, Record):
        return [(str(index), item) for index, item in enumerate(value)]
    state = value.state if mapping(value.state) is None else dict(mapping(value.state) or {})
    if isinstance(state, dict):
        state.pop("_metadata", None)  # a state dict's module versions
    args = value.args[0] if len(value.args) == 1 else value.args  # a set's one argument is the list of its items
    parts = (args, value.kwargs, value.items, value.entries, state)
    return [("", part) for part in parts if part not in (None, (), [], {})]
