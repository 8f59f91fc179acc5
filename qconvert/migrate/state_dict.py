"""Writes state dicts with current torch's keys, and the `_metadata` versions that tell torch which keys to expect."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qconvert.errors import Unsupported, about
from qconvert.formats.checkpoint.other_entries import restored
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.formats.checkpoint.state_dict import (
    PACKED_LINEAR,
    Entries,
    decoded_entries,
    gather_layers,
    module_versions,
    named_entries,
    saved_metadata,
)
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.encoder import Encoder
from qconvert.formats.containers.pickler import dumps
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record, mapping
from qconvert.formats.containers.states import USUAL_CONVOLUTION_VERSION
from qconvert.formats.containers.zip_writer import ZipContents, write_zip
from qconvert.migrate.flatten import flatten_program
from qconvert.migrate.report import MigrationReport
from qconvert.model import Convolution, Embedding, FloatInputLinear, HalfLinear, Linear, Model, Origin, SparseLinear
from qconvert.model.tree import join, layer_name
from qconvert.script.source import operator_name
from qconvert.script.values import Instance

BAG_LOOKUP = re.compile(r"quantized::embedding_bag_(byte|4bit)")  # its ninth argument is include_last_offset
TABLE_DTYPES = {8: "quint8", 4: "quint4x2", 2: "quint2x4"}


def write_checkpoint(model: Model, output: Path, conv_version: int = USUAL_CONVOLUTION_VERSION) -> MigrationReport:
    """Write a state dict for `torch.load` and `load_state_dict`, within the model's checkpoint if it has one."""
    model.require_converted()
    with about(file=model.path):
        weights = without_own_program(model)
        state_dict, report = new_state_dict(flatten_program(weights) if weights.program else weights, conv_version)
        checkpoint = restored(model.others, state_dict)
        state_dict.entries |= checkpoint.among_weights
        if checkpoint.attributes:
            report.not_kept.append("the pickled module's other attributes, which --to tensors gives")
        if model.trained:
            report.not_kept.append("the float weights and the observers of training, which --to tensors gives")
        members = {f"extra/{name}": data for name, data in model.extra_files.items()}
        has_byteorder = not (model.origin.is_before_2_1 or _ignores_last_offset(model))
        write_zip(output, ZipContents({"data": dumps(checkpoint.saved)}, members, has_byteorder=has_byteorder))
    return report


def _ignores_last_offset(model: Model) -> bool:
    """Whether a program has an EmbeddingBag, and none with `include_last_offset`, which old releases dropped."""
    calls = (call for source in (model.program.sources.values() if model.program else ()) for call in source.calls)
    lookups = [call for call in calls if BAG_LOOKUP.fullmatch(operator_name(call) or "")]
    if not lookups:
        return False
    traced = [getattr(argument, "value", None) for call in lookups for argument in call.args[8:]]
    scripted = [value for path, value in model.walk() if path.rpartition(".")[2] == "include_last_offset"]
    return not any(flag is True for flag in traced + scripted)


def new_state_dict(model: Model, conv_version: int) -> tuple[Record, MigrationReport]:
    """Encode a model that has no TorchScript program as a state dict."""
    encoder, prefix, unsaved = Encoder(conv_version), model.origin.prefix, set(model.origin.unsaved)
    entries = {
        prefix + key: record
        for name, value in model.root.attributes.items()
        if name not in unsaved
        for key, record in state_dict_entries(name, value, encoder)
    }
    metadata = {join(prefix[:-1], name): {"version": version} for name, version in model.versions.items()}
    saved = Record(ORDERED_DICT, (), entries=entries, state={"_metadata": Record(ORDERED_DICT, (), entries=metadata)})
    return saved, MigrationReport(convolution_states=encoder.convolutions)


def migrated_state_dict(saved: Any, decoder: Decoder, conv_version: int, report: MigrationReport) -> Record:
    """Update the layers' keys and `_metadata` in a saved state dict. Every other entry is kept as it was read."""
    records, metadata = named_entries(saved), saved_metadata(saved)
    values = dict.fromkeys(records) | decoded_entries(saved, decoder)  # an unknown object keeps its place, as None
    attributes, versions = gather_layers(values, module_versions(metadata), decoder)
    Model(Instance("", attributes), Origin("", ""))  # raises if invalid

    encoder = Encoder(conv_version, decoder.decoded.items())
    entries: Entries = {}
    for name, value in attributes.items():
        if name in records and value is values[name]:
            entries[name] = records[name]
        else:
            entries.update(state_dict_entries(name, value, encoder))
    entries |= {key: record for key, record in (mapping(saved) or {}).items() if key not in records}

    state = mapping(getattr(saved, "state", None))
    saved_versions = module_versions(mapping((state or {}).get("_metadata")) or {})
    # Torch treats a module without a version as version 1, which is current for most modules.
    report.changes["module version missing or old in _metadata"] += sum(
        version != saved_versions.get(name, 1) for name, version in versions.items()
    )
    removed = module_versions(metadata).keys() - versions.keys()
    metadata = {name: entry for name, entry in metadata.items() if name not in removed}
    for name, version in versions.items():
        metadata[name] = {**(mapping(metadata.get(name)) or {}), "version": version}
    # A plain dict cannot carry `_metadata`, so use an OrderedDict. Keep a class that already has attributes.
    kind = saved if state else ORDERED_DICT()
    state = {**(state or {}), "_metadata": Record(ORDERED_DICT, (), entries=metadata)}
    return Record(kind.maker, kind.args, kind.is_new, kind.kwargs, kind.items, entries, state)


def state_dict_entries(key: str, value: Any, encoder: Encoder) -> Iterator[tuple[str, Any]]:
    """Yields the state dict entries that current torch saves for one attribute of a module."""
    owner, _, name = key.rpartition(".")
    match value:
        case FloatInputLinear():
            raise Unsupported(
                "it comes from torchao or bitsandbytes, and no layer of stock torch treats its input in that way",
                "Use --to float for weights that the float architecture loads, or --to plain for the integers.",
                layer=layer_name(key),
            )
        case Convolution() if name == "_packed_params":
            yield join(owner, "weight"), encoder.encode(value.weight)
            yield join(owner, "bias"), encoder.encode(value.bias)
        case Linear() | HalfLinear() | SparseLinear() if key.endswith(PACKED_LINEAR):
            yield join(owner, "dtype"), Global("torch", "float16" if isinstance(value, HalfLinear) else "qint8")
            yield key, (*encoder.linear_state(value), *(value.block_shape if isinstance(value, SparseLinear) else ()))
        case Embedding() if name == "_packed_weight":
            yield join(owner, "dtype"), Global("torch", TABLE_DTYPES[value.weight.bits])
            yield key, encoder.encode(value.weight)
        case _:
            yield key, encoder.encode(value, key)
