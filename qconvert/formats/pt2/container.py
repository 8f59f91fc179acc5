"""Finds the program and the tensors in a .pt2, in each of the layouts that `torch.export.save` has written.

Up to torch 2.7 the members are at the top of the zip file, and later they are in folders. Up to 2.8 the tensors are
in one checkpoint, and later each is a member of raw bytes, which a JSON file describes.
"""

import io
import json
from functools import cached_property
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, Unsupported, summary
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.files import head
from qconvert.formats.containers.records import Global, mapping
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer, ZipMembers, is_ignored_member, open_zip
from qconvert.model.arrays import Array, named_dtype
from qconvert.model.checks import checked, entry
from qconvert.script.values import DTYPE_NAMES

PROGRAM, SAMPLE_INPUTS, FORMAT = "models/model.json", "data/sample_inputs/model.pt", "archive_format"
FLAT_PROGRAM = "serialized_exported_program.json"
# The members of the flat layout, with the names that torch 2.8 gave them.
RENAMED = {
    FLAT_PROGRAM: PROGRAM,
    "serialized_state_dict.pt": "data/weights/model.pt",
    "serialized_constants.pt": "data/constants/model.pt",
    "serialized_example_inputs.pt": SAMPLE_INPUTS,
}
FOLDERS = ("weights", "constants")
IN_TORCH = "Run it in torch. If a newer torch does not load it, rewrite it with `qconvert migrate`."
# The schema's enums, by the names of their members in `torch`.
DTYPES = dict(enumerate(DTYPE_NAMES[:12], 1)) | {13: "bfloat16", 28: "uint16", 34: "uint32", 35: "uint64"}
del DTYPES[9]  # complex32, which NumPy lacks
STRIDED = 7
LAYOUTS = {STRIDED: "strided"}


def is_pt2(file: io.BufferedReader) -> bool:
    return head(file).startswith(b"PK") and _top_folder(open_zip(file).namelist()) is not None


def _top_folder(names: list[str]) -> str | None:
    """Returns a .pt2's top folder, or None for any other zip file, even one with a .pt2's members as extra files."""
    split = [name.rpartition("/") for name in names if not is_ignored_member(name)]
    marks = [(top + slash, name) for top, slash, name in split if name in (FORMAT, FLAT_PROGRAM, "data.pkl")]
    top, name = min(marks, key=lambda mark: len(mark[0]), default=("", "data.pkl"))
    return None if name == "data.pkl" else top


class Pt2Container(ZipMembers):
    """A .pt2. The keys of `members` are those of the newest layout, whichever layout the file has."""

    kind = "PT2 archive"

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self.is_flat = FLAT_PROGRAM in self.members
        if self.is_flat:
            self.members = {_todays_name(name): member for name, member in self.members.items()}
        if PROGRAM not in self.members:
            if any(name.startswith("data/aotinductor/") for name in self.members):
                remedy = "Give a .pt2 that torch.export.save wrote, or run this one in torch."
                raise Unsupported("it is an AOTInductor package, which holds machine code and no graph", remedy)
            raise BadFile(f"it has no {PROGRAM}, so it is damaged, or torch.export.save did not write it")
        if "byteorder" in self.members and self.read("byteorder") != b"little":
            raise Unsupported("it was written on a big-endian machine", "Run it in torch on such a machine.")
        self._decoder = Decoder()
        self._entries: dict[str, dict[str, Any]] = {}
        self._storages: dict[str, SavedStorage] = {}

    def _top_folder(self) -> str:
        return _top_folder(self.names) or ""

    @cached_property
    def program(self) -> dict[str, Any]:
        return self._json(PROGRAM)

    @property
    def schema(self) -> int:
        return entry(entry(self.program, "schema_version", dict), "major", int)

    def is_pickled(self, folder: str) -> bool:
        return f"data/{folder}/model.pt" in self.members

    def entries(self, folder: str) -> dict[str, Any]:
        """Maps each name to its record in the folder's checkpoint, or to the description of its raw tensor."""
        if folder not in self._entries:
            if self.is_pickled(folder):
                saved = mapping(self._unpickled(f"data/{folder}/model.pt"))
            else:
                saved = entry(self._json(config_of(folder)), "config")
            self._entries[folder] = checked(saved, dict[str, Any], f"the list of its {folder}")
        return self._entries[folder]

    def tensor(self, folder: str, name: str) -> Array:
        saved = entry(self.entries(folder), name)
        if not self.is_pickled(folder):
            member = tensor_member(folder, saved)
            if not entry(saved, "use_pickle", bool):
                return self._raw(member, entry(saved, "tensor_meta", dict))
            saved = self._unpickled(member)
        if not isinstance(array := self._decoder.decode(saved, name), np.ndarray):
            raise Unsupported(f"its {name} is not a plain tensor", "Run it in the torch that saved it.")
        return array

    def _json(self, name: str) -> dict[str, Any]:
        return checked(parsed(self.read(name, limits.PICKLE_BYTES), f"its member {name}"), dict, name)

    def _unpickled(self, member: str) -> Any:
        content: Any = io.BytesIO(self.read(member))
        return ZipContainer(content).unpickle() if content.getbuffer().nbytes else {}

    def _raw(self, member: str, meta: dict[str, Any]) -> Array:
        named(LAYOUTS, entry(meta, "layout"))
        made = SavedStorage(Global("torch", "UntypedStorage"), member, "cpu", 0, lambda: self.read(member))
        dtype = named_dtype(named(DTYPES, entry(meta, "dtype")))
        return self._decoder._view(self._storages.setdefault(member, made), *raw_layout(meta), dtype)


def tensor_member(folder: str, described: Any) -> str:
    return f"data/{folder}/{entry(checked(described, dict, 'a tensor'), 'path_name', str)}"


def raw_layout(meta: dict[str, Any]) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Returns a raw tensor's offset, shape and strides."""

    def number(size: Any) -> int:
        return entry(checked(size, dict, "a size"), "as_int", int)

    shape, strides = (tuple(map(number, entry(meta, key, list))) for key in ("sizes", "strides"))
    return number(entry(meta, "storage_offset")), shape, strides


def config_of(folder: str) -> str:
    return f"data/{folder}/model_{folder}_config.json"


def _todays_name(name: str) -> str:
    return name.replace("extra_files/", "extra/", 1) if name.startswith("extra_files/") else RENAMED.get(name, name)


def parsed(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"it is damaged: {what} is not JSON ({summary(error)})") from error


def named(names: dict[int, str], number: Any) -> str:
    if checked(number, int, "a dtype or a layout") not in names:
        raise Unsupported("it has a tensor of an uncommon dtype or layout", IN_TORCH)
    return names[number]
