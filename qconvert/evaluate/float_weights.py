"""Loads a file of float weights into the user's class, without executing anything in the file."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, Unsupported, summary
from qconvert.formats.checkpoint import is_quantized, saved_models
from qconvert.formats.containers import open_container
from qconvert.formats.decoder import Decoder, ForeignObject
from qconvert.formats.files import is_safetensors, reading
from qconvert.formats.pickled_module import flatten_module, module_state
from qconvert.formats.state_dict import named_entries
from qconvert.formats.tensor_files import read_values
from qconvert.runtime.tensors import storage_of, to_runtime
from qconvert.script.values import map_leaves

MOST_LISTED = 5
NO_WEIGHT = re.compile(r"activation_post_process|fake_quant|num_batches_tracked")
REMEDY = "Give the state dict of the float model that --model makes, from before it was fused or quantized."


def is_torchscript(path: Path) -> bool:
    with reading(path) as file:
        return not is_safetensors(file) and open_container(file).is_archive


def load_weights(module: nn.Module, path: Path) -> None:
    own, found = module.state_dict(), _state_dicts(path)
    choices = {key: _without_prefix(weights, own) for key, weights in found.items()}
    missing = {key: _missing(weights, own) for key, weights in choices.items()}
    if not (fitting := [key for key in choices if not missing[key]]):
        raise BadInput(f"it lacks {_listed(min(missing.values(), key=len, default=list(own)))}", REMEDY)
    if len(fitting) > 1:
        raise Unsupported(f"it holds several float models: {_listed(fitting)}", "Save the one that is meant alone.")
    weights = map_leaves(lambda leaf: to_runtime(leaf, torch.device("cpu")), choices[fitting[0]])
    try:
        unused = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        reason = summary(ValueError(str(error).partition("\n")[2] or error))  # the first line is a heading
        raise BadInput(f"it does not fit the float class ({reason})", REMEDY) from error
    if unused := [key for key in unused if not NO_WEIGHT.search(key)]:
        remedy = "Give the class that these weights are for. If they play no part in the result, save the rest alone."
        raise BadInput(f"the float class has no place for its {_listed(unused)}", remedy)


def _state_dicts(path: Path) -> dict[str, dict[str, Any]]:
    """The float ones, by their keys in a checkpoint."""
    with reading(path) as file:
        if is_safetensors(file):
            return {"": read_values(path)}
        found, decoder = {}, Decoder()
        models = dict(saved_models(open_container(file).unpickle()))
        for key, saved in models.items():
            if is_quantized(saved):
                raise Unsupported("it is quantized", REMEDY)
            if module_state(saved) is not None:
                found[key] = flatten_module(saved, decoder)[0]
            else:
                found[key] = _decoded(named_entries(saved), decoder)
        return found


def _decoded(entries: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
    """A checkpoint may hold objects of any class beside its tensors."""
    found = {}
    for name, value in entries.items():
        with suppress(ForeignObject):
            found[name] = decoder.decode(value, name)
    return found


def _without_prefix(weights: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Takes off what a wrapper such as DataParallel put before every key."""
    first = next(iter(own), "")
    prefixes = [key.removesuffix(first) for key in weights if key.endswith(f".{first}")]
    complete = [prefix for prefix in prefixes if all(prefix + key in weights for key in own)]
    if first in weights or len(complete) != 1:
        return weights
    return {key.removeprefix(complete[0]): value for key, value in weights.items() if key.startswith(complete[0])}


def _missing(weights: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """safetensors keeps tied weights under one of their names."""
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    storages = {key: id(each) if nn.parameter.is_lazy(each) else storage_of(each) for key, each in tensors.items()}
    loaded = {storage for key, storage in storages.items() if key in weights}
    return [key for key, storage in storages.items() if storage not in loaded and "num_batches_tracked" not in key]


def _listed(names: list[str]) -> str:
    rest = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + f" and {rest} more" * (rest > 0)
