"""Flattens a pickled module to state dict keys. Unlike a state dict, it has convolution strides and every scale."""

import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import about
from qconvert.folding.fx import COMPILED
from qconvert.formats.checkpoint.state_dict import LINEAR_VERSION, REDUCE_RANGE_VERSION, Entries, current_versions
from qconvert.formats.containers import states
from qconvert.formats.containers.decoder import SCRIPT_OBJECTS, Decoder
from qconvert.formats.containers.records import FX_BUILDERS, Record, mapping
from qconvert.model import SparseLinear
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, fits
from qconvert.model.packing import pack_convolution
from qconvert.model.tree import join, layer_name

PICKLED_MODULE = "pickled module"  # a value of `Origin.form`
OUTPUT_TYPES = {"scale": np.float64, "zero_point": np.int64}
# These quantized modules leave their output's scale and zero point, and PReLU its weight, out of their state dict.
CLASSES_WITHOUT_STATE = ("ELU", "PReLU", "Softmax")
# The tuple that a quantized convolution pickles in place of its attributes.
CONVOLUTION_FIELDS = """in_channels out_channels kernel_size stride padding dilation transposed output_padding groups
padding_mode weight bias scale zero_point training""".split()
CONVOLUTION_STATE_LENGTH = len(CONVOLUTION_FIELDS)
# The attributes that torch itself gives to any module.
BOOKKEEPING = re.compile(
    r"training|qconfig|meta|_(parameters|buffers|modules|backend|non_persistent_buffers_set)|_\w*hook\w*|__\w+__"
)


def module_state(value: Any) -> Entries | tuple[Any, ...] | None:
    """Returns a module's `__dict__`, or the tuple that some quantized modules pickle. Returns None for all else."""
    if not isinstance(value, Record):
        return None
    if value.name == COMPILED and value.args:  # pickled as a call on the module that it wraps
        return {"_modules": {"_orig_mod": value.args[0]}}
    state = value.args[0] if value.name in FX_BUILDERS and value.args else value.state
    if isinstance(state, tuple):
        return state if ".quantized." in value.name or len(state) == CONVOLUTION_STATE_LENGTH else None
    entries = mapping(state)
    return entries if entries and "_modules" in entries else None


def module_records(root: Record) -> Iterator[tuple[str, Record]]:
    """Yields each module of the tree with its path, parents first."""
    budget, max_depth = limits.Budget(limits.VALUES), limits.NESTING.value
    pending = [("", root, 0)]
    while pending:
        path, record, depth = pending.pop()
        if depth > max_depth:
            raise limits.NESTING.error()
        yield path, record
        state = module_state(record)
        children = (mapping(state["_modules"]) or {}) if isinstance(state, dict) else {}
        budget.spend(len(children))
        require(all(isinstance(name, str) for name in children), "a module's name is not a string")
        for name, child in reversed(children.items()):
            if module_state(child) is not None:
                pending.append((path if is_wrapped(record, name) else join(path, name), child, depth + 1))


def is_wrapped(parent: Record, name: str) -> bool:
    """Whether this child is what `torch.compile` or a DataParallel wraps. It then takes its parent's path."""
    return name == "_orig_mod" or (name == "module" and parent.name.endswith("DataParallel"))


def packed_objects(state: Any) -> Entries:
    """Returns the attributes that hold packed params. They are found by type, since FX gives them arbitrary names."""
    attributes = state if isinstance(state, dict) else {}
    return {name: value for name, value in attributes.items() if getattr(value, "name", None) in SCRIPT_OBJECTS}


def is_quantizing_graph(record: Record) -> bool:
    """Whether this is a GraphModule that quantizes by its own code, or through fake quantizers."""
    state = module_state(record)
    if record.name not in FX_BUILDERS or not isinstance(state, dict):
        return False
    code, children = state.get("_code"), (mapping(state["_modules"]) or {}).values()
    has_fake = any(isinstance(child, Record) and child.name.endswith("FakeQuantize") for child in children)
    return has_fake or (isinstance(code, str) and ".quantize_per_" in code)


def flatten_module(root: Record, decoder: Decoder) -> tuple[Entries, dict[str, int], list[str]]:
    """Returns a `Model`'s flat attributes, its module versions, and the attributes that a state dict would lack."""
    attributes: Entries = {}
    unsaved: list[str] = []
    versions: dict[str, int] = {}
    for path, record in module_records(root):
        state = module_state(record)
        with about(layer=layer_name(path)):
            if isinstance(state, dict):
                own = _from_dict(state, path, decoder)
            else:
                own = _from_tuple(decoder.decode(state, path))
        for name, value in own.items():
            is_output = name in OUTPUT_TYPES and isinstance(value, int | float)
            attributes[join(path, name)] = output_array(name, value) if is_output else value
            if isinstance(value, SparseLinear):
                value.dynamic = join(layer_name(path), "scale") not in attributes
        left_out = _unsaved(record, state, own)
        unsaved += [join(path, name) for name in own if name in left_out]
        if isinstance(state, dict) and ".quantized." in record.name and "in_features" in state:
            is_dynamic = ".dynamic." in record.name and reduces_range(state)
            versions[path] = REDUCE_RANGE_VERSION if is_dynamic else LINEAR_VERSION
    return attributes, current_versions(attributes, versions), unsaved


def other_attributes(root: Record, flat: Entries) -> Entries:
    """The attributes that a user gave to the modules, by path, and that are not among the `flat` ones.

    The public attributes of torch's own layers only repeat the arguments with which they were made.
    """
    found: Entries = {}
    for path, record in module_records(root):
        state = module_state(record)
        if not isinstance(state, dict):
            continue
        is_torchs, is_top = record.name.startswith("torch."), not path and bool(mapping(state["_modules"]))
        for name, value in state.items():
            if isinstance(name, str) and not BOOKKEEPING.fullmatch(name) and join(path, name) not in flat:
                is_tensor = isinstance(value, Record) and value.name.startswith(("torch._utils._rebuild", "numpy."))
                if is_tensor or not is_torchs or (is_top and not name.startswith("_")):
                    found[join(path, name)] = value
    return found


def output_array(name: str, value: Any) -> Array:
    """Converts a layer's output `scale` or `zero_point` to the array that its state dict would hold."""
    number = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    is_integer = isinstance(number, int | float) and abs(number) < 2**63 and number == int(number)
    require(is_integer or (name == "scale" and isinstance(number, float)), f"a layer's {name} is not a valid number")
    return np.asarray(value, OUTPUT_TYPES[name])


def reduces_range(attributes: Entries) -> bool:
    """Whether a dynamic linear module with these attributes quantizes its input with `reduce_range`."""
    return (checked(attributes.get("version"), int | None, "a module's version") or 0) >= REDUCE_RANGE_VERSION


def _unsaved(record: Record, state: Any, own: Entries) -> Container[Any]:
    if ".quantized." in record.name and record.name.rpartition(".")[2] in CLASSES_WITHOUT_STATE:
        return own
    names = state.get("_non_persistent_buffers_set") if isinstance(state, dict) else None
    return set(names.args[0]) if isinstance(names, Record) and fits(names.args, tuple[list[str]]) else ()


def _from_dict(state: Entries, path: str, decoder: Decoder) -> Entries:
    own = {**(mapping(state.get("_parameters")) or {}), **(mapping(state.get("_buffers")) or {})}
    own |= packed_objects(state)
    require(all(isinstance(name, str) for name in own), "an attribute's name is not a string")
    if isinstance(state.get("weight"), Record):  # a quantized PReLU keeps its weight as a plain attribute
        own["weight"] = state["weight"]
    if OUTPUT_TYPES.keys() <= state.keys():
        own |= {name: state[name] for name in OUTPUT_TYPES}
    return {name: decoder.decode(value, join(path, name)) for name, value in own.items() if value is not None}


def _from_tuple(state: tuple[Any, ...]) -> Entries:
    if len(state) == CONVOLUTION_STATE_LENGTH:
        _, _, kernel, stride, padding, dilation, transposed, output_padding, groups, mode, weight, bias, *rest = state
        checked((kernel, stride, padding, dilation, output_padding), list[list[int]], states.STATE)
        checked((transposed, mode), tuple[bool, str], states.STATE)
        rank = len(kernel)
        padding = padding if mode == "zeros" else [0] * rank  # other modes pad before the convolution
        output_padding = output_padding if transposed else [0] * rank
        layer = pack_convolution(rank, transposed, weight, bias, stride, padding, output_padding, dilation, groups)
        return {"_packed_params": layer, "scale": rest[0], "zero_point": rest[1]}
    # The rest are the states of LinearPackedParams, dense or sparse.
    match state:
        case (SparseLinear() as packed, *_):
            return {"_packed_params": packed}
        case (weight, bias, height, width, bool(), _):
            return {"_packed_params": states.sparse_linear((weight, bias, (height, width)))}
    return {"_packed_params": states.linear(state[:2])}
