"""Guesses at the input of a model whose code cannot be followed, from its first layer. Each must be tried."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qconvert.model import Convolution, Layer, RecurrentCell
from qconvert.shapes.layer_rules import weight_shape

ShapeAndDtype = tuple[tuple[int, ...], str]
# The sizes to try for a convolution's input, by its rank. A linear layer after it may allow only one of them.
SIZES = {
    1: (1024, 128, 32, 512, *range(256, 0, -1)),
    2: (224, 32, 28, 16, 299, 256, 128, 112, 96, *range(64, 0, -1)),
    3: (32, 16, 8),
}
TOKENS = 16


def convolution_inputs(batch: int, channels: int, rank: int) -> list[ShapeAndDtype]:
    return [((batch, channels, *[size] * rank), "float32") for size in dict.fromkeys(SIZES[rank])]


def first_layer_inputs(values: Iterable[tuple[str, Any]], sizes: int | None = None) -> Iterator[ShapeAndDtype]:
    return (guess for guess, _ in first_layer_guesses(values, sizes))


def first_layer_guesses(
    values: Iterable[tuple[str, Any]], sizes: int | None = None
) -> Iterator[tuple[ShapeAndDtype, Sequence[int]]]:
    """Inputs of one sample, and their open axes. `values` are a model's, by path. `sizes` limits how many are given."""
    weights = (
        value
        for path, value in values
        if isinstance(value, Layer | RecurrentCell)
        or (isinstance(value, np.ndarray) and value.ndim > 1 and path.endswith("weight"))
    )
    if (first := next(weights, None)) is None:
        return
    _, channels, *kernel = weight_shape(first.ih if isinstance(first, RecurrentCell) else first)
    if not kernel:  # a linear or a recurrent layer, or a table of embeddings
        row, steps = (((1, channels), "float32"), ()), (((1, TOKENS, channels), "float32"), [1])
        yield from [steps, row] if isinstance(first, RecurrentCell) else [row, (((1, TOKENS), "int64"), [1]), steps]
    elif len(kernel) in SIZES:
        ranks = [1, 2] if kernel[:-1] == [1] else [len(kernel)]  # torch may save a 1-d convolution's weight as 2-d
        channels = first.in_channels if isinstance(first, Convolution) else channels
        for rank in reversed(ranks):
            yield from ((each, range(2, 2 + rank)) for each in convolution_inputs(1, channels, rank)[:sizes])
