"""The inputs that the contenders are timed on: one, or a stream of them whose sizes are drawn from ranges."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qconvert.formats.inputs import seeded_inputs

Request = dict[str, Any]  # a call's inputs by name, as an input file holds them
Once = Callable[[], Any]  # one call, with its inputs ready
Contender = Callable[[Request], Once]  # prepares a call; only the call itself is timed
Shapes = Sequence[tuple[tuple[int | range, ...], str]]  # each input's shape and dtype


def changing_axes(shapes: Shapes) -> list[tuple[int, int]]:
    """The axes whose size is a range, each as the index of its input and the axis."""
    sizes = ((index, axis, size) for index, (shape, _) in enumerate(shapes) for axis, size in enumerate(shape))
    return [(index, axis) for index, axis, size in sizes if isinstance(size, range)]


def largest(shapes: Shapes) -> list[tuple[tuple[int, ...], str]]:
    return [(tuple(size[-1] if isinstance(size, range) else size for size in shape), dtype) for shape, dtype in shapes]


def drawn_requests(shapes: Shapes) -> Iterator[Request]:
    """Inputs that have the same range on the same axis get the same size, as token ids and their mask must."""
    generator = random.Random(0)
    ranges = dict.fromkeys((axis, shapes[index][0][axis]) for index, axis in changing_axes(shapes))
    while True:
        sizes: dict[Any, Any] = {key: generator.choice(key[1]) for key in ranges}  # type: ignore[arg-type]
        yield seeded_inputs(
            [
                (tuple(sizes.get((axis, size), size) for axis, size in enumerate(shape)), dtype)
                for shape, dtype in shapes
            ]
        )
