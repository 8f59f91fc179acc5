"""State as further inputs and outputs: the attributes that one call of a model writes and a later call reads."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.failures import ANOTHER_PART
from qconvert.export.state.snapshot import MISSING, Attribute, Snapshot
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass
from qconvert.runtime import CompiledModel
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import QParams, QTensor
from qconvert.torch_compat import is_fake, untraced

FROM_SIZES = "which depends on the sizes of its inputs"
NUMBER_DTYPES: dict[type, torch.dtype] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
}
Quantize = Callable[[Tensor, QParams], QTensor]


class UnfitState(Unsupported):
    def __init__(self, names: Sequence[str], reason: str) -> None:
        listed = " and ".join(names[:3])
        super().__init__(f"it keeps state between calls in the attribute {listed}, {reason}", ANOTHER_PART)


class MoreState(Unsupported):
    """State that the first calls did not reveal. The export starts again with it."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(f"it changes {' and '.join(sorted(names)[:3])} in a way that cannot be traced", ANOTHER_PART)
        self.names = set(names)


@dataclass(frozen=True)
class State:
    """A model's state as a flat list of tensors. A number is a 0-d tensor.

    If the model's first call differs from later ones in a way that no first values can express, the list ends in a
    flag that is false for that call only.
    """

    templates: dict[str, Any] = field(default_factory=dict)  # each attribute's value after a few calls, by name
    first_values: list[Tensor] = field(default_factory=list)
    growing: frozenset[tuple[int, int]] = frozenset()  # a tensor's place in the list, and an axis whose size changes
    before_first_call: list[tuple[Attribute, Any]] | None = None  # with the flag: all that the first calls replaced

    def is_first_call(self, inputs: Sequence[Tensor]) -> bool:
        return self.before_first_call is not None and not inputs[-1].item()

    def load(self, model: CompiledModel, tensors: Sequence[Tensor], quantize: Quantize) -> None:
        """Gives the attributes these values. They are copied, since a model may change its state in place."""
        if self.is_first_call(tensors):
            for attribute, value in self.before_first_call or ():
                attribute.set(copied(value))
            return
        pending = iter(tensors)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, QTensorSubclass):
                return QTensorSubclass(fill(leaf.value), leaf.scope)
            if isinstance(leaf, QTensor):
                return quantize(next(pending), leaf.qparams)
            if type(leaf) in NUMBER_DTYPES:
                return next(pending).item()
            return None if leaf is None else next(pending).clone()

        for attribute, template in self._attributes(model):
            attribute.set(map_leaves(fill, template))

    def read(self, model: CompiledModel, dequantize: Callable[[QTensor], Tensor] = QTensor.dequantize) -> list[Tensor]:
        """The attributes' present values."""
        tensors = []
        for attribute, template in self._attributes(model):
            if layout_of(attribute.value) != layout_of(template):
                raise UnfitState([attribute.name], "whose length, type or rank changes from call to call")
            tensors += as_tensors(attribute.value, dequantize)
        return tensors + ([] if self.before_first_call is None else [torch.ones((), dtype=torch.bool)])

    def without(self, attributes: Sequence[Attribute], inputs: Sequence[Tensor]) -> list[Attribute]:
        """Those that are neither state nor set by `load` for a call with these inputs."""
        own = set(self.templates)
        if self.is_first_call(inputs):
            own |= {each.name for each, _ in self.before_first_call or ()}
        return [each for each in attributes if each.name not in own]

    def _attributes(self, model: CompiledModel) -> Iterator[tuple[Attribute, Any]]:
        """They are found by name each time, since a call may replace the list or dict that holds one."""
        with untraced():
            attributes = Snapshot(model).attributes() if self.templates else {}
        for name, template in self.templates.items():
            if name not in attributes:
                raise UnfitState([name], "which is not there after every call")
            yield attributes[name], template


def can_be_state(value: Any) -> bool:
    """Tensors, numbers and None, or tuples, lists and dicts of them."""
    kinds = (Tensor, torch.nn.Parameter, type(None), *NUMBER_DTYPES)
    return all(
        leaf.axis is None if isinstance(leaf, QTensor) else type(leaf) in kinds for leaf in leaves(_unwrapped(value))
    )


def layout_of(value: Any) -> Any:
    """Equal for values that differ only in their contents and sizes."""

    def kind(leaf: Any) -> Any:
        if isinstance(leaf, QTensor):
            return leaf.qparams, leaf.data.ndim
        return (leaf.dtype, leaf.ndim) if isinstance(leaf, Tensor) else NUMBER_DTYPES.get(type(leaf), type(leaf))

    return map_leaves(kind, _unwrapped(value))


def as_tensors(value: Any, dequantize: Callable[[QTensor], Tensor] = QTensor.dequantize) -> list[Tensor]:
    def as_tensor(leaf: Any) -> Tensor:
        if type(leaf) in NUMBER_DTYPES:
            return torch.scalar_tensor(leaf, dtype=NUMBER_DTYPES[type(leaf)])
        tensor = dequantize(leaf) if isinstance(leaf, QTensor) else leaf
        return (tensor if is_fake(tensor) else tensor.detach()).clone(memory_format=torch.contiguous_format)

    return [as_tensor(leaf) for leaf in leaves(_unwrapped(value)) if leaf is not None]


def copied(value: Any) -> Any:
    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, QTensorSubclass):
            return QTensorSubclass(copy_leaf(leaf.value), leaf.scope)
        if isinstance(leaf, QTensor):
            return QTensor(leaf.data.clone(), leaf.scale, leaf.zero_point, leaf.axis)
        return leaf if leaf is MISSING else leaf.clone() if isinstance(leaf, Tensor) else copy(leaf)

    return map_leaves(copy_leaf, value)


def _unwrapped(value: Any) -> Any:
    """A Python model holds its quantized tensors in a subclass."""
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, QTensorSubclass) else leaf, value)
