"""Recovers the state dict that a TorchScript model had before it was scripted or traced."""

import ast
from typing import Any

import numpy as np

from qconvert.errors import Unsupported
from qconvert.formats.checkpoint.pickled_module import CLASSES_WITHOUT_STATE, OUTPUT_TYPES, output_array, reduces_range
from qconvert.formats.checkpoint.state_dict import (
    LINEAR_VERSION,
    PACKED_LINEAR,
    REDUCE_RANGE_VERSION,
    Entries,
    current_versions,
)
from qconvert.messages import listed
from qconvert.migrate.folded import is_folded
from qconvert.model import Convolution, HalfLinear, Layer, Linear, Model, Origin, RecurrentCell
from qconvert.model.arrays import require
from qconvert.model.checks import checked, entry
from qconvert.model.tree import join
from qconvert.script.program import ScriptClass
from qconvert.script.source import operator_name
from qconvert.script.values import Instance, leaves

REMEDY = "Use --to torchscript, or --to plain for the weights alone."
RECURRENT_WEIGHTS = "_all_weight_values"
# A dynamic layer saves this scale and zero point, and never uses them.
DEFAULT_QPARAMS = {"scale": 1.0, "zero_point": 0}


def flatten_program(model: Model) -> Model:
    assert model.program
    if is_folded(model):
        raise Unsupported("its layers were found in a graph, and belong to no module that could load them", REMEDY)
    if "training" not in model.root.attributes or any(isinstance(value, Layer) for value in leaves(model.constants)):
        raise Unsupported("the model was frozen, so the names of its modules and tensors are missing", REMEDY)
    attributes: Entries = {}
    versions: dict[str, int] = {}
    missing_qparams: list[str] = []
    for path, module in model.walk():
        if not isinstance(module, Instance) or RECURRENT_WEIGHTS in path.split("."):
            continue
        own, version, lacks_qparams = module_entries(module, model.program.class_named(module.class_name))
        attributes |= {join(path, name): value for name, value in own.items()}
        versions |= {} if version is None else {path: version}
        missing_qparams += [path] * lacks_qparams
    if missing_qparams:
        names = listed(missing_qparams, 1)
        raise Unsupported(f"the scale and zero point of {names} are missing: tracing left them out", REMEDY)
    return Model(Instance("", attributes), Origin("", ""), versions=current_versions(attributes, versions))


def module_entries(module: Instance, declared: ScriptClass) -> tuple[Entries, int | None, bool]:
    """Returns a module's own entries, its version if that matters, and whether its output qparams are missing."""
    own, lacks_qparams = _weights(module, declared), False
    if _has_output_scale(module, declared) and not OUTPUT_TYPES.keys() <= own.keys():
        output = _output_qparams(module, declared)
        lacks_qparams = not output
        own |= {name: output_array(name, value) for name, value in output.items()}
    if not _is_linear(module):
        return own, None, lacks_qparams
    return own, REDUCE_RANGE_VERSION if _reduces_range(module, declared) else LINEAR_VERSION, lacks_qparams


def _weights(module: Instance, declared: ScriptClass) -> Entries:
    saved = {*declared.listed("__parameters__"), *declared.listed("__buffers__")}
    has_buffer_list = "__buffers__" in declared.constants  # before 1.6, a buffer looks like any other tensor
    own: Entries = {}
    for name, value in module.attributes.items():
        if name == RECURRENT_WEIGHTS:
            own |= {f"{name}.{index}.param": cell for index, cell in enumerate(_cells(value))}
        elif name == "_packed_params" and isinstance(value, Linear) and "in_features" in module.attributes:
            own[PACKED_LINEAR] = value  # torch 1.3 had no LinearPackedParams submodule
        elif isinstance(value, Layer) or (isinstance(value, np.ndarray) and (name in saved or not has_buffer_list)):
            own[name] = value
    return own


def _cells(weights: Any) -> list[RecurrentCell]:
    """Returns an LSTM's or GRU's cells. Torch 1.5 and earlier stored alternating ih and hh linear layers instead."""
    if isinstance(weights, Instance):
        holders = (child for child in weights.attributes.values() if isinstance(child, Instance))
        weights = [entry(holder.attributes, "param") for holder in holders]
    if all(isinstance(weight, RecurrentCell) for weight in checked(weights, list[Any], RECURRENT_WEIGHTS)):
        return list(weights)
    require(len(weights) % 2 == 0, f"it is damaged: {RECURRENT_WEIGHTS} does not hold pairs of weights")
    return [RecurrentCell(ih, hh, reduce_range=False) for ih, hh in zip(weights[::2], weights[1::2], strict=True)]


def _is_linear(module: Instance) -> bool:
    packed = module.attributes.get("_packed_params")
    if isinstance(packed, Instance):
        return isinstance(packed.attributes.get("_packed_params"), Linear | HalfLinear)
    return isinstance(packed, Linear) and "in_features" in module.attributes


def _has_output_scale(module: Instance, declared: ScriptClass) -> bool:
    """Whether the module's class saves an output scale and zero point in its state dict."""
    if _is_linear(module) or isinstance(module.attributes.get("_packed_params"), Convolution):
        return True
    if ".quantized." not in declared.name or declared.node.name in CLASSES_WITHOUT_STATE:
        return False
    is_static_sparse = any(operator_name(call) == "sparse::qlinear" for call in _quantized_calls(declared))
    return is_static_sparse or declared.node.name == "QFunctional" or OUTPUT_TYPES.keys() <= module.attributes.keys()


def _output_qparams(module: Instance, declared: ScriptClass) -> dict[str, Any]:
    """Returns the output scale and zero point, from the attributes or else from a traced call's literals."""
    if OUTPUT_TYPES.keys() <= module.attributes.keys():
        return {name: entry(module.attributes, name, int | float | np.ndarray) for name in OUTPUT_TYPES}
    calls = [call for call in _quantized_calls(declared) if "pack" not in str(operator_name(call))]
    if any("dynamic" in str(operator_name(call)) for call in calls):
        return DEFAULT_QPARAMS
    pairs = {tuple(getattr(argument, "value", None) for argument in call.args[-2:]) for call in calls}
    match list(pairs):
        case [(float(scale), int(zero_point))] if abs(zero_point) < 2**63:
            return {"scale": scale, "zero_point": zero_point}
    return {}


def _reduces_range(module: Instance, declared: ScriptClass) -> bool:
    if "version" in module.attributes:
        return reduces_range(module.attributes)
    calls = (call for call in _quantized_calls(declared) if str(operator_name(call)).endswith("_dynamic"))
    return any(getattr(call.args[-1], "value", None) is True for call in calls if call.args)


def _quantized_calls(declared: ScriptClass) -> list[ast.Call]:
    calls = (node for node in ast.walk(declared.node) if isinstance(node, ast.Call))
    return [call for call in calls if str(operator_name(call)).startswith(("quantized::", "sparse::"))]
