"""Adds the float operators of the user's code to a graph, for `inspect --graph` and `bench --layers` to look at.

The graph shows one call, and never runs in place of the code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qconvert.frontends.eager.scope import CURRENT
from qconvert.runtime.aten import aten_operator
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.tensors import is_plain_tensor, tensors_in
from qconvert.torch_compat import DispatchMode, below_autograd, without_dispatch_modes


@contextmanager
def float_operators_sent_to(ops: Dispatcher) -> Iterator[None]:
    assert ops.builder is not None
    ops.builder.around_node = without_dispatch_modes
    with _FloatOperators(ops), below_autograd():
        yield


class _FloatOperators(DispatchMode):
    def __init__(self, ops: Dispatcher) -> None:
        super().__init__()
        self._ops = ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ops, scope, kwargs = self._ops, CURRENT.get(), kwargs or {}
        assert ops.builder is not None
        is_plain = all(map(is_plain_tensor, tensors_in((args, kwargs)))) and "sparse" not in func.name()
        if not (is_plain and func.name().startswith("aten::")):
            ops.builder.give_up(f"it calls {func.name()}, which is a custom operator or takes a special kind of tensor")
        if ops.builder.unsupported_reason or scope is None:
            return func(*args, **kwargs)
        ops.layer = scope.layer
        return ops.apply(aten_operator(func.name()), args, kwargs)
