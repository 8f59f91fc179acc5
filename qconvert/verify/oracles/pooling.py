"""Pooling, means and resampling. All keep their input's scale and zero point."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, Integers, in_float, oracle

Sizes = list[int]
SAMPLING_MODES, SAMPLING_EDGES = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


def _batched(x: Integers, rank: int) -> tuple[Integers, Any]:
    """`x` with a batch axis, and the index that removes the axis from a result if it was added."""
    return (replace(x, values=x.values[None]), 0) if x.values.ndim == rank + 1 else (x, ...)


def _overhang(size: tuple[int, ...], reach: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> Sizes:
    """How far the last window reaches past the padding. onnxruntime's own ceil_mode differs from torch's."""
    overhang = []
    for length, extent, hop, pad in zip(size, reach, stride, padding, strict=True):
        last_start = math.ceil((length + 2 * pad - extent) / hop) * hop
        overhang.append(last_start + extent - length - 2 * pad if ceil_mode and last_start < length + pad else 0)
    return overhang


def _padded(values: Array, before: Sizes, after: Sizes, fill: float) -> Array:
    return np.pad(values, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)


@oracle()
def max_pool(
    context: Context, x: Integers, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Answer:
    x, item = _batched(x, len(kernel))
    reach = [spacing * (size - 1) + 1 for spacing, size in zip(dilation, kernel, strict=True)]
    after = np.add(padding, _overhang(x.values.shape[2:], reach, stride, padding, ceil_mode)).tolist()
    values = _padded(x.values, padding, after, np.iinfo(x.qparams.dtype).min)
    values = values if x.is_bytes else values.astype(np.float64)
    pooled = ort.run("MaxPool", values, kernel_shape=kernel, strides=stride, dilations=dilation)[item]
    return Answer("MaxPool", replace(x, values=pooled).real(), x.qparams, pooled)


@oracle()
def avg_pool(
    context: Context,
    x: Integers,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Answer:
    x, item = _batched(x, len(kernel))
    window, none = {"kernel_shape": kernel, "strides": stride}, [0] * len(kernel)
    overhang = _overhang(x.values.shape[2:], kernel, stride, padding, ceil_mode)

    def means(values: Array, fill: float) -> Array:
        return ort.run("AveragePool", _padded(_padded(values, padding, padding, fill), none, overhang, 0), **window)

    counted = np.ones((1, 1, *x.values.shape[2:]), np.float32)
    share = divisor / math.prod(kernel) if divisor else means(counted, count_include_pad)
    real = (means(x.real(), 0) / share)[item]
    if divisor or any(overhang) or not x.is_bytes:
        return in_float("AveragePool", real, x.qparams)
    edges = {"pads": [*padding, *padding], "count_include_pad": int(count_include_pad)}
    integers = ort.run("QLinearAveragePool", *x.inputs, *x.qparams.inputs, **window, **edges)
    return Answer("QLinearAveragePool", real, x.qparams, integers[item])


@oracle()
def adaptive_avg_pool(context: Context, x: Integers, size: Sizes) -> Answer:
    x, item = _batched(x, len(size))
    real = x.real()
    for axis, count in enumerate(size, 2):
        length = real.shape[axis]
        places, windows = np.arange(length)[:, None], np.arange(count)
        inside = (windows * length // count <= places) & (places * count < (windows + 1) * length)
        averaged = ort.run("MatMul", np.moveaxis(real, axis, -1), (inside / inside.sum(axis=0)).astype(np.float32))
        real = np.moveaxis(averaged, -1, axis)
    if set(size) != {1} or not x.is_bytes:
        return in_float("MatMul", real[item], x.qparams)
    integers = ort.run("QLinearGlobalAveragePool", *x.inputs, *x.qparams.inputs, channels_last=0)
    return Answer("QLinearGlobalAveragePool", real[item], x.qparams, integers[item])


def _mean(values: Array, dims: Sizes, keepdim: bool) -> Array:
    return ort.run("ReduceMean", values.astype(np.float64), np.array(dims, np.int64), keepdims=int(keepdim))


@oracle()
def mean(context: Context, x: Integers, dims: Sizes, keepdim: bool) -> Answer:
    return in_float("ReduceMean", _mean(x.real(), dims, keepdim), x.qparams)


@oracle()
def std(context: Context, x: Integers, dims: Sizes, correction: float, keepdim: bool) -> Answer:
    real, count = x.real(), math.prod(x.values.shape[dim] for dim in dims)
    if count <= correction:
        raise ort.NoAnswer("the deviation of a single value is not defined")
    variance = _mean(np.square(real - _mean(real, dims, True)), dims, keepdim) * count / (count - correction)
    return in_float("ReduceMean", np.sqrt(variance), x.qparams)


@oracle()
def bilinear(context: Context, x: Integers, size: Sizes, align_corners: bool, scales: list[float | None]) -> Answer:
    real, corners = x.real(), "align_corners" if align_corners else "half_pixel"
    for axis, (count, scale) in enumerate(zip(size, scales, strict=True), 2):
        length = real.shape[axis]
        if count == length:  # torch copies such an axis, whatever the scale
            continue
        # Resize takes a scale or a size. Torch takes both, and the scale need not be the ratio of the sizes.
        if scale and scale > 1 and not align_corners and count == int(length * scale) + 1:
            # The size is one more than the scale gives. Past the edge, torch repeats the last value.
            # Resize skips an axis whose length would not change, so extend the axis until it does.
            extra = int(1 / max(scale - 1, 1e-3)) + 1
            real = real.take(range(length + extra), axis, mode="clip")
        follows_scale = scale and not align_corners and int(np.float32(real.shape[axis]) * np.float32(scale)) >= count
        factors = np.array([scale if index == axis else 1 for index in range(4)], np.float32)
        shape = np.array([count if index == axis else each for index, each in enumerate(real.shape)], np.int64)
        target = (factors, None) if follows_scale else (None, shape)
        real = ort.run("Resize", real, None, *target, mode="linear", coordinate_transformation_mode=corners)
        real = real.take(range(count), axis)
    return in_float("Resize", real, x.qparams)


@oracle()
def grid_sample(context: Context, x: Integers, grid: Array, mode: int, padding: int, align_corners: bool) -> Answer:
    how = {"mode": SAMPLING_MODES[mode], "padding_mode": SAMPLING_EDGES[padding], "align_corners": int(align_corners)}
    return in_float("GridSample", ort.run("GridSample", x.real(), grid.astype(np.float32), **how), x.qparams)
