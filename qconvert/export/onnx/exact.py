"""The integer operators of an ONNX file that has the model's bits."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnxscript import opset20 as op
from torch import Tensor

from qconvert.engines.base import Dense
from qconvert.export.exact.layers import CPU, Product, product_in_floats
from qconvert.export.exact.rules import IntegerPrimitives, to_integers
from qconvert.export.onnx.lowering import TRANSLATIONS, matmul_integer, primitive, quantize
from qconvert.export.passes.lower import stored_weights
from qconvert.model import Convolution, Geometry, Linear
from qconvert.tensors import QParams, from_array

# onnxruntime's ConvInteger does not use VNNI for uint8, and its MatMulInteger does. Within these limits, that pays for
# copying each window into a row.
FEWEST_CHANNELS, FEWEST_PRODUCTS, MOST_SLICES = 16, 64, 16
OPERANDS = "Tensor x, Tensor zero_point, Tensor weight, Tensor weight_zero_point"
WINDOW = "int outputs, int[] kernel, int[] stride, int[] padding, int[] dilation, int groups"
END = np.iinfo(np.int64).max


def _fake_sums(x: Tensor, *args: Any) -> Tensor:
    outputs, kernel, stride, padding, dilation, groups = args[3:9]
    weight = x.new_empty(outputs, x.shape[1] // groups, *kernel, dtype=torch.float32)
    return torch.convolution(x.float(), weight, None, stride, padding, dilation, False, [0], groups).int()


@primitive(f"conv_integer({OPERANDS}, {WINDOW}) -> Tensor", _fake_sums)
def _conv_integer(x: Any, zero_point: Any, weight: Any, weight_zero_point: Any, *window: Any) -> Any:
    _, _, stride, padding, dilation, groups = window
    attributes = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation, "group": groups}
    return op.ConvInteger(x, weight, zero_point, weight_zero_point, **attributes)


@primitive(f"conv_as_matmul({OPERANDS}, {WINDOW}, int highest) -> Tensor", _fake_sums)
def _conv_as_matmul(x: Any, zero_point: Any, weight: Any, weight_zero_point: Any, *options: Any) -> Any:
    """onnxruntime cancels the last Transpose of one layer against the first of the next."""
    _, kernel, stride, padding, dilation, _, highest = options
    spatial = range(1, len(kernel) + 1)
    x = op.Transpose(x, perm=[0, *(axis + 1 for axis in spatial), 1])
    x = op.Pad(x, _integers(*[0, *padding, 0] * 2), zero_point) if any(padding) else x
    for axis, size, step, gap in reversed(list(zip(spatial, kernel, stride, dilation, strict=True))):
        if (size, step) != (1, 1):
            bounds = [(tap * gap, (tap + 1 - size) * gap or END, axis, step) for tap in range(size)]
            x = op.Concat(*(op.Slice(x, *map(_integers, each)) for each in bounds), axis=-1)
    sums = TRANSLATIONS[matmul_integer](x, zero_point, weight, weight_zero_point, highest)
    return op.Transpose(sums, perm=[0, len(kernel) + 1, *spatial])


def _integers(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _to_integers(steps: Tensor, shift: int, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int32:
        return to_integers(steps, shift, dtype)
    return quantize(steps, QParams(1.0, shift, dtype)).data


def _on_unsigned(product: Any, options: Sequence[Any], x: Tensor, zero_point: Tensor | int, *weights: Any) -> Tensor:
    """onnxruntime's integer products are for uint8."""
    if isinstance(zero_point, Tensor):
        return product(x, zero_point.to(torch.uint8), *weights, *options)
    if x.dtype == torch.int8:
        x, zero_point = _to_integers(x.float(), 128, torch.uint8), zero_point + 128
    return product(x, torch.scalar_tensor(zero_point, dtype=torch.uint8), *weights, *options)


def _product(layer: Dense, highest_input: int) -> Product:
    weight, _, zero_point, _ = stored_weights(layer, transpose=isinstance(layer, Linear), keeps_zeros=True)
    if isinstance(layer, Linear):
        return Product(weight, zero_point, partial(_on_unsigned, matmul_integer, [highest_input]))
    shape = layer.geometry or Geometry.plain(layer.rank)
    window = layer.out_channels, layer.kernel, shape.stride, shape.padding, shape.dilation, shape.groups
    if _is_faster_as_matmul(layer):
        columns = weight.movedim(1, -1).flatten(1).T.contiguous()
        return Product(columns, zero_point, partial(_on_unsigned, _conv_as_matmul, [*window, highest_input]))
    # onnxruntime's ConvInteger is slow for a depthwise layer, and takes one zero point for all channels.
    if layer.transposed or 1 < layer.groups == layer.in_channels or np.ptp(layer.weight.zero_point):
        return product_in_floats(layer, highest_input)
    shared = from_array(np.array(layer.weight.zero_point.flat[0] + 128, np.uint8), CPU)
    return Product(weight.view(torch.uint8) ^ 128, shared, partial(_on_unsigned, _conv_integer, window))


def _is_faster_as_matmul(layer: Convolution) -> bool:
    is_deep = layer.in_channels >= FEWEST_CHANNELS and layer.in_channels * math.prod(layer.kernel) >= FEWEST_PRODUCTS
    return is_deep and layer.groups == 1 and not layer.transposed and sum(layer.kernel) <= MOST_SLICES


ONNX_INTEGERS = IntegerPrimitives(_to_integers, _product)
