"""Decodes the NumPy arrays and scalars of a pickle, without calling what it names."""

import re
from math import prod
from typing import Any

import numpy as np

from qconvert.formats.containers.decoder import MAX_AXES, MAX_ELEMENTS
from qconvert.formats.containers.records import Record, as_bytes
from qconvert.model.arrays import Array, require
from qconvert.model.checks import fits

BUILDER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|_frombuffer|scalar)")
NUMBERS_AND_TEXT = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|U[1-9][0-9]{0,5}")


def numpy_value(record: Record) -> Array | np.generic | None:
    """Returns None for any other record, or if it has a dtype other than numbers and text."""
    builder = BUILDER.fullmatch(record.name)
    match builder and builder[1], record.args, record.state:
        case "_reconstruct", _, (_, shape, dtype, is_fortran, data):
            return _array(data, dtype, shape, "F" if is_fortran is True else "C")
        case "_frombuffer", (data, dtype, shape, "C" | "F" as order), _:  # from pickle protocol 5 on
            return _array(data, dtype, shape, order)
        case "scalar", (dtype, data), _ if (array := _array(data, dtype, (), "C")) is not None:
            return array[()]
    return None


def _array(data: Any, saved_dtype: Any, shape: Any, order: Any) -> Array | None:
    if (dtype := _dtype(saved_dtype)) is None:
        return None
    content = data.encode("latin-1", "replace") if isinstance(data, str) else as_bytes(data)  # a str from Python 2
    cause = "it is damaged: a NumPy array's shape does not fit its bytes"
    require(fits(shape, list[int]) and len(shape) < MAX_AXES and all(size >= 0 for size in shape), cause)
    require(prod(filter(None, shape)) * dtype.itemsize < MAX_ELEMENTS, cause)
    require(content is not None and len(content) == prod(shape) * dtype.itemsize, cause)
    if dtype.kind == "U":
        codes = np.frombuffer(content or b"", f"{dtype.byteorder}u4")
        require(np.all(codes <= 0x10FFFF), "it is damaged: a NumPy array of text is not Unicode")
    return np.frombuffer(content or b"", dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="), copy=False)


def _dtype(saved: Any) -> np.dtype[Any] | None:
    match saved:
        case Record(name="numpy.dtype", args=(str(code), *_), state=(_, "<" | ">" | "|" | "=" as byte_order, *_)):
            return np.dtype(byte_order + code) if NUMBERS_AND_TEXT.fullmatch(code) else None
    return None
