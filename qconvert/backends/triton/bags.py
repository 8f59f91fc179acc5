"""Sums of an embedding table's rows, in the order of `sum_as_fbgemm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qconvert.backends.embedding_tables import Bags, Table
from qconvert.backends.triton import formulas
from qconvert.backends.triton.launch import device_function, kernel, launch
from qconvert.torch_compat import assert_on_device

COLUMNS = 128


def sum_bags(table: Table, bags: Bags) -> Tensor:
    values, qparams, columns = table.values, table.qparams, table.values.shape[1] * 8 // table.bits
    sums = values.new_empty(bags.bag_count, columns, dtype=torch.float32)
    is_valid = values.new_ones(1)
    launch(
        sum_bag,
        bags.bag_count * triton.cdiv(columns, COLUMNS),
        values.device,
        values=values,
        qparams=qparams,
        indices=bags.indices.contiguous(),
        offsets=bags.offsets.contiguous(),
        weights=None if bags.weights is None else bags.weights.contiguous(),
        sums=sums,
        is_valid=is_valid,
        rows=len(values),
        columns=columns,
        values_stride=values.stride(0),
        qparams_stride=qparams.stride(0),
        index_count=len(bags.indices),
        offset_count=len(bags.offsets),
        BITS=table.bits,
        IS_PRUNED=bags.is_pruned,
        COLUMNS=COLUMNS,
    )
    assert_on_device(is_valid, "an index or an offset is out of range")
    return sums


@kernel
def sum_bag(
    values: tl.tensor,
    qparams: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    is_valid: tl.tensor,
    rows: int,
    columns: int,
    values_stride: int,
    qparams_stride: int,
    index_count: int,
    offset_count: int,
    BITS: tl.constexpr,
    IS_PRUNED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, column_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    bag, column = program // column_tiles, program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    begin = tl.load(offsets + bag)
    end = tl.load(offsets + bag + 1, bag + 1 < offset_count, index_count)
    is_in_range = (begin >= 0) & (begin <= end) & (end <= index_count) & ((bag > 0) | (begin == 0))
    total = tl.zeros((COLUMNS,), tl.float32)
    for at in range(begin, tl.where(is_in_range, end, begin)):
        row = tl.load(indices + at)
        has_row = (row >= 0) & (row < rows)
        is_in_range &= (row < rows) if IS_PRUNED else has_row
        if has_row:
            packed = tl.load(values + row * values_stride + column * BITS // 8, column < columns, 0).to(tl.int32)
            integers = packed >> (column * BITS % 8).to(tl.int32) & (1 << BITS) - 1
            scale = _qparam(qparams + row * qparams_stride, 0, BITS)
            offset = _qparam(qparams + row * qparams_stride, 1, BITS)
            if weights is not None:
                weight = tl.load(weights + at)
                scale, offset = scale * weight, offset * weight
            total = formulas.fma(integers.to(tl.float32), scale, total + offset)
    tl.store(sums + bag * columns + column, total, column < columns)
    tl.store(is_valid, 0, ~is_in_range)


@device_function
def _qparam(pair: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """A row's scale or offset. It is read byte by byte, since in a fused table it is not aligned."""
    size: tl.constexpr = 4 if BITS == 8 else 2
    word = tl.zeros((), tl.int32)
    for byte in tl.static_range(size):
        word |= tl.load(pair + INDEX * size + byte).to(tl.int32) << 8 * byte
    if BITS == 8:
        return word.to(tl.float32, bitcast=True)
    else:
        return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
