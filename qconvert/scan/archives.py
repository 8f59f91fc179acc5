"""Looks for models within ordinary archives and compressed files, without extracting them."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from qconvert import limits
from qconvert.errors import BadFile
from qconvert.formats.containers import wrong_format
from qconvert.formats.containers.files import head
from qconvert.formats.containers.torch_files import STREAM_START, ZIP_ERRORS, open_member
from qconvert.scan import commands
from qconvert.scan.commands import Command
from qconvert.scan.findings import Examiner, Finding, NoModel, is_named_as_model, unread, unreadable

# Matches the first member's header in a zip file of torch, which pads members with an extra field named FB.
ZIP_OF_TORCH = rb"PK\x03\x04.{26}.{0,255}?(FB..ZZ|/data\.pkl|/data/weights/|serialized_exported_program)"
SAFETENSORS, TAR = rb'....\0\0\0\0\{[\s"}]', rb".{257}ustar"
ONNX = rb"\x08[\x01-\x20][\x12\x3a]"
MODEL_START = re.compile(
    b"|".join([ZIP_OF_TORCH, STREAM_START.pattern, SAFETENSORS, ONNX, rb"....(PTMF|ET\d\d|TFL3)|GGUF"]), re.DOTALL
)
START_BYTES = 512
PEEK_BYTES = 1 << 20  # a block of bzip2 must be whole to give any output
TAR_CHECKPOINT = {"pickle", "storages", "tensors"}


def _holding_model(kind: str, member: str, command: Command) -> Finding:
    return Finding(kind, "unreadable", f"it holds {member[:200]}, which must be extracted first", command)


def examine_ordinary_zip(archive: zipfile.ZipFile) -> Finding | NoModel:
    for member in archive.infolist():
        if is_named_as_model(member.filename):
            with suppress(BadFile, *ZIP_ERRORS):  # if the member cannot be opened, its name has to decide
                if not MODEL_START.match(open_member(archive, member).read(START_BYTES)):
                    continue
            return _holding_model("zip file", member.filename, commands.UNZIP)
    return NoModel.OTHER


def examine_tar(file: BufferedReader, path: Path) -> Finding | NoModel:
    names = set()
    for name, is_model in _tar_members(file):
        if is_model:
            return _holding_model("tar archive", name, commands.UNTAR)
        names |= {name} & TAR_CHECKPOINT
    if names == TAR_CHECKPOINT:
        reason = "torch.load with weights_only=True refuses the tar format of the first releases"
        return unread("tar checkpoint", reason, "torch.load(weights_only=False)")
    if is_named_as_model(path.name):
        return unreadable(wrong_format.foreign_file(head(file)), "tar archive", commands.UNTAR)
    return NoModel.OTHER


def _tar_members(file: IO[bytes]) -> Iterator[tuple[str, bool]]:
    """Yields each file's name, and whether it starts like a model. `tarfile.open` would read a header of any size."""
    size, position = file.seek(0, io.SEEK_END), 0
    for _ in range(limits.ZIP_MEMBERS.value):
        file.seek(min(position, size))
        try:
            member = tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "replace")
        except tarfile.HeaderError:
            return
        if member.isfile():
            yield member.name, MODEL_START.match(file.read(START_BYTES)) is not None
        position += tarfile.BLOCKSIZE * (1 + -(-max(member.size, 0) // tarfile.BLOCKSIZE))


def compressed(program: str, decompressor: Callable[[], Any] | None = None) -> Examiner:
    """Returns an examiner that decompresses just the start of a file, if it is given a `decompressor`."""

    def examine(file: BufferedReader, path: Path) -> Finding | NoModel:
        kind, start = f"{program} file", b""
        with suppress(OSError, EOFError, zlib.error, lzma.LZMAError):  # if that fails, the name has to decide
            start = decompressor().decompress(head(file, PEEK_BYTES), PEEK_BYTES) if decompressor else b""
        is_tar = re.match(TAR, start, re.DOTALL) is not None
        if is_tar and (inner := [name for name, is_model in _tar_members(io.BytesIO(start)) if is_model]):
            return _holding_model("tar archive", inner[0], commands.UNTAR)
        if MODEL_START.match(start) or is_named_as_model(path.name):
            command = commands.UNTAR if is_tar else commands.decompress(program)
            return Finding(kind, "unreadable", f"it is compressed with {program}, and must be extracted first", command)
        return NoModel.UNSEARCHED_ARCHIVE if not start or (is_tar and len(start) == PEEK_BYTES) else NoModel.OTHER

    return examine
