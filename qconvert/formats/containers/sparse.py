"""A sparse tensor in a `Model`: an `Instance` named after its layout, whose attributes are dense tensors.

An artifact stores it like any module.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qconvert.formats.containers.records import Global, Record
from qconvert.model.arrays import require
from qconvert.model.checks import fits
from qconvert.script.values import Instance

REBUILD, GET_LAYOUT = Global("torch._utils", "_rebuild_sparse_tensor"), Global("torch.serialization", "_get_layout")
# The tensors of each layout, in the order in which torch pickles and takes them. The size follows.
PARTS = {
    "torch.sparse_coo": ("indices", "values"),
    **{f"torch.sparse_{kind}": ("compressed_indices", "plain_indices", "values") for kind in "csr csc bsr bsc".split()},
}


def is_sparse(value: Any) -> bool:
    return isinstance(value, Instance) and value.class_name in PARTS


def decode_sparse(layout: str, data: Any) -> Instance:
    require(layout in PARTS, f"it holds a sparse tensor of the unknown layout {layout}")
    names = PARTS[layout]
    require(isinstance(data, tuple) and len(data) > len(names), "a sparse tensor lacks some of its parts")
    size = data[len(names)]
    require(fits(size, list[int]) and all(0 <= each < 2**63 for each in size), "a sparse tensor's size is malformed")
    sparse = Instance(layout, dict(zip(names, data, strict=False)) | {"size": np.array(size, np.int64)})
    sparse_parts(sparse)
    return sparse


def sparse_parts(sparse: Instance) -> tuple[list[Any], tuple[int, ...]]:
    """Returns its tensors and its size. Torch checks on loading whether the indices are in range."""
    parts: list[Any] = [sparse.attributes.get(name) for name in (*PARTS[sparse.class_name], "size")]
    require(all(isinstance(part, np.ndarray) for part in parts), "a part of a sparse tensor is not a plain tensor")
    *indices, values, size = parts
    is_valid = size.ndim == 1 and all(part.dtype.kind == "i" for part in (*indices, size))
    require(is_valid, "a sparse tensor's indices or size are not integers")
    return [*indices, values], tuple(size.tolist())


def encode_sparse(sparse: Instance, encode: Callable[[Any], Any]) -> Record:
    tensors, size = sparse_parts(sparse)
    return REBUILD(GET_LAYOUT(sparse.class_name), (*map(encode, tensors), Global("torch", "Size")(size)))
