"""Finds the variables outside a model that its Python code can write: globals, closures, and class attributes.

They are found by following the names that the code mentions, from the method that is called. Of the installed
packages, only those that define a module of the model are searched.
"""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn

LIBRARIES = frozenset({*sys.stdlib_module_names, "qconvert", "torch", "numpy"})
INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def is_the_users(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] not in LIBRARIES


class Variables(MutableMapping[str, Any]):
    """Some variables of a module, a class or a closure, as a dict of those that have a value."""

    def __init__(
        self, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None], delete: Callable[[str], None]
    ) -> None:
        self.read, self._write, self._delete = read, write, delete

    def __getitem__(self, name: str) -> Any:
        return self.read()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._write(name, value)

    def __delitem__(self, name: str) -> None:
        self._delete(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(self.read())

    def restore(self, before: dict[str, Any]) -> None:
        """Touches only what has changed, since other code may use these variables, and some cannot be assigned."""
        now = self.read()
        for name in now.keys() - before.keys():
            del self[name]
        for name, value in before.items():
            if name not in now or now[name] is not value:
                self[name] = value


class Bound(dict[str, Any]):
    """A function's defaults, or what is bound to it. They may change in place, but assigning here has no effect."""


class Outside:
    """Give `follow` each object that the model holds. `found` then has more, whose values are to be followed too."""

    def __init__(self, method: str) -> None:
        self.found: deque[tuple[str, Variables | dict[str, Any]]] = deque()  # each with the name of its owner
        self._mentioned = {"forward", method}
        self._unmentioned: dict[str, list[Any]] = defaultdict(list)  # methods by name, which no code has called yet
        self._packages: set[str] = set()  # those that define the model's modules
        self._followed: dict[int, Any] = {}
        self._globals: dict[int, set[str]] = defaultdict(set)  # the names that were found, by the id of their dict

    def covers(self, module_name: Any) -> bool:
        """Whether the code of this Python module is searched."""
        if not is_the_users(module_name):
            return False
        file = getattr(sys.modules.get(module_name), "__file__", None) or ""
        return module_name.partition(".")[0] in self._packages or not INSTALLED.search(file)

    def follow(self, value: Any) -> None:
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            self.follow(type(value))
        if parts := _wrapped_by(value):
            self.found.append((getattr(value, "__qualname__", type(value).__name__), Bound(parts)))

    def _class(self, cls: type) -> None:
        if issubclass(cls, nn.Module):
            self._packages.add(cls.__module__.partition(".")[0])
        for base in cls.__bases__:
            self.follow(base)
        if not self.covers(cls.__module__):
            return
        attributes = Variables(partial(_class_attributes, cls), partial(setattr, cls), partial(delattr, cls))
        self.found.append((cls.__qualname__, attributes))
        for name, member in vars(cls).items():
            if _is_method(member) and (name in self._mentioned or _is_special(name)):
                self.follow(member)
            elif _is_method(member):
                self._unmentioned[name].append(member)

    def _function(self, function: FunctionType) -> None:
        if not self.covers(function.__globals__.get("__name__")):
            return
        defaults = Bound(defaults=function.__defaults__, keyword_defaults=function.__kwdefaults__)
        self.found += [(function.__qualname__, each) for each in (vars(function), _closure(function), defaults)]
        names = _names_in(function.__code__)
        self._module(function.__globals__, names, set())
        for name in names:
            if self.covers(name) and isinstance(module := sys.modules.get(name), ModuleType):  # an import inside it
                self._module(vars(module), names, set())
            self._mentioned.add(name)
            for method in self._unmentioned.pop(name, ()):
                self.follow(method)

    def _module(self, variables: dict[str, Any], names: Collection[str], seen: set[int]) -> None:
        """Those of its globals that have one of these names, and the same in the modules among them."""
        seen.add(id(variables))
        if new := [name for name in names if name not in self._globals[id(variables)]]:
            self._globals[id(variables)].update(new)
            chosen = Variables(partial(_chosen, variables, new), variables.__setitem__, variables.__delitem__)
            self.found.append((variables.get("__name__", ""), chosen))
        for value in _chosen(variables, names).values():
            if isinstance(value, ModuleType) and self.covers(value.__name__) and id(vars(value)) not in seen:
                self._module(vars(value), names, seen)


def slots_of(value: Any) -> Variables:
    """The attributes of an object that has `__slots__`."""
    members = (each for cls in type(value).__mro__ if "__slots__" in vars(cls) for each in vars(cls).values())
    names = [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]
    return Variables(
        lambda: {name: getattr(value, name) for name in names if hasattr(value, name)},
        partial(setattr, value),
        partial(delattr, value),
    )


def _wrapped_by(value: Any) -> dict[str, Any]:
    """What a decorator or a binding calls in the end."""
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, property):
        return {"getter": value.fget, "setter": value.fset}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    if callable(value) and not isinstance(value, type) and "__wrapped__" in getattr(value, "__dict__", ()):
        return {"function": value.__wrapped__}
    return {}


def _closure(function: FunctionType) -> Variables:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def read() -> dict[str, Any]:
        found = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
        return found

    return Variables(
        read,
        lambda name, value: setattr(cells[name], "cell_contents", value),
        lambda name: delattr(cells[name], "cell_contents"),
    )


def _class_attributes(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if not (_is_special(name) or _is_method(value))}


def _chosen(variables: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: variables[name] for name in names if name in variables}


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    """With its strings, which `getattr` may take, and with those of the functions that it defines."""
    strings = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return tuple(name for name in dict.fromkeys([*code.co_names, *strings, *inner]) if not _is_special(name))


def _is_method(value: Any) -> bool:
    return isinstance(value, FunctionType | property | staticmethod | classmethod)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
