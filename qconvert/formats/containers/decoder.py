"""Turns the pickle records that torch writes into values: tensors, dtypes, typed lists and packed params."""

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import Unsupported, about
from qconvert.formats.containers import sparse, states, torchao
from qconvert.formats.containers.records import Global, Record, mapping
from qconvert.formats.containers.torch_files import NARROW_STORAGES, UNTYPED_DTYPES, SavedStorage
from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array, contiguous_strides, named_dtype, require
from qconvert.model.checks import checked
from qconvert.model.packing import CLASSES
from qconvert.model.tree import join, layer_name
from qconvert.script.values import DTYPE_NAMES, Device, Instance, leaves

SCRIPT_OBJECTS = ("torch.ScriptObject", "torch._C.ScriptObject")
# NumPy's limits. MAX_ELEMENTS also bounds the product of an empty array's non-zero sizes.
MAX_AXES, MAX_ELEMENTS = 64, 2**58


class ForeignObject(Unsupported):
    """The pickle holds an object that qconvert cannot decode, such as an instance of a user's class."""

    usual_remedy = "Save the model without that object."


class Decoder:
    """Decodes each record once, however often the pickle refers to it. `upgrades` counts the legacy formats found."""

    def __init__(self) -> None:
        self.upgrades: Counter[str] = Counter()
        self.convolution_versions: Counter[int] = Counter()
        self.decoded: dict[Record, Any] = {}
        self.paths: dict[Record, str] = {}  # the first attribute path at which each record was found
        self._views: dict[tuple[Any, ...], Array] = {}
        self._storages: set[SavedStorage] = set()
        self._values, self._depth = limits.Budget(limits.VALUES), limits.Budget(limits.NESTING)
        self._view_bytes = limits.Budget(limits.VIEW_BYTES)

    def decode(self, value: Any, path: str = "") -> Any:
        self._values.spend()
        if value is None or isinstance(value, bool | int | float | str | SavedStorage):
            return value
        self._depth.spend()
        try:
            return self._decode_nested(value, path)
        finally:
            self._depth.spend(-1)

    def decode_object(self, record: Record, path: str) -> Any:
        """Decode a record of an unknown class. The archive reader overrides this for scripted classes."""
        raise ForeignObject(f"{path or 'it'} holds {record.name}, which qconvert does not know")

    def _decode_nested(self, value: Any, path: str) -> Any:
        if (entries := mapping(value)) is not None:
            if not all(isinstance(key, str | int | float) for key in entries):
                raise ForeignObject(f"{path or 'it'} holds a dict whose keys are neither strings nor numbers")
            return {key: self.decode(item, join(path, str(key))) for key, item in entries.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.decode(item, path) for item in value)
        if isinstance(value, Global) and value.module == "torch":
            return DTYPE_NAMES.index(value.name) if value.name in DTYPE_NAMES else value.name
        if not isinstance(value, Record):
            raise ForeignObject(f"{path or 'it'} holds a {type(value).__name__}, which qconvert does not read")
        if value not in self.decoded:
            with about(layer=layer_name(path)):
                self.decoded[value], self.paths[value] = self._decode_record(value, path), path
        return self.decoded[value]

    def _decode_record(self, record: Record, path: str) -> Any:
        if record.name in BUILDERS:
            build, required = BUILDERS[record.name]
            require(len(record.args) >= required, f"it is damaged: {record.name} has too few arguments")
            args = [self.decode(argument, path) for argument in record.args]
            # Most builders ignore their last arguments, but `migrate` writes them again.
            require(Instance not in map(type, leaves(args[1:])), f"it is damaged: {record.name} is given a module")
            return build(self, *args)
        if torchao.is_weight(record):
            return torchao.read_weight(record, lambda part: self.decode(part, path))
        if record.name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
            maker, _, args = checked(record.args[:3], tuple[Global, Any, list[Any]], "a tensor subclass")
            return self.decode(maker(*args), path)
        if record.maker == sparse.REBUILD and len(record.args) == 2:  # a TorchScript archive's has more
            layout, data = checked(record.args, tuple[Record, Any], "a sparse tensor")
            (name,) = checked(layout.args, tuple[str], "a sparse tensor's layout")
            return sparse.decode_sparse(name, self.decode(data, path))
        if record.name in SCRIPT_OBJECTS:
            self.upgrades["torch._C.ScriptObject"] += record.name != SCRIPT_OBJECTS[0]
            state, class_name = checked(record.state, tuple[Any, str], "the state of a packed object")
            return self._packed(class_name, self.decode(state, path))
        if record.name.startswith(CLASSES):
            return self._packed(record.name, self.decode(record.state, path))
        return self.decode_object(record, path)

    def _packed(self, class_name: str, state: Any) -> Any:
        name = class_name.removeprefix(CLASSES)
        if name not in states.STATES:
            raise Unsupported(f"it holds a packed object of the class {name}", "Save the model before optimizing it.")
        require(isinstance(state, list | tuple) and len(state) > 1, f"it is damaged: the state of {name} is malformed")
        if name.startswith("quantized.Conv"):
            version = states.convolution_version(state)
            self.convolution_versions[version] += 1
            self.upgrades[states.CONVOLUTION_RULE.format(version)] += version != states.USUAL_CONVOLUTION_VERSION
        self.upgrades["XNNPACK context"] += name.startswith("xnnpack.")
        return states.STATES[name](state)

    def _view(self, storage: SavedStorage, offset: int, shape: Any, strides: Any, dtype: Any = None) -> Array:
        numbers = _checked_layout(storage, offset, shape, strides)
        if (storage, numbers, dtype) in self._views:  # tied weights
            return self._views[storage, numbers, dtype]
        require(dtype is None or storage.data.nbytes % dtype.itemsize == 0, "a tensor's dtype does not fit its storage")
        data = storage.data if dtype is None else storage.data.view(dtype)
        if storage not in self._storages:
            self._storages.add(storage)
            self._view_bytes.spend(-2 * data.nbytes)
        self._view_bytes.spend(prod(shape) * data.itemsize)
        if 0 in shape:
            return np.empty(shape, data.dtype)
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        require(last < len(data), f"a tensor's offset, shape and stride reach beyond the storage {storage.key}")
        byte_strides = [stride * data.itemsize for stride in strides]
        view = np.ndarray(shape, data.dtype, data.view(np.uint8), offset * data.itemsize, byte_strides)
        view.flags.writeable = False
        return self._views.setdefault((storage, numbers, dtype), view)

    def _tensor(self, storage: SavedStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
        view, flags = self._view(storage, offset, shape, strides), rest[2] if len(rest) > 2 else None
        if flags is None or not checked(flags, dict[str, bool], "a tensor's metadata"):
            return view
        require(view.dtype != bool, "a bool tensor is marked as negated or conjugated")
        view = np.asarray(view.conj()) if flags.get("conj") else view
        return np.asarray(-view) if flags.get("neg") else view

    def _untyped(self, storage: SavedStorage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
        _requires_grad, _hooks, dtype, *_ = rest
        checked((storage, dtype), tuple[SavedStorage, int | str], "a tensor's storage or dtype")
        if dtype not in UNTYPED_DTYPES or storage.big_endian:
            name = DTYPE_NAMES[dtype] if dtype in range(len(DTYPE_NAMES)) else dtype
            raise Unsupported(f"it holds a tensor of {name}", "Save the model with tensors of common dtypes.")
        return self._view(storage, offset, shape, strides, named_dtype(dtype))

    def _quantized(
        self, storage: SavedStorage, offset: int, shape: Any, strides: Any, parameters: Any, *rest: Any
    ) -> Any:
        _checked_layout(storage, offset, shape, strides)
        if not isinstance(parameters, tuple):
            self.upgrades["quantized tensor without a scheme"] += 1
            parameters = ("per_tensor_affine", parameters, *rest[:1])
        require(len(parameters) >= 3, "a quantized tensor lacks its scale or zero point")
        _scheme, scale, zero_point, *axis = parameters
        self.upgrades["per-channel scales as lists"] += isinstance(scale, list)
        bits = NARROW_STORAGES.get(storage.kind.name, 8)
        if bits < 8:
            per_byte = 8 // bits
            require(shape, f"a {bits}-bit tensor has no axes")
            if offset or shape[-1] % per_byte or tuple(strides) != contiguous_strides(shape):
                remedy = f"Save a contiguous tensor whose last dimension is a multiple of {per_byte}."
                raise Unsupported(f"the rows of a {bits}-bit tensor do not fill whole bytes", remedy)
            packed = self._view(storage, 0, (prod(shape) // per_byte,), (1,))
            values = packed.reshape(*shape[:-1], shape[-1] // per_byte)
        else:
            values = self._view(storage, offset, shape, strides)
        return QuantizedArray(values, scale, zero_point, axis[0] if axis else None, bits)


def _checked_layout(storage: Any, offset: Any, shape: Any, strides: Any) -> tuple[int, ...]:
    """Validate a tensor's offset, shape and strides, and return them as one flat tuple."""
    cause = "a tensor's offset, shape or stride is malformed"
    require(
        isinstance(storage, SavedStorage) and all(isinstance(part, tuple | list) for part in (shape, strides)), cause
    )
    numbers = (offset, *shape, *strides)
    require(len(shape) == len(strides) < MAX_AXES and all(type(n) is int and n >= 0 for n in numbers), cause)
    require(0 not in shape or prod(filter(None, shape)) < MAX_ELEMENTS, cause)
    return numbers


def _unwrap(decoder: Decoder, value: Any, *_: Any) -> Any:
    return value


def _complex(decoder: Decoder, *parts: Any) -> complex:
    return complex(*checked(parts, tuple[float, float], "a complex number"))


# For each function that a pickle may call: qconvert's replacement, and its minimum number of arguments.
BUILDERS: dict[str, tuple[Callable[..., Any], int]] = {
    "torch._utils._rebuild_tensor": (lambda decoder, *args: decoder._view(*args[:4]), 4),
    "torch._utils._rebuild_tensor_v2": (Decoder._tensor, 4),
    "torch._utils._rebuild_tensor_v3": (Decoder._untyped, 7),
    "torch._utils._rebuild_qtensor": (Decoder._quantized, 5),
    "torch._utils._rebuild_parameter": (_unwrap, 1),
    "torch._utils._rebuild_parameter_with_state": (_unwrap, 1),
    "torch.jit._pickle.restore_type_tag": (_unwrap, 1),
    **{f"torch.jit._pickle.build_{kind}list": (_unwrap, 1) for kind in ("int", "double", "bool", "tensor")},
    "torch.Size": (_unwrap, 1),
    "torch.device": (lambda decoder, name, *index: Device(checked(name, str, "a device's name")), 1),
    **{f"{module}.complex": (_complex, 2) for module in ("builtins", "__builtin__")},
}
