"""The float model that a quantized one came from: the user's class with its weights, or a TorchScript file."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, Unsupported, about, summary
from qconvert.evaluate.model_runner import ModelRunner, arrays_of
from qconvert.evaluate.recording import Recorder
from qconvert.evaluate.runners import Runner
from qconvert.formats import read
from qconvert.formats.float_checkpoint import is_torchscript, read_state_dicts
from qconvert.frontends import compile_model
from qconvert.frontends.eager.architecture import (
    call_float_class,
    float_arguments,
    import_architecture,
    is_folder,
    parameters_of,
)
from qconvert.frontends.eager.fx.tracing import for_evaluation
from qconvert.frontends.eager.model_folder import from_folder
from qconvert.ir import Graph
from qconvert.matching import fitting_prefixes, moved
from qconvert.messages import listed
from qconvert.model import Model, Origin
from qconvert.model.arrays import Array
from qconvert.model.tree import join
from qconvert.runtime.submodules import missing_submodule
from qconvert.script.values import Instance, map_leaves
from qconvert.tensors import storage_of, to_runtime

NO_WEIGHT = re.compile(r"activation_post_process|fake_quant|num_batches_tracked")
REMEDY = "Give the state dict of the float model that --model makes, from before it was fused or quantized."


def open_float(
    path: Path, architecture: str | None, module: str | None, method: str, device: str
) -> "ModelRunner | FloatClassRunner":
    with about(file=path):
        if not is_torchscript(path):
            if architecture is None:
                raise Unsupported("it holds weights but no program", "Give their float class, with --model PKG:NAME.")
            return FloatClassRunner(path, _float_class(architecture, path), module or "", method, device)
        if (model := read(path)).layers:
            raise Unsupported("it is quantized", "Give the float model to --float, or this one to --against.")
        script = compile_model(model, device=device, module=module)
    arguments = partial(float_arguments, parameters=script.parameters(method), device=script.device)
    return ModelRunner(script, method, arguments, FloatClassRunner.setting)


def _float_class(architecture: str, path: Path) -> nn.Module:
    if not is_folder(architecture):
        return import_architecture(architecture)
    entries = {key: each for weights in read_state_dicts(path, REMEDY).values() for key, each in weights.items()}
    return from_folder(architecture, Model(Instance("", entries), Origin("", "")), has_weights=True)


class FloatClassRunner(Runner):
    """The user's class, which runs as plain PyTorch. Hooks keep track of which of its modules is running."""

    setting = "float"

    def __init__(self, path: Path, architecture: nn.Module, module: str, method: str, device: str) -> None:
        self.file, self._method, self._device = str(path), method, torch.device(device)
        unwrapped = architecture.module if isinstance(architecture, nn.DataParallel) else architecture
        root = for_evaluation(unwrapped, shares_tensors=False)
        if any(tensor.is_meta for tensor in (*root.parameters(), *root.buffers())):
            raise Unsupported("its class is on the meta device, where it cannot run", "Let --model make it on the CPU.")
        _load_weights(root.float(), path)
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


def _load_weights(module: nn.Module, path: Path) -> None:
    """Loads the one state dict in the file that fits the module. Nothing in the file is executed."""
    own = module.state_dict()
    choices = {
        join(key, prefix): moved(weights, {prefix: ""})
        for key, weights in read_state_dicts(path, REMEDY).items()
        for prefix in fitting_prefixes(weights, own) or [""]
    }
    missing = {key: _missing(weights, own) for key, weights in choices.items()}
    if not (fitting := [key for key in choices if not missing[key]]):
        fewest = min(missing.values(), key=len, default=list(own))
        raise BadInput(f"it lacks {listed(fewest)}", REMEDY)
    if len(fitting) > 1:
        raise Unsupported(f"it holds several float models: {listed(fitting)}", "Save the one that is meant alone.")
    weights = map_leaves(lambda leaf: to_runtime(leaf, torch.device("cpu")), choices[fitting[0]])
    try:
        unused = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        reason = summary(ValueError(str(error).partition("\n")[2] or error))  # the first line is a heading
        raise BadInput(f"it does not fit the float class ({reason})", REMEDY) from error
    if unused := [key for key in unused if not NO_WEIGHT.search(key)]:
        remedy = "Give the class that these weights are for. If they play no part in the result, save the rest alone."
        raise BadInput(f"the float class has no place for its {listed(unused)}", remedy)


def _missing(weights: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """A tied weight is missing only if all of its keys are, since safetensors keeps it under one of them."""
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    storages = {key: id(each) if nn.parameter.is_lazy(each) else storage_of(each) for key, each in tensors.items()}
    loaded = {storage for key, storage in storages.items() if key in weights}
    return [key for key, storage in storages.items() if storage not in loaded and "num_batches_tracked" not in key]
