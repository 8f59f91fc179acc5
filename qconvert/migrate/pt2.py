"""Rewrites a .pt2 in today's layout and schema. Its graph is not translated, so it may hold any operator."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qconvert.errors import BadFile, Unsupported
from qconvert.formats.containers.records import Record
from qconvert.formats.containers.torch_files import VERSION_MEMBERS, SavedStorage
from qconvert.formats.containers.zip_writer import ZipContents
from qconvert.formats.pt2.container import (
    DTYPES,
    FOLDERS,
    FORMAT,
    PROGRAM,
    SAMPLE_INPUTS,
    STRIDED,
    Pt2Container,
    config_of,
)
from qconvert.formats.pt2.higher_order import in_todays_form, old_nodes
from qconvert.formats.pt2.program import NEWEST_SCHEMA, check_schema
from qconvert.migrate.report import MigrationReport
from qconvert.model.arrays import Array, contiguous_strides
from qconvert.model.checks import entry

RAW_NAMES = {"weights": "weight_{}", "constants": "tensor_{}"}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}
REWRITTEN = ("byteorder", *VERSION_MEMBERS)  # the zip writer makes these anew
NEEDS_IMPORT = "torch loads its quantized_decomposed operators only after `import torchao.quantization.pt2e`."


def migrate_pt2(container: Pt2Container) -> tuple[ZipContents, MigrationReport]:
    report, schema = MigrationReport(), container.schema
    check_schema(schema)
    pickled = [folder for folder in FOLDERS if container.is_pickled(folder)]
    replaced = {*REWRITTEN, *(f"data/{folder}/model.pt" for folder in pickled)}
    members = {name: container.read(name) for name in container.members if name not in replaced}
    if container.is_flat:
        report.changes["flat .pt2 archive"] += 1
        members = {SAMPLE_INPUTS: b""} | members | {FORMAT: b"pt2", "archive_version": b"0"}
    for folder in pickled:
        report.changes["tensors of a .pt2 as a checkpoint"] += 1
        members |= _raw_tensors(container, folder)
    program = container.program
    for node in (nodes := old_nodes(program)):
        report.changes["higher-order node with its output in the old form"] += 1
        node.update(in_todays_form(node))
    if schema < NEWEST_SCHEMA:
        report.changes[f"program of schema {schema}"] += 1
        program = _upgraded(program)
    if nodes or schema < NEWEST_SCHEMA:
        members[PROGRAM] = json.dumps(program).encode()
    if b"torch.ops.quantized_decomposed." in members[PROGRAM]:
        report.notes.append(NEEDS_IMPORT)
    return ZipContents({}, members), report


def _upgraded(program: dict[str, Any]) -> dict[str, Any]:
    """Schema 8 has no infinite bounds. The fields that it added have defaults."""
    ranges = {
        symbol: {end: None if isinstance(bound, float) else bound for end, bound in bounds.items()}
        for symbol, bounds in entry(program, "range_constraints", dict[str, dict[str, Any]]).items()
    }
    return program | {"range_constraints": ranges, "schema_version": {"major": NEWEST_SCHEMA, "minor": 1}}


class _Layout(NamedTuple):
    """Where a tensor lies in its storage. A graph's views hold only for the strides that it was traced with."""

    elements: Array
    offset: int
    strides: Sequence[int]
    device: str


def _raw_tensors(container: Pt2Container, folder: str) -> dict[str, bytes]:
    """Converts a folder's checkpoint to raw members and their JSON. Tensors that share a storage share a member."""
    members, config, files = {}, {}, dict[tuple[int, str], tuple[Array, str]]()
    for name, saved in container.entries(folder).items():
        array = container.tensor(folder, name)
        layout = _layout(saved, array)
        if (key := (id(layout.elements), array.dtype.name)) not in files:
            files[key] = layout.elements, RAW_NAMES[folder].format(len(files))
            members[f"data/{folder}/{files[key][1]}"] = layout.elements.tobytes()
        is_parameter = isinstance(saved, Record) and "_rebuild_parameter" in saved.name
        meta = _tensor_meta(name, array, layout, requires_grad=is_parameter and saved.args[1:2] == (True,))
        config[name] = {"path_name": files[key][1], "is_param": is_parameter, "use_pickle": False, "tensor_meta": meta}
    return members | {config_of(folder): json.dumps({"config": config}).encode()}


def _layout(saved: Any, array: Array) -> _Layout:
    tensor = saved.args[0] if isinstance(saved, Record) and "_rebuild_parameter" in saved.name else saved
    match tensor:
        case Record(args=(SavedStorage() as storage, offset, _, strides, *_)):
            if np.may_share_memory(array, storage.data):  # unless it is empty, or marked as negated or conjugated
                return _Layout(storage.data, offset, strides, storage.location)
            return _Layout(array, 0, contiguous_strides(array.shape), storage.location)
    return _Layout(array, 0, contiguous_strides(array.shape), "cpu")


def _tensor_meta(name: str, array: Array, layout: _Layout, requires_grad: bool) -> dict[str, Any]:
    if array.dtype.name not in DTYPE_CODES:
        raise Unsupported(f"its tensor {name} holds {array.dtype.name}", "Run it in the torch that saved it.")
    if not (device := re.fullmatch(r"(\w+)(?::([0-9]{1,9}))?", layout.device)):
        raise BadFile(f"it is damaged: its tensor {name} has no valid device")
    return {
        "dtype": DTYPE_CODES[array.dtype.name],
        "sizes": [{"as_int": size} for size in array.shape],
        "requires_grad": requires_grad,
        "device": {"type": device[1], "index": device[2] and int(device[2])},
        "strides": [{"as_int": stride} for stride in layout.strides],
        "storage_offset": {"as_int": layout.offset},
        "layout": STRIDED,
    }
