"""Float operators: picks the ATen overload that fits a name and TorchScript's arguments, and calls it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, get_args

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.errors import Unsupported
from qconvert.ir.ops import op_def
from qconvert.model import Layer, RecurrentCell, catalog
from qconvert.runtime.registry import Operator, OperatorRunner, define
from qconvert.script.tracked import guarded, hint
from qconvert.script.values import Device, map_leaves
from qconvert.tensors import Dtype, dtype_name, is_tensor
from qconvert.torch_compat import has_kernel, schema_of, schemas_named

INTEGERS, FLOATS = (int, torch.SymInt), (float, torch.SymFloat)
BOOLS = (bool, torch.SymBool)
# For each type in a schema: the Python types that match exactly, and those accepted if no overload matches exactly.
KINDS: dict[str, tuple[tuple[type, ...], tuple[type, ...]]] = {
    "TensorType": ((Tensor,), ()),
    "ClassType": ((*get_args(Layer), RecurrentCell), ()),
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
STACKING = {f"aten::{name}" for name in "stack hstack vstack dstack column_stack".split()}  # their inputs may be 0-d

Signature = type | tuple[Any, ...]  # a value's type, or for a list the types of its items
ArgTypes = tuple[Signature, ...]
KwargTypes = tuple[tuple[str, Signature], ...]


@dataclass(frozen=True)
class SchemaArgument:
    name: str
    kind: str  # a key of KINDS; for a list, that of its items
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


def call_float(ops: OperatorRunner, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the overload that fits these arguments. `name` is one of `catalog.FLOAT`."""
    operator, parameters = _resolve(name, *_signatures(args, kwargs))
    args = tuple(_convert(ops, parameter, value) for parameter, value in zip(parameters.values(), args, strict=False))
    kwargs = {key: _convert(ops, parameters[key], value) for key, value in kwargs.items()}
    if "device" in parameters and parameters["device"].is_keyword:
        kwargs["device"] = ops.backend.device
    if ops.backend.device.type == "cpu":
        return ops.apply(operator, args, kwargs)
    # 0-d tensors and a packed sequence's batch sizes live on the CPU. Larger results made from them go to the device.
    if name in STACKING:
        args = ([_moved(ops, tensor) for tensor in args[0]], *args[1:])
    result = ops.apply(operator, args, kwargs)
    if name == "aten::_pack_padded_sequence" or operator.writes:
        return result
    return map_leaves(lambda leaf: _moved(ops, leaf) if isinstance(leaf, Tensor) and leaf.ndim else leaf, result)


@define()
def to_device(backend: Backend, x: Tensor) -> Tensor:
    return x.to(backend.device)


def _moved(ops: OperatorRunner, x: Tensor) -> Tensor:
    return x if x.device == ops.backend.device else to_device(ops, x)


def fits(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether any of torch's schemas for this operator takes such arguments."""
    schemas = schemas_named(name.removesuffix(".old")) if name in catalog.SUPPORTED else []
    return any(_takes(_parameters(schema), *_signatures(args, kwargs), leniently=True) for schema in schemas)


def plain_dtype(dtype: Dtype) -> torch.dtype:
    if dtype_name(dtype).startswith("q"):
        raise Unsupported(f"it makes a {dtype_name(dtype)} tensor without a scale", "Quantize a float tensor instead.")
    return getattr(torch, dtype_name(dtype))  # the name comes from our own list


@cache
def aten_operator(name: str) -> Operator:
    """`name` includes the overload, as in aten::add.Tensor."""
    overload = _overload(name)
    arguments, kinds = schema_of(overload).arguments, inspect.Parameter
    # ATen has parameters named `from`, and `inspect` allows a Python keyword only as a positional-only name.
    parameters = tuple(
        kinds(each.name, kinds.KEYWORD_ONLY if each.kwarg_only else kinds.POSITIONAL_ONLY) for each in arguments
    )
    writes = tuple(each.name for each in arguments if each.alias_info and each.is_write)
    return Operator(name, overload, parameters, is_aten=True, writes=writes)


@cache
def may_return_view(op: str) -> bool:
    """Whether the operator's result may be a view of its first argument. For `reshape` that depends on the sizes."""
    returns = schema_of(_overload(op)).returns if op.startswith("aten::") else []
    return any(each.alias_info and not each.alias_info.is_write for each in returns)


def changes_shape_in_place(op: str) -> bool:
    if not op.startswith("aten::"):
        return False
    return torch.Tag.inplace_view in _overload(op).tags or any(
        each.is_out for each in schema_of(_overload(op)).arguments
    )


def is_random(op: str) -> bool:
    return op.partition(".")[0] in catalog.RANDOM or _has_unlisted_tag(op, torch.Tag.nondeterministic_seeded)


def has_data_dependent_shape(op: str, args: dict[str, Any]) -> bool:
    name = op.partition(".")[0]
    if name == "aten::index":
        return any(index is not None and index.dtype in MASKS for index in args["indices"])
    is_listed = name in catalog.SHAPED_BY_VALUES or (name == "aten::where" and len(args) == 1)
    return is_listed or op_def(op).is_shaped_by_values or _has_unlisted_tag(op, torch.Tag.dynamic_output_shape)


@cache
def _has_unlisted_tag(op: str, tag: torch.Tag) -> bool:
    """Whether an operator outside our catalog has this tag of torch's. A user's `forward` may call any operator."""
    return op.startswith("aten::") and op.partition(".")[0] not in catalog.FLOAT and tag in _overload(op).tags


def _overload(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _signature(value: object) -> Signature:
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(map(_signature, value)))
    return Tensor if is_tensor(value) else type(hint(value))


def _signatures(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[ArgTypes, KwargTypes]:
    return tuple(map(_signature, args)), tuple((key, _signature(value)) for key, value in kwargs.items())


@lru_cache(4096)
def _resolve(name: str, args: ArgTypes, kwargs: KwargTypes) -> tuple[Operator, dict[str, SchemaArgument]]:
    for leniently in (False, True):
        for operator, parameters in _overloads(name):
            if _takes(parameters, args, kwargs, leniently):
                return operator, parameters
    shown = ", ".join(getattr(value, "__name__", "list") for value in (*args, *dict(kwargs).values()))
    raise Unsupported(
        f"this torch has no {name}({shown})",
        "Install another release of torch, or take the parts that do not use it with --module.",
    )


def _takes(parameters: dict[str, SchemaArgument], args: ArgTypes, kwargs: KwargTypes, leniently: bool) -> bool:
    positional = [parameter.name for parameter in parameters.values() if not parameter.is_keyword]
    given = dict(zip(positional, args, strict=False), **dict(kwargs))
    required = {parameter.name for parameter in parameters.values() if parameter.is_required}
    is_complete = len(given) == len(args) + len(kwargs) and required <= given.keys() <= parameters.keys()
    return is_complete and all(parameters[key].takes(value, leniently) for key, value in given.items())


@cache
def _overloads(name: str) -> list[tuple[Operator, dict[str, SchemaArgument]]]:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    overloads = [getattr(packet, key) for key in packet.overloads()] if packet else []
    return [(aten_operator(each.name()), _parameters(schema_of(each))) for each in overloads if has_kernel(each)]


def _parameters(schema: Any) -> dict[str, SchemaArgument]:
    return {argument.name: _parameter(argument) for argument in schema.arguments}


def _parameter(argument: Any) -> SchemaArgument:
    kinds, inner = [argument.real_type.kind()], argument.real_type
    while kinds[-1] in ("OptionalType", "ListType"):
        inner = inner.getElementType()
        kinds.append(inner.kind())
    return SchemaArgument(
        argument.name,
        kinds[-1],
        is_list="ListType" in kinds,
        length=argument.N,
        takes_none=kinds[0] == "OptionalType",
        items_take_none="OptionalType" in kinds[1:],
        is_required=not argument.has_default_value(),
        is_keyword=argument.kwarg_only,
    )


NUMBER_KINDS = ("IntType", "SymIntType", "FloatType", "NumberType")
CONVERTERS: dict[str, Callable[[OperatorRunner, Any], Any]] = {
    **dict.fromkeys(NUMBER_KINDS, lambda ops, value: ops.number(value)),
    "DeviceObjType": lambda ops, value: ops.backend.device,  # replaces the device that a trace recorded
    "ScalarTypeType": lambda ops, value: plain_dtype(value),
    "LayoutType": lambda ops, value: torch.strided,
    "MemoryFormatType": lambda ops, value: MEMORY_FORMATS[value] if isinstance(value, int) else value,
}


def _convert(ops: OperatorRunner, parameter: SchemaArgument, value: Any) -> Any:
    convert = CONVERTERS.get(parameter.kind)
    if parameter.kind not in NUMBER_KINDS:
        value = map_leaves(guarded, value)
    if convert is None or value is None:
        return value
    if isinstance(value, list | tuple):
        return [convert(ops, item) for item in value]
    return [convert(ops, value)] * (parameter.length or 1) if parameter.is_list else convert(ops, value)
