"""A parameter or buffer of a TorchScript program, as `parameters()` and `buffers()` yield it.

A tensor that the caller may change cannot be a constant of a graph, which makes calls slower. But most callers only ask
for its device or its size.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from qconvert.tensors import map_tree

METADATA = set(
    """device dim dtype element_size get_device grad grad_fn is_complex is_cpu is_cuda is_floating_point is_leaf is_meta
    is_quantized is_sparse layout __len__ nbytes ndim nelement numel requires_grad requires_grad_ shape size
    stride""".split()
)


class WatchedTensor(Tensor):
    """Stands for `tensor`, and calls `on_use` before anything but its metadata is reached."""

    tensor: Tensor
    on_use: Callable[[], Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__

        def unwrapped(leaf: Any) -> Any:
            if not isinstance(leaf, WatchedTensor):
                return leaf
            if name not in METADATA:
                leaf.on_use()
            return leaf.tensor

        plain_args, plain_kwargs = map_tree(unwrapped, (tuple(args), kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if name == "requires_grad_" else result


# Torch recognizes tied weights by identity, so a tensor has only one WatchedTensor at a time.
_WATCHED: WeakValueDictionary[int, WatchedTensor] = WeakValueDictionary()


def watched(tensor: Tensor, on_use: Callable[[], Any]) -> WatchedTensor:
    if (made := _WATCHED.get(id(tensor))) is None:
        made = _WATCHED[id(tensor)] = tensor.detach().as_subclass(WatchedTensor)
        made.tensor, made.on_use = tensor, on_use
    return made
