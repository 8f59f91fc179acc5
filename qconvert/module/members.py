"""A loaded module's `_modules`, `_parameters` and `_buffers`, as live views of the TorchScript module."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from qconvert.errors import Unsupported
from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.script.values import Instance
from qconvert.torch_compat import children_of, unsaved_buffers_of

TABLES = ("parameters", "buffers", "modules")


@dataclass(eq=False, repr=False)
class Members(MutableMapping[str, Any]):
    """Stands in for one of the dicts that `named_modules`, `parameters` and their like read."""

    source: ScriptSource
    module: Instance
    table: str
    wrapped: Callable[[Any], Any]
    assign: Callable[[str, Any], bool]
    added: dict[str, Any] = field(default_factory=dict)  # by the caller, and unknown to the model's code
    _children: dict[str, Any] = field(default_factory=dict)  # keeps the submodules' wrappers alive

    def __iter__(self) -> Iterator[str]:
        return iter([*self.source.tree.member_names(self.module, self.table), *self.added])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in list(iter(self))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._member(name)

    def items(self) -> Any:
        return [(name, self._member(name)) for name in self]  # the inherited one would look for each name again

    def _member(self, name: str) -> Any:
        if name in self.added:
            return self.added[name]
        member = self.wrapped(self.source.member(self.module, name))
        if self.table == "modules":
            self._children[name] = member
        return member

    def __setitem__(self, name: str, value: Any) -> None:
        """A new member is kept in `added`, unless it is a container's child, which the program would have to run."""
        is_container = self.table == "modules" and self.source.tree.container_type(self.module)
        is_known = name not in self.added and (is_container or name in self)
        if not (is_known and self.assign(name, value)):
            self.added[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self.added:
            raise Unsupported(f"{name} cannot be removed from a loaded model", "Call the submodules that you need.")
        del self.added[name]


def added_names(loaded: nn.Module) -> set[str]:
    return {name for table in TABLES for name in vars(loaded)[f"_{table}"].added}


def added_members(loaded: nn.Module) -> nn.Module:
    """A plain module with what the caller added to a loaded one, for torch to save and load."""
    holder = nn.Module()
    vars(holder).update({f"_{table}": vars(loaded)[f"_{table}"].added for table in TABLES})
    unsaved_buffers_of(holder).update(unsaved_buffers_of(loaded))
    return holder


def with_additions(loaded: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module, from `loaded` down, to which the caller has added members, with the prefix of its keys."""
    if added := added_names(loaded):
        yield prefix, loaded
    for name, child in children_of(loaded).items():
        if child is not None and name not in added:
            yield from with_additions(child, f"{prefix}{name}.")
