"""Opens input files, and writes output files atomically."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOBase
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import numpy as np

from qconvert.errors import BadFile, QconvertError, Unsupported, about, summary
from qconvert.formats.containers import shard_index
from qconvert.model.arrays import Array
from qconvert.model.tree import unused_name

# The safetensors dtypes that NumPy can load, with NumPy's names for them.
SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
}
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"  # in a Hugging Face model's folder
PRODUCER = b"qconvert"  # `export` puts this mark in the files that it writes for other runtimes
LARGEST_HEADER = 100_000_000  # safetensors reads no more
LARGEST_METADATA = 90_000_000  # the header also lists the tensors


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    """Open a file for reading. Any QconvertError raised in the block gets the file's name."""
    with about(file=path):
        try:
            if path.exists() and not path.is_file():
                raise BadFile("it is not a regular file", "Give the path of one file.")
            with path.open("rb") as file:
                yield file
        except OSError as error:
            raise BadFile(f"it cannot be read ({error.strerror})", "Check its path and permissions.") from error


def name_of(stream: IO[bytes]) -> str:
    """Returns the name by which messages refer to a file object."""
    name = getattr(stream, "name", None)
    return name if isinstance(name, str) and name else f"<{type(stream).__name__}>"


def remaining_bytes(stream: IO[bytes]) -> bytes:
    """Reads from the current position to the end, as `torch.jit.load` does. The stream need not be seekable."""
    remedy = 'Give a path, or a file object such as open(path, "rb") or io.BytesIO(content).'
    if not hasattr(stream, "read"):
        raise BadFile("it is neither a path nor a file object", remedy)
    if isinstance(stream, TextIOBase):
        raise BadFile("it is open in text mode", remedy)
    try:
        content = stream.read()
    except (OSError, ValueError, EOFError) as error:
        raise BadFile(f"it cannot be read ({summary(error)})", remedy) from error
    if not isinstance(content, bytes | bytearray | memoryview):
        raise BadFile("reading it gives no bytes", remedy)
    if not content:
        raise BadFile("it is empty, or is at its end", "After writing to a file object, call seek(0).")
    return bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and on success rename it to `path`. Other files written to its folder are moved too."""
    try:
        target = Path(os.path.realpath(path))  # `resolve` raises RuntimeError for a loop of links
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        if target.exists() and (shard_index.is_index(path) or shard_index.Indexes().naming(path)):
            with about(file=path):
                raise QconvertError("it is part of a model in shards, and would be lost", "Choose another output.")
        if target.exists() and path.name in (CONFIG, GENERATION_CONFIG):
            with about(file=path):
                raise QconvertError("it describes a Hugging Face model, and would be lost", "Choose another output.")
        # With TemporaryDirectory, a signal during creation or cleanup would leave the folder behind.
        folder = target.with_name(f".qconvert-{uuid4().hex[:12]}")
        try:
            folder.mkdir(0o700)
            draft = folder / target.name
            yield draft
            if target.exists():
                # Flush before renaming, or a power failure could lose both the old file and the new one.
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
                shutil.copymode(target, draft)
            for written in sorted(folder.iterdir(), key=draft.__eq__):
                written.replace(target.with_name(written.name))
            shutil.rmtree(folder, ignore_errors=True)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except OSError as error:
        with about(file=path):
            raise QconvertError(
                f"it cannot be written ({getattr(error, 'strerror', None) or summary(error)})",
                "Check the folder, its permissions and the free space.",
            ) from error


def is_same_file(first: Path, second: Path) -> bool:
    """Like `Path.samefile`, but False if either path is missing or invalid."""
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def head(file: BufferedReader, size: int = 512) -> bytes:
    file.seek(0)
    start = file.read(size)
    file.seek(0)
    return start


def is_safetensors(file: BufferedReader) -> bool:
    """A safetensors file starts with the length of its JSON header in eight little-endian bytes, then `{`."""
    return head(file)[4:9] == b"\0\0\0\0{"


def safetensors_header(file: BufferedReader) -> bytes:
    """The header's JSON, or as much of it as the file has."""
    return head(file, 8 + min(int.from_bytes(head(file, 8), "little"), LARGEST_HEADER))[8:]


def in_natural_order(values: dict[str, Any]) -> dict[str, Any]:
    """Sorts by name, with `x2` before `x10`."""
    padded = {name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in values}
    return {name: values[name] for name in sorted(values, key=padded.__getitem__)}


def tensor_name(name: str, taken: dict[str, Array]) -> str:
    """Adjust `name` so that safetensors accepts it and it is not in `taken`."""
    return unused_name(name.encode(errors="backslashreplace").decode().replace("__metadata__", "_"), taken)


def write_safetensors(tensors: dict[str, Array], path: Path, metadata: dict[str, str] | None = None) -> None:
    import safetensors.numpy

    if (size := len(json.dumps(metadata))) > LARGEST_METADATA:
        cause = (
            f"its plain values and its program take {size:,} bytes, which the header of a safetensors file cannot hold"
        )
        raise Unsupported(cause, "Take a checkpoint's model alone with --key, and keep the checkpoint.")
    # safetensors writes an array's raw memory and ignores its strides.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.touch()
        default_mode = draft.stat().st_mode
        try:
            safetensors.numpy.save_file(contiguous, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(error) from error
        draft.chmod(default_mode)  # safetensors creates the file readable only by its owner
