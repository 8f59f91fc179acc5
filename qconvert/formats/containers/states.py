"""Builds layers from the `__getstate__` tuples of torch's packed params classes, in every version that torch saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qconvert.errors import Unsupported
from qconvert.model import Convolution, Embedding, HalfLinear, Linear, RecurrentCell, SparseLinear
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked
from qconvert.model.packing import pack_convolution

TRANSPOSED_FLAG = 1
USUAL_CONVOLUTION_VERSION = 2
CONVOLUTION_RULE = "convolution state of version {}"
STATE = "its saved state"
# weight, bias, stride, padding, dilation, groups
CONVOLUTION_1 = tuple[Any, Any, list[Array], list[Array], list[Array], Array]
# version, bias, block height and width, scale, zero point, per tensor, row starts, columns, values, shape
SPARSE_MATRIX = tuple[int, Any, int, int, Array, Array, bool, Array, Array, Array, int, int]


def convolution_version(state: tuple[Any, ...]) -> int:
    """Version 1 had no number, version 2 has it as a string, and version 3 as an integer."""
    first = state[0]
    if isinstance(first, str | int) and first not in ("2", 3):
        raise _unknown_version("convolution", first)
    return int(first) if isinstance(first, str | int) else 1


def convolution(rank: int, state: tuple[Any, ...]) -> Convolution:
    match convolution_version(state):
        case 1:
            weight, bias, stride, padding, dilation, groups = checked(state, CONVOLUTION_1, STATE)
            tensors = (*stride, *padding, *dilation, groups)
            require(all(tensor.size == 1 for tensor in tensors), "a stride, padding or dilation is not one number")
            *numbers, groups = (tensor.item() for tensor in tensors)
            config = [rank, *numbers, *[0] * rank, groups, 0]
        case 2:
            _, (config_tensor, weight), optional = checked(state, tuple[str, tuple[Array, Any], list[Any]], STATE)
            config, bias = config_tensor.tolist(), optional[0] if optional else None
        case _:
            _, config, (_, weight, bias) = checked(state, tuple[int, Any, tuple[Any, Any, Any]], STATE)
    checked(config, list[int], STATE)
    require(len(config) == 4 * rank + 3 and config[0] == rank, "its convolution state has the wrong rank")
    _, *axes, groups, flags = config
    if flags not in (0, TRANSPOSED_FLAG):
        raise _unknown_version("convolution", f"with the flags {flags}")
    stride, padding, dilation, output_padding = (axes[start : start + rank] for start in range(0, 4 * rank, rank))
    return pack_convolution(rank, bool(flags), weight, bias, stride, padding, output_padding, dilation, groups)


def linear(state: tuple[Any, ...]) -> Linear | HalfLinear:
    weight, bias = checked(state, tuple[Any, Any], STATE)
    return HalfLinear(weight, bias) if isinstance(weight, np.ndarray) else Linear(weight, bias)


def embedding(state: tuple[Any, ...]) -> Embedding:
    if checked(state[0], int, STATE) != 1:
        raise _unknown_version("embedding", state[0])
    _, (weight,), _, (_bit_rate,) = checked(state, tuple[int, tuple[Any], Any, tuple[int]], STATE)
    return Embedding(weight)


def recurrent_cell(state: tuple[Any, ...]) -> RecurrentCell:
    kind, _biases, _, flags, linears = checked(state, tuple[str, Any, Any, list[int], Any], STATE)
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise Unsupported(
            f"its recurrent cell is of the kind {kind!r}, which torch.jit.quantized made",
            "Quantize the float model with quantize_dynamic.",
        )
    ih, hh = checked(linears, tuple[Any, Any], STATE)
    return RecurrentCell(ih, hh, reduce_range=bool(flags and flags[0]))


def sparse_linear(state: tuple[Any, ...]) -> SparseLinear:
    if len(state) == 3:
        weight, bias, (height, width) = checked(state, tuple[Any, Any, tuple[int, int]], STATE)
        return SparseLinear.from_dense(Linear(weight, bias), (height, width))
    checked(state, SPARSE_MATRIX, STATE)
    version, bias, height, width, scale, zero_point, per_tensor, row_starts, indices, values, rows, columns = state
    if version not in (1, 2):
        raise _unknown_version("sparse linear", version)
    require(values.dtype == np.uint8, "its sparse values are not bytes")
    require(min(height, width) > 0 and values.size % (height * width) == 0, "its sparse values do not fill its blocks")
    require(max(height, width) < 2**31, "its block shape is out of range")
    require(all(part.ndim == 1 and part.size for part in (scale, zero_point)), "its scale or zero point is malformed")
    blocks = (values.reshape(-1) ^ np.uint8(128)).view(np.int8).reshape(-1, height, width)
    chosen = 0 if per_tensor else slice(rows)
    scale, zero_point = np.asarray(scale[chosen]), np.asarray(zero_point[chosen])
    return SparseLinear((rows, columns), _unsigned(row_starts), _unsigned(indices), blocks, scale, zero_point, bias)


def float_context(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keep an XNNPACK context (a float layer of a mobile file) as a tuple, which the upgraded program unpacks."""
    *parameters, low, high = state
    checked((low, high), list[int | float | None], STATE)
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


def _unsigned(indices: Array) -> Array:
    """qnnpack narrows indices to the smallest unsigned type that fits, and saves them as the signed one."""
    require(indices.dtype.kind in "iu", "its sparse indices are not integers")
    return indices.view(f"u{indices.itemsize}")


def _unknown_version(what: str, version: object) -> Unsupported:
    return Unsupported(
        f"its {what} state has the unknown version {version}",
        "If a newer torch wrote it, upgrade qconvert; otherwise the file is damaged.",
    )
