"""A caller's forward hooks on the submodules of a loaded model."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from qconvert.errors import Unsupported
from qconvert.torch_compat import hook_tables

CANNOT_FIRE = "a hook cannot fire on it"
_IN_HOOK_OF: ContextVar[tuple[nn.Module, ...]] = ContextVar("qconvert.runtime.hooks", default=())


@dataclass(eq=False)
class Hook:
    """A hook that is registered on an inner module, and calls `function` with the module that the caller hooked."""

    function: Callable[..., Any]
    module: nn.Module

    def __call__(self, inner: nn.Module, *values: Any) -> Any:
        if self.module in _IN_HOOK_OF.get():  # a hook may call its module's `forward`, which in torch runs no hooks
            return None
        token = _IN_HOOK_OF.set((*_IN_HOOK_OF.get(), self.module))
        try:
            return self.function(self.module, *values)
        finally:
            _IN_HOOK_OF.reset(token)


def has_hooks(inner: nn.Module) -> bool:
    return any(isinstance(hook, Hook) for table in hook_tables(inner) for hook in list(table.values()))


def inlined_by_fx(layer: str | None = None) -> Unsupported:
    """The error for a hook on a module that an FX graph has traced through, and replaced by an empty one."""
    cause = f"{CANNOT_FIRE}: FX graph mode inlined its forward, and calls only the layers within it"
    return Unsupported(cause, "Hook one of those layers.", layer=layer)
