"""Embeddings and embedding bags in ATen operators. The table stays packed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.embedding_tables import Table
from qconvert.export.passes.rewrite import Rewriter
from qconvert.ir import Value


class Rows(NamedTuple):
    """A `Table`, under the names that its parts have in the file."""

    weight: Tensor
    weight_scale: Tensor
    weight_offset: Tensor


def rows_of(table: Table) -> Rows:
    return Rows(*(part.clone(memory_format=torch.contiguous_format) for part in table.parts()))


def look_up(emit: Rewriter, table: Table, indices: Value, fma: Callable[..., Tensor] | None = None) -> Value:
    """With `fma`, a row is rounded once, as in torch. Below 8 bits it is anyway, since its product is exact."""
    return emit.call(selected_rows, emit.constants(rows_of, table), indices, table.bits, fma)


def selected_rows(
    rows: tuple[Tensor, Tensor, Tensor], indices: Tensor, bits: int, fma: Callable[..., Tensor] | None = None
) -> Tensor:
    """Dequantizes only these rows. Sub-byte values are unpacked by division, since some runtimes lack shifts."""
    values, scale, offset = (functional.embedding(indices, part).float() for part in rows)
    return fma(values, scale, offset) if fma and bits == 8 else expanded(values, scale, offset, bits)


def expanded(values: Tensor, scale: Tensor, offset: Tensor, bits: int) -> Tensor:
    """`values` are bytes, held as floats."""
    if bits < 8:
        shifted = [values, *((values / 2.0**shift).floor() for shift in range(bits, 8, bits))]
        fields = [low - high * 2.0**bits for low, high in zip(shifted, shifted[1:], strict=False)]  # noqa: RUF007
        values = torch.stack([*fields, shifted[-1]], -1).flatten(-2)
    return values * scale + offset


def sum_bags(rows: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    if offsets is None or rows.ndim == 3:
        return rows.sum(1)
    offsets, (count, width) = offsets.long(), rows.shape
    starts = offsets.new_zeros(count + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:count, None] - 1
    sums = rows.new_zeros(offsets.shape[0], width).scatter_add(0, bags.expand(count, width), rows)
    return sums[:-1] if include_last_offset else sums
