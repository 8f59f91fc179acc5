"""The `fast` backend: oneDNN's int8 kernels on plain tensors, kept clear of their silent faults."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.engines.base import Dense
from qconvert.model import Convolution, Linear
from qconvert.model.layers import per_output_channel
from qconvert.runtime.backends import rounding
from qconvert.runtime.backends.exact import Backend, Kernel
from qconvert.runtime.backends.sums import centred_weight
from qconvert.runtime.backends.windows import Sliding
from qconvert.runtime.tensors import Grid, QTensor

onednn = torch.ops.onednn
# Two neighbouring products of uint8 and weights up to this size fit in 16 bits.
SAFE_WEIGHT = 64


@cache
def saturates() -> bool:
    """Without VNNI, neighbouring products are added in 16 bits."""
    x, weight = torch.full((1, 64), 255, dtype=torch.uint8), torch.full((16, 64), 127, dtype=torch.int8)
    packed, unit, zero = onednn.qlinear_prepack(weight, [1, 64]), torch.ones(16), torch.zeros(16, dtype=torch.long)
    sums = onednn.qlinear_pointwise(x, 1.0, 0, packed, unit, zero, None, 1.0, 0, torch.float32, "none", [], "")
    return bool((sums != 64 * 255 * 127).any())


def split_weight(layer: Dense, may_saturate: bool) -> tuple[Tensor, int]:
    """`w - zero point` as int8 (out, in * parts, *kernel), and how many parts each value was split into.

    oneDNN ignores a weight's zero point, and may saturate. Repeating each input channel against parts that are
    small enough cures both, in one call. Most layers need one part.
    """
    weight = centred_weight(layer)
    lowest, highest = (-SAFE_WEIGHT, SAFE_WEIGHT) if may_saturate else (-128, 127)
    parts = max(1, math.ceil(int(weight.min()) / lowest), math.ceil(int(weight.max()) / highest))
    if parts > 1:
        weight = np.stack([(weight + part) // parts for part in range(parts)], axis=3)
    shape = (layer.out_channels, -1, *layer.weight.shape[2:])
    return torch.from_numpy(weight.astype(np.int8, order="C").reshape(shape)), parts


class Fast(Backend):
    name = "fast"
    precision = torch.float32

    def _static_plan(
        self, layer: Dense, source: Grid, target: Grid | None, relu: bool, shape: tuple[int, ...], threads: int
    ) -> Kernel:
        if not math.prod(shape):
            return super()._static_plan(layer, source, target, relu, shape, threads)
        # With the input's scale folded into the weight's, every instruction set rounds alike.
        scale = per_output_channel(layer)[0] * np.float32(source.scale)
        bias = None if layer.bias is None else torch.tensor(layer.bias)
        if bias is not None and target and self.engine.rounding(layer) == "qnnpack":
            bias = (bias * torch.from_numpy(1 / scale)).round() * torch.from_numpy(scale)
        weights = (torch.from_numpy(scale), torch.zeros(len(scale), dtype=torch.long), bias)
        output = (*target[:2], None) if target else (1.0, 0, torch.float32)
        fuses_relu = relu and len(shape) < 5  # oneDNN's 3-d convolution has no ReLU
        ending = (*output, "relu" if fuses_relu else "none", [], "")
        make = self._convolution if isinstance(layer, Convolution) else self._linear
        before, operator, arguments, after = make(layer, source.zero_point, shape, weights, ending)  # type: ignore[operator]
        if target and relu and not fuses_relu:
            after = _then(after, lambda result: result.clamp_(min=target.zero_point))
        if target and not before and not after:
            output_scale, zero_point = target[:2]
            return lambda x: QTensor(operator(x.data, *arguments), output_scale, zero_point)

        def kernel(x: QTensor) -> Any:
            result = operator(before(x.data) if before else x.data, *arguments)
            result = after(result) if after else result
            return QTensor.on(target, result) if target else result

        return kernel

    def _convolution(
        self, layer: Convolution, zero_point: int, shape: tuple[int, ...], weights: Any, ending: Any
    ) -> tuple[Any, ...]:
        """What to do to the input, the operator, its other arguments, and what to do to its result."""
        is_depthwise = layer.groups == layer.in_channels == layer.out_channels > 1 and layer.rank < 3
        weight, parts = split_weight(layer, saturates() and not is_depthwise)
        sliding, size = Sliding.of(layer), list(shape[2:])
        stride, padding = list(sliding.stride), list(sliding.before)
        pads_by_hand = layer.transposed or sliding.upsets_onednn(size)
        if pads_by_hand:
            is_narrow = sliding.output_size(size)[-1] == 1
            size, padding = sliding.padded_size(size), [0] * layer.rank
            if is_narrow:
                size[-1], stride[-1] = sliding.extent[-1], 1

        def before(x: Tensor) -> Tensor:
            x = sliding.padded(x, zero_point)[..., : size[-1]] if pads_by_hand else x
            return x.movedim(1, -1).repeat_interleave(parts, -1).movedim(-1, 1) if parts > 1 else x

        geometry = (stride, padding, list(sliding.dilation), layer.groups)
        packed = onednn.qconv_prepack(
            weight, weights[0], 1.0, zero_point, *geometry, [shape[0], shape[1] * parts, *size]
        )
        arguments = (1.0, zero_point, packed, *weights, *geometry, *ending)
        return before if pads_by_hand or parts > 1 else None, onednn.qconv_pointwise.default, arguments, None

    def _linear(
        self, layer: Linear, zero_point: int, shape: tuple[int, ...], weights: Any, ending: Any
    ) -> tuple[Any, ...]:
        packed, parts = self.plan(layer, _packed_linear, saturates(), _row_class(shape))
        arguments, operator = (1.0, zero_point, packed, *weights, *ending), onednn.qlinear_pointwise.default
        if len(shape) == 2 and parts == 1:
            return None, operator, arguments, None
        return lambda x: _rows(x, parts), operator, arguments, lambda rows: rows.view(*shape[:-1], -1)

    def _dynamic_plan(self, layer: Dense, reduce_range: bool, shape: tuple[int, ...], threads: int) -> Kernel:
        def exactly(x: Tensor) -> Tensor:
            return Backend._dynamic_plan(self, layer, reduce_range, shape, threads)(x)

        if not (isinstance(layer, Linear) and math.prod(shape)):
            return exactly
        # A reduced range ends at 128, and two such products still fit in 16 bits.
        packed, parts = self.plan(layer, _packed_linear, saturates() and not reduce_range, _row_class(shape))
        weight_scale, zeros = torch.from_numpy(per_output_channel(layer)[0]), torch.zeros(layer.out_channels).long()
        bias = None if layer.bias is None else torch.tensor(layer.bias)
        steps, operator = 127 if reduce_range else 255, onednn.qlinear_pointwise.default
        ending, result_shape = (1.0, 0, torch.float32, "none", [], ""), (*shape[:-1], layer.out_channels)

        def kernel(x: Tensor) -> Tensor:
            extremes = x.aminmax()
            low, high = min(extremes[0].item(), 0.0), max(extremes[1].item(), 0.0)
            scale = (high - low) / steps
            if not rounding.SMALLEST_DYNAMIC_SCALE < scale < math.inf:
                return exactly(x)
            grid = Grid(scale, round(-low / scale))
            rows = _rows(self.quantize(x, grid).data, parts)
            return operator(rows, scale, grid.zero_point, packed, weight_scale, zeros, bias, *ending).view(result_shape)

        return kernel

    def quantize(self, values: Tensor, grid: Grid) -> QTensor:
        # With `alpha`, the vector loop is a fused multiply-add.
        steps = torch.add(grid.zero_point, values.float(), alpha=rounding.inverse(grid.scale))
        return QTensor.on(grid, rounding.to_integers(steps, grid))

    def max_pool(self, x: QTensor, rank: int, *window: Sequence[int] | bool) -> QTensor:
        if (rank, x.data.ndim) != (2, 4) or x.grid.dtype != torch.uint8 or not x.data.numel():
            return super().max_pool(x, rank, *window)
        return x.holding(torch.ops.quantized.max_pool2d.default(x.data, *window))


def _then(first: Kernel | None, second: Kernel) -> Kernel:
    return (lambda x: second(first(x))) if first else second


def _packed_linear(layer: Linear, may_saturate: bool, rows: int) -> tuple[Tensor, int]:
    weight, parts = split_weight(layer, may_saturate)
    return onednn.qlinear_prepack(weight, [rows, weight.shape[1]]), parts


def _row_class(shape: tuple[int, ...]) -> int:
    """Inputs of about as many rows share a packed weight, so that a new sequence length costs no packing."""
    return 1 << (math.prod(shape[:-1]) - 1).bit_length()


def _rows(x: Tensor, parts: int) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.repeat_interleave(parts, 1) if parts > 1 else rows
