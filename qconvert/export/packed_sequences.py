"""Packed sequences whose lengths are an input. torch.export can trace neither packing nor an RNN that takes one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.failures import ANOTHER_PART
from qconvert.torch_compat import assume

PACK, PAD = "aten::_pack_padded_sequence", "aten::_pad_packed_sequence"


@dataclass
class Packing:
    """Maps a packed sequence's rows to the padded tensor's. The model's code gets it as the list of batch sizes."""

    batch_sizes: Tensor
    lengths: Tensor
    present: Tensor  # (time, batch): false at padding
    rows: Tensor  # the flat indices at which `present` is true

    def __getitem__(self, step: int) -> Any:
        if step != 0:
            raise Unsupported("it reads the batch sizes of a packed sequence whose lengths are an input", ANOTHER_PART)
        return self.present.shape[1]

    def fields(self) -> list[Tensor]:
        return list(vars(self).values())

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`, as (time, batch, ...). Padding positions hold a copy of some other row."""
        sources = self.present.flatten().long().cumsum(0) - 1
        return packed.index_select(0, sources).unflatten(0, self.present.shape)


def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Packing]:
    padded = padded.transpose(0, 1) if batch_first else padded
    assume(lengths.shape[0] == padded.shape[1])
    present = torch.arange(padded.shape[0])[:, None] < lengths
    longest = lengths.max().item()
    assume(longest >= 1)
    assume(longest <= padded.shape[0])
    batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
    packing = Packing(batch_sizes, lengths, present, present.flatten().nonzero()[:, 0])
    return packing.pack(padded), packing


def pad(packing: Packing, packed: Tensor, batch_first: bool, fill: float, length: Any) -> tuple[Tensor, Tensor]:
    steps = torch.arange(length if length > 0 else packing.batch_sizes.shape[0])
    padded = packing.unpack(packed).index_select(0, steps.clamp(max=packing.present.shape[0] - 1))
    absent = (steps[:, None] >= packing.lengths)[..., *[None] * (packed.ndim - 1)]
    padded = padded.masked_fill(absent, fill)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()
