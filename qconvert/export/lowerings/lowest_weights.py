"""Keeps a layer's results while no channel of its weight holds -128 twice.

On ARM, the int8 kernels of XNNPACK and LiteRT add two products in 16 bits, and twice -128 * -128 does not fit. So each
further -128 is split into -127 and -1, and the -1 is applied to a repeat of the input.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.engines.base import Dense
from qconvert.export.lowerings.base import Lowering
from qconvert.model import Convolution, Geometry, Linear
from qconvert.model.arrays import Array
from qconvert.runtime.tensors import QTensor

Cat = Callable[[list[Tensor], int], Tensor]


class Split(NamedTuple):
    layer: Dense
    repeated_channels: slice | None = None  # those of each group's inputs that are appended to it
    repeats_rows: bool = False  # whether each row of the input is followed by its repeat

    def widen(self, x: Tensor, cat: Cat = torch.cat) -> Tensor:
        """The input of `layer`, from that of the original."""
        if self.repeats_rows:
            rows = x.flatten(3) if x.ndim > 3 else x[..., None]
            return cat([rows, rows], 3).reshape(*x.shape[:2], -1, *x.shape[3:])
        if self.repeated_channels is None:
            return x
        if isinstance(self.layer, Linear):
            return cat([x, x[..., self.repeated_channels]], x.ndim - 1)
        if self.layer.groups == 1:
            return cat([x, x[:, self.repeated_channels]], 1)
        groups = x.reshape(len(x) * self.layer.groups, -1, *x.shape[2:])
        return cat([groups, groups[:, self.repeated_channels]], 1).reshape(len(x), -1, *x.shape[2:])

    def widen_quantized(self, lowering: Lowering, x: QTensor) -> QTensor:
        def cat(parts: list[Tensor], axis: int) -> Tensor:
            return lowering.in_float(lambda *values: torch.cat(values, axis), x.qparams, *map(x.with_data, parts)).data

        return x.with_data(self.widen(x.data, cat))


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
