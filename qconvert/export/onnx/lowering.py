"""The primitives of an ONNX file. Each is traced as a custom operator, and then translated to standard ONNX nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from qconvert.backends import Kernel
from qconvert.backends.torchao_dynamic import TorchaoChannels, channels_of, quantize_rows, rescaled
from qconvert.export.operators import floats_like, traced_operator
from qconvert.export.passes import lower
from qconvert.export.passes.lower import Primitives, Weights
from qconvert.export.passes.rewrite import Rewriter
from qconvert.ir import Graph, Value
from qconvert.model import FloatInputLinear, HalfLinear, Linear
from qconvert.tensors import QParams, QTensor

OPSET = 20
HIGHEST_INPUT = "highest_input"  # the key under which a MatMulInteger's metadata holds the highest code of its input

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def primitive(schema: str, fake_kernel: Kernel) -> Callable[[Kernel], Any]:
    """Turns an ONNX translation into a custom operator."""

    def define(translation: Kernel) -> Any:
        TRANSLATIONS[operator := traced_operator(schema, fake_kernel)] = translation
        return operator

    return define


def _qparams_constants(scale: float, zero_point: int, is_signed: bool) -> list[Any]:
    parts = np.array(scale, np.float32), np.array(zero_point, np.int8 if is_signed else np.uint8)
    tensors: list[Any] = [ir.tensor(part) for part in parts]
    return [op.Constant(value=tensor) for tensor in tensors]


@primitive(
    "quantize(Tensor x, float scale, int zero_point, bool is_signed) -> Tensor",
    lambda x, scale, zero_point, is_signed: x.new_empty(x.shape, dtype=torch.int8 if is_signed else torch.uint8),
)
def _quantize(x: Any, scale: float, zero_point: int, is_signed: bool) -> Any:
    return op.QuantizeLinear(x, *_qparams_constants(scale, zero_point, is_signed))


@primitive("dequantize(Tensor x, float scale, int zero_point, bool is_signed) -> Tensor", floats_like)
def _dequantize(x: Any, scale: float, zero_point: int, is_signed: bool) -> Any:
    return op.DequantizeLinear(x, *_qparams_constants(scale, zero_point, is_signed))


@primitive("dequantize_weight(Tensor weight, Tensor scale, Tensor zero_point, int axis) -> Tensor", floats_like)
def _dequantize_weight(weight: Any, scale: Any, zero_point: Any, axis: int) -> Any:
    return op.DequantizeLinear(weight, scale, zero_point, axis=axis)


@primitive(
    "matmul_integer(Tensor x, Tensor zero_point, Tensor weight, Tensor weight_zero_point, int highest) -> Tensor",
    lambda x, zero_point, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[1], dtype=torch.int32),
)
def matmul_integer(x: Any, zero_point: Any, weight: Any, weight_zero_point: Any, highest: int) -> Any:
    sums: Any = op.MatMulInteger(x, weight, zero_point, weight_zero_point)
    sums.producer().metadata_props[HIGHEST_INPUT] = str(highest)
    return sums


@primitive(
    "integer_product(Tensor x, Tensor scale, Tensor zero_point, Tensor weight, Tensor weight_zero_point, int highest)"
    " -> Tensor",
    lambda x, scale, zero_point, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[1]),
)
def _integer_product(x: Any, scale: Any, zero_point: Any, weight: Any, weight_zero_point: Any, highest: int) -> Any:
    zero_point = op.Cast(zero_point, to=ir.DataType.UINT8)
    integers = op.QuantizeLinear(x, scale, zero_point)
    sums = TRANSLATIONS[matmul_integer](integers, zero_point, weight, weight_zero_point, highest)
    return op.Cast(sums, to=ir.DataType.FLOAT)


def quantize(values: Tensor, qparams: QParams) -> QTensor:
    if qparams.dtype == torch.int32:  # which QuantizeLinear cannot produce
        return lower.quantize(values, qparams)
    is_signed = qparams.dtype == torch.int8
    return QTensor.of(qparams, _quantize(values.float(), qparams.scale, qparams.zero_point, is_signed))


def dequantize(x: QTensor) -> Tensor:
    if x.axis is not None or x.data.dtype == torch.int32:
        return lower.dequantize(x)
    return _dequantize(x.data, x.scale, x.zero_point, x.data.dtype == torch.int8)


def _product(x: Tensor, scale: Tensor, zero_point: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
    return _integer_product(
        x, scale, zero_point, weights.weight, weights.weight_zero_point, 127 if reduce_range else 255
    )


def _matrix(emit: Rewriter, layer: Linear | HalfLinear) -> Any:
    return emit.constants(lower.stored_weights, layer, True, True)


def _torchao_dynamic(emit: Rewriter, x: Value, layer: FloatInputLinear) -> Value:
    def linear(x: Tensor, weights: Weights, channels: TorchaoChannels) -> Tensor:
        """MatMulInteger takes one scale and zero point, so those of the rows are applied around it."""
        assert layer.quantizer is not None
        rows = quantize_rows(x, layer.quantizer)
        return rescaled(_product(rows.integers, x.new_ones(()), x.new_full((), 128), weights, False), rows, channels)

    return emit.call(linear, x, _matrix(emit, layer), emit.constants(channels_of, layer, torch.device("cpu")))


ONNX = Primitives(
    quantize,
    dequantize,
    weights=partial(lower.stored_weights, keeps_zeros=True),
    dequantize_weight=lambda weights, axis: _dequantize_weight(*weights[:3], axis),
    matrix=_matrix,
    dynamic_linear=partial(lower.dynamic_linear, integer_product=_product),
)


def lower_to_onnx(graph: Graph) -> Graph:
    return lower.lower(graph, ONNX, {"linear_torchao_dynamic": _torchao_dynamic})
