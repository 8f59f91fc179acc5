"""Runs models through torch, on plain tensors."""

from qconvert.runtime import operators  # noqa: F401  # importing them registers them
from qconvert.runtime.model import CompiledModel
from qconvert.tensors import QParams, QTensor

__all__ = ["CompiledModel", "QParams", "QTensor"]
