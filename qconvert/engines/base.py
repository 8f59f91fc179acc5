"""An engine is a weight layout, a rounding rule, and the limits and bugs of torch's engine of that name."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qconvert.engines.releases import DEFAULT_RELEASE, ZeroPoint, input_rounding, release_of
from qconvert.model import Convolution, Geometry, HalfLinear, Layer, Linear, SparseLinear
from qconvert.model.arrays import Array, require

Rounding = Literal["fbgemm", "qnnpack", "onednn"]
Dense = Convolution | Linear


@dataclass(frozen=True)
class LayerSpec:
    """A layer's weight shape and geometry, from an artifact's manifest. `unpack` needs them to undo the layout."""

    shape: tuple[int, ...]
    geometry: Geometry | None

    def __post_init__(self) -> None:
        axes, groups = (len(self.geometry.stride), self.geometry.groups) if self.geometry else (0, 1)
        is_consistent = len(self.shape) == 2 + axes and min(self.shape) > 0 and self.shape[0] % groups == 0
        require(is_consistent, "the shape of its weight does not fit its geometry")

    @property
    def transposed(self) -> bool:
        return bool(self.geometry and self.geometry.transposed)

    @property
    def grouped_shape(self) -> tuple[int, ...]:
        """The shape (groups, out, in, *kernel), with channels counted per group."""
        groups = self.geometry.groups if self.geometry else 1
        first, second = self.shape[0] // groups, self.shape[1]
        return (groups, *((second, first) if self.transposed else (first, second)), *self.shape[2:])

    def ungrouped(self, grouped: Array) -> Array:
        """The inverse of a layer's `grouped()`."""
        return (grouped.swapaxes(1, 2) if self.transposed else grouped).reshape(self.shape)


class Layout(NamedTuple):
    """The axis order that `pack` must produce, stated separately so that `verify` can check `pack` against it.

    The axes are in einsum's notation: groups, output channels, input channels, and `...` for the kernel.
    """

    convolution: str
    transposed: str
    linear: str
    is_matrix: bool = False  # kernel and input axes are merged, a transposed kernel is flipped, sizes are padded to 8


class Engine(ABC):
    name: str
    layout: Layout
    rounding_rule: Rounding
    offset = 0  # added to weights and their zero points in an artifact
    is_in_torch = False  # whether stock torch has an engine of this name
    ignores_reduce_range = False  # whether dynamic layers use all 8 bits of their input regardless
    has_int32_bias = False  # whether the bias is rounded to the accumulator's scale, where it can overflow
    has_pooling_bugs = False  # whether stock torch pools with qnnpack's kernels, whose bugs `verify` reports
    # Which pairs of products stock torch sums in int16 without VNNI: any neighbours, or only within a kernel position.
    int16_pairs: Literal["neighbours", "within a tap"] | None = None
    like_torch = DEFAULT_RELEASE  # it rounds float inputs like this release of torch

    def like(self, version: str | None) -> "Engine":
        """Returns a copy that rounds like the given release of torch, or this engine itself for None."""
        if version is None:
            return self
        engine = copy.copy(self)
        engine.like_torch = release_of(version)
        return engine

    def describe(self) -> str:
        return self.name + f" like torch {self.like_torch}" * (self.like_torch != DEFAULT_RELEASE)

    def for_layer(self, layer: Layer | None) -> "Engine":
        """The engine that packs and rounds this layer. Only x86 delegates to another."""
        return self

    @abstractmethod
    def pack(self, layer: Dense) -> dict[str, Array]:
        """Returns `weight` in the engine's layout, and any precomputed sums that the engine's kernels need."""

    @abstractmethod
    def unpack(self, tensors: dict[str, Array], spec: LayerSpec) -> Array:
        """Returns the int8 weight in torch's axis order, given the result of `pack`."""

    def rounding(self, layer: Dense | None = None) -> Rounding:
        """The rounding rule for this layer or, without a layer, for operators that have no weights."""
        return self.for_layer(layer).rounding_rule

    def input_rounding(self, dynamic_layer: Dense | None = None) -> ZeroPoint:
        """Returns how this dynamic layer rounds its input or, without a layer, how `quantize_per_tensor` does."""
        found = input_rounding(self.like_torch)
        is_fbgemms = isinstance(dynamic_layer, Linear) and self.rounding(dynamic_layer) == "fbgemm"
        return found.fbgemm_dynamic if is_fbgemms else found.quantize

    def stored(self, values: Array) -> Array:
        """Converts int8 values to the engine's own integer type. `restored` converts them back."""
        return values

    def restored(self, values: Array) -> Array:
        return values

    def unsupported_reason(self, layer: Layer) -> str | None:
        """Why stock torch's engine raises an error for this layer, if it does."""
        return None

    def known_bug(self, layer: Layer) -> str | None:
        """A description of the layer, if stock torch's engine silently computes it wrongly."""
        return None


def bias_in_accumulator_steps(layer: Dense | SparseLinear, input_scale: float) -> Array:
    """Returns each channel's |bias| in units of the int32 accumulator. A value of 2**31 or more overflows."""
    bias = np.zeros(1) if layer.bias is None else np.abs(layer.bias)
    return bias / (np.resize(layer.weight.scale, len(bias)) * input_scale)


def stored_weight(tensors: dict[str, Array], shape: tuple[int, ...], dtype: type = np.int8) -> Array:
    """Returns an artifact's weight, after checking it against the shape and dtype of the engine's layout."""
    weight = tensors["weight"]
    require(weight.shape == shape, "its weight does not have the shape that the manifest gives")
    require(weight.dtype == dtype, f"its weight is stored as {weight.dtype}")
    return weight


def per_channel_transposed(layer: Layer) -> str | None:
    if isinstance(layer, Convolution) and layer.transposed and layer.weight.axis is not None:
        return "it is transposed and has a scale for each channel"
    return None


def half_precision(layer: Layer) -> str | None:
    return "its weights are float16" if isinstance(layer, HalfLinear) else None


def any_sparse(layer: Layer) -> str | None:
    return "it is block-sparse" if isinstance(layer, SparseLinear) else None


def sparse_unless(layer: Layer, *, dynamic: bool) -> str | None:
    if not isinstance(layer, SparseLinear):
        return None
    if layer.block_shape != (1, 4):
        return "its sparse blocks are {}x{}, not 1x4".format(*layer.block_shape)
    if layer.dynamic == (not dynamic):
        return f"it is block-sparse and {'dynamic' if layer.dynamic else 'static'}"
    return None
