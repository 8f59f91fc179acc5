"""Lists a model's tensors by name, in torch's own axis order, for any program that reads safetensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qconvert.formats.checkpoint.flat_entries import FlatEntries
from qconvert.formats.checkpoint.pickled_module import OUTPUT_TYPES
from qconvert.formats.containers.files import tensor_name
from qconvert.formats.torchscript.activation_scales import with_activation_scales
from qconvert.model import Model, Origin, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.model.tree import join
from qconvert.script.values import Instance


def plain_tensors(model: Model, *, dequantize: bool) -> dict[str, Array]:
    """Gives each quantized tensor as integers with `NAME_scale` and `NAME_zero_point`, or if `dequantize`, as floats.

    With integers, the result also has each activation scale that the model holds.
    """
    tensors = _stored(_named_values(model), dequantize, {})
    return tensors if dequantize else with_activation_scales(tensors, model)


def with_entries(tensors: dict[str, Array], flat: FlatEntries, *, dequantize: bool) -> dict[str, Array]:
    """Adds a checkpoint's other tensors. One whose name is already in `tensors` is renamed."""
    return _stored(_named_values(Model(Instance("", flat.tensors), Origin("", ""))), dequantize, dict(tensors))


def _stored(named: Iterator[tuple[str, Any]], dequantize: bool, tensors: dict[str, Array]) -> dict[str, Array]:
    for name, value in named:
        if isinstance(value, np.ndarray):
            parts = {"": _storable(value, widen=dequantize)}
        elif dequantize:
            parts = {"": value.dequantize()}
        else:
            parts = {"": value.integers(), "_scale": value.scale, "_zero_point": value.zero_point}
        for suffix, array in parts.items():
            tensors[tensor_name(name + suffix, tensors)] = array
    return tensors


def _storable(array: Array, widen: bool) -> Array:
    if array.dtype == np.complex128:  # safetensors has no such type
        return np.stack([array.real, array.imag], axis=-1)
    return array.astype(np.float32) if widen and "float" in array.dtype.name and array.itemsize < 4 else array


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
            yield path, np.asarray(value, OUTPUT_TYPES[attribute] if isinstance(value, int) else np.float64)
