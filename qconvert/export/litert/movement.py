"""Operators that only move elements. An 8-bit result keeps its input's scale and zero point."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from qconvert.export.litert.elementwise import alike, broadcast, cast
from qconvert.export.litert.graph import BOOL, INT32, LiteGraph, LiteValue, arranged, constant
from qconvert.export.litert.rules import NoOperator, Result


def narrow(graph: LiteGraph, x: LiteValue, axis: int, start: int, count: int, step: int = 1) -> LiteValue:
    if count == x.shape[axis]:
        return x
    shape, starts = x.resized(axis, count), [start * (each == axis) for each in x.order]
    if step == 1 or count == 1:
        return graph.like(x, "SLICE", [starts, arranged(shape, x.order)], shape)
    ends = arranged(x.resized(axis, start + (count - 1) * step + 1), x.order)
    return graph.like(x, "STRIDED_SLICE", [starts, ends, [step if each == axis else 1 for each in x.order]], shape)


def pad(graph: LiteGraph, x: LiteValue, margins: Sequence[tuple[int, int]], fill: float | None = None) -> LiteValue:
    """`margins` are for the last axes, and crop where they are negative. `fill` defaults to the zero point."""
    margins = [(0, 0)] * (x.rank - len(margins)) + list(margins)
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    if any(map(sum, added)):
        shape = [size + sum(each) for size, each in zip(x.shape, added, strict=True)]
        sizes = [added[axis] for axis in x.order]
        if fill is None or fill == x.element.zero_point:
            x = graph.like(x, "PAD", [sizes], shape)
        else:
            x = graph.like(x, "PADV2", [sizes, cast(graph, fill, x.element).tensor], shape)
    for axis, (before, after) in enumerate(margins):
        x = narrow(graph, x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x


def concatenate(graph: LiteGraph, parts: Sequence[LiteValue], axis: int) -> LiteValue:
    """The parts must all have the same element type."""
    if len(parts) == 1:
        return parts[0]
    first = next((each for each in parts if each.tensor.data is None), parts[0])
    shape = arranged(first.resized(axis, sum(each.shape[axis] for each in parts)), first.order)
    inputs = [graph.stored(each, first.order) for each in parts]
    return LiteValue.of(
        graph.add("CONCATENATION", inputs, shape, first.element, axis=first.order.index(axis)), first.order
    )


def gather(graph: LiteGraph, x: LiteValue, axis: int, indices: LiteValue | Sequence[int]) -> LiteValue:
    """Replaces the axis with those of `indices`."""
    indices = indices if isinstance(indices, LiteValue) else constant(indices, INT32)
    if indices.constant is not None or indices.element.dtype != torch.int64:
        indices = cast(graph, indices, INT32)
    flat = graph.stored(graph.reshape(indices, [-1]))
    rows = graph.like(x, "GATHER", [flat], x.resized(axis, flat.shape[0]), axis=x.order.index(axis))
    return graph.reshape(rows, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def flip(graph: LiteGraph, x: LiteValue, axes: Sequence[int]) -> LiteValue:
    if x.constant is not None:
        return constant(x.constant.flip(list(axes)), x.element, x.tensor.name)
    for axis in axes:
        x = gather(graph, x, axis % x.rank, range(x.shape[axis])[::-1])
    return x


def non_empty(parts: Sequence[LiteValue]) -> list[LiteValue]:
    return [each for each in parts if math.prod(each.shape)]


def _slice(
    graph: LiteGraph, result: Result, x: LiteValue, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> LiteValue:
    kept = range(x.shape[dim])[start:end:step]
    return narrow(graph, x, dim % x.rank, kept.start, len(kept), step)


def _select(graph: LiteGraph, result: Result, x: LiteValue, dim: int, index: int) -> LiteValue:
    return graph.reshape(narrow(graph, x, dim % x.rank, index % x.shape[dim], 1), result.shape)


def _split(graph: LiteGraph, result: Result, x: LiteValue, sizes: list[int], dim: int = 0) -> list[LiteValue]:
    starts = accumulate(sizes, initial=0)
    return [narrow(graph, x, dim % x.rank, start, size) for start, size in zip(starts, sizes, strict=False)]


def _cat(graph: LiteGraph, result: Result, tensors: list[LiteValue], dim: int = 0) -> LiteValue:
    return concatenate(graph, alike(graph, non_empty(tensors), result.dtype), dim % len(result.shape))


def _constant_pad(graph: LiteGraph, result: Result, x: LiteValue, sizes: list[int], value: float = 0) -> LiteValue:
    return pad(graph, x, list(zip(sizes[::2], sizes[1::2], strict=True))[::-1], value)


def _repeat(graph: LiteGraph, result: Result, x: LiteValue, repeats: list[int]) -> LiteValue:
    x = graph.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    return graph.like(x, "TILE", [arranged(repeats, x.order)], result.shape)


def _slice_scatter(
    graph: LiteGraph,
    result: Result,
    x: LiteValue,
    source: LiteValue,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> LiteValue:
    (x, source), axis, size = alike(graph, [x, source], result.dtype), dim % x.rank, x.shape[dim]
    places = range(size)[start:end:step]
    if step == 1:
        before, after = narrow(graph, x, axis, 0, places.start), places.start + len(places)
        return concatenate(graph, non_empty([before, source, narrow(graph, x, axis, after, size - after)]), axis)
    sources = [size + places.index(index) if index in places else index for index in range(size)]
    return gather(graph, concatenate(graph, [x, source], axis), axis, sources)


def _select_scatter(
    graph: LiteGraph, result: Result, x: LiteValue, source: LiteValue, dim: int, index: int
) -> LiteValue:
    source, index = graph.reshape(source, x.resized(dim % x.rank, 1)), index % x.shape[dim]
    return _slice_scatter(graph, result, x, source, dim, index, index + 1)


def _copy(
    graph: LiteGraph, result: Result, target: LiteValue, source: LiteValue | float, non_blocking: bool = False
) -> LiteValue:
    return graph.expand(alike(graph, [source], result.dtype)[0], result.shape)


def _index(graph: LiteGraph, result: Result, x: LiteValue, indices: list[LiteValue | None]) -> LiteValue:
    """Merges the indexed axes into one, and gathers from that."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.element.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise NoOperator("with a mask")
    axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    before, after = others[:place], others[place:]
    merged = graph.reshape(
        x.permute([*before, *axes, *after]), (*arranged(x.shape, before), -1, *arranged(x.shape, after))
    )
    flat = constant(0, INT32)
    for axis, index in given.items():
        flat = _sum(graph, flat, x.shape[axis], _from_start(graph, cast(graph, index, INT32), x.shape[axis]))
    return gather(graph, merged, place, flat)


def _from_start(graph: LiteGraph, index: LiteValue, size: int) -> LiteValue:
    if index.constant is not None:
        return constant(index.constant % size, INT32)
    is_negative = broadcast(graph, "LESS", [index, 0], BOOL)
    return broadcast(graph, "SELECT_V2", [is_negative, broadcast(graph, "ADD", [index, size]), index], INT32)


def _sum(graph: LiteGraph, a: LiteValue, factor: int, b: LiteValue) -> LiteValue:
    """`a * factor + b`, for indices."""
    if a.constant is None:
        return broadcast(graph, "ADD", [broadcast(graph, "MUL", [a, factor]), b])
    if b.constant is None:
        return broadcast(graph, "ADD", [b, constant(a.constant * factor, INT32)])
    return constant(a.constant * factor + b.constant, INT32)


def _gather_elements(
    graph: LiteGraph, result: Result, x: LiteValue, dim: int, index: LiteValue, sparse_grad: bool = False
) -> LiteValue:
    places = [torch.arange(size).view(-1, *[1] * (x.rank - axis - 1)) for axis, size in enumerate(index.shape)]
    indices = [index if axis == dim % x.rank else constant(each, INT32) for axis, each in enumerate(places)]
    return _index(graph, result, x, list(indices))


def _diagonal(graph: LiteGraph, result: Result, x: LiteValue, *args: int) -> LiteValue:
    """Finds where each element comes from by applying torch's operator to the elements' indices."""
    sources = torch.diagonal(torch.arange(math.prod(x.shape)).view(x.shape), *args)
    return gather(graph, graph.reshape(x, [-1]), 0, constant(sources, INT32))


def _unfold(graph: LiteGraph, result: Result, x: LiteValue, dim: int, size: int, step: int) -> LiteValue:
    axis = dim % x.rank
    windows = gather(graph, x, axis, constant(torch.arange(x.shape[axis]).unfold(0, size, step), INT32))
    return windows.permute([*(each for each in range(windows.rank) if each != axis + 1), axis + 1])


def _reshape(graph: LiteGraph, result: Result, x: LiteValue, shape: Any = None) -> LiteValue:
    if isinstance(shape, torch.dtype):
        raise NoOperator("as another type")
    return graph.reshape(x, result.shape)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["alias", "clone", "detach", "lift_fresh_copy"], lambda graph, _, x, **options: x),
    **dict.fromkeys(["view", "_unsafe_view", "squeeze", "unsqueeze"], _reshape),
    "cat": _cat,
    "constant_pad_nd": _constant_pad,
    "copy": _copy,
    "diagonal": _diagonal,
    "embedding": lambda graph, _, table, indices, *options: gather(graph, table, 0, indices),
    "expand": lambda graph, result, x, *_, **options: graph.expand(x, result.shape),
    "flip": lambda graph, _, x, dims: flip(graph, x, dims),
    "gather": _gather_elements,
    "index": _index,
    "index_select": lambda graph, result, x, dim, index: graph.reshape(
        gather(graph, x, dim % x.rank, index), result.shape
    ),
    "permute": lambda graph, _, x, dims: x.permute(dims),
    "repeat": _repeat,
    "select": _select,
    "select_scatter": _select_scatter,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": _split,
    "unfold": _unfold,
}
