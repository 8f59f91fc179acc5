"""The float model that a quantized one came from: the user's class with its weights, or a TorchScript file."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qconvert.errors import BadInput, Unsupported, about
from qconvert.evaluate.float_weights import load_weights
from qconvert.evaluate.recording import Recorder
from qconvert.evaluate.runners import ModelRunner, Runner, arrays_of
from qconvert.formats import read
from qconvert.formats.float_checkpoint import is_torchscript
from qconvert.frontends import compile_model
from qconvert.frontends.eager.architecture import call_float_class, float_arguments, import_architecture, parameters_of
from qconvert.frontends.eager.fx.tracing import for_evaluation
from qconvert.ir import Graph
from qconvert.model.arrays import Array
from qconvert.runtime.submodules import missing_submodule


def open_float(
    path: Path, architecture: str | None, module: str | None, method: str, device: str
) -> "ModelRunner | FloatClassRunner":
    with about(file=path):
        if not is_torchscript(path):
            if architecture is None:
                raise Unsupported("it holds weights but no program", "Give their float class, with --model PKG:NAME.")
            return FloatClassRunner(path, import_architecture(architecture), module or "", method, device)
        if (model := read(path)).layers:
            raise Unsupported("it is quantized", "Give the float model to --float, or this one to --against.")
        script = compile_model(model, device=device, module=module)
    arguments = partial(float_arguments, parameters=script.parameters(method), device=script.device)
    return ModelRunner(script, method, arguments, FloatClassRunner.setting)


class FloatClassRunner(Runner):
    """The user's class, which runs as plain PyTorch. Hooks keep track of which of its modules is running."""

    setting = "float"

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
