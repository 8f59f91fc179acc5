"""Files of inputs and expected outputs. They are as untrusted as models."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from qconvert.errors import BadFile, malformed, summary
from qconvert.formats.containers import STREAM_START, open_container, open_zip, read_member
from qconvert.formats.decoder import Decoder
from qconvert.formats.files import head, is_safetensors, reading, replacing
from qconvert.model.arrays import Array

NPY_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def read_values(path: Path) -> dict[str, Any]:
    """The values of a .npz, .npy, .pt or .safetensors file, in order. Those without a name are `arr_0` and so on."""
    with reading(path) as file, malformed("the file"):
        start = head(file)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {"arr_0": _npy(file.read())}
        if is_safetensors(file):
            try:
                return dict(sorted(safetensors.numpy.load_file(path).items()))
            except SafetensorError as error:
                raise BadFile(f"it is truncated or damaged ({summary(error)})") from error
        if start.startswith(b"PK"):
            archive = open_zip(file)
            if all(name.endswith(".npy") for name in archive.namelist()):
                return {member.filename[:-4]: _npy(read_member(archive, member)) for member in archive.infolist()}
        elif not STREAM_START.match(start):
            raise BadFile("it is not a file of tensors", "Give a .npz, .npy, .pt or .safetensors file.")
        saved = Decoder().decode(open_container(file).unpickle())
    if isinstance(saved, dict):
        return {str(name): value for name, value in saved.items()}
    return {f"arr_{index}": value for index, value in enumerate(saved if isinstance(saved, list | tuple) else [saved])}


def write_arrays(arrays: list[Array], path: Path) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, *arrays)


def _npy(content: bytes) -> Array:
    """`numpy.load` would first allocate whatever the header claims."""
    stream = io.BytesIO(content)
    try:
        shape, fortran_order, dtype = NPY_HEADERS[np.lib.format.read_magic(stream)](stream)
    except Exception as error:  # its parser lets SyntaxError and tokenize.TokenError through
        raise BadFile(f"an array's header is damaged ({summary(error)})") from error
    if dtype.kind not in "biufc":
        raise BadFile(f"it holds an array of {dtype}", "Save arrays of numbers, all rows of one length.")
    array = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return array.reshape(shape, order="F" if fortran_order else "C").astype(dtype.newbyteorder("="), copy=False)
