"""The tensors of a program: views of buffers whose sizes and addresses are known only when it runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from qconvert.backends.native.programs.sizes import any_of, hint, is_same
from qconvert.model.arrays import Array

UINT8, FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
ALIGNMENT = 64
# No machine holds this much, and sums and small multiples of it are far from overflowing int64.
MOST_BYTES = 1 << 40

Shape = tuple[int, ...]


class NoKernel(Exception):
    """The native kernels do not take these arguments."""


def supported(condition: object, limit: str) -> None:
    if not condition:
        raise NoKernel(limit)


class ByteQParams(NamedTuple):
    scale: float
    zero_point: int


@dataclass(eq=False)
class Buffer:
    """A buffer lives in the arena, unless it is a constant or the builder lists it as an input or output."""

    nbytes: int
    constant: Array | None = None

    def __post_init__(self) -> None:
        supported(0 < self.nbytes <= MOST_BYTES, "a tensor is empty or too large")


@dataclass(frozen=True)
class View:
    """As in torch, `strides` and `offset` count elements. A View always lies within its buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    qparams: ByteQParams | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        supported(all(size > 0 for size in self.shape) and self.size <= MOST_BYTES, "a tensor is empty or too large")
        end = (self.offset + extent(self.shape, self.strides)) * self.dtype.itemsize
        if any(pitch < 0 for pitch in (self.offset, *self.strides)) or end > self.buffer.nbytes:
            raise ValueError(f"a view of shape {self.shape} and strides {self.strides} lies outside its buffer")

    @classmethod
    def empty(
        cls, shape: Sequence[int], dtype: np.dtype[Any], qparams: ByteQParams | None = None, order: Shape | None = None
    ) -> Self:
        """A dense tensor in a new buffer. `order` lists its axes from the outermost in memory to the innermost."""
        strides = dense_strides(shape, range(len(shape)) if order is None else order)
        return cls(Buffer(math.prod(shape) * dtype.itemsize), tuple(shape), strides, dtype, qparams)

    @classmethod
    def constant(cls, array: Array, qparams: ByteQParams | None = None) -> Self:
        strides = dense_strides(array.shape, range(array.ndim))
        return cls(Buffer(array.nbytes, aligned(array)), array.shape, strides, array.dtype, qparams)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        return memory_order(self.shape, self.strides)

    @property
    def quantized(self) -> ByteQParams:
        """The qparams of a tensor that a kernel reads as quantized."""
        if self.dtype != UINT8 or self.qparams is None:
            raise NoKernel("a tensor is not quantized to uint8")
        return checked(self.qparams)

    def has_strides(self, strides: Sequence[int]) -> bool:
        """The stride of an axis of length 1 does not matter."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(is_same(a, b) or any_of([a == b, size == 1]) for size, a, b in axes)

    def is_dense(self, order: Iterable[int]) -> bool:
        return self.has_strides(dense_strides(self.shape, order))

    def permute(self, axes: Sequence[int]) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def narrow(self, axis: int, start: int, length: int) -> Self:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def expand(self, shape: Sequence[int]) -> Self:
        """Broadcast to a shape."""
        new_axes = len(shape) - len(self.shape)
        axes = zip(self.shape, shape[new_axes:], self.strides, strict=True)
        strides = (stride if size == wanted else 0 for size, wanted, stride in axes)
        return replace(self, shape=tuple(shape), strides=(0,) * new_axes + tuple(strides))

    def view(self, shape: Sequence[int]) -> Self:
        """Reshape a contiguous tensor."""
        if math.prod(shape) != self.size or not self.is_dense(range(len(self.shape))):
            raise ValueError(f"a tensor of shape {self.shape} and strides {self.strides} has no view as {shape}")
        return replace(self, shape=tuple(shape), strides=dense_strides(shape, range(len(shape))))


def checked(qparams: ByteQParams) -> ByteQParams:
    scale, zero_point = qparams
    supported(1e-37 < scale < 1e37 and 0 <= zero_point <= 255, "qparams are out of range")
    return qparams


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[int], order: Iterable[int]) -> Shape:
    strides, pitch = [0] * len(shape), 1
    for axis in reversed(list(order)):
        strides[axis], pitch = pitch, pitch * shape[axis]
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The example's axes, from the outermost in memory to the innermost. An axis of size 1 goes last in a tie."""
    return tuple(sorted(range(len(strides)), key=lambda axis: (-hint(strides[axis]), hint(shape[axis]) == 1)))


def channels_last(axes: int) -> Shape:
    """The memory order of a (batch, channels, *size) tensor with its channels innermost."""
    return (0, *range(2, axes), 1)


def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def aligned_empty(nbytes: int) -> Array:
    """Bytes that start at a cache line."""
    memory = np.empty(nbytes + ALIGNMENT - 1, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def aligned(array: Array) -> Array:
    """A contiguous copy that starts at a cache line."""
    copy = aligned_empty(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
