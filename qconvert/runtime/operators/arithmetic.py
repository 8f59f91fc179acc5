"""Sums, products and concatenations of quantized tensors."""

from functools import partial
from typing import Any

import torch

from qconvert.backends import Backend, Kernel
from qconvert.errors import BadInput
from qconvert.messages import warn
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators import activations
from qconvert.runtime.operators.movement import assign, with_out
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, Adapter, Operator, define
from qconvert.tensors import QParams, QTensor

SCALE_TOLERANCE = 1e-4  # torch.cat treats scales that are this close as equal


@define(returns_kernel=True, float_op=torch.add)
def add(backend: Backend, a: QTensor, b: QTensor, scale: float, zero_point: int, relu: bool = False) -> Kernel:
    return backend.add(a, b, _output_qparams([a, b], scale, zero_point), relu)


@define(float_op=torch.mul)
def mul(backend: Backend, a: QTensor, b: QTensor, scale: float, zero_point: int, relu: bool = False) -> QTensor:
    return backend.mul(a, b, _output_qparams([a, b], scale, zero_point), relu)


@define("quantized::matmul", float_op=torch.matmul)
def matmul(backend: Backend, a: QTensor, b: QTensor, scale: float, zero_point: int) -> QTensor:
    return backend.in_float(torch.matmul, _output_qparams([a, b], scale, zero_point), a, b)


@define(returns_kernel=True, float_op=torch.cat)
def cat(
    backend: Backend, tensors: list[QTensor], dim: int, scale: float, zero_point: int, relu: bool = False
) -> Kernel:
    target = _output_qparams(tensors, scale, zero_point)
    if not all(x.shape for x in tensors):
        raise BadInput("it concatenates a zero-dimensional tensor")
    return backend.cat(tensors, dim, target, relu)


def _output_qparams(tensors: list[QTensor], scale: float, zero_point: int) -> QParams:
    _check_same_dtype(tensors)
    return tensors[0].with_qparams(scale, zero_point)


def _check_same_dtype(tensors: list[QTensor]) -> None:
    if not all(isinstance(x, QTensor) for x in tensors):
        raise BadInput("it is given a float tensor where it takes a quantized one", "Quantize every operand.")
    if len({x.qparams.dtype for x in tensors}) > 1:
        raise BadInput("its inputs are quantized to different integer types", "Quantize them all to the same type.")


def _add_scalar(ops: Dispatcher, x: QTensor, number: float) -> QTensor:
    """Add a scalar by moving the zero point. If that would leave the dtype's range, the scale grows too."""
    steps, (low, high) = round(number / x.scale), x.qparams.bounds
    moved = x.zero_point - steps
    scale = x.scale * ((max(high, moved) - min(low, moved)) / (high - low))
    return activations.activation(ops, x, scale, min(max(moved, low), high), "add", (steps * x.scale,))


def _mul_scalar(ops: Dispatcher, x: QTensor, number: float) -> QTensor:
    zero_point = x.zero_point if number > 0 else sum(x.qparams.bounds) - x.zero_point
    output_qparams = (abs(number) * x.scale, zero_point) if number else (1.0, 0)
    return activations.activation(ops, x, *output_qparams, "mul", (number,))


def _binary(
    on_tensors: Operator, with_scalar: Adapter, relu: bool, ops: Dispatcher, a: Any, b: Any, *rest: Any
) -> QTensor:
    """Handles every overload: (a, b, scale, zero_point), (a, number), (number, a), and the first two with `out`."""
    out = rest[0] if len(rest) == 1 else None
    if isinstance(a, QTensor) and (isinstance(b, QTensor) or len(rest) == 2):
        result = on_tensors(ops, a, b, *(out.qparams[:2] if out else rest), relu)
    else:
        x, number = (a, b) if isinstance(a, QTensor) else (b, a)
        result = with_scalar(ops, x, ops.number(number))
        result = activations.relu(ops, result) if relu else result
    return assign(ops, out, result) if out else result


def _cat(
    relu: bool, ops: Dispatcher, tensors: list[QTensor], dim: int, scale: float | None = None, zero_point: Any = None
) -> QTensor:
    first = tensors[0].qparams
    return cat(ops, tensors, dim, scale or first.scale, first.zero_point if zero_point is None else zero_point, relu)


def _cat_out(relu: bool, ops: Dispatcher, tensors: list[QTensor], dim: int, out: QTensor) -> QTensor:
    return assign(ops, out, cat(ops, tensors, dim, out.scale, out.zero_point, relu))


# `torch.cat` of tensors with different qparams. It is an operator of its own so that `verify` can warn of it.
unequal_cat = define(name="unequal_cat", returns_kernel=True, float_op=torch.cat)(cat.function)


def _torch_cat(ops: Dispatcher, tensors: list[QTensor], dim: int = 0) -> QTensor:
    _check_same_dtype(tensors)
    scale, zero_point, _ = tensors[0].qparams
    if all(abs(x.scale - scale) < SCALE_TOLERANCE and x.zero_point == zero_point for x in tensors):
        return cat(ops, tensors, dim, scale, zero_point)
    cause = "torch.cat is given unlike scales or zero points, and clips every input to the range of the first"
    warn(ops.layer, f"{cause}. Use FloatFunctional.cat.")
    return unequal_cat(ops, tensors, dim, scale, zero_point)


def _stack(ops: Dispatcher, tensors: list[QTensor], dim: int = 0) -> QTensor:
    return _torch_cat(ops, [ops.call("aten::unsqueeze", x, dim) for x in tensors], dim)


def _join(rank: int, dim: int, ops: Dispatcher, tensors: list[QTensor]) -> QTensor:
    """hstack, vstack and dstack: give each tensor at least `rank` axes, then concatenate along `dim`."""
    tensors = [ops.call(f"aten::atleast_{rank}d", x) for x in tensors]
    return _torch_cat(ops, tensors, min(dim, tensors[0].ndim - 1))


ADAPTERS |= {
    **{
        f"quantized::{name}{scalar}{'_relu' * relu}{out}": partial(_binary, on_tensors, with_scalar, relu)
        for name, on_tensors, with_scalar in (("add", add, _add_scalar), ("mul", mul, _mul_scalar))
        for scalar in ("", "_scalar")
        for relu in (False, True)
        for out in ("", "_out")
    },
    **{f"quantized::cat{'_relu' * relu}": partial(_cat, relu) for relu in (False, True)},
    **{f"quantized::cat{'_relu' * relu}_out": partial(_cat_out, relu) for relu in (False, True)},
}
QUANTIZED_ADAPTERS |= {
    **{f"aten::{name}": with_out(_torch_cat) for name in ("cat", "concat", "concatenate")},
    "aten::stack": _stack,
    "aten::hstack": partial(_join, 1, 1),
    "aten::vstack": partial(_join, 2, 0),
    "aten::dstack": partial(_join, 3, 2),
}
