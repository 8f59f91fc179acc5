"""The scales with which a model calls its static layers. No file stores a layer's input scale beside its weight."""

from dataclasses import dataclass, field
from typing import NamedTuple

from qconvert.model.layers import Convolution, Linear, SparseLinear

Weighted = Convolution | Linear | SparseLinear


class Quantization(NamedTuple):
    """Of an 8-bit activation."""

    scale: float
    zero_point: int
    is_signed: bool


class StaticCall(NamedTuple):
    layer: Weighted
    input: Quantization
    output: Quantization | None  # None if the result goes on as floats
    relu: bool


@dataclass
class StaticCalls:
    known: dict[str, list[StaticCall]] = field(default_factory=dict)  # each layer's calls in order, by its name
    unknown: dict[str, str] = field(default_factory=dict)  # for each other static layer, why its scales are not known
