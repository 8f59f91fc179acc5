"""The passes for LiteRT. Each primitive is traced as a custom operator, which the converter then translates."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import rounding
from qconvert.engines.base import Dense
from qconvert.export.layer_outputs import as_layer_name
from qconvert.export.operators import floats_like, traced_operator
from qconvert.export.passes import lower
from qconvert.export.passes.layers import QUANTIZED_INPUT
from qconvert.export.passes.lower import Primitives, Weights
from qconvert.export.passes.lowest_weights import with_split_weights
from qconvert.export.passes.rewrite import Rewriter, Rule, calling, rewritten
from qconvert.export.passes.to_float import FLOAT_TABLES, FLOAT_WEIGHTS
from qconvert.ir import Graph, Value
from qconvert.model import HalfLinear, Linear
from qconvert.model.arrays import along_axis
from qconvert.tensors import QParams, QTensor, qparams_of

FEW_COLUMNS = 16  # repeating so many of a dynamic layer costs less than a zero point does

# `layer` names the quantized layer whose result this is. It is empty where the model itself quantizes floats.
QUANTIZE = traced_operator(
    "litert_quantize(Tensor x, float scale, int zero_point, ScalarType dtype, str layer) -> Tensor",
    lambda x, scale, zero_point, dtype, layer: x.new_empty(x.shape, dtype=dtype),
)
DEQUANTIZE = traced_operator("litert_dequantize(Tensor x, float scale, int zero_point) -> Tensor", floats_like)
WEIGHT = traced_operator("litert_weight(Tensor values, Tensor? scale, Tensor? zero_point) -> Tensor", floats_like)
# `x` holds uint8 integers less their zero point, as floats.
HYBRID_PRODUCT = traced_operator(
    "hybrid_product(Tensor x, Tensor zero_point, Tensor weight) -> Tensor",
    lambda x, zero_point, weight: x.new_empty(*x.shape[:-1], len(weight)),
)


def _sum_bags(rows: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """A product with the matrix of which rows are in which bag, since LiteRT cannot add into a tensor."""
    if offsets is None or rows.ndim == 3:
        return rows.sum(1)
    ends = offsets[1:] if include_last_offset else torch.cat([offsets[1:], offsets.new_full([1], len(rows))])
    places = torch.arange(len(rows))
    return ((places >= offsets[: len(ends), None]) & (places < ends[:, None])).float() @ rows


def _quantize(values: Tensor, qparams: QParams, layer: str) -> QTensor:
    if qparams.dtype == torch.int32:  # as plain arithmetic, and without float64
        steps = (values.float() * rounding.inverse(qparams.scale)).round().clamp(-(2.0**32), 2.0**32)
        return QTensor.of(qparams, (steps.long() + qparams.zero_point).clamp(*qparams.bounds).int())
    return QTensor.of(qparams, QUANTIZE(values.float(), qparams.scale, int(qparams.zero_point), qparams.dtype, layer))


def _quantize_linear(emit: Rewriter, values: Value, result_of: str) -> Value:
    layer = "" if result_of == "quantize" else as_layer_name(emit.node.layer)
    return emit.call(partial(_quantize, qparams=qparams_of(emit.node.result.type), layer=layer), values)


def _dequantize(x: QTensor) -> Tensor:
    if x.axis is not None:
        return x.dequantize()
    if x.data.dtype == torch.int32:
        return (x.data.long() - x.zero_point).float() * x.scale
    return DEQUANTIZE(x.data, x.scale, x.zero_point)


def _hybrid_linear(x: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
    if weights.weight_scale is None:
        return functional.linear(x, WEIGHT(*weights[:3]), weights.bias)
    scale, zero_point = lower.dynamic_qparams(x, reduce_range)
    integers = lower.centered_integers(x, scale, zero_point)
    sums = HYBRID_PRODUCT(integers, zero_point, WEIGHT(weights.weight, weights.weight_scale, None))
    if weights.weight_zero_point is not None:
        sums = sums - integers.sum(-1, keepdim=True) * (weights.weight_zero_point * weights.weight_scale)
    return sums * scale if weights.bias is None else sums * scale + weights.bias


def _raised_weights(layer: Linear | HalfLinear) -> Weights:
    """The hybrid product repeats each column that holds -128. If many do, each channel that can moves up by 1."""
    weights = lower.stored_weights(layer)
    if isinstance(layer, HalfLinear) or (weights.weight == -128).any(0).sum() <= FEW_COLUMNS:
        return weights
    shift = (weights.weight.amax(1) < 127).char()
    zero_point = torch.tensor(layer.weight.zero_point) + shift.long()
    return weights._replace(weight=weights.weight + shift[:, None], weight_zero_point=zero_point)


def symmetric_weights(graph: Graph) -> Graph:
    def rule(emit: Rewriter, x: Value, layer: Dense, *output_qparams: Any) -> Value:
        centered = emit.cached(_centered, layer)
        runs_in_float = not output_qparams or centered.weight.zero_point.any()
        return emit.again(layer=centered) if runs_in_float else with_split_weights(emit, x, centered)

    return rewritten(graph, dict.fromkeys(QUANTIZED_INPUT, rule))


def _centered(layer: Dense) -> Dense:
    """The layer with a zero point of 0, which LiteRT's int8 kernels need, if its weight then still fits int8."""
    weight = layer.weight
    shape = along_axis(weight.axis, weight.values.ndim)
    values = weight.values - weight.zero_point.astype(np.int16).reshape(shape)
    if not weight.zero_point.any() or values.min() < -128 or values.max() > 127:
        return layer
    centered = replace(weight, values=values.astype(np.int8), zero_point=np.zeros_like(weight.zero_point))
    return replace(layer, weight=centered)


# A linear layer's weight stays (out, in), which is LiteRT's order.
IN_INT8 = Primitives(
    dequantize=_dequantize,
    dequantize_weight=lambda weights, axis: WEIGHT(*weights[:3]),
    matrix=lambda emit, layer: emit.constants(_raised_weights, layer),
    dynamic_linear=_hybrid_linear,
)
IN_FLOAT = FLOAT_WEIGHTS._replace(
    matrix=lambda emit, layer: emit.constants(FLOAT_WEIGHTS.weights, layer),
    dynamic_linear=lambda x, weights, reduce_range: functional.linear(x, weights.weight, weights.bias),
)
RULES: dict[str, Rule] = {
    "quantize_linear": _quantize_linear,
    "sum_bags": calling(_sum_bags),
}
lower_to_int8 = partial(lower.lower, primitives=IN_INT8, rules=RULES)
lower_to_float = partial(lower.lower, primitives=IN_FLOAT, rules=RULES | FLOAT_TABLES)
