"""A frontend is a `ModelSource`, which runs one kind of model and sends its operators to the runtime."""

import os
import shlex

import torch

from qconvert.errors import Unsupported, about
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.formats.containers.files import CONFIG
from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.model import Model
from qconvert.model.tree import join
from qconvert.runtime import CompiledModel


def compile_model(
    model: Model,
    architecture: torch.nn.Module | str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    backend: str | None = None,
    engine: str | None = None,
    module: str | None = None,
    like_torch: str | None = None,
) -> CompiledModel:
    """A state dict needs its float `architecture`, or its Hugging Face folder. A TorchScript file has its own code.

    `module` names a submodule, which then stands for the whole model.
    """
    if architecture is None:
        _require_program(model)
        if module and without_own_program(model) is not model:
            with about(file=model.path):
                key = shlex.quote(join(model.origin.key or "", module))
                remedy = f"Take that part of the PyTorch file with --key {key}, or give the float class with --model."
                raise Unsupported("by itself it runs as one graph, in which --module finds nothing", remedy)
        return CompiledModel(model, ScriptSource(), device, backend, engine, module, like_torch)
    from qconvert.frontends.eager import EagerSource
    from qconvert.frontends.eager.model_folder import from_folder

    if isinstance(architecture, str | os.PathLike):
        architecture = from_folder(architecture, model)
    source = EagerSource(architecture)
    compiled = CompiledModel(model, source, device, backend, engine, module, like_torch)
    source.setup.engine, source.setup.backend_name, source.setup.backend = compiled.engine, backend, compiled.backend
    return compiled


def _require_program(model: Model) -> None:
    if model.program is not None:
        return
    cause = f"a {model.origin.form} holds weights but no program"
    remedy = "Give its float architecture: --model package.module:name, or model=MyNet() in Python."
    if model.obstacle:
        cause = f"this pickled module cannot run by itself: {model.obstacle}"
    folder = model.path and (os.path.dirname(model.path) or ".")
    if folder and os.path.isfile(os.path.join(folder, CONFIG)):
        remedy += f" If the config.json beside it is a Hugging Face model's, --model {shlex.quote(folder)} is enough."
    else:
        remedy += " For a Hugging Face model, give its folder there."
    with about(file=model.path):
        raise Unsupported(cause, remedy)
