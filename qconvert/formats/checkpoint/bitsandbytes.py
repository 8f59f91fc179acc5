"""Reads the layers of bitsandbytes' LLM.int8: an int8 `weight`, and in `SCB` the largest magnitude of each row."""

from collections.abc import Collection
from typing import Any

import numpy as np

from qconvert.errors import BadFile, Unsupported, about
from qconvert.formats.checkpoint.pickled_module import module_records, module_state
from qconvert.formats.containers.records import Record, mapping
from qconvert.formats.containers.torchao import as_floats
from qconvert.model import FloatInputLinear, QuantizedArray
from qconvert.model.arrays import require
from qconvert.model.checks import checked
from qconvert.model.tree import join

SCALES = "SCB"
# A `Model` keeps this key beside each of these layers. It shows that the weight is (out, in), even for a Conv1D.
WEIGHT_FORMAT = "weight_format"
FORMATS = ("row", "col32", "col_turing", "col_ampere")  # saved by name up to 0.43.0, and by number since
MOST_SHORT_ROWS = 0.05  # tiling leaves about a third of the rows without 127


def layer_names(keys: Collection[str]) -> list[str]:
    owners = (key.rpartition(".")[0] for key in keys if key.rpartition(".")[2] == SCALES)
    return [owner for owner in owners if join(owner, "weight") in keys or join(owner, WEIGHT_FORMAT) in keys]


def likely_conv1d(attributes: dict[str, Any]) -> list[str]:
    """The layers with the names that transformers gives to its Conv1D, whose float weight is (in, out)."""
    owners = (key.rpartition(".")[0] for key in attributes if key.endswith(f".{WEIGHT_FORMAT}"))
    return [name for name in owners if name.rpartition(".")[2] in ("c_attn", "q_attn", "c_proj", "c_fc")]


def pickled_scales(root: Record) -> dict[str, Any]:
    """A pickled layer's scales are an attribute of its weight before its first call, and of its `state` after it."""
    scales = {}
    for path, record in module_records(root):
        state = mapping(module_state(record)) or {}
        weight, calls = (mapping(state.get("_parameters")) or {}).get("weight"), getattr(state.get("state"), "state", 0)
        weights_own = weight.args[-1] if isinstance(weight, Record) and weight.args else None
        for attributes in (mapping(calls) or {}, mapping(weights_own) or {}):
            if isinstance(attributes.get(SCALES), Record) and not attributes.get("has_fp16_weights"):
                scales[join(path, SCALES)] = attributes[SCALES]
    return scales


def with_layers(attributes: dict[str, Any]) -> dict[str, Any]:
    """Puts a weight-only layer, without its bias, in the place of each weight that has scales."""
    attributes = dict(attributes)
    for name in layer_names(attributes):
        with about(layer=name):
            require(join(name, "weight") in attributes, "it has the scales of LLM.int8, but its weight is missing")
            _check_format(saved_format := attributes.get(join(name, WEIGHT_FORMAT)))
            layer = _layer(attributes[join(name, "weight")], attributes.pop(join(name, SCALES)), saved_format is None)
        attributes |= {join(name, "weight"): layer, join(name, WEIGHT_FORMAT): "row"}
    return attributes


def _check_format(saved: Any) -> None:
    saved = "row" if saved is None else saved
    is_number = isinstance(saved, np.ndarray) and saved.size == 1 and saved.dtype.kind in "iuf"
    saved = checked(saved.item() if is_number else saved, str | int | float, WEIGHT_FORMAT)
    name = dict[Any, str](enumerate(FORMATS)).get(saved, saved)
    if name not in FORMATS:
        raise Unsupported(f"its {WEIGHT_FORMAT} is the unknown {name!r:.40}", "Load it with the release that saved it.")
    if name != "row":
        raise Unsupported(
            f"bitsandbytes saved its int8 weight in the tiles of a GPU ({name}), which qconvert does not undo",
            "Load it on a GPU with bitsandbytes 0.44, and save it again before running it.",
        )


def _layer(weight: Any, scales: Any, may_be_tiled: bool) -> FloatInputLinear:
    if checked(weight, np.ndarray, "its weight").dtype != np.int8 or weight.ndim != 2:
        raise BadFile(
            f"it has the scales of LLM.int8, but its weight is {weight.dtype} with {weight.ndim} axes",
            "Save the state dict again, without changing its dtypes.",
        )
    largest = as_floats(scales, SCALES)
    require(weight.size, f"its weight has the shape {weight.shape}")
    require(largest.shape == weight.shape[:1], f"it is damaged: its {SCALES} does not have one value for each row")
    # transformers dropped a format that was saved by name. But a true row has 127 at its largest magnitude.
    if may_be_tiled and np.mean((weight.max(1) < 127) & (weight.min(1) > -127) & (largest != 0)) > MOST_SHORT_ROWS:
        raise Unsupported(
            f"it has no {WEIGHT_FORMAT}, and its rows do not reach 127, so they seem to be in the tiles of a GPU",
            "Quantize the float model again, and save it before running it.",
        )
    if (is_empty := largest == 0).any():  # a row of zeros has no scale, and its integers come from 0 / 0
        weight, largest = np.where(is_empty[:, None], np.int8(0), weight), np.where(is_empty, 127, largest)
    return FloatInputLinear(QuantizedArray(weight, largest / np.float32(127), np.zeros(len(weight), np.int64), 0), None)
