"""Every state that a packed object was ever saved as, and the layer that it means."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qconvert.errors import Unsupported
from qconvert.model import Convolution, Embedding, HalfLinear, Linear, RecurrentCell, SparseLinear
from qconvert.model.arrays import Array, require
from qconvert.model.packing import pack_convolution

CLASSES = "__torch__.torch.classes."
TRANSPOSED_FLAG = 1
USUAL_CONVOLUTION_VERSION = 2
CONVOLUTION_RULE = "convolution state of version {}"


def convolution_version(state: tuple[Any, ...]) -> int:
    """Version 1 had no number, version 2 has it as a string, and version 3 as an integer."""
    first = state[0]
    if isinstance(first, str | int) and first not in ("2", 3):
        raise _unknown_version("convolution", first)
    return int(first) if isinstance(first, str | int) else 1


def convolution(rank: int, state: tuple[Any, ...]) -> Convolution:
    match convolution_version(state):
        case 1:
            weight, bias, stride, padding, dilation, groups = state
            numbers = [number.item() for number in (*stride, *padding, *dilation)]
            config = [rank, *numbers, *[0] * rank, groups.item(), 0]
        case 2:
            _, (config_tensor, weight), optional = state
            config, bias = config_tensor.tolist(), optional[0] if optional else None
        case _:
            _, config, (_, weight, bias) = state
    dimensions, *axes, groups, flags = config
    require(dimensions == rank and len(axes) == 4 * rank, "its convolution state does not fit its class")
    if flags not in (0, TRANSPOSED_FLAG):
        raise _unknown_version("convolution", f"with the flags {flags}")
    stride, padding, dilation, output_padding = (axes[start : start + rank] for start in range(0, 4 * rank, rank))
    return pack_convolution(rank, bool(flags), weight, bias, stride, padding, output_padding, dilation, groups)


def linear(state: tuple[Any, ...]) -> Linear | HalfLinear:
    weight, bias = state
    return HalfLinear(weight, bias) if isinstance(weight, np.ndarray) else Linear(weight, bias)


def embedding(state: tuple[Any, ...]) -> Embedding:
    version, (weight,), _, (_bit_rate,) = state
    if version != 1:
        raise _unknown_version("embedding", version)
    return Embedding(weight)


def recurrent_cell(state: tuple[Any, ...]) -> RecurrentCell:
    kind, _biases, _, flags, linears = state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise Unsupported(
            f"its recurrent cell is of the kind {kind!r}, which torch.jit.quantized made",
            "Quantize the float model with quantize_dynamic.",
        )
    ih, hh = linears
    return RecurrentCell(ih, hh, reduce_range=bool(flags and flags[0]))


def sparse_linear(state: tuple[Any, ...]) -> SparseLinear:
    if len(state) == 3:
        weight, bias, (height, width) = state
        return SparseLinear.from_dense(Linear(weight, bias), (height, width))
    version, bias, height, width, scale, zero_point, per_tensor, row_starts, indices, values, rows, columns = state
    if version not in (1, 2):
        raise _unknown_version("sparse linear", version)
    require(values.dtype == np.uint8, "its sparse values are not bytes")
    blocks = (values ^ np.uint8(128)).view(np.int8).reshape(-1, height, width)
    chosen = 0 if per_tensor else slice(rows)
    scale, zero_point = np.asarray(scale[chosen]), np.asarray(zero_point[chosen])
    return SparseLinear((rows, columns), _unsigned(row_starts), _unsigned(indices), blocks, scale, zero_point, bias)


def float_context(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A float layer of a mobile file stays a tuple, which the upgraded program takes apart."""
    *parameters, low, high = state
    return (*parameters, *(None if bound is None else float(bound) for bound in (low, high)))


STATES: dict[str, Callable[[Any], Any]] = {
    "quantized.Conv2dPackedParamsBase": partial(convolution, 2),
    "quantized.Conv3dPackedParamsBase": partial(convolution, 3),
    "quantized.LinearPackedParamsBase": linear,
    "quantized.EmbeddingPackedParamsBase": embedding,
    "rnn.CellParamsBase": recurrent_cell,
    "sparse.LinearPackedParamsBase": sparse_linear,
    "xnnpack.Conv2dOpContext": float_context,
    "xnnpack.LinearOpContext": float_context,
    "xnnpack.TransposeConv2dOpContext": float_context,
}


def packed_class(layer: Any) -> str | None:
    """The qualified name of the class that torch packs this value in, if it does."""
    if isinstance(layer, Convolution):
        return f"{CLASSES}quantized.Conv{max(layer.rank, 2)}dPackedParamsBase"
    names = {
        Linear: "quantized.LinearPackedParamsBase",
        HalfLinear: "quantized.LinearPackedParamsBase",
        Embedding: "quantized.EmbeddingPackedParamsBase",
        RecurrentCell: "rnn.CellParamsBase",
        SparseLinear: "sparse.LinearPackedParamsBase",
    }
    return CLASSES + names[type(layer)] if type(layer) in names else None


def _unsigned(indices: Array) -> Array:
    """qnnpack narrows indices to the smallest unsigned type that fits, and saves them as the signed one."""
    require(indices.dtype.kind in "iu", "its sparse indices are not integers")
    return indices.view(f"u{indices.itemsize}")


def _unknown_version(what: str, version: object) -> Unsupported:
    return Unsupported(
        f"its {what} state has the unknown version {version}",
        "If a newer torch wrote it, upgrade qconvert; otherwise the file is damaged.",
    )
