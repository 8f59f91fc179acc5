"""A backend that torch.export can trace: quantized arithmetic as dequantize, float operator, quantize.

`Lowering` emits plain ATen operators, for a .pt2. Its subclass `Qdq` replaces the primitives with ONNX's.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.engines import Engine
from qconvert.engines.base import Dense
from qconvert.export.lowerings.decompositions import FOR_ATEN, Decompositions
from qconvert.ir import Node
from qconvert.model import Convolution, Geometry, HalfLinear, Linear, TorchaoLinear
from qconvert.model.arrays import Array
from qconvert.runtime.backends import Backend, Kernel, rounding
from qconvert.runtime.backends.exact import Weighted
from qconvert.runtime.backends.torchao_dynamic import quantize_rows
from qconvert.runtime.tensors import QParams, QTensor, from_array, storage_of
from qconvert.torch_compat import untraced


class Weights(NamedTuple):
    """A layer's tensors. Scale and zero point are scalars, or vectors along the weight's channel axis."""

    weight: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor | None
    bias: Tensor | None


class Lowering(Backend):
    name = "export"
    precision = torch.float32
    rules: ClassVar[dict[str, Callable[..., Any]]] = {}  # by operator, in place of those in `rules.RULES`

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, torch.device("cpu"))
        self.layer = ""  # the name of the layer that is being traced
        self.names: dict[int, tuple[str, str]] = {}  # the layer and role of each constant, by its storage
        self._constants: dict[Hashable, Any] = {}

    def tracing(self) -> AbstractContextManager[Any]:
        """A context to enter while the model is traced."""
        return Decompositions(FOR_ATEN)

    def intercept(self, node: Node, args: dict[str, Any], lower: Callable[[dict[str, Any]], Any]) -> Any:
        """Sees every node, for what a rule by operator cannot do. `lower` applies the rules to the given arguments."""
        return lower(args)

    # Constants

    def cached(self, make: Callable[..., Any], *key: Hashable) -> Any:
        """`make(*key)`, computed on real tensors and cached, so that a layer that is called twice is stored once."""
        if (make, key) not in self._constants:
            with untraced():
                made = self._constants[make, key] = make(*key)
            for role in getattr(made, "_fields", ()):
                self.label(getattr(made, role), role)
        return self._constants[make, key]

    def label(self, tensor: Any, role: str) -> None:
        if isinstance(tensor, Tensor):
            self.names.setdefault(storage_of(tensor), (self.layer, role))

    def weights(self, layer: Dense, transpose: bool = False) -> Weights:
        weight = layer.weight
        values = np.ascontiguousarray(weight.values.T if transpose else weight.values)
        arrays = (values, weight.scale.astype(np.float32), self.stored_zero_point(weight.zero_point), layer.bias)
        tensors: list[Any] = [None if each is None else from_array(each, self.device) for each in arrays]
        return Weights(*tensors)

    def stored_zero_point(self, zero_point: Array) -> Array | None:
        return zero_point.astype(np.int8) if zero_point.any() else None

    def fit_bias(self, layer: Dense, input_scale: float) -> Dense:
        """The layer, adjusted if the target holds the bias in int32 and it would overflow at this input scale."""
        return layer

    def matrix(self, layer: Weighted | HalfLinear) -> Weights:
        """The tensors of a dynamic linear layer, with the weight as (in, out)."""
        if isinstance(layer, HalfLinear):
            return self.cached(_half_weights, layer)
        return self.cached(self.weights, self._dense(layer, 0), True)

    # Primitives

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        dtype = torch.float64 if qparams.dtype == torch.int32 else torch.float32
        steps = values.to(dtype) * rounding.inverse(qparams.scale)
        steps = steps + qparams.zero_point if qparams.zero_point else steps
        return QTensor.of(qparams, steps.round().clamp(*qparams.bounds).to(qparams.dtype))

    def dequantize(self, x: QTensor) -> Tensor:
        if x.axis is not None:
            return x.dequantize()
        if x.data.dtype == torch.int32:
            return (x.data.double() - x.zero_point).float() * x.scale
        return (x.data - float(x.zero_point) if x.zero_point else x.data) * float(x.scale)

    def dequantize_weight(self, weights: Weights, axis: int) -> Tensor:
        weight, scale, zero_point, _ = weights
        assert scale is not None
        along_axis = [-1] + [1] * (weight.ndim - axis - 1)
        if zero_point is not None:
            weight = weight.float() - zero_point.view(along_axis)
        return weight * (scale.view(along_axis) if scale.ndim else scale)

    def integer_product(self, x: Tensor, scale: Tensor, zero_point: Tensor, weights: Weights, highest: int) -> Tensor:
        """Quantize `x`, whose codes reach `highest`, and multiply it by the integer weight.

        Core ATen has no int8 matmul, so this one is in float.
        """
        weight = weights.weight.float()
        weight = weight if weights.weight_zero_point is None else weight - weights.weight_zero_point
        return _centered_integers(x, scale, zero_point) @ weight

    # Layers

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        dense = self.fit_bias(self._dense(layer, x.data.ndim - 2), x.scale)

        def kernel(x: QTensor) -> Any:
            # Runtimes fuse dequantize, linear, quantize only for a 2-d input, so reshape outside that pattern.
            is_reshaped = isinstance(dense, Linear) and x.data.ndim != 2
            rows = x.with_data(x.data.reshape(-1, dense.in_channels)) if is_reshaped else x
            values = self._apply(dense, self.dequantize(rows))
            shape = (*x.shape[:-1], dense.out_channels)
            if target is None:
                return values.reshape(shape) if is_reshaped else values
            result = self.apply_relu(self.quantize(values, target), relu)
            return result.with_data(result.data.reshape(shape)) if is_reshaped else result

        return kernel

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        if not isinstance(layer, Convolution):
            return lambda x: self.dynamic_linear(x, self.matrix(layer), reduce_range)
        dense = self._dense(layer, x.ndim - 2)
        return lambda x: self._apply(dense, self.fake_quantize_dynamic(x, x, reduce_range))

    def weight_only(self, layer: Weighted, x: Tensor) -> Kernel:
        dense = self._dense(layer, x.ndim - 2)
        if isinstance(dense, Convolution) or x.ndim == 2:
            return lambda x: self._apply(dense, x)
        # At any other rank the product needs a transposed weight, which runtimes would make on every call.
        return lambda x: self._apply(dense, x.reshape(-1, dense.in_channels)).reshape(*x.shape[:-1], dense.out_channels)

    def torchao_dynamic(self, layer: TorchaoLinear) -> Kernel:
        def kernel(x: Tensor) -> Tensor:
            assert layer.quantizer is not None
            integers, scale, zero_point = quantize_rows(x, layer.quantizer)
            return self.weight_only(layer, x)((integers if zero_point is None else integers - zero_point) * scale)

        return kernel

    def dynamic_linear(self, x: Tensor, weights: Weights, reduce_range: bool) -> Tensor:
        if weights.weight_scale is None:
            result = x @ weights.weight.float()
        else:
            scale, zero_point = self._dynamic_qparams(x, reduce_range)
            sums = self.integer_product(x, scale, zero_point, weights, self._highest_code(reduce_range))
            result = sums * (scale * weights.weight_scale)
        return result if weights.bias is None else result + weights.bias

    def fake_quantize_dynamic(self, values: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
        """Quantize and dequantize `values` with the qparams that dynamic quantization chooses for `x`."""
        scale, zero_point = self._dynamic_qparams(x, reduce_range)
        return _centered_integers(values, scale, zero_point) * scale

    def _highest_code(self, reduce_range: bool) -> int:
        return 127 if self.reduces(reduce_range) else 255

    def _dynamic_qparams(self, x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
        """As `rounding.dynamic_qparams`, but in float32, since not every runtime has float64."""
        axes = list(range(x.ndim))
        low, high = x.amin(axes).clamp(max=0.0), x.amax(axes).clamp(min=0.0)
        scale = (high - low) / float(self._highest_code(reduce_range))
        zero_point = (-low / scale.clamp(min=torch.finfo(torch.float32).tiny)).round()
        return scale.clamp(min=rounding.SMALLEST_DYNAMIC_SCALE).masked_fill(scale == 0, 0.1), zero_point

    def _apply(self, layer: Dense, x: Tensor) -> Tensor:
        weights = self.cached(self.weights, layer)
        weight = self.dequantize_weight(weights, layer.weight.axis or 0)
        if isinstance(layer, Linear):
            return functional.linear(x, weight, weights.bias)
        shape = layer.geometry or Geometry.plain(layer.rank)
        window = (shape.stride, shape.padding, shape.dilation, shape.transposed, shape.output_padding)
        return torch.convolution(x, weight, weights.bias, *window, shape.groups)

    # Other operators

    def apply_relu(self, x: QTensor, relu: bool) -> QTensor:
        return x.with_data(x.data.clamp(min=x.zero_point)) if relu and x.zero_point > x.qparams.bounds[0] else x

    def in_float(self, function: Kernel, target: QParams, *operands: Any) -> QTensor:
        return self.quantize(function(*(self.dequantize(x) if isinstance(x, QTensor) else x for x in operands)), target)


def _centered_integers(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Quantize `x` and subtract the zero point. The integers are held as floats."""
    return (x / scale + zero_point).round().clamp(0.0, 255.0) - zero_point


def _half_weights(layer: HalfLinear) -> Weights:
    bias = None if layer.bias is None else torch.tensor(layer.bias)
    return Weights(torch.tensor(layer.weight).t().contiguous(), None, None, bias)
