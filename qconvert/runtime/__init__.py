"""Runs models through torch, on plain tensors."""

from qconvert.runtime.module import LoadedModule
from qconvert.runtime.runner import Runner
from qconvert.runtime.tensors import Grid, QTensor

__all__ = ["Grid", "LoadedModule", "QTensor", "Runner"]
