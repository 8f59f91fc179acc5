"""Copies between memory formats."""

from collections.abc import Iterable, Sequence
from ctypes import c_int64
from math import prod
from typing import Any

from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import CKernel, Footprint
from qconvert.backends.native.programs.structs import struct
from qconvert.backends.native.programs.values import Shape, View, ceil_div, extent, supported

TASK_BYTES = 16384
COPY_AXES = 10
Copy = struct(  # as in csrc/copy.h
    "Copy",
    (c_int64, "axes"),
    (c_int64 * COPY_AXES, "size input_strides output_strides"),
    (c_int64, "element_bytes chunk"),
)


def _footprint(copy: Any, _: bool) -> Footprint:
    size, sides = copy.size[: copy.axes], (copy.output_strides, copy.input_strides)
    return Footprint(*(extent(size, strides[: copy.axes]) - 1 + copy.element_bytes for strides in sides))


COPY = CKernel("copy", _footprint)


def copy(builder: Builder, output: View, x: View) -> View:
    """Copy between two views of the same shape and dtype."""
    if (output.shape, output.dtype) != (x.shape, x.dtype):
        raise ValueError(f"{x.dtype} {x.shape} cannot be copied to {output.dtype} {output.shape}")
    # Each axis is (size, input stride, output stride), and the bytes of an element are the innermost one.
    # Axes that are adjacent on both sides merge.
    itemsize = x.dtype.itemsize
    axes = [(itemsize, 1, 1)]
    for axis in reversed(output.order):
        size, input_stride, output_stride = x.shape[axis], x.strides[axis] * itemsize, output.strides[axis] * itemsize
        if axis > 0 and size == 1:  # the batch axis stays, so that a slice of one sample needs no program of its own
            continue
        inner_size, inner_input, inner_output = axes[0]
        if (input_stride, output_stride) == (inner_size * inner_input, inner_size * inner_output):
            axes[0] = (size * inner_size, inner_input, inner_output)
        else:
            axes.insert(0, (size, input_stride, output_stride))
    element_bytes = axes.pop()[0]
    supported(len(axes) <= COPY_AXES, "a tensor has too many axes")
    sizes, input_strides, output_strides = zip(*[(1, 0, 0)] * (2 - len(axes)), *axes, strict=True)
    chunk = ceil_div(TASK_BYTES, sizes[-1] * element_bytes)
    parameters = Copy(len(sizes), sizes, input_strides, output_strides, element_bytes, chunk)
    tasks = prod(sizes[:-2]) * ceil_div(sizes[-2], chunk)
    builder.emit(COPY, tasks, parameters, output, x, work=prod(sizes) * ceil_div(element_bytes, 32))
    return output


def dense(builder: Builder, x: View, order: Iterable[int] | None = None) -> View:
    """Returns `x` without gaps, copied only if necessary. `order` is that of its axes in memory, by default its own."""
    order = x.order if order is None else tuple(order)
    return x if x.is_dense(order) else copy(builder, View.empty(x.shape, x.dtype, x.qparams, order), x)


def reshape(builder: Builder, x: View, shape: Sequence[int]) -> View:
    return dense(builder, x, range(len(x.shape))).view(shape)


def output(builder: Builder, x: View, order: Shape | None = None) -> View:
    """Declare the next output: a dense tensor with its axes in this order, or else in their own."""
    order = x.order if order is None else order
    if not (builder.can_output(x) and x.is_dense(order)):
        x = copy(builder, View.empty(x.shape, x.dtype, x.qparams, order), x)
    builder.output(x, order)
    return x


def cat(builder: Builder, parts: Sequence[View], axis: int, order: tuple[int, ...]) -> View:
    """Concatenate tensors that have the same qparams. `order` is that of the result's axes in memory."""
    first = parts[0]
    supported(-len(first.shape) <= axis < len(first.shape), "the axis is out of range")
    axis %= len(first.shape)
    kinds = [(len(x.shape), x.shape[:axis], x.shape[axis + 1 :], x.dtype, x.qparams) for x in parts]
    supported(all(kind == kinds[0] for kind in kinds), "the tensors do not fit together")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    result, start = View.empty(shape, first.dtype, first.qparams, order), 0
    for x in parts:
        copy(builder, result.narrow(axis, start, x.shape[axis]), x)
        start += x.shape[axis]
    return result
