"""Reads and writes files of inputs and outputs. Like model files, they are treated as untrusted."""

import io
import math
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from qconvert.errors import BadFile, Unsupported, about, summary
from qconvert.formats.containers.decoder import Decoder, ForeignObject
from qconvert.formats.containers.files import (
    SAFETENSORS_DTYPES,
    head,
    in_natural_order,
    is_safetensors,
    reading,
    replacing,
    write_safetensors,
)
from qconvert.formats.containers.numpy_records import numpy_value
from qconvert.formats.containers.records import Record
from qconvert.formats.containers.torch_files import STREAM_START, Container, open_container, open_zip, read_member
from qconvert.model.arrays import Array, named_dtype, require

OUTPUT_SUFFIXES = (".npz", ".npy", ".safetensors")
NPY_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def read_values(path: Path) -> dict[str, Any]:
    """Returns the values of a .npz, .npy, .pt or .safetensors file, in order. Unnamed ones are `arr_0` and so on."""
    with reading(path) as file:
        values = _read(file, path)
    return in_argument_order(values)


def in_argument_order(values: dict[str, Any]) -> dict[str, Any]:
    """Sorts unnamed values by number. A zip tool may have sorted them as text, which puts arr_10 before arr_2."""
    return in_natural_order(values) if all(map(is_unnamed, values)) else values


def is_unnamed(name: str) -> bool:
    """Whether this is the name that `numpy.savez` gives to a positional argument."""
    return re.fullmatch(r"arr_\d+", name) is not None


def are_numbered(names: list[str]) -> bool:
    """Whether these differ only in a rising number, as `input1` and `input2` do."""
    matches = [re.fullmatch(r"(.*?)(\d{1,9})", name, re.DOTALL) for name in names]
    parts = [(match[1], int(match[2])) for match in matches if match]
    return len(parts) == len(names) and all(a[0] == b[0] and a[1] < b[1] for a, b in pairwise(parts))


def write_arrays(arrays: list[Array], path: Path) -> None:
    """Write the format that the suffix names, which is one of `OUTPUT_SUFFIXES`."""
    suffix, named = path.suffix.lower(), {f"arr_{index}": array for index, array in enumerate(arrays)}
    with about(file=path):
        if suffix == ".npy" and len(arrays) != 1:
            raise Unsupported(f"a .npy file holds one array, and there are {len(arrays)}", "Name the output NAME.npz.")
        if suffix == ".safetensors" and (odd := [each.dtype for each in arrays if each.dtype.kind not in "biuf"]):
            raise Unsupported(f"a .safetensors file holds no array of {odd[0]}", "Name the output NAME.npz.")
    if suffix == ".npy":
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, arrays[0])
    else:
        (write_safetensors if suffix == ".safetensors" else write_named_arrays)(named, path)


def write_named_arrays(arrays: dict[str, Array], path: Path) -> None:
    """Write a .npz file. `numpy.savez` would take a name such as `file` for one of its own parameters."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _read(file: BufferedReader, path: Path) -> dict[str, Any]:
    start = head(file)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return {"arr_0": _npy(file.read())}
    if is_safetensors(file):
        with checked_safetensors(path) as opened:
            names = opened.keys()
            return in_natural_order({name: opened.get_tensor(name) for name in names})  # the format keeps no order
    if start.startswith(b"PK"):
        archive = open_zip(file)
        if all(name.endswith(".npy") for name in archive.namelist()):
            return {member.filename[:-4]: _npy(read_member(archive, member)) for member in archive.infolist()}
    elif not STREAM_START.match(start):
        raise BadFile("it is not a file of tensors", "Give a .npz, .npy, .pt or .safetensors file.")
    return saved_values(open_container(file))


class _InputDecoder(Decoder):
    def decode_object(self, record: Record, path: str) -> Any:
        array = numpy_value(record)
        return super().decode_object(record, path) if array is None else np.asarray(array)


def saved_values(container: Container) -> dict[str, Any]:
    try:
        saved = _InputDecoder().decode(container.unpickle())
    except ForeignObject as error:
        raise Unsupported(error.cause, "Save only tensors, NumPy arrays, numbers and strings in it.") from error
    if isinstance(saved, dict):
        return {str(name): value for name, value in saved.items()}
    return {f"arr_{index}": value for index, value in enumerate(saved if isinstance(saved, list | tuple) else [saved])}


@contextmanager
def checked_safetensors(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    named_dtype("bfloat16")  # registers it with NumPy
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in SAFETENSORS_DTYPES:
                    raise Unsupported(f"its tensor {name} has the dtype {dtype}", "Save it as float32.")
            yield file
    except (SafetensorError, ValueError) as error:  # NumPy refuses a shape of more than 64 axes
        raise BadFile(f"it is truncated or damaged ({summary(error)})") from error


def npy_header(stream: IO[bytes], length: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape, whether it is in Fortran order, and the dtype. `length` is the size of the .npy file."""
    try:
        shape, fortran_order, dtype = NPY_HEADERS[np.lib.format.read_magic(stream)](stream)
    except Exception as error:  # NumPy's parser can also raise SyntaxError and tokenize.TokenError
        raise BadFile(f"an array's header is damaged ({summary(error)})") from error
    if dtype.kind not in "biufcU":
        raise BadFile(f"it holds an array of {dtype}", "Save arrays of numbers or of str, all rows of one length.")
    require(all(type(size) is int and size >= 0 for size in shape), "an array's header has a damaged shape")
    require(math.prod(shape) * dtype.itemsize <= length - stream.tell(), "it is truncated: it ends within an array")
    return shape, fortran_order, dtype


def array_in(
    content: bytes | memoryview, offset: int, shape: tuple[int, ...], fortran_order: bool, dtype: np.dtype[Any]
) -> Array:
    """Returns an array that is a view of `content`."""
    try:
        elements = np.frombuffer(content, dtype, math.prod(shape), offset)
        return elements.reshape(shape, order="F" if fortran_order else "C")
    except ValueError as error:  # too many axes, or an empty array whose other sizes are huge
        raise BadFile(f"an array's header is damaged ({summary(error)})") from error


def _npy(content: bytes) -> Array:
    """Parse a .npy file. `numpy.load` is avoided because it first allocates whatever size the header claims."""
    header = npy_header(stream := io.BytesIO(content), len(content))
    return usable(array_in(content, stream.tell(), *header))


def usable(array: Array) -> Array:
    """Returns the array in this machine's byte order, after checking any text in it."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    is_text = array.dtype.kind == "U"
    require(not is_text or array.ravel().view(np.uint32).max(initial=0) <= sys.maxunicode, "a string is damaged")
    return array
