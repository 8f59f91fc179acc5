"""Finds the attributes of a model that a call has written, and puts their old values back."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qconvert.export.state.outside import Outside, Variables, is_the_users, slots_of
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.script.values import Instance, leaves
from qconvert.tensors import QTensor, storage_of, tensors_in, to_numpy
from qconvert.torch_compat import DispatchMode, buffers_of, children_of, parameters_of, schema_of

MISSING = object()
PLAIN_VALUES = bool | int | float | str
KEYED = (dict, Variables)


@dataclass(frozen=True)
class Attribute:
    """An attribute of a module or another object, or an item of one of its lists or dicts."""

    name: str  # such as decoder.cache[0]
    holder: Any = field(compare=False)
    key: Any = field(compare=False)
    is_outside: bool = False  # of the model, as a global is

    @property
    def value(self) -> Any:
        return _items(self.holder).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value

    def storages(self) -> list[int]:
        return [storage_of(tensor) for leaf in leaves(self.value) if (tensor := _plain_tensor(leaf)) is not None]

    def contents(self) -> list[Array]:
        """A copy of the numbers in the value."""
        found = [leaf if (tensor := _plain_tensor(leaf)) is None else to_numpy(tensor) for leaf in leaves(self.value)]
        return [np.array(each) for each in found if isinstance(each, np.ndarray | np.number | int | float)]


class Snapshot(DispatchMode):
    """A model's attributes at one moment. As a context manager, it also tracks in-place writes to their tensors.

    With a `method`, it holds the variables outside the model that this method's code can reach, too.
    """

    def __init__(self, model: CompiledModel, method: str | None = None) -> None:
        super().__init__()
        # Each list and dict, how its items are named, and whether it is outside the model.
        self._holders: list[tuple[Any, Callable[[Any], str], bool]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # each list, dict, set and NumPy array, with a copy
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor, and its `.data`, which may be reassigned
        self._overwritten: dict[int, tuple[Any, Any]] = {}  # each storage that was written, with a copy from before
        self._objects: dict[int, Any] = {}  # all others that were visited
        self._outside, self._is_outside = Outside(method) if method else None, False
        self._visit("", model.source.root)
        self._is_outside = True
        while self._outside and self._outside.found:
            self._visit_attributes(*self._outside.found.popleft())
        self._storages = {storage_of(data) for _, data in self._tensors.values()}

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(f"{name}[{index}]", item)
        elif (tensor := _plain_tensor(value)) is not None:
            self._tensors[id(tensor)] = tensor, tensor.data
        elif isinstance(value, set | np.ndarray):
            self._copies[id(value)] = value, value.copy()
        elif isinstance(value, list | dict | deque):
            self._visit_items(lambda key: f"{name}[{key!r}]", value)
        elif not isinstance(value, PLAIN_VALUES | None) and id(value) not in self._objects:
            self._objects[id(value)] = value
            if self._outside:
                self._outside.follow(value)
            is_searched = self._outside.covers if self._outside and self._is_outside else is_the_users
            for holder in _attribute_dicts(value, is_searched):
                self._visit_attributes(name, holder)

    def _visit_attributes(self, owner: str, holder: Any) -> None:
        self._visit_items(lambda key: f"{owner}.{key}".removeprefix("."), holder)

    def _visit_items(self, name_of: Callable[[Any], str], holder: Any) -> None:
        if id(holder) not in self._copies:
            self._copies[id(holder)] = holder, dict(_items(holder)) if isinstance(holder, KEYED) else list(holder)
            self._holders.append((holder, name_of, self._is_outside))
            for key, item in _items(holder).items():
                self._visit(name_of(key), item)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (schema := schema_of(func)) and schema.is_mutable:
            given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | (kwargs or {})
            written = [
                given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
            ]
            for tensor in tensors_in(written):
                if (key := storage_of(tensor)) in self._storages and key not in self._overwritten:
                    self._overwritten[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return func(*args, **kwargs or {})

    def attributes(self) -> dict[str, Attribute]:
        """All that the model had at the snapshot, by name."""
        found = (
            Attribute(name_of(key), holder, key, is_outside)
            for holder, name_of, is_outside in self._holders
            for key in _items(holder)
        )
        return {each.name: each for each in found}

    def holding(self, storages: Container[int]) -> list[str]:
        """The names of the attributes that are, or are tuples of, tensors in these storages."""
        return [
            name
            for name, each in self.attributes().items()
            if not isinstance(each.value, list | dict) and any(map(storages.__contains__, each.storages()))
        ]

    def is_overwritten(self, storage: int) -> bool:
        return storage in self._overwritten

    def has_new_data(self, attribute: Attribute) -> bool:
        """Whether the attribute is still the same tensor, but with another `.data`."""
        return id(attribute.value) in self._tensors and not _is_alias(*self._tensors[id(attribute.value)])

    def written(self) -> list[Attribute]:
        """The attributes that were assigned to or changed in place since the snapshot."""
        found = []
        for holder, name_of, is_outside in self._holders:
            old, new = _items(self._copies[id(holder)][1]), _items(holder)
            if isinstance(holder, KEYED) or len(old) == len(new):  # a resized list is reported as one attribute
                is_shifted = not isinstance(holder, KEYED) and _has_moved_items(old, new)
                for key in old | new:
                    was, now = old.get(key, MISSING), new.get(key, MISSING)
                    if is_shifted or not _is_alias(was, now) or self._is_modified(was):
                        found.append(Attribute(name_of(key), holder, key, is_outside))
        return found

    def _is_modified(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._is_modified, value))
        if (tensor := _plain_tensor(value)) is not None:
            _, data = self._tensors.get(id(tensor), (None, None))
            return not _is_alias(tensor, data) or storage_of(tensor) in self._overwritten
        if id(value) not in self._copies:
            return False
        _, before = self._copies[id(value)]
        if isinstance(value, np.ndarray):
            return value.tobytes() != before.tobytes()
        if isinstance(value, dict):
            return _items(value).keys() != before.keys()
        return value != before if isinstance(value, set) else len(value) != len(before)

    def restore(self) -> None:
        if not self.written():
            return
        for storage, before in self._overwritten.values():
            storage.copy_(before)
        self._overwritten.clear()
        for tensor, data in self._tensors.values():
            tensor.data = data
        for holder, before in self._copies.values():
            if isinstance(holder, Variables):
                holder.restore(before)
            elif not isinstance(holder, np.ndarray):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(before)
            elif holder.flags.writeable:
                holder[...] = before


def _has_moved_items(old: dict[int, Any], new: dict[int, Any]) -> bool:
    """As in a queue. One that was filled with a single object shows no change but at its end."""
    items = list(map(id, old.values()))
    is_repeated = len(set(items)) < len(items)
    return any(new[key] is not old[key] and (is_repeated or id(new[key]) in items) for key in old)


def _items(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Variables):
        return holder.read()
    if type(holder) is dict:
        return holder
    if isinstance(holder, dict):  # a subclass may redefine its methods, as to import each item when it is asked for
        return dict(OrderedDict.items(holder) if isinstance(holder, OrderedDict) else dict.items(holder))
    return dict(enumerate(holder))


def _attribute_dicts(value: Any, is_searched: Callable[[str], bool]) -> list[dict[str, Any] | Variables]:
    """The dicts that hold an object's attributes. Library objects, such as loggers and packed layers, are skipped."""
    if isinstance(value, Instance):
        return [value.attributes]
    if isinstance(value, nn.Module):
        return [buffers_of(value), parameters_of(value), children_of(value), vars(value)]
    if isinstance(value, type | ModuleType):
        return []
    if not (is_searched(type(value).__module__) or isinstance(value, SimpleNamespace | threading.local)):
        return []
    return [vars(value)] if hasattr(value, "__dict__") else [slots_of(value)]


def _plain_tensor(value: Any) -> Tensor | None:
    value = value.value if isinstance(value, QTensorSubclass) else value
    if isinstance(value, QTensor):
        return value.data
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def _is_alias(a: Any, b: Any) -> bool:
    """Whether assigning `b` in place of `a` changes nothing on any input, as in `self.table = self.table.to(x)`."""
    if a is b or (type(a) is type(b) and isinstance(a, PLAIN_VALUES) and a == b):
        return True
    if type(a) is type(b) is list and a and len(a) == len(b) and all(isinstance(each, Tensor) for each in a):
        return all(map(_is_alias, a, b))
    views = [_plain_tensor(each) for each in (a, b)]
    places = [(storage_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype) for x in views if x is not None]
    return len(places) == 2 and places[0] == places[1]
