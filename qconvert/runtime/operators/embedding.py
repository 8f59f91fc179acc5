"""Embeddings and embedding bags, of a packed layer or of a tensor in torch's fused row-wise format."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends.embedding_tables import Bags, fused_table, qparams_dtype, table_of
from qconvert.errors import BadInput, Unsupported
from qconvert.model import Embedding
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.registry import ADAPTERS, define

BIT_WIDTHS = {"byte": 8, "4bit": 4, "2bit": 2}


@define()
def embedding(backend: Backend, layer: Embedding, indices: Tensor) -> Tensor:
    return backend.plan(layer, table_of, backend.device).rows(indices)


@define()
def embedding_fused(backend: Backend, fused: Tensor, indices: Tensor, bits: int) -> Tensor:
    return fused_table(fused, bits).rows(indices)


@define()
def embedding_bag(
    backend: Backend,
    table: Embedding | Tensor,
    bits: int | None,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mapping: Tensor | None,
    include_last_offset: bool,
) -> Tensor:
    """`bits` is for a fused table. A `mapping` gives each index its row in a pruned table, or -1."""
    if indices.dtype not in (torch.int64, torch.int32) or (offsets is not None and offsets.is_floating_point()):
        raise BadInput(f"it takes indices and offsets of int64 or int32, but is given {indices.dtype}")
    if indices.ndim == 2:  # each row is a bag
        count, length = indices.shape
        indices, offsets = indices.flatten(), torch.arange(count, device=indices.device) * length
    elif indices.ndim == 1 and offsets is not None and offsets.ndim == 1 and offsets.numel() >= include_last_offset:
        count = offsets.numel() - include_last_offset
    else:
        raise BadInput("it takes a matrix of indices, or a vector of them with a vector of offsets")
    if is_pruned := mapping is not None and mapping.numel() > 1:
        indices = mapping[indices]
    weights = None if weights is None else weights.reshape(indices.numel())
    rows = fused_table(table, bits or 8) if isinstance(table, Tensor) else backend.plan(table, table_of, backend.device)
    if indices.dtype != torch.int64 or offsets.dtype != torch.int64:
        indices, offsets = indices.long(), offsets.long()
    return backend.sum_bags(rows, Bags(indices, offsets, count, weights, is_pruned))


@define()
def embedding_prepack(backend: Backend, values: Tensor, bits: int) -> Tensor:
    """Quantizes each row over its own minimum and maximum, into the format that `fused_table` reads."""
    dtype, steps, values = qparams_dtype(bits), (1 << bits) - 1, values.float()
    offset = values.amin(-1, keepdim=True).to(dtype)
    span = values.amax(-1, keepdim=True) - offset
    divisor = torch.full_like(span, steps)  # a tensor, since CUDA divides by a scalar via its reciprocal
    scale = (span / divisor).to(dtype)
    if bits == 8:
        packed = ((values - offset) * (divisor / (span + 1e-8))).round().byte()
    else:
        scale = torch.where(scale == 0, 1, scale)
        integers = ((values - offset) * scale.float().reciprocal()).round().clamp(0, steps).byte()
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
        packed = (integers.unflatten(-1, (-1, 8 // bits)) << shifts).sum(-1, dtype=torch.uint8)
    return torch.cat([packed, scale.view(torch.uint8), offset.view(torch.uint8)], -1)


def _bag(
    bits: int | None,
    ops: Dispatcher,
    table: Embedding | Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,  # torch's kernels sum, whatever the mode
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    mapping = compressed_indices_mapping if pruned_weights else None
    return embedding_bag(ops, table, bits, indices, offsets, per_sample_weights, mapping, include_last_offset)


def _unpack(bits: int, ops: Dispatcher, fused: Tensor) -> Tensor:
    rows = ops.call("aten::flatten", fused, 0, -2)
    indices = ops.call("aten::reshape", ops.call("aten::arange", rows.shape[0]), list(fused.shape[:-1]))
    return embedding_fused(ops, rows, indices, bits)


def _prepack(bits: int, ops: Dispatcher, values: Tensor, optimized_qparams: bool = False, *_: Any) -> Tensor:
    if optimized_qparams:
        raise Unsupported("it packs an embedding with optimized_qparams=True", "Apply torch.jit.freeze before saving.")
    return embedding_prepack(ops, values, bits)


def _embedding(ops: Dispatcher, layer: Embedding, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return embedding(ops, layer, indices)


ADAPTERS |= {
    # Torch may call the 8-bit operator on a 4-bit table or the reverse, so the bit width is read from the table.
    **{f"quantized::embedding_{rate}": _embedding for rate in ("byte", "4bit")},
    **{f"quantized::embedding_bag_{rate}": partial(_bag, None) for rate in ("byte", "4bit")},
    **{
        f"quantized::embedding_bag_{rate}_{name}": adapter
        for rate, bits in BIT_WIDTHS.items()
        for name, adapter in (
            ("rowwise_offsets", partial(_bag, bits)),
            ("unpack", partial(_unpack, bits)),
            ("prepack", partial(_prepack, bits)),
        )
    },
}
