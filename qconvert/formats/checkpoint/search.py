"""Finds the model in a saved file: a state dict or a pickled module, alone or nested in a checkpoint."""

import warnings
from collections import deque
from typing import Any

from qconvert import limits
from qconvert.errors import QconvertWarning, Unsupported, printable
from qconvert.formats.checkpoint import bitsandbytes, other_schemes
from qconvert.formats.checkpoint.other_entries import Checkpoint, kept_entries, label
from qconvert.formats.checkpoint.pickled_graph import with_own_program
from qconvert.formats.checkpoint.pickled_module import (
    PICKLED_MODULE,
    flatten_module,
    is_quantizing_graph,
    module_records,
    module_state,
    other_attributes,
    packed_objects,
)
from qconvert.formats.checkpoint.prepared import converted
from qconvert.formats.checkpoint.state_dict import common_prefix, named_entries, read_state_dict, saved_metadata
from qconvert.formats.containers import torchao, wrong_format
from qconvert.formats.containers.decoder import SCRIPT_OBJECTS, Decoder
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record, mapping, named_children
from qconvert.formats.containers.safetensors_file import PlainTensors
from qconvert.formats.containers.torch_files import Container
from qconvert.messages import listed
from qconvert.model import Model, Origin
from qconvert.model.tree import join, unused_name
from qconvert.script.values import Instance, leaves


def read_checkpoint(container: Container, key: str | None, whole: bool = False) -> Model:
    """Reads the model under `key`. With `whole`, the model also keeps the checkpoint's other entries."""
    everything = container.unpickle()
    if any(each.module.startswith("qconvert.") for each in container.vocabulary.globals):
        raise Unsupported(
            "it holds a model that qconvert.load returned, pickled by torch.save",
            "Open it with torch.load(path, weights_only=False) if you trust it, and write it with qconvert.save.",
        )
    key, saved = _choose(everything, key)
    decoder, is_module = Decoder(), module_state(saved) is not None
    origin = Origin(container.kind, PICKLED_MODULE if is_module else "checkpoint" if key else "state dict")
    origin.is_before_2_1 = container.is_before_2_1
    checkpoint = Checkpoint(everything, saved)
    if is_module:
        attributes, versions, origin.unsaved = flatten_module(saved, decoder)
        attributes |= {name: decoder.decode(each, name) for name, each in bitsandbytes.pickled_scales(saved).items()}
        checkpoint.attributes = other_attributes(saved, attributes) if whole else {}
    else:
        attributes, versions, origin.prefix, checkpoint.among_weights = read_state_dict(saved, decoder)
    attributes = bitsandbytes.with_layers(attributes)
    origin.key, origin.upgrades = key or None, dict(sorted((+decoder.upgrades).items()))
    if is_quantized(saved):
        model = Model(Instance("", torchao.with_biases(attributes)), origin, versions=versions)
    else:
        records = module_records(saved) if is_module else ()
        settings = {path: (mapping(module_state(each)) or {}) | {"__class__": each.name} for path, each in records}
        model = converted(Model(Instance("", {}), origin, versions=versions, trained=attributes), settings)
    model = with_own_program(model, saved, decoder)
    if whole:
        checkpoint.among_weights |= {} if is_module else _with_dtypes(saved, checkpoint.among_weights)
        model.others = kept_entries(checkpoint, key)
    elif checkpoint.among_weights:
        names = listed(map(label, checkpoint.among_weights), 5)
        message = f"these entries among its weights are not weights, and are ignored: {names}"
        warnings.warn(printable(message), QconvertWarning, stacklevel=1)
    return model


def _with_dtypes(saved: Any, foreign: dict[Any, Any]) -> dict[str, Any]:
    """Returns the entries that hold a dtype. A `Model` stores a dtype as a number, which would lose its type."""
    entries = {key: value for key, value in named_entries(saved).items() if key not in foreign}
    settings = {key: value for key, value in entries.items() if not key.endswith("_packed_params.dtype")}
    return {key: value for key, value in settings.items() if Global in map(type, leaves(value))}


def models_by_key(saved: Any) -> dict[str, Any]:
    """Finds every state dict and whole module among a checkpoint's records, by the dotted key that --key takes."""
    models: dict[str, Any] = {}
    pending, seen = deque([("", saved, 0)]), set()
    max_depth = limits.NESTING.value
    while pending:
        key, value, depth = pending.popleft()
        if id(value) in seen or not isinstance(value, dict | list | tuple | Record):
            continue
        seen.add(id(value))
        if depth > max_depth:
            raise limits.NESTING.error()
        is_module = module_state(value) is not None
        if is_module or any(map(is_saved_weight, named_entries(value).values())):
            models[unused_name(key, models)] = value
        if not is_module and not is_saved_weight(value):
            pending += [(join(key, str(name)), child, depth + 1) for name, child in named_children(value)]
    return models


def is_quantized(saved: Any) -> bool:
    """Whether this state dict or module is quantized, as opposed to float or only prepared with observers."""
    if name := library(saved):
        return name == "torchao" or other_scheme(saved) is None
    if isinstance(saved, PlainTensors):
        return False
    if module_state(saved) is not None:
        if is_quantizing_graph(saved):
            return True
        modules = (record for _, record in module_records(saved))
        modules = (module for module in modules if not module.name.endswith("FloatFunctional"))
        return any(".quantized." in module.name or packed_objects(module_state(module)) for module in modules)
    # A packed layer's dtype does not count, since it is dropped when the file is read.
    entries = {key: value for key, value in named_entries(saved).items() if not key.endswith("_packed_params.dtype")}
    if any("_packed_" in key or is_saved_weight(value, quantized=True) for key, value in entries.items()):
        return True
    has_observers = any(map(wrong_format.OBSERVER_KEY.search, entries))
    return not has_observers and any(key.endswith(".zero_point") for key in entries) and not other_scheme(saved)


def library(model: Any) -> str | None:
    """The library other than torch whose int8 layers qconvert finds in this state dict or module."""
    entries = model_entries(model)
    if any(map(torchao.is_weight, entries.values())):
        return "torchao"
    return "bitsandbytes" if bitsandbytes.layer_names(entries) else None


def other_scheme(model: Any) -> str | None:
    """Describes this model's integer weights that belong neither to torchao nor to LLM.int8."""
    entries = model_entries(model)
    known = {join(name, "weight") for name in bitsandbytes.layer_names(entries)}
    rest = {key: value for key, value in entries.items() if key not in known and not torchao.is_weight(value)}
    return other_schemes.other_scheme(rest, is_rest=len(rest) < len(entries))


def is_fake_quantized(saved: Any) -> bool:
    """Whether this state dict or module was prepared for training with fake quantization, in eager mode."""
    names = [f"{name}min_val" if name.endswith(".") else name for name in _names(saved)]
    is_graph = any(map(wrong_format.GRAPH_OBSERVER_KEY.search, names))
    return not is_graph and any(map(wrong_format.FAKE_QUANTIZE_KEY.search, names))


def quantized_models(saved: Any) -> dict[str, Any]:
    """Returns a checkpoint's quantized and fake-quantized models by key. Raises Unsupported if there is none."""
    models = models_by_key(saved)
    quantized = {key: model for key, model in models.items() if is_quantized(model) or is_fake_quantized(model)}
    if not models:
        raise Unsupported("it holds neither a state dict nor a module", "Give the file that holds the model.")
    if not quantized:
        scheme = next(filter(None, map(other_scheme, models.values())), None)
        entries = {join(key, name): x for key, model in models.items() for name, x in model_entries(model).items()}
        if scheme := scheme or other_schemes.bare_integers(entries):
            raise other_schemes.refusal(scheme)
        names = (name for model in models.values() for name in _names(model))
        raise wrong_format.unquantized(names, isinstance(saved, PlainTensors))
    return quantized


def _choose(saved: Any, key: str | None) -> tuple[str, Any]:
    models = quantized_models(saved)
    # A training checkpoint often holds the model twice. Prefer the converted one, where nothing has to be inferred.
    best = [name for name, model in models.items() if is_quantized(model)] or list(models)
    if key in models or (key is None and len(best) == 1):
        chosen = best[0] if key is None else key
        return chosen, models[chosen]
    for name, model in models.items():
        if key and (not name or key.startswith(f"{name}.")):
            part = _submodule(model, key[len(name) :].removeprefix("."))
            if is_quantized(part) or is_fake_quantized(part):
                return key, part
    cause = "it holds several quantized models" if key is None else f"it has no quantized model under the key {key!r}"
    raise Unsupported(cause, f"Choose one with --key: {listed(map(repr, models), 20)}.")


def model_entries(model: Any) -> dict[str, Any]:
    """The records of a state dict. For a module, those of its tensors, and the name of each class as a key."""
    if module_state(model) is None:
        return named_entries(model)
    entries = bitsandbytes.pickled_scales(model)
    for path, record in module_records(model):
        state = mapping(module_state(record)) or {}
        own = named_entries(state.get("_parameters")) | named_entries(state.get("_buffers")) | {record.name: None}
        entries |= {join(path, name): value for name, value in own.items()}
    return entries


def _submodule(model: Any, name: str) -> Any:
    """Returns the part of a pickled module or a state dict that is under `name`."""
    if module_state(model) is not None:
        return dict(module_records(model)).get(name)
    prefix = f"{common_prefix(named_entries(model))}{name}."
    entries, metadata = (
        {key[len(prefix) :]: value for key, value in named_entries(table).items() if f"{key}.".startswith(prefix)}
        for table in (model, saved_metadata(model))
    )
    if isinstance(model, PlainTensors):
        return PlainTensors(entries)
    return Record(ORDERED_DICT, (), entries=entries, state={"_metadata": metadata})


def _names(model: Any) -> list[str]:
    if module_state(model) is None:
        return list(named_entries(model))
    return [f"{path}." for path, _ in module_records(model)]


def is_saved_weight(value: Any, quantized: bool = False) -> bool:
    """Whether this is a tensor, a packed params object, or a linear layer's (weight, bias, ...) tuple."""
    first = value[0] if isinstance(value, tuple) and len(value) in (2, 4) and not quantized else value
    builders = ("torch._utils._rebuild_qtensor",) if quantized else ("torch._utils._rebuild", "torch._tensor._rebuild")
    return isinstance(first, Record) and first.name.startswith(builders + SCRIPT_OBJECTS)
