"""Keeps a layer's results while no channel of its weight holds -128 twice.

On ARM, the int8 kernels of XNNPACK and LiteRT add two products in 16 bits, and twice -128 * -128 does not fit. So each
further -128 is split into -127 and -1, and the -1 is applied to a repeat of the input.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.engines.base import Dense
from qconvert.export.passes.layers import moved
from qconvert.export.passes.rewrite import FLOATS, Rewriter
from qconvert.export.passes.to_qdq import dequantized, quantized
from qconvert.ir import Value
from qconvert.model import Convolution, Geometry, Linear
from qconvert.model.arrays import Array


@dataclass(frozen=True)
class Split:
    layer: Dense
    repeated_channels: slice | None = None  # those of each group's inputs that are appended to it
    repeats_rows: bool = False  # whether each row of the input is followed by its repeat


def with_split_weights(emit: Rewriter, x: Value, layer: Dense) -> Value:
    """Adds the node that is being replaced, with the split form of `layer` and the wider input that it takes."""
    split: Split = emit.cached(split_lowest_weights, layer)

    def joined(first: Value, second: Value, axis: int) -> Value:
        parts = [dequantized(emit, first), dequantized(emit, second)]
        return quantized(emit, emit.call(_cat, parts, axis, result=FLOATS), x.type)

    def with_repeated_channels(x: Value, axis: int) -> Value:
        index: Any = (..., split.repeated_channels) if axis == -1 else (slice(None), split.repeated_channels)
        return joined(x, moved(emit, lambda data: data[index], x), axis)

    if split.repeats_rows:
        rows = moved(emit, lambda data: data.flatten(3) if data.ndim > 3 else data[..., None], x)
        x = moved(emit, lambda data, x: data.reshape(*x.shape[:2], -1, *x.shape[3:]), joined(rows, rows, 3), x)
    elif split.repeated_channels and isinstance(layer, Convolution) and layer.groups > 1:
        groups = moved(emit, lambda data: data.reshape(len(data) * layer.groups, -1, *data.shape[2:]), x)
        wider = with_repeated_channels(groups, 1)
        x = moved(emit, lambda data, x: data.reshape(x.shape[0], -1, *x.shape[2:]), wider, x)
    elif split.repeated_channels:
        x = with_repeated_channels(x, -1 if isinstance(layer, Linear) else 1)
    return emit.again(x=x, layer=split.layer)


def _cat(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis % parts[0].ndim)


def split_lowest_weights(layer: Dense) -> Split:
    """The weight's zero point must be 0."""
    grouped = layer.grouped()
    is_lowest = (grouped == -128).reshape(layer.out_channels, -1)
    is_lowest[np.arange(len(is_lowest)), is_lowest.argmax(1)] = False  # the first of each channel may stay
    if not is_lowest.any():
        return Split(layer)
    rest = -is_lowest.reshape(grouped.shape).astype(np.int8)
    raised = grouped - rest
    if isinstance(layer, Convolution) and _is_plain_depthwise(layer):  # with more channels it would be a slow layer
        return Split(_for_repeated_rows(layer, np.stack([raised, rest], 4)), repeats_rows=True)
    used = np.flatnonzero(rest.any((0, 1, *range(3, rest.ndim))))
    channels = slice(int(used[0]), int(used[-1]) + 1)
    widened = np.concatenate([raised, rest[:, :, channels]], 2)
    if isinstance(layer, Convolution) and layer.transposed:
        widened = widened.swapaxes(1, 2)
    return Split(replace(layer, weight=replace(layer.weight, values=widened.reshape(-1, *widened.shape[2:]))), channels)


def _is_plain_depthwise(layer: Convolution) -> bool:
    shape = layer.geometry or Geometry.plain(layer.rank)
    return layer.in_channels == shape.groups > 1 and shape.dilation[0] == 1 and not shape.transposed


def _for_repeated_rows(layer: Convolution, pairs_of_rows: Array) -> Convolution:
    shape = layer.geometry or Geometry.plain(layer.rank)
    stride, padding = ((2 * sizes[0], *sizes[1:]) for sizes in (shape.stride, shape.padding))
    weight = replace(layer.weight, values=pairs_of_rows.reshape(layer.out_channels, 1, -1, *layer.kernel[1:]))
    return Convolution(weight, layer.bias, replace(shape, stride=stride, padding=padding))
