"""Adds the static layers' integer constants to `unpack --to plain`, and says which are missing and how to get them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.cli import terminal
from qconvert.cli.options import SharedOptions
from qconvert.errors import BadInput, QconvertError, Unsupported
from qconvert.folding.inliner import NotStraight
from qconvert.formats.integer_layers import with_integer_layers
from qconvert.formats.torchscript.input_scales import WITH_QUANTIZED_INPUT, calls_in_code
from qconvert.messages import counted, listed
from qconvert.model import Model
from qconvert.model.arrays import Array
from qconvert.model.static_calls import StaticCalls

GIVE_INPUT = "Give an example with --input or --shape, so that the model is run."
GIVE_CLASS = "Give its float class with --model PKG:NAME."
EXPORT = "An export to .tflite or .onnx rescales such weights."


def with_integer_constants(
    tensors: dict[str, Array], model: Model, shared: SharedOptions
) -> tuple[dict[str, Array], str]:
    """Also returns the words that count them."""

    def warn(layers: str, cause: str, remedy: str) -> None:
        terminal.show_warning(f"{model.path}: no integer constants for {layers}: {cause}. {remedy}".rstrip())

    if not (shared.has_input or _has_static_layers(model, tensors)):
        return tensors, ""
    try:
        calls = _static_calls(model, shared)
    except QconvertError as error:
        if shared.has_input:
            raise
        warn("its static layers", error.cause, error.remedy)
        return tensors, ""
    done, by_cause = with_integer_layers(tensors, calls.known), defaultdict[str, list[str]](list)
    for name, cause in calls.unknown.items():
        by_cause[cause].append(name)
    for cause, names in by_cause.items():
        warn(listed(names), cause, "" if shared.has_input else GIVE_INPUT)
    for cause, names in done.unfit.items():
        warn(listed(names), cause, EXPORT * ("int32" in cause))
    return done.tensors, f", with the integer constants of {counted(done.layers, 'static layer')}" * bool(done.layers)


def _has_static_layers(model: Model, tensors: dict[str, Array]) -> bool:
    """In a state dict, a dynamic layer has an output scale too, but that is always 1."""
    if model.program:
        return not model.program.operators.isdisjoint(WITH_QUANTIZED_INPUT)
    scales = (tensors.get("scale".join(key.rsplit("zero_point", 1))) for key in tensors if "zero_point" in key)
    weights = {id(array) for key, array in tensors.items() if key.endswith("weight_scale")}
    return bool(model.layers) and any(x is not None and id(x) not in weights and np.any(x != 1) for x in scales)


def _static_calls(model: Model, shared: SharedOptions) -> StaticCalls:
    if model.program and not shared.has_input:
        try:
            return calls_in_code(model)
        except NotStraight as error:
            raise Unsupported("their input scales cannot be read from its code alone", GIVE_INPUT) from error
    if not (model.program or shared.architecture):
        raise Unsupported("it has no code that says which layer feeds which", GIVE_CLASS)
    from qconvert.cli import opening  # only now, since it imports torch
    from qconvert.frontends.static_calls import calls_on

    compiled = opening.compiled_model(model, replace(shared, backend="exact"), is_one_of_several=True)
    values = (shared if shared.has_input else replace(shared, shapes=_likely_shapes(model, shared))).given_inputs()
    try:
        return calls_on(compiled, opening.binder(compiled, "forward")(values), model.layers)
    except BadInput as error:
        error.remedy = error.remedy if shared.has_input else GIVE_INPUT
        raise


def _likely_shapes(model: Model, shared: SharedOptions) -> list[Any]:
    from qconvert.float_weights.probe import Probe
    from qconvert.frontends.eager import import_architecture

    if not (shapes := Probe(import_architecture(str(shared.architecture), model), {}).shapes[:1]):
        raise Unsupported("its class takes none of the usual inputs", GIVE_INPUT)
    return shapes
