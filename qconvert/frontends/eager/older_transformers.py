"""Brings the keys that an older release of transformers wrote up to date, as its `from_pretrained` does."""

import importlib
import re
import sys
from dataclasses import replace
from functools import reduce
from typing import Any

from torch import nn

from qconvert.matching import owners
from qconvert.model import Model
from qconvert.model.tree import layer_name
from qconvert.script.values import Instance

# Older releases saved these buffers. Today's classes compute them from the config.
COMPUTED = re.compile(r"\.(attn|attention|crossattention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$|\.position_ids$")


def with_current_keys(model: Model, architecture: nn.Module) -> Model:
    """Returns the model as it is, unless the architecture is one of transformers' and has other names."""
    transformers = sys.modules.get("transformers")  # it is there if the architecture has imported it
    if transformers is None or not isinstance(architecture, transformers.PreTrainedModel):
        return model
    modules = dict(architecture.named_modules(remove_duplicate=False))

    def is_computed(key: str) -> bool:
        *owner, name = key.split(".")
        behind_prefixes = (modules.get(".".join(owner[start:])) for start in range(len(owner)))
        return bool(COMPUTED.search(key)) and not any(hasattr(each, name) for each in behind_prefixes)

    def strangers(keys: Any) -> int:
        return len(owners(key.partition("._packed_")[0] for key in keys) - modules.keys())

    saved, versions = {k: v for k, v in model.root.attributes.items() if not is_computed(k)}, model.versions
    if strangers(saved) and (renamings := _renamings(architecture, saved)):
        renamed = {_renamed(key, renamings): value for key, value in saved.items()}
        if len(renamed) == len(saved) and strangers(renamed) < strangers(saved):
            saved = renamed
            versions = {_renamed(f"{name}.weight", renamings).rpartition(".")[0]: v for name, v in versions.items()}
    return replace(model, root=Instance("", saved), versions=versions)


def _renamings(architecture: nn.Module, keys: Any) -> list[Any]:
    """There are none if transformers would also split, join or reorder one of the weights, which a name cannot do."""
    try:
        steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(architecture)
    except ImportError:  # before release 5
        return []
    renamings = [step for step in steps if type(step).__name__ in ("WeightRenaming", "PrefixChange")]
    weights = [f"{layer_name(key)}.weight" if layer_name(key) != key else key for key in keys]
    weights += [_renamed(key, renamings) for key in weights]
    is_converted = any(step.rename_source_key(key)[1] for step in steps if step not in renamings for key in weights)
    return [] if is_converted else renamings


def _renamed(key: str, renamings: list[Any]) -> str:
    return reduce(lambda name, step: str(step.rename_source_key(name)[0]), renamings, key)
