"""Conversions, activations, sums, products and concatenations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qconvert.model.arrays import Array, QuantizedArray
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, Integers, dynamic_qparams, in_float, is_tie, oracle


@oracle()
def quantize(context: Context, x: Array, scale: float, zero_point: int, dtype: np.dtype[Any]) -> Answer:
    if np.isnan(x).any():
        raise ort.NoAnswer("its input holds NaN, which quantizes to an arbitrary integer")
    qparams = Integers.of(np.empty(0, dtype), scale, int(zero_point)).qparams
    return Answer("QuantizeLinear", x.astype(np.float32), qparams)


@oracle()
def choose_qparams(context: Context, x: Array, reduce_range: bool) -> Answer:
    scale, zero_point, _ = dynamic_qparams(x, context.reduces(reduce_range))
    return Answer("NumPy", np.array([scale]), states=[Answer("NumPy", np.array([zero_point]), name="zero point")])


@oracle()
def quantize_per_channel(
    context: Context, x: Array, scale: Array, zero_point: Array, axis: int, dtype: np.dtype[Any]
) -> Answer:
    """Answers with the dequantized result, which is how a per-channel tensor is compared."""
    step, shift = (_along(axis, each, x) for each in (scale, zero_point))
    if dtype.itemsize > 1 or zero_point.dtype.kind == "f":  # QuantizeLinear takes only bytes, with whole zero points
        steps, bounds = x / step + shift, np.iinfo(dtype)
        real = (np.rint(steps).clip(bounds.min, bounds.max) - shift) * step
        return Answer("NumPy", real, margin=is_tie(steps) * step)
    qparams = scale.astype(np.float32), zero_point.astype(dtype)
    real = ort.run("DequantizeLinear", ort.run("QuantizeLinear", x, *qparams, axis=axis), *qparams, axis=axis)
    return Answer("QuantizeLinear", real, margin=is_tie(x / step) * step)


@oracle()
def dequantize(context: Context, x: Integers | QuantizedArray) -> Answer:
    if isinstance(x, Integers):
        return Answer("DequantizeLinear", x.real())
    if x.has_float_zero_points or x.values.itemsize > 1:  # DequantizeLinear takes no such zero points
        scale, zero_point = (_along(x.axis, each, x.values) for each in (x.scale, x.zero_point))
        return Answer("NumPy", (x.values - zero_point) * scale)
    qparams = x.scale.astype(np.float32), x.zero_point.astype(x.values.dtype)
    return Answer("DequantizeLinear", ort.run("DequantizeLinear", x.values, *qparams, axis=x.axis))


def _along(axis: int | None, of_channels: Array, like: Array) -> Array:
    return of_channels.astype(np.float64).reshape([-1 if index == axis else 1 for index in range(like.ndim)])


def _elu(x: Array, alpha: float, gain: float, input_gain: float) -> Array:
    negative = alpha * (ort.run("Exp", np.minimum(x * np.float32(input_gain), np.float32(80))) - 1)
    return gain * np.where(x > 0, x, negative)


# For each of the runtime's activation functions: the ONNX operator to report, and a function that computes it.
FUNCTIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "add": ("Add", lambda x, number: ort.run("Add", x, float(number))),
    "elu": ("Exp", _elu),
    "gelu": ("Gelu", lambda x, approximate: ort.run("Gelu", x, approximate=approximate)),
    "hardsigmoid": ("HardSigmoid", partial(ort.run, "HardSigmoid", alpha=1 / 6, beta=0.5)),
    "hardswish": ("HardSwish", partial(ort.run, "HardSwish")),
    "leaky_relu": ("LeakyRelu", lambda x, slope: ort.run("LeakyRelu", x, alpha=float(slope))),
    "mul": ("Mul", lambda x, number: ort.run("Mul", x, float(number))),
    "sigmoid": ("Sigmoid", partial(ort.run, "Sigmoid")),
    "tanh": ("Tanh", partial(ort.run, "Tanh")),
    "threshold": ("Where", lambda x, limit, value: ort.run("Where", x <= np.float32(limit), float(value), x)),
}


@oracle()
def activation(
    context: Context, x: Integers, scale: float, zero_point: int, function: str, parameters: tuple[Any, ...]
) -> Answer:
    (operator, compute), qparams = FUNCTIONS[function], x.with_qparams(scale, zero_point)
    real = compute(x.real(), *parameters)
    if x.is_bytes and operator in ("LeakyRelu", "Sigmoid"):
        slope = {"alpha": float(parameters[0])} if parameters else {}
        integers = ort.run(f"QLinear{operator}", *x.inputs, *qparams.inputs, **slope)
        return Answer(f"QLinear{operator}", real, qparams, integers)
    return in_float(operator, real, qparams)


@oracle()
def clamp(context: Context, x: Integers, low: float | None = None, high: float | None = None) -> Answer:
    bounds = (None if bound is None else float(bound) for bound in (low, high))
    return in_float("Clip", ort.run("Clip", x.real(), *bounds), x.qparams)


@oracle()
def prelu(context: Context, x: Integers, weight: Integers, scale: float, zero_point: int) -> Answer:
    slope = weight.real().reshape(-1, *[1] * (x.values.ndim - 2))
    return in_float("PRelu", ort.run("PRelu", x.real(), slope), x.with_qparams(scale, zero_point))


@oracle()
def softmax(context: Context, x: Integers, dim: int, scale: float, zero_point: int) -> Answer:
    return in_float("Softmax", ort.run("Softmax", x.real(), axis=dim), x.with_qparams(scale, zero_point))


def binary(
    operator: str, context: Context, a: Integers, b: Integers, scale: float, zero_point: int, relu: bool = False
) -> Answer:
    real, qparams = ort.run(operator, a.real(), b.real()), a.with_qparams(scale, zero_point)
    if not a.is_bytes:
        return in_float(operator, real, qparams, relu)
    integers = ort.run(f"QLinear{operator}", *a.inputs, *b.inputs, *qparams.inputs)
    return Answer(f"QLinear{operator}", real, qparams, integers, relu=relu)


oracle("add")(partial(binary, "Add"))
oracle("mul")(partial(binary, "Mul"))
oracle("matmul")(partial(binary, "MatMul"))


@oracle("cat", "unequal_cat")
def cat(
    context: Context, tensors: list[Integers], dim: int, scale: float, zero_point: int, relu: bool = False
) -> Answer:
    qparams = tensors[0].with_qparams(scale, zero_point)
    parts = [x for x in tensors if x.values.size]  # torch.cat accepts an empty tensor of any rank
    real = ort.run("Concat", *(x.real() for x in parts), axis=dim)
    if not parts[0].is_bytes:
        return in_float("Concat", real, qparams, relu)
    integers = ort.run("QLinearConcat", *qparams.inputs, *(value for x in parts for value in x.inputs), axis=dim)
    return Answer("QLinearConcat", real, qparams, integers, relu=relu)
