"""Writes the zip file of `torch.save` and `torch.jit.save`. The same content gives the same bytes."""

import struct
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qconvert.errors import BadFile
from qconvert.formats.containers.files import replacing
from qconvert.formats.containers.pickler import Pickle
from qconvert.formats.containers.torch_files import is_ignored_member

# A fixed name. Torch names the top folder after the file, which would make the bytes depend on the file name.
TOP = "archive"
# The first archive version with type tags. Later versions change only the semantics of some operators.
USUAL_VERSION = 3
# Members start at multiples of this, as in torch's own files, so that `torch.load(mmap=True)` gets aligned tensors.
ALIGNMENT = 64
PADDING_FIELD, UNIX = b"FB", 3


@dataclass
class ZipContents:
    pickles: dict[str, Pickle]
    members: dict[str, bytes] = field(default_factory=dict)
    version: int = USUAL_VERSION
    # Torch writes this record from 2.1 on. Its absence is the only sign that a checkpoint's quantized EmbeddingBag
    # ignores include_last_offset, so a checkpoint that lacks it must not gain it.
    has_byteorder: bool = True


def write_zip(path: Path, contents: ZipContents, source: BinaryIO | None = None) -> None:
    """`source`, the file that the storages are read from, is closed before `path` is replaced, as Windows requires."""
    byteorder = {"byteorder": b"little"} if contents.has_byteorder else {}
    members = {**contents.members, **byteorder, "version": b"%d\n" % contents.version}
    for name in members:
        if is_ignored_member(name) or not name.isprintable():
            raise BadFile(f"{name!r} cannot be the name of a member of a zip file")
    with (
        replacing(path) as draft,
        source or nullcontext(),
        draft.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):

        def add(name: str, data: bytes | memoryview) -> None:
            member = zipfile.ZipInfo(f"{TOP}/{name}")
            member.create_system, member.file_size, member.CRC = UNIX, len(data), 0
            is_large = len(data) > zipfile.ZIP64_LIMIT // 2
            padding = -(file.tell() + len(member.FileHeader(is_large)) + 4) % ALIGNMENT
            member.extra = PADDING_FIELD + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=is_large) as stream:
                stream.write(data)

        for name, pickled in contents.pickles.items():
            add(f"{name}.pkl", pickled.data)
            for index, storage in enumerate(pickled.storages):
                add(f"{name}/{index}", storage.read().view(np.uint8).data)
        for name, data in members.items():
            add(name, data)
