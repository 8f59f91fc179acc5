"""A model's tensors under their names, in torch's own axis order, for any program that reads safetensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qconvert.formats.pickled_module import OUTPUT_TYPES
from qconvert.model import Model, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.model.tree import join, unused_name


def plain_tensors(model: Model, *, dequantize: bool) -> dict[str, Array]:
    """Integers with `NAME_scale` and `NAME_zero_point` beside them, or the floats that they stand for."""
    tensors: dict[str, Array] = {}
    for name, value in _named_values(model):
        if isinstance(value, np.ndarray):
            parts = {"": value.astype(np.float32) if dequantize and value.dtype == np.float16 else value}
        elif dequantize:
            parts = {"": value.dequantize()}
        else:
            parts = {"": value.integers(), "_scale": value.scale, "_zero_point": value.zero_point}
        for suffix, array in parts.items():
            tensors[unused_name(name + suffix, tensors)] = array
    return tensors


def _named_values(model: Model) -> Iterator[tuple[str, Any]]:
    for name, layer in model.layers.items():
        yield join(name, "weight"), layer.weight
        if layer.bias is not None:
            yield join(name, "bias"), layer.bias
    for path, value in model.walk():
        attribute = path.rpartition(".")[2]
        if isinstance(value, np.ndarray | QuantizedArray):
            yield path, value
        elif attribute in OUTPUT_TYPES and isinstance(value, int | float):
            yield path, np.asarray(value, OUTPUT_TYPES[attribute])
