"""A frontend is a `ModelSource`, which runs one kind of model and sends its operators to the runtime."""

import torch

from qconvert.errors import Unsupported, about
from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.model import Model
from qconvert.runtime import CompiledModel


def compile_model(
    model: Model,
    architecture: torch.nn.Module | None = None,
    device: str | torch.device = "cpu",
    backend: str | None = None,
    engine: str | None = None,
    module: str | None = None,
    like_torch: str | None = None,
) -> CompiledModel:
    """A state dict needs its float `architecture`. A TorchScript file has its own code.

    `module` names a submodule, which then stands for the whole model.
    """
    if architecture is None and model.obstacle:
        remedy = "Give the architecture with --model or model=: its float class, or the result of convert_fx."
        with about(file=model.path):
            raise Unsupported(f"its graph cannot run by itself: {model.obstacle}", remedy)
    if architecture is None:
        return CompiledModel(model, ScriptSource(), device, backend, engine, module, like_torch)
    from qconvert.frontends.eager import EagerSource

    source = EagerSource(architecture)
    compiled = CompiledModel(model, source, device, backend, engine, module, like_torch)
    source.setup.engine, source.setup.backend_name, source.setup.backend = compiled.engine, backend, compiled.backend
    return compiled
