"""The `fast` backend: oneDNN's int8 kernels on plain tensors. It needs no compiler, and is within a step of `exact`."""

import math

import numpy as np
import torch
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.exact import Kernel
from qconvert.backends.stock import onednn
from qconvert.backends.stock.saturation import parts_needed, saturates
from qconvert.backends.stock.torch_kernels import TorchKernels
from qconvert.engines.base import Dense
from qconvert.engines.releases import ZeroPoint
from qconvert.model import Convolution, Linear
from qconvert.model.layers import per_output_channel
from qconvert.tensors import QParams, QTensor


class Fast(TorchKernels):
    name = "fast"

    def _static_plan(
        self, layer: Dense, source: QParams, target: QParams | None, relu: bool, shape: tuple[int, ...], threads: int
    ) -> Kernel:
        if 0 in shape:
            return super()._static_plan(layer, source, target, relu, shape, threads)
        # With the input's scale folded into the weight's, every instruction set rounds alike.
        scale = per_output_channel(layer)[0] * np.float32(source.scale)
        bias = None if layer.bias is None else torch.tensor(layer.bias)
        if bias is not None and target and self.engine.has_int32_bias:
            bias = (bias * torch.from_numpy(1 / scale)).round() * torch.from_numpy(scale)
        epilogue = onednn.PostOps(torch.from_numpy(scale), bias, target, relu)
        function = self._static_function(layer, source.zero_point, shape, epilogue)
        if target is None:
            return lambda x: function(x.data)
        output_scale, zero_point, _ = target
        return lambda x: QTensor(function(x.data), output_scale, zero_point)

    def _static_function(
        self, layer: Dense, zero_point: int, shape: tuple[int, ...], epilogue: onednn.PostOps
    ) -> onednn.Function:
        parts = _parts_for_any_input(layer)
        if isinstance(layer, Convolution):
            return onednn.convolution(layer, parts, zero_point, shape, epilogue)
        product = self._linear(layer, shape, epilogue, parts)
        return lambda x: product(x, 1.0, zero_point)

    def _linear(self, layer: Linear, shape: tuple[int, ...], epilogue: onednn.PostOps, parts: int) -> Kernel:
        packed = self.plan(layer, onednn.packed_linear, parts, onednn.rounded_row_count(shape))
        return onednn.linear(packed, parts, shape, epilogue)

    def _dynamic_plan(self, layer: Dense, reduce_range: bool, shape: tuple[int, ...], threads: int) -> Kernel:
        def exactly(x: Tensor) -> Tensor:
            return super(Fast, self)._dynamic_plan(layer, reduce_range, shape, threads)(x)

        if not isinstance(layer, Linear) or 0 in shape:
            return exactly
        bias = None if layer.bias is None else torch.tensor(layer.bias)
        parts = self.plan(layer, parts_needed, saturates() and not reduce_range)  # 7-bit inputs cannot saturate
        epilogue = onednn.PostOps(torch.from_numpy(per_output_channel(layer)[0]), bias)
        product = self._linear(layer, shape, epilogue, parts)
        steps, rule = 127 if reduce_range else 255, self.engine.input_rounding(layer)

        def kernel(x: Tensor) -> Tensor:
            extremes = x.aminmax()
            low, high = min(extremes[0].item(), 0.0), max(extremes[1].item(), 0.0)
            scale = (high - low) / steps
            if not rounding.SMALLEST_DYNAMIC_SCALE < scale < math.inf:
                return exactly(x)
            zero_point = round(-low / scale)
            return product(_quantized(x, scale, zero_point, rule), scale, zero_point)

        return kernel

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        if qparams.dtype != torch.uint8:
            return super().quantize(values, qparams)
        return QTensor.of(qparams, _quantized(values.float(), *qparams[:2], self.engine.input_rounding()))

    def add(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> Kernel:
        count = a.data.numel()
        if target.dtype != torch.uint8 or a.shape != b.shape or not count:
            return super().add(a, b, target, relu)
        add = self.shared_plan(_add_plan, count, a.qparams, b.qparams, target, relu, torch.get_num_threads())
        return lambda a, b: QTensor.of(target, add(a.data, b.data))


def _add_plan(count: int, left: QParams, right: QParams, target: QParams, relu: bool, threads: int) -> Kernel:
    """`threads` is part of the key, since oneDNN packs a weight for one number of threads."""
    return onednn.addition(count, left, right, target, relu)


def _parts_for_any_input(layer: Dense) -> int:
    groups, outputs, inputs, *kernel = layer.grouped().shape
    is_depthwise = groups > 1 and inputs == outputs == 1 and len(kernel) < 3  # these kernels never saturate
    fits_int8 = parts_needed(layer, may_saturate=False) == 1  # a split layer is no longer depthwise
    return parts_needed(layer, saturates() and not (is_depthwise and fits_int8))


def _quantized(values: Tensor, scale: float, zero_point: int, rule: ZeroPoint) -> Tensor:
    if rule == "fused":  # with `alpha`, the vector loop is a fused multiply-add
        steps = torch.add(zero_point, values, alpha=rounding.inverse(scale))
    else:
        steps = (values * rounding.inverse(scale)).round_().add_(zero_point)
    # A cast from float to uint8 is not vectorized, so the integer is read from the float's lowest bits.
    return steps.clamp_(0, 255).add_(rounding.ROUNDER).view(torch.int32).to(torch.uint8)
