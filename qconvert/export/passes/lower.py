"""The last pass of every target. It stores each layer's weights as constants, and calls the target's primitives.

The default primitives are plain ATen arithmetic.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import rounding
from qconvert.backends.torchao_dynamic import quantize_rows
from qconvert.engines.base import Dense
from qconvert.export.operators import tensor_from
from qconvert.export.passes import embeddings, recurrent
from qconvert.export.passes.rewrite import FLOATS, Rewriter, Rule, calling, rewritten
from qconvert.ir import Graph, Value
from qconvert.model import Convolution, FloatInputLinear, Geometry, HalfLinear, Linear
from qconvert.model.arrays import Array, along_axis
from qconvert.tensors import QParams, QTensor, from_array, qparams_of


class Weights(NamedTuple):
    """A layer's tensors. Scale and zero point are scalars, or vectors along the weight's channel axis."""

    weight: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor | None
    bias: Tensor | None

    @classmethod
    def of(cls, weight: Array, *others: Array | None) -> "Weights":
        arrays = np.ascontiguousarray(weight), *others
        tensors: list[Any] = [None if each is None else from_array(each, torch.device("cpu")) for each in arrays]
        return cls(*tensors)


def stored_weights(layer: Dense | HalfLinear, transpose: bool = False, keeps_zeros: bool = False) -> Weights:
    """With `transpose`, a linear layer's weight is (in, out). A zero point of 0 is left out, unless `keeps_zeros`."""
    if isinstance(layer, HalfLinear):
        return Weights.of(layer.weight.T if transpose else layer.weight, None, None, layer.bias)
    values, zero_point = layer.weight.values, layer.weight.zero_point
    stored = zero_point.astype(np.int8) if keeps_zeros or zero_point.any() else None
    return Weights.of(values.T if transpose else values, layer.weight.scale.astype(np.float32), stored, layer.bias)


def quantize(values: Tensor, qparams: QParams) -> QTensor:
    dtype = torch.float64 if qparams.dtype == torch.int32 else torch.float32
    steps = values.to(dtype) * rounding.inverse(qparams.scale)
    steps = steps + qparams.zero_point if qparams.zero_point else steps
    return QTensor.of(qparams, steps.round().clamp(*qparams.bounds).to(qparams.dtype))


def dequantize(x: QTensor) -> Tensor:
    if x.axis is not None:
        return x.dequantize()
    if x.data.dtype == torch.int32:
        return (x.data.double() - x.zero_point).float() * x.scale
    return (x.data - float(x.zero_point) if x.zero_point else x.data) * float(x.scale)


def dequantize_weight(weights: Weights, axis: int) -> Tensor:
    weight, scale, zero_point, _ = weights
    if scale is None:
        return weight
    shape = along_axis(axis, weight.ndim)
    if zero_point is not None:
        weight = weight.float() - zero_point.view(shape)
    return weight * (scale.view(shape) if scale.ndim else scale)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Geometry) -> Tensor:
    window = shape.stride, shape.padding, shape.dilation, shape.transposed, shape.output_padding
    return torch.convolution(x, weight, bias, *window, shape.groups)


def dynamic_qparams(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    """As `rounding.dynamic_qparams`, but in float32, since not every runtime has float64."""
    axes = list(range(x.ndim))
    low, high = x.amin(axes).clamp(max=0.0), x.amax(axes).clamp(min=0.0)
    scale = (high - low) / (127.0 if reduce_range else 255.0)
    zero_point = (-low / scale.clamp(min=torch.finfo(torch.float32).tiny)).round()
    return scale.clamp(min=rounding.SMALLEST_DYNAMIC_SCALE).masked_fill(scale == 0, 0.1), zero_point


def centered_integers(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Quantizes `x` and subtracts the zero point. The integers are held as floats."""
    return (x / scale + zero_point).round().clamp(0.0, 255.0) - zero_point


def fake_quantize_dynamic(values: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
    """Quantizes and dequantizes `values` with the qparams that dynamic quantization chooses for `x`."""
    scale, zero_point = dynamic_qparams(x, reduce_range)
    return centered_integers(values, scale, zero_point) * scale


def _product_in_float(x: Tensor, scale: Tensor, zero_point: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
    """Core ATen has no int8 matmul."""
    weight = weights.weight.float()
    weight = weight if weights.weight_zero_point is None else weight - weights.weight_zero_point
    return centered_integers(x, scale, zero_point) @ weight


def dynamic_linear(
    x: Tensor, weights: Weights, reduce_range: bool, integer_product: Callable[..., Tensor] = _product_in_float
) -> Tensor:
    """The weight is (in, out). `integer_product` quantizes `x`, and multiplies it by the weight's integers."""
    if weights.weight_scale is None:
        result = x @ weights.weight.float()
    else:
        scale, zero_point = dynamic_qparams(x, reduce_range)
        result = integer_product(x, scale, zero_point, weights, reduce_range) * (scale * weights.weight_scale)
    return result if weights.bias is None else result + weights.bias


class Primitives(NamedTuple):
    """How a target stores weights, and the functions of tensors in which it computes."""

    quantize: Callable[..., QTensor] = quantize
    dequantize: Callable[[QTensor], Tensor] = dequantize
    weights: Callable[[Dense], Weights] = stored_weights
    dequantize_weight: Callable[[Weights, int], Tensor] = dequantize_weight
    convolve: Callable[[Tensor, Tensor, Tensor | None, Geometry], Tensor] = convolve
    # Adds the constants of a dynamic linear layer. They are the second argument of `dynamic_linear`.
    matrix: Callable[[Rewriter, Linear | HalfLinear], Any] = lambda emit, layer: emit.constants(
        stored_weights, layer, True
    )
    dynamic_linear: Callable[..., Tensor] = dynamic_linear


ATEN = Primitives()


def lower(graph: Graph, primitives: Primitives = ATEN, rules: Mapping[str, Rule] = {}) -> Graph:
    """`rules` replace the usual ones for some operators."""
    return rewritten(
        graph, {name: partial(rule, primitives) for name, rule in LAYER_RULES.items()} | RULES | dict(rules)
    )


def float_layer(primitives: Primitives, emit: Rewriter, x: Value, layer: Dense) -> Value:
    weights = emit.constants(primitives.weights, layer)
    weight = emit.call(primitives.dequantize_weight, weights, layer.weight.axis or 0, result=FLOATS)
    if isinstance(layer, Linear):
        return emit.call(functional.linear, x, weight, weights.bias, result=FLOATS)
    geometry = layer.geometry or Geometry.plain(layer.rank)
    return emit.call(primitives.convolve, x, weight, weights.bias, geometry, result=FLOATS)


def _linear_weight_only(primitives: Primitives, emit: Rewriter, x: Value, layer: Linear) -> Value:
    """At any rank but 2 the product needs a transposed weight, which runtimes would make on every call."""
    rows = emit.call(lambda x: x if x.ndim == 2 else x.reshape(-1, layer.in_channels), x, result=FLOATS)
    result = float_layer(primitives, emit, rows, layer)
    return emit.call(lambda y, x: y if x.ndim == 2 else y.reshape(*x.shape[:-1], layer.out_channels), result, x)


def _linear_torchao_dynamic(primitives: Primitives, emit: Rewriter, x: Value, layer: FloatInputLinear) -> Value:
    def fake_quantize(x: Tensor) -> Tensor:
        assert layer.quantizer is not None
        integers, scale, zero_point = quantize_rows(x, layer.quantizer)
        return (integers if zero_point is None else integers - zero_point) * scale

    return _linear_weight_only(primitives, emit, emit.call(fake_quantize, x, result=FLOATS), layer)


def _conv_dynamic(primitives: Primitives, emit: Rewriter, x: Value, layer: Convolution, reduce_range: bool) -> Value:
    return float_layer(primitives, emit, emit.call(fake_quantize_dynamic, x, x, reduce_range, result=FLOATS), layer)


def _linear_dynamic(primitives: Primitives, emit: Rewriter, x: Value, layer: Linear, reduce_range: bool) -> Value:
    return emit.call(primitives.dynamic_linear, x, primitives.matrix(emit, layer), reduce_range)


def _quantize_linear(primitives: Primitives, emit: Rewriter, values: Value, result_of: str) -> Value:
    return emit.call(partial(primitives.quantize, qparams=qparams_of(emit.node.result.type)), values)


def _quantized_relu(x: QTensor) -> QTensor:
    return x.with_data(x.data.clamp(min=x.zero_point))


def rnn_layer(primitives: Primitives, emit: Rewriter, *_: Any, loop: Callable[..., Any] = recurrent.scanned) -> Any:
    args = emit.node.args
    product = partial(primitives.dynamic_linear, reduce_range=args["reduce_range"])
    matrix, order = primitives.matrix(emit, args["hidden_layer"]), (args["reverse"], args["batch_sizes"])
    return emit.call(loop, product, matrix, args["kind"], args["from_input"], args["state"], *order)


# These take the primitives first.
LAYER_RULES: dict[str, Callable[..., Any]] = {
    "quantize_linear": _quantize_linear,
    "dequantize_linear": lambda primitives, emit, x, is_for_model: emit.call(primitives.dequantize, x),
    "float_layer": float_layer,
    "conv_weight_only": float_layer,
    "conv_dynamic": _conv_dynamic,
    "linear_weight_only": _linear_weight_only,
    "linear_dynamic": _linear_dynamic,
    "linear_torchao_dynamic": _linear_torchao_dynamic,
    "rnn_layer": rnn_layer,
    "packed_rnn_layer": partial(rnn_layer, loop=recurrent.scanned_packed),
}
RULES: dict[str, Rule] = {
    "quantized_relu": calling(_quantized_relu),
    "fake_quantize_dynamic": calling(fake_quantize_dynamic),
    "new_tensor": calling(tensor_from),
    "look_up": embeddings.look_up,
    "sum_bags": calling(embeddings.sum_bags),
}
