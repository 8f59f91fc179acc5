"""The `torch.nn.Module` that `qconvert.load` returns: its submodules, hooks and state dict, and its saving."""

import torch

from qconvert.frontends.torchscript.source import ScriptSource
from qconvert.model import Layer
from qconvert.module.loaded import LoadedModule
from qconvert.runtime import CompiledModel


def loaded_module(compiled: CompiledModel) -> torch.nn.Module:
    """Packs the weights, and makes what `qconvert.load` returns. For a state dict it is a copy of the user's module."""
    for layer, _ in compiled.source.named:
        if isinstance(layer, Layer):
            compiled.backend.prepare(layer)
    return LoadedModule(compiled) if isinstance(compiled.source, ScriptSource) else compiled.source.root
