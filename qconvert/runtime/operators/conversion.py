"""Quantize and dequantize, read a quantized tensor's integers and qparams, and pack and unpack weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend, rounding
from qconvert.errors import BadInput
from qconvert.model.arrays import along_axis
from qconvert.model.packing import PACKING
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.registry import ADAPTERS, define
from qconvert.script.values import map_leaves
from qconvert.tensors import AnyTensor, Dtype, QParams, QTensor, integer_type, is_channels_last, to_numpy, to_runtime

PER_TENSOR_AFFINE, PER_CHANNEL_AFFINE, PER_CHANNEL_AFFINE_FLOAT_QPARAMS = 0, 1, 4  # torch.qscheme in TorchScript


@define()
def quantize(backend: Backend, x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> QTensor:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise BadInput(f"it quantizes floats, but is given {getattr(x, 'dtype', 'a quantized tensor')}")
    return backend.quantize(x, QParams(scale, int(zero_point), dtype).checked())


@define()
def quantize_per_channel(
    backend: Backend, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, dtype: torch.dtype
) -> QTensor:
    shape = along_axis(axis, x.ndim)
    steps = x * scale.float().reciprocal().view(shape)
    shifted = (steps if zero_point.is_floating_point() else steps.round()) + zero_point.view(shape)
    return QTensor(rounding.to_integers(shifted, QParams(1, 0, dtype)), scale.double(), zero_point.clone(), axis)


@define()
def dequantize(backend: Backend, x: QTensor) -> Tensor:
    """The result has the memory format that torch's would have, since later code may call `view` on it."""
    values = backend.dequantize(x)
    return values if is_channels_last(values) else values.contiguous()


@define()
def item(backend: Backend, x: AnyTensor) -> float:
    return (x.dequantize() if isinstance(x, QTensor) else x).item()


@define("aten::_choose_qparams_per_tensor")
def choose_qparams(backend: Backend, x: Tensor, reduce_range: bool = False) -> tuple[float, int]:
    scale, zero_point = rounding.dynamic_qparams(x, backend.reduces(reduce_range))
    return scale.item(), int(zero_point.item())


@define()
def part(backend: Backend, x: QTensor, name: str) -> Tensor:
    """A copy of the integers, or of the scales or zero points of each channel."""
    return {"data": x.data, "scale": x.scale, "zero_point": x.zero_point}[name].clone()


@define("aten::_make_per_tensor_quantized_tensor", "aten::_make_per_channel_quantized_tensor")
def assemble(backend: Backend, integers: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> QTensor:
    if axis is None:
        return QTensor.of(QParams(scale, zero_point, integers.dtype).checked(), integers.clone())
    return QTensor(integers.clone(), scale.double().clone(), zero_point.clone(), axis)


@define()
def packing(backend: Backend, name: str, args: tuple[Any, ...]) -> Any:
    copies = map_leaves(lambda leaf: to_numpy(leaf.clone() if isinstance(leaf, Tensor) else leaf), args)
    return map_leaves(lambda leaf: to_runtime(leaf, backend.device), PACKING[name](*copies))


def _quantize_per_tensor(ops: Dispatcher, x: Any, scale: Any, zero_point: Any, dtype: Dtype) -> Any:
    if not isinstance(x, list | tuple):
        return quantize(ops, x, scale, zero_point, integer_type(dtype))
    scales, zero_points = (ops.call("aten::unbind", vector) for vector in (scale, zero_point))
    return [_quantize_per_tensor(ops, *each, dtype) for each in zip(x, scales, zero_points, strict=True)]


def _quantize_dynamic(ops: Dispatcher, x: Tensor, dtype: Dtype, reduce_range: bool) -> QTensor:
    (scale, zero_point), integers = choose_qparams(ops, x, reduce_range), integer_type(dtype)
    lowest = torch.iinfo(integers).min // (2 if ops.backend.reduces(reduce_range) else 1)
    return quantize(ops, x, scale, zero_point + lowest, integers)


def _dequantize(ops: Dispatcher, value: Any) -> Any:
    def to_float(leaf: Any) -> Any:
        if isinstance(leaf, QTensor):
            return dequantize(ops, leaf)
        return ops.call("aten::to", leaf, torch.float32) if isinstance(leaf, Tensor) else leaf

    return map_leaves(to_float, value)


def _qscheme(ops: Dispatcher, x: QTensor) -> int:
    if x.axis is None:
        return PER_TENSOR_AFFINE
    return PER_CHANNEL_AFFINE_FLOAT_QPARAMS if x.zero_point.is_floating_point() else PER_CHANNEL_AFFINE


def _packing(name: str, ops: Dispatcher, *args: Any) -> Any:
    return packing(ops, name, args)


ADAPTERS |= {
    "aten::quantize_per_tensor": _quantize_per_tensor,
    "aten::quantize_per_tensor_dynamic": _quantize_dynamic,
    "aten::quantize_per_channel": lambda ops, x, scale, zero_point, axis, dtype: quantize_per_channel(
        ops, x, scale, zero_point, axis, integer_type(dtype)
    ),
    "aten::dequantize": _dequantize,
    "aten::int_repr": partial(part, name="data"),
    "aten::q_per_channel_scales": partial(part, name="scale"),
    "aten::q_per_channel_zero_points": partial(part, name="zero_point"),
    "aten::q_per_channel_axis": lambda ops, x: int(x.axis),
    "aten::q_scale": lambda ops, x: x.qparams.scale,
    "aten::q_zero_point": lambda ops, x: x.qparams.zero_point,
    "aten::qscheme": _qscheme,
    **{name: partial(_packing, name) for name in PACKING},
}
