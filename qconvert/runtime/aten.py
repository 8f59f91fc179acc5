"""Float operators: from an allowed name and TorchScript's values to one overload of torch's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.model import catalog
from qconvert.runtime.calls import Caller, Operator
from qconvert.runtime.tensors import dtype_name
from qconvert.script.values import Device

INTEGERS, FLOATS = (int, torch.SymInt), (float, torch.SymFloat)
BOOLS = (bool, torch.SymBool)
# The Python types that a kind of parameter takes as they are, and those that it takes if no overload fits better.
KINDS: dict[str, tuple[tuple[type, ...], tuple[type, ...]]] = {
    "TensorType": ((Tensor,), ()),
    "IntType": (INTEGERS, (Tensor, *BOOLS)),
    "SymIntType": (INTEGERS, (Tensor, *BOOLS)),
    "FloatType": (FLOATS, (Tensor, *INTEGERS)),
    "BoolType": (BOOLS, INTEGERS),
    "NumberType": ((*INTEGERS, *FLOATS, *BOOLS, complex), (Tensor,)),
    "StringType": ((str,), ()),
    "DeviceObjType": ((Device, torch.device), (str,)),
    "ScalarTypeType": ((int, torch.dtype), ()),
    "LayoutType": ((int, torch.layout), ()),
    "MemoryFormatType": ((int, torch.memory_format), ()),
}
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
MASKS = (torch.bool, torch.uint8)

Signature = type | tuple[Any, ...]  # a value's type, or for a list the types that it holds


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # of the value, or of a list's items
    is_list: bool
    length: int | None  # a list of known length may be given as one number
    takes_none: bool
    items_take_none: bool
    is_required: bool
    is_keyword: bool

    def takes(self, given: Signature, leniently: bool) -> bool:
        exact, others = KINDS.get(self.kind, ((), ()))
        allowed = exact + others if leniently else exact
        if given is type(None):
            return self.takes_none
        if isinstance(given, tuple):
            return self.is_list and all(
                item in allowed or (item is type(None) and self.items_take_none) for item in given
            )
        return given in allowed and (not self.is_list or self.length is not None)


def call_float(run: Caller, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """`name` is one of `catalog.FLOAT`."""
    keywords = tuple((key, _signature(value)) for key, value in kwargs.items())
    operator, parameters = _resolve(name, tuple(map(_signature, args)), keywords)
    args = tuple(_convert(run, parameter, value) for parameter, value in zip(parameters.values(), args, strict=False))
    kwargs = {key: _convert(run, parameters[key], value) for key, value in kwargs.items()}
    if "device" in parameters and parameters["device"].is_keyword:
        kwargs["device"] = run.backend.device
    if _selects_by_mask(name, args):
        operator = replace(operator, is_shaped_by_values=True)
    return run.apply(operator, args, kwargs)


def plain_dtype(dtype: int | torch.dtype) -> torch.dtype:
    if dtype_name(dtype).startswith("q"):
        raise Unsupported(
            f"it makes a {dtype_name(dtype)} tensor that has no scale", "Quantize a float tensor instead."
        )
    return getattr(torch, dtype_name(dtype))  # the name comes from our own list


def _selects_by_mask(name: str, args: tuple[Any, ...]) -> bool:
    if name == "aten::index":
        return any(index is not None and index.dtype in MASKS for index in args[1])
    return name == "aten::where" and len(args) == 1


def _signature(value: Any) -> Signature:
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(map(_signature, value)))
    return Tensor if isinstance(value, Tensor) else type(value)


@lru_cache(4096)
def _resolve(
    name: str, args: tuple[Signature, ...], kwargs: tuple[tuple[str, Signature], ...]
) -> tuple[Operator, dict[str, Parameter]]:
    for leniently in (False, True):
        for operator, parameters in _overloads(name):
            positional = [parameter.name for parameter in parameters.values() if not parameter.is_keyword]
            given = dict(zip(positional, args, strict=False), **dict(kwargs))
            required = {parameter.name for parameter in parameters.values() if parameter.is_required}
            fits = len(given) == len(args) + len(kwargs) and required <= given.keys() <= parameters.keys()
            if fits and all(parameters[key].takes(value, leniently) for key, value in given.items()):
                return operator, parameters
    shown = ", ".join(getattr(value, "__name__", "list") for value in (*args, *dict(kwargs).values()))
    raise Unsupported(f"this torch has no {name}({shown})", "Save the model with a later release of torch.")


@cache
def _overloads(name: str) -> list[tuple[Operator, dict[str, Parameter]]]:
    packet, found = getattr(torch.ops.aten, name.removeprefix("aten::"), None), []
    for overload in (getattr(packet, key) for key in packet.overloads()) if packet else ():
        # The others are TorchScript's operators on numbers and lists.
        if not torch._C._dispatch_has_kernel(overload.name()):
            continue
        arguments = overload._schema.arguments
        written = [(index, each.name) for index, each in enumerate(arguments) if each.alias_info and each.is_write]
        operator = Operator(
            name,
            overload,
            is_float=True,
            is_random=name in catalog.RANDOM,
            is_shaped_by_values=name in catalog.SHAPED_BY_VALUES,
            writes=tuple(place for places in written for place in places),
        )
        found.append((operator, {argument.name: _parameter(argument) for argument in arguments}))
    return found


def _parameter(argument: Any) -> Parameter:
    kinds, inner = [argument.real_type.kind()], argument.real_type
    while kinds[-1] in ("OptionalType", "ListType"):
        inner = inner.getElementType()
        kinds.append(inner.kind())
    return Parameter(
        argument.name,
        kinds[-1],
        is_list="ListType" in kinds,
        length=argument.N,
        takes_none=kinds[0] == "OptionalType",
        items_take_none="OptionalType" in kinds[1:],
        is_required=not argument.has_default_value(),
        is_keyword=argument.kwarg_only,
    )


def _number(run: Caller, value: Any) -> Any:
    return run.number(value)


CONVERTERS: dict[str, Callable[[Caller, Any], Any]] = {
    **dict.fromkeys(("IntType", "SymIntType", "FloatType", "NumberType"), _number),
    "DeviceObjType": lambda run, value: run.backend.device,  # wherever the model was traced
    "ScalarTypeType": lambda run, value: plain_dtype(value),
    "LayoutType": lambda run, value: torch.strided,
    "MemoryFormatType": lambda run, value: MEMORY_FORMATS[value] if isinstance(value, int) else value,
}


def _convert(run: Caller, parameter: Parameter, value: Any) -> Any:
    convert = CONVERTERS.get(parameter.kind)
    if convert is None or value is None:
        return value
    if isinstance(value, list | tuple):
        return [convert(run, item) for item in value]
    return [convert(run, value)] * (parameter.length or 1) if parameter.is_list else convert(run, value)
