"""Operators that move, select or overwrite the integers of a quantized tensor, and compute no new ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends.rounding import quantize_scalar
from qconvert.errors import BadInput
from qconvert.ir.ops import REARRANGING
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.conversion import dequantize, quantize
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, Adapter, define
from qconvert.script.values import map_leaves
from qconvert.tensors import INTEGERS_OF, AnyTensor, Dtype, QParams, QTensor, data_of, dtype_name, integer_type

RESHAPING_IN_PLACE = "squeeze_ t_ transpose_ unsqueeze_".split()
# These return values, which keep the input's qparams, and may also return indices.
SELECTING = "max min sort topk".split()
COMPARING = "eq ge greater greater_equal gt le less less_equal lt ne not_equal".split()


@define()
def int_repr(backend: Backend, x: QTensor) -> Tensor:
    """Unlike torch's `int_repr`, this returns the integers without copying them."""
    return x.with_data(x.data).data  # `with_data` raises for a per-channel tensor


@define()
def make_quantized(backend: Backend, data: Tensor, scale: float, zero_point: int) -> QTensor:
    return QTensor(data, scale, zero_point)


@define()
def assign(backend: Backend, target: QTensor, source: QTensor) -> QTensor:
    """Copies in place. As in torch, the target also takes the source's scale and zero point."""
    if target.qparams.dtype != source.qparams.dtype:
        raise BadInput(f"it writes {source.qparams.dtype} into a quantized tensor of {target.qparams.dtype}")
    if not target.data.numel():  # an empty `out` is resized
        target.data = torch.empty_like(source.data)
    target.data.copy_(source.data)
    target.scale, target.zero_point = source.scale, source.zero_point
    return target


def in_place(adapter: Adapter) -> Adapter:
    return lambda ops, x, *args, **kwargs: assign(ops, x, adapter(ops, x, *args, **kwargs))


def with_out(adapter: Adapter) -> Adapter:
    """Adds support for `out=` to an adapter."""

    def wrapper(ops: Dispatcher, *args: Any, out: AnyTensor | None = None, **kwargs: Any) -> Any:
        result = adapter(ops, *args, **kwargs)
        if out is None:
            return result
        if isinstance(out, QTensor):
            return assign(ops, out, result)
        return ops.call("aten::copy_", out, result)

    return wrapper


def on_integers(name: str, ops: Dispatcher, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    others = map_leaves(lambda leaf: int_repr(ops, leaf) if isinstance(leaf, QTensor) else leaf, args)
    return ops.call(name, int_repr(ops, x), *others, **kwargs)


def move(name: str, ops: Dispatcher, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    moved = on_integers(name, ops, x, *args, **kwargs)
    return map_leaves(lambda data: make_quantized(ops, data, x.scale, x.zero_point), moved)


def _modify(name: str, ops: Dispatcher, x: QTensor, *args: Any, **kwargs: Any) -> QTensor:
    on_integers(name, ops, x, *args, **kwargs)
    return x


def _select(name: str, ops: Dispatcher, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    result = on_integers(name, ops, x, *args, **kwargs)
    if isinstance(result, Tensor):
        return make_quantized(ops, result, x.scale, x.zero_point)
    return make_quantized(ops, result[0], x.scale, x.zero_point), result[1]


def _compare(name: str, ops: Dispatcher, *operands: AnyTensor | float) -> Tensor:
    return ops.call(name, *(dequantize(ops, x) if isinstance(x, QTensor) else x for x in operands))


def _equal(ops: Dispatcher, a: AnyTensor, b: AnyTensor) -> bool:
    if not (isinstance(a, QTensor) and isinstance(b, QTensor)):
        return False
    return a.qparams == b.qparams and on_integers("aten::equal", ops, a, b)


def _constant_pad(ops: Dispatcher, x: QTensor, sizes: list[int], value: float = 0) -> QTensor:
    return move("aten::constant_pad_nd", ops, x, sizes, quantize_scalar(value, x.qparams))


def _pad(ops: Dispatcher, x: QTensor, sizes: list[int], mode: str = "constant", value: float | None = None) -> QTensor:
    return _constant_pad(ops, x, sizes, value or 0) if mode == "constant" else move("aten::pad", ops, x, sizes, mode)


def _fill(ops: Dispatcher, x: QTensor, value: Tensor | float) -> QTensor:
    return _modify("aten::fill_", ops, x, quantize_scalar(ops.number(value), x.qparams))


def _masked_fill(ops: Dispatcher, x: QTensor, mask: Tensor, value: Tensor | float) -> QTensor:
    return _modify("aten::masked_fill_", ops, x, mask, quantize_scalar(ops.number(value), x.qparams))


def _index_put(
    ops: Dispatcher, x: QTensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> QTensor:
    return _modify("aten::index_put_", ops, x, indices, quantize(ops, values, *x.qparams))


def _copy(ops: Dispatcher, target: QTensor, source: AnyTensor, non_blocking: bool = False) -> QTensor:
    return assign(ops, target, source if isinstance(source, QTensor) else quantize(ops, source, *target.qparams))


def _on_copy(adapter: Adapter) -> Adapter:
    return lambda ops, x, *args, **kwargs: adapter(ops, move("aten::clone", ops, x), *args, **kwargs)


def _zeros(ops: Dispatcher, size: list[int], qparams: QParams) -> QTensor:
    data = ops.call("aten::full", size, qparams.zero_point, dtype=qparams.dtype)
    return make_quantized(ops, data, qparams.scale, qparams.zero_point)


def _new_full(
    ops: Dispatcher, x: QTensor, size: list[int], value: Tensor | float, *, dtype: Dtype | None = None, **_: Any
) -> AnyTensor:
    if dtype is not None and dtype_name(dtype) not in INTEGERS_OF:
        return ops.call("aten::full", size, value, dtype=dtype)
    zeros = _zeros(ops, size, x.qparams)
    return _fill(ops, zeros, value) if value else zeros


def _empty_quantized(
    ops: Dispatcher, size: list[int], *, dtype: Dtype, scale: float = 1.0, zero_point: int = 0, **_: Any
) -> QTensor:
    return _zeros(ops, size, QParams(scale, zero_point, integer_type(dtype)).checked())


ADAPTERS |= {
    "aten::_empty_affine_quantized": _empty_quantized,
    "aten::_index_put_impl_": lambda ops, *args: ops.call("aten::index_put_", *args[:4]),
}
QUANTIZED_ADAPTERS |= {
    **{f"aten::{name}": with_out(partial(move, f"aten::{name}")) for name in REARRANGING},
    **{f"aten::{name}": partial(_modify, f"aten::{name}") for name in RESHAPING_IN_PLACE},
    **{f"aten::{name}": with_out(partial(_select, f"aten::{name}")) for name in SELECTING},
    **{f"aten::{name}": with_out(partial(_compare, f"aten::{name}")) for name in COMPARING},
    **{f"aten::{name}": partial(on_integers, f"aten::{name}") for name in ("argmax", "argmin", "argsort")},
    "aten::equal": _equal,
    "aten::constant_pad_nd": _constant_pad,
    "aten::pad": _pad,
    "aten::copy_": _copy,
    "aten::fill_": _fill,
    "aten::zero_": partial(_fill, value=0),
    "aten::masked_fill_": _masked_fill,
    "aten::masked_fill": _on_copy(_masked_fill),
    "aten::index_put_": _index_put,
    "aten::index_put": _on_copy(_index_put),
    "aten::new_full": _new_full,
    "aten::new_zeros": partial(_new_full, value=0),
    "aten::new_ones": partial(_new_full, value=1),
    "aten::full_like": lambda ops, x, value, **options: _new_full(ops, x, list(x.shape), value, **options),
    "aten::zeros_like": lambda ops, x, **options: _new_full(ops, x, list(x.shape), 0, **options),
    "aten::ones_like": lambda ops, x, **options: _new_full(ops, x, list(x.shape), 1, **options),
    "aten::type_as": lambda ops, x, other: ops.call("aten::to", x, other),
    "aten::_shape_as_tensor": partial(on_integers, "aten::_shape_as_tensor"),
    "aten::expand_as": lambda ops, x, other: ops.call("aten::expand", x, list(data_of(other).shape)),
    "aten::reshape_as": lambda ops, x, other: ops.call("aten::reshape", x, list(data_of(other).shape)),
}
