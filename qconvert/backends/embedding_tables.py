"""Embedding tables of 8, 4 or 2 bits. Only the rows that are looked up are dequantized."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.rounding import fma
from qconvert.errors import BadInput
from qconvert.model import Embedding
from qconvert.torch_compat import is_recording


@dataclass(eq=False)
class Table:
    """Row `r` dequantizes to `integers * scale + offset`. Sub-byte integers are packed lowest bits first."""

    values: Tensor
    qparams: Tensor  # the bytes of each row's scale and offset
    bits: int

    def parts(self, indices: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The bytes, scales and offsets of these rows, or of all."""
        values, qparams = (
            x if indices is None else functional.embedding(indices, x) for x in (self.values, self.qparams)
        )
        pairs = qparams.clone(memory_format=torch.contiguous_format).view(qparams_dtype(self.bits))
        return values, pairs[..., :1], pairs[..., 1:]

    def as_floats(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The integers, scales and offsets of these rows."""
        values, scale, offset = self.parts(indices)
        if self.bits < 8:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=values.device)
            values = (values[..., None] >> shifts & (1 << self.bits) - 1).flatten(-2)
        return values.float(), scale.float().contiguous(), offset.float().contiguous()

    def rows(self, indices: Tensor) -> Tensor:
        values, scale, offset = self.as_floats(indices)
        return torch.addcmul(offset, values, scale)


class Bags(NamedTuple):
    """Bag `b` is `indices[offsets[b]:offsets[b + 1]]`. The last bag may have no offset for its end."""

    indices: Tensor
    offsets: Tensor
    bag_count: int
    weights: Tensor | None
    is_pruned: bool  # if so, an index of -1 stands for no row


def qparams_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


def table_of(layer: Embedding, device: torch.device) -> Table:
    """On the CPU it shares the layer's integers. Below 8 bits, torch keeps scale and offset in float16."""
    weight = layer.weight
    scale = weight.scale.astype(np.float32)
    pairs = np.stack([scale, -weight.zero_point.astype(np.float32) * scale], 1)
    with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only array, but nothing writes to it
        values = torch.from_numpy(np.ascontiguousarray(weight.values))
    qparams = torch.from_numpy(pairs.astype(np.float32 if weight.bits == 8 else np.float16, copy=False).view(np.uint8))
    return Table(values.to(device), qparams.to(device), weight.bits)


def fused_table(fused: Tensor, bits: int) -> Table:
    """Torch's fused row-wise format, in which each row of bytes ends with that row's scale and offset."""
    tail = 2 * qparams_dtype(bits).itemsize
    return Table(fused[:, :-tail], fused[:, -tail:], bits)


def sum_in_any_order(table: Table, bags: Bags) -> Tensor:
    # On a CPU, torch does not check this, and returns memory that it never wrote.
    if bags.offsets.is_cpu and not is_recording() and (bags.offsets.diff() < 0).any():
        raise BadInput("its offsets decrease", "Give the start of each bag, in order.")
    rows = table.rows(bags.indices.clamp(min=0) if bags.is_pruned else bags.indices)
    for factor in filter(torch.is_tensor, (bags.weights, bags.indices >= 0 if bags.is_pruned else None)):
        rows = rows * factor[:, None]
    members, has_last = torch.arange(len(rows), device=rows.device), bags.bag_count < len(bags.offsets)
    return functional.embedding_bag(members, rows, bags.offsets, mode="sum", include_last_offset=has_last)


def sum_as_fbgemm(table: Table, bags: Bags) -> Tensor:
    """Adds each index in fbgemm's order, as `sum = fma(scale, integers, sum + offset)`. All bags advance together."""
    sums = torch.zeros_like(sum_in_any_order(table, bags))  # this call checks the indices and the offsets
    values, scale, offset = table.as_floats(bags.indices.clamp(min=0))
    if bags.weights is not None:
        scale, offset = scale * bags.weights[:, None], offset * bags.weights[:, None]
    bounds = functional.pad(bags.offsets, (0, 1), value=len(values))[: bags.bag_count + 1]
    lengths, longest_first = bounds.diff().sort(descending=True)
    for turn in range(int(lengths[0]) if bags.bag_count else 0):
        active = longest_first[: int((lengths > turn).sum())]
        active = active[bags.indices[bounds[active] + turn] >= 0]
        at = bounds[active] + turn
        sums[active] = fma(values[at], scale[at], sums[active] + offset[at])
    return sums
