"""Runs the tensor operators of a module's `__setstate__` and `__getstate__` on NumPy arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qconvert.errors import Unsupported
from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, checked_call
from qconvert.model.packing import PACKING
from qconvert.script.values import Instance


def _dim(array: Array | QuantizedArray) -> int:
    return len(array.shape)


def _size(array: Array | QuantizedArray, axis: int | None = None) -> int | list[int]:
    require(axis is None or -_dim(array) <= axis < _dim(array), "its TorchScript asks for a missing tensor axis")
    return list(array.shape) if axis is None else array.shape[axis]


def _item(array: Array) -> Any:
    require(array.size == 1, f"its TorchScript uses a tensor of shape {array.shape} as a number")
    return array.item()


def _float(array: Array) -> float:
    return float(checked(_item(array), bool | int | float, "a number in its saved state"))


def _int(array: Array) -> int:
    require(math.isfinite(_float(array)), "its TorchScript converts an infinity or NaN to an integer")
    return int(array.item())


def _bool(array: Array) -> bool:
    return bool(_item(array))


def _dequantize(array: QuantizedArray) -> Array:
    return array.dequantize()


def _q_scale(array: QuantizedArray) -> float:
    require(array.axis is None, "its TorchScript asks for the one scale of a tensor that has several")
    return float(array.scale)


def _q_zero_point(array: QuantizedArray) -> int:
    require(array.axis is None, "its TorchScript asks for the one zero point of a tensor that has several")
    return int(array.zero_point)


def _per_channel(part: str, array: QuantizedArray) -> Any:
    require(array.axis is not None, "its TorchScript asks for the channels of a tensor that has one scale")
    return getattr(array, part)


def _qscheme(array: QuantizedArray) -> int:
    return 0 if array.axis is None else 4 if array.has_float_zero_points else 1  # as `torch.qscheme` numbers them


def _int_repr(array: QuantizedArray) -> Array:
    return array.values


def _unchanged(array: Any, **_: Any) -> Any:
    return array


# `checked_call` checks the arguments of these functions against their annotations.
STATE_OPERATORS: dict[str, Callable[..., Any]] = {
    **PACKING,
    "aten::Int": _int,
    "aten::Float": _float,
    "aten::Bool": _bool,
    "aten::item": _item,
    "aten::dim": _dim,
    "aten::size": _size,
    "aten::dequantize": _dequantize,
    "aten::int_repr": _int_repr,
    "aten::qscheme": _qscheme,
    "aten::q_scale": _q_scale,
    "aten::q_zero_point": _q_zero_point,
    "aten::q_per_channel_scales": partial(_per_channel, "scale"),
    "aten::q_per_channel_zero_points": partial(_per_channel, "zero_point"),
    "aten::q_per_channel_axis": partial(_per_channel, "axis"),
    **dict.fromkeys(("aten::clone", "aten::contiguous", "aten::detach"), _unchanged),
}


class StateHost:
    @staticmethod
    def is_tensor(value: Any) -> bool:
        return isinstance(value, np.ndarray | QuantizedArray)

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        if name not in STATE_OPERATORS:
            raise Unsupported(
                f"its __setstate__ or __getstate__ uses the operator {name}, which qconvert does not support there",
                "Save the model with a __setstate__ that only assigns and packs values.",
            )
        return checked_call(STATE_OPERATORS[name], args, kwargs, name)

    def will_change(self, target: Any) -> None:
        pass
