"""Examines a checkpoint or a `torch.package`. Only pickles and headers are read, and no storage."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from qconvert.errors import BadFile, QconvertError, Unsupported
from qconvert.formats.checkpoint.pickled_graph import with_own_program
from qconvert.formats.checkpoint.pickled_module import PICKLED_MODULE, flatten_module, module_state
from qconvert.formats.checkpoint.search import (
    is_fake_quantized,
    is_quantized,
    is_saved_weight,
    library,
    model_entries,
    models_by_key,
    other_scheme,
)
from qconvert.formats.containers import torchao
from qconvert.formats.containers.checkpoints import Shards, in_shard
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.package import Package
from qconvert.formats.containers.records import Global, Record, mapping
from qconvert.formats.containers.safetensors_file import PlainTensors, SafetensorsContainer
from qconvert.formats.containers.torch_files import Container, SavedStorage, StreamContainer, ZipContainer
from qconvert.formats.float_checkpoint import is_model
from qconvert.model import Model, Origin
from qconvert.model.arrays import Array, require
from qconvert.model.checks import fits
from qconvert.scan import weights_only
from qconvert.scan.commands import PACK, UNPACK_TENSORS
from qconvert.scan.findings import NEWEST_TORCH, Finding, NoModel, Status, unreadable
from qconvert.script.values import Instance

QUANTIZED_TENSOR = Global("torch._utils", "_rebuild_qtensor")


def examine_checkpoint(container: Container) -> Finding | NoModel:
    try:
        saved = container.unpickle()
        if isinstance(saved, PlainTensors):
            return _examine_plain_tensors(saved)
        _check_storages(container)
        models, obstacle = models_by_key(saved), _obstacle(container)
        if not models and (not container.storages or _is_data(saved)):
            return NoModel.STRANDED_DATA if obstacle else NoModel.DATA
        if isinstance(container, StreamContainer) and container.unread_bytes:
            reason = f"{obstacle}, and more follows the saved object. Save each object to a file of its own."
            return Finding(_kind(models), "stranded", reason)
        if obstacle:
            return _with_the_rest(_with_command(_kind(models), "stranded", obstacle, models), saved)
        if QUANTIZED_TENSOR in container.vocabulary.globals and any(map(is_quantized, models.values())):
            reason = "torch.load reads it, but its quantized dtypes are deprecated"
            return _with_the_rest(_with_command(_kind(models), "fine", reason, models), saved)
        return Finding(_kind(models), "fine", "torch.load reads it" + _other_scheme(models))
    except QconvertError as error:
        return unreadable(error, container.kind)


def examine_package(package: Package) -> Finding:
    if scripted := package.scripted_models():
        keys = list(scripted) if len(scripted) > 1 else [None]
        return Finding(package.kind, "stranded", f"{NEWEST_TORCH} loads no TorchScript, which it holds", PACK, keys)
    reason = "torch loads a package only by running code from it"
    saved = package.unpickle()
    return _with_the_rest(_with_command(package.kind, "stranded", reason, models_by_key(saved)), saved)


def _examine_plain_tensors(saved: PlainTensors) -> Finding:
    kind, reason = f"{library(saved) or ''} safetensors".lstrip(), "safetensors reads it"
    return Finding(kind, "fine", reason + (_other_scheme({"": saved}) or _refused_weights([saved])))


def _other_scheme(models: dict[str, Any]) -> str:
    scheme = next(filter(None, (other_scheme(each) for each in models.values() if not is_quantized(each))), None)
    return f". It holds {scheme}, which qconvert does not read" if scheme else ""


def _refused_weights(models: Iterable[Any]) -> str:
    try:
        decoder = _ShapeDecoder()
        for weight in filter(torchao.is_weight, (each for model in models for each in model_entries(model).values())):
            decoder.decode(weight)
    except Unsupported as error:
        return f". {error.cause} by qconvert"
    return ""


def _obstacle(container: Container) -> str | None:
    if isinstance(container, Shards):
        pickled = (part for part in container.parts.values() if not isinstance(part, SafetensorsContainer))
        return next(filter(None, map(_obstacle, pickled)), None)
    if not isinstance(container, ZipContainer):
        return "torch.load with weights_only=True refuses the format from before torch 1.6"
    if fault := container.zip_fault():
        return fault
    refused = weights_only.refused(container.vocabulary)
    if refused and refused.startswith("torchao."):
        return f"torch.load refuses {refused}, until torchao is imported"
    return refused and f"torch.load with weights_only=True refuses {refused}"


def _check_storages(container: Container) -> None:
    for path, part in container.parts.items() if isinstance(container, Shards) else ():
        with in_shard(path):
            _check_storages(part)
    if not isinstance(container, ZipContainer):
        return
    for storage in container.storages:
        if storage.count:
            require(storage.key in container.members, f"its member {storage.key} is missing")
            storage.check_size(container.members[storage.key].file_size)


def _is_data(saved: Any) -> bool:
    """Whether the file looks like a model's input or output: a tensor, or a sequence that holds no parameters."""
    if isinstance(saved, list | tuple):
        return not any(isinstance(item, Record) and "_rebuild_parameter" in item.name for item in saved)
    return isinstance(saved, SavedStorage) or is_saved_weight(saved)


def _kind(models: dict[str, Any]) -> str:
    form = (
        "checkpoint" if list(models) != [""] else "state dict" if module_state(models[""]) is None else PICKLED_MODULE
    )
    if name := next(filter(None, map(library, models.values())), None):
        return f"{name} {form}"
    return f"quantized {form}" if any(is_quantized(each) or other_scheme(each) for each in models.values()) else form


def _with_command(kind: str, status: Status, reason: str, models: dict[str, Any]) -> Finding:
    """Returns a finding that suggests `pack` for the quantized models, and `unpack` for the float ones."""
    quantized = [key for key, model in models.items() if is_quantized(model)]
    packable = quantized or [key for key, model in models.items() if is_fake_quantized(model)]
    floats = [key for key, model in models.items() if key not in packable and is_model(key, model)]
    if not packable:
        keys = [None] if "" in floats or not floats else floats
        return Finding(kind, status, reason + _other_scheme(models), UNPACK_TENSORS, keys)
    if refused := _refused_weights(models[key] for key in packable):
        return Finding(kind, status, reason + refused)
    # A quantized state dict may hold tuples of tensors, which must not count as separate float models.
    beside = [key for key in floats if key and not any(key.startswith(f"{each}." if each else "") for each in packable)]
    has_program = len(quantized) == 1 and _runs_by_itself(models[quantized[0]])
    return Finding(kind, status, reason, PACK, packable if len(packable) > 1 else [None], beside, has_program)


def _runs_by_itself(saved: Any) -> bool:
    """Whether this is a pickled module that needs no class."""
    if module_state(saved) is None or not saved.name.startswith("torch."):
        return False
    try:
        attributes, _, _ = flatten_module(saved, decoder := _ShapeDecoder())
        model = Model(Instance("", attributes), Origin("", PICKLED_MODULE))
        return with_own_program(model, saved, decoder).program is not None
    except QconvertError:  # such as a packed object whose settings are in a tensor
        return False


def _with_the_rest(found: Finding, saved: Any) -> Finding:
    """Adds a command that saves the whole file, if the commands with --key would leave some of its entries out."""
    if None in found.keys or set(mapping(saved) or [None]) <= {*found.keys, *found.float_keys}:
        return found
    return replace(found, float_keys=[*found.float_keys, None])


class _ShapeDecoder(Decoder):
    """Decodes dtypes and shapes without reading values. Floats become 1 and integers 0, which are valid qparams."""

    def _view(self, storage: SavedStorage, offset: int, shape: Any, strides: Any, dtype: Any = None) -> Array:
        is_valid = isinstance(storage, SavedStorage) and fits(shape, list[int]) and len(shape) < 32
        if not is_valid or not all(0 <= size <= storage.count for size in (*shape, prod(shape))):
            raise BadFile("it is damaged: a tensor's shape does not fit its storage")
        dtype = storage.dtype if dtype is None else dtype
        return np.broadcast_to(np.array("float" in dtype.name).astype(dtype), shape)
