"""Seeded random inputs for single layers, for when the user gives no input or it does not reach a layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.backends import Backend
from qconvert.ir.ops import op_def
from qconvert.model import (
    Convolution,
    Embedding,
    FloatInputLinear,
    Geometry,
    HalfLinear,
    Layer,
    Linear,
    Model,
    RecurrentCell,
)
from qconvert.model.arrays import Array
from qconvert.model.own_operators import own_calls
from qconvert.model.tree import join
from qconvert.runtime.operators.embedding import embedding
from qconvert.runtime.operators.weighted import conv, conv_dynamic, linear, linear_dynamic
from qconvert.runtime.registry import OPERATORS
from qconvert.tensors import QTensor, from_array

ZERO_POINT = 119  # odd and off-centre, so that a kernel that ignores it or assumes 128 is caught
RANDOM_ITEMS, MOST_ROWS = 3, 4096
INPUT_SPREAD, OUTPUT_SPREAD = 74, 40  # standard deviations: of uniform bytes, and the aim for the output bytes
UNUSED_QPARAMS = (1.0, 0)  # the placeholder scale and zero point that a dynamic layer saves


class SeededInputs:
    def __init__(self, model: Model, backend: Backend) -> None:
        self.backend, self.all_qparams = backend, output_qparams(model)
        cells = [value for _, value in model.walk() if isinstance(value, RecurrentCell)]
        self._reduce_range: dict[Layer, bool] = {
            layer: cell.reduce_range for cell in cells for layer in (cell.ih, cell.hh)
        }
        # The layers that are known to take floats through an operator that torch does not have.
        self._own_operators: dict[Layer, str] = {
            each.layer: each.operator for each in own_calls(model) if op_def(each.operator).takes_floats
        }
        self._own_operators |= {
            layer: "linear_torchao_dynamic" if layer.quantizer else "linear_weight_only"
            for layer in model.layers.values()
            if isinstance(layer, FloatInputLinear)
        }
        # A program's operators show whether its linear layers are dynamic. If not, each layer's saved qparams do.
        operators = [name for name in (model.program.operators if model.program else ()) if "pack" not in name]
        self._program_modes = {
            "dynamic" in name for name in operators if name.startswith(("quantized::linear", "sparse::"))
        }

    def calls(self, name: str, layer: Layer) -> Iterator[tuple[Any, ...]]:
        """The calls that exercise this layer, each as an operator followed by its arguments."""
        random = np.random.default_rng(0)
        static, dynamic = (conv, conv_dynamic) if isinstance(layer, Convolution) else (linear, linear_dynamic)
        if isinstance(layer, Embedding):
            rows = layer.weight.shape[0]
            indices = np.unique(np.linspace(0, rows - 1, min(rows, MOST_ROWS)).round().astype(np.int64))
            yield (embedding, layer, from_array(random.permutation(indices), self.backend.device))
            return
        layer = with_geometry(layer) if isinstance(layer, Convolution) else layer
        x = from_array(_bytes(_input_shape(layer), random), self.backend.device)
        if layer in self._own_operators:
            yield (OPERATORS[self._own_operators[layer]], (x.float() - ZERO_POINT) / 64, layer)
            return
        for is_dynamic in self.dynamic_modes(name, layer):
            if is_dynamic:
                yield (dynamic, (x.float() - ZERO_POINT) / 64, layer, self._reduce_range.get(layer, True))
            else:
                input_scale, *qparams = _scales(layer, self.all_qparams.get(name))
                yield (static, QTensor(x, input_scale, ZERO_POINT), layer, *qparams)

    def dynamic_modes(self, name: str, layer: Layer) -> list[bool]:
        """[True] for a dynamic layer, [False] for a static one, and both if the file does not say."""
        if layer in self._own_operators:
            return [True]
        if isinstance(layer, Convolution):
            return [False]
        if isinstance(layer, HalfLinear) or layer in self._reduce_range:
            return [True]
        if (is_dynamic := getattr(layer, "dynamic", None)) is not None:
            return [is_dynamic]
        if len(self._program_modes) == 1:
            return list(self._program_modes)
        return [self.all_qparams[name] == UNUSED_QPARAMS] if name in self.all_qparams else [False, True]


def output_qparams(model: Model) -> dict[str, tuple[float, int]]:
    """The scale and zero point of each module that keeps one."""
    numbers = {
        path: np.asarray(value).item()
        for path, value in model.walk()
        if isinstance(value, int | float | np.ndarray) and np.size(value) == 1
    }
    owners = [path.rpartition(".")[0] for path in numbers if path.rpartition(".")[2] == "scale"]
    all_qparams = {
        owner: (numbers[join(owner, "scale")], numbers.get(join(owner, "zero_point"), -1)) for owner in owners
    }
    return {
        owner: (scale, int(zero_point))
        for owner, (scale, zero_point) in all_qparams.items()
        if isinstance(scale, float) and scale > 0 and zero_point in range(256)
    }


def with_geometry(layer: Convolution) -> Convolution:
    """A state dict's convolution gets stride 1. Only its bias or its scales can show that it is transposed."""
    if layer.geometry:
        return layer
    first, second = layer.weight.shape[:2]
    outputs = len(layer.bias) if layer.bias is not None else second if layer.weight.axis == 1 else first
    if outputs == first and layer.weight.axis != 1:
        return replace(layer, geometry=Geometry.plain(layer.rank))
    return replace(layer, geometry=replace(Geometry.plain(layer.rank), transposed=True, groups=outputs // second))


def _input_shape(layer: Layer) -> tuple[int, ...]:
    """The shape without the batch axis. A convolution gets at least two windows per axis, and more on later axes."""
    if not isinstance(layer, Convolution) or layer.geometry is None:
        return (layer.weight.shape[1],)
    geometry = layer.geometry
    size, largest = [], 8 * max(layer.in_channels, layer.out_channels)
    for axis, (length, stride, dilation, padding) in enumerate(
        zip(layer.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
    ):
        reach = dilation * (length - 1) + 1
        size.append((3 + 2 * padding // stride if layer.transposed else reach + stride) + axis)
        largest *= size[-1] * stride + 2 * reach if layer.transposed else size[-1] + 2 * padding
    limits.VIEW_BYTES.check(largest)  # a malformed geometry could ask for any amount of memory
    return (layer.in_channels, *size)


def _bytes(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """A batch of random items, then all 255, all 0, and a mix of the two."""
    extremes = [np.full(shape, 255), np.zeros(shape), 255 * random.integers(2, size=shape)]
    return np.stack([*random.integers(256, size=(RANDOM_ITEMS, *shape)), *extremes]).astype(np.uint8)


def _scales(layer: Any, qparams: tuple[float, int] | None) -> tuple[float, float, int]:
    """An input scale at which the outputs fill their range with little clipping, and the output's qparams."""
    weight = layer.weight.dequantize()
    outputs = layer.out_channels if isinstance(layer, Convolution | Linear) else len(weight)
    gain = INPUT_SPREAD * (float(np.linalg.norm(weight.astype(np.float64))) / outputs**0.5 or 1.0)
    if qparams is None:
        bias = 0.0 if layer.bias is None else float(np.abs(layer.bias).max())
        qparams = _usable(max(gain / 64 / OUTPUT_SPREAD, bias / 64)), 128
    return _usable(OUTPUT_SPREAD * qparams[0] / gain), *qparams


def _usable(scale: float) -> float:
    return float(np.float32(min(max(scale, 1e-12), 1e12)))
