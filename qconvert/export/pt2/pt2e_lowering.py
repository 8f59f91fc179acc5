"""The passes to the PT2E form: each float operator between those of `quantized_decomposed`.

Activations keep the model's own integers here, since its code may read them. `pairs.py` then moves them to int8.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import rounding
from qconvert.engines.base import Dense
from qconvert.export.passes import lower
from qconvert.export.passes.lower import Primitives, Weights
from qconvert.export.passes.rewrite import Rewriter, rewritten
from qconvert.export.passes.to_qdq import dequantized, quantized
from qconvert.ir import Graph, Value
from qconvert.model import Convolution, Geometry, HalfLinear, Linear
from qconvert.model.layers import per_output_channel
from qconvert.tensors import QParams, QTensor, qparams_of
from qconvert.torch_compat import quantized_decomposed

INT8 = (-128, 127, torch.int8)  # the last arguments of each quantize and dequantize
REDUCED_INT8 = (-64, 63)
CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
TRANSPOSED_CONVOLUTIONS = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


def requantize_concatenated(graph: Graph) -> Graph:
    """An int8 concatenation only copies, so each part is first given the result's scale and zero point."""

    def rule(emit: Rewriter, tensors: list[Value], *_: Any) -> Value:
        target = emit.node.result.type
        parts = [
            x if qparams_of(x.type) == qparams_of(target) else quantized(emit, dequantized(emit, x), target)
            for x in tensors
        ]
        return emit.again(tensors=parts)

    return rewritten(graph, dict.fromkeys(["cat", "unequal_cat"], rule))


def stored_weights(layer: Dense) -> Any:
    """They are per channel where the layer allows it, since a dynamic layer is fused only then."""
    weight, is_transposed = layer.weight, isinstance(layer, Convolution) and layer.transposed
    scale, zero_point = (weight.scale, weight.zero_point) if is_transposed else per_output_channel(layer)
    stored: Any = Weights.of(weight.values, scale.astype(np.float32), zero_point.astype(np.int64), layer.bias)
    if scale.ndim:
        return stored
    # The operator for a single scale takes numbers.
    return stored._replace(weight_scale=stored.weight_scale.item(), weight_zero_point=int(zero_point))


def _arguments(qparams: QParams) -> tuple[Any, ...]:
    return float(qparams.scale), int(qparams.zero_point), *qparams.bounds, qparams.dtype


def _quantize(values: Tensor, qparams: QParams) -> QTensor:
    """Compilers take no qint32 or per-channel activations, so those stay plain arithmetic."""
    if qparams.dtype == torch.int32:
        return lower.quantize(values, qparams)
    return QTensor.of(qparams, quantized_decomposed().quantize_per_tensor(values.float(), *_arguments(qparams)))


def _dequantize(x: QTensor) -> Tensor:
    if x.axis is not None or x.data.dtype == torch.int32:
        return lower.dequantize(x)
    return quantized_decomposed().dequantize_per_tensor(x.data, *_arguments(x.qparams))


def _dequantize_weight(weights: Weights, axis: int) -> Tensor:
    weight, scale, zero_point, *_ = weights
    if isinstance(scale, Tensor):
        return quantized_decomposed().dequantize_per_channel(weight, scale, zero_point, axis, *INT8)
    return quantized_decomposed().dequantize_per_tensor(weight, scale, zero_point, *INT8)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, shape: Geometry) -> Tensor:
    """Compilers look for `conv2d` and its like, and not for `convolution`."""
    operands = x, weight, bias, shape.stride, shape.padding
    if shape.transposed:
        return TRANSPOSED_CONVOLUTIONS[x.ndim - 3](*operands, shape.output_padding, shape.groups, shape.dilation)
    return CONVOLUTIONS[x.ndim - 3](*operands, shape.dilation, shape.groups)


def _matrix(emit: Rewriter, layer: Linear | HalfLinear) -> Any:
    """An int8 weight stays (out, in), as `linear` takes it."""
    return lower.ATEN.matrix(emit, layer) if isinstance(layer, HalfLinear) else emit.constants(stored_weights, layer)


def _dynamic_linear(x: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
    if weights.weight_scale is None:
        return lower.dynamic_linear(x, weights, reduce_range)
    operators, bounds = quantized_decomposed(), REDUCED_INT8 if reduce_range else INT8[:2]
    qparams = operators.choose_qparams.tensor(x, *bounds, rounding.SMALLEST_DYNAMIC_SCALE, torch.int8)
    integers = operators.quantize_per_tensor.tensor(x, *qparams, *INT8)
    values = operators.dequantize_per_tensor.tensor(integers, *qparams, *INT8)
    return functional.linear(values, _dequantize_weight(weights, 0), weights.bias)


PT2E = Primitives(_quantize, _dequantize, stored_weights, _dequantize_weight, _convolve, _matrix, _dynamic_linear)
lower_to_pt2e = partial(lower.lower, primitives=PT2E)
