"""Convolutions and linear layers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qconvert.ir.ops import layers_in
from qconvert.model import Convolution, FloatInputLinear, Geometry, HalfLinear, Linear, SparseLinear
from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import (
    Answer,
    Context,
    Integers,
    OracleQParams,
    dynamic_qparams,
    is_tie,
    oracle,
    quantize,
    unsigned,
)

Weighted = Convolution | Linear | SparseLinear
FLOAT_NOISE = 1e-5  # the error of a float32 sum, as a share of the size of its terms


@dataclass
class LayerProduct:
    """A layer as a plain convolution or a matrix product, with its input."""

    x: Integers
    weight: Array  # int8 (out, in / groups, *kernel)
    scale: Array  # of the int32 accumulator, for each output channel
    weight_scale: Array
    zero_point: Array
    bias: Array
    attributes: dict[str, Any]  # of an ONNX convolution; empty for a linear layer

    @classmethod
    def of(cls, layer: Weighted, x: Integers) -> Self:
        quantized, attributes = layer.weight, {}
        weight = quantized.values
        if isinstance(layer, Convolution):
            layer = layer.with_rank(x.values.ndim - 2)
            geometry, weight = layer.geometry or Geometry.plain(layer.rank), layer.weight.values
            attributes = {"group": geometry.groups, "dilations": geometry.dilation}
            if geometry.transposed:
                x = replace(x, values=_expanded(x.values, x.qparams.zero_point, layer.kernel, geometry))
                weight = _plain_weight(weight, geometry.groups)
            else:
                attributes |= {"strides": geometry.stride, "pads": geometry.padding * 2}
        scale, zero_point = (np.resize(part, len(weight)) for part in (quantized.scale, quantized.zero_point))
        scale, bias = scale.astype(np.float32), np.zeros(len(weight), np.float32) if layer.bias is None else layer.bias
        return cls(x, weight, scale * np.float32(x.qparams.scale), scale, zero_point, bias, attributes)

    @property
    def operator(self) -> str:
        return "ConvInteger" if self.attributes else "MatMulInteger"

    def along_channels(self, vector: Array) -> Array:
        return vector.reshape(-1, *[1] * (self.weight.ndim - 2))

    def real(self) -> Array:
        sums = self.sums(self.x.values, self.x.qparams.zero_point, unsigned(self.weight), self.zero_point + 128)
        return sums.astype(np.float32) * self.along_channels(self.scale) + self.along_channels(self.bias)

    def sums(self, x: Array, x_zero_point: int, weight: Array, zero_point: Array) -> Array:
        """The exact int32 accumulator. The weight is uint8, with a zero point for each output channel."""
        zero = np.uint8(x_zero_point)
        if not self.attributes:
            # The weight goes on the left, to avoid transposing it. Its per-channel zero points are applied afterwards.
            columns = x.reshape(-1, x.shape[-1]).T
            sums = ort.run("MatMulInteger", weight, columns, np.uint8(0), zero).T
            totals = ort.run("MatMulInteger", np.ones_like(weight[:1]), columns, np.uint8(0), zero).T
            return (sums - totals * zero_point).reshape(*x.shape[:-1], len(weight))
        sums = ort.run("ConvInteger", x, weight, zero, np.uint8(zero_point[0]), **self.attributes)
        if (rest := zero_point - zero_point[0]).any():
            groups = self.attributes["group"]
            totals = ort.run("ConvInteger", x, np.ones_like(weight[:groups]), zero, **self.attributes)
            sums = sums - totals.repeat(len(weight) // groups, axis=1) * self.along_channels(rest)
        return sums


def _expanded(values: Array, zero: int, kernel: tuple[int, ...], geometry: Geometry) -> Array:
    """The input dilated and padded, so that a plain convolution of it equals the transposed convolution."""
    axes = zip(kernel, geometry.stride, geometry.dilation, geometry.padding, geometry.output_padding, strict=True)
    for axis, (size, stride, dilation, padding, extra) in enumerate(axes, 2):
        values, reach = np.moveaxis(values, axis, 0), dilation * (size - 1)
        length = (len(values) - 1) * stride + 1
        spread = np.full((length + 2 * reach + extra, *values.shape[1:]), zero, values.dtype)
        spread[reach : reach + length : stride] = values
        values = np.moveaxis(spread[padding : len(spread) - padding], 0, axis)
    return values


def _plain_weight(weight: Array, groups: int) -> Array:
    """From (in, out / groups, *kernel) to (out, in / groups, *kernel), the kernel reversed."""
    swapped = np.concatenate([group.swapaxes(0, 1) for group in np.split(weight, groups)])
    return np.flip(swapped, tuple(range(2, weight.ndim)))


@oracle(*layers_in("static"))
def static(context: Context, x: Integers, layer: Weighted, scale: float, zero_point: int, relu: bool = False) -> Answer:
    product, qparams = LayerProduct.of(layer, x), x.with_qparams(scale, zero_point)
    # Some kernels round the bias to a multiple of the accumulator's scale.
    margin = product.along_channels(product.scale) / 2
    answer = Answer(product.operator, product.real(), qparams, margin=margin, relu=relu, operand=x)
    bias = np.rint(product.bias.astype(np.float64) / product.scale)
    if not np.abs(bias).max() < 2**30 or (product.scale.max() > scale / 2 and context.rounding != "qnnpack"):
        return answer  # QLinearConv and QGemm take an int32 bias, which here would overflow or be too coarse
    weights = unsigned(product.weight), product.weight_scale, (product.zero_point + 128).astype(np.uint8)
    if product.attributes:
        inputs = *product.x.inputs, *weights, *qparams.inputs, bias.astype(np.int32)
        return replace(answer, oracle="QLinearConv", integers=ort.run("QLinearConv", *inputs, **product.attributes))
    rows = x.values.reshape(-1, x.values.shape[-1])
    integers = ort.run("QGemm", rows, *x.qparams.inputs, *weights, bias.astype(np.int32), *qparams.inputs, transB=1)
    return replace(answer, oracle="QGemm", integers=integers.reshape(answer.real.shape))


@oracle(*layers_in("static_to_float"))
def static_to_float(context: Context, x: Integers, layer: Weighted) -> Answer:
    product = LayerProduct.of(layer, x)
    margin = FLOAT_NOISE * product.along_channels(np.abs(product.bias))
    return Answer(product.operator, product.real(), margin=margin, operand=x)


@oracle("conv_dynamic", "linear_dynamic")
def dynamic(context: Context, x: Array, layer: Weighted | HalfLinear, reduce_range: bool = False) -> Answer:
    if isinstance(layer, HalfLinear):
        return _in_floats("MatMul", x, layer.weight.astype(np.float32).T, 0.0 if layer.bias is None else layer.bias)
    qparams = dynamic_qparams(x, context.reduces(reduce_range))
    answer = static_to_float(context, Integers(quantize(x, qparams), qparams), layer)
    if (ties := is_tie(x / np.float32(qparams.scale))).any():
        # An input that may round either way moves each output by its weight.
        product = LayerProduct.of(layer, Integers(ties.astype(np.uint8), qparams._replace(zero_point=0)))
        centre = product.zero_point.astype(np.int16).reshape(-1, *[1] * (product.weight.ndim - 1))
        sizes = np.abs(product.weight - centre).astype(np.uint8)
        moved = product.sums(product.x.values, 0, sizes, np.zeros_like(product.zero_point))
        answer.margin = answer.margin + moved * product.along_channels(product.scale)
    return answer


@oracle("linear_torchao_dynamic")
def torchao_dynamic(context: Context, x: Array, layer: FloatInputLinear) -> Answer:
    """QuantizeLinear along the rows, with each row's zero point, and then the integer product."""
    quantizer, rows = layer.quantizer, x.reshape(-1, x.shape[-1])
    assert quantizer is not None
    if not np.isfinite(rows).all():
        raise ort.NoAnswer("its input holds NaN or infinity")
    axis, bounds = 1 if quantizer.per_row else None, (quantizer.low + 128, quantizer.high + 128)
    low, high = (np.resize(end(rows, axis, initial=0), len(rows)) for end in (np.min, np.max))
    span = 2 * np.maximum(-low, high) if quantizer.symmetric else high - low
    scale = np.maximum(span / np.float32(bounds[1] - bounds[0]), np.float32(quantizer.smallest_scale))
    zero_point = np.full(len(rows), 128) if quantizer.symmetric else np.clip(bounds[0] - np.rint(low / scale), *bounds)
    integers = ort.run("QuantizeLinear", rows, scale, zero_point.astype(np.uint8), axis=0).clip(*bounds)
    product = LayerProduct.of(layer, Integers(integers, OracleQParams(1.0, 0)))
    weight, centered = unsigned(product.weight), product.weight - product.zero_point[:, None]
    offsets = zero_point[:, None] * centered.sum(1)
    sums, steps = product.sums(integers, 0, weight, product.zero_point + 128) - offsets, scale[:, None] * product.scale
    # An input that may round either way moves each output by its weight.
    ties = is_tie(rows / scale[:, None]).astype(np.uint8)
    moved = product.sums(ties, 0, np.abs(centered).astype(np.uint8), np.zeros_like(product.zero_point))
    margin = moved * steps + FLOAT_NOISE * np.abs(product.bias)
    real, shape = (sums * steps + product.bias).astype(np.float32), (*x.shape[:-1], layer.out_channels)
    return Answer("MatMulInteger", real.reshape(shape), margin=margin.reshape(shape))


@oracle(*layers_in("weight_only"))
def weight_only(context: Context, x: Array, layer: Weighted) -> Answer:
    quantized, bias = layer.weight, np.float32(0) if layer.bias is None else layer.bias
    qparams = quantized.scale.astype(np.float32), quantized.zero_point.astype(np.int8)
    if not isinstance(layer, Convolution):
        weight = ort.run("DequantizeLinear", quantized.values, *qparams, axis=0)
        return _in_floats("MatMul", x, weight.T, bias)
    geometry = layer.geometry or Geometry.plain(layer.rank)
    attributes = {"group": geometry.groups, "dilations": geometry.dilation, "strides": geometry.stride}
    weight = ort.run("DequantizeLinear", quantized.values, *qparams, axis=quantized.axis or 0)
    if geometry.transposed:
        x, weight = _expanded(x, 0, layer.kernel, geometry), _plain_weight(weight, geometry.groups)
        del attributes["strides"]
    else:
        attributes["pads"] = geometry.padding * 2
    return _in_floats("Conv", x, weight, bias.reshape(-1, *[1] * layer.rank), **attributes)


def _in_floats(operator: str, x: Array, weight: Array, bias: Array | np.float32 | float, **attributes: Any) -> Answer:
    margin = FLOAT_NOISE * (ort.run(operator, np.abs(x), np.abs(weight), **attributes) + np.abs(bias))
    return Answer(f"float {operator}", ort.run(operator, x, weight, **attributes) + bias, margin=margin)


@oracle()
def fake_quantize_dynamic(context: Context, result: Array, x: Array, reduce_range: bool) -> Answer:
    qparams = dynamic_qparams(x, context.reduces(reduce_range))
    margin = is_tie(result / np.float32(qparams.scale)) * qparams.scale
    return Answer("QuantizeLinear", Integers(quantize(result, qparams), qparams).real(), margin=margin)
