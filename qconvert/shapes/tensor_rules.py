"""The shapes that other operators give: element-wise ones, reductions, views and new tensors."""

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from qconvert.script.values import DTYPE_NAMES
from qconvert.shapes.layer_rules import FLOATS, named, twice
from qconvert.shapes.sizes import Lost, SymSize, require
from qconvert.shapes.tensors import (
    TENSORS,
    Rule,
    Shape,
    Shaped,
    Tensor,
    broadcast,
    dtype_of,
    is_one,
    larger,
    like,
    position,
    product,
    same,
    smaller,
    takes,
)

END = 2**62  # torch writes a larger number for "to the end"
MOST_PARTS = 1000  # of a split


def number_in(x: Any) -> Any:
    """The value of a number, or of a tensor with one element, or None if it is not known."""
    if isinstance(x, np.ndarray):
        return x.item() if x.size == 1 and x.dtype.kind in "biuf" else None
    return getattr(x, "number", None) if isinstance(x, TENSORS) else x


def _unchanged(x: Tensor, *_: Any, **__: Any) -> Shaped:
    return like(x, x.shape)


def _converted(x: Tensor, *_: Any, dtype: Any = None, **__: Any) -> Shaped:
    return Shaped(x.shape, DTYPE_NAMES[dtype] if type(dtype) is int else None)


def _filled_like(x: Tensor, *_: Any, dtype: Any = None, **__: Any) -> Shaped:
    return _converted(x, dtype=dtype) if dtype is not None or not isinstance(x, np.ndarray) else _unchanged(x)


def _elementwise(*args: Any, **_: Any) -> Shaped:
    return Shaped(broadcast(*(each.shape for each in args if isinstance(each, TENSORS))))


def _arithmetic(function: Callable[[Any, Any], Any], x: Any, other: Any, *rest: Any, **kwargs: Any) -> Shaped:
    """A trace computes sizes in integer tensors without axes."""
    shape, numbers = _elementwise(x, other).shape, [number_in(x), number_in(other)]
    is_plain = all(each == 1 for each in (*rest, *kwargs.values()))
    is_known = is_plain and not shape and all(isinstance(each, int | SymSize) for each in numbers)
    return Shaped(shape, number=function(*numbers) if is_known else None)


def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Shaped:
    if rounding_mode is None:
        return _elementwise(x, other)
    return _arithmetic(operator.floordiv if rounding_mode == "floor" else lambda a, b: math.trunc(a / b), x, other)


def _reduced(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Shaped:
    dims = [dim] if type(dim) is int else dim or range(len(x.shape))
    axes = {position(each, len(x.shape)) for each in dims}
    return Shaped(1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes)


def _spread(x: Tensor, dim: Any = None, unbiased: Any = True, keepdim: bool = False, **_: Any) -> Shaped:
    return _reduced(x, None if type(dim) is bool else dim, keepdim)


def _extreme(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, TENSORS):
        return _elementwise(x, dim)
    return _reduced(x) if dim is None else (_reduced(x, dim, keepdim), _reduced(x, dim, keepdim))


def _reshaped(x: Tensor, sizes: Shape) -> Shaped:
    inferred = [index for index, size in enumerate(sizes) if type(size) is int and size == -1]
    old, new = list(x.shape), [size for index, size in enumerate(sizes) if index not in inferred]
    if 0 in [size for size in new if type(size) is int]:
        raise Lost
    for size in [size for size in new if isinstance(size, SymSize)]:  # the batch usually stands on both sides
        if any(size is each for each in old):
            old, new = _without(old, size), _without(new, size)
    if not inferred:
        same(product(old), product(new))
        rest = None
    else:
        rest = _quotient(old, product(new))
    if len(sizes) == 2 and len(x.shape) > 1:
        _note_one_row(list(x.shape), *sizes)
    return like(x, [rest if index in inferred else size for index, size in enumerate(sizes)])


def _quotient(sizes: Shape, divisor: Any) -> Any:
    factor = product(size for size in sizes if type(size) is int)
    if type(divisor) is int and factor % divisor == 0:
        return product([factor // divisor, *(size for size in sizes if isinstance(size, SymSize))])
    require(product(sizes) % divisor == 0)
    return product(sizes) // divisor


def _without(sizes: Shape, size: SymSize) -> Shape:
    index = [each is size for each in sizes].index(True)
    return sizes[:index] + sizes[index + 1 :]


def _note_one_row(shape: Shape, rows: Any, width: Any) -> None:
    """`view(-1, N)` before a linear layer also runs on larger images, and then makes several rows of each."""
    batch, *sample = shape
    last_open = max((index for index, size in enumerate(sample) if isinstance(size, SymSize)), default=None)
    if last_open is None or type(rows) is not int:
        return
    if rows != -1:
        holds = batch == rows
    elif type(width) is int and product(sample[last_open + 1 :]) % width:  # otherwise rows of tokens or boxes are meant
        holds = product(sample) == width
    else:
        return
    if isinstance(holds, SymSize):
        holds.conditions.one_row += [holds] if holds.axes else []
        holds.conditions.is_complete &= bool(holds.axes)


def _flattened(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Shaped:
    shape = list(x.shape) or [1]
    start, end = (position(dim, len(shape)) for dim in (start_dim, end_dim))
    require(start <= end)
    return like(x, [*shape[:start], product(shape[start : end + 1]), *shape[end + 1 :]])


def _unflattened(x: Tensor, dim: int, sizes: Shape) -> Shaped:
    shape, axis = list(x.shape), position(dim, len(x.shape))
    return like(x, [*shape[:axis], *_reshaped(Shaped([shape[axis]]), sizes).shape, *shape[axis + 1 :]])


def _permuted(x: Tensor, dims: list[int]) -> Shaped:
    require(len(dims) == len(x.shape))
    return like(x, [x.shape[position(dim, len(dims))] for dim in dims])


def _transposed(x: Tensor, dim0: int, dim1: int) -> Shaped:
    shape = list(x.shape)
    first, second = position(dim0, len(shape)), position(dim1, len(shape))
    return like(x, [shape[{first: second, second: first}.get(axis, axis)] for axis in range(len(shape))])


def _transposed_matrix(x: Tensor) -> Shaped:
    require(len(x.shape) <= 2)
    return like(x, x.shape[::-1])


def _unsqueezed(x: Tensor, dim: int) -> Shaped:
    axis = position(dim, len(x.shape) + 1)
    return like(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def _squeezed(x: Tensor, dim: Any = None) -> Shaped:
    dims = range(len(x.shape)) if dim is None else dim if isinstance(dim, list) else [dim]
    axes = {position(each, len(x.shape)) for each in dims}
    return like(x, [size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


def _with_size(x: Tensor, dim: int, change: Callable[[Any], Shape]) -> Shaped:
    require(len(x.shape) > 0)
    axis = position(dim, len(x.shape))
    return like(x, [*x.shape[:axis], *change(x.shape[axis]), *x.shape[axis + 1 :]])


def _selected(x: Tensor, dim: int, index: Any) -> Shaped:
    def dropped(size: Any) -> Shape:
        require((index < size) & (-index <= size))
        return []

    return _with_size(x, dim, dropped)


def _sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Shaped:
    def bound(index: Any, size: Any) -> Any:
        if type(index) is int and index >= 0:
            return index and smaller(index, size)
        return smaller(larger(index + size * (index < 0), 0), size)

    def length(size: Any) -> Shape:
        first = bound(0 if start is None else start, size)
        last = size if end is None or end is size or (type(end) is int and end > END) else bound(end, size)
        span = last if type(first) is int and first == 0 else larger(last - first, 0)
        return [span if is_one(step) else (span + (step - 1)) // step]

    return _with_size(x, dim, length)


def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Shaped]:
    total = x.shape[position(dim, len(x.shape))]
    if isinstance(sizes, list):
        same(total, sum(sizes))
    else:
        total, each = operator.index(total), operator.index(sizes)
        if total > each * MOST_PARTS:
            raise Lost
        sizes = [end - start for start, end in pairwise([*range(0, total, each), total])]
    return [_with_size(x, dim, partial(lambda size, _: [size], size)) for size in sizes]


def _chunks(x: Tensor, chunks: int, dim: int = 0) -> list[Shaped]:
    return _split(x, -(-x.shape[position(dim, len(x.shape))] // chunks), dim)


def _unbound(x: Tensor, dim: int = 0) -> list[Shaped]:
    return [_selected(part, dim, 0) for part in _split(x, 1, dim)]


def _largest(x: Tensor, k: Any, dim: int = -1, *_: Any) -> Shaped:
    require(k <= (_size(x, dim) if x.shape else 1))
    return _with_size(x, dim, lambda size: [k]) if x.shape else Shaped([])


def _grids(tensors: list[Tensor], indexing: str = "ij") -> list[Shaped]:
    sizes = [product(x.shape) for x in tensors]
    return [Shaped(sizes if indexing == "ij" else [*sizes[1::-1], *sizes[2:]]) for _ in tensors]


def _concatenated(tensors: list[Tensor], dim: int = 0, *_: Any, **__: Any) -> Shaped:
    shapes = [list(x.shape) for x in tensors]
    if len(set(map(len, shapes))) > 1 and 1 in map(len, shapes):  # torch skips an empty vector
        raise Lost
    require(len(set(map(len, shapes))) == 1)
    shape, axis = shapes[0], position(dim, len(shapes[0]))
    for other in shapes[1:]:
        shape = [a + b if index == axis else same(a, b) for index, (a, b) in enumerate(zip(shape, other, strict=True))]
    return Shaped(shape)


def _padded(x: Tensor, pad: Shape, *_: Any, **__: Any) -> Shaped:
    shape = list(x.shape)
    require(len(pad) <= 2 * len(shape))
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        shape[-axis] = shape[-axis] + (before + after)
    return like(x, shape)


def _expanded(x: Tensor, sizes: Shape, **_: Any) -> Shaped:
    added = len(sizes) - len(x.shape)
    require(added >= 0 and not any(type(size) is int and size == -1 for size in sizes[:added]))
    old = [1] * added + list(x.shape)
    new = [before if type(size) is int and size == -1 else size for before, size in zip(old, sizes, strict=True)]
    for size, wanted in zip(broadcast(old, new), new, strict=True):
        same(size, wanted)
    return like(x, new)


def _repeated(x: Tensor, repeats: Shape) -> Shaped:
    require(len(repeats) >= len(x.shape))
    old = [1] * (len(repeats) - len(x.shape)) + list(x.shape)
    return like(x, map(product, zip(old, repeats, strict=True)))


def _pixel_shuffled(x: Tensor, factor: int) -> Shaped:
    require(len(x.shape) >= 3)
    *outer, channels, height, width = x.shape
    return like(x, [*outer, channels // factor**2, height * factor, width * factor])


def _size(x: Tensor, dim: int | None = None) -> Any:
    require(dim is None or len(x.shape) > 0)
    return list(x.shape) if dim is None else x.shape[position(dim, len(x.shape))]


def _new(size: Shape, *_: Any, dtype: Any = None, **__: Any) -> Shaped:
    return _converted(Shaped(size), dtype=dtype)


def _arange(*bounds: Any, **_: Any) -> Shaped:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_plain = type(start) is int and start == 0 and is_one(step) and not isinstance(end, float)
    return Shaped([end if is_plain else math.ceil((end - start) / step)])


def _and_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


def _quantized(names: str) -> str:
    return " ".join(f"quantized::{name}" for name in names.split())


_KEEPING_DTYPE = """alpha_dropout celu dropout elu feature_dropout gelu hardsigmoid hardswish hardtanh leaky_relu mish
neg relu relu6 selu silu threshold tril triu"""
_MOVING = "alias channel_shuffle clone contiguous cpu flip roll prelu softplus prim::data"
_QUANTIZED_UNARY = """add_scalar add_scalar_relu celu clamp dropout elu hardswish leaky_relu mul_scalar mul_scalar_relu
prelu relu6 sigmoid softmax threshold"""
_ELEMENTWISE = """_add_relu abs atan2 ceil clamp clamp_max clamp_min clip cos eq erf exp floor ge gt le log log10 log1p
log2 logical_and logical_not logical_or lt masked_fill ne pow reciprocal round rsqrt sigmoid sign sin sqrt square
tanh"""
_CONVERTING = """to type_as dequantize int_repr cumsum softmax log_softmax _softmax _log_softmax log_sigmoid
fake_quantize_per_tensor_affine fake_quantize_per_channel_affine"""
_PADS = " ".join(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3))
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "remainder": operator.mod}

RULES: dict[str, Rule] = {
    **named(f"{_and_in_place(_KEEPING_DTYPE)} {_MOVING} {_quantized(_QUANTIZED_UNARY)}", _unchanged),
    **named(f"{_and_in_place(_ELEMENTWISE)} maximum minimum rsub __and__ __or__ bitwise_not", _elementwise),
    **named("div.old div_.old true_divide", _elementwise),
    **named(_quantized("add add_relu mul mul_relu"), lambda x, other, *_, **__: _elementwise(x, other)),
    **{f"aten::{name}{end}": partial(_arithmetic, each) for name, each in _ARITHMETIC.items() for end in ("", "_")},
    "aten::floor_divide": partial(_arithmetic, operator.floordiv),
    **named("div div_", _div),
    "aten::where": lambda condition, x, other: _elementwise(condition, x, other),
    **named("copy_ fill_ zero_", _unchanged),
    **named(_CONVERTING, _converted),
    **named("zeros_like ones_like full_like empty_like rand_like randn_like", _filled_like),
    **named("quantize_per_tensor quantize_per_tensor_dynamic", lambda x, *_, **__: Shaped(takes(x, FLOATS))),
    "aten::detach": lambda x: Shaped(x.shape, dtype_of(x), number_in(x)),
    "prim::NumToTensor": lambda number: Shaped([], number=number),
    **named("mean sum amax amin argmax argmin logsumexp all any prod", _reduced),
    **named("norm linalg_vector_norm", lambda x, order=2, *args, **kwargs: _reduced(x, *args, **kwargs)),
    "aten::topk": twice(_largest),
    "aten::gather": lambda x, dim, index, **_: Shaped(index.shape),
    **named("std var", _spread),
    **named("max min", _extreme),
    **named("view reshape _unsafe_view", _reshaped),
    **named("view_as reshape_as", lambda x, other: _reshaped(x, list(other.shape))),
    "aten::flatten": _flattened,
    "aten::unflatten": _unflattened,
    "aten::permute": _permuted,
    "aten::transpose": _transposed,
    "aten::t": _transposed_matrix,
    "aten::unsqueeze": _unsqueezed,
    "aten::squeeze": _squeezed,
    "aten::select": _selected,
    "aten::slice": _sliced,
    "aten::narrow": lambda x, dim, start, length: _with_size(x, dim, lambda size: [length]),
    "aten::index_select": lambda x, dim, index: _with_size(x, dim, lambda size: [product(index.shape)]),
    **named("split split_with_sizes", _split),
    "aten::chunk": _chunks,
    "aten::unbind": _unbound,
    "aten::glu": lambda x, dim=-1: _with_size(x, dim, lambda size: [size // 2]),
    "aten::meshgrid": _grids,
    **named(f"cat concat {_quantized('cat cat_relu')}", _concatenated),
    "aten::stack": lambda tensors, dim=0: _concatenated([_unsqueezed(x, dim) for x in tensors], dim),
    **named(f"pad constant_pad_nd {_PADS}", _padded),
    "aten::expand": _expanded,
    "aten::expand_as": lambda x, other: _expanded(x, list(other.shape)),
    "aten::repeat": _repeated,
    "aten::pixel_shuffle": _pixel_shuffled,
    **named("size prim::shape", _size),
    "aten::len": lambda x: _size(x, 0),
    "aten::dim": lambda x: len(x.shape),
    "aten::numel": lambda x: product(x.shape),
    **named("zeros ones empty full rand randn", _new),
    **named("new_zeros new_ones new_empty new_full", lambda x, size, *_, **__: Shaped(size)),
    "aten::arange": _arange,
}
