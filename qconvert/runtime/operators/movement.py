"""Operators that move, select or overwrite the integers of a quantized tensor, and compute no new ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import BadInput, Unsupported
from qconvert.runtime.backends import Backend, rounding
from qconvert.runtime.calls import Caller, Form, operator
from qconvert.runtime.operators.conversion import dequantize, quantize
from qconvert.runtime.tensors import INTEGERS_OF, Grid, QTensor, data_of, dtype_name, integer_type
from qconvert.script.values import map_leaves

# Each tensor that these return holds the input's integers.
MOVING = """adjoint alias as_strided atleast_1d atleast_2d atleast_3d broadcast_to channel_shuffle chunk clone
contiguous detach diagonal dsplit expand flatten flip fliplr flipud gather hsplit index index_select lift_fresh
moveaxis movedim mT narrow numpy_T permute pixel_shuffle pixel_unshuffle ravel
reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
replication_pad3d reshape roll rot90 select slice split split_with_sizes squeeze swapaxes swapdims t tensor_split
tile transpose unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze vsplit""".split()
RESHAPING_IN_PLACE = "squeeze_ t_ transpose_ unsqueeze_".split()
# Only the first does; the second holds indices.
SELECTING = "max min sort topk".split()
COMPARING = "eq ge greater greater_equal gt le less less_equal lt ne not_equal".split()


@operator
def unwrap(backend: Backend, x: QTensor) -> Tensor:
    """The integers themselves, not a copy."""
    return x.holding(x.data).data  # which refuses a scale for each channel


@operator
def wrap(backend: Backend, data: Tensor, scale: float, zero_point: int) -> QTensor:
    return QTensor(data, scale, zero_point)


@partial(operator, writes=(0,))
def assign(backend: Backend, target: QTensor, source: QTensor) -> QTensor:
    """The target takes the source's grid too, as in torch."""
    if target.grid.dtype != source.grid.dtype:
        raise BadInput(f"it writes {source.grid.dtype} into a quantized tensor of {target.grid.dtype}")
    if not target.data.numel():  # an empty `out` is resized
        target.data = torch.empty_like(source.data)
    target.data.copy_(source.data)
    target.scale, target.zero_point = source.scale, source.zero_point
    return target


def in_place(form: Form) -> Form:
    return lambda run, x, *args, **kwargs: assign(run, x, form(run, x, *args, **kwargs))


def with_out(form: Form) -> Form:
    """For an operator that may be given `out=`."""

    def either(run: Caller, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = form(run, *args, **kwargs)
        if out is None:
            return result
        if isinstance(out, QTensor):
            return assign(run, out, result)
        return run.call("aten::copy_", out, result)

    return either


def level(value: float, grid: Grid) -> int:
    """The integer that stands for a number."""
    low, high = grid.bounds
    steps = min(high, max(low, value * rounding.inverse(grid.scale) + grid.zero_point))
    return min(round(rounding.single(steps)), high)


def on_integers(name: str, run: Caller, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    others = map_leaves(lambda leaf: unwrap(run, leaf) if isinstance(leaf, QTensor) else leaf, args)
    return run.call(name, unwrap(run, x), *others, **kwargs)


def move(name: str, run: Caller, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    return map_leaves(lambda data: wrap(run, data, x.scale, x.zero_point), on_integers(name, run, x, *args, **kwargs))


def _change(name: str, run: Caller, x: QTensor, *args: Any, **kwargs: Any) -> QTensor:
    on_integers(name, run, x, *args, **kwargs)
    return x


def _select(name: str, run: Caller, x: QTensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Tensor | QTensor) for value in args):
        raise Unsupported(
            f"{name} is given two tensors, one quantized, which torch refuses too", "Dequantize it first."
        )
    result = on_integers(name, run, x, *args, **kwargs)
    if isinstance(result, Tensor):
        return wrap(run, result, x.scale, x.zero_point)
    return wrap(run, result[0], x.scale, x.zero_point), result[1]


def _compare(name: str, run: Caller, *operands: Any) -> Tensor:
    return run.call(name, *(dequantize(run, x) if isinstance(x, QTensor) else x for x in operands))


def _equal(run: Caller, a: Any, b: Any) -> bool:
    is_alike = isinstance(a, QTensor) and isinstance(b, QTensor) and a.grid == b.grid
    return is_alike and on_integers("aten::equal", run, a, b)


def _constant_pad(run: Caller, x: QTensor, sizes: list[int], value: float = 0) -> QTensor:
    return move("aten::constant_pad_nd", run, x, sizes, level(value, x.grid))


def _pad(run: Caller, x: QTensor, sizes: list[int], mode: str = "constant", value: float | None = None) -> QTensor:
    return _constant_pad(run, x, sizes, value or 0) if mode == "constant" else move("aten::pad", run, x, sizes, mode)


def _fill(run: Caller, x: QTensor, value: Any) -> QTensor:
    return _change("aten::fill_", run, x, level(run.number(value), x.grid))


def _masked_fill(run: Caller, x: QTensor, mask: Tensor, value: Any) -> QTensor:
    return _change("aten::masked_fill_", run, x, mask, level(run.number(value), x.grid))


def _index_put(run: Caller, x: QTensor, indices: Any, values: Tensor, accumulate: bool = False) -> QTensor:
    if accumulate:
        raise Unsupported("it accumulates into a quantized tensor, which torch refuses too", "Dequantize it first.")
    return _change("aten::index_put_", run, x, indices, quantize(run, values, *x.grid))


def _copy(run: Caller, target: Any, source: Any, non_blocking: bool = False) -> QTensor:
    if not isinstance(target, QTensor):
        raise Unsupported(
            "it copies a quantized tensor into a float one, which torch refuses too", "Dequantize it first."
        )
    return assign(run, target, source if isinstance(source, QTensor) else quantize(run, source, *target.grid))


def _on_copy(form: Form) -> Form:
    return lambda run, x, *args, **kwargs: form(run, move("aten::clone", run, x), *args, **kwargs)


def blank(run: Caller, size: Any, grid: Grid) -> QTensor:
    return wrap(run, run.call("aten::full", size, grid.zero_point, dtype=grid.dtype), grid.scale, grid.zero_point)


def _new_full(run: Caller, x: QTensor, size: Any, value: Any, *, dtype: Any = None, **_: Any) -> Any:
    if dtype is not None and dtype_name(dtype) not in INTEGERS_OF:
        return run.call("aten::full", size, value, dtype=dtype)
    zeros = blank(run, size, x.grid)
    return _fill(run, zeros, value) if value else zeros


def _empty_quantized(run: Caller, size: Any, *, dtype: Any, scale: float = 1.0, zero_point: int = 0, **_: Any) -> Any:
    return blank(run, size, Grid(scale, zero_point, integer_type(dtype)).checked())


FORMS: dict[str, Form] = {
    "aten::_empty_affine_quantized": _empty_quantized,
    "aten::_index_put_impl_": lambda run, *args: run.call("aten::index_put_", *args[:4]),
}
ON_QUANTIZED: dict[str, Form] = {
    **{f"aten::{name}": with_out(partial(move, f"aten::{name}")) for name in MOVING},
    **{f"aten::{name}": partial(_change, f"aten::{name}") for name in RESHAPING_IN_PLACE},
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
    "aten::full_like": lambda run, x, value, **options: _new_full(run, x, list(x.shape), value, **options),
    "aten::zeros_like": lambda run, x, **options: _new_full(run, x, list(x.shape), 0, **options),
    "aten::ones_like": lambda run, x, **options: _new_full(run, x, list(x.shape), 1, **options),
    "aten::type_as": lambda run, x, other: run.call("aten::to", x, other),
    "aten::_shape_as_tensor": partial(on_integers, "aten::_shape_as_tensor"),
    "aten::expand_as": lambda run, x, other: run.call("aten::expand", x, list(data_of(other).shape)),
    "aten::reshape_as": lambda run, x, other: run.call("aten::reshape", x, list(data_of(other).shape)),
}
