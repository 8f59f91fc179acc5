"""A model in today's forms, on NumPy arrays. Each class checks itself when it is made."""

from qconvert.model.arrays import QuantizedArray
from qconvert.model.layers import (
    Convolution,
    Embedding,
    Geometry,
    HalfLinear,
    Layer,
    Linear,
    RecurrentCell,
    SparseLinear,
)
from qconvert.model.tree import Model, Origin

__all__ = [
    "Convolution",
    "Embedding",
    "Geometry",
    "HalfLinear",
    "Layer",
    "Linear",
    "Model",
    "Origin",
    "QuantizedArray",
    "RecurrentCell",
    "SparseLinear",
]
