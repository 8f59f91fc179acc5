"""What a real run of the example tells, before anything is traced."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.ports import Axis, Example
from qconvert.model import Convolution, HalfLinear
from qconvert.model.arrays import Array
from qconvert.runtime.calls import Call, Observer
from qconvert.runtime.operators import recurrent, weighted
from qconvert.runtime.tensors import flat_arrays

INT16_MAX = 2**15 - 1


def outputs_of(example: Example, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Array]:
    arguments = example.filled(inputs, example.runner.backend.quantize)
    return [each.copy() for each in flat_arrays(example.runner.interpret(example.method, *arguments, observer))]


@dataclass
class Survey:
    outputs: list[Array] = field(default_factory=list)
    batch_axes: set[Axis] = field(default_factory=set)
    saturating: list[str] = field(default_factory=list)  # the layers whose int8 products can overflow 16 bits


def survey(example: Example) -> Survey:
    found, inputs = Survey(), list(example.inputs.values())
    recurrent_batches = set()

    def observe(call: Call) -> Any:
        if call.operator is recurrent.recur:
            recurrent_batches.add(len(call.args[1][0]))
        if _can_saturate(call) and call.layer not in found.saturating:
            found.saturating.append(call.layer)
        return call()

    found.outputs = outputs_of(example, inputs, observe)
    if not any(each.size for each in found.outputs):
        raise Unsupported(f"{example.method} returns no tensor", "Choose another method with --method.")
    again = outputs_of(example, inputs)
    if len(again) != len(found.outputs) or not all(map(_are_same, again, found.outputs)):
        raise Unsupported(
            f"two calls of {example.method} with the same input differ, so it keeps state or draws random numbers",
            "An export does neither. Pass the state or the noise in as an argument.",
        )
    for name, tensor in example.inputs.items():
        # A recurrent layer's batch is its second axis, unless it was built with batch_first.
        matching = [index for index, size in enumerate(tensor.shape[:2]) if size in recurrent_batches]
        found.batch_axes |= {(name, index) for index in matching or range(min(tensor.ndim, 1))}
    return found


def _are_same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


def _can_saturate(call: Call) -> bool:
    """Whether two neighbouring weights, times the layer's largest input, leave int16."""
    if call.operator in (weighted.static, weighted.static_to_float):
        x, layer = call.args[:2]
        largest = int(x.data.max()) - x.grid.bounds[0] if x.data.numel() else 0
    elif call.operator is weighted.dynamic:
        layer, largest = call.args[1], 127 if call.backend.reduces(any(call.args[2:])) else 255
    elif call.operator is recurrent.recur:
        layer, largest = call.args[2], 127 if call.backend.reduces(call.args[4]) else 255
    else:
        return False
    if isinstance(layer, HalfLinear) or largest * 2 * 128 <= INT16_MAX:
        return False
    # onnxruntime runs transposed and dynamic convolutions in float, and depthwise ones in wider integers.
    if isinstance(layer, Convolution):
        is_depthwise = layer.groups > 1 and layer.groups == layer.in_channels == layer.out_channels
        if layer.transposed or is_depthwise or call.operator is weighted.dynamic:
            return False
    values = layer.weight.values
    rows = np.moveaxis(values, 1, -1).reshape(len(values), -1).astype(np.int16)
    return int(np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(initial=0)) * largest > INT16_MAX
