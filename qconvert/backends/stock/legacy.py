"""The `legacy` backend: torch's own quantized kernels, for as long as torch has them.

The kernels saturate as in stock torch. A layer that they reject, or are known to get wrong, falls back to `exact`.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.exact import Kernel
from qconvert.backends.stock.engines import stock_engines, with_engine
from qconvert.backends.stock.torch_kernels import TorchKernels
from qconvert.backends.stock.torch_qtensor import TorchQTensor, to_torch
from qconvert.backends.windows import Window
from qconvert.engines import ENGINES, Engine
from qconvert.engines.base import Dense, bias_in_accumulator_steps
from qconvert.engines.releases import DEFAULT_RELEASE
from qconvert.errors import Unsupported
from qconvert.model import Convolution, Geometry, Linear
from qconvert.tensors import QParams, QTensor
from qconvert.torch_compat import direct, quantized_tensor, without_function_modes

quantized = torch.ops.quantized


class Legacy(TorchKernels):
    name = "legacy"

    def __init__(self, engine: Engine, device: torch.device) -> None:
        super().__init__(engine, device)
        if engine.like_torch != DEFAULT_RELEASE:
            cause = f"the legacy backend rounds as the installed torch does, and not like torch {engine.like_torch}"
            raise Unsupported(cause, "Use another backend.")
        available = stock_engines()
        self.stock = ENGINES[engine.name if engine.name in available else available[0]]
        with warnings.catch_warnings(action="ignore"):  # use up torch's one-time deprecation warning for quint8
            to_torch(QTensor(torch.zeros(1, dtype=torch.uint8), 1.0, 0))

    def _static_plan(
        self, layer: Dense, source: QParams, target: QParams | None, relu: bool, shape: tuple[int, ...], threads: int
    ) -> Kernel:
        if target is None or not self._can_run(layer, shape) or self._overflows(layer, source, target):
            return super()._static_plan(layer, source, target, relu, shape, threads)
        packed, packet = self.plan(layer, self._pack), getattr(quantized, _operator_name(layer) + "_relu" * relu)
        operator, (scale, zero_point, _) = direct(getattr(packet, "new", packet.default)), target
        return lambda x: TorchQTensor(_with_packed(operator, to_torch(x), packed, scale, zero_point), target)

    def _dynamic_plan(self, layer: Dense, reduce_range: bool, shape: tuple[int, ...], threads: int) -> Kernel:
        ignores_flag = reduce_range and self.stock.ignores_reduce_range
        if ignores_flag or not (isinstance(layer, Linear) and self._can_run(layer, shape)):
            return super()._dynamic_plan(layer, reduce_range, shape, threads)
        packed, operator = self.plan(layer, self._pack), direct(quantized.linear_dynamic.default)
        return lambda x: _with_packed(operator, x, packed, reduce_range)

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        if qparams.dtype != torch.uint8:
            return super().quantize(values, qparams)
        return TorchQTensor(torch.quantize_per_tensor(values.float(), *qparams[:2], torch.quint8), qparams)

    def add(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> Kernel:
        if target.dtype != torch.uint8 or a.shape != b.shape:
            return super().add(a, b, target, relu)
        operator, (scale, zero_point, _) = direct((quantized.add_relu if relu else quantized.add).default), target
        engine = self.stock.name
        return lambda a, b: TorchQTensor(
            with_engine(engine, operator, to_torch(a), to_torch(b), scale, zero_point), target
        )

    def _can_run(self, layer: Dense, shape: tuple[int, ...]) -> bool:
        if self.stock.unsupported_reason(layer) or self.stock.known_bug(layer) or 0 in shape or len(shape) < 2:
            return False
        if isinstance(layer, Convolution) and self.stock.rounding(layer) == "onednn":
            return not Window.of(layer).triggers_onednn_bug(shape[2:])
        return True

    def _overflows(self, layer: Dense, source: QParams, target: QParams) -> bool:
        """qnnpack holds the bias in int32, and rejects a requantization multiplier of 256 or more."""
        has_large_multiplier = (layer.weight.scale * source.scale >= 256 * target.scale).any()
        has_large_bias = (bias_in_accumulator_steps(layer, source.scale) >= 2.0**31).any()
        return self.stock.has_int32_bias and bool(has_large_bias or has_large_multiplier)

    def _pack(self, layer: Dense) -> torch.ScriptObject:
        array, integers = layer.weight, torch.tensor(np.ascontiguousarray(layer.weight.values))
        weight = quantized_tensor(integers, array.scale, array.zero_point, array.axis)
        arguments: list[Any] = [weight, None if layer.bias is None else torch.tensor(layer.bias)]
        if isinstance(layer, Convolution):
            geometry = layer.geometry or Geometry.plain(layer.rank)
            output_padding = [geometry.output_padding] if layer.transposed else []
            arguments += [geometry.stride, geometry.padding, *output_padding, geometry.dilation, geometry.groups]
        return with_engine(self.stock.name, getattr(quantized, f"{_operator_name(layer)}_prepack"), *arguments)


def _with_packed(operator: Kernel, *arguments: Any) -> Tensor:
    """Skips torch's search for `__torch_function__`, which throws a slow C++ exception for a packed weight."""
    with without_function_modes():
        return operator(*arguments)


def _operator_name(layer: Dense) -> str:
    return f"conv{'_transpose' * layer.transposed}{layer.rank}d" if isinstance(layer, Convolution) else "linear"
