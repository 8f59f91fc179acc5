"""The values of an input file, as samples along the first axis."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.errors import BadInput, about
from qconvert.formats.data_files import DataFile, StreamedArray
from qconvert.formats.inputs import narrowed
from qconvert.formats.tensor_files import usable
from qconvert.messages import warn
from qconvert.model import QuantizedArray
from qconvert.script.values import leaves, map_leaves, named_leaves


class SampleFile:
    """The first input with several rows sets the sample count. An input of another length is not split into batches."""

    def __init__(self, file: DataFile, without: str | None = None) -> None:
        self._file, self.path = file, file.path
        values = {name: value for name, value in file.values.items() if name != without}
        lengths = [length for length in map(_length, leaves(values)) if length is not None]
        self.count = next((length for length in lengths if length != 1), len(lengths) and 1)
        if not self.count:
            raise BadInput("it holds no samples", "Save each input as an array with one sample in each row.")
        for name, leaf in (pair for outer, value in values.items() for pair in named_leaves(outer, value)):
            if _length(leaf) not in (None, self.count):
                rows = f"{name} has {_length(leaf):,} rows where there are {self.count:,} samples"
                warn("", f"{self.path}: {rows}, so every batch is given all of it.")
        self._values = values

    def batch(self, indices: list[int]) -> dict[str, Any]:
        """Reads the inputs of these samples. The indices must lie close together, and may repeat."""
        start, stop = min(indices), max(indices) + 1

        def part(leaf: Any) -> Any:
            if _length(leaf) == self.count:
                leaf = _rows(leaf, lambda array: array[start:stop][np.subtract(indices, start)])
            elif isinstance(leaf, StreamedArray):
                leaf = leaf[:]
            return narrowed(usable(leaf), self.path) if isinstance(leaf, np.ndarray) else leaf

        with about(file=self.path):
            values = map_leaves(part, self._values)
        self._file.release()
        return values

    def ranges(self, size: int) -> list[range]:
        return [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]


@contextmanager
def open_samples(path: Path, without: str | None = None) -> Iterator[SampleFile]:
    """`without` names a value in the file that is not an input, such as the labels."""
    with ExitStack() as closing:
        with about(file=path):
            samples = SampleFile(DataFile(path, closing), without)
        yield samples


def _length(leaf: Any) -> int | None:
    return leaf.shape[0] if isinstance(leaf, np.ndarray | StreamedArray | QuantizedArray) and leaf.shape else None


def _rows(leaf: Any, take: Callable[[Any], Any]) -> Any:
    if not isinstance(leaf, QuantizedArray):
        return take(leaf)
    parts = ("values", "scale", "zero_point") if leaf.axis == 0 else ("values",)
    return replace(leaf, **{name: take(getattr(leaf, name)) for name in parts})
