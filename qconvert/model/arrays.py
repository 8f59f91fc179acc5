"""A quantized tensor on NumPy arrays: integers, scales and zero points."""

from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qconvert.errors import BadFile
from qconvert.model.checks import checked

Array = NDArray[Any]

INTEGER_TYPES = (np.int8, np.uint8, np.int32)


def require(condition: object, cause: str) -> None:
    if not condition:
        raise BadFile(cause)


def named_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  # Registers these dtypes with NumPy. Imported late because it is slow.
    return np.dtype(name)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def along_axis(axis: int | None, ndim: int) -> list[int]:
    """The shape in which a vector with one value for each channel broadcasts along this axis."""
    return [-1 if index == axis else 1 for index in range(ndim)]


def check_scale(scale: Array | float) -> None:
    # Kernels divide by the scale in float32, so it must be a normal float32 number.
    limits = np.finfo(np.float32)
    require(np.all((scale >= limits.tiny) & (scale <= float(limits.max))), "a scale is not a positive, finite number")


def _numbers(value: Any) -> Array:
    checked(value, np.ndarray | np.generic | int | float | list[int | float], "a scale or zero point")
    array = np.asarray(value)
    require(array.dtype.kind in "iuf", "a scale or zero point is not a real number")
    return array


@dataclass(eq=False)
class QuantizedArray:
    """Represents `(integers - zero_point) * scale`, quantized per tensor, or per channel along `axis`.

    Embedding tables have float zero points. If `bits` is 2 or 4, each byte of `values` packs several integers of a
    row, the first in the lowest bits.
    """

    values: Array
    scale: Array
    zero_point: Array
    axis: int | None = None
    bits: int = 8

    def __post_init__(self) -> None:
        self.scale, zero_point = _numbers(self.scale).astype(np.float64, copy=False), _numbers(self.zero_point)
        self.zero_point = zero_point.astype(np.float32 if zero_point.dtype.kind == "f" else np.int64)
        require(self.values.dtype in INTEGER_TYPES, f"a quantized tensor holds {self.values.dtype}")
        require(type(self.bits) is int and type(self.axis) in (int, type(None)), "an axis or bit width is not an int")
        is_packed = self.bits in (2, 4) and self.values.ndim and self.values.dtype == np.uint8
        require(self.bits == 8 or is_packed, "a quantized tensor has an unsupported bit width")
        require(self.axis is None or self.axis in range(self.values.ndim), "a quantization axis is out of range")
        expected = () if self.axis is None else (self.shape[self.axis],)
        require(self.scale.shape == self.zero_point.shape == expected, "scales or zero points have the wrong shape")
        if self.has_float_zero_points:
            require(np.isfinite(self.zero_point).all(), "a zero point is not finite")
        else:
            bounds = np.iinfo(self.values.dtype)
            in_range = (self.zero_point >= bounds.min) & (self.zero_point <= bounds.max)
            require(in_range.all(), f"a zero point lies outside the range of {self.values.dtype}")
        check_scale(self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.bits == 8:
            return self.values.shape
        return (*self.values.shape[:-1], self.values.shape[-1] * 8 // self.bits)

    @property
    def has_float_zero_points(self) -> bool:
        return self.zero_point.dtype.kind == "f"

    def integers(self) -> Array:
        """The integers with one per element, unpacked if they have 2 or 4 bits."""
        if self.bits == 8:
            return self.values
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
        return (self.values[..., None] >> shifts & (1 << self.bits) - 1).reshape(self.shape)

    def dequantize(self) -> Array:
        shape = along_axis(self.axis, self.values.ndim)
        scale, zero_point = (part.astype(np.float32).reshape(shape) for part in (self.scale, self.zero_point))
        return np.asarray((self.integers().astype(np.float32) - zero_point) * scale)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values. None stands for a dtype, a rank or a size that is not known."""

    dtype: str | None
    shape: tuple[int | None, ...] | None

    def __post_init__(self) -> None:
        is_valid = all(size is None or (type(size) is int and 0 <= size < 2**63) for size in self.shape or ())
        require(is_valid and len(self.shape or ()) < 64, "the shape of its example is malformed")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a type whose sizes are all known."""
        return tuple(size or 0 for size in self.shape or ())

    @classmethod
    def of(cls, array: Array | QuantizedArray) -> Self:
        return cls(array.dtype.name if isinstance(array, np.ndarray) else f"q{array.values.dtype}", array.shape)
