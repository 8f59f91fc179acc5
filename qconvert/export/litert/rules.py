"""What the rules have in common.

A rule takes the graph, the `Result` that torch expects, and the arguments of an ATen operator with `LiteValue`s for
tensors. An int8 rule takes the `Element` of its output before the result, and integers in place of floats.
"""

from typing import NamedTuple

import torch

from qconvert.export.litert.graph import FLOAT, Element, LiteValue, Shape
from qconvert.model.arrays import Array


class Result(NamedTuple):
    """The shape and dtype of the operator's first output."""

    shape: Shape
    dtype: torch.dtype


class Weight(NamedTuple):
    """A layer's int8 or float16 weight. Scale and zero point are one for all channels, or one for each."""

    values: LiteValue
    scale: Array | None = None
    zero_point: Array | None = None


class NoOperator(Exception):
    """LiteRT cannot do this use of an operator. The message follows the operator's name, as in "on integers"."""


class NoInt8(Exception):
    """The operator has to run in float. The message says why."""


def element_of(dtype: torch.dtype) -> Element:
    """LiteRT computes only in float32. See `float64.py`."""
    return FLOAT if dtype.is_floating_point or dtype.is_complex else Element(dtype)
