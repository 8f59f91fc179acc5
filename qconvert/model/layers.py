"""The quantized layers that torch stores as packed params objects. Weights are in torch's own axis order."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.model.arrays import Array, QuantizedArray, check_scale, require
from qconvert.model.checks import fits


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    def __post_init__(self) -> None:
        axes = (self.stride, self.padding, self.dilation, self.output_padding)
        numbers = [self.groups, *(number for axis in axes for number in axis)]
        in_range = all(type(number) is int and 0 <= number < 2**31 for number in numbers)
        require(in_range, "a stride, padding, dilation or group count is out of range")
        require(type(self.transposed) is bool, "its `transposed` flag is not a bool")
        require(len(set(map(len, axes))) == 1, "its stride, padding and dilation differ in length")
        require(min(self.groups, *self.stride, *self.dilation) > 0, "its stride, dilation or groups are zero")

    @classmethod
    def plain(cls, rank: int) -> Self:
        """Stride 1, no padding, one group."""
        return cls((1,) * rank, (0,) * rank, (1,) * rank, (0,) * rank)


@dataclass(eq=False)
class Convolution:
    """`weight` is (out, in / groups, *kernel), or (in, out / groups, *kernel) if transposed.

    `geometry` is None if the layer comes from a state dict, which stores no stride, padding, dilation or groups.
    """

    kind: ClassVar[str] = "convolution"
    weight: QuantizedArray
    bias: Array | None
    geometry: Geometry | None

    def __post_init__(self) -> None:
        _check_int8(self.weight, ranks=(3, 4, 5))
        if self.geometry is None:
            _check_channel_axis(self.weight, allowed=(0, 1))
            self.bias = _checked_bias(self.bias, None)
            return
        require(len(self.geometry.stride) == self.rank, "its stride does not match the rank of its weight")
        require(self.weight.shape[0] % self.geometry.groups == 0, "its channels are not divisible by its groups")
        _check_channel_axis(self.weight, allowed=(int(self.geometry.transposed),))
        self.bias = _checked_bias(self.bias, self.out_channels)

    @property
    def rank(self) -> int:
        return len(self.weight.shape) - 2

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:]

    @property
    def groups(self) -> int:
        return self.geometry.groups if self.geometry else 1

    @property
    def transposed(self) -> bool:
        return bool(self.geometry and self.geometry.transposed)

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    def grouped(self) -> Array:
        """The integers as (groups, out, in, *kernel), channels counted per group. The kernel is not flipped."""
        grouped = self.weight.values.reshape(self.groups, -1, *self.weight.shape[1:])
        return grouped.swapaxes(1, 2) if self.transposed else grouped

    def with_rank(self, rank: int) -> "Convolution":
        """Convert between a 1-d convolution and the 2-d convolution of height 1 that torch packs it as."""
        if rank == self.rank:
            return self
        if (self.rank, rank) == (1, 2):
            values = self.weight.values[:, :, None]
        else:
            require((self.rank, rank) == (2, 1) and self.kernel[0] == 1, f"it is not a {rank}-d convolution")
            values = self.weight.values[:, :, 0]
        geometry = self.geometry and Geometry(
            (1, *self.geometry.stride)[-rank:],
            (0, *self.geometry.padding)[-rank:],
            (1, *self.geometry.dilation)[-rank:],
            (0, *self.geometry.output_padding)[-rank:],
            self.groups,
            self.transposed,
        )
        return Convolution(replace(self.weight, values=values), self.bias, geometry)


@dataclass(eq=False)
class Linear:
    """`weight` is (out, in). Static and dynamic linear operators both use this class."""

    kind: ClassVar[str] = "linear"
    weight: QuantizedArray
    bias: Array | None

    def __post_init__(self) -> None:
        _check_int8(self.weight, ranks=(2,))
        _check_channel_axis(self.weight, allowed=(0,))
        self.bias = _checked_bias(self.bias, self.out_channels)

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1]

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    def grouped(self) -> Array:
        """The integers as (1, out, in), like those of a convolution without kernel axes."""
        return self.weight.values[None]


@dataclass(frozen=True)
class InputQuantizer:
    """How a layer of torchao quantizes its input on each call: to `low..high`, over the range of each row or of all."""

    low: int
    high: int
    symmetric: bool
    per_row: bool
    smallest_scale: float

    def __post_init__(self) -> None:
        require(-128 <= self.low < 0 < self.high <= 127, "the range of its input does not fit int8")
        require(not self.symmetric or self.low + self.high in (-1, 0), "the range of its input is not symmetric")
        check_scale(self.smallest_scale)


@dataclass(eq=False)
class FloatInputLinear(Linear):
    """A layer of torchao or bitsandbytes, which takes and returns floats. Without a `quantizer` it is weight-only."""

    quantizer: InputQuantizer | None = None


@dataclass(eq=False)
class HalfLinear:
    kind: ClassVar[str] = "float16 linear"
    weight: Array
    bias: Array | None

    def __post_init__(self) -> None:
        is_float = isinstance(self.weight, np.ndarray) and self.weight.dtype.kind == "f"
        require(is_float and self.weight.ndim == 2, "its weight is not a float matrix")
        if self.weight.dtype != np.float16:
            largest = float(np.finfo(np.float16).max)
            self.weight = self.weight.clip(-largest, largest).astype(np.float16)  # torch saturates too
        self.bias = _checked_bias(self.bias, len(self.weight))


@dataclass(eq=False)
class SparseLinear:
    """A linear layer in block compressed sparse row (BCSR) format. An omitted block equals its rows' zero points.

    `blocks` is (count, block height, block width). Block row `r` owns `blocks[row_starts[r]:row_starts[r + 1]]`,
    and `columns` gives each block's block column. `dynamic` is None if the file does not say.
    """

    kind: ClassVar[str] = "sparse linear"
    shape: tuple[int, int]
    row_starts: Array
    columns: Array
    blocks: Array
    scale: Array
    zero_point: Array
    bias: Array | None
    dynamic: bool | None = None

    def __post_init__(self) -> None:
        require(self.blocks.dtype == np.int8 and self.blocks.ndim == 3, "its blocks are not int8")
        require(fits(self.shape, tuple[int, int]), "its shape is not two integers")
        require({self.row_starts.dtype.kind, self.columns.dtype.kind} <= {"i", "u"}, "its indices are not integers")
        require(self.dynamic is None or type(self.dynamic) is bool, "its `dynamic` flag is not a bool")
        require(min(*self.shape, *self.block_shape) > 0, "its shape or block shape is empty")
        block_rows, block_columns = self._block_counts
        dense_size = block_rows * block_columns * self.block_shape[0] * self.block_shape[1]
        limits.VIEW_BYTES.check(dense_size - 2 * self.blocks.size)
        self.row_starts, self.columns = self.row_starts.astype(np.int32), self.columns.astype(np.int32)
        require(self.row_starts.shape == (block_rows + 1,), "its row starts do not fit its shape")
        ordered = self.row_starts[0] == 0 and (np.diff(self.row_starts) >= 0).all()
        require(ordered and self.columns.shape == (self.row_starts[-1],), "its row starts are out of order")
        in_range = ((self.columns >= 0) & (self.columns < block_columns)).all()
        require(in_range and len(self.blocks) == len(self.columns), "its column indices are out of bounds")
        one_column = np.broadcast_to(np.int8(0), (self.shape[0], 1))
        checked = self._dense_from(one_column)
        self.scale, self.zero_point, self.bias = checked.weight.scale, checked.weight.zero_point, checked.bias

    @classmethod
    def from_dense(cls, layer: Linear, block_shape: tuple[int, int]) -> Self:
        require(fits(block_shape, tuple[int, int]), "its block shape is not two integers")
        (rows, columns), (height, width) = layer.weight.shape, block_shape
        require(0 < height <= rows + 64 and 0 < width <= columns + 64, "its block shape does not fit its weight")
        blank = _zero_point_matrix(layer.weight.zero_point, (rows, columns), block_shape)
        padded = blank.copy()
        padded[:rows, :columns] = layer.weight.values
        present = _as_blocks(padded != blank, block_shape).any(axis=(2, 3))
        row_starts = np.concatenate([[0], present.sum(axis=1).cumsum()])
        blocks, block_columns, weight = _as_blocks(padded, block_shape)[present], np.nonzero(present)[1], layer.weight
        return cls((rows, columns), row_starts, block_columns, blocks, weight.scale, weight.zero_point, layer.bias)

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.blocks.shape[1], self.blocks.shape[2]

    @property
    def weight(self) -> QuantizedArray:
        return self.dense().weight

    def dense(self) -> Linear:
        values = _zero_point_matrix(self.zero_point, self.shape, self.block_shape)
        rows = np.repeat(np.arange(self._block_counts[0]), np.diff(self.row_starts))
        _as_blocks(values, self.block_shape)[rows, self.columns] = self.blocks
        return self._dense_from(values[: self.shape[0], : self.shape[1]])

    @property
    def _block_counts(self) -> tuple[int, int]:
        return -(-self.shape[0] // self.block_shape[0]), -(-self.shape[1] // self.block_shape[1])

    def _dense_from(self, values: Array) -> Linear:
        return Linear(QuantizedArray(values, self.scale, self.zero_point, 0 if self.scale.ndim else None), self.bias)


@dataclass(eq=False)
class Embedding:
    """An embedding table, with a scale and a float zero point for each row."""

    kind: ClassVar[str] = "embedding"
    weight: QuantizedArray
    bias: ClassVar[None] = None

    def __post_init__(self) -> None:
        weight = self.weight
        require(isinstance(weight, QuantizedArray), "its table is not quantized")
        require(weight.values.ndim == 2 and weight.values.dtype == np.uint8, "its table is not a matrix of bytes")
        require(weight.axis == 0, "its table is not quantized row by row")


@dataclass(eq=False)
class RecurrentCell:
    """The input-hidden and hidden-hidden linears, with their biases, of one layer and direction of an LSTM or GRU."""

    ih: Linear | HalfLinear
    hh: Linear | HalfLinear
    reduce_range: bool

    def __post_init__(self) -> None:
        if not all(isinstance(part, Linear | HalfLinear) for part in (self.ih, self.hh)):
            raise Unsupported(
                "the file does not hold the weights of this recurrent layer: a trace by torch 1.3 saved only pointers",
                "Quantize the float model again, and save it with torch.jit.script or a later release.",
            )


Layer = Convolution | Linear | HalfLinear | SparseLinear | Embedding


def per_output_channel(layer: Convolution | Linear) -> tuple[Array, Array]:
    """The weight's float32 scale and int32 zero point for each output channel."""
    scale, zero_point = (np.resize(part, layer.out_channels) for part in (layer.weight.scale, layer.weight.zero_point))
    return scale.astype(np.float32), zero_point.astype(np.int32)


def _check_int8(weight: QuantizedArray, ranks: tuple[int, ...]) -> None:
    require(isinstance(weight, QuantizedArray), "its weight is not quantized")
    if weight.values.dtype != np.int8 or weight.has_float_zero_points:
        raise Unsupported(f"its weight is {weight.values.dtype}, which no engine takes", "Quantize weights to qint8.")
    require(weight.values.ndim in ranks and weight.values.size, f"its weight has the shape {weight.shape}")


def _check_channel_axis(weight: QuantizedArray, allowed: tuple[int, ...]) -> None:
    if weight.axis is not None and weight.axis not in allowed:
        raise Unsupported(
            f"its weight is quantized per channel along axis {weight.axis}, which is not the output channel axis",
            "Quantize it per tensor, or per output channel.",
        )


def _checked_bias(bias: Array | None, channels: int | None) -> Array | None:
    if bias is None:
        return None
    is_float = isinstance(bias, np.ndarray) and bias.dtype.kind == "f"
    require(is_float and bias.ndim == 1, "its bias is not a float vector")
    require(channels in (None, len(bias)), f"its bias has {len(bias)} values for {channels} channels")
    require(np.isfinite(bias).all(), "its bias is not finite")
    return bias.astype(np.float32, copy=False)


def _zero_point_matrix(zero_point: Array, shape: tuple[int, int], block_shape: tuple[int, int]) -> Array:
    """A matrix padded to whole blocks, with each row filled with its zero point."""
    rows, columns = (size + -size % block for size, block in zip(shape, block_shape, strict=True))
    return np.repeat(np.resize(zero_point.astype(np.int8), rows)[:, None], columns, axis=1)


def _as_blocks(matrix: Array, block_shape: tuple[int, int]) -> Array:
    """A view as (block row, block column, row in block, column in block)."""
    height, width = block_shape
    return matrix.reshape(len(matrix) // height, height, -1, width).swapaxes(1, 2)
