"""Convolutions and linear layers: static, dynamic, weight-only and float16."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend, Kernel, rounding
from qconvert.backends.windows import Window
from qconvert.errors import BadInput
from qconvert.model import Convolution, FloatInputLinear, HalfLinear, SparseLinear
from qconvert.model.static_calls import Weighted
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.conversion import dequantize, quantize
from qconvert.runtime.registry import ADAPTERS, Adapter, define
from qconvert.tensors import AnyTensor, QParams, QTensor, as_unsigned

HALF_MAX = torch.finfo(torch.float16).max
DYNAMIC_LINEAR_NAMES = "quantized::linear_dynamic", "quantized::linear_dynamic_fp16", "sparse::qlinear_dynamic"


def _static(backend: Backend, x: QTensor, layer: Weighted, scale: float, zero_point: int, relu: bool = False) -> Kernel:
    _check_integers(x, layer)
    target = x.with_qparams(scale, zero_point)
    if target.dtype == torch.uint8:
        return backend.weighted(layer, x, target, relu)
    kernel = backend.weighted(layer, as_unsigned(x), QParams(scale, zero_point + 128), relu)
    return lambda x: QTensor.of(target, (kernel(as_unsigned(x)).data ^ 128).view(torch.int8))


def _static_to_float(backend: Backend, x: QTensor, layer: Weighted) -> Kernel:
    _check_integers(x, layer)
    kernel = backend.weighted(layer, as_unsigned(x), None, False)
    return lambda x: kernel(as_unsigned(x))


def _dynamic(backend: Backend, x: Tensor, layer: Weighted | HalfLinear, reduce_range: bool = False) -> Kernel:
    _check_floats(x, layer)
    return backend.dynamic(layer, x, reduce_range)


def _weight_only(backend: Backend, x: Tensor, layer: Weighted) -> Kernel:
    _check_floats(x, layer)
    return backend.weight_only(layer, x)


conv = define(name="conv", returns_kernel=True)(_static)
conv_to_float = define(name="conv_to_float", returns_kernel=True)(_static_to_float)
conv_dynamic = define(name="conv_dynamic", returns_kernel=True)(_dynamic)
conv_weight_only = define(name="conv_weight_only", returns_kernel=True)(_weight_only)
linear = define("quantized::linear", "sparse::qlinear", name="linear", returns_kernel=True)(_static)
linear_to_float = define(name="linear_to_float", returns_kernel=True)(_static_to_float)
linear_dynamic = define(*DYNAMIC_LINEAR_NAMES, name="linear_dynamic", returns_kernel=True)(_dynamic)
linear_weight_only = define(name="linear_weight_only", returns_kernel=True)(_weight_only)


@define(returns_kernel=True)
def linear_torchao_dynamic(backend: Backend, x: Tensor, layer: FloatInputLinear) -> Kernel:
    """Quantizes `x` as the layer's `quantizer` says, which is usually row by row, and multiplies the integers."""
    _check_floats(x, layer)
    return backend.torchao_dynamic(layer)


@define()
def fake_quantize_dynamic(backend: Backend, result: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
    """Torch's dynamic convolution quantizes its result with the qparams that it chose for the input `x`."""
    scale, zero_point = rounding.dynamic_qparams(x, backend.reduces(reduce_range))
    return (((result / scale).round() + zero_point).clamp(0, 255) - zero_point) * scale


def _check_integers(x: QTensor, layer: Weighted) -> None:
    if not isinstance(x, QTensor) or x.qparams.dtype == torch.int32:
        raise BadInput(
            f"it takes a tensor quantized to 8 bits, but is given {x.data.dtype}",
            "Quantize the input, or give the model a QuantStub before this layer.",
        )
    _check_shape(x.shape, layer)


def _check_floats(x: Tensor, layer: Weighted | HalfLinear) -> None:
    if not isinstance(x, Tensor) or x.dtype != torch.float32:
        raise BadInput(f"it takes float32, but is given {getattr(x, 'dtype', 'a quantized tensor')}")
    _check_shape(x.shape, layer)


def _check_shape(shape: torch.Size, layer: Weighted | HalfLinear) -> None:
    given = f"its input has the shape {tuple(shape)}"
    if not isinstance(layer, Convolution):
        features = layer.shape[1] if isinstance(layer, SparseLinear) else layer.weight.shape[1]
        if not shape or shape[-1] != features:
            raise BadInput(f"{given}, but it takes {features} features on the last axis")
    elif shape[1] != layer.in_channels:
        raise BadInput(f"{given}, but it takes {layer.in_channels} channels on the second axis")
    elif any(size < 1 for size in (*shape[2:], *Window.of(layer.with_rank(len(shape) - 2)).output_size(shape[2:]))):
        raise BadInput(f"{given}, which is too small for its kernel of {layer.kernel}")


def with_rank_check(rank: int, adapter: Adapter) -> Adapter:
    def checked(ops: Dispatcher, x: AnyTensor, *args: Any, **kwargs: Any) -> AnyTensor:
        if x.ndim != rank + 2:
            raise BadInput(f"its input has the shape {tuple(x.shape)}, but conv{rank}d takes rank {rank + 2}")
        return adapter(ops, x, *args, **kwargs)

    return checked


def _with_rank_of_layer(adapter: Adapter) -> Adapter:
    return lambda ops, x, layer, *rest: with_rank_check(layer.rank, adapter)(ops, x, layer, *rest)


def then_relu(adapter: Adapter) -> Adapter:
    return lambda ops, *args, **kwargs: ops.call("aten::relu", adapter(ops, *args, **kwargs))


def _dynamic_convolution(ops: Dispatcher, x: Tensor, layer: Convolution, reduce_range: bool = False) -> Tensor:
    return fake_quantize_dynamic(ops, conv_dynamic(ops, x, layer, reduce_range), x, reduce_range)


def _convolution_add(
    ops: Dispatcher, x: QTensor, other: QTensor, layer: Convolution, scale: float, zero_point: int, relu: bool = False
) -> QTensor:
    total = ops.call("aten::add", conv_to_float(ops, x, layer), dequantize(ops, other))
    return quantize(ops, ops.call("aten::relu", total) if relu else total, scale, zero_point, x.qparams.dtype)


def _linear_then(
    name: str, ops: Dispatcher, x: QTensor, layer: Weighted, scale: float, zero_point: int, *rest: Any
) -> QTensor:
    return quantize(ops, ops.call(name, linear_to_float(ops, x, layer), *rest), scale, zero_point, x.qparams.dtype)


def _quantize_then_linear(ops: Dispatcher, x: Tensor, scale: float, zero_point: int, layer: Weighted) -> Tensor:
    return linear_to_float(ops, quantize(ops, x, scale, zero_point, torch.uint8), layer)


def _unpacked_half_linear(ops: Dispatcher, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    half = ops.call("aten::to", ops.call("aten::clamp", weight, -HALF_MAX, HALF_MAX), torch.float16)
    return ops.call("aten::linear", x, ops.call("aten::to", half, torch.float32), bias)


CONVOLUTION_ADAPTERS: dict[str, Adapter] = {
    "conv{}d": conv,
    "conv{}d_relu": partial(conv, relu=True),
    "conv{}d_dynamic": _dynamic_convolution,
    "conv_transpose{}d": conv,
    "conv_transpose{}d_dynamic": _dynamic_convolution,
}
ADAPTERS |= {
    **{
        f"quantized::{name.format(rank)}": with_rank_check(rank, adapter)
        for name, adapter in CONVOLUTION_ADAPTERS.items()
        for rank in (1, 2, 3)
    },
    "quantized::conv2d_add": with_rank_check(2, _convolution_add),
    "quantized::conv2d_add_relu": with_rank_check(2, partial(_convolution_add, relu=True)),
    "quantized::linear_relu": partial(linear, relu=True),
    "quantized::linear_leaky_relu": partial(_linear_then, "aten::leaky_relu"),
    "quantized::linear_tanh": partial(_linear_then, "aten::tanh"),
    "quantized::linear_relu_dynamic": then_relu(linear_dynamic),
    "quantized::linear_relu_dynamic_fp16": then_relu(linear_dynamic),
    "quantized::linear_dynamic_fp16_unpacked_weight": _unpacked_half_linear,
    "quantized::linear_with_input_q_dq_qweight_dq_output_fp32": _quantize_then_linear,
    "quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32": then_relu(_quantize_then_linear),
    "sparse::qlinear_relu": partial(linear, relu=True),
    "sparse::qlinear_relu_dynamic": then_relu(linear_dynamic),
    # Torch has no operators for these. qconvert writes them when it folds a quantize/dequantize graph into layers.
    "qconvert::conv_to_float": _with_rank_of_layer(conv_to_float),
    "qconvert::conv_dynamic": _with_rank_of_layer(conv_dynamic),
    "qconvert::conv_weight_only": _with_rank_of_layer(conv_weight_only),
    "qconvert::linear_to_float": linear_to_float,
    "qconvert::linear_weight_only": linear_weight_only,
}
