"""The inverse of the decoder: turns tensors and layers into the pickle records that current torch writes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qconvert.errors import Unsupported, about
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record
from qconvert.formats.containers.sparse import encode_sparse, is_sparse
from qconvert.formats.containers.torch_files import NARROW_STORAGES, PLAIN_STORAGES, UNTYPED_DTYPES, SavedStorage
from qconvert.model import Convolution, Embedding, HalfLinear, Linear, QuantizedArray, RecurrentCell, SparseLinear
from qconvert.model.arrays import Array, contiguous_strides
from qconvert.model.packing import packed_class, packed_form
from qconvert.model.tree import join, layer_name
from qconvert.script.values import Device

SCRIPT_OBJECT = Global("torch", "ScriptObject")
QUANTIZED_STORAGES = {
    ("int8", 8): "QInt8Storage",
    ("uint8", 8): "QUInt8Storage",
    ("int32", 8): "QInt32Storage",
    **{("uint8", bits): name for name, bits in NARROW_STORAGES.items()},
}
LARGEST_INT16 = 2**15 - 1
SPARSE_VERSION = 2


class Encoder:
    """Encodes for `torch.load`. An object that occurs twice is encoded as one shared record.

    `originals` pairs records that were read with their decoded values. Those values are written as their original
    records, which preserves strides, shared storages and `requires_grad`.
    """

    def __init__(self, conv_version: int, originals: Iterable[tuple[Record, Any]] = ()) -> None:
        self.conv_version = conv_version
        self.convolutions = 0  # the number of packed convolutions encoded so far
        self._records: dict[int, tuple[Any, Any]] = {id(value): (value, record) for record, value in originals}
        self._storages: dict[int, SavedStorage] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        match value:
            case None | bool() | int() | float() | str() | Record():
                return value
            case list():
                return [self.encode(item, path) for item in value]
            case tuple():
                return tuple(self.encode(item, path) for item in value)
            case dict():
                return {key: self.encode(item, join(path, str(key))) for key, item in value.items()}
            case complex():
                return Global("builtins", "complex")(value.real, value.imag)
            case Device():
                return Global("torch", "device")(value.name)
        if id(value) not in self._records:
            self._records[id(value)] = value, self.encode_object(value, path)
        return self._records[id(value)][1]

    def encode_object(self, value: Any, path: str) -> Record:
        if isinstance(value, np.ndarray):
            return _tensor(value)
        if isinstance(value, QuantizedArray):
            return self._quantized(value)
        if is_sparse(value):
            return encode_sparse(value, self.encode)
        class_name = packed_class(value)
        if class_name is None:
            cause = f"{path} holds a {type(value).__name__}, which only a TorchScript file can store"
            raise Unsupported(cause, "Use --to torchscript.")
        with about(layer=layer_name(path)):
            return self.packed(class_name, self._state(value))

    def packed(self, class_name: str, state: tuple[Any, ...]) -> Record:
        return Record(SCRIPT_OBJECT, (), is_new=True, state=(state, class_name))

    def typed_list(self, item_type: str, items: Iterable[Any]) -> Any:
        return [self.encode(item) for item in items]

    def storage(self, kind: str, array: QuantizedArray) -> SavedStorage:
        return _storage(kind, array.values)

    def linear_state(self, layer: Linear | HalfLinear | SparseLinear) -> tuple[Any, Any]:
        weight = layer.weight.astype(np.float32) if isinstance(layer, HalfLinear) else layer.weight
        return self.encode(weight), self.encode(layer.bias)

    def _quantized(self, array: QuantizedArray) -> Record:
        parameters: tuple[Any, ...]
        if array.axis is None:
            parameters = (Global("torch", "per_tensor_affine"), float(array.scale), int(array.zero_point))
        else:
            is_table = array.has_float_zero_points
            scheme = Global("torch", "per_channel_affine_float_qparams" if is_table else "per_channel_affine")
            scale = array.scale.astype(np.float32 if is_table else np.float64)
            parameters = (scheme, _tensor(scale), _tensor(array.zero_point), array.axis)
        if id(array.values) not in self._storages:  # tied weights share one storage
            kind = QUANTIZED_STORAGES[array.values.dtype.name, array.bits]
            self._storages[id(array.values)] = self.storage(kind, array)
        view = (self._storages[id(array.values)], 0, array.shape, contiguous_strides(array.shape))
        return Global("torch._utils", "_rebuild_qtensor")(*view, parameters, False, ORDERED_DICT())

    def _state(self, layer: Any) -> tuple[Any, ...]:
        match layer:
            case Convolution():
                return self._convolution(layer)
            case Embedding():
                numbers = self.typed_list("float", []), self.typed_list("int", [layer.weight.bits])
                return (1, self.typed_list("Tensor", [layer.weight]), *numbers)
            case RecurrentCell():
                return self._cell(layer)
            case SparseLinear():
                return self._sparse(layer)
        return self.linear_state(layer)

    def _convolution(self, layer: Convolution) -> tuple[Any, ...]:
        layer, version = packed_form(layer), self.conv_version
        if (geometry := layer.geometry) is None:
            raise Unsupported("its stride, padding and groups are not known", "Give a TorchScript file.")
        axes = (geometry.stride, geometry.padding, geometry.dilation)
        config = [layer.rank, *sum(axes, ()), *geometry.output_padding, geometry.groups, int(geometry.transposed)]
        if version < 3 and max(config) > LARGEST_INT16:
            cause = f"a convolution state of version {version} cannot hold {max(config)}, which needs more than 16 bits"
            raise Unsupported(cause, "Use --conv-version 3.")
        if version == 1 and (geometry.transposed or any(geometry.output_padding)):
            raise Unsupported("a convolution state of version 1 cannot be transposed", "Use --conv-version 2 or 3.")
        self.convolutions += 1
        if version == 1:
            lists = (self.typed_list("Tensor", (np.array([number], np.int64) for number in axis)) for axis in axes)
            groups = np.array([geometry.groups], np.int64)
            return (self.encode(layer.weight), self.encode(layer.bias), *lists, self.encode(groups))
        if version == 2:
            required = self.typed_list("Tensor", [np.array(config, np.int16), layer.weight])
            return ("2", required, self.typed_list("Optional[Tensor]", [layer.bias]))
        tensors = [None, layer.weight, layer.bias]
        return (3, self.typed_list("int", config), self.typed_list("Optional[Tensor]", tensors))

    def _cell(self, cell: RecurrentCell) -> tuple[Any, ...]:
        kind, biases, flags = "quantized_fp16", [], []
        if not isinstance(cell.ih, HalfLinear):
            biases = [np.zeros(0, np.float32) if part.bias is None else part.bias for part in (cell.ih, cell.hh)]
            kind, flags = "quantized_dynamic", [int(cell.reduce_range)]
        linears = self.typed_list(str(packed_class(cell.ih)), [cell.ih, cell.hh])
        numbers = self.typed_list("float", []), self.typed_list("int", flags)
        return (kind, self.typed_list("Tensor", biases), *numbers, linears)

    def _sparse(self, layer: SparseLinear) -> tuple[Any, ...]:
        scale, zero_point = layer.scale.astype(np.float32).reshape(-1), layer.zero_point.astype(np.int8).reshape(-1)
        values = layer.blocks.reshape(-1).view(np.uint8) ^ np.uint8(128)
        matrix = (scale, zero_point, layer.scale.ndim == 0, layer.row_starts, layer.columns, values, *layer.shape)
        return self.encode((SPARSE_VERSION, layer.bias, *layer.block_shape, *matrix))


def _tensor(array: Array) -> Record:
    geometry = (0, array.shape, contiguous_strides(array.shape), False, ORDERED_DICT())
    if array.dtype.name in UNTYPED_DTYPES:
        storage = SavedStorage(
            Global("torch.storage", "UntypedStorage"), "", "cpu", array.nbytes, lambda: _bytes(array)
        )
        return Global("torch._utils", "_rebuild_tensor_v3")(storage, *geometry, Global("torch", array.dtype.name))
    return Global("torch._utils", "_rebuild_tensor_v2")(_storage(PLAIN_STORAGES[array.dtype.name], array), *geometry)


def _storage(kind: str, array: Array) -> SavedStorage:
    return SavedStorage(Global("torch", kind), "", "cpu", array.size, lambda: _bytes(array))


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
