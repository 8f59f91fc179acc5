"""Writes a model with a program as a TorchScript archive that stock torch opens."""

import ast
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from qconvert.formats.containers.encoder import Encoder
from qconvert.formats.containers.pickler import dumps
from qconvert.formats.containers.records import Global, Record
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer
from qconvert.formats.containers.zip_writer import USUAL_VERSION, ZipContents
from qconvert.formats.torchscript.archive import read_archive
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.migrate.module_states import module_states
from qconvert.migrate.repairs import repair
from qconvert.migrate.report import MigrationReport
from qconvert.model import Model, QuantizedArray
from qconvert.model.arrays import require
from qconvert.model.packing import packed_class
from qconvert.model.tree import join
from qconvert.script.annotations import has_type, parts
from qconvert.script.program import Program
from qconvert.script.source import printed
from qconvert.script.values import Device, EnumMember, Instance

NO_LOADER = "torch 2.16 loads no TorchScript, migrated or not. For it, use qconvert.load or qconvert export."
LIST_BUILDERS = {"int": "intlist", "float": "doublelist", "bool": "boollist", "Tensor": "tensorlist"}
PLAIN_TYPES = {bool: "bool", int: "int", float: "float", complex: "complex", str: "str", Device: "Device"}


def migrate_archive(container: ZipContainer, conv_version: int) -> tuple[ZipContents, MigrationReport]:
    model, decoder = read_archive(container)
    tensors = [(record, value) for record, value in decoder.decoded.items() if isinstance(value, np.ndarray)]
    contents, report = new_archive(model, conv_version, tensors)
    report.changes.update(model.origin.upgrades)
    report.count_convolutions(decoder, conv_version)
    report.changes["4-bit table that torch cannot unpickle"] += sum(
        isinstance(value, QuantizedArray) and value.bits < 8 and len(record.args[0].data) < prod(value.shape)
        for record, value in decoder.decoded.items()
        if record.name == "torch._utils._rebuild_qtensor"
    )
    return contents, report


def new_archive(
    model: Model, conv_version: int, originals: Iterable[tuple[Record, Any]] = ()
) -> tuple[ZipContents, MigrationReport]:
    assert model.program
    program, report = model.program, MigrationReport(repair(model), notes=[NO_LOADER])
    encoder = _ArchiveEncoder(program, module_states(model, report), conv_version, originals)
    constants = tuple(encoder.typed(value, None, f"CONSTANTS.c{index}") for index, value in enumerate(model.constants))
    pickles = {
        "data": dumps(encoder.encode(model.root), for_archive=True),
        "constants": dumps(constants, for_archive=True),
    }
    members = {f"code/{name.replace('.', '/')}.py": text.encode() for name, text in program.texts.items()}
    members |= {f"extra/{name}": data for name, data in model.extra_files.items()}
    report.changes[f"archive of version {program.version}"] += program.version < USUAL_VERSION
    report.convolution_states = encoder.convolutions
    report.note_devices(storage for pickled in pickles.values() for storage in pickled.storages)
    # Never lower the version: it selects the semantics of some operators.
    return ZipContents(pickles, members, max(program.version, USUAL_VERSION)), report


class _ArchiveEncoder(Encoder):
    """Encodes for `torch.jit.load`, which needs every list and dict tagged with its type."""

    def __init__(
        self, program: Program, states: dict[Instance, Any], conv_version: int, originals: Iterable[tuple[Record, Any]]
    ) -> None:
        super().__init__(conv_version, originals)
        self.program, self.states = program, states

    def typed(self, value: Any, annotation: ast.expr | None, path: str) -> Any:
        name, items = parts(annotation)
        if not isinstance(value, list | tuple | dict):
            return self.encode(value, path)
        if name in ("Optional", "Union"):
            fitting = (item for item in items if name == "Optional" or has_type(value, item, StateHost.is_tensor))
            return self.typed(value, next(fitting, None), path)
        if isinstance(value, tuple):
            declared = self.program.classes.get(name)
            types = [declared.attribute_type(field) for field in declared.declarations] if declared else items
            return tuple(
                self.typed(item, types[at] if at < len(types) else None, join(path, str(at)))
                for at, item in enumerate(value)
            )
        item_type = items[-1] if items else None
        if isinstance(value, dict):
            entries = {key: self.typed(item, item_type, join(path, str(key))) for key, item in value.items()}
            return _tagged(entries, printed(annotation) if annotation and items else _type_of(value))
        records = [self.typed(item, item_type, join(path, str(at))) for at, item in enumerate(value)]
        return _list(records, printed(item_type) if item_type else _common_type(value))

    def encode_object(self, value: Any, path: str) -> Record:
        if isinstance(value, EnumMember):
            bare_value: Any = value.value
            return Record(_class(self.program.class_named(value.class_name).name), bare_value)
        if not isinstance(value, Instance):
            return super().encode_object(value, path)
        declared = self.program.class_named(value.class_name)
        if value in self.states:
            state = self.typed(self.states[value], declared.methods["__setstate__"].args.args[1].annotation, path)
        else:
            for name in value.attributes.keys() - declared.declarations.keys():
                is_module = isinstance(value.attributes[name], Instance)
                require(not is_module, f"it is damaged: {declared.name} does not declare its submodule {name}")
            state = {
                name: self.typed(value.attributes.get(name), declared.attribute_type(name), join(path, name))
                for name in declared.declarations
            }
        return self.packed(declared.name, state)

    def packed(self, class_name: str, state: Any) -> Record:
        return Record(_class(class_name), (), is_new=True, state=state)

    def typed_list(self, item_type: str, items: Iterable[Any]) -> Any:
        return _list(super().typed_list(item_type, items), item_type)

    def storage(self, kind: str, array: QuantizedArray) -> SavedStorage:
        """Pad a 4-bit or 2-bit storage to one byte per value, which torch's loader requires but never reads."""
        storage, size = super().storage(kind, array), prod(array.shape)
        if array.bits == 8:
            return storage
        return SavedStorage(storage.kind, "", "cpu", size, lambda: bytes(storage.load()).ljust(size, b"\0"))


def _class(name: str) -> Global:
    module, _, name = name.rpartition(".")
    return Global(module, name)


def _list(records: list[Any], item_type: str) -> Record:
    if item_type in LIST_BUILDERS:
        return Global("torch.jit._pickle", f"build_{LIST_BUILDERS[item_type]}")(records)
    return _tagged(records, f"List[{item_type}]")


def _tagged(container: Any, type_name: str) -> Record:
    return Global("torch.jit._pickle", "restore_type_tag")(container, type_name)


def _type_of(value: Any) -> str:
    """Infer a TorchScript type from a value. Constants need this, since they have no declared type."""
    match value:
        case None:
            return "NoneType"
        case list():
            return f"List[{_common_type(value)}]"
        case dict():
            return f"Dict[{_common_type(value) if value else 'str'}, {_common_type(value.values())}]"
        case tuple():
            return f"Tuple[{', '.join(map(_type_of, value)) or '()'}]"
        case Instance() | EnumMember():
            return value.class_name
    return packed_class(value) or PLAIN_TYPES.get(type(value), "Tensor")


def _common_type(values: Iterable[Any]) -> str:
    names = sorted(set(map(_type_of, values))) or ["Tensor"]
    return names[0] if len(names) == 1 else f"Union[{', '.join(names)}]"
