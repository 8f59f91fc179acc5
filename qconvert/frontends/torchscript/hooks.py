"""Runs a caller's forward hooks around the calls that a program makes of its submodules."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from qconvert.frontends.eager.scope import CURRENT, Scope
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass
from qconvert.frontends.torchscript.calls import FORWARD
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.hooks import has_hooks
from qconvert.script.interpreter import Host, Interpreter
from qconvert.script.program import Program
from qconvert.script.values import Instance, NamedValues
from qconvert.tensors import QTensor, to_runtime


class HookedInterpreter(Interpreter):
    """`targets` has an empty torch module for each hooked one. Torch runs its hooks, so all their options hold.

    `lend` is called with each tensor and container that a hook sees, and so might change.
    """

    def __init__(
        self,
        program: Program,
        constants: Sequence[Any],
        host: Host,
        ops: Dispatcher,
        targets: Mapping[Instance, nn.Module],
        lend: Callable[[Any], None],
    ) -> None:
        super().__init__(program, constants, host)
        self.ops, self.targets, self.lend = ops, targets, lend

    def _call_method(self, instance: Instance, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        run = super()._call_method
        target = self.targets.get(instance) if isinstance(instance, Instance) else None
        if target is None or instance is self.owner or not FORWARD.fullmatch(method) or not has_hooks(target):
            return run(instance, method, args, kwargs)
        scope = Scope(self.ops, self.ops.names.get(id(instance), ""))
        values, module = _Values(scope, self.lend), copy.copy(target)  # the copy shares the hooks

        def forward(*args: Any, **kwargs: Any) -> Any:
            return values.for_hook(run(instance, method, *values.for_program((args, kwargs))))

        module.forward, token = forward, CURRENT.set(scope)
        try:
            args, kwargs = values.for_hook((tuple(args), dict(kwargs)))
            return values.for_program(module(*args, **kwargs))
        finally:
            CURRENT.reset(token)


class _Values:
    """Converts values between the program and its hooks. A hook's changes to a list or dict reach the original."""

    def __init__(self, scope: Scope, lend: Callable[[Any], None]) -> None:
        self._scope, self._lend = scope, lend
        self._originals: dict[int, tuple[Any, Any]] = {}  # by the id of a copy: the original, and that copy

    def for_hook(self, value: Any) -> Any:
        self._lend(value)
        if isinstance(value, QTensor):
            return QTensorSubclass(value, self._scope)
        shown = _mapped(self.for_hook, value)
        if isinstance(value, list | dict):
            self._originals[id(shown)] = value, shown
        return shown

    def for_program(self, value: Any) -> Any:
        if isinstance(value, QTensorSubclass):
            return value.value
        if not isinstance(value, list | tuple | dict):
            return to_runtime(value, self._scope.ops.backend.device)
        taken = _mapped(self.for_program, value)
        if id(value) not in self._originals:
            return taken
        original = self._originals[id(value)][0]
        original.clear()
        (original.update if isinstance(original, dict) else original.extend)(taken)
        return original


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `map_leaves`, but it passes nested containers to `change` instead of entering them."""
    if isinstance(value, dict):
        return {key: change(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(change, value))
    if isinstance(value, tuple):
        items = tuple(map(change, value))
        return NamedValues(items, value._fields) if hasattr(value, "_fields") else items
    return value
