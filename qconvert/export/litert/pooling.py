"""Pooling and resampling. In int8, each result keeps its input's scale and zero point."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from qconvert.export.encodings import NHWC
from qconvert.export.litert import reductions
from qconvert.export.litert.elementwise import broadcast
from qconvert.export.litert.graph import FLOAT, INT32, Element, LiteGraph, LiteValue, constant
from qconvert.export.litert.movement import concatenate, gather, narrow, pad
from qconvert.export.litert.rules import NoInt8, Result, Weight
from qconvert.export.litert.weighted import Sizes, along_axis, convolution, margins, windowed
from qconvert.export.passes.pooling import each_axis
from qconvert.ir.ops import NEAREST
from qconvert.model.catalog import RANKS
from qconvert.script.values import leaves


def _pool(
    graph: LiteGraph, code: str, x: LiteValue, sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes
) -> LiteValue:
    """Pools the last axes. An average counts no padding, so the caller adds that."""
    rank, leading = len(sizes), x.shape[: -len(sizes)]
    if rank == 3:
        planes = _pool(graph, code, x, sizes[1:], kernel[1:], stride[1:], padding[1:])
        lines = graph.reshape(planes, (*leading, x.shape[-3], -1))
        pooled = _pool(graph, code, lines, (sizes[0], lines.shape[-1]), (kernel[0], 1), (stride[0], 1), (padding[0], 0))
        return graph.reshape(pooled, (*leading, *sizes))
    window = [
        [first] * (2 - rank) + list(each)
        for first, each in zip((1, 1, 1, 0), (sizes, kernel, stride, padding), strict=True)
    ]
    image = graph.reshape(x, (-1, leading[-1], *[1] * (2 - rank), *x.shape[-rank:]))
    padded = pad if x.element.zero_point == _lowest(x) else _with_edges
    image, options = windowed(graph, image, window[0], window[1], window[2], window[3], padded)
    shape = (*image.shape[:2], *window[0])
    pooled = graph.like(image, code, [], shape, filterHeight=window[1][0], filterWidth=window[1][1], **options)
    return graph.reshape(pooled, (*leading, *sizes))


def _with_edges(graph: LiteGraph, x: LiteValue, sizes: list[tuple[int, int]]) -> LiteValue:
    """Pads by repeating the edges, which changes no window's maximum. XNNPACK cannot pad with the lowest value."""
    for axis, (before, after) in enumerate(sizes, 2):
        first, final = (narrow(graph, x, axis, index, 1) for index in (0, x.shape[axis] - 1))
        x = concatenate(graph, [*[first] * before, x, *[final] * after], axis)
    return x


def _lowest(x: LiteValue) -> float:
    return -math.inf if x.element == FLOAT else torch.iinfo(x.element.dtype).min


def _max_pool(
    rank: int,
    graph: LiteGraph,
    result: Result,
    x: LiteValue,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> LiteValue:
    window = kernel, stride or kernel, padding, dilation
    kernel, stride, padding, dilation = (each_axis(rank, each) for each in window)
    sizes = result.shape[-rank:]
    if max(dilation) == 1:
        return _pool(graph, "MAX_POOL_2D", x, sizes, kernel, stride, padding)
    # LiteRT has no dilation, so the members of each window are gathered next to each other.
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    x = pad(graph, x, margins(x.shape[-rank:], sizes, spans, stride, padding), _lowest(x))
    for axis, size, k, s, d in zip(range(x.rank - rank, x.rank), sizes, kernel, stride, dilation, strict=True):
        x = gather(graph, x, axis, [window * s + member * d for window in range(size) for member in range(k)])
    return _pool(graph, "MAX_POOL_2D", x, sizes, kernel, kernel, [0] * rank)


def _avg_pool(
    rank: int,
    graph: LiteGraph,
    result: Result,
    x: LiteValue,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> LiteValue:
    kernel, stride, padding = (each_axis(rank, each) for each in (kernel, stride or kernel, padding))
    lengths, sizes, counts = x.shape[-rank:], result.shape[-rank:], []
    if tuple(kernel) == lengths and not any(padding) and not divisor_override:
        return reductions.reduce(graph, "MEAN", x, range(-rank, 0), keepdim=True)
    for length, size, k, s, p in zip(lengths, sizes, kernel, stride, padding, strict=True):
        starts, counted = np.arange(size) * s - p, p * count_include_pad
        counts.append(np.minimum(starts + k, length + counted) - np.maximum(starts, -counted))
    divisors = np.array(divisor_override or reduce(np.multiply.outer, counts))
    x = pad(graph, x, margins(lengths, sizes, kernel, stride, padding))
    if x.element == FLOAT:
        means, factors = (
            _pool(graph, "AVERAGE_POOL_2D", x, sizes, kernel, stride, [0] * rank),
            math.prod(kernel) / divisors,
        )
        return means if (factors == 1).all() else broadcast(graph, "MUL", [means, constant(factors, FLOAT)])
    if divisors.min() != divisors.max() or divisors.min() < 0:
        raise NoInt8("the windows differ in size")
    # XNNPACK takes no AVERAGE_POOL_2D in int8, but it takes a depthwise convolution.
    x = graph.reshape(x, (-1, *x.shape[-rank - 1 :]))
    ones = constant(torch.ones(x.shape[1], 1, *kernel), Element(torch.int8))
    weight = Weight(ones, np.array(1 / divisors.max()), np.array(0))
    return graph.reshape(
        convolution(graph, x.element, x, weight, None, stride, [0], [1], groups=x.shape[1]), result.shape
    )


def _adaptive_windows(length: int, size: int) -> list[range]:
    return [range(index * length // size, -(-(index + 1) * length // size)) for index in range(size)]


def _adaptive_avg_pool(rank: int, graph: LiteGraph, result: Result, x: LiteValue, size: Any) -> LiteValue:
    windows = {axis: _adaptive_windows(x.shape[axis], result.shape[axis]) for axis in range(x.rank - rank, x.rank)}
    if all(len(set(map(len, each))) == 1 for each in windows.values()):
        kernel, stride = [len(each[0]) for each in windows.values()], []
        for (axis, each), width in zip(windows.items(), kernel, strict=True):
            steps = {b.start - a.start for a, b in zip(each, each[1:], strict=False)} or {width}  # noqa: RUF007
            is_regular = len(steps) == 1 and steps != {0}
            stride.append(steps.pop() if is_regular else width)
            x = x if is_regular else gather(graph, x, axis, [member for window in each for member in window])
        return _avg_pool(rank, graph, result, x, kernel, stride)
    if x.element != FLOAT:
        raise NoInt8("the windows differ in size")
    for axis, each in windows.items():
        shares = [[(index in window) / len(window) for index in range(x.shape[axis])] for window in each]
        x = along_axis(graph, x, axis, torch.tensor(shares))
    return x


def _adaptive_max_pool(rank: int, graph: LiteGraph, result: Result, x: LiteValue, size: Any) -> tuple[LiteValue, None]:
    kernel = []
    for axis in range(x.rank - rank, x.rank):
        windows = _adaptive_windows(x.shape[axis], result.shape[axis])
        kernel.append(width := max(map(len, windows)))
        members = [min(window.start + index, window[-1]) for window in windows for index in range(width)]
        x = x if members == list(range(x.shape[axis])) else gather(graph, x, axis, members)
    return _max_pool(rank, graph, result, x, kernel), None


def _scales(rank: int, given: Any) -> list[float | None]:
    """Torch's overloads give the scale factors as one list, as separate arguments, or not at all."""
    return [*leaves(given), *[None] * rank][:rank]


def _nearest(
    resample: Callable[..., torch.Tensor],
    graph: LiteGraph,
    result: Result,
    x: LiteValue,
    size: Any,
    *given: Any,
) -> LiteValue:
    """Torch has several rules for where an element comes from, so its operator is applied to the coordinates."""
    scales, sources = _scales(x.rank - 2, given), {}
    grids = torch.meshgrid(*(torch.arange(float(length)) for length in x.shape[2:]), indexing="ij")
    for axis, grid in enumerate(grids, 2):
        moved = resample(grid[None, None].contiguous(), result.shape[2:], *scales)
        sources[axis] = moved.movedim(axis, 0).flatten(1)[:, 0].long()
    factors = {axis: len(each) / x.shape[axis] for axis, each in sources.items()}
    is_repeated = all(torch.equal(each, torch.arange(len(each)) // factors[axis]) for axis, each in sources.items())
    if x.rank == 4 and is_repeated and set(factors.values()) <= {1, 2, 4, 8}:  # others could round in another way
        return graph.like(graph.in_order(x, NHWC), "RESIZE_NEAREST_NEIGHBOR", [result.shape[2:]], result.shape)
    for axis, each in sources.items():
        x = gather(graph, x, axis, constant(each, INT32))
    return x


def _bilinear(graph: LiteGraph, result: Result, x: LiteValue, size: Any, align_corners: bool, *given: Any) -> LiteValue:
    scales = dict(enumerate(_scales(2, given), 2))
    if align_corners or all(not scale or x.shape[axis] * scale == result.shape[axis] for axis, scale in scales.items()):
        options = {"alignCorners": align_corners, "halfPixelCenters": not align_corners}
        return graph.like(graph.in_order(x, NHWC), "RESIZE_BILINEAR", [result.shape[2:]], result.shape, **options)
    if x.element != FLOAT:
        raise NoInt8("the scale factor is not the ratio of the sizes")
    for axis, scale in scales.items():
        shares = torch.ops.aten.upsample_linear1d(torch.eye(x.shape[axis])[None], [result.shape[axis]], False, scale)
        x = along_axis(graph, x, axis, shares[0].T)
    return x


def _without_indices(rule: Callable[..., LiteValue]) -> Callable[..., tuple[LiteValue, None]]:
    return lambda *args: (rule(*args), None)


# These rules take floats and 8-bit integers alike.
KEEPING_QPARAMS: dict[str, Callable[..., Any]] = {
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in RANKS},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in RANKS},
    **{f"{start}adaptive_avg_pool{rank}d": partial(_adaptive_avg_pool, rank) for rank in RANKS for start in ("", "_")},
    "upsample_bilinear2d": _bilinear,
}
RULES: dict[str, Callable[..., Any]] = {
    **KEEPING_QPARAMS,
    **{f"max_pool{rank}d_with_indices": _without_indices(partial(_max_pool, rank)) for rank in RANKS},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_max_pool, rank) for rank in RANKS},
    **{name: partial(_nearest, getattr(torch.ops.aten, name).default) for name in NEAREST},
}
