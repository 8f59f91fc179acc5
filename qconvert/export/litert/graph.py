"""A LiteRT graph while it is built. Transposing and reshaping are put off until an operator needs them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
BYTES = (torch.uint8, torch.int8)


class Element(NamedTuple):
    """The type of a tensor's elements. Both of torch's 8-bit types are written as LiteRT's quantized int8.

    Plain bytes have a scale of 1. A weight or a bias may have a scale and a zero point for each index of `axis`.
    """

    dtype: torch.dtype
    scale: Any = 1.0
    zero_point: Any = 0
    axis: int = 0


FLOAT, INT32, BOOL = Element(torch.float32), Element(torch.int32), Element(torch.bool)


@dataclass(eq=False)
class Tensor:
    """A tensor of the file."""

    shape: Shape
    element: Element
    data: torch.Tensor | None = None  # set if it is a constant
    name: str = ""
    is_port: bool = False  # an input or an output, whose bytes are written in torch's own type
    is_plain: bool = False  # for a port: its bytes are not quantized

    @property
    def as_written(self) -> Element:
        """Within the graph, uint8 is written as the int8 that stands for the same values."""
        if self.element.dtype != torch.uint8 or self.is_port:
            return self.element
        return self.element._replace(dtype=torch.int8, zero_point=self.element.zero_point - 128)


@dataclass(frozen=True)
class LiteValue:
    """A torch tensor of this `shape`. `tensor` holds its elements as if it were permuted by `order`, in any shape."""

    tensor: Tensor
    shape: Shape
    order: Shape

    @classmethod
    def of(cls, tensor: Tensor, order: Sequence[int] | None = None) -> "LiteValue":
        order = tuple(range(len(tensor.shape)) if order is None else order)
        return cls(tensor, tuple(tensor.shape[order.index(axis)] for axis in range(len(order))), order)

    @property
    def element(self) -> Element:
        return self.tensor.element

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> torch.Tensor | None:
        if self.tensor.data is None:
            return None
        stored = self.tensor.data.reshape(arranged(self.shape, self.order))
        return stored.permute([self.order.index(axis) for axis in range(self.rank)])

    def permute(self, axes: Sequence[int]) -> "LiteValue":
        axes = [axis % self.rank for axis in axes]
        return LiteValue(self.tensor, arranged(self.shape, axes), tuple(map(axes.index, self.order)))

    def resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])


@dataclass(eq=False)
class BuiltinOperator:
    code: str  # a builtin operator's name
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]  # by their names in the schema


@dataclass(eq=False)
class LiteGraph:
    keeps_integers: bool  # if not, an 8-bit tensor is written as the floats that it stands for
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[BuiltinOperator] = field(default_factory=list)
    layer_outputs: dict[str, LiteValue] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # the layers, by their note
    _copies: dict[Any, Tensor] = field(default_factory=dict)

    def add(self, code: str, inputs: Sequence[Any], shape: Sequence[int], element: Element, **options: Any) -> Tensor:
        """Adds an operator. Each input is a tensor, None if it is left out, or the numbers of an int32 constant."""
        tensors = [each if isinstance(each, Tensor | None) else constant(each, INT32).tensor for each in inputs]
        self.operators.append(BuiltinOperator(code, tensors, [output := Tensor(tuple(shape), element)], options))
        return output

    def like(
        self, x: LiteValue, code: str, others: Sequence[Any] = (), shape: Sequence[int] | None = None, **options: Any
    ) -> LiteValue:
        """Applies an operator to `x` in the order of axes that it has. The result has that order too."""
        element = options.pop("element", x.element)
        shape = arranged(x.shape if shape is None else shape, x.order)
        return LiteValue.of(self.add(code, [self.stored(x, x.order), *others], shape, element, **options), x.order)

    def stored(self, x: LiteValue, order: Sequence[int] | None = None) -> Tensor:
        """Returns a tensor of the file that holds `x.permute(order)`. Adds a transpose or reshape if one is needed."""
        order = tuple(range(x.rank) if order is None else order)
        shape = arranged(x.shape, order)
        if x.constant is not None:
            return replace(x.tensor, shape=shape, data=x.constant.permute(order))
        before, after = ([axis for axis in each if x.shape[axis] != 1] for each in (x.order, order))
        if before == after:
            return self._reshaped(x.tensor, shape)
        if x.rank <= 4:  # then a transpose needs no reshapes around it
            before, after = list(x.order), list(order)
        source, axes = self._reshaped(x.tensor, arranged(x.shape, before)), tuple(map(before.index, after))
        return self._reshaped(self._copy("TRANSPOSE", source, axes, arranged(x.shape, after)), shape)

    def in_order(self, x: LiteValue, order: Sequence[int]) -> LiteValue:
        return LiteValue.of(self.stored(x, order), order)

    def reshape(self, x: LiteValue, shape: Sequence[int]) -> LiteValue:
        shape = tuple(math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        if shape == x.shape:
            return x
        order = _order_after_reshape(x, shape)
        if order is None:
            return LiteValue(self.stored(x), shape, tuple(range(len(shape))))
        return LiteValue(x.tensor, shape, order)

    def expand(self, x: LiteValue, shape: Sequence[int]) -> LiteValue:
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        return x if x.shape == tuple(shape) else self.like(x, "BROADCAST_TO", [arranged(shape, x.order)], shape)

    def _reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        return tensor if tensor.shape == shape else self._copy("RESHAPE", tensor, shape, shape)

    def _copy(self, code: str, tensor: Tensor, argument: Shape, shape: Shape) -> Tensor:
        if (code, tensor, argument) not in self._copies:
            self._copies[code, tensor, argument] = self.add(code, [tensor, argument], shape, tensor.element)
        return self._copies[code, tensor, argument]


def constant(data: Any, element: Element, name: str = "") -> LiteValue:
    data = torch.as_tensor(data, dtype=element.dtype)
    return LiteValue.of(Tensor(tuple(data.shape), element, data, name))


def arranged(items: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in order)


def last(x: LiteValue, axis: int) -> Shape:
    """The order of `x`, with this axis moved to the end."""
    return (*(each for each in x.order if each != axis), axis)


def _order_after_reshape(x: LiteValue, shape: Shape) -> Shape | None:
    """The order of the reshaped value. None if elements must move, since it merges axes that are stored apart."""
    stored = [axis for axis in x.order if x.shape[axis] != 1]
    old, new = sorted(stored), [axis for axis, size in enumerate(shape) if size != 1]
    groups = {}  # the new axes that replace each run of old ones, by the run's place in memory
    while old:
        run, group = [old.pop(0)], [new.pop(0)]
        while (have := math.prod(arranged(x.shape, run))) != (want := math.prod(arranged(shape, group))):
            run.append(old.pop(0)) if have < want else group.append(new.pop(0))
        start = stored.index(run[0])
        if stored[start : start + len(run)] != run:
            return None
        groups[start] = group
    order = [axis for start in sorted(groups) for axis in groups[start]]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        order.insert(axis, axis)
    return tuple(order)
