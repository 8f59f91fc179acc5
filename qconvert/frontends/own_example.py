"""An input for a model that is given none: the example in its file, or seeded values of a shape that it takes."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
from torch import Tensor

from qconvert import limits
from qconvert.errors import BadInput
from qconvert.formats.inputs import seeded_inputs
from qconvert.frontends.input_scale import quantized_if_needed
from qconvert.model import Model
from qconvert.model.arrays import TensorSpec
from qconvert.model.tree import layer_name
from qconvert.runtime import CompiledModel
from qconvert.runtime.dispatcher import ExecutedNode, WatchedDispatcher
from qconvert.runtime.submodules import is_within
from qconvert.script.values import Instance, leaves
from qconvert.shapes import ExampleCall, InputSignature
from qconvert.shapes.example import GUESSES, SHAPE_DTYPES, map_inputs, named_inputs
from qconvert.shapes.first_layer import TOKENS, first_layer_guesses
from qconvert.tensors import tensors_in

MOST_OF_PROGRAM = 20  # guesses to try
MOST_VALUES, FEW_SAMPLES = 2**20, 2  # a trace may have been made on a whole batch of training
SEEDED_DTYPES = (*SHAPE_DTYPES, "float64", "bfloat16", "int16", "int8")
TOKEN_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")  # as transformers names them


class _FoundNaN(Exception):
    pass


def _refuse_nan(node: ExecutedNode) -> None:
    """A quantized operator cannot be checked on NaN. A float operator may mask it."""
    floats = [x for x in leaves(node.args) if isinstance(x, Tensor) and x.is_floating_point()]
    if not node.op.startswith("aten") and any(x.isnan().any() for x in floats):
        raise _FoundNaN


class ExampleSearch:
    def __init__(self, model: Model, compiled: CompiledModel, method: str) -> None:
        self._model, self._compiled, self._method = model, compiled, method
        self._module, self._parameters = compiled.source.root_name, list(compiled.parameters(method))

    def find(self) -> ExampleCall | None:
        """The first example on which the model runs. Its arguments hold arrays."""
        return next(filter(None, map(self._accepted, self._candidates())), None)

    def _candidates(self) -> Iterator[ExampleCall]:
        values = [(path, value) for path, value in self._model.walk() if is_within(layer_name(path), self._module)]
        if self._compiled.source.can_be_replayed:
            module = next(value for _, value in values if isinstance(value, Instance))
            for example in islice(InputSignature(self._model, self._method, module).examples(), MOST_OF_PROGRAM):
                values_in_all = sum(math.prod(filter(None, each.shape or ())) for each in example.inputs)
                if values_in_all > MOST_VALUES and example.batch_axes:
                    yield example.resized(example.batch_axes, partial(min, FEW_SAMPLES))
                yield example
            return
        # The code of a float class cannot be followed without running it.
        for count in (2, 3) if TOKEN_INPUTS[0] in self._parameters else ():
            names = [name for name in TOKEN_INPUTS[:count] if name in self._parameters]
            lengths = frozenset((name, 1) for name in names)
            yield ExampleCall(dict.fromkeys(names, TensorSpec("int64", (1, TOKENS))), GUESSES[-1:], False, lengths)
        for name in self._parameters[:1]:
            for (shape, dtype), open_axes in first_layer_guesses(values):
                axes = frozenset((name, index) for index in open_axes)
                yield ExampleCall({name: TensorSpec(dtype, shape)}, GUESSES[: 3 if axes else 2], False, axes)

    def _accepted(self, example: ExampleCall) -> ExampleCall | None:
        if not (filled := self._tried(example)) or example.is_sure or not example.open_axes:
            return filled
        doubled = example.resized(example.open_axes, lambda size: 2 * size)
        return replace(filled, arbitrary_axes=example.open_axes) if self._tried(doubled) else filled

    def _tried(self, example: ExampleCall) -> ExampleCall | None:
        """Nothing gives the scale of a quantized input, unless it is a submodule's."""
        types = {name: each for name, each in named_inputs(example.arguments) if isinstance(each, TensorSpec)}
        as_floats = ("quint8", "qint8") if self._module else ()
        shapes = [(each.sizes, "float32" if each.dtype in as_floats else str(each.dtype)) for each in types.values()]
        is_too_large = sum(4 * math.prod(sizes) for sizes, _ in shapes) > limits.VIEW_BYTES.value
        if is_too_large or any(dtype not in SEEDED_DTYPES for _, dtype in shapes):
            return None
        values = dict(zip(types, seeded_inputs(shapes).values(), strict=True))
        fractions = {name: abs(np.tanh(x / 2)) if x.dtype.kind == "f" else x for name, x in values.items()}
        for each in values, fractions:  # the model may take a logarithm or a root
            filled = replace(example, arguments=map_inputs(each.get, example.arguments), has_stored_values=not types)
            with suppress(_FoundNaN):
                return filled if self._runs(filled) else None
        return None

    @cached_property
    def _copy(self) -> CompiledModel:
        """A call may change the model's state."""
        return self._compiled.copy()

    def _runs(self, example: ExampleCall) -> bool:
        """A guess has one sample, and must give one result. On too large an image, `view(-1, N)` makes several."""
        try:
            with warnings.catch_warnings(action="ignore"):
                given = deepcopy(example.call(self._parameters))
                given = quantized_if_needed(self._compiled, self._method, given)[0] if self._module else given
                call = self._copy.prepare(self._method, *given)
                results = tensors_in(self._copy.interpret(call, partial(WatchedDispatcher, watch=_refuse_nan)))
        except BadInput:
            return False
        shape = results[0].shape if results else ()
        return example.is_sure or len(shape) < 2 or 1 in shape[: min(len(shape) - 1, 2)]  # time may come first
