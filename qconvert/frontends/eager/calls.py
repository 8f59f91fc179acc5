"""What happens around a call of the user's own code. The code itself always runs, on the caller's own arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import nn

from qconvert.backends import Backend, choose_backend
from qconvert.engines import Engine
from qconvert.errors import BadInput, QconvertError, Unsupported, about, summary
from qconvert.frontends import tracers
from qconvert.frontends.eager.noted import compute_readers_of
from qconvert.frontends.eager.scope import CURRENT, Scope
from qconvert.frontends.eager.stand_ins import as_floats
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass, QuantizingCalls, follow_writes
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.failures import bad_arguments
from qconvert.runtime.fallback_record import FallbackWarning
from qconvert.runtime.inference import call_for_inference
from qconvert.runtime.plans import Plans
from qconvert.runtime.registry import Operator
from qconvert.tensors import QTensor, map_tree, tensors_in
from qconvert.torch_compat import outside_dynamo, without_any_modes


class RefusedByTorch(BadInput, RuntimeError):
    """A float operator in the user's code has failed. Callers may catch it as a QconvertError or a RuntimeError."""


@dataclass(eq=False)
class Setup:
    """What all the modules of one loaded model share."""

    path: str | None
    quantizes_itself: bool  # whether its code calls `torch.quantize_per_tensor` or `torch.ops.quantized`
    engine: Engine = field(init=False)
    backend_name: str | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    fallback_warning: FallbackWarning = field(default_factory=FallbackWarning)

    @cached_property
    def backend(self) -> Backend:
        return choose_backend(self.backend_name, self.engine, self.device)

    @cached_property
    def plans(self) -> Plans:
        return Plans()

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.backend, self.device = choose_backend(self.backend_name, self.engine, device), device
            self.plans = Plans()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("backend", "plans")}

    def run(self, scope: Scope, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls the user's code, with its quantized operators sent to `scope.ops`."""
        token = CURRENT.set(scope)
        try:
            with QuantizingCalls() if self.quantizes_itself else nullcontext():
                result = function(*for_user(scope, tuple(args)), **for_user(scope, dict(kwargs)))
            scope.compute_noted()
            self.fallback_warning.give(scope.ops.fallbacks)
            if scope.ops.fallbacks.overwritten:
                return map_tree(lambda leaf: as_floats(follow_writes(scope, leaf)), result)
            return result
        except Exception as error:
            with about(layer=scope.layer or None):
                if scope.has_read_state_dict and not isinstance(error, QconvertError):
                    name = getattr(function, "__name__", "forward")
                    cause = f"the model's {name} fails on a state dict with quantized layers ({summary(error)})"
                    raise Unsupported(cause, "Save it with torch.save(model.state_dict(), path).") from error
                raise
        finally:
            CURRENT.reset(token)


class LoadedMethod:
    """An attribute of a loaded module that hides its class's method of the same name, and calls it.

    The outermost call turns off gradients and the caller's autocast. Every call notes which module is running.
    """

    __slots__ = ("layer", "module", "name", "own", "setup")

    def __init__(self, module: nn.Module, name: str, layer: str, setup: Setup) -> None:
        self.module, self.name, self.layer, self.setup = module, name, layer, setup
        self.own = vars(module).get(name)  # if the user has replaced the method on this one object

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or MethodType(getattr(type(self.module), self.name), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """Libraries ask a method for its `__name__`, `__code__` or `__self__`."""
        if name in self.__slots__ or name in ("__deepcopy__", "__setstate__", "__dict__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @outside_dynamo(tracers.NO_FULL_GRAPH)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = CURRENT.get()
        if scope is None or scope.owner is not self.setup:
            return self._call_from_outside(args, kwargs)
        outer, scope.layer = scope.layer, self.layer
        if self.own is None:  # going through `__wrapped__` would double the cost of this call
            result = getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        else:
            result = self.own(*args, **kwargs)
        scope.layer = outer  # an error skips this, and so is reported with the innermost module's name
        return result

    def _call_from_outside(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        setup = self.setup
        with about(file=setup.path):
            if tracers.is_followed_by_make_fx(args, kwargs):
                ops: Dispatcher = _InTorch(choose_backend("exact", setup.engine, setup.device))
            else:
                ops = Dispatcher(setup.backend)
            ops.before_write = compute_readers_of
            scope = Scope(ops, self.layer, setup, setup.plans if ops.backend.fuses_operators else None)
            if (outer := CURRENT.get()) is not None:  # another loaded model is calling this one
                outer.compute_noted()
            try:
                return call_for_inference(setup.device, setup.run, scope, self.__wrapped__, args, kwargs)
            except RuntimeError as error:
                if type(error) is not RuntimeError or error is scope.runtime_error:
                    raise
                refusal = bad_arguments(f"the model's {self.name}", scope.layer, (args, kwargs), error)
                raise RefusedByTorch(refusal.cause, layer=refusal.layer) from error


class _InTorch(Dispatcher):
    """Lets `make_fx` record the arithmetic of each operator, and hides from it how the weights are prepared."""

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = operator.named(args, kwargs)
        with without_any_modes():
            kernel = operator.kernel(self.backend, named)
        return kernel(*tensors_in(named))


def for_user(scope: Scope, value: Any) -> Any:
    """Wraps each QTensor, such as the result of a TorchScript model, as a Tensor that the user's code can take.

    A list or dict stays the same object, since the code may append to it.
    """
    if isinstance(value, QTensor):
        return QTensorSubclass(value, scope)
    if type(value) in (list, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (shown := for_user(scope, item)) is not item:
                value[key] = shown
    elif isinstance(value, tuple):
        items = [for_user(scope, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", tuple)(items)
    return value
