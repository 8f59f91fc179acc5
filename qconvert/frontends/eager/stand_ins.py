"""Tensors without memory, which stand for floats that are held elsewhere or are made only when they are needed."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.errors import Unsupported
from qconvert.model import SparseLinear
from qconvert.script.values import map_leaves
from qconvert.tensors import from_array
from qconvert.torch_compat import untraced, without_subclasses, wrapper_tensor

# The properties and methods that need no values.
METADATA = set(
    """device dim dtype element_size get_device grad grad_fn is_complex is_cpu is_cuda is_floating_point is_leaf is_meta
    is_nested is_quantized is_sparse layout __len__ ndim ndimension nelement numel requires_grad shape size""".split()
)
AUGMENTED = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow".split()}


def writes_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a function of torch changes its first argument."""
    name = func.__name__.partition(".")[0]
    is_marked = name.endswith("_") and not name.endswith("__")
    return is_marked or name in AUGMENTED or name in ("__setitem__", "__set__") or bool(kwargs.get("inplace"))


class StandIn(Tensor):
    """Torch's functions get `floats` in its place. A quantized activation that is changed in place becomes one."""

    floats: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return StandIn.__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.floats.clone()


def as_floats(leaf: Any) -> Any:
    return leaf.floats if isinstance(leaf, StandIn) else leaf


class LayerTensor(StandIn):
    """The `weight` or `bias` of a packed layer: a float tensor as in the float class, and a method as in torch."""

    layer: Any
    make: Callable[[Any, torch.device], Tensor]
    backend: Backend | None
    saved: Callable[[], Any]

    def __new__(cls, layer: Any, part: str, backend: Backend | None, saved: Callable[[], Any]) -> Self:
        shape = layer.shape if isinstance(layer, SparseLinear) else layer.weight.shape
        shape, make = (shape, _weight) if part == "weight" else ((_channels(layer),), _bias)
        made = wrapper_tensor(cls, shape, backend.device if backend else None)
        vars(made).update(layer=layer, make=make, backend=backend, saved=saved)
        return made

    def __call__(self) -> Any:
        return self.saved()

    @property
    def floats(self) -> Tensor:  # type: ignore[override]
        """They are kept from their first use on, since a tied head needs them at every call."""
        with untraced():
            if self.backend is None:
                return self.make(self.layer, torch.device("cpu"))
            return self.backend.plan(self.layer, self.make, self.backend.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        if args and isinstance(args[0], cls):
            if name in METADATA:
                with without_subclasses():
                    return func(*args, **kwargs)
            if name in ("data", "detach"):
                return args[0]
        if isinstance(args[0] if args and writes_in_place(func, kwargs) else kwargs.get("out"), cls):
            raise Unsupported("a quantized layer's weight and bias cannot be changed", "Change a copy from clone().")
        return super().__torch_function__(func, types, args, kwargs)


def _channels(layer: Any) -> int:
    if isinstance(layer, SparseLinear):
        return layer.shape[0]
    return getattr(layer, "out_channels", None) or layer.weight.shape[0]


def _weight(layer: Any, device: torch.device) -> Tensor:
    weight = (layer.dense() if isinstance(layer, SparseLinear) else layer).weight
    return from_array(weight if isinstance(weight, np.ndarray) else weight.dequantize(), device).float().contiguous()


def _bias(layer: Any, device: torch.device) -> Tensor:
    """Zeros stand for no bias, since None cannot be called."""
    return torch.zeros(_channels(layer), device=device) if layer.bias is None else from_array(layer.bias, device)
