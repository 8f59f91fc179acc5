"""Matches a file's keys to the names in a float class. They may differ by a prefix, and by wrappers on either side.

A name is a dotted path, of a module or of a tensor. The empty name is the root module's.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from qconvert.model.tree import join
from qconvert.runtime.submodules import is_within, parents
from qconvert.torch_compat import COMPILED_MODULE

WRAPPERS = ("module", COMPILED_MODULE)  # where DataParallel, QuantWrapper and torch.compile keep what they wrap
T = TypeVar("T")


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def unwrapping(*sides: Collection[str]) -> Callable[[str], str]:
    """Returns `unwrapped`, unless it would make two names of one side the same. Names then stay as they are."""
    return unwrapped if all(len(set(map(unwrapped, side))) == len(set(side)) for side in sides) else str


def owners(keys: Iterable[str]) -> set[str]:
    """The names of all the modules that hold these keys, directly or in a submodule."""
    return {owner for key in keys for owner in (*parents(key), "")}


def fitting_prefixes(keys: Collection[str], needed: Collection[str]) -> list[str]:
    """The file's modules under which every needed name is found, sorted. If the root is one, it is the only one."""
    modules = owners(keys)
    names = modules.union(keys)
    if names.issuperset(needed):
        return [""]
    return [prefix for prefix in sorted(modules) if all(join(prefix, name) in names for name in needed)]


def moved(table: Mapping[str, T], prefixes: Mapping[str, str]) -> dict[str, T]:
    """The entries under these prefixes, with each old prefix replaced by its new one. Other entries are left out."""
    return {
        join(new, key.removeprefix(old).removeprefix(".")): value
        for key, value in table.items()
        for old, new in prefixes.items()
        if is_within(key, old)
    }
