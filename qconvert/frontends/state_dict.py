"""The values of a loaded model's state dict.

They hold plain tensors, but are pickled as torch's quantized tensors and packed params are. So `torch.save` writes an
ordinary state dict, without making a tensor of the deprecated dtypes.
"""

import copyreg
from collections import OrderedDict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.formats.checkpoint.state_dict import INPUT_QUANTIZER
from qconvert.formats.containers.encoder import Encoder
from qconvert.formats.containers.records import Global
from qconvert.formats.containers.states import USUAL_CONVOLUTION_VERSION
from qconvert.migrate.state_dict import TABLE_DTYPES, state_dict_entries
from qconvert.model import FloatInputLinear, QuantizedArray
from qconvert.model.tree import join
from qconvert.tensors import QUANTIZED_NAMES, QTensor, to_runtime
from qconvert.torch_compat import metadata_of, packed_state, pickled_as_quantized

CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class QuantizedWeight(QTensor):
    """A quantized tensor in a state dict. `data` has one integer in each element, even if `bits` is 2 or 4."""

    bits: int = 8

    def q_per_channel_scales(self) -> Tensor:
        return self.scale

    def q_per_channel_zero_points(self) -> Tensor:
        return self.zero_point

    def q_per_channel_axis(self) -> int | None:
        return self.axis

    def numel(self) -> int:
        return self.data.numel()

    def __deepcopy__(self, memo: Any) -> "QuantizedWeight":
        parts = (getattr(self, each.name) for each in fields(self))
        return QuantizedWeight(*(part.clone() if isinstance(part, Tensor) else part for part in parts))  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        stored, dtype = self.data.contiguous().view(-1), QUANTIZED_NAMES[self.data.dtype]
        if self.bits < 8:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)
            packed = (stored.view(-1, len(shifts)) << shifts).sum(1, dtype=torch.uint8)
            # Torch unpickles such a table only if its storage has a byte for each value.
            stored, dtype = torch.cat([packed, stored.new_zeros(len(stored) - len(packed))]), TABLE_DTYPES[self.bits]
        parameters: tuple[Any, ...] = torch.per_tensor_affine, self.scale, self.zero_point
        if self.axis is not None and self.zero_point.is_floating_point():
            parameters = torch.per_channel_affine_float_qparams, self.scale.float(), self.zero_point, self.axis
        elif self.axis is not None:
            parameters = torch.per_channel_affine, self.scale, self.zero_point, self.axis
        return pickled_as_quantized(stored, getattr(torch, dtype), tuple(self.shape), parameters)


@dataclass(eq=False)
class PackedParams:
    """What torch keeps as a ScriptObject: the cell of an LSTM or a GRU, or a weight of an FX graph."""

    class_name: str
    state: tuple[Any, ...]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.ScriptObject  # pickle refuses to make an object of any class but the one that this names

    def __deepcopy__(self, memo: Any) -> "PackedParams":
        return PackedParams(self.class_name, deepcopy(self.state, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.__newobj__, (torch.ScriptObject,), (self.state, self.class_name)  # type: ignore[attr-defined]


class _TensorEncoder(Encoder):
    """Makes tensors and packed params, where the base class makes records of how to pickle them."""

    def encode_object(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            return to_runtime(value, CPU)
        if isinstance(value, QuantizedArray):
            tensor = to_runtime(value, CPU)
            return QuantizedWeight(tensor.data, tensor.scale, tensor.zero_point, tensor.axis, value.bits)
        return super().encode_object(value, path)

    def packed(self, class_name: str, state: tuple[Any, ...]) -> Any:
        return PackedParams(class_name, state)


def torch_entries(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Turns flat attributes, as a `Model` without a program has them, into the entries that stock torch saves."""
    encoder, entries = _TensorEncoder(USUAL_CONVOLUTION_VERSION), dict[str, Any]()
    for key, value in attributes.items():
        if isinstance(value, FloatInputLinear):  # which stock torch has no keys for
            quantizer = value.quantizer and asdict(value.quantizer)
            parts = {"weight": value.weight, "bias": value.bias, INPUT_QUANTIZER: quantizer}
            entries |= {join(key.rpartition(".")[0], name): encoder.encode(part) for name, part in parts.items()}
            continue
        for name, entry in state_dict_entries(key, value, encoder):
            entries[name] = getattr(torch, entry.name) if isinstance(entry, Global) else entry
    return entries


def set_versions(destination: Any, prefix: str, versions: Mapping[str, int], create: bool = False) -> None:
    """Module versions tell torch which keys to expect, and whether a dynamic layer reduces its range."""
    if (metadata := metadata_of(destination, OrderedDict() if create else None)) is not None:
        for name, version in versions.items():
            metadata.setdefault(join(prefix[:-1], name), {})["version"] = version


def cannot_load(key: str) -> tuple[str, str]:
    """The cause and the remedy for an entry that `load_state_dict` is given with another value."""
    remedy = "Open the new weights with qconvert.load(path, model=...)."
    return f"load_state_dict cannot change a loaded model, and {key} differs", remedy


def are_equal(given: Any, own: Any) -> bool:
    """Compares two entries of state dicts. `given` may also hold torch's own quantized tensors and packed params."""
    if type(own) is PackedParams:
        if type(given) is PackedParams:
            return are_equal(given.state, own.state)
        return isinstance(given, torch.ScriptObject) and are_equal(packed_state(given), own.state)
    if isinstance(own, tuple | list):
        return isinstance(given, tuple | list) and len(given) == len(own) and all(map(are_equal, given, own))
    if isinstance(own, dict):
        return isinstance(given, dict) and given.keys() == own.keys() and all(are_equal(given[k], own[k]) for k in own)
    if isinstance(own, QTensor):
        is_quantized = isinstance(given, QTensor) or getattr(given, "is_quantized", False)
        return is_quantized and are_equal(*(_values(each) for each in (given, own)))
    if isinstance(own, Tensor):
        if not isinstance(given, Tensor) or given.is_quantized or given.shape != own.shape:
            return False
        given, own = (each.detach().cpu().to_dense() for each in (given.to(own.dtype), own))
        return bool(((given == own) | (given.isnan() & own.isnan())).all())
    return not isinstance(given, Tensor) and bool(given == own)


def _values(tensor: Any) -> Tensor:
    """Dequantizes by qconvert's formula wherever the dtype allows it, since torch's may round differently."""
    is_narrow = isinstance(tensor, Tensor) and str(tensor.dtype).removeprefix("torch.") not in QUANTIZED_NAMES.values()
    return (tensor if is_narrow else to_runtime(tensor, CPU)).dequantize()
