"""State dicts with today's keys, and the `_metadata` by which stock torch looks for them."""

from collections.abc import Iterator
from typing import Any

from qconvert.formats.decoder import Decoder, ForeignObject
from qconvert.formats.encoder import Encoder
from qconvert.formats.records import ORDERED_DICT, Global, Record, mapping
from qconvert.formats.state_dict import PACKED_LINEAR, Entries, gather_layers, module_versions, saved_metadata
from qconvert.migrate.report import Report
from qconvert.model import Convolution, Embedding, HalfLinear, Linear, Model, Origin, SparseLinear
from qconvert.model.tree import join
from qconvert.script.values import Instance

TABLE_DTYPES = {8: "quint8", 4: "quint4x2", 2: "quint2x4"}


def new_state_dict(model: Model, conv_version: int) -> tuple[Record, Report]:
    """Of a model without a program."""
    encoder, prefix, unsaved = Encoder(conv_version), model.origin.prefix, set(model.origin.unsaved)
    entries = {
        prefix + key: record
        for name, value in model.root.attributes.items()
        if name not in unsaved
        for key, record in _saved_as(name, value, encoder)
    }
    metadata = {join(prefix[:-1], name): {"version": version} for name, version in model.versions.items()}
    saved = Record(ORDERED_DICT, (), entries=entries, state={"_metadata": Record(ORDERED_DICT, (), entries=metadata)})
    return saved, Report(convolution_states=encoder.convolutions)


def migrated_state_dict(saved: Any, decoder: Decoder, conv_version: int, report: Report) -> Record:
    """Only the keys of layers and `_metadata` change. Every other entry keeps its record."""
    records, metadata = mapping(saved) or {}, saved_metadata(saved)
    values = {key: _decoded(record, key, decoder) for key, record in records.items()}
    attributes, versions = gather_layers(values, module_versions(metadata), decoder)
    Model(Instance("", attributes), Origin("", ""))  # which checks itself

    encoder = Encoder(conv_version, decoder.decoded.items())
    entries: Entries = {}
    for name, value in attributes.items():
        if name in records and value is values[name]:
            entries[name] = records[name]
        else:
            entries.update(_saved_as(name, value, encoder))

    state = mapping(getattr(saved, "state", None))
    as_torch_sees = module_versions(mapping((state or {}).get("_metadata")) or {})
    # To torch a module without a version is of the first, which is right for most.
    report.changes["module version missing or old in _metadata"] += sum(
        version != as_torch_sees.get(name, 1) for name, version in versions.items()
    )
    gone = module_versions(metadata).keys() - versions.keys()
    metadata = {name: entry for name, entry in metadata.items() if name not in gone}
    for name, version in versions.items():
        metadata[name] = {**(mapping(metadata.get(name)) or {}), "version": version}
    # A plain dict cannot have attributes. A class that has some is the user's, and stays.
    kind = saved if state else ORDERED_DICT()
    state = {**(state or {}), "_metadata": Record(ORDERED_DICT, (), entries=metadata)}
    return Record(kind.maker, kind.args, kind.is_new, kind.kwargs, kind.items, entries, state)


def _decoded(record: Any, key: str, decoder: Decoder) -> Any:
    try:
        return decoder.decode(record, key)
    except ForeignObject:
        return None


def _saved_as(key: str, value: Any, encoder: Encoder) -> Iterator[tuple[str, Any]]:
    """The entries that a module of today saves for one of its attributes."""
    owner, _, name = key.rpartition(".")
    match value:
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
