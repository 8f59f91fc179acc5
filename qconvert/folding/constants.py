"""Computes, with NumPy, the weights and scales that a graph derives from its constants."""

import math
import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.folding import quantizers
from qconvert.folding.graphs import GET_ITEM, ModelGraphs
from qconvert.folding.observers import EPS, quantized
from qconvert.folding.quantizers import MOVING_AVERAGE, Quantizer
from qconvert.ir import Node, Value
from qconvert.model import QuantizedArray
from qconvert.model.arrays import INTEGER_TYPES, Array
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.script.values import DTYPE_NAMES, Device, leaves, map_leaves


@dataclass(eq=False)
class Dequantized:
    """A constant float tensor that is the result of dequantizing `source`."""

    source: QuantizedArray


def _permute(x: Any, axes: Any) -> Any:
    if not isinstance(x, Dequantized):
        return x.transpose(axes)
    old, order = x.source, [axis % x.source.values.ndim for axis in axes]
    axis = None if old.axis is None else order.index(old.axis)
    return Dequantized(replace(old, values=old.values.transpose(order), axis=axis))


def _transpose(x: Any, first: int, second: int) -> Any:
    order = list(range(len(_shape(x))))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _shape(x: Any) -> list[int]:
    return list((x.source if isinstance(x, Dequantized) else x).shape)


def _zeros(size: list[int], dtype: int | None = None, **_: Any) -> Array:
    limits.VALUES.check(math.prod(size))
    return np.zeros(size, np.float32 if dtype is None else DTYPE_NAMES[dtype])


def _elementwise(function: Callable[..., Any]) -> Callable[..., Array]:
    def apply(x: Any, *others: Any) -> Array:
        """A number or a 0-d tensor does not widen a float32 tensor, as in torch."""
        x, *operands = (as_array(each) for each in (x, *others))
        if x.dtype.kind != "f" or np.broadcast_shapes(*map(np.shape, (x, *operands))) != x.shape:
            raise TypeError
        return np.asarray(function(x, *(np.asarray(each, x.dtype) for each in operands)))

    return apply


def _to(x: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if DTYPE_NAMES[dtype] != as_array(x).dtype.name:
        raise TypeError
    return x


# These give a number or a list, on which code may branch.
NUMBERS: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, dim=None: _shape(x) if dim is None else _shape(x)[dim],
    "aten::dim": lambda x: len(_shape(x)),
    "aten::len": lambda x: _shape(x)[0],
    "aten::Int": lambda x: int(x.item()),
    "aten::Float": lambda x: float(x.item()),
    "aten::Bool": lambda x: bool(x.item()),
    "aten::item": lambda x: x.item(),
    "prim::device": lambda x: Device("cpu"),
    "prim::dtype": lambda x: DTYPE_NAMES.index(as_array(x).dtype.name),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **NUMBERS,
    **{f"aten::{name}": _elementwise(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("aten::clone", "aten::contiguous", "aten::detach", "aten::alias"), lambda x, **_: x),
    **dict.fromkeys(("aten::reshape", "aten::view"), lambda x, size: as_array(x).reshape(size)),
    "aten::div": _elementwise(operator.truediv),
    "aten::sqrt": _elementwise(np.sqrt),
    "aten::rsqrt": _elementwise(lambda x: 1 / np.sqrt(x)),
    "aten::eq": lambda x, number: np.asarray(x == float(number)),
    "aten::select": lambda x, dim, index: np.asarray(x.take(index, dim)),
    "aten::t": lambda x: _transpose(x, 0, -1),
    "aten::transpose": _transpose,
    "aten::permute": _permute,
    "aten::to": _to,
    "aten::zeros": _zeros,
    "aten::zeros_like": lambda x, dtype=None, **_: _zeros(_shape(x), dtype),
    "aten::dequantize": lambda x: Dequantized(x) if isinstance(x, QuantizedArray) else None,
    "prim::NumToTensor": lambda number: np.asarray(number),
    GET_ITEM: lambda items, index: items[index] if isinstance(items, list | tuple) else None,
}


def as_array(value: Any) -> Array:
    array = value.source.dequantize() if isinstance(value, Dequantized) else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError
    return array


class KnownValues:
    """Knows the result of each node that was added, if its operands are known and it is one of `OPERATORS`."""

    def __init__(self, graphs: ModelGraphs, changing: Container[int] = ()) -> None:
        """`changing` has the `id` of each array and value that some node may write to."""
        self.graphs, self._changing = graphs, changing
        self._values: dict[Value, Any] = {}
        self._bytes = limits.Budget(limits.VIEW_BYTES)
        self._bytes.spend(-16 * sum(getattr(getattr(x, "values", x), "nbytes", 0) for x, _ in graphs.names.values()))

    def of(self, operand: Any) -> Any:
        """Returns the operand with each value replaced by its contents, or None if one is not known."""
        return None if not self.knows(operand) else map_leaves(self._leaf, operand)

    def knows(self, operand: Any) -> bool:
        return all(
            id(leaf) not in self._changing and (not isinstance(leaf, Value) or leaf in self._values)
            for leaf in leaves(operand)
        )

    def add(self, node: Node) -> None:
        if node.writes or not self.knows(node.args):
            return
        try:
            with np.errstate(all="ignore"):
                value = self._computed(node, *self.of((node.positional, node.keywords)))
        except ARGUMENT_ERRORS:
            return
        if value is not None:
            self._values[node.result] = value
            self._bytes.spend(_own_bytes(value))
            path = next((self.graphs.path_of(self._leaf(x)) for x in leaves(node.positional[:1])), "")
            if path and isinstance(value, np.ndarray | QuantizedArray | Dequantized):
                self.graphs.name(value, path)

    def quantizer(self, node: Node) -> Quantizer | None:
        """The parameters of a node that quantizes or dequantizes, if they are known."""
        if not (node.positional and self.knows((node.positional[1:], node.keywords))):
            return None
        args, kwargs = self.of((node.positional[1:], node.keywords))
        try:
            if node.op != MOVING_AVERAGE:
                return quantizers.QUANTIZERS[node.op](*args, **kwargs)
            x = as_array(self.of(node.positional[0])) if self.knows(node.positional[0]) else None
            return quantizers.moving_average(x, *args, **kwargs, eps=self._observer_eps(args[2]))
        except ARGUMENT_ERRORS:
            return None

    def _leaf(self, leaf: Any) -> Any:
        return self._values.get(leaf) if isinstance(leaf, Value) else leaf

    def _computed(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node.op in OPERATORS:
            return OPERATORS[node.op](*args, **kwargs)
        if (found := self.quantizer(node)) is None:
            return None
        x = as_array(args[0])
        axis = None if found.axis is None else range(x.ndim)[found.axis]
        if node.op in quantizers.DEQUANTIZE_DECOMPOSED:
            if x.dtype not in INTEGER_TYPES:
                return None
            scale, zero_point = (np.reshape(part, () if axis is None else -1) for part in found[:2])
            return Dequantized(QuantizedArray(x, scale, zero_point, axis))
        if not (-128 <= found.bounds[0] <= found.bounds[1] <= (127 if found.bounds[0] < 0 else 255)):
            return None
        result = quantized(x, found.scale, found.zero_point, axis, found.bounds)
        if node.op in quantizers.QUANTIZE_DECOMPOSED:
            return result.values
        return result if node.op in quantizers.QUANTIZE else Dequantized(result)

    def _observer_eps(self, min_val: Array) -> float:
        """The operator does not take `eps`, so it is read from the buffer beside `min_val`."""
        wanted = self.graphs.path_of(min_val).removesuffix("min_val") + "eps"
        return next((float(x.item()) for x, path in self.graphs.names.values() if path == wanted), EPS)


def _own_bytes(value: Any) -> int:
    array = getattr(getattr(value, "source", value), "values", value)
    return array.nbytes if isinstance(array, np.ndarray) and array.base is None else 0
