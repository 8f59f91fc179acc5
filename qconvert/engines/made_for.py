"""Guesses whether a model was made for qnnpack, since no file names its engine."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from qconvert.model import Convolution, FloatInputLinear, Layer, Linear, Model
from qconvert.model.tree import FOLDED
from qconvert.script.source import operator_name

# With reduce_range a zero point is at most 127. Symmetric observers and tanh give 128 on any engine.
LARGEST_X86_ZERO_POINT = 128
# An activation's zero point in a module, or in a graph of FX.
ZERO_POINT = re.compile(r"(^|\.)zero_point$|_zero_point_\d+$")
# Where the zero point stands among an operator's arguments, for traced and frozen code.
ZERO_POINT_ARGUMENTS = {
    re.compile(r"aten::quantize_per_tensor"): 2,
    re.compile(r"quantized::(conv(_transpose)?\dd|linear|add|mul|cat)(_relu)?"): 3,
}


def is_made_for_qnnpack(model: Model, layers: dict[str, Layer]) -> bool:
    """Returns False if a model made for an x86 engine could look the same."""
    dense = [layer for layer in layers.values() if isinstance(layer, Convolution | Linear)]
    # Folded and torchao models never ran on an engine's kernels.
    if not dense or FOLDED in model.origin.upgrades or any(isinstance(layer, FloatInputLinear) for layer in dense):
        return False
    if model.origin.container == "mobile archive" or model.root.attributes.get("mobile_optimized") is True:
        return True
    zero_points = list(_zero_points(model))
    if min(zero_points, default=0) < 0:  # only qnnpack takes qint8 activations
        return True
    # onednn's qconfig uses the full range too, but with a scale for each channel.
    return max(zero_points, default=0) > LARGEST_X86_ZERO_POINT and all(layer.weight.axis is None for layer in dense)


def _zero_points(model: Model) -> Iterator[int]:
    for path, value in model.walk():
        is_integer = type(value) is int or (isinstance(value, np.ndarray) and value.dtype.kind == "i")
        if is_integer and ZERO_POINT.search(path) and np.size(value) == 1:
            yield np.asarray(value).item()
    calls = (call for source in model.program.sources.values() for call in source.calls) if model.program else ()
    for call in calls:
        name = operator_name(call) or ""
        for operator, position in ZERO_POINT_ARGUMENTS.items():
            if operator.fullmatch(name) and position < len(call.args):
                with suppress(ValueError, TypeError):  # a variable
                    if type(literal := ast.literal_eval(call.args[position])) is int:
                        yield literal
