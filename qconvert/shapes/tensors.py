"""A tensor of which only the shape is known, and the arithmetic on shapes that several operators share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from qconvert.model import QuantizedArray
from qconvert.shapes.sizes import Conditions, Lost, SymSize, require

Shape = list[Any]  # each size is an int or a SymSize
RANKS = (2, 3, 4, 1, 5, 0, 6)  # those to try for an input, the most usual first. The last stands for all higher ones.


class Shaped:
    def __init__(self, shape: Iterable[Any], dtype: "str | Input | None" = None, number: Any = None) -> None:
        """`dtype` may be the input that has the same. `number` is the value of a size that a trace put in a tensor."""
        self._shape, self.dtype, self.number = list(shape), dtype, number
        if len(self._shape) > 64 or any(type(size) is int and abs(size) >= 2**63 for size in (*self._shape, number)):
            raise Lost

    @property
    def shape(self) -> Shape:
        return self._shape

    def resolve(self, conditions: Conditions) -> None:
        self._shape = list(map(conditions.resolved, self._shape))


@dataclass(eq=False)
class Input:
    """An input of the model. Its rank is chosen when the code first needs it."""

    name: str
    conditions: Conditions
    ranks: Sequence[int] = RANKS
    _shape: Shape | None = None
    number = None

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = self.conditions.new_shape(self.name, self.conditions.choose(self.ranks))
        return self._shape

    @property
    def dtype(self) -> "Input":
        return self

    def resolve(self, conditions: Conditions) -> None:
        self._shape = self._shape and list(map(conditions.resolved, self._shape))


Tensor = Any  # one of TENSORS
TENSORS = (Shaped, Input, np.ndarray, QuantizedArray)
Rule = Callable[..., Any]


def dtype_of(x: Tensor) -> "str | Input | None":
    return x.dtype.name if isinstance(x, np.ndarray) else getattr(x, "dtype", None)


def like(x: Tensor, shape: Iterable[Any]) -> Shaped:
    return Shaped(shape, dtype_of(x))


def takes(x: Tensor, dtype: Any) -> Shape:
    """Notes that an operator needs this dtype, and returns the tensor's shape."""
    if isinstance(source := dtype_of(x), Input) and isinstance(dtype, str):
        source.conditions.dtypes.setdefault(source.name, dtype)
    return list(x.shape)


def position(dim: Any, rank: int) -> int:
    """The non-negative index of an axis. Torch lets 0 and -1 name the axis of a number."""
    if type(dim) is not int:
        raise Lost
    require(-max(rank, 1) <= dim < max(rank, 1))
    return dim % max(rank, 1)


def is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def product(sizes: Iterable[Any]) -> Any:
    return reduce(lambda left, right: right if is_one(left) else left if is_one(right) else left * right, sizes, 1)


def smaller(left: Any, right: Any) -> Any:
    left, right = (right, left) if isinstance(right, SymSize) else (left, right)
    return left.__sym_min__(right) if isinstance(left, SymSize) else min(left, right)


def larger(left: Any, right: Any) -> Any:
    left, right = (right, left) if isinstance(right, SymSize) else (left, right)
    return left.__sym_max__(right) if isinstance(left, SymSize) else max(left, right)


def same(left: Any, right: Any) -> Any:
    """Requires two sizes to be equal, and returns the one of which more is known."""
    if left is not right:
        _note_comparison(left, right)
        require(left == right)
    return right if isinstance(left, SymSize) and not (isinstance(right, SymSize) and left.axes) else left


def broadcast(*shapes: Sequence[Any]) -> Shape:
    stored_rank = max((len(shape) for shape in shapes if all(type(size) is int for size in shape)), default=0)
    for size in (size for shape in shapes if len(shape) < stored_rank for size in shape if isinstance(size, SymSize)):
        size.conditions.gains_axes = True
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [reduce(_broadcast_size, column) for column in columns][::-1]


def _broadcast_size(left: Any, right: Any) -> Any:
    if left is right or is_one(left) or is_one(right):
        return right if is_one(left) else left
    _note_comparison(left, right)
    require((left == right) | (left == 1) | (right == 1))
    return left if type(left) is int else right if type(right) is int else left + (right - 1) * (left == 1)


def _note_comparison(left: Any, right: Any) -> None:
    for size, other in ((left, right), (right, left)):
        if isinstance(size, SymSize):
            size.conditions.is_complete &= bool(size.axes)
            if not isinstance(size.conditions.resolved(other), SymSize) and isinstance(
                is_equal := size == other, SymSize
            ):
                size.conditions.equations.append(is_equal)


def per_axis(setting: Any, count: int) -> list[Any]:
    """A stride or the like, which may be one number for all axes."""
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    if len(values) not in (1, count):
        raise Lost
    return values * (count // len(values))
