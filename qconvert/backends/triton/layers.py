"""Packs a convolution or linear layer for its kernel, works out the constants of its epilogue, and launches it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.fused import Bounds
from qconvert.backends.int_gemm import centred_weight
from qconvert.backends.native.programs.values import round_up
from qconvert.backends.triton import layer_kernels, strides, tiles
from qconvert.backends.triton.formulas import Binary, Quantizing
from qconvert.backends.triton.launch import compile_ahead, encoded, index_type, launch
from qconvert.backends.triton.layer_kernels import Dimensions, Epilogue
from qconvert.backends.triton.tiles import VECTOR_BYTES, Tile
from qconvert.backends.windows import Window
from qconvert.engines.base import Dense, Rounding
from qconvert.engines.cuda import plain_weight
from qconvert.model import Convolution
from qconvert.model.layers import per_output_channel
from qconvert.tensors import QParams, from_array

CPU = torch.device("cpu")
SMALLEST_DEPTH = 32  # of the tensor cores' int8 product
PADDING_BYTES = layer_kernels.PADDING_ROWS.value * layer_kernels.PADDING_COLUMNS.value
SMALLEST_LOAD = 4  # bytes that go straight to shared memory
LARGEST_PRODUCT = 255 * 255  # of an input and a weight, each less its zero point
VARIED = {"x", "residual", "result", "dynamic_qparams", "FORMULA", "RESIDUAL_FORMULA"}  # may differ for one layer


class Finish(NamedTuple):
    """How a layer's sums become its result: the constants, and the names of the formulas."""

    epilogue: Epilogue
    formula: str
    residual_formula: str | None = None

    def with_residual(self, constants: Binary, formula: str) -> "Finish":
        return Finish(self.epilogue._replace(with_residual=constants), self.formula, formula)


class LayerInput(NamedTuple):
    """A layer's input, as its kernel takes it."""

    integers: Tensor  # with the channels on the last axis
    padding: Tensor | None  # `PADDING_BYTES` of its zero point, held as `integers` are
    zero_point: int
    dynamic_qparams: Tensor | None = None  # if so, they take the place of `zero_point`


def _padded(channels: int, multiple: int) -> int:
    """Rounds `channels` up to a multiple, or to a power of two if that is smaller."""
    return max(min(triton.next_power_of_2(channels), round_up(channels, multiple)), SMALLEST_LOAD)


class PackedLayer:
    def __init__(self, layer: Dense, device: torch.device) -> None:
        self.device, self.channels = device, rounding.Channels.of(layer, CPU)
        self.window = Window.of(layer) if isinstance(layer, Convolution) else None
        centred = centred_weight(layer)
        self.groups, self.outputs, self.inputs, *kernel = centred.shape
        self.in_channels, self.out_channels, self.taps = layer.in_channels, layer.out_channels, math.prod(kernel)
        self.weight_sums = from_array(centred.reshape(self.out_channels, -1).sum(1, dtype=np.int32), device)
        self.is_depthwise = self.groups > 1 and self.inputs == 1
        self._compiled: set[Any] = set()
        if self.is_depthwise:
            self.weight = from_array(np.ascontiguousarray(centred.reshape(self.out_channels, -1).T), device)
            return
        zero_point = per_output_channel(layer)[1]
        self.weight_zero_point = from_array(zero_point.astype(np.int32), device) if zero_point.any() else None
        # Each tap's channels are padded to whole turns, or to a whole fraction of one. The padding is the zero point,
        # so whatever the input holds there adds nothing.
        self.loaded_inputs = self.inputs if self.inputs % SMALLEST_LOAD == 0 else _padded(self.inputs, VECTOR_BYTES)
        self.padded_inputs = _padded(self.inputs, SMALLEST_DEPTH)
        padded_taps = round_up(self.taps, max(SMALLEST_DEPTH // self.padded_inputs, 1))
        weight = np.empty((self.out_channels, padded_taps, self.padded_inputs), np.int8)
        weight[...] = zero_point[:, None, None]
        by_tap = plain_weight(layer).reshape(self.out_channels, self.inputs, self.taps).swapaxes(1, 2)
        weight[:, : self.taps, : self.inputs] = by_tap
        self.weight = from_array(weight.reshape(self.out_channels, -1), device)

    def requantizing(self, source: QParams, target: QParams, bounds: Bounds, rule: Rounding) -> Finish:
        multiplier, bias, bias_factor, input_scale = rounding.SCALINGS[rule](self.channels, source, target)
        if rule == "qnnpack" and bias.abs().max() + LARGEST_PRODUCT * self.inputs * self.taps < 2**31:
            bias = bias.int()  # most GPUs add float64 very slowly
        factor = 1.0 if bias_factor is None else bias_factor[0].item()
        epilogue = self._epilogue(multiplier, bias, factor, input_scale, Quantizing.of(target, bounds))
        return Finish(epilogue, "onednn" if rule == "onednn" else "bias added" if bias_factor is None else "bias fused")

    def to_float(self, input_scale: float, rule: Rounding) -> Finish:
        """A dynamic layer has an `input_scale` of 1 here."""
        epilogue = self._epilogue(self.channels.scale * input_scale, self.channels.bias, 1.0, 1.0)
        return Finish(epilogue, "float fused" if rule == "fbgemm" else "float")

    def _epilogue(self, multiplier: Tensor, bias: Tensor, *others: Any) -> Epilogue:
        multiplier, bias = (x.contiguous().to(self.device) for x in (multiplier, bias))
        return Epilogue(self.weight_sums, multiplier, bias, *others)

    def result_shape(self, shape: Sequence[int]) -> list[int] | None:
        """None if the layer cannot take this shape, or it is empty."""
        if self.window is None:
            result, channels = [*shape[:-1], self.out_channels], shape[-1]
        else:
            result, channels = [shape[0], self.out_channels, *self.window.output_size(shape[2:])], shape[1]
        return result if channels == self.in_channels and min(*shape, *result) > 0 else None

    def with_channels_on_last_axis(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1) if self.window else x

    def _as_loaded(self, integers: Tensor) -> Tensor:
        if self.is_depthwise or self.loaded_inputs == self.inputs:
            return integers.contiguous()
        padded = integers.new_empty(*integers.shape[:-1], self.groups, self.loaded_inputs)
        padded[..., : self.inputs] = integers.unflatten(-1, (self.groups, self.inputs))
        return padded

    def empty_result(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
        return strides.empty(shape, self.window is not None, like, dtype)

    def run(self, x: LayerInput, finish: Finish, result: Tensor, residual: Tensor | None = None) -> Tensor:
        """`result` and `residual` are laid out as `empty_result` is."""
        integers, size, axes, reach = self._as_loaded(x.integers), x.integers.shape[1:-1], [], []
        if window := self.window:
            parts = size, result.shape[2:], window.kernel, window.stride, window.before, window.dilation
            axes = [encoded(*axis) for axis in zip(*parts, strict=True)]
            reach = [abs(each) for each in (*window.padded_size(size), *window.before)]
        arguments = {
            "x": integers,
            "weight": self.weight,
            "residual": residual,
            "result": result,
            "dynamic_qparams": x.dynamic_qparams,
            "epilogue": finish.epilogue,
            "axes": tuple(axes),
            "rows": result.numel() // self.out_channels,
            "zero_point": x.zero_point,
            "FORMULA": finish.formula,
            "RESIDUAL_FORMULA": finish.residual_formula,
            "INDEX": index_type(integers.numel(), result.numel(), self.weight.numel(), *reach),
        }
        if self.is_depthwise:
            self._run_depthwise(arguments)
        else:
            self._run_dense(arguments | {"padding": x.padding, "weight_zero_point": self.weight_zero_point})
        return result

    def _dimensions(self, input_unit: int, output_unit: int, channels_per_turn: int) -> Dimensions:
        kernel, spread = (self.window.kernel, self.window.spread) if self.window else ((), ())
        return Dimensions(tuple(kernel), tuple(spread), self.taps, input_unit, output_unit, channels_per_turn)

    def _run_depthwise(self, arguments: dict[str, Any]) -> None:
        unit, rows = math.gcd(self.out_channels, VECTOR_BYTES), tiles.ELEMENTS // tiles.CHANNELS
        programs = triton.cdiv(arguments["rows"], rows) * triton.cdiv(self.out_channels, tiles.CHANNELS)
        launch(
            layer_kernels.depthwise,
            programs,
            self.device,
            **arguments,
            output_units=self.out_channels // unit,
            LAYER=self._dimensions(1, unit, 1),
            OUTPUTS_PER_INPUT=self.outputs,
            ROWS=rows,
            COLUMNS=tiles.CHANNELS,
        )

    def _run_dense(self, arguments: dict[str, Any]) -> None:
        def programs(tile: Tile) -> int:
            return triton.cdiv(arguments["rows"], tile.rows) * triton.cdiv(self.outputs, tile.columns) * self.groups

        large, small = tiles.tiles_for(self.outputs)
        tile, other = (large, small) if programs(large) >= tiles.FEWEST_PROGRAMS else (small, large)
        launch(layer_kernels.dense, programs(tile), self.device, **arguments, **self._for_tile(tile))
        variant = tuple(getattr(value, "dtype", value) for name, value in arguments.items() if name in VARIED)
        if variant not in self._compiled:  # now, so that no later size waits for the compiler
            compile_ahead(layer_kernels.dense, self.device, **arguments, **self._for_tile(other))
            self._compiled.add(variant)

    def _for_tile(self, tile: Tile) -> dict[str, Any]:
        depth = max(math.gcd(tile.depth, self.padded_inputs), SMALLEST_DEPTH)
        input_unit, output_unit = (math.gcd(count, VECTOR_BYTES) for count in (self.loaded_inputs, self.outputs))
        return {
            "groups": self.groups,
            "input_units": self.loaded_inputs // input_unit,
            "output_units": self.outputs // output_unit,
            "depth_units": self.weight.shape[1] // depth,
            "LAYER": self._dimensions(input_unit, output_unit, min(self.padded_inputs, depth)),
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": depth,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
