"""Loads a file of float weights into the user's class, without executing anything in the file."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, Unsupported, summary
from qconvert.formats.float_checkpoint import read_state_dicts
from qconvert.matching import fitting_prefixes, moved
from qconvert.messages import listed
from qconvert.model.tree import join
from qconvert.runtime.tensors import storage_of, to_runtime
from qconvert.script.values import map_leaves

NO_WEIGHT = re.compile(r"activation_post_process|fake_quant|num_batches_tracked")
REMEDY = "Give the state dict of the float model that --model makes, from before it was fused or quantized."


def load_weights(module: nn.Module, path: Path) -> None:
    own = module.state_dict()
    choices = {
        join(key, prefix): moved(weights, {prefix: ""})
        for key, weights in read_state_dicts(path, REMEDY).items()
        for prefix in fitting_prefixes(weights, own) or [""]
    }
    missing = {key: _missing(weights, own) for key, weights in choices.items()}
    if not (fitting := [key for key in choices if not missing[key]]):
        fewest = min(missing.values(), key=len, default=list(own))
        raise BadInput(f"it lacks {listed(fewest)}", REMEDY)
    if len(fitting) > 1:
        raise Unsupported(f"it holds several float models: {listed(fitting)}", "Save the one that is meant alone.")
    weights = map_leaves(lambda leaf: to_runtime(leaf, torch.device("cpu")), choices[fitting[0]])
    try:
        unused = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        reason = summary(ValueError(str(error).partition("\n")[2] or error))  # the first line is a heading
        raise BadInput(f"it does not fit the float class ({reason})", REMEDY) from error
    if unused := [key for key in unused if not NO_WEIGHT.search(key)]:
        remedy = "Give the class that these weights are for. If they play no part in the result, save the rest alone."
        raise BadInput(f"the float class has no place for its {listed(unused)}", remedy)


def _missing(weights: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """A tied weight is missing only if all of its keys are, since safetensors keeps it under one of them."""
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    storages = {key: id(each) if nn.parameter.is_lazy(each) else storage_of(each) for key, each in tensors.items()}
    loaded = {storage for key, storage in storages.items() if key in weights}
    return [key for key, storage in storages.items() if storage not in loaded and "num_batches_tracked" not in key]
