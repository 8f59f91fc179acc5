"""Sums of the rows of an embedding table, which is read where it is. csrc/bags.h has the formula."""

import ctypes
from typing import NamedTuple

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.library import Isa, kernels, torch_parallel_for
from qconvert.backends.native.programs.program import Memory

ABSENT = (0, 0)


class ByteRows(NamedTuple):
    """A matrix of bytes, whose rows lie `stride` bytes apart."""

    memory: Memory
    rows: int
    length: int
    stride: int


class TableInMemory:
    def __init__(self, values: ByteRows, qparams: ByteRows, bits: int) -> None:
        """A row of `qparams` is a scale and an offset: float32 with 8 bits, and otherwise float16."""
        fits = bits in (8, 4, 2) and qparams.rows == values.rows and qparams.length == (8 if bits == 8 else 4)
        for (_, nbytes), count, length, stride in values, qparams:
            fits &= min(count, length, stride) > 0 and (count - 1) * stride + length <= nbytes
        if not fits:
            raise ValueError("a table does not fit its buffers")
        self.columns = values.length * 8 // bits
        sizes = values.rows, self.columns, bits, values.stride, qparams.stride
        self._struct = structs.Table(values.memory[0], qparams.memory[0], *sizes).in_c()

    def sum_bags(
        self, isa: Isa, indices: Memory, offsets: Memory, weights: Memory, output: Memory, is_pruned: bool
    ) -> bool:
        """Each buffer holds exactly its int64 or float32 values. Returns False for a bad index or offset."""
        address = ctypes.addressof(self._struct)
        return kernels.sum_bags(isa.number, address, indices, offsets, weights, output, is_pruned, torch_parallel_for())
