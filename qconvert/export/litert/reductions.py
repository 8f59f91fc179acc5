"""Operators that work along axes: sums, extremes, softmax and the Fourier transform."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from qconvert.export.litert.elementwise import arctangent, broadcast, cast, for_arithmetic
from qconvert.export.litert.graph import (
    BOOL,
    BYTES,
    FLOAT,
    INT32,
    Element,
    LiteGraph,
    LiteValue,
    Tensor,
    constant,
    last,
)
from qconvert.export.litert.movement import concatenate
from qconvert.export.litert.rules import NoOperator, Result, element_of
from qconvert.export.litert.weighted import along_axis

INT64 = Element(torch.int64)


class Complex(NamedTuple):
    real: LiteValue
    imaginary: LiteValue


def reduce(
    graph: LiteGraph, code: str, x: LiteValue, dims: int | Sequence[int] | None = None, keepdim: bool = False
) -> LiteValue:
    if not x.rank:
        return x
    axes = [axis % x.rank for axis in ([dims] if isinstance(dims, int) else dims or range(x.rank))]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    kept = graph.like(x, code, [sorted(map(x.order.index, axes))], shape, keepDims=True)
    return kept if keepdim else graph.reshape(kept, [size for axis, size in enumerate(shape) if axis not in axes])


def _total(
    code: str, graph: LiteGraph, result: Result, x: LiteValue, *axes: Any, dtype: torch.dtype | None = None
) -> LiteValue:
    total = reduce(graph, code, cast(graph, x, for_arithmetic(result.dtype)), *axes)
    return cast(graph, total, element_of(result.dtype))


def _any(graph: LiteGraph, result: Result, x: LiteValue, *axes: Any) -> LiteValue:
    return cast(graph, reduce(graph, "REDUCE_ANY", cast(graph, x, BOOL), *axes), element_of(result.dtype))


def _extreme(name: str, graph: LiteGraph, result: Result, x: LiteValue, *axes: Any) -> LiteValue:
    return cast(graph, reduce(graph, f"REDUCE_{name}", _ordered(graph, x), *axes), x.element)


def _position(
    name: str, graph: LiteGraph, result: Result, x: LiteValue, dim: int | None = None, keepdim: bool = False
) -> LiteValue:
    x, axis = (graph.reshape(x, [-1]), 0) if dim is None else (x, dim % x.rank)
    shape, rows = x.shape[:axis] + x.shape[axis + 1 :], graph.stored(_ordered(graph, x))
    return graph.reshape(
        LiteValue.of(graph.add(f"ARG_{name}", [rows, [axis]], shape, INT64, outputType="INT64")), result.shape
    )


def _extreme_and_position(name: str, graph: LiteGraph, result: Result, x: LiteValue, *axes: Any) -> Any:
    values = _extreme(name, graph, result, x, *axes)
    return (values, _position(name, graph, result, x, *axes)) if axes else values


def _ordered(graph: LiteGraph, x: LiteValue) -> LiteValue:
    return cast(graph, x, INT32) if x.element == BOOL else x


def _topk(graph: LiteGraph, result: Result, x: LiteValue, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    order, rows = last(x, dim % x.rank), cast(graph, x, INT32) if x.element.dtype in (*BYTES, torch.bool) else x
    stored = graph.stored(rows if largest else graph.like(rows, "NEG"), order)
    values = LiteValue.of(graph.add("TOPK_V2", [stored, k], (*stored.shape[:-1], k), rows.element), order)
    graph.operators[-1].outputs.append(indices := Tensor(values.tensor.shape, INT32))
    values = values if largest else graph.like(values, "NEG")
    return cast(graph, values, x.element), cast(graph, LiteValue.of(indices, order), INT64)


def _sort(
    graph: LiteGraph, result: Result, x: LiteValue, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Any:
    return _topk(graph, result, x, x.shape[dim], dim, descending)


def _cumsum(graph: LiteGraph, result: Result, x: LiteValue, dim: int, dtype: torch.dtype | None = None) -> LiteValue:
    sums = graph.like(cast(graph, x, for_arithmetic(result.dtype)), "CUMSUM", [x.order.index(dim % x.rank)])
    return cast(graph, sums, element_of(result.dtype))


def _softmax(graph: LiteGraph, result: Result, x: LiteValue, dim: int, half_to_float: bool) -> LiteValue:
    return graph.like(graph.in_order(x, last(x, dim % x.rank)), "SOFTMAX", beta=1.0)


def _log_softmax(graph: LiteGraph, result: Result, x: LiteValue, dim: int, half_to_float: bool) -> LiteValue:
    return graph.like(graph.in_order(x, last(x, dim % x.rank)), "LOG_SOFTMAX")


def _real_fft(
    graph: LiteGraph, result: Result, x: LiteValue, dims: list[int], normalization: int, onesided: bool
) -> Complex:
    if len(dims) != 1:
        raise NoOperator("along several axes")
    axis, size = dims[0] % x.rank, x.shape[dims[0]]
    factor, count = size ** (-normalization / 2), result.shape[axis]
    if not onesided or size < 2 or size & (size - 1):  # LiteRT's own transform takes only powers of two
        basis = torch.fft.fft(torch.eye(size, dtype=torch.float64))[:count] * factor
        return Complex(*(along_axis(graph, x, axis, part) for part in (basis.real, basis.imag)))
    order = last(x, axis)
    shape = [x.shape[each] for each in order[:-1]]
    rows = graph.stored(graph.reshape(x.permute(order), [-1, 1, size]))
    spectrum = graph.add("RFFT2D", [rows, [1, size]], (math.prod(shape), 1, count), Element(torch.complex64))
    parts = [
        LiteValue(graph.add(code, [spectrum], spectrum.shape, FLOAT), result.shape, order) for code in ("REAL", "IMAG")
    ]
    return Complex(
        *(broadcast(graph, "MUL", [part, constant(factor, FLOAT)]) if normalization else part for part in parts)
    )


def _view_as_real(graph: LiteGraph, result: Result, x: Complex) -> LiteValue:
    return concatenate(graph, [graph.reshape(part, (*part.shape, 1)) for part in x], x.real.rank)


def _magnitude(graph: LiteGraph, result: Result, x: Complex) -> LiteValue:
    return graph.like(broadcast(graph, "ADD", [broadcast(graph, "MUL", [part, part]) for part in x]), "SQRT")


RULES: dict[str, Callable[..., Any]] = {
    **{f"a{name}": partial(_extreme, name.upper()) for name in ("max", "min")},
    **{f"arg{name}": partial(_position, name.upper()) for name in ("max", "min")},
    **{name: partial(_extreme_and_position, name.upper()) for name in ("max", "min")},
    "_fft_r2c": _real_fft,
    "_log_softmax": _log_softmax,
    "_softmax": _softmax,
    "any": _any,
    "cumsum": _cumsum,
    "mean": partial(_total, "MEAN"),
    "prod": partial(_total, "REDUCE_PROD"),
    "sort": _sort,
    "sum": partial(_total, "SUM"),
    "topk": _topk,
}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {
    "abs": _magnitude,
    "angle": lambda graph, _, x: arctangent(graph, x.imaginary, x.real),
    "view_as_real": _view_as_real,
}
