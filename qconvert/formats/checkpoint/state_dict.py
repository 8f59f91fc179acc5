"""Reads a state dict from any torch release. Layers are recognized by their keys, since `_metadata` is often lost."""

import re
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

from qconvert.errors import BadFile, QconvertWarning, about, printable
from qconvert.formats.containers import states
from qconvert.formats.containers.decoder import Decoder, ForeignObject
from qconvert.formats.containers.records import mapping
from qconvert.model import (
    Convolution,
    Embedding,
    FloatInputLinear,
    HalfLinear,
    InputQuantizer,
    Linear,
    QuantizedArray,
    RecurrentCell,
)
from qconvert.model.arrays import require
from qconvert.model.checks import checked, checked_call
from qconvert.model.tree import join, layer_name

# DataParallel and torch.compile put these before every key.
WRAPPER_PREFIX = re.compile(r"(module\.|_orig_mod\.)*")
PACKED_LINEAR = "_packed_params._packed_params"
# A dynamic linear layer quantizes its input with reduce_range from this module version on.
REDUCE_RANGE_VERSION = 4
LINEAR_VERSION, RECURRENT_VERSION, BATCH_NORM_VERSION = 3, 2, 2
# In the state dict of a loaded model, this key marks a layer that came from torchao.
INPUT_QUANTIZER = "input_quantizer"

Entries = dict[str, Any]


def read_state_dict(saved: Any, decoder: Decoder) -> tuple[Entries, dict[str, int], str, dict[Any, Any]]:
    """Returns a `Model`'s flat attributes, its module versions, the prefix removed from the keys, and the leftovers.

    The leftovers are the records that a `Model` cannot hold: unknown objects, and entries whose key is not a string.
    """
    records = named_entries(saved)
    prefix = common_prefix(records)
    entries: Entries = {}
    foreign = {key: record for key, record in (mapping(saved) or {}).items() if key not in records}
    for key, record in records.items():
        name = _strip_wrappers(key, prefix)
        require(name not in entries, f"two of its keys are both {name} once wrapper prefixes are removed")
        try:
            entries[name] = decoder.decode(record, name)
        except ForeignObject:
            foreign[key] = record
    versions = module_versions(saved_metadata(saved))
    inside = {_strip_wrappers(key, prefix): number for key, number in versions.items() if f"{key}.".startswith(prefix)}
    return *gather_layers(entries, inside, decoder), prefix, foreign


def named_entries(saved: Any) -> Entries:
    """Returns a state dict's entries with string keys. Some libraries keep settings under tuples or numbers."""
    return {key: value for key, value in (mapping(saved) or {}).items() if isinstance(key, str)}


def decoded_entries(saved: Any, decoder: Decoder) -> Entries:
    """Decodes a state dict's entries, and skips those that hold an object of an unknown class."""
    entries = {}
    for name, value in named_entries(saved).items():
        with suppress(ForeignObject):
            entries[name] = decoder.decode(value, name)
    return entries


def saved_metadata(saved: Any) -> dict[Any, Any]:
    """Returns the state dict's `_metadata`, with module names that have the same wrapper prefix as its keys."""
    metadata = mapping((mapping(getattr(saved, "state", None)) or {}).get("_metadata")) or {}
    prefix = common_prefix(named_entries(saved))
    if any(f"{name}.".startswith(prefix) for name in metadata):
        return metadata
    # The keys were prefixed by hand and `_metadata` was not, so add the prefix here.
    return {join(prefix[:-1], str(name)): entry for name, entry in metadata.items()}


def module_versions(metadata: dict[Any, Any]) -> dict[str, int]:
    found = {name: (mapping(entry) or {}).get("version") for name, entry in metadata.items() if isinstance(name, str)}
    return {name: version for name, version in found.items() if type(version) is int}


def current_versions(attributes: Entries, saved: dict[str, int]) -> dict[str, int]:
    """Returns the module versions for current torch's keys. `load_state_dict` picks the keys to load by version."""
    versions = dict(saved)
    for key, value in attributes.items():
        name = layer_name(key)
        if isinstance(value, Linear | HalfLinear) and key.endswith(PACKED_LINEAR):
            guess = REDUCE_RANGE_VERSION if _has_default_qparams(attributes, name) else LINEAR_VERSION
            versions[name] = max(saved.get(name, guess), LINEAR_VERSION)
            versions[join(name, "_packed_params")] = LINEAR_VERSION
        elif isinstance(value, RecurrentCell):
            versions[key.rpartition("_all_weight_values")[0].rstrip(".")] = RECURRENT_VERSION
        elif key.endswith("num_batches_tracked"):
            versions.setdefault(key.rpartition(".")[0], BATCH_NORM_VERSION)
    return versions


def _has_default_qparams(attributes: Entries, name: str) -> bool:
    """Whether the output scale is 1 and the zero point 0, the unused defaults that a dynamic layer saves."""
    scale, zero_point = (attributes.get(join(name, part)) for part in ("scale", "zero_point"))
    return bool(np.all(scale == 1) and np.all(zero_point == 0))


class _LayerBuilder:
    """Each rule removes a named layer's entries from the state dict, and returns the layer's new key and the layer."""

    def __init__(self, entries: Entries, versions: dict[str, int], decoder: Decoder) -> None:
        self.entries, self.versions, self.upgrades = entries, versions, decoder.upgrades

    def take(self, name: str, key: str) -> Any:
        if join(name, key) not in self.entries:
            raise BadFile(f"its {key} is missing", "Save the whole state dict of the quantized model again.")
        return self.entries.pop(join(name, key))

    def take_linear(self, name: str, within: str) -> Linear | HalfLinear:
        return states.linear((self.take(name, join(within, "weight")), self.take(name, join(within, "bias"))))

    def packed_linear(self, name: str) -> tuple[str, Any]:
        state = self.take(name, PACKED_LINEAR)
        weight, bias, *block_shape = checked(state, tuple[Any, Any] | tuple[Any, Any, int, int], states.STATE)
        if not block_shape:
            return PACKED_LINEAR, states.linear((weight, bias))
        layer = states.sparse_linear((weight, bias, block_shape))
        layer.dynamic = join(name, "scale") not in self.entries
        return PACKED_LINEAR, layer

    def old_linear(self, name: str, within: str = "_packed_params") -> tuple[str, Any]:
        self.upgrades["linear layer under old keys"] += 1
        self.versions[name] = LINEAR_VERSION
        return PACKED_LINEAR, self.take_linear(name, within)

    def embedding(self, name: str) -> tuple[str, Any]:
        return "_packed_params._packed_weight", Embedding(self.take(name, "_packed_params._packed_weight"))

    def old_cell(self, name: str, index: str) -> tuple[str, Any]:
        self.upgrades["LSTM with a flat list of weights"] += 1
        first = int(index) // 2 * 2
        for at in (first, first + 1):
            self.versions.pop(join(name, f"_all_weight_values.{at}"), None)
        ih, hh = (self.take_linear(name, f"_all_weight_values.{at}") for at in (first, first + 1))
        return f"_all_weight_values.{first // 2}.param", RecurrentCell(ih, hh, reduce_range=False)

    def weight(self, name: str) -> tuple[str, Any]:
        weight = self.entries[join(name, "weight")]
        if not (isinstance(weight, QuantizedArray) and weight.values.dtype == np.int8 and weight.values.ndim > 1):
            return "weight", self.take(name, "weight")
        if join(name, INPUT_QUANTIZER) in self.entries:
            fields = checked(self.take(name, INPUT_QUANTIZER), dict[str, Any] | None, INPUT_QUANTIZER)
            quantizer = None if fields is None else checked_call(InputQuantizer, (), fields, INPUT_QUANTIZER)
            return "_packed_params", FloatInputLinear(self.take(name, "weight"), self.take(name, "bias"), quantizer)
        if weight.values.ndim == 2:
            return self.old_linear(name, within="")
        return "_packed_params", Convolution(self.take(name, "weight"), self.take(name, "bias"), None)


# The first rule whose pattern matches the end of a key applies.
KEY_RULES: list[tuple[re.Pattern[str], Callable[..., tuple[str, Any]]]] = [
    (re.compile(rf"(?:(.*)\.)?{ending}", re.DOTALL), rule)
    for ending, rule in (
        (r"_packed_params\._packed_params", _LayerBuilder.packed_linear),
        (r"_packed_params\.weight", _LayerBuilder.old_linear),
        (r"_packed_params\._packed_weight", _LayerBuilder.embedding),
        (r"_all_weight_values\.(\d{1,9})\.weight", _LayerBuilder.old_cell),
        ("weight", _LayerBuilder.weight),
    )
]


def gather_layers(entries: Entries, versions: dict[str, int], decoder: Decoder) -> tuple[Entries, dict[str, int]]:
    """Replace each layer's entries with one layer object. Also return the module versions for the new keys."""
    versions = dict(versions)
    builder = _LayerBuilder(dict(entries), versions, decoder)
    replaced: dict[str, tuple[str, Any]] = {}
    for key in entries:
        for pattern, rule in KEY_RULES:
            if key in builder.entries and (match := pattern.fullmatch(key)):
                name, *rest = match.groups("")
                with about(layer=name):
                    new_key, value = rule(builder, name, *rest)
                replaced[key] = join(name, new_key), value
                break
    # Drop each packed layer's saved dtype, which can be wrong. The weight's own dtype is used instead.
    kept = {key for key in builder.entries if not key.endswith("_packed_params.dtype")} | replaced.keys()
    attributes = dict(replaced.get(key) or (key, entries[key]) for key in entries if key in kept)
    _warn_of_lost_weights(attributes, versions)
    return attributes, current_versions(attributes, versions)


def common_prefix(keys: Collection[str]) -> str:
    prefix = min((match[0] for key in keys if (match := WRAPPER_PREFIX.match(key))), key=len, default="")
    return prefix if all(key.startswith(prefix) for key in keys) else ""


def _strip_wrappers(key: str, prefix: str) -> str:
    return f".{key}.".removeprefix(f".{prefix}".rstrip(".") if prefix else "").replace("._orig_mod.", ".")[1:-1]


def _warn_of_lost_weights(attributes: Entries, versions: dict[str, int]) -> None:
    for name in versions:
        if name.endswith("_all_weight_values") and f"{name}.0.param" not in attributes:
            message = f"the recurrent layer {name.rpartition('.')[0]} has no weights: torch 1.4 did not save them"
            warnings.warn(printable(message), QconvertWarning, stacklevel=1)
