"""Reads the tensors of a checkpoint that need not hold a quantized model, without running code from it."""

import re
from pathlib import Path
from typing import Any

from qconvert.errors import Unsupported
from qconvert.formats import artifact
from qconvert.formats.checkpoint.flat_entries import FlatEntries, flat_entries, flat_other_entries
from qconvert.formats.checkpoint.other_entries import restored
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.formats.checkpoint.pickled_module import flatten_module, module_state
from qconvert.formats.checkpoint.search import is_quantized, models_by_key, other_scheme
from qconvert.formats.checkpoint.state_dict import decoded_entries, named_entries
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.package import Package
from qconvert.formats.containers.records import ORDERED_DICT
from qconvert.formats.containers.shard_index import model_file
from qconvert.formats.containers.torch_files import Container
from qconvert.formats.reader import opened
from qconvert.messages import listed
from qconvert.model import Model
from qconvert.model.tree import join

NO_CHECKPOINT = "--to tensors is for a checkpoint, or its artifact, and this is neither"
PARAMETER_KEY = re.compile(r"(^|\.)(weight|bias)")
OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+(\.|$)")


def read_tensors(path: Path, key: str | None = None) -> FlatEntries:
    """Returns the tensors of the model under `key`, by their state dict names. Without a key, returns everything."""
    with opened(path) as container:
        if container is None:
            flat = _from_artifact(artifact.read(model_file(path)), key)
        elif checkpoint := _checkpoint(container):
            flat = _from_records(checkpoint.unpickle(), key)
        else:
            raise Unsupported(NO_CHECKPOINT, "Use --to plain.")
        if not flat.tensors:
            raise Unsupported("it holds no tensor", "Give the file that holds the model.")
        return flat


def read_state_dicts(path: Path, remedy: str) -> dict[str, dict[str, Any]]:
    """Returns a file's float state dicts by key. Unlike `read_tensors`, it does not flatten a module's extra state."""
    with opened(path) as container:
        if not (checkpoint := _checkpoint(container)):
            raise Unsupported("it is an artifact or a program, and not a float state dict", remedy)
        models, decoder = models_by_key(checkpoint.unpickle()), Decoder()
        if any(is_quantized(each) or other_scheme(each) for each in models.values()):
            raise Unsupported("it is quantized", remedy)
        return {
            key: decoded_entries(saved, decoder) if module_state(saved) is None else flatten_module(saved, decoder)[0]
            for key, saved in models.items()
        }


def is_torchscript(path: Path) -> bool:
    with opened(path) as container:
        return isinstance(container, Container) and container.is_archive


def _checkpoint(container: object) -> Container | None:
    """Returns None for a file that holds a program."""
    if isinstance(container, Package):
        return None if container.scripted_models() else container
    return container if isinstance(container, Container) and not container.is_archive else None


def _from_records(saved: Any, key: str | None) -> FlatEntries:
    if key is None:
        return flat_entries(saved)
    if key not in (models := models_by_key(saved)):
        keys = listed(map(repr, models), 20)
        raise Unsupported(f"it has no model under the key {key!r}", f"Leave out --key, or choose from: {keys}.")
    return flat_entries(models[key], with_attributes=False)


def _from_artifact(model: Model, key: str | None) -> FlatEntries:
    """Reads the same from an artifact. A model that was never converted gives its original float tensors."""
    model = without_own_program(model)
    if model.program and not model.others:
        raise Unsupported(NO_CHECKPOINT, "Use --to plain.")
    own_key, own = model.origin.key or "", model.trained or model.root.attributes
    if key == own_key:
        return FlatEntries(dict(own))
    if key is not None:
        return _from_records(restored(model.others, ORDERED_DICT()).saved, key)
    flat = flat_other_entries(model)
    for name, value in own.items():
        flat.add_tensor(join(own_key, model.origin.prefix + name), value)
    return flat


def is_model(key: str, saved: Any) -> bool:
    """Whether this dict of tensors is a model, and not an optimizer's state or a checkpoint that holds a loss."""
    if module_state(saved) is not None or any(map(PARAMETER_KEY.search, named_entries(saved))):
        return True
    return bool(key) and not OPTIMIZER_STATE.search(key)
