"""The lowering for LiteRT. Each primitive is traced as a custom operator, which the converter then translates."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.engines.base import Dense
from qconvert.export.lowerings.base import Lowering, Weights
from qconvert.export.lowerings.lowest_weights import split_lowest_weights
from qconvert.export.lowerings.qdq import with_room_for_bias
from qconvert.model import HalfLinear
from qconvert.runtime.backends import Kernel, rounding
from qconvert.runtime.backends.exact import Weighted
from qconvert.runtime.tensors import QParams, QTensor

NAMESPACE = "qconvert_litert"
FEW_COLUMNS = 16  # repeating so many of a dynamic layer costs less than a zero point does
_library = torch.library.Library(NAMESPACE, "DEF")


def _primitive(schema: str, fake_kernel: Kernel) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake_kernel, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _floats_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


# `layer` names the quantized layer whose result this is. It is empty where the model itself quantizes floats.
QUANTIZE = _primitive(
    "quantize(Tensor x, float scale, int zero_point, ScalarType dtype, str layer) -> Tensor",
    lambda x, scale, zero_point, dtype, layer: x.new_empty(x.shape, dtype=dtype),
)
DEQUANTIZE = _primitive("dequantize(Tensor x, float scale, int zero_point) -> Tensor", _floats_like)
WEIGHT = _primitive("weight(Tensor values, Tensor? scale, Tensor? zero_point, int axis) -> Tensor", _floats_like)
# `x` holds uint8 integers less their zero point, as floats.
HYBRID_PRODUCT = _primitive(
    "hybrid_product(Tensor x, Tensor zero_point, Tensor weight) -> Tensor",
    lambda x, zero_point, weight: x.new_empty(*x.shape[:-1], len(weight)),
)


def _sum_bags(lowering: Lowering, rows: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """A product with the matrix of which rows are in which bag, since LiteRT cannot add into a tensor."""
    if offsets is None or rows.ndim == 3:
        return rows.sum(1)
    ends = offsets[1:] if include_last_offset else torch.cat([offsets[1:], offsets.new_full([1], len(rows))])
    places = torch.arange(len(rows))
    return ((places >= offsets[: len(ends), None]) & (places < ends[:, None])).float() @ rows


class LiteRtLowering(Lowering):
    """A dynamic layer is a plain product. qint32 tensors take plain arithmetic, without the base class's float64."""

    rules: ClassVar[dict[str, Any]] = {
        "sum_bags": _sum_bags,
        "quantize": lambda lowering, x, *qparams: lowering.quantize(x, QParams(*qparams).checked(), is_result=False),
    }

    def quantize(self, values: Tensor, qparams: QParams, is_result: bool = True) -> QTensor:
        if qparams.dtype == torch.int32:
            steps = (values.float() * rounding.inverse(qparams.scale)).round().clamp(-(2.0**32), 2.0**32)
            return QTensor.of(qparams, (steps.long() + qparams.zero_point).clamp(*qparams.bounds).int())
        layer = re.sub(r"[^\w.]", "_", self.layer or "model", flags=re.ASCII)  # torch puts it into Python source
        scale, zero_point, dtype = qparams
        return QTensor.of(qparams, QUANTIZE(values.float(), scale, int(zero_point), dtype, layer if is_result else ""))

    def dequantize(self, x: QTensor) -> Tensor:
        if x.axis is not None:
            return super().dequantize(x)
        if x.data.dtype == torch.int32:
            return (x.data.long() - x.zero_point).float() * x.scale
        return DEQUANTIZE(x.data, x.scale, x.zero_point)

    def dequantize_weight(self, weights: Weights, axis: int) -> Tensor:
        return WEIGHT(*weights[:3], axis)

    def on_int_repr(self, function: Kernel, x: QTensor) -> QTensor:
        return self.in_float(function, x.qparams, x)

    def matrix(self, layer: Weighted | HalfLinear) -> Weights:
        """With the weight as (out, in), which is LiteRT's order."""
        if isinstance(layer, HalfLinear):
            return self.cached(_half_weights, layer)
        return self.cached(self.weights, self._dense(layer, 0))

    def dynamic_linear(self, x: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
        return functional.linear(x, self.dequantize_weight(weights, 0), weights.bias)


class Int8Lowering(LiteRtLowering):
    def fit_bias(self, layer: Dense, input_scale: float) -> Dense:
        return self.cached(with_room_for_bias, layer, input_scale)

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        dense = self.cached(_centered, self.fit_bias(self._dense(layer, x.data.ndim - 2), x.scale))
        if target is None or dense.weight.zero_point.any():  # it runs in float
            return super().weighted(dense, x, target, relu)
        split = self.cached(split_lowest_weights, dense)
        product = super().weighted(split.layer, x, target, relu)
        return lambda x: product(split.widen_quantized(self, x))

    def matrix(self, layer: Weighted | HalfLinear) -> Weights:
        if isinstance(layer, HalfLinear):
            return super().matrix(layer)
        return self.cached(self._raised_weights, self._dense(layer, 0))

    def _raised_weights(self, layer: Dense) -> Weights:
        """The hybrid product repeats each column that holds -128. If many do, each channel that can moves up by 1."""
        weights = self.weights(layer)
        if (weights.weight == -128).any(0).sum() <= FEW_COLUMNS:
            return weights
        shift = (weights.weight.amax(1) < 127).char()
        zero_point = torch.tensor(layer.weight.zero_point) + shift.long()
        return weights._replace(weight=weights.weight + shift[:, None], weight_zero_point=zero_point)

    def dynamic_linear(self, x: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
        if weights.weight_scale is None:
            return super().dynamic_linear(x, weights, reduce_range)
        scale, zero_point = self._dynamic_qparams(x, reduce_range)
        integers = (x / scale + zero_point).round().clamp(0.0, 255.0) - zero_point
        sums = HYBRID_PRODUCT(integers, zero_point, WEIGHT(weights.weight, weights.weight_scale, None, 0))
        if weights.weight_zero_point is not None:
            sums = sums - integers.sum(-1, keepdim=True) * (weights.weight_zero_point * weights.weight_scale)
        return sums * scale if weights.bias is None else sums * scale + weights.bias


def _centered(layer: Dense) -> Dense:
    """The layer with a zero point of 0, which LiteRT's int8 kernels need, if its weight then still fits int8."""
    weight = layer.weight
    along_axis = [-1 if axis == weight.axis else 1 for axis in range(weight.values.ndim)]
    values = weight.values - weight.zero_point.astype(np.int16).reshape(along_axis)
    if not weight.zero_point.any() or values.min() < -128 or values.max() > 127:
        return layer
    centered = replace(weight, values=values.astype(np.int8), zero_point=np.zeros_like(weight.zero_point))
    return replace(layer, weight=centered)


def _half_weights(layer: HalfLinear) -> Weights:
    return Weights(torch.tensor(layer.weight), None, None, None if layer.bias is None else torch.tensor(layer.bias))
