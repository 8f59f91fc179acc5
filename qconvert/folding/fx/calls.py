"""The arguments of each function in this package's tables: a saved `Module` to read, and an `Emit` for nodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import numpy as np

from qconvert.errors import Unsupported, summary
from qconvert.folding.graphs import CHECK, OR_ELSE, ModelGraphs, NodeRecorder
from qconvert.folding.quantizers import MOVING_AVERAGE, QUANTIZERS
from qconvert.ir import Value
from qconvert.model import QuantizedArray, catalog
from qconvert.model.tree import STORED
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.script.values import Device, leaves, map_leaves

OPERANDS = Value | STORED | Device | int | float | str | None
KNOWN = {*catalog.SUPPORTED, *QUANTIZERS, MOVING_AVERAGE, CHECK, "quantized_decomposed::choose_qparams"}


class Untranslatable(Unsupported):
    """The graph holds something that has no equivalent among TorchScript's operators."""


class Module(ABC):
    path: str
    class_name: str  # qualified, as the pickle has it

    @abstractmethod
    def __getitem__(self, name: str) -> Any:
        """An attribute, parameter, buffer or submodule. Raises KeyError if there is none."""

    @abstractmethod
    def packed(self, key: str) -> Any:
        """The layer or the tensor that a `Model` has under this key."""

    @abstractmethod
    def has_hook(self) -> bool:
        """Whether a call runs code besides the `forward` of its class, which may change the result."""

    @abstractmethod
    def children(self) -> list["Module"]: ...

    @abstractmethod
    def source(self) -> str | None:
        """The imports and the code of a GraphModule. None for any other module."""

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def each(self, names: str) -> list[Any]:
        return [self[name] for name in names.split()]


class Kind(Enum):
    """What a value holds. Python's `+` or `[]` becomes a different TorchScript operator for each kind."""

    TENSOR = auto()
    NUMBER = auto()
    NUMBERS = auto()
    TENSORS = auto()


RESULT_KINDS = {
    **dict.fromkeys(("aten::dim", "aten::len", "aten::numel", "aten::item", "aten::Int", "aten::Float"), Kind.NUMBER),
    **dict.fromkeys(("aten::q_scale", "aten::q_zero_point"), Kind.NUMBER),
    **dict.fromkeys(("aten::chunk", "aten::split", "aten::split_with_sizes", "aten::tensor_split"), Kind.TENSORS),
    **dict.fromkeys(("aten::unbind", "aten::topk", "aten::sort"), Kind.TENSORS),
}


class Emit(NodeRecorder):
    """A recorder that refuses unsupported operators, and knows the `Kind` of each result."""

    def __init__(self, graphs: ModelGraphs) -> None:
        super().__init__(graphs)
        self._kinds: dict[Value, Kind] = {}

    def __call__(self, op: str, /, *args: Any, **kwargs: Any) -> Value:
        op = op if "::" in op else f"aten::{op}"
        if op not in KNOWN:
            raise Untranslatable(f"it applies the operator {op}, which is not supported")
        listed = {key: _listed(value) for key, value in kwargs.items()}
        result = super().__call__(op, *operand(list(map(_listed, args))), **operand(listed))
        if op in ("aten::size", "aten::stride"):
            return self.mark(result, Kind.NUMBERS if self.nodes[-1].argument(1, "dim") is None else Kind.NUMBER)
        return self.mark(result, RESULT_KINDS.get(op, Kind.TENSOR))

    def or_else(self, optional: Value, default: Any) -> Value:
        return super().__call__(OR_ELSE, optional, default)  # which keeps a tuple a tuple

    def require_rank(self, x: Any, rank: int, module: Module) -> None:
        """Torch's module takes one sample without a batch axis too, which its operator would misread."""
        self.check(self("eq", self("dim", x), rank), f"{module.path or 'the model'} takes a batch, with {rank} axes")

    def mark(self, value: Value, kind: Kind) -> Value:
        self._kinds[value] = kind
        return value

    def kind(self, value: Any) -> Kind:
        if isinstance(value, list | tuple):
            return Kind.NUMBERS if all(self.kind(each) is Kind.NUMBER for each in value) else Kind.TENSORS
        if isinstance(value, Value):
            return self._kinds.get(value, Kind.TENSOR)
        return Kind.TENSOR if isinstance(value, np.ndarray | QuantizedArray) else Kind.NUMBER


def operand(value: Any) -> Any:
    """Returns a copy of the value, after checking that a node can hold it."""
    for leaf in leaves(value):
        if not isinstance(leaf, OPERANDS):
            raise Untranslatable(f"it passes on a {type(leaf).__name__}")
    return map_leaves(lambda leaf: leaf, value)


def number(value: Any) -> Any:
    """A scale or a zero point, which a module may keep in a tensor."""
    return value.item() if isinstance(value, np.ndarray) else value


@contextmanager
def translating(what: str) -> Iterator[None]:
    """Reports the Python error of a table's function, on unexpected arguments or attributes, as Untranslatable."""
    try:
        yield
    except ARGUMENT_ERRORS as error:
        detail = f"{type(error).__name__}: {summary(error)}"
        raise Untranslatable(f"it has {what} in a form that qconvert does not know ({detail})") from error


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
