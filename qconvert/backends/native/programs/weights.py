"""Packs a layer's weights in the order in which the kernels read them. Programs of all shapes share the result."""

from dataclasses import dataclass
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qconvert.backends.native.programs import bounds
from qconvert.backends.native.programs.library import Isa
from qconvert.backends.native.programs.values import Shape, aligned, aligned_empty, ceil_div, round_up, supported
from qconvert.engines.base import Dense
from qconvert.model import Convolution, Geometry, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.model.layers import per_output_channel

# A transposed layer's weight grows when it is dilated and split by phase. If it grows by more, `exact` runs the layer.
MOST_ADDED_WEIGHTS = 1 << 26


@dataclass(frozen=True)
class PackedWeights:
    """A layer as a plain convolution. A tap is a position in its kernel, and `taps` has a row of indices for each."""

    c_kernel: str  # the name of the kernel of csrc/conv.h that reads this layout
    groups: int
    group_inputs: int
    group_outputs: int
    padded_outputs: int
    kernel: Shape
    taps: Array
    tap_length: int
    weights: Array
    overflows: Array | None  # see `bounds.overflows`; None unless the instruction set has routes
    largest_sum: int | None  # in absolute value, with any uint8 inputs. Only 3x3 layers need it.
    sums: Array  # this and the next two have a value for each padded output channel
    scale: Array
    bias: Array

    @property
    def is_depthwise(self) -> bool:
        """A depthwise layer is packed as one group with an input channel for each output channel."""
        return self.c_kernel != "conv"


class PackedArray(QuantizedArray):
    """A weight whose integers are in memory only as the kernels read them. `values` unpacks a copy."""

    packed: PackedWeights | None = None
    isa: Isa
    geometry: Geometry
    _shape: Shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def values(self) -> Array:
        return self._values if self.packed is None else _unpacked(self.packed, self.isa, self._shape)

    @values.setter
    def values(self, values: Array) -> None:
        self._values, self._shape, self.packed = values, values.shape, None

    def __reduce__(self) -> Any:
        return QuantizedArray, (self.values, self.scale, self.zero_point, self.axis)


def keep_only_packed(layer: Dense, isa: Isa) -> None:
    """Packs the layer, and frees its unpacked integers. Transposed, asymmetric and depthwise layers keep both."""
    weight, geometry = layer.weight, geometry_of(layer)
    if isinstance(weight, PackedArray) or geometry.transposed or weight.zero_point.any():
        return
    if not (weights := _pack(layer, isa)).is_depthwise:
        layer.weight = kept = PackedArray(weight.values, weight.scale, weight.zero_point, weight.axis)
        kept.packed, kept.isa, kept.geometry = weights, isa, geometry
        del kept._values  # noqa: SLF001


_packed: WeakKeyDictionary[Dense, dict[Isa, PackedWeights]] = WeakKeyDictionary()


def packed(layer: Dense, isa: Isa) -> PackedWeights:
    weight = layer.weight
    if isinstance(weight, PackedArray) and weight.packed and (weight.isa, weight.geometry) == (isa, geometry_of(layer)):
        return weight.packed
    known = _packed.setdefault(layer, {})
    if isa not in known:
        known[isa] = _pack(layer, isa)
    return known[isa]


def geometry_of(layer: Dense) -> Geometry:
    """A linear layer is a 1-d convolution with a kernel of size 1."""
    return (layer.geometry or Geometry.plain(layer.rank)) if isinstance(layer, Convolution) else Geometry.plain(1)


def _pack(layer: Dense, isa: Isa) -> PackedWeights:
    weight, geometry = _centered(layer), geometry_of(layer)
    channels = np.arange(layer.out_channels).reshape(weight.shape[:2])
    if geometry.transposed:
        weight, channels = _by_phase(weight, geometry), np.tile(channels, prod(geometry.stride))
    groups, outputs, inputs, *kernel = weight.shape
    is_depthwise = groups > 1 and inputs == 1
    taps = np.indices(kernel).reshape(len(kernel), prod(kernel)).T
    if groups == 1 and (geometry.transposed or geometry.dilation[-1] == 1):
        taps = taps[:: kernel[-1]]  # a whole row of the kernel reads adjacent bytes, so it is one tap
    weight = np.moveaxis(weight, 2, -1).reshape(groups, outputs, len(taps), -1)
    sums = weight.sum(axis=(2, 3), dtype=np.int32)
    parts = _int8_parts(weight)
    weight, taps = np.concatenate(parts, axis=2), np.concatenate([taps] * len(parts))
    c_kernel, overflows, largest_sum = "depthwise" if is_depthwise else "conv", None, None
    if is_depthwise and kernel == [3, 3] and len(parts) == 1:  # by column, each padded to whole turns
        c_kernel, height = "depthwise_3x3", round_up(3, isa.depthwise_depth)
        weight = _padded(weight.reshape(-1, 3, 3).swapaxes(1, 2), (groups * outputs, 3, height))
        taps = _padded(taps.reshape(3, 3, 2).swapaxes(0, 1), (3, height, 2)).reshape(-1, 2)
    if is_depthwise:
        groups, outputs, inputs = 1, groups * outputs, groups * outputs
        padded_outputs, tap_length = round_up(outputs, isa.block), 1
        taps = _padded(taps, (round_up(len(taps), isa.depthwise_depth), len(kernel)))
        weights = _depthwise_blocks(_padded(weight.reshape(outputs, -1), (padded_outputs, len(taps))), isa)
    else:
        padded_outputs, tap_length = round_up(outputs, isa.lanes), round_up(weight.shape[-1], isa.turn_depth)
        weight = np.ascontiguousarray(_padded(weight, (groups, padded_outputs, len(taps), tap_length)))
        weights = _panels(weight, isa)
        overflows = bounds.overflows(weight, isa) if isa.has_routes else None
        largest_sum = bounds.largest_sum(weight) if kernel == [3, 3] else None

    def per_channel(values: Array) -> Array:
        """The kernels read a whole block from any channel on, so one more block follows."""
        by_group = _padded(values.reshape(groups, outputs), (groups, padded_outputs))
        return _padded(by_group.ravel(), (by_group.size + isa.block,))

    sizes = groups, inputs, outputs, padded_outputs, tuple(kernel)
    bias = np.zeros(layer.out_channels, np.float32) if layer.bias is None else layer.bias
    scale, bias = (aligned(values[per_channel(channels)]) for values in (per_output_channel(layer)[0], bias))
    return PackedWeights(
        c_kernel, *sizes, taps, tap_length, weights, overflows, largest_sum, per_channel(sums), scale, bias
    )


def _centered(layer: Dense) -> Array:
    """The weight minus its zero point, as (groups, out, in, *kernel)."""
    weight = layer.grouped() if isinstance(layer, Convolution) else layer.grouped()[..., None]
    zero_point = per_output_channel(layer)[1].astype(np.int16)
    return weight - zero_point.reshape(*weight.shape[:2], *[1] * (weight.ndim - 2)) if zero_point.any() else weight


def _int8_parts(weight: Array) -> list[Array]:
    """int8 arrays that sum to a centered weight. Each becomes a repeat of the taps, so C needs no weight zero point."""
    if weight.dtype == np.int8:
        return [weight]
    part = weight.clip(-128, 127)
    rest = weight - part
    return [part.astype(np.int8), *(_int8_parts(rest) if rest.any() else [])]


def _by_phase(weight: Array, geometry: Geometry) -> Array:
    """A transposed convolution as a plain one of stride 1, whose output channels are (*phase, out) in each group.

    Along an axis, output `q * stride + phase` is the sum over `j` of `input[q - j] * dilated[j * stride + phase]`.
    """
    groups, outputs, inputs, *kernel = weight.shape
    rank, strides, dilations = len(kernel), geometry.stride, geometry.dilation
    extents = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
    lengths = list(map(ceil_div, extents, strides))
    shape = (groups, outputs, inputs, *map(round_up, extents, strides))
    supported(prod(shape) <= 8 * weight.size + MOST_ADDED_WEIGHTS, "the stride or dilation is too large")
    dilated = np.zeros(shape, weight.dtype)
    dilated[(slice(None),) * 3 + tuple(map(slice, [0] * rank, extents, dilations))] = weight
    split = dilated.reshape(groups, outputs, inputs, *(n for pair in zip(lengths, strides, strict=True) for n in pair))
    positions, phases = tuple(range(3, 3 + 2 * rank, 2)), range(4, 4 + 2 * rank, 2)
    return np.flip(split, positions).transpose(0, *phases, 1, 2, *positions).reshape(groups, -1, inputs, *lengths)


def _panels(weight: Array, isa: Isa) -> Array:
    """Rearranges (groups, out, taps, tap length) to (groups, panels, turns, channels in the panel, depth)."""
    groups, outputs = weight.shape[:2]
    turns = weight.reshape(groups, outputs, -1).view(f"V{isa.depth}")
    width, memory = isa.tile_vectors * isa.lanes, aligned_empty(weight.size).view(np.int8)
    result = memory.view(turns.dtype).reshape(turns.shape)
    for start in range(0, outputs, width):
        result[:, start : start + width] = (
            turns[:, start : start + width].swapaxes(1, 2).reshape(groups, -1, turns.shape[2])
        )
    return memory


def _unpacked(weights: PackedWeights, isa: Isa, shape: Shape) -> Array:
    """The inverse of `_pack`, for a layer that `keep_only_packed` takes."""
    groups, outputs, width = weights.groups, weights.padded_outputs, isa.tile_vectors * isa.lanes
    panels = weights.weights.view(f"V{isa.depth}").reshape(groups, outputs, -1)
    turns = np.empty_like(panels)
    for start in range(0, outputs, width):
        panel = panels[:, start : start + width]
        turns[:, start : start + width] = panel.reshape(groups, -1, panel.shape[1]).swapaxes(1, 2)
    taps = turns.view(np.int8).reshape(groups, outputs, len(weights.taps), weights.tap_length)
    taps = taps[:, : weights.group_outputs, :, : prod(shape[1:]) // len(weights.taps)]
    return np.ascontiguousarray(np.moveaxis(taps.reshape(shape[0], *shape[2:], shape[1]), -1, 1))


def _depthwise_blocks(weight: Array, isa: Isa) -> Array:
    """Rearranges (channels, taps) to (blocks, turns, channels in the block, depth)."""
    depth = isa.depthwise_depth
    return aligned(weight.reshape(-1, isa.block, weight.shape[1] // depth, depth).swapaxes(1, 2))


def _padded(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    result = np.zeros(shape, array.dtype)
    result[*map(slice, array.shape)] = array
    return result
