"""Table look-ups on the CPU. Torch's own indexing would first widen every byte, and takes several times as long."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qconvert.model.arrays import Array
from qconvert.runtime.tensors import Grid, QTensor

PAIRS = 1 << 16
# Adds its first tensor into its second. Both are dense bytes, laid out alike.
AddInto = Callable[[Tensor, Tensor], None]


def look_up(table: Tensor, target: Grid) -> Callable[[QTensor], QTensor]:
    results = table.numpy().tobytes()

    def kernel(x: QTensor) -> QTensor:
        data = x.data.clone()
        memory = _memory(data)
        memory[:] = np.frombuffer(memory.tobytes().translate(results), memory.dtype)
        return QTensor.on(target, data)

    return kernel


def tabulated(add_into: AddInto) -> AddInto:
    """The same function, from its results for all `PAIRS` of bytes."""
    pairs = torch.arange(PAIRS, device="cpu")
    sums = pairs.to(torch.uint8)
    add_into((pairs >> 8).to(torch.uint8), sums)
    table = sums.numpy()

    def by_table(x: Tensor, total: Tensor) -> None:
        memory = _memory(total)
        table.take(np.left_shift(_memory(x), 8, dtype=np.uint16) | memory, out=memory, mode="wrap")

    return by_table


def _memory(dense: Tensor) -> Array:
    """A tensor's values in the order in which they lie."""
    return dense.as_strided((dense.numel(),), (1,)).numpy()
