"""A model in memory, on NumPy arrays, whichever torch saved it. Each class validates its fields on construction."""

from qconvert.model.arrays import QuantizedArray
from qconvert.model.layers import (
    Convolution,
    Embedding,
    FloatInputLinear,
    Geometry,
    HalfLinear,
    InputQuantizer,
    Layer,
    Linear,
    RecurrentCell,
    SparseLinear,
)
from qconvert.model.tree import Model, Origin

__all__ = [
    "Convolution",
    "Embedding",
    "FloatInputLinear",
    "Geometry",
    "HalfLinear",
    "InputQuantizer",
    "Layer",
    "Linear",
    "Model",
    "Origin",
    "QuantizedArray",
    "RecurrentCell",
    "SparseLinear",
]
