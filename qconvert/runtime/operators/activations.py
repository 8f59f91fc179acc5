"""Activation functions on quantized tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import Backend, Kernel
from qconvert.backends.exact import ACTIVATIONS
from qconvert.backends.rounding import clamp_bounds, quantize_scalar
from qconvert.messages import warn
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.movement import in_place, int_repr, make_quantized, with_out
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, Adapter, define, define_by_float_op
from qconvert.tensors import QTensor

# Torch's fixed output scale and zero point for functions whose range is 0..1 (sigmoid) and -1..1 (tanh).
UNIT_QPARAMS = {torch.uint8: (2**-8, 0), torch.int8: (2**-8, -128), torch.int32: (2**-32, 0)}
SIGNED_UNIT_QPARAMS = {torch.uint8: (2**-7, 128), torch.int8: (2**-7, 0), torch.int32: (2**-31, 0)}
PRELU_TOLERANCE = 0.05


@define(returns_kernel=True, float_op=lambda x, function, parameters: ACTIVATIONS[function](x, *parameters))
def activation(
    backend: Backend, x: QTensor, scale: float, zero_point: int, function: str, parameters: tuple[Any, ...] = ()
) -> Kernel:
    return backend.elementwise(ACTIVATIONS[function], parameters, x.qparams, x.with_qparams(scale, zero_point))


@define(returns_kernel=True, float_op=torch.clamp)
def clamp(backend: Backend, x: QTensor, low: float | None = None, high: float | None = None) -> Kernel:
    qparams, bounds = x.qparams, clamp_bounds(x.qparams, low, high)
    return lambda x: QTensor.of(qparams, x.data.clamp(*bounds))


@define_by_float_op()
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return functional.prelu(x, weight.flatten())


@define_by_float_op("quantized::softmax")
def softmax(x: Tensor, dim: int) -> Tensor:
    return torch.softmax(x, dim)


def _with_input_qparams(function: str, ops: Dispatcher, x: QTensor, *parameters: Any) -> QTensor:
    return activation(ops, x, x.scale, x.zero_point, function, tuple(map(ops.number, parameters)))


def _with_fixed_qparams(
    function: str, all_qparams: dict[torch.dtype, tuple[float, int]], ops: Dispatcher, x: QTensor
) -> QTensor:
    return activation(ops, x, *all_qparams[x.qparams.dtype], function)


def _leaky_relu(ops: Dispatcher, x: QTensor, slope: float, inplace: bool, scale: float, zero_point: int) -> QTensor:
    return activation(ops, x, scale, zero_point, "leaky_relu", (slope,))  # torch ignores `inplace` too


def _elu(
    ops: Dispatcher, x: QTensor, scale: float, zero_point: int, alpha: float = 1, gain: float = 1, input_gain: float = 1
) -> QTensor:
    return activation(ops, x, scale, zero_point, "elu", (alpha, gain, input_gain))


def _celu(ops: Dispatcher, x: QTensor, scale: float, zero_point: int, alpha: float = 1) -> QTensor:
    return _elu(ops, x, scale, zero_point, alpha, 1, 1 / alpha)


def _prelu(ops: Dispatcher, x: QTensor, weight: QTensor, scale: float, zero_point: int) -> QTensor:
    """Torch scales positive inputs by 1.0 quantized with the weight's qparams, which may be far from 1. We match it."""
    one = (quantize_scalar(1.0, weight.qparams) - weight.zero_point) * weight.scale
    if abs(one - 1) > PRELU_TOLERANCE:
        cause = f"PReLU multiplies positive values by {one:.3g}, as in torch: its weight's scale cannot represent 1"
        warn(ops.layer, f"{cause}. Keep the layer in float, or quantize its weight with a range that includes 1.")
    if one == 0:
        return prelu(ops, clamp(ops, x, None, 0.0), weight, scale, zero_point)
    slopes = make_quantized(ops, int_repr(ops, weight), weight.scale / one, weight.zero_point)
    return prelu(ops, make_quantized(ops, int_repr(ops, x), x.scale * one, x.zero_point), slopes, scale, zero_point)


relu: Adapter = partial(clamp, low=0.0)
WITH_IN_PLACE_VARIANT: dict[str, Adapter] = {
    "relu": relu,
    "relu6": lambda ops, x: clamp(ops, x, 0.0, 6.0),
    "hardtanh": lambda ops, x, min_val=-1.0, max_val=1.0: clamp(ops, x, min_val, max_val),
    "clamp": lambda ops, x, min=None, max=None: clamp(ops, x, min, max),
    "clip": lambda ops, x, min=None, max=None: clamp(ops, x, min, max),
    "clamp_min": clamp,
    "clamp_max": lambda ops, x, high: clamp(ops, x, None, high),
    "leaky_relu": lambda ops, x, negative_slope=0.01: _with_input_qparams("leaky_relu", ops, x, negative_slope),
    "gelu": lambda ops, x, approximate="none": _with_input_qparams("gelu", ops, x, approximate),
    "threshold": partial(_with_input_qparams, "threshold"),
    "hardsigmoid": partial(_with_fixed_qparams, "hardsigmoid", UNIT_QPARAMS),
}
QUANTIZED_ADAPTERS |= {
    **{f"aten::{name}": with_out(adapter) for name, adapter in WITH_IN_PLACE_VARIANT.items()},
    **{f"aten::{name}_": in_place(adapter) for name, adapter in WITH_IN_PLACE_VARIANT.items()},
    "aten::sigmoid": with_out(partial(_with_fixed_qparams, "sigmoid", UNIT_QPARAMS)),
    "aten::tanh": with_out(partial(_with_fixed_qparams, "tanh", SIGNED_UNIT_QPARAMS)),
    "aten::prelu": lambda ops, x, weight: _prelu(ops, x, weight, x.scale, x.zero_point),
}
ADAPTERS |= {
    "aten::_prelu_kernel": lambda ops, x, weight: ops.call("aten::prelu", x, ops.call("aten::flatten", weight)),
    "quantized::celu": _celu,
    "quantized::clamp": WITH_IN_PLACE_VARIANT["clamp"],
    "quantized::dropout": lambda ops, x, *_, **__: x,
    "quantized::elu": _elu,
    "quantized::hardswish": lambda ops, x, scale, zero_point: activation(ops, x, scale, zero_point, "hardswish"),
    "quantized::leaky_relu": _leaky_relu,
    "quantized::prelu": _prelu,
    "quantized::relu6": lambda ops, x, inplace=False: ops.call("aten::relu6_" if inplace else "aten::relu6", x),
    "quantized::sigmoid": lambda ops, x, scale, zero_point: activation(ops, x, scale, zero_point, "sigmoid"),
    "quantized::threshold": WITH_IN_PLACE_VARIANT["threshold"],
}
