"""Reads the tensor subclasses in which torchao keeps an int8 weight, from a pickle or from safetensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, Unsupported
from qconvert.formats.containers.records import Global, Record, mapping
from qconvert.model import FloatInputLinear, InputQuantizer, QuantizedArray
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, entry, json_object
from qconvert.model.tree import join

Decode = Callable[[Any], Any]
State = dict[str, Any]

SUBCLASS = "torch._tensor._rebuild_from_type_v2"
REMEDY = (
    "qconvert reads torchao's int8 weights with a scale for each row or tensor, weight-only or dynamic. "
    "Run this file with torchao."
)
EPSILON = float(np.finfo(np.float32).eps)
ASYMMETRIC = InputQuantizer(-128, 127, symmetric=False, per_row=True, smallest_scale=EPSILON)
# The functions that a LinearActivationQuantizedTensor may name.
INPUT_FUNCTIONS = {
    "_int8_asymm_per_token_quant": ASYMMETRIC,
    **dict.fromkeys(
        ["_int8_symm_per_token_quant", "_int8_symm_per_token_reduced_range_quant"],
        InputQuantizer(-127, 127, symmetric=True, per_row=True, smallest_scale=1e-5),
    ),
}
IS_SYMMETRIC = {1: True, 3: False, "SYMMETRIC": True, "ASYMMETRIC": False}  # by a MappingType's value or name
# Attributes of an Int8Tensor that make it another kind of layer.
OTHER_KINDS = {"act_quant_scale": "int8 with static activations", "act_pre_scale": "int8 with SmoothQuant or AWQ"}


def is_weight(value: Any) -> bool:
    """Whether this record is a tensor of one of torchao's classes."""
    kind = value.args[1] if isinstance(value, Record) and value.name == SUBCLASS and len(value.args) > 1 else None
    return isinstance(kind, Global) and kind.module.partition(".")[0] == "torchao"


def read_weight(record: Record, decode: Decode) -> FloatInputLinear:
    """Returns the layer without its bias, which is under another key."""
    name, state = _opened(record)
    if name not in READERS:
        raise _refusal(name)
    return READERS[name](state, decode)


def from_safetensors(tensors: dict[str, Any], metadata: dict[str, str]) -> dict[str, Any]:
    """Makes each weight's record as a pickle has it, from `fc._weight_qdata` and the like, and from its JSON."""
    tensors = dict(tensors)
    for key, text in metadata.items() if "tensor_names" in metadata else ():
        if '"_tensor_data_names"' not in text:
            continue
        (owner, _, name), fields = key.rpartition("."), json_object(text, f"the metadata of {key}")
        state = {option: _from_json(value) for option, value in entry(fields, "_data", dict).items()}
        for part in entry(fields, "_tensor_data_names", list[str]):
            if (stored := join(owner, f"_{name}_{part}")) not in tensors:
                raise BadFile(f"it lacks torchao's tensor {stored}", "If it is a shard, put it beside its index.")
            state[part] = tensors.pop(stored)
        require(key not in tensors, f"it is damaged: it holds {key} twice")
        kind = Global("torchao", entry(fields, "_type", str))
        tensors[key] = Global(*SUBCLASS.rsplit(".", 1))(None, kind, (), state)
    return tensors


def _from_json(value: Any, depth: int = 0) -> Any:
    limits.NESTING.check(depth)
    match value:
        case {"_type": "torch.dtype", "_data": str(name)}:
            return Global("torch", name)
        case {"_type": str(kind), "_data": dict(fields)}:
            state = {name: _from_json(field, depth + 1) for name, field in fields.items()}
            return Record(Global("torchao", kind), (), state=state)
        case {"_type": str(kind), "_data": member}:  # of an enum
            return Global("torchao", kind)(member)
    return value


def with_biases(attributes: dict[str, Any]) -> dict[str, Any]:
    """Joins each module's `weight` and `bias` into one layer, under the key that packed layers have."""
    joined, biases = {}, set()
    for key, value in attributes.items():
        owner, _, name = key.rpartition(".")
        if isinstance(value, FloatInputLinear) and name == "weight":
            key, bias = join(owner, "_packed_params"), attributes.get(join(owner, "bias"))
            require(key not in attributes, f"it is damaged: {owner} has two weights")
            value = value if bias is None else replace(value, bias=as_floats(bias, f"the bias of {owner}"))
            biases.add(join(owner, "bias"))
        joined[key] = value
    return {key: value for key, value in joined.items() if key not in biases}


def _int8_tensor(state: State, decode: Decode) -> FloatInputLinear:
    for key, kind in OTHER_KINDS.items():
        if state.get(key) is not None:
            raise _refusal(kind)
    weight, options = _weight(state, "qdata", decode), state.get("act_quant_kwargs")
    return FloatInputLinear(weight, None, None if options is None else _quantizer(options))


def _quantizer(record: Any) -> InputQuantizer:
    options = _attributes(record)
    granularity, mapping_type = (entry(options, key, Record) for key in ("granularity", "mapping_type"))
    name, (number,) = _class_name(granularity), checked(mapping_type.args, tuple[int | str], "a MappingType")
    is_per_row = name == "PerToken" or (name == "PerRow" and _attributes(granularity).get("dim", -1) == -1)
    if not (is_per_row or name == "PerTensor") or number not in IS_SYMMETRIC:
        raise _refusal(f"int8 with activations quantized {name}, by MappingType {number}")
    low, high = (-64, 63) if checked(options.get("reduce_range"), bool | None, "reduce_range") else (-128, 127)
    return InputQuantizer(low, high, IS_SYMMETRIC[number], is_per_row, EPSILON)


def _intx_tensor(state: State, decode: Decode) -> FloatInputLinear:
    if (dtype := entry(state, "target_dtype", Global).name) != "int8":
        raise _refusal(dtype)
    weight, option = _weight(state, "qdata", decode), state.get("activation_quantization")
    if option is None:
        return FloatInputLinear(weight, None)
    (name,) = checked(option.args if isinstance(option, Record) else (option,), tuple[str], "activation_quantization")
    if name.lower() != "int8_asym_per_token":
        raise _refusal(f"int8 with activations quantized by {name}")
    return FloatInputLinear(weight, None, replace(ASYMMETRIC, smallest_scale=float(np.finfo(np.float32).tiny)))


def _affine_tensor(state: State, decode: Decode) -> FloatInputLinear:
    name, inner = _opened(state.get("tensor_impl", state.get("layout_tensor")))
    low, high = (checked(state.get(key), int | float | None, key) for key in ("quant_min", "quant_max"))
    if type(low) is type(high) is int and high - low < 128:
        raise _refusal(f"int{(high - low).bit_length()}")
    layout = _class_name(inner.get("_layout", inner.get("layout_type")))
    if not name.startswith("PlainAQT") or layout not in ("PlainLayout", "PlainLayoutType"):
        raise _refusal(f"AffineQuantizedTensor with {layout}")
    if getattr(state.get("zero_point_domain"), "args", None) == (2,):  # ZeroPointDomain.FLOAT
        raise _refusal("int8 with float zero points")
    return FloatInputLinear(_weight(inner | {"block_size": state.get("block_size")}, "int_data", decode), None)


def _with_input_function(state: State, decode: Decode) -> FloatInputLinear:
    layer = checked(decode(entry(state, "original_weight_tensor", Record)), FloatInputLinear, "original_weight_tensor")
    function = entry(state, "input_quant_func", Global | Record)
    name = function.name if isinstance(function, Global) and function.module.startswith("torchao.") else ""
    if name not in INPUT_FUNCTIONS or state.get("quant_kwargs") or layer.quantizer:
        raise _refusal(f"int8 with activations quantized by {function.name}")
    return replace(layer, quantizer=INPUT_FUNCTIONS[name])


READERS: dict[str, Callable[[State, Decode], FloatInputLinear]] = {
    "Int8Tensor": _int8_tensor,
    "IntxUnpackedToInt8Tensor": _intx_tensor,
    "AffineQuantizedTensor": _affine_tensor,
    "LinearActivationQuantizedTensor": _with_input_function,
}


def _weight(state: State, key: str, decode: Decode) -> QuantizedArray:
    values = checked(decode(entry(state, key, Record)), np.ndarray, key)
    if values.dtype != np.int8 or values.ndim != 2:
        raise _refusal(f"{values.dtype} with {values.ndim} axes")
    block, (rows, columns) = tuple(checked(decode(state.get("block_size")), list[int], "block_size")), values.shape
    if block not in ((1, columns), (rows, columns)):
        raise _refusal(f"group-wise int8, in blocks of {block}")
    scale, zero_point = as_floats(decode(entry(state, "scale")), "a scale"), decode(state.get("zero_point"))
    if zero_point is not None and checked(zero_point, np.ndarray, "a zero point").any():
        raise _refusal("int8 with asymmetric weights")  # torchao's own kernels differ on whether they subtract these
    axis, shape = (0, (rows,)) if block[0] == 1 else (None, ())
    require(scale.size == (rows if shape else 1), "it is damaged: its scales do not fit its block size")
    return QuantizedArray(values, scale.reshape(shape), np.zeros(shape, np.int64), axis)


def as_floats(value: Any, what: str) -> Array:
    require("float" in checked(value, np.ndarray, what).dtype.name, f"it is damaged: {what} does not hold floats")
    with np.errstate(all="ignore"):  # the layer checks that its numbers are finite
        return value.astype(np.float32)


def _opened(record: Any) -> tuple[str, State]:
    """Returns the class name and the attributes of one of torchao's tensors."""
    require(is_weight(record) and len(record.args) == 4, "it is damaged: a tensor of torchao is malformed")
    return record.args[1].name, checked(record.args[3], dict[str, Any], "the state of a tensor of torchao")


def _attributes(record: Any) -> State:
    return mapping(checked(record, Record, "an object of torchao").state) or {}


def _class_name(record: Any) -> str:
    return checked(record, Record, "an object of torchao").name.rpartition(".")[2]


def _refusal(kind: str) -> Unsupported:
    return Unsupported(f"torchao quantized it as {kind}, which is not supported", REMEDY)
