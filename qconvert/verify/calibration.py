"""Finds a model, or a layer, that was converted before its observers saw any data.

Such an observer gives the scale 1, so every activation is rounded to a whole number. Each kernel is still right, and
no oracle notices.
"""

import re
from typing import Any

import numpy as np

from qconvert.frontends.torchscript.calls import literal_qparams
from qconvert.model import Convolution, Linear, Model
from qconvert.script.program import Program
from qconvert.script.source import operator_name
from qconvert.verify.oracles.answer import Answer
from qconvert.verify.seeded import output_qparams

UNCALIBRATED_SCALE = 1.0
STATIC_LAYER = re.compile(r"quantized::(conv(_transpose)?\dd|linear)(_add)?(_relu|_leaky_relu|_tanh)?")
FX_INPUT_SCALE = re.compile(r"input_scale_\d+$")
REMEDY = "Run the prepared model on real data before convert(), so that it reaches every layer"
NEVER_CALIBRATED = f"the model was never calibrated: the output scale of every layer is 1. {REMEDY}"
LAYER_NOT_CALIBRATED = f"it was never calibrated: its output scale is 1. {REMEDY}"


def has_quantizer(model: Model) -> bool:
    """Whether the model quantizes its input. If not, it is part of a model, or a layer with a scale set by hand."""
    if model.program:
        return "aten::quantize_per_tensor" in model.program.operators
    return bool(_quantizer_scales(model))


def was_never_calibrated(model: Model) -> bool:
    qparams = output_qparams(model)
    weighted = [name for name, layer in model.layers.items() if isinstance(layer, Convolution | Linear)]
    scales = [qparams[name][0] for name in weighted if name in qparams]
    # A dynamic layer saves the scale 1 too. Layers are static if the program calls them so, or a quantizer has it too.
    if model.program:
        is_static = any(map(STATIC_LAYER.fullmatch, model.program.operators))
        scales += _scales_in_code(model.program)
    else:
        is_static = UNCALIBRATED_SCALE in _quantizer_scales(model)
    return is_static and has_quantizer(model) and set(scales) == {UNCALIBRATED_SCALE}


def is_uncalibrated(operator: str, args: dict[str, Any], answer: Answer) -> bool:
    """Whether a node rounds fractions at an output scale of 1. A quantizer may rightly have that scale, for pixels."""
    return operator != "quantize" and args.get("scale") == UNCALIBRATED_SCALE and bool((answer.real % 1).any())


def _scales_in_code(program: Program) -> list[float]:
    """The layers' output scales that tracing or freezing wrote into the code."""
    calls = (call for source in program.sources.values() for call in source.calls)
    of_layers = [literal_qparams(call) for call in calls if STATIC_LAYER.fullmatch(operator_name(call) or "")]
    return [scale for scale, _ in filter(None, of_layers)]


def _quantizer_scales(model: Model) -> list[float]:
    """The scales in a state dict that belong to no layer with weights."""
    of_modules = [scale for name, (scale, _) in output_qparams(model).items() if name not in model.layers]
    of_fx = [np.asarray(value) for path, value in model.walk() if FX_INPUT_SCALE.search(path)]
    return of_modules + [each.item() for each in of_fx if each.size == 1]
