"""Puts the quantized layers back into `state_dict()`, also where the user's own `save_pretrained` calls it."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from qconvert.errors import Unsupported
from qconvert.formats.checkpoint.prepared import FOLDED_EPS, OUTPUT_DTYPE
from qconvert.frontends.eager.assembly import OBSERVERS
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.quantized_modules import QuantizedModule
from qconvert.frontends.eager.scope import CURRENT
from qconvert.frontends.state_dict import QuantizedWeight, are_equal, cannot_load, set_versions, torch_entries
from qconvert.model import Layer
from qconvert.runtime.submodules import parents
from qconvert.torch_compat import buffers_of, parameters_of


class SavedEntries:
    """One module's entries and versions as the file has them, with the hooks that save and load them."""

    def __init__(self, attributes: dict[str, Any], versions: dict[str, int]) -> None:
        self.attributes, self.versions = attributes, versions

    def register_on(self, module: nn.Module) -> None:
        module.register_state_dict_post_hook(self)
        module.register_load_state_dict_pre_hook(self.load)

    def _entries(self, module: nn.Module) -> dict[str, Any]:
        entries = torch_entries(self.attributes)
        for key, number in zip(("scale", "zero_point"), getattr(module, "output", None) or (), strict=False):
            if (
                isinstance(saved := entries.get(key), torch.Tensor) and saved.item() != number
            ):  # the caller has assigned it
                entries[key] = torch.full_like(saved, number, dtype=torch.float64 if key == "scale" else None)
        return entries

    def __call__(self, module: nn.Module, destination: Any, prefix: str, metadata: Any) -> None:
        if scope := CURRENT.get():
            scope.has_read_state_dict = True
        for key, value in self._entries(module).items():
            if prefix + key not in destination or isinstance(value, QuantizedWeight):  # a buffer may have changed
                destination[prefix + key] = value
        set_versions(destination, prefix, self.versions)

    def load(
        self, module: nn.Module, given: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        """Accepts only quantized entries that equal the present ones. Torch loads the float parameters and buffers."""
        held = parameters_of(module) | buffers_of(module)
        for name, value in self._entries(module).items():
            key = prefix + name
            if held.get(name) is not None and not isinstance(value, QuantizedWeight):
                continue
            if key not in given:
                missing.append(key)
            elif not are_equal(given.pop(key), value):
                raise Unsupported(*cannot_load(key))
            if held.get(name) is not None:  # the integers of a PReLU's weight
                given[key] = held[name]


def keep_entries(root: nn.Module, entries: Entries) -> None:
    """Gives each quantized module the entries that are under its name."""
    names = {module.saved_name for module in root.modules() if isinstance(module, QuantizedModule)}
    values = {key: value for key, value in entries.values.items() if _is_worth_saving(key, value)}
    attributes, versions = _by_owner(values, names), _by_owner(entries.versions, names, with_owner=True)
    for module in root.modules():
        if isinstance(module, QuantizedModule):
            own = attributes[module.saved_name]
        else:  # the result of convert_fx holds packed weights itself
            own = {key: value for key, value in vars(module).items() if isinstance(value, Layer)}
        if own:
            own_versions = versions[module.saved_name] if isinstance(module, QuantizedModule) else {}
            SavedEntries(own, own_versions).register_on(module)


def _is_worth_saving(key: str, value: Any) -> bool:
    """Entries that observers left are dropped, except for a qint8 dtype, which a reader would not assume."""
    if f".{key}".endswith(f".{OUTPUT_DTYPE}"):
        return value == "qint8"
    return not f".{key}".endswith(f".{FOLDED_EPS}") and set(key.split(".")[:-1]).isdisjoint(OBSERVERS)


def _by_owner(table: dict[str, Any], owners: set[str], with_owner: bool = False) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in table.items():
        owner = next((name for name in (*[key] * with_owner, *parents(key), "") if name in owners), None)
        if owner is not None:
            found[owner][key.removeprefix(owner).removeprefix(".")] = value
    return found
