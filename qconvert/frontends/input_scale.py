"""Quantizes the floats that are given to a submodule, where the whole model hands it a quantized tensor.

No file says at which scale a submodule's input arrives. So the whole model is called, to see what enters it.
"""

import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from qconvert.errors import BadInput, QconvertError, about
from qconvert.formats.inputs import seeded_inputs
from qconvert.runtime import CompiledModel, QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.inference import call_for_inference
from qconvert.runtime.registry import Operator
from qconvert.runtime.submodules import is_within
from qconvert.script.values import leaves, map_leaves
from qconvert.shapes.first_layer import first_layer_inputs
from qconvert.tensors import QParams, tensors_in

Arguments = tuple[list[Any], dict[str, Any]]
ANY_QPARAMS = QParams(1 / 32, 128)


def quantized_if_needed(model: CompiledModel, method: str, given: Arguments) -> tuple[Arguments, QParams | None]:
    """The arguments for the submodule that is `model`'s root, and the qparams if its floats had to be quantized."""
    floats = list(filter(_is_float_array, leaves(given)))
    if not floats:
        return given, None
    on_floats = _Trial(model)
    runs = on_floats.succeeds(method, given)
    if runs and not on_floats.fallbacks:
        return given, None
    alone = _Trial(model)
    takes_quantized = alone.succeeds(method, with_floats_quantized(model, given, ANY_QPARAMS))
    # A layer shared with another module may have that module's name. Its result would be mistaken for the input.
    entering, falls_back = _entering(model, floats[0].shape)
    if len(floats) == 1 and not alone.went_outside and len(entering) == 1:
        return with_floats_quantized(model, given, qparams := entering.pop()), qparams
    if runs and not entering and (falls_back or on_floats.has_quantized):
        return given, None  # it gets floats in the whole model too
    if not takes_quantized:
        return given, None  # something else is wrong, which the call itself will report
    with about(file=model.path):
        raise BadInput(
            f"the submodule {model.source.root_name} takes quantized input, and the scale for these floats is unknown",
            "Choose a submodule that also holds the quantizer before it. Or give quantized tensors in a .pt "
            "file: `qconvert inspect --graph` on the whole model shows their scales and zero points.",
        )


class _Trial(Dispatcher):
    """One call of a copy of the submodule, or of the whole model. It notes what crosses into the submodule."""

    def __init__(self, model: CompiledModel, is_whole: bool = False) -> None:
        self.model, self.module = model.copy(), model.source.root_name
        if is_whole:
            self.model.source.select("")
            self.model.move_to("cpu")
        super().__init__(self.model.backend, self.model.names)
        self.went_outside = self.has_quantized = False
        self.entering: set[QParams] = set()
        self._made_outside: WeakSet[QTensor] = WeakSet()

    def succeeds(self, method: str, given: Arguments) -> bool:
        with suppress(QconvertError), warnings.catch_warnings(action="ignore"):
            call = self.model.prepare(method, *deepcopy(given))
            call_for_inference(self.model.device, self.model.source.run, self, call)
            return True
        return False

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_quantized |= operator.name == "quantize" and not self.fallbacks
        if is_within(self.layer_of(args), self.module):  # noted first, since the operator may fail on a guessed shape
            self.entering |= {x.qparams for x in _quantized_in((args, kwargs)) if x in self._made_outside}
            return super().apply(operator, args, kwargs)
        self.went_outside = True
        result = super().apply(operator, args, kwargs)
        self._made_outside.update(_quantized_in(result))
        return result


def _entering(model: CompiledModel, given_shape: tuple[int, ...]) -> tuple[set[QParams], bool]:
    """The qparams that enter the submodule when the whole model runs on two ranges, and whether that falls back."""
    falls_back, guesses = False, first_layer_inputs(((name, value) for value, name in model.source.named), sizes=1)
    for shape in (given_shape, *(shape for shape, dtype in guesses if dtype == "float32")):
        (x,), found = seeded_inputs([(shape, "float32")]).values(), set[QParams]()
        for values in (x, 3 * x + 1):
            whole = _Trial(model, is_whole=True)
            whole.succeeds("forward", ([values], {}))  # the shape is a guess, so it may fail after the submodule
            found |= whole.entering
            falls_back |= bool(whole.fallbacks)
        if found:
            return found, falls_back
    return set(), falls_back


def with_floats_quantized(model: CompiledModel, given: Arguments, qparams: QParams) -> Arguments:
    def quantize(leaf: Any) -> Any:
        if not _is_float_array(leaf):
            return leaf
        return model.backend.quantize(torch.tensor(leaf, dtype=torch.float32, device=model.device), qparams)

    return map_leaves(quantize, given)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0


def _quantized_in(value: Any) -> list[QTensor]:
    return [x for x in tensors_in(value) if isinstance(x, QTensor)]
