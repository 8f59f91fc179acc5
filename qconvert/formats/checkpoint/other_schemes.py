"""Names the scheme of a checkpoint whose weights are quantized in a way that qconvert does not read."""

import re
from math import prod
from typing import Any

from qconvert.errors import Unsupported
from qconvert.formats.containers.records import Global, Record, mapping
from qconvert.formats.containers.torch_files import STORAGE_TYPES, SavedStorage
from qconvert.formats.containers.torchao import SUBCLASS
from qconvert.model.checks import fits
from qconvert.model.tree import join

REMEDY = (
    "qconvert does not read those, only torch's own quantized models and the int8 of bitsandbytes and torchao. "
    "Run it with the library that wrote it. `qconvert unpack --to tensors` gives its tensors as they are."
)
UNKNOWN = "{} weights of an unknown scheme (such as {})"
NARROW = re.compile(r"u?int(8|16|32)|float8.*|float4.*|f[46].*")
WEIGHT = re.compile(r"(?i)weight|kernel|qdata|^w_?q$|^_data$|codes$|blocks$")
SCALE = re.compile(r"(?i)scale|absmax")
# Float models and their optimizers have such integer tensors too.
NO_WEIGHT = re.compile(r"(?i)mask|bias|ind(ex|ices)|idx|ids$|count|shape|zero|scale|axis|^state\d")
# Each row: the end of a weight's key, the end of a key of the same layer that must be there too, and the scheme.
# The first row that fits is used.
SCHEMES = [
    ("qweight", "g_idx", "GPTQ weights"),
    ("qweight", "qzeros", "{gptq_or_awq} weights"),
    ("weight_packed", "weight_scale", "packed weights of compressed-tensors"),
    ("weight._data", "weight._scale", "{dtype} weights of optimum-quanto"),
    ("weight._data._data", "weight._scale", "2-bit or 4-bit weights of optimum-quanto"),
    ("W_q", "W_q", "HQQ weights"),
    ("_weight_qdata", "_weight_qdata", "{dtype} weights of torchao without the metadata that describes them"),
    ("weight", "biases", "packed weights of MLX"),
    ("weight", "weight_scale", "{dtype} weights with a weight_scale (the layout of compressed-tensors)"),
    ("weight", "weight_format", "int8 weights of bitsandbytes without their scales (SCB)"),
]
# These can store their integers in a float tensor.
BY_KEY_ALONE = {
    re.compile(r"\.quant_state\.bitsandbytes__|bitsandbytes\.nn\..*4bit$"): "4-bit weights of bitsandbytes",
    re.compile(r"(^|\.)unpack_view_dtype$"): "HQQ weights",
}


def other_scheme(entries: dict[str, Any], is_rest: bool) -> str | None:
    """Describes the quantized weights among a model's records, or among the rest of them. It reads no tensor."""
    for pattern, scheme in BY_KEY_ALONE.items():
        if any(map(pattern.search, entries)):
            return scheme
    entries = entries | {join(key, name): part for key, value in entries.items() for name, part in _parts(value)}
    tensors = {key: found for key, value in entries.items() if (found := _dtype_and_shape(value))}
    narrow = {key: found for key, found in tensors.items() if NARROW.fullmatch(found[0])}
    for ending, companion, scheme in SCHEMES:
        for key, (dtype, shape) in narrow.items():
            if f".{key}".endswith(f".{ending}") and (layer := key.removesuffix(ending)) + companion in entries:
                # GPTQ packs along the inputs, so that its weight is as wide as its scales.
                is_gptq = shape[1:] == tensors.get(f"{layer}scales", ("", ()))[1][1:]
                return scheme.format(dtype=dtype, gptq_or_awq="GPTQ" if is_gptq else "AWQ")
    scaled = {owner for owner, _, name in (key.rpartition(".") for key in entries) if SCALE.search(name)}
    likely = []
    for key, (dtype, shape) in narrow.items():
        owner, _, name = key.rpartition(".")
        is_named, is_scaled = shape and WEIGHT.search(name), len(shape) > 1 and owner in scaled
        if (is_named or is_scaled) and not NO_WEIGHT.search(name):
            if (is_named and is_scaled) or (name == "weight" and len(shape) > 1):
                return UNKNOWN.format(dtype, key)
            likely.append(key)
    # One sign alone may be that of a table or a buffer, which is small beside the model's float weights.
    floats = sum(prod(shape) for key, (dtype, shape) in tensors.items() if "float" in dtype and key not in narrow)
    is_most = not is_rest and sum(prod(narrow[key][1]) for key in likely) > floats
    return UNKNOWN.format(narrow[likely[0]][0], likely[0]) if is_most else None


def bare_integers(entries: dict[str, Any]) -> str | None:
    """Describes the matrices of a file that has only narrow ones. It may be a model or data, but no float model."""
    found = ((key, _dtype_and_shape(value)) for key, value in entries.items())
    dtypes = {key: each[0] for key, each in found if each and len(each[1]) > 1}
    if dtypes and all(map(NARROW.fullmatch, dtypes.values())):
        return "{1} tensors without scales (such as {0})".format(*next(iter(dtypes.items())))
    return None


def refusal(scheme: str) -> Unsupported:
    return Unsupported(f"it holds {scheme}", REMEDY)


def _parts(value: Any) -> list[tuple[str, Any]]:
    """The attributes of a tensor subclass, which looks like a float tensor."""
    is_subclass = isinstance(value, Record) and value.name == SUBCLASS and len(value.args) == 4
    state = mapping(value.args[3]) if is_subclass else None
    return [(name, part) for name, part in (state or {}).items() if isinstance(name, str)]


def _dtype_and_shape(value: Any) -> tuple[str, tuple[int, ...]] | None:
    if isinstance(value, Record) and value.name.startswith("torch._utils._rebuild_parameter") and value.args:
        value = value.args[0]
    match value:
        case Record(name="torch._utils._rebuild_tensor_v3", args=(_, _, shape, _, _, _, Global() as kind, *_)):
            dtype = kind.name
        case Record(name="torch._utils._rebuild_tensor_v2", args=(SavedStorage() as storage, _, shape, *_)):
            dtype = STORAGE_TYPES.get(storage.kind.name, "")
        case _:
            return None
    return (dtype, tuple(shape)) if fits(shape, list[int]) else None
