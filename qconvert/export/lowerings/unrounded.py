"""The lowering to a plain float network: dequantized weights, no rounding, and no 8-bit tensor.

Each quantized tensor is still clamped to its range, since that is all that is left of a fused ReLU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.engines import Engine
from qconvert.engines.base import Dense
from qconvert.errors import Unsupported
from qconvert.export.lowerings.base import Lowering, Weights
from qconvert.ir import Node
from qconvert.model import Convolution, Embedding, HalfLinear
from qconvert.runtime.backends import Kernel
from qconvert.runtime.backends.embedding_tables import Table, fused_table, table_of
from qconvert.runtime.backends.exact import Weighted
from qconvert.runtime.backends.rounding import quantize_scalar
from qconvert.runtime.executor import operator_of
from qconvert.runtime.operators import conversion, movement
from qconvert.runtime.tensors import QParams, QTensor, from_array, tensors_in
from qconvert.torch_compat import is_fake

STAY_IN_RANGE = ("max_pool", "adaptive_avg_pool", "mean", "bilinear")  # so their results need no clamp
FILLING = ("aten::constant_pad_nd", "aten::fill_", "aten::masked_fill_")  # adapters give these an integer as `value`


@dataclass(eq=False)
class Unrounded(QTensor):
    """Stands for a quantized tensor, whose qparams it has. But `data` holds the real values, as floats."""

    stands_for: torch.dtype = torch.uint8

    @classmethod
    def of(cls, qparams: QParams, data: Tensor) -> "Unrounded":
        return cls(data, qparams.scale, qparams.zero_point, None, qparams.dtype)

    @property
    def integer_type(self) -> torch.dtype:
        return self.stands_for

    @property
    def qparams(self) -> QParams:
        return super().qparams._replace(dtype=self.stands_for)

    def with_data(self, data: Tensor) -> "Unrounded":
        return self.of(self.qparams, data)

    def dequantize(self) -> Tensor:
        return self.data


class Constant(NamedTuple):
    """A tensor under the name that it has in the file."""

    weight: Tensor


def real_value(integer: float, qparams: QParams) -> float:
    return float((integer - qparams.zero_point) * qparams.scale)


def _dequantize(lowering: "FloatLowering", x: QTensor) -> Tensor:
    """A copy, since the model may write to either tensor."""
    values = conversion.dequantize.function(lowering, x)
    return values.clone() if values is x.data else values


def _clamp(lowering: "FloatLowering", x: QTensor, low: float | None, high: float | None) -> QTensor:
    qparams, values = x.qparams, lowering.unrounded(x).data
    if high is None and not low and qparams.zero_point == qparams.bounds[0]:  # a ReLU with nothing left to do
        return Unrounded.of(qparams, values.clone())
    bounds = [None if each is None else real_value(quantize_scalar(each, qparams), qparams) for each in (low, high)]
    return Unrounded.of(qparams, values.clamp(*bounds))


def _quantize_per_channel(
    lowering: "FloatLowering", x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, dtype: torch.dtype
) -> QTensor:
    along_axis = [-1 if index == axis else 1 for index in range(x.ndim)]
    low, high = (((end - zero_point.float()) * scale.float()).view(along_axis) for end in QParams(1, 0, dtype).bounds)
    return Unrounded(x.float().maximum(low).minimum(high), scale.double(), zero_point.clone(), axis, dtype)


def _assemble(lowering: "FloatLowering", integers: Tensor, scale: Any, zero_point: Any, axis: int | None) -> QTensor:
    return lowering.unrounded(QTensor(integers, scale, zero_point, axis))


def _part(lowering: "FloatLowering", x: QTensor, name: str) -> Tensor:
    if name == "data":
        raise Unsupported(
            "it reads the integers of a quantized tensor, and this kind of export does not keep them",
            "Export it as .onnx or .pt2, without --weights float or --target.",
        )
    return conversion.part.function(lowering, x, name)


def _whole(table: Table) -> Constant:
    return Constant(table.rows(torch.arange(len(table.values))))


def _table(layer: Embedding) -> Constant:
    return _whole(table_of(layer, torch.device("cpu")))


def _fused_table(fused: Tensor, bits: int) -> Constant:
    return _whole(fused_table(fused, bits))


def _dequantized(x: QTensor) -> Constant:
    return Constant(x.dequantize())


class FloatLowering(Lowering):
    """Adapters move a quantized tensor by `int_repr`, an ATen operator and `make_quantized`.

    Here real values take that way in place of the integers, so `intercept` follows them and keeps their qparams.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._last_moved = QParams(1.0, 0)  # an adapter's `make_quantized` belongs to its latest `int_repr`
        # Both are keyed by a tensor's id, and hold the tensor so that no other gets that id.
        self._moving: dict[int, tuple[Tensor, QParams]] = {}
        self._filled: dict[int, tuple[Tensor, Any]] = {}

    def intercept(self, node: Node, args: dict[str, Any], lower: Callable[[dict[str, Any]], Any]) -> Any:
        first: Any = next(iter(args.values()), None)
        if node.op in STAY_IN_RANGE:
            return Unrounded.of(first.qparams, operator_of(node).float_kernel(args)(self.dequantize(first)))
        if id(first) not in self._moving or node.op == "make_quantized":
            result = lower(args)
            if node.op == "aten::full":
                self._filled[id(result)] = result, args["fill_value"]
            return result
        qparams = self._moving[id(first)][1]
        if node.op.partition(".")[0] in FILLING:
            args = args | {"value": real_value(args["value"], qparams)}
        result = first if node.op == "cast" else lower(args)  # adapters cast only for kernels that take no integers
        self._moving |= {id(each): (each, qparams) for each in tensors_in(result) if each.is_floating_point()}
        return result

    def _int_repr(self, x: QTensor) -> Tensor:
        values = self.unrounded(x).data
        self._moving[id(values)], self._last_moved = (values, x.qparams), x.qparams
        return values

    def _make_quantized(self, data: Tensor, scale: float, zero_point: int) -> QTensor:
        if data.is_floating_point():
            source = self._last_moved
            values = data if scale == source.scale else data * (scale / source.scale)
            return Unrounded(values, scale, zero_point, None, source.dtype)
        x = QTensor(data, scale, zero_point)
        if id(data) in self._filled:
            value = real_value(self._filled[id(data)][1], x.qparams)
            return Unrounded.of(x.qparams, torch.full(data.shape, value))
        return self.unrounded(x)

    # Constants

    def unrounded(self, x: QTensor) -> Unrounded:
        """`x` may also hold integers: the model's own constants do."""
        if isinstance(x, Unrounded):
            return x
        values = x.dequantize() if is_fake(x.data) else self.constant(x)
        return Unrounded(values, x.scale, x.zero_point, x.axis, x.data.dtype)

    def constant(self, x: QTensor) -> Tensor:
        return self.cached(_dequantized, x).weight

    def weights(self, layer: Dense | HalfLinear, transpose: bool = False) -> Weights:
        values = layer.weight if isinstance(layer, HalfLinear) else layer.weight.dequantize()
        weight = np.ascontiguousarray(values.T if transpose else values, np.float32)
        bias = None if layer.bias is None else from_array(layer.bias, self.device)
        return Weights(from_array(weight, self.device), None, None, bias)

    def matrix(self, layer: Weighted | HalfLinear) -> Weights:
        return self.cached(self.weights, layer, True) if isinstance(layer, HalfLinear) else super().matrix(layer)

    # Primitives

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        low, high = (real_value(end, qparams) for end in qparams.bounds)
        return Unrounded.of(qparams, values.float().clamp(low, high))

    def dequantize(self, x: QTensor) -> Tensor:
        return self.unrounded(x).data

    def dequantize_weight(self, weights: Weights, axis: int) -> Tensor:
        return weights.weight

    # Layers and other operators

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        if isinstance(layer, Convolution):
            return lambda x: self._apply(self._dense(layer, x.ndim - 2), x)
        return super().dynamic(layer, x, reduce_range)

    def fake_quantize_dynamic(self, values: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
        axes = list(range(x.ndim))
        low, high = x.amin(axes).clamp(max=0.0), x.amax(axes).clamp(min=0.0)
        return values.maximum(low).minimum(low + (high - low) * (255 / 127) if self.reduces(reduce_range) else high)

    def apply_relu(self, x: QTensor, relu: bool) -> QTensor:
        return x.with_data(x.data.relu()) if relu and x.zero_point > x.qparams.bounds[0] else x

    def on_int_repr(self, function: Kernel, x: QTensor) -> QTensor:
        return self.in_float(function, x.qparams, x)

    rules: ClassVar[dict[str, Callable[..., Any]]] = {
        "int_repr": _int_repr,
        "make_quantized": _make_quantized,
        "assemble": _assemble,
        "assign": lambda self, target, source: movement.assign.function(self, target, self.unrounded(source)),
        "part": _part,
        "clamp": _clamp,
        "dequantize": _dequantize,
        "linear_torchao_dynamic": lambda self, x, layer: self.weight_only(layer, x)(x),
        "quantize_per_channel": _quantize_per_channel,
        "embedding": lambda self, layer, indices: functional.embedding(indices, *self.cached(_table, layer)),
        "embedding_fused": lambda self, fused, indices, bits: functional.embedding(
            indices, *self.cached(_fused_table, fused, bits)
        ),
    }
