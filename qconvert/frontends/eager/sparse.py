"""Makes a parameter or a buffer from an entry, which may be sparse."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.errors import BadFile, summary
from qconvert.formats.containers.sparse import is_sparse, sparse_parts
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.rules import CPU
from qconvert.model.tree import join
from qconvert.tensors import to_runtime


def take_tensor(entries: Entries, name: str, key: str) -> Tensor | None:
    if not is_sparse(entries.values.get(join(name, key))):
        return to_runtime(entries.take(name, key, np.ndarray), CPU)
    sparse = entries.take(name, key)
    parts, size = sparse_parts(sparse)
    arguments: list[Any] = [*(to_runtime(part, CPU) for part in parts), size]
    layout = getattr(torch, sparse.class_name.removeprefix("torch."))
    try:
        # Torch's sparse kernels trust the indices, so they must be checked.
        if layout != torch.sparse_coo:
            return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)
        return torch.sparse_coo_tensor(*arguments, check_invariants=True).coalesce()
    except RuntimeError as error:
        raise BadFile(f"its sparse tensor {join(name, key)} is damaged ({summary(error)})") from error
