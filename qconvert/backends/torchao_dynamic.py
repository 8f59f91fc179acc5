"""torchao's dynamic linear layer, with each intermediate result rounded as torchao rounds it on a CPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.model import FloatInputLinear, InputQuantizer, Linear
from qconvert.model.layers import per_output_channel
from qconvert.tensors import QTensor, from_array


class QuantizedRows(NamedTuple):
    """A quantized input, held in float32. The scale and zero point broadcast along the last axis."""

    integers: Tensor
    scale: Tensor
    zero_point: Tensor | None


class TorchaoChannels(NamedTuple):
    """A layer's vectors, with an element for each output channel."""

    weight_scale: Tensor
    weight_sums: Tensor
    bias: Tensor | None


def channels_of(layer: Linear, device: torch.device) -> TorchaoChannels:
    scale, zero_point = per_output_channel(layer)
    sums = layer.weight.values.sum(1, dtype=np.int64) - zero_point * layer.in_channels
    bias = None if layer.bias is None else from_array(layer.bias, device)
    return TorchaoChannels(from_array(scale, device), from_array(sums.astype(np.float32), device), bias)


def dynamic_kernel(layer: FloatInputLinear, static: Callable[..., Any], device: torch.device) -> Callable[..., Tensor]:
    """`static` is a backend's `weighted`. With every scale at 1 and no bias, its result is the integer product."""
    quantizer, channels = layer.quantizer, channels_of(layer, device)
    unscaled = Linear(replace(layer.weight, scale=np.ones_like(layer.weight.scale)), None)
    assert quantizer is not None

    def kernel(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], unscaled.out_channels)
        rows = quantize_rows(x, quantizer)
        # A row with NaN has a scale of NaN, but the conversion of its integers would be undefined.
        integers = QTensor((rows.integers + 128).nan_to_num_().to(torch.uint8).contiguous(), 1.0, 128)
        return rescaled(static(unscaled, integers, None, False)(integers), rows, channels)

    return kernel


def rescaled(sums: Tensor, rows: QuantizedRows, channels: TorchaoChannels) -> Tensor:
    """The layer's result, from the product of the integers."""
    values = sums * rows.scale
    if rows.zero_point is not None:
        values = values - rows.zero_point * rows.scale * channels.weight_sums
    values = values * channels.weight_scale
    return values if channels.bias is None else values + channels.bias


def quantize_rows(x: Tensor, quantizer: InputQuantizer) -> QuantizedRows:
    axes = [x.ndim - 1] if quantizer.per_row else list(range(x.ndim))
    bottom, top = float(quantizer.low), float(quantizer.high)
    if quantizer.symmetric:
        scale = _divided(x.abs().amax(axes, True), (top - bottom) / 2).clamp(min=quantizer.smallest_scale)
        return QuantizedRows((x * scale.reciprocal()).round().clamp(bottom, top), scale, None)
    low, high = x.amin(axes, True).clamp(max=0.0), x.amax(axes, True).clamp(min=0.0)
    scale = _divided(high - low, top - bottom).clamp(min=quantizer.smallest_scale)
    zero_point = (bottom - (low / scale).round()).clamp(bottom, top)
    return QuantizedRows(((x * scale.reciprocal()).round() + zero_point).clamp(bottom, top), scale, zero_point)


def _divided(values: Tensor, divisor: float) -> Tensor:
    """Divides exactly. CUDA would multiply by the reciprocal, and the last bit matters: a row's maximum is a tie."""
    return values / (torch.full_like(values, divisor) if values.is_cuda else divisor)
