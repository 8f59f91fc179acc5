"""Detects whether batch norms were folded into a model's layers, as far as the file alone shows it."""

import re
from itertools import takewhile

from qconvert.formats.checkpoint.prepared import FOLDED_EPS
from qconvert.formats.checkpoint.state_dict import BATCH_NORM_VERSION
from qconvert.model import Convolution, Model
from qconvert.model.tree import join
from qconvert.script.values import Instance

NORM_NAME = re.compile(r"(.*_)?(bn|batch_?norm|norm)_?\d*", re.IGNORECASE)
# Fusing replaces a batch norm with an Identity. A trace by torch 1.4 calls every module without code a Module.
EMPTY_CLASSES = ("Identity", "Module")


def has_folded_norms(model: Model) -> bool:
    """Returns False when in doubt: FX removes fused batch norms, and a state dict keeps only their names."""
    if any(key.endswith(f".{FOLDED_EPS}") for key in model.root.attributes):
        return True
    biased = [name for name, layer in model.layers.items() if isinstance(layer, Convolution) and layer.bias is not None]
    parents = {name.rpartition(".")[0] for name in biased}
    if model.program:
        classes = {
            path: each.class_name.rpartition(".")[2] for path, each in model.walk() if isinstance(each, Instance)
        }
        empty = [path for path, name in classes.items() if name in EMPTY_CLASSES]
        if any(_has_spare_identity(name, classes) for name in biased):
            return True
    else:
        owners = {key.rpartition(".")[0] for key in model.root.attributes}
        empty = [
            name for name, version in model.versions.items() if version != BATCH_NORM_VERSION and name not in owners
        ]
    return any(parent in parents and NORM_NAME.fullmatch(key) for parent, _, key in (n.rpartition(".") for n in empty))


def _has_spare_identity(layer: str, classes: dict[str, str]) -> bool:
    """Whether more Identity modules follow a layer in a Sequential than its fused ReLU explains."""
    parent, _, key = layer.rpartition(".")
    if not re.fullmatch("[0-9]{1,9}", key):
        return False
    following = (classes.get(join(parent, str(int(key) + offset))) for offset in (1, 2))
    return len(list(takewhile(lambda name: name == "Identity", following))) > ("ReLU" in classes.get(layer, ""))
