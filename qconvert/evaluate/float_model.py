"""The float model that a quantized one came from: the user's class with its weights, or a TorchScript file."""

from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qconvert.errors import BadInput, Unsupported, about
from qconvert.evaluate.float_weights import load_weights
from qconvert.evaluate.recording import Recorder, record
from qconvert.evaluate.runners import Runner, arrays_of
from qconvert.formats import read
from qconvert.formats.float_checkpoint import is_torchscript
from qconvert.frontends import compile_model
from qconvert.frontends.eager.architecture import call_float_class, float_arguments, import_architecture, parameters_of
from qconvert.frontends.eager.fx.tracing import for_evaluation
from qconvert.frontends.input_scale import Arguments
from qconvert.ir import Graph
from qconvert.model.arrays import Array
from qconvert.runtime.submodules import missing_submodule


class FloatRunner(Runner):
    setting = "float"

    @abstractmethod
    def record(self, values: dict[str, Any]) -> Graph: ...


def open_float(path: Path, architecture: str | None, module: str | None, method: str, device: str) -> FloatRunner:
    with about(file=path):
        if is_torchscript(path):
            return _FloatScript(path, module, method, device)
        if architecture is None:
            raise Unsupported("it holds weights but no program", "Give their float class, with --model PKG:NAME.")
        return _FloatClass(path, import_architecture(architecture), module or "", method, device)


class _FloatScript(FloatRunner):
    def __init__(self, path: Path, module: str | None, method: str, device: str) -> None:
        if (model := read(path)).layers:
            raise Unsupported("it is quantized", "Give the float model to --float, or this one to --against.")
        self.file, self._method, self._model = str(path), method, compile_model(model, device=device, module=module)

    def outputs(self, values: dict[str, Any]) -> list[Array]:
        return arrays_of(self._model.call(self._method, *self._arguments(values)))

    def record(self, values: dict[str, Any]) -> Graph:
        with about(file=self.file):
            return record(self._model, self._method, *self._arguments(values))

    def _arguments(self, values: dict[str, Any]) -> Arguments:
        return float_arguments(values, self._model.parameters(self._method), self._model.device)


class _FloatClass(FloatRunner):
    """The user's class, which runs as plain PyTorch. Hooks keep track of which of its modules is running."""

    def __init__(self, path: Path, architecture: nn.Module, module: str, method: str, device: str) -> None:
        self.file, self._method, self._device = str(path), method, torch.device(device)
        unwrapped = architecture.module if isinstance(architecture, nn.DataParallel) else architecture
        root = for_evaluation(unwrapped, shares_tensors=False)
        if any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers())):
            raise Unsupported("its class is on the meta device, where it cannot run", "Let --model make it on the CPU.")
        load_weights(root.float(), path)
        root.to(device).requires_grad_(False).eval()
        modules = dict(root.named_modules(remove_duplicate=False))
        if module not in modules:
            raise missing_submodule(module, module, modules)
        if not callable(function := getattr(modules[module], method, None)):
            raise BadInput(f"the float model has no method {method}", "Name a method of the architecture.")
        self._module, self._parameters, self._running = modules[module], parameters_of(function), [module]
        for name, each in root.named_modules():
            if not isinstance(each, torch.jit.ScriptModule):  # a ScriptModule takes no hooks
                each.register_forward_pre_hook(partial(self._enter, name))
                each.register_forward_hook(self._leave, always_call=True)

    def outputs(self, values: dict[str, Any]) -> list[Array]:
        args, kwargs = float_arguments(values, self._parameters, self._device)
        return arrays_of(call_float_class(self._module, self._method, args, kwargs))

    def record(self, values: dict[str, Any]) -> Graph:
        with about(file=self.file):
            recorder = Recorder(arguments := float_arguments(values, self._parameters, self._device))
            with recorder.watching_torch(lambda: self._running[-1]):
                call_float_class(self._module, self._method, *arguments)
        return recorder.graph

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave(self, *_: Any) -> None:
        self._running.pop()
