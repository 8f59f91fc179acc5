"""The lowering for ONNX. Each primitive is traced as a custom operator, and then translated to standard ONNX nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from qconvert.engines.base import Dense, bias_in_accumulator_steps
from qconvert.export.lowerings.base import Lowering, Weights
from qconvert.export.lowerings.decompositions import Decompositions
from qconvert.model import Convolution, QuantizedArray, TorchaoLinear
from qconvert.model.arrays import Array
from qconvert.model.layers import per_output_channel
from qconvert.runtime.backends import Kernel
from qconvert.runtime.backends.torchao_dynamic import channels_of, quantize_rows, rescaled
from qconvert.runtime.tensors import QParams, QTensor

OPSET = 20
LARGEST_BIAS = 2**30  # in units of the int32 accumulator, leaving room for the products
HIGHEST_INPUT = "highest_input"  # the key under which a MatMulInteger's metadata holds the highest code of its input

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
_library = torch.library.Library("qconvert", "DEF")


def _primitive(schema: str, fake_kernel: Kernel) -> Callable[[Kernel], Any]:
    """Turns an ONNX translation into a custom operator. The operator is only traced, so a fake kernel is enough."""

    def define(translation: Kernel) -> Any:
        name = _library.define(schema)
        torch.library.register_fake(f"qconvert::{name}", fake_kernel, lib=_library)
        operator = getattr(torch.ops.qconvert, name).default
        TRANSLATIONS[operator] = translation
        return operator

    return define


def _qparams_constants(scale: float, zero_point: int, is_signed: bool) -> list[Any]:
    parts = np.array(scale, np.float32), np.array(zero_point, np.int8 if is_signed else np.uint8)
    tensors: list[Any] = [ir.tensor(part) for part in parts]
    return [op.Constant(value=tensor) for tensor in tensors]


def _floats_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


@_primitive(
    "quantize(Tensor x, float scale, int zero_point, bool is_signed) -> Tensor",
    lambda x, scale, zero_point, is_signed: x.new_empty(x.shape, dtype=torch.int8 if is_signed else torch.uint8),
)
def _quantize(x: Any, scale: float, zero_point: int, is_signed: bool) -> Any:
    return op.QuantizeLinear(x, *_qparams_constants(scale, zero_point, is_signed))


@_primitive("dequantize(Tensor x, float scale, int zero_point, bool is_signed) -> Tensor", _floats_like)
def _dequantize(x: Any, scale: float, zero_point: int, is_signed: bool) -> Any:
    return op.DequantizeLinear(x, *_qparams_constants(scale, zero_point, is_signed))


@_primitive("dequantize_weight(Tensor weight, Tensor scale, Tensor zero_point, int axis) -> Tensor", _floats_like)
def _dequantize_weight(weight: Any, scale: Any, zero_point: Any, axis: int) -> Any:
    return op.DequantizeLinear(weight, scale, zero_point, axis=axis)


@_primitive(
    "integer_product(Tensor x, Tensor scale, Tensor zero_point, Tensor weight, Tensor weight_zero_point, int highest)"
    " -> Tensor",
    lambda x, scale, zero_point, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[1]),
)
def _integer_product(x: Any, scale: Any, zero_point: Any, weight: Any, weight_zero_point: Any, highest: int) -> Any:
    zero_point = op.Cast(zero_point, to=ir.DataType.UINT8)
    sums: Any = op.MatMulInteger(op.QuantizeLinear(x, scale, zero_point), weight, zero_point, weight_zero_point)
    sums.producer().metadata_props[HIGHEST_INPUT] = str(highest)
    return op.Cast(sums, to=ir.DataType.FLOAT)


def _torchao_dynamic(lowering: Lowering, x: Tensor, layer: TorchaoLinear) -> Tensor:
    """MatMulInteger takes one scale and zero point, so those of the rows are applied around it."""
    assert layer.quantizer is not None
    rows = quantize_rows(x, layer.quantizer)
    sums = lowering.integer_product(rows.integers, x.new_ones(()), x.new_full((), 128), lowering.matrix(layer), 255)
    return rescaled(sums, rows, lowering.cached(channels_of, layer, lowering.device))


class Qdq(Lowering):
    """QuantizeLinear cannot produce int32, so qint32 tensors keep the base class's plain arithmetic."""

    rules: ClassVar[dict[str, Callable[..., Any]]] = {"linear_torchao_dynamic": _torchao_dynamic}

    def tracing(self) -> Decompositions:
        return Decompositions()

    def stored_zero_point(self, zero_point: Array) -> Array:
        return zero_point.astype(np.int8)

    def fit_bias(self, layer: Dense, input_scale: float) -> Dense:
        return self.cached(with_room_for_bias, layer, input_scale)

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        if qparams.dtype == torch.int32:
            return super().quantize(values, qparams)
        is_signed = qparams.dtype == torch.int8
        return QTensor.of(qparams, _quantize(values.float(), qparams.scale, qparams.zero_point, is_signed))

    def dequantize(self, x: QTensor) -> Tensor:
        if x.axis is not None or x.data.dtype == torch.int32:
            return super().dequantize(x)
        return _dequantize(x.data, x.scale, x.zero_point, x.data.dtype == torch.int8)

    def dequantize_weight(self, weights: Weights, axis: int) -> Tensor:
        return _dequantize_weight(*weights[:3], axis)

    def integer_product(self, x: Tensor, scale: Tensor, zero_point: Tensor, weights: Weights, highest: int) -> Tensor:
        return _integer_product(x, scale, zero_point, weights.weight, weights.weight_zero_point, highest)

    def on_int_repr(self, function: Kernel, x: QTensor) -> QTensor:
        return self.in_float(function, x.qparams, x)


def with_room_for_bias(layer: Dense, input_scale: float) -> Dense:
    """A fused kernel holds the bias in int32, which overflows in a channel whose weights are nearly zero.

    Such a channel gets a larger weight scale. The error that this adds is far below the output's scale.
    """
    if layer.bias is None or (isinstance(layer, Convolution) and layer.transposed):
        return layer
    scale, zero_point = per_output_channel(layer)
    excess = np.maximum(bias_in_accumulator_steps(layer, input_scale) / LARGEST_BIAS, 1)
    if excess.max() == 1:
        return layer
    values, zeros = layer.weight.values.T, zero_point.astype(np.float64)
    coarse = (np.rint((values - zeros) / excess) + zeros).astype(np.int8).T
    return replace(layer, weight=QuantizedArray(coarse, scale * excess, zero_point, 0))
