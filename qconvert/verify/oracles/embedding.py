"""Embedding tables. onnxruntime's quantized look-up takes no float zero points, so the rows are gathered first."""

import numpy as np

from qconvert.model import Embedding
from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, oracle


@oracle()
def embedding(context: Context, layer: Embedding, indices: Array) -> Answer:
    table, rows = layer.weight, indices.reshape(-1)
    scale = table.scale[rows].astype(np.float32)
    offset = -table.zero_point[rows].astype(np.float32) * scale
    if table.bits < 8:  # torch keeps these in float16
        scale, offset = scale.astype(np.float16), offset.astype(np.float16)
    return _rows(ort.run("Gather", table.values, rows), scale, offset, table.bits, indices.shape)


@oracle()
def embedding_fused(context: Context, fused: Array, indices: Array, bits: int) -> Answer:
    """Each row of bytes ends in its scale and offset."""
    rows, dtype = ort.run("Gather", fused, indices.reshape(-1)), np.dtype(np.float32 if bits == 8 else np.float16)
    values, tail = np.split(rows, [-2 * dtype.itemsize], axis=1)
    scale, offset = np.ascontiguousarray(tail).view(dtype).T
    return _rows(values, scale, offset, bits, indices.shape)


@oracle()
def embedding_prepack(context: Context, values: Array, bits: int) -> Answer:
    """The bytes that fbgemm writes for each row: its integers, lowest bits first, then its scale and its minimum."""
    if not np.isfinite(values).all():
        raise ort.NoAnswer("its input holds NaN or infinity")
    values, top, dtype = values.astype(np.float32), np.float32(2**bits - 1), np.float32 if bits == 8 else np.float16
    low = values.min(-1, keepdims=True).astype(dtype)
    span = values.max(-1, keepdims=True) - low
    scale = (span / top).astype(dtype)
    if bits == 8:
        inverse = top / (span + np.float32(1e-8))
    else:
        scale[scale == 0] = 1
        inverse = 1 / scale.astype(np.float32)
    integers = np.rint((values - low) * inverse).clip(0, top).astype(np.uint8)
    digits = np.unpackbits(integers[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(digits.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")
    return Answer("NumPy", np.concatenate([packed, scale.view(np.uint8), low.view(np.uint8)], -1).astype(np.float32))


@oracle()
def embedding_bag(
    context: Context,
    table: Embedding | Array,
    bits: int,
    indices: Array,
    offsets: Array | None,
    weights: Array | None,
    mapping: Array | None,
    include_last_offset: bool,
) -> Answer:
    factors = np.ones(indices.shape, np.float32) if weights is None else weights.reshape(indices.shape)
    if mapping is not None and mapping.size > 1:
        factors, indices = factors * (mapping[indices] >= 0), mapping[indices].clip(0)
    is_layer = isinstance(table, Embedding)
    found = embedding(context, table, indices) if is_layer else embedding_fused(context, table, indices, bits)  # type: ignore[arg-type]
    rows = found.real * factors[..., None]
    if offsets is None or rows.ndim == 3:
        return Answer("float ReduceSum", ort.run("ReduceSum", rows, np.array([1]), keepdims=0))
    bounds = offsets if include_last_offset else np.append(offsets, len(rows))
    totals = ort.run("CumSum", np.pad(rows.astype(np.float64), [(1, 0), (0, 0)]), np.array(0))
    return Answer("float CumSum", np.diff(totals[bounds], axis=0))


def _rows(packed: Array, scale: Array, offset: Array, bits: int, shape: tuple[int, ...]) -> Answer:
    digits = np.unpackbits(packed, axis=1, bitorder="little").reshape(len(packed), -1, bits)
    integers = np.packbits(digits, axis=2, bitorder="little")[..., 0]
    real = ort.run("DequantizeLinear", integers, scale.astype(np.float32), axis=0) + offset[:, None]
    return Answer("Gather, DequantizeLinear", real.reshape(*shape, -1))
