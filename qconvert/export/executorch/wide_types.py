"""Decomposes the operators that ExecuTorch's kernels get wrong on integers or on float64.

Its `sum` adds in float32. Its `pow`, `fmod` and truncating `div` pass integers through float64. Its `remainder` gives
an integer the sign of the dividend, and rounds a float64 to float32. Its compiler rounds a scalar operand to float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.pt2.pairs import name_of
from qconvert.script.values import leaves

aten = torch.ops.aten
# The kernels that round a result of this type, and that no decomposition here replaces.
ROUNDING = {
    "pow": torch.int64,
    **dict.fromkeys(
        ["linalg_vector_norm", "native_group_norm", "native_layer_norm", "upsample_bilinear2d"], torch.float64
    ),
}


def refuse_rounding_kernels(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if (dtype := ROUNDING.get(name_of(node))) and next(iter(leaves(node.meta["val"]))).dtype == dtype:
            raise Unsupported(
                f"ExecuTorch computes aten::{name_of(node)} with fewer bits than {dtype} has",
                "Export as .pt2, or export a part without it with --module.",
            )


def _is_integer(a: Tensor | float, b: Tensor | float) -> bool:
    dtype = torch.result_type(a, b)
    return not (dtype.is_floating_point or dtype.is_complex)


def _with_float64_number(function: Callable[..., Tensor], a: Any, b: Any, alpha: float = 1, **options: Any) -> Any:
    if (isinstance(a, Tensor) and isinstance(b, Tensor)) or torch.result_type(a, b) != torch.float64:
        return NotImplemented
    operands = (x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64) for x in (a, b * alpha))
    return function(*operands, **options)


def _sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    if dtype not in (torch.int32, torch.int64, torch.float64) or not x.numel():
        return NotImplemented
    axes, x = [dim % x.ndim for dim in dims or range(x.ndim)] if x.ndim else [], x.to(dtype, copy=True)
    for axis in axes:
        x = x.cumsum(axis, dtype=dtype).narrow(axis, x.shape[axis] - 1, 1)
    return x if keepdim else x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _remainder(a: Any, b: Any) -> Any:
    if _is_integer(a, b):
        return a - torch.div(a, b, rounding_mode="floor") * b
    if torch.result_type(a, b) != torch.float64:
        return NotImplemented
    rest = torch.fmod(a, b)
    return torch.where(rest.sign() * b < 0, rest + b, rest)


def _divide(a: Tensor, b: Tensor | float, *, rounding_mode: str | None) -> Any:
    if rounding_mode != "trunc" or not _is_integer(a, b):
        return _with_float64_number(torch.div, a, b, rounding_mode=rounding_mode)
    floor = torch.div(a, b, rounding_mode="floor")
    return torch.where((floor < 0) & (floor * b != a), floor + 1, floor)


def _fmod(a: Tensor, b: Tensor | float) -> Any:
    return a - _divide(a, b, rounding_mode="trunc") * b if _is_integer(a, b) else NotImplemented


def _power(x: Tensor, exponent: float) -> Any:
    if x.dtype != torch.int64 or type(exponent) is not int:
        return NotImplemented
    if exponent < 2:
        return x.clone() if exponent else torch.ones_like(x)
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{
        overload: partial(_with_float64_number, operator)
        for operator in (aten.add, aten.div, aten.mul, aten.sub)
        for overload in (operator.Scalar, operator.Tensor)
    },
    **dict.fromkeys([aten.div.Scalar_mode, aten.div.Tensor_mode], _divide),
    **dict.fromkeys([aten.fmod.Scalar, aten.fmod.Tensor], _fmod),
    **dict.fromkeys([aten.remainder.Scalar, aten.remainder.Tensor], _remainder),
    aten.pow.Tensor_Scalar: _power,
    aten.sum.dim_IntList: _sum,
}
