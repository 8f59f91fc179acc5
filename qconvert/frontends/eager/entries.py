"""Tracks which entries of a state dict the architecture uses, and reports those that are missing or do not fit."""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from qconvert.errors import QconvertError, about
from qconvert.formats.checkpoint.state_dict import BATCH_NORM_VERSION
from qconvert.matching import owners
from qconvert.messages import listed, warn
from qconvert.model import Model
from qconvert.model.arrays import require
from qconvert.model.tree import join, layer_name
from qconvert.script.values import map_leaves
from qconvert.tensors import to_runtime

MOST_LISTED = 20
# Old releases left observers in converted models. Their statistics do not affect results.
OBSERVED = re.compile(r"(^|\.)(observer|activation_post_process)\.(eps|histogram|(min|max)_vals?)$")
# Patterns of unexpected keys that show how the model was quantized, each with its remedy. The first match is used.
REMEDIES = {
    r"(^|_)(input_)?(scale|zero_point)_\d+$|^_packed_weight_\d+$": (
        "FX graph mode wrote this file, and its scales belong to a graph that the architecture lacks. "
        "Give the float class that was quantized, or the model saved whole or as TorchScript as the file."
    ),
    r"fake_quant": "A part of it was prepared for quantization but not converted. Convert it, and save it again.",
    r"(^|\.)zero_point$": (
        "Give the architecture that was quantized, with its QuantStub and FloatFunctional modules. "
        "Those of torchvision are in torchvision.models.quantization."
    ),
}


class Mismatch(QconvertError):
    """The state dict does not match the architecture."""

    usual_remedy = "Give the architecture that was quantized, built with the same arguments."


class Entries:
    def __init__(self, model: Model) -> None:
        self.values, self.versions = dict(model.root.attributes), model.versions
        self.origin, self._remedy = model.origin, ""
        self._used = {key for key in self.values if OBSERVED.search(key)}
        self._owners = owners(self.values)
        self._missing: list[str] = []
        self._misshapen: list[str] = []
        self._notes: dict[str, list[str]] = {}

    def holds(self, name: str, key: str = "") -> bool:
        """Whether module `name` has the entry `key`. Without a key, whether it has any entry."""
        return join(name, key) in self.values if key else name in self._owners

    def take(self, name: str, key: str, kind: Any = object) -> Any:
        """Returns an entry and marks it as used. Returns None if it is absent or not an instance of `kind`."""
        value = self.values.get(join(name, key))
        if value is None or not isinstance(value, kind):
            return None
        self._used.add(join(name, key))
        return value

    def ignore(self, name: str, *keys: str) -> None:
        """Marks these entries, and all that are nested under them, as used."""
        for key in (join(name, key) for key in keys):
            self._used.add(key)
            if key in self._owners:
                self._used.update(other for other in self.values if other.startswith(f"{key}."))

    def exchange(self, old: list[str], new: dict[str, Any]) -> None:
        for key in old:
            del self.values[key]
        self.values |= new
        self._owners |= owners(new)

    def note(self, what: str, name: str) -> None:
        """Records that `name` was changed or ignored. `check` reports all the notes in one warning."""
        self._notes.setdefault(what, []).append(name)

    def output(self, name: str) -> tuple[float, int] | None:
        """A module's output scale and zero point."""
        parts = [self.take(name, key, np.ndarray | float | int) for key in ("scale", "zero_point")]
        if all(part is None for part in parts):
            return None
        if any(part is None for part in parts):
            self.miss(join(name, "scale" if parts[0] is None else "zero_point"))
            return 1.0, 0
        with about(layer=name):
            require(all(np.size(part) == 1 for part in parts), "its output has several scales or zero points")
        scale, zero_point = (np.asarray(part).item() for part in parts)
        return float(scale), int(zero_point)

    def extra_state(self, name: str, module: nn.Module) -> dict[str, Any]:
        """Takes the entry for the module's `set_extra_state`. The dict is empty if its class has no such method."""
        if type(module).set_extra_state is nn.Module.set_extra_state:
            return {}
        if not self.holds(name, "_extra_state"):
            self.miss(join(name, "_extra_state"))
            return {}
        state = self.take(name, "_extra_state")
        return {"_extra_state": map_leaves(lambda leaf: to_runtime(leaf, torch.device("cpu")), state)}

    def has_folded(self, name: str, norm: nn.Module) -> bool:
        """Whether fusing replaced this batch norm with an Identity, which saves no keys and has another version."""
        return bool(norm.track_running_stats) and not self.holds(name) and self.versions.get(name) != BATCH_NORM_VERSION

    def miss(self, name: str, detail: str = "", remedy: str = "") -> None:
        self._missing.append((name or "the model itself") + f" ({detail})" * bool(detail))
        self._remedy = self._remedy or remedy

    def differ(self, name: str, saved: object, expected: object) -> None:
        self._misshapen.append(f"{name or 'the model itself'} ({saved} in the file, {expected} in the architecture)")

    def fits(self, name: str, saved: Sequence[int], expected: Sequence[int]) -> bool:
        if tuple(saved) != tuple(expected):
            self.differ(name, tuple(saved), tuple(expected))
        return tuple(saved) == tuple(expected)

    def are_alike(self, name: str, other: str) -> bool:
        """Whether the entries of two modules are equal."""
        first, second = (
            {key.removeprefix(owner): value for key, value in self.values.items() if key.startswith(f"{owner}.")}
            for owner in (name, other)
        )
        return _are_equal(first, second)

    def check(self) -> None:
        for key, value in self.values.items():
            if key not in self._used and _is_setting(key, value):
                self._used.add(key)
                self.note("ignored, as neither weights nor part of the architecture", key)
        unused = [key for key in self.values if key not in self._used]
        unexpected = [_shown(key) for key in unused]
        groups = {"missing from the file": self._missing, "unexpected": unexpected, "wrongly shaped": self._misshapen}
        if faults := [f"{title}: {listed(names, MOST_LISTED)}" for title, names in groups.items() if names]:
            packed = {layer_name(key) for key in unused if "_packed_" in key}
            clues = [key for key in unused if key.rpartition(".")[0] not in packed]
            remedies = (text for pattern, text in REMEDIES.items() if any(re.search(pattern, key) for key in clues))
            raise Mismatch(f"it does not fit the architecture; {'; '.join(faults)}", next(remedies, self._remedy))
        if self._notes:
            warn("", "; ".join(f"{what}: {listed(names, MOST_LISTED)}" for what, names in self._notes.items()))


def _is_setting(key: str, value: Any) -> bool:
    """Whether this is something like an epoch or a configuration, which a module would not have saved."""
    is_plain = isinstance(value, int | float | str | list | tuple | dict | None)
    return is_plain and key.rpartition(".")[2] not in ("scale", "zero_point", "_extra_state")


def _shown(key: str) -> str:
    """The name to report for a key. All keys of a quantized layer give the layer's name, so that it is listed once."""
    return layer_name(re.sub(r"\.(scale|zero_point|_all_weight_values\..*)$", "", key)) or key


def _are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return _are_equal(vars(a), vars(b)) if is_dataclass(a) else bool(a == b)
