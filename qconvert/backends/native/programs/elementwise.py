"""Operators that compute each element on its own. A result has the memory order of its first input."""

import math
from ctypes import c_int64
from itertools import zip_longest
from typing import Any

import numpy as np

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import QPARAMS_BYTES, CKernel, Footprint
from qconvert.backends.native.programs.movement import dense
from qconvert.backends.native.programs.structs import Arithmetic, struct
from qconvert.backends.native.programs.values import (
    FLOAT32,
    UINT8,
    ByteQParams,
    Shape,
    View,
    ceil_div,
    checked,
    supported,
)
from qconvert.engines.base import Rounding
from qconvert.engines.releases import ZeroPoint
from qconvert.model.arrays import Array

TASK_ELEMENTS = 8192
ONE = np.float32(1)

Bounds = tuple[int, int]  # the lowest and highest uint8 result, which express a fused ReLU, ReLU6 or clamp
FULL_RANGE = (0, 255)

# The types and kernels of csrc/elementwise.h.
Clamp = struct("Clamp", (structs.Span, "span"), (structs.Saturation, "saturation"))
Quantize = struct("Quantize", (structs.Span, "span"), (c_int64, "adds_zero_point_after"))
ChooseQParams = struct("ChooseQParams", (c_int64, "ranges steps"))
RANGE_BYTES = 8  # a minimum and a maximum
BINARY = CKernel("binary", lambda op, _: Footprint(op.span.count, op.span.count, op.span.count))
CLAMP = CKernel("clamp", lambda op, _: Footprint(op.span.count, op.span.count))
LOOK_UP = CKernel("look_up", lambda span, _: Footprint(span.count, span.count, 256))
QUANTIZE = CKernel("quantize", lambda op, _: Footprint(op.span.count, 4 * op.span.count, 0, QPARAMS_BYTES))
DEQUANTIZE = CKernel("dequantize", lambda span, _: Footprint(4 * span.count, span.count, 0, QPARAMS_BYTES))
MIN_MAX = CKernel("min_max", lambda span, _: Footprint(RANGE_BYTES * ceil_div(span.count, span.chunk), 4 * span.count))
CHOOSE_QPARAMS = CKernel("choose_qparams", lambda op, _: Footprint(QPARAMS_BYTES, RANGE_BYTES * op.ranges))


def saturation(zero_point: int, bounds: Bounds) -> structs.Struct:
    supported(min(bounds) >= 0 and max(bounds) <= 255, "bounds are out of range")
    return structs.Saturation(zero_point, *bounds)


def constant_qparams(qparams: ByteQParams) -> View:
    """The QParams struct of csrc/program.h, as an operand."""
    return View.constant(np.array([tuple(checked(qparams))], "f4,i4"))


def quantize(builder: Builder, x: View, qparams: ByteQParams, zero_point: ZeroPoint = "fused") -> View:
    x = _dense_floats(builder, x)
    parameters = Quantize(_span(x), int(zero_point == "after"))
    return _map(builder, QUANTIZE, parameters, x, UINT8, qparams, None, constant_qparams(qparams))


def quantize_dynamic(builder: Builder, x: View, reduce_range: bool, zero_point: ZeroPoint) -> tuple[View, View]:
    """Quantizes `x` over its own range. Returns the integers, and the operand that holds their qparams."""
    x = _dense_floats(builder, x)
    tasks = ceil_div(x.size, TASK_ELEMENTS)
    ranges, qparams = View.empty((tasks, 2), FLOAT32), View.empty((1,), np.dtype("f4,i4"))
    builder.emit(MIN_MAX, tasks, _span(x), ranges, x, work=x.size // 8)
    builder.emit(CHOOSE_QPARAMS, 1, ChooseQParams(tasks, 127 if reduce_range else 255), qparams, ranges, work=0)
    parameters = Quantize(_span(x), int(zero_point == "after"))
    return _map(builder, QUANTIZE, parameters, x, UINT8, None, None, qparams), qparams


def dequantize(builder: Builder, x: View) -> View:
    qparams = constant_qparams(x.quantized)
    return _map(builder, DEQUANTIZE, _span(x), dense(builder, x), FLOAT32, None, None, qparams)


def clamp(builder: Builder, x: View, bounds: Bounds) -> View:
    qparams, parameters = x.quantized, Clamp(_span(x), saturation(0, bounds))
    return _map(builder, CLAMP, parameters, dense(builder, x), UINT8, qparams)


def look_up(builder: Builder, x: View, table: Array, qparams: ByteQParams) -> View:
    """`table` has the result for each of the 256 inputs."""
    supported(x.dtype == table.dtype == UINT8, "a tensor is not uint8")
    return _map(builder, LOOK_UP, _span(x), dense(builder, x), UINT8, qparams, View.constant(table))


def add(builder: Builder, a: View, b: View, qparams: ByteQParams, bounds: Bounds, rounding: Rounding) -> View:
    if rounding == "qnnpack" and not (len(a.shape) == len(b.shape) and a.shape == b.shape):
        rounding = "fbgemm"  # torch broadcasts without qnnpack
    return _binary(builder, add_parameters(a.quantized, b.quantized, qparams, bounds, rounding), a, b, qparams)


def add_parameters(a: ByteQParams, b: ByteQParams, result: ByteQParams, bounds: Bounds, rounding: Rounding) -> Any:
    op = structs.Binary(saturation=saturation(checked(result).zero_point, bounds))
    with np.errstate(all="ignore"):
        ratios = [float(np.float32(x.scale) / np.float32(result.scale)) for x in (a, b)]
    if rounding == "qnnpack" and 2**-14 <= max(ratios) < 2**8:  # qnnpack takes no other ratios
        bits = 21 - math.floor(math.log2(max(ratios)))
        op.arithmetic, op.zero_points = Arithmetic.ADD_QNNPACK, (a.zero_point, b.zero_point)
        op.multipliers = tuple(round(ratio * 2**bits) for ratio in ratios)
        op.shift = min(bits, 32)  # from 32 bits on, every sum rounds to 0
    else:
        op.arithmetic, op.scales = Arithmetic.ADD_FBGEMM, (a.scale, b.scale)
        op.offsets = tuple(-x.zero_point * float(np.float32(x.scale)) for x in (a, b))
        op.output_multiplier = ONE / np.float32(result.scale)
    return op


def mul(builder: Builder, a: View, b: View, qparams: ByteQParams, bounds: Bounds) -> View:
    left, right = a.quantized, b.quantized
    with np.errstate(all="ignore"):
        multiplier = np.float32(left.scale) * np.float32(right.scale) * (ONE / np.float32(checked(qparams).scale))
    supported(np.isfinite(multiplier), "the scales can give NaN, which `exact` clamps in another way")
    op = structs.Binary(
        arithmetic=Arithmetic.MUL,
        zero_points=(left.zero_point, right.zero_point),
        output_multiplier=multiplier,
        saturation=saturation(qparams.zero_point, bounds),
    )
    return _binary(builder, op, a, b, qparams)


def _binary(builder: Builder, op: Any, a: View, b: View, qparams: ByteQParams) -> View:
    shape = _broadcast(a.shape, b.shape)
    order = next((x.order for x in (a, b) if x.shape == shape), range(len(shape)))
    a, b = (dense(builder, x.expand(shape), order) for x in (a, b))
    op.span = _span(a)
    return _map(builder, BINARY, op, a, UINT8, qparams, b)


def _broadcast(first: Shape, second: Shape) -> Shape:
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    supported(all(a == b or a == 1 or b == 1 for a, b in pairs), "the shapes do not broadcast")
    return tuple(a if a == b or b == 1 else b for a, b in pairs)


def _dense_floats(builder: Builder, x: View) -> View:
    supported(x.dtype == FLOAT32, "a tensor is not float32")
    return dense(builder, x)


def _span(x: View) -> structs.Struct:
    return structs.Span(x.size, TASK_ELEMENTS)


def _map(
    builder: Builder,
    kernel: CKernel,
    parameters: structs.Struct,
    x: View,
    dtype: np.dtype[Any],
    qparams: ByteQParams | None,
    *operands: View | None,
) -> View:
    """Emit an instruction over the dense tensor `x`. The result has `dtype` and `qparams`."""
    result = View.empty(x.shape, dtype, qparams, x.order)
    builder.emit(kernel, ceil_div(x.size, TASK_ELEMENTS), parameters, result, x, *operands, work=x.size // 4)
    return result
