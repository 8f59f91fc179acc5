"""The passes for ExecuTorch: the PT2E form, within the limits of XNNPACK's int8 kernels.

The stock runtime has no `quantized_decomposed` kernel, and the partitioner takes layers that XNNPACK then computes
wrongly. So each such layer becomes plain arithmetic, which stays outside the delegate.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.engines.base import Dense, bias_in_accumulator_steps
from qconvert.errors import Unsupported
from qconvert.export.executorch.dynamic_input import quantize_dynamic
from qconvert.export.executorch.portable import images_as_volumes, volumes_as_images
from qconvert.export.passes import lower, recurrent
from qconvert.export.passes.layers import LARGEST_BIAS, QUANTIZED_INPUT, moved, with_room_for_bias
from qconvert.export.passes.lower import ATEN, Weights
from qconvert.export.passes.lowest_weights import split_lowest_weights, with_split_weights
from qconvert.export.passes.rewrite import Rewriter, Rule, rewritten
from qconvert.export.passes.to_qdq import dequantized, float_result, quantized, with_fused_relu
from qconvert.export.pt2.pt2e_lowering import PT2E, stored_weights
from qconvert.ir import Graph, Value
from qconvert.model import Convolution, Geometry, HalfLinear, Linear
from qconvert.model.layers import per_output_channel
from qconvert.tensors import qparams_of
from qconvert.torch_compat import untraced

# The ratios of scales that XNNPACK's fixed-point multipliers can hold.
LAYER_RATIOS, ADD_RATIOS, MUL_RATIOS = (2.0**-32, 2.0**8), (2.0**-10, 2.0**8), (2.0**-16, 2.0**8)


def convolutions_in_2d(graph: Graph) -> Graph:
    def rule(emit: Rewriter, x: Value, layer: Convolution, *_: Any) -> Value | None:
        if layer.rank == 2:
            return None
        shape, zero = layer.geometry or Geometry.plain(layer.rank), qparams_of(x.type).zero_point
        images = moved(emit, partial(volumes_as_images, kernel=layer.kernel, shape=shape, zero=zero), x)
        return moved(emit, images_as_volumes, emit.again(x=images, layer=emit.cached(_folded, layer)), x)

    return rewritten(graph, dict.fromkeys(["conv", "conv_to_float"], rule))


def within_int8_limits(graph: Graph) -> Graph:
    rules: dict[str, Rule] = {
        **dict.fromkeys(QUANTIZED_INPUT, _static_layer),
        "add": partial(_binary, lambda a, b, result: _within(ADD_RATIOS, [a / result, b / result])),
        "mul": partial(_binary, lambda a, b, result: _within(MUL_RATIOS, a * b / result)),
    }
    return rewritten(graph, rules)


def _within(limits: tuple[float, float], ratios: Any) -> bool:
    return bool(limits[0] <= np.min(ratios) and np.max(ratios) < limits[1] * 0.999)


def _binary(
    is_in_range: Callable[..., bool], emit: Rewriter, a: Value, b: Value, scale: float, *_: Any
) -> Value | None:
    if is_in_range(a.type.scale, b.type.scale, scale):
        return None
    quantize = partial(ATEN.quantize, qparams=qparams_of(emit.node.result.type))
    return with_fused_relu(emit, emit.call(quantize, float_result(emit)))


def _static_layer(emit: Rewriter, x: Value, layer: Dense, scale: float | None = None, *_: Any) -> Value:
    fitted = emit.cached(_for_one_input_scale, layer, x.type.scale)
    if scale is not None and _is_static_int8(fitted, qparams_of(x.type).scale, scale):
        return with_split_weights(emit, x, fitted)
    values = lower.float_layer(ATEN, emit, dequantized(emit, x), layer)
    return values if scale is None else quantized(emit, values)


class _DynamicMatrix(NamedTuple):
    """The weight of a dynamic layer's integer product, and what the layer adds to that product."""

    weight: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor
    weight_offset: Tensor | None  # each channel's scale times its zero point
    ones: Tensor | None  # a row, with which to sum the input's rows
    bias: Tensor | None
    repeated_channels: slice | None


def _dynamic_matrix(layer: Linear) -> _DynamicMatrix:
    """The weight has a zero point of 0, and two more columns of zeros."""
    weight = replace(layer.weight, zero_point=np.zeros_like(layer.weight.zero_point))
    split, (scale, zero_point) = split_lowest_weights(Linear(weight, None)), per_output_channel(layer)
    stored = stored_weights(
        Linear(replace(weight, values=np.pad(split.layer.weight.values, [(0, 0), (0, 2)])), layer.bias)
    )
    offset = torch.tensor(scale * zero_point, dtype=torch.float32) if zero_point.any() else None
    ones = None if offset is None else torch.ones(1, layer.in_channels)
    values, scales, zero_points, bias = stored
    return _DynamicMatrix(values, scales, zero_points, offset, ones, bias, split.repeated_channels)


def _matrix(emit: Rewriter, layer: Linear | HalfLinear) -> Any:
    return ATEN.matrix(emit, layer) if isinstance(layer, HalfLinear) else emit.constants(_dynamic_matrix, layer)


def _dynamic_linear(uint8_ends: Callable[[int], Tensor], x: Tensor, matrix: Any, reduce_range: bool) -> Tensor:
    """Torch quantizes the whole input with one scale. XNNPACK takes floats, and quantizes each row over its range.

    So it is given torch's integers, and two more columns that hold the lowest and the highest integer and have weights
    of zero. It then chooses a scale of 1 for every row, and its product is torch's.
    """
    if matrix.weight_scale is None:
        return ATEN.dynamic_linear(x, matrix, reduce_range)
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], len(matrix.weight))
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    integers, scale, zero_point = quantize_dynamic(rows, reduce_range)
    repeated = [] if matrix.repeated_channels is None else [integers[:, matrix.repeated_channels]]
    widened = torch.cat([integers, *repeated, uint8_ends(len(rows)) - zero_point], 1)
    sums = PT2E.dynamic_linear(
        widened, Weights(matrix.weight, matrix.weight_scale, matrix.weight_zero_point, None), False
    )
    if matrix.weight_offset is not None:
        sums = sums - functional.linear(integers, matrix.ones) * matrix.weight_offset  # the delegate has no `sum`
    result = sums * scale if matrix.bias is None else sums * scale + matrix.bias
    return result if x.ndim == 2 else result.reshape(*x.shape[:-1], -1)


def _uint8_ends(rows: int) -> Tensor:
    with untraced():
        return torch.tensor([0.0, 255.0]).repeat(rows, 1)


def _refuse_packed(emit: Rewriter, *_: Any) -> NoReturn:
    cause = "aten::_pack_padded_sequence is given lengths that are an input, and a .pte has fixed sizes"
    raise Unsupported(cause, "Export as ONNX or .pt2.", layer=emit.node.layer or None)


def lower_to_xnnpack(graph: Graph) -> Graph:
    primitives = PT2E._replace(matrix=_matrix, dynamic_linear=partial(_dynamic_linear, cache(_uint8_ends)))
    plain = "conv_dynamic", "conv_weight_only", "linear_weight_only", "linear_torchao_dynamic"
    rules: dict[str, Rule] = {
        **{name: partial(lower.LAYER_RULES[name], ATEN) for name in plain},
        # A loop's body gets its weights as arguments, and the delegate takes only constants.
        "rnn_layer": partial(lower.rnn_layer, primitives, loop=recurrent.unrolled),
        "packed_rnn_layer": _refuse_packed,
    }
    return lower.lower(graph, primitives, rules)


def _folded(layer: Convolution) -> Convolution:
    """The 2-d layer that takes the result of `volumes_as_images`."""
    if layer.rank == 1:
        return layer.with_rank(2)
    shape, values = layer.geometry or Geometry.plain(3), layer.weight.values
    values = values.swapaxes(1, 2) if layer.transposed else values
    leading = (-1, values.shape[2]) if layer.transposed else (len(values), -1)
    window = shape.stride[1:], shape.padding[1:], shape.dilation[1:], shape.output_padding[1:]
    weight = replace(layer.weight, values=values.reshape(*leading, *layer.kernel[1:]))
    return Convolution(weight, layer.bias, Geometry(*window, shape.groups, shape.transposed))


def _for_one_input_scale(layer: Dense, input_scale: float) -> Dense:
    """Always a copy. The delegate quantizes a bias once, so calls with different scales must not share it."""
    return replace(with_room_for_bias(layer, input_scale))


def _is_static_int8(layer: Dense, input_scale: float, output_scale: float) -> bool:
    weight, ratios = layer.weight, layer.weight.scale * input_scale / output_scale
    if isinstance(layer, Convolution) and layer.transposed:
        if layer.groups > 1 and weight.axis is not None:
            return False
    else:  # the scales are per channel, and those multipliers are floats, which may be small
        ratios = np.maximum(ratios, LAYER_RATIOS[0])
    has_room = bias_in_accumulator_steps(layer, input_scale).max() < 1.5 * LARGEST_BIAS
    return has_room and not weight.zero_point.any() and _within(LAYER_RATIOS, ratios)
