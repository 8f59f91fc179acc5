"""What `qconvert.load` returns."""

from collections.abc import Callable
from typing import Any, Self

import torch

from qconvert.errors import Unsupported
from qconvert.runtime.runner import Runner
from qconvert.runtime.tensors import to_runtime
from qconvert.script.values import Instance, map_leaves


class LoadedModule(torch.nn.Module):
    """Has the methods, attributes and submodules of the saved module. It always runs as in evaluation."""

    _runner: Runner
    _instance: Instance

    def __init__(self, runner: Runner, instance: Instance) -> None:
        super().__init__()
        vars(self).update(_runner=runner, _instance=instance, training=False)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.call("forward", args, kwargs, self._instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_instance" not in vars(self):
            return super().__getattr__(name)
        runner, instance = self._runner, self._instance
        if name in instance.attributes:
            runner.lend(instance.attributes[name])
            return map_leaves(self._wrapped, instance.attributes[name])
        if name in runner.program.class_named(instance.class_name).methods:
            return lambda *args, **kwargs: runner.call(name, args, kwargs, instance)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" or "_instance" not in vars(self) or name not in self._instance.attributes:
            super().__setattr__(name, value)
            return
        self._instance.attributes[name] = map_leaves(lambda leaf: to_runtime(leaf, self._runner.device), value)
        self._runner.lend(self._instance.attributes[name])
        self._runner.changed()

    def extra_repr(self) -> str:
        runner, name = self._runner, self._instance.class_name.rpartition(".")[2]
        return f"{name}, engine={runner.engine.name}, backend={runner.backend.name}, device={runner.device}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and their like end here."""
        device = moved_device(fn, self._runner.device)
        if device != self._runner.device:
            self._runner.move_to(device)
        return self

    def _wrapped(self, value: Any) -> Any:
        return LoadedModule(self._runner, value) if isinstance(value, Instance) else value


def moved_device(conversion: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.device:
    """Where a module's `_apply` is asked to put its tensors."""
    probe = conversion(torch.empty(0, dtype=torch.float32, device=device))
    if probe.dtype != torch.float32:
        raise Unsupported(f"a quantized model cannot be cast to {probe.dtype}", "Cast its outputs instead.")
    return probe.device
