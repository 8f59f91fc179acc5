"""Quantized activations as plain integer tensors, and conversions between NumPy and torch."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qconvert import limits
from qconvert.errors import BadInput, Unsupported
from qconvert.ir import NUMBER, TensorType
from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array, along_axis, named_dtype
from qconvert.script.values import DTYPE_NAMES, EnumMember, leaves
from qconvert.torch_compat import storage_id, tree_flatten, tree_unflatten

INTEGERS_OF = {"quint8": torch.uint8, "qint8": torch.int8, "qint32": torch.int32}
QUANTIZED_NAMES = {integers: name for name, integers in INTEGERS_OF.items()}
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)  # symbolic sizes, under torch.export


class QParams(NamedTuple):
    """Per-tensor quantization parameters. `dtype` is the plain integer type, such as uint8 for quint8."""

    scale: float
    zero_point: int
    dtype: torch.dtype = torch.uint8

    @property
    def bounds(self) -> tuple[int, int]:
        info = torch.iinfo(self.dtype)
        return info.min, info.max

    def checked(self) -> "QParams":
        low, high = self.bounds
        if not (0 < self.scale < float("inf") and low <= self.zero_point <= high):
            raise BadInput(
                f"a scale of {self.scale} with a zero point of {self.zero_point} is not valid for {self.dtype}",
                "Calibrate the model again.",
            )
        return self


@dataclass(eq=False, slots=True, weakref_slot=True)
class QTensor:
    """Represents `(data - zero_point) * scale`. With an `axis`, scale and zero point are vectors along it."""

    data: Tensor
    scale: Any
    zero_point: Any
    axis: int | None = None

    @classmethod
    def of(cls, qparams: QParams, data: Tensor) -> "QTensor":
        return cls(data, qparams.scale, qparams.zero_point)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def integer_type(self) -> torch.dtype:
        return self.data.dtype

    @property
    def qparams(self) -> QParams:
        if self.axis is not None:
            raise Unsupported("its input is quantized per channel", "Quantize activations per tensor.")
        return QParams(self.scale, self.zero_point, self.data.dtype)

    def with_qparams(self, scale: float, zero_point: int) -> QParams:
        """The checked qparams of an operator's result: this tensor's dtype, with the given scale and zero point."""
        return QParams(scale, zero_point, self.qparams.dtype).checked()

    def with_data(self, data: Tensor) -> "QTensor":
        return QTensor.of(self.qparams, data)

    # The methods of torch's quantized tensors that callers use on a model's output.

    def dequantize(self) -> Tensor:
        if self.axis is None:
            wide = self.data.dtype == torch.int32
            return self.data.to(torch.float64 if wide else torch.float32).sub_(self.zero_point).float().mul_(self.scale)
        shape = along_axis(self.axis, self.ndim)
        return (self.data.float() - self.zero_point.view(shape)) * self.scale.float().view(shape)

    def int_repr(self) -> Tensor:
        return self.data.clone()

    def q_scale(self) -> float:
        return self.qparams.scale

    def q_zero_point(self) -> int:
        return self.qparams.zero_point


AnyTensor = Tensor | QTensor
Dtype = int | torch.dtype  # TorchScript gives a dtype as a number
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tensor(value: object) -> bool:
    return isinstance(value, AnyTensor)


def tensors_in(value: object) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, AnyTensor)]


def data_of(tensor: AnyTensor) -> Tensor:
    return tensor.data if isinstance(tensor, QTensor) else tensor


def as_unsigned(x: QTensor) -> QTensor:
    """The same values as quint8."""
    return x if x.data.dtype == torch.uint8 else QTensor(x.data.view(torch.uint8) ^ 128, x.scale, x.zero_point + 128)


def without_repeats(x: Tensor) -> Tensor:
    """Drops the repeats of an expanded tensor, since torch refuses to copy into one."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def is_channels_last(x: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return layout is not None and x.is_contiguous(memory_format=layout)


def is_plain_tensor(value: Any) -> bool:
    """Whether this tensor can be a value of a graph: it must be strided, not nested, and of no subclass."""
    if type(value) in PLAIN_TYPES:
        return value.layout is torch.strided and not value.is_nested and not value.is_quantized
    return isinstance(value, QTensor)


def storage_of(tensor: AnyTensor) -> int:
    return storage_id(data_of(tensor))


def type_of(tensor: AnyTensor) -> TensorType:
    data = data_of(tensor)
    layout = tuple(data.shape), data.stride()
    if not isinstance(tensor, QTensor):
        return TensorType(dtype_name(data.dtype), *layout)
    dtype = QUANTIZED_NAMES.get(data.dtype) or f"q{dtype_name(data.dtype)}"
    if tensor.axis is not None:
        return TensorType(dtype, *layout, channel_axis=tensor.axis)
    return TensorType(dtype, *layout, tensor.scale, tensor.zero_point)


def qparams_of(tensor: TensorType) -> QParams:
    assert tensor.scale is not None and tensor.zero_point is not None
    return QParams(tensor.scale, tensor.zero_point, INTEGERS_OF[tensor.dtype])


def cloned(x: AnyTensor) -> AnyTensor:
    return replace(x, data=x.data.clone()) if isinstance(x, QTensor) else x.clone()


def layouts_of(inputs: Iterable[object]) -> Hashable:
    """The shape and strides of each tensor, and the value of each number."""
    tensors = [x.data if type(x) is QTensor else x for x in inputs]
    return tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else repr(x) for x in tensors])


def placeholder(tensor: TensorType) -> AnyTensor:
    """A meta tensor of this type. A number gets a 0-d one."""
    if tensor.dtype == NUMBER:
        return torch.empty((), device="meta")
    dtype = INTEGERS_OF.get(tensor.dtype) or getattr(torch, tensor.dtype.removeprefix("q"))
    data = torch.empty_strided(tensor.shape, tensor.strides, dtype=dtype, device="meta")
    return QTensor(data, tensor.scale, tensor.zero_point, tensor.channel_axis) if tensor.is_quantized else data


def map_tree(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_leaves`, but keeps the types of a user's containers, and returns `value` itself if no leaf changes."""
    old, structure = tree_flatten(value, is_leaf=lambda leaf: isinstance(leaf, PackedSequence))
    new = [change(leaf) for leaf in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else tree_unflatten(new, structure)


def dtype_name(dtype: Dtype) -> str:
    return DTYPE_NAMES[dtype] if isinstance(dtype, int) else str(dtype).removeprefix("torch.")


def integer_type(dtype: Dtype) -> torch.dtype:
    """The integer dtype that stores a quantized dtype, such as uint8 for quint8."""
    if dtype_name(dtype) not in INTEGERS_OF:
        raise Unsupported(f"it quantizes activations to {dtype_name(dtype)}", "Use quint8, qint8 or qint32.")
    return INTEGERS_OF[dtype_name(dtype)]


def from_array(array: Array, device: torch.device) -> Tensor:
    """Always copies, since arrays that are read from a file are read-only."""
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise BadInput(f"torch has no dtype {array.dtype.name}", "Save the array as float32 or int64.")
    if array.dtype.name.startswith(("bfloat", "float8")):  # `from_numpy` takes only NumPy's own dtypes
        return from_array(array.view(f"i{array.itemsize}"), device).view(dtype)
    return torch.from_numpy(np.array(array)).to(device)


def to_runtime(value: Any, device: torch.device) -> Any:
    """Converts an array or a tensor to a `Tensor` or `QTensor` on `device`. Other values are returned unchanged."""
    match value:
        case Tensor() if value.is_quantized:
            integer_type(value.dtype)
            if "per_tensor" in str(value.qscheme()):
                return QTensor(value.int_repr().to(device), value.q_scale(), value.q_zero_point())
            scale, zero_point = value.q_per_channel_scales(), value.q_per_channel_zero_points()
            return to_runtime(QTensor(value.int_repr(), scale, zero_point, value.q_per_channel_axis()), device)
        case Tensor():
            # A 0-d tensor is usually a size or a scale. On the CPU it works with any device, and needs no sync to read.
            home = device if value.ndim else torch.device("cpu")
            return value if value.device == home else value.to(home)
        case np.ndarray():
            return from_array(value, device if value.ndim else torch.device("cpu"))
        case QTensor(data, scale, zero_point, axis):
            return QTensor(data.to(device), to_runtime(scale, device), to_runtime(zero_point, device), axis)
        case QuantizedArray(_, scale, zero_point, axis):
            parts = (part.item() if axis is None else from_array(part, device) for part in (scale, zero_point))
            return QTensor(from_array(value.integers(), device), next(parts), next(parts), axis)
    return value


def to_numpy(value: Any) -> Any:
    match value:
        case Tensor():
            is_narrow_float = dtype_name(value.dtype).startswith(("bfloat", "float8"))
            return (value.float() if is_narrow_float else value).numpy(force=True)
        case QTensor(data, scale, zero_point, axis):
            return QuantizedArray(to_numpy(data), to_numpy(scale), to_numpy(zero_point), axis)
    return value


def to_saved(value: Any) -> Any:
    """The inverse of `to_runtime`. Unlike `to_numpy`, it keeps every dtype."""
    if isinstance(value, Tensor) and (name := dtype_name(value.dtype)).startswith(("bfloat", "float8")):
        return to_numpy(value.view(getattr(torch, f"int{8 * value.itemsize}"))).view(named_dtype(name))
    return to_numpy(to_runtime(value, torch.device("cpu")) if isinstance(value, Tensor) else value)


def flat_arrays(result: object) -> list[Array]:
    """The tensors and numbers of a call's result, in order and dequantized."""
    tensors = list(map(data_of, tensors_in(result)))  # copying an `expand`ed view could take terabytes
    limits.VIEW_BYTES.check(sum(tensor.nbytes - 2 * tensor.untyped_storage().nbytes() for tensor in tensors))
    values = (leaf.dequantize() if isinstance(leaf, QTensor) else leaf for leaf in leaves(result))
    return [np.asarray(to_numpy(value)) for value in values if isinstance(value, Tensor | int | float | complex)]


def output_arrays(leaf: object) -> list[Array]:
    """Like `flat_arrays` for one leaf of a result, but also takes text. None and other objects give no arrays."""
    value = leaf.value if isinstance(leaf, EnumMember) else leaf
    return [np.asarray(value)] if isinstance(value, str) else flat_arrays(value)
