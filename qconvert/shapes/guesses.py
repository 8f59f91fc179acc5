"""Chooses sizes for an example, among those that meet the conditions of a path."""

import math
from contextlib import suppress

import numpy as np

from qconvert.model.arrays import Array
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.shapes.layer_rules import INDICES
from qconvert.shapes.sizes import Axis, Conditions, Lost, Rejected

# The side of an image, and the length of a sequence. The later pairs are for a model that refuses the first.
USUAL_SIZES = [(224, 128), (32, 16), (28, 1024), (64, 16000), (256, 8)]
SMALL_SIDE = 32  # for a volume, or a feature map of many channels
STEPS = 16  # a table of positions may be short, and in a recurrent layer rounding adds up over time
LONGEST_SIDE = 1024  # of an image that cannot be square


def is_batch(path: Conditions, axis: Axis) -> bool:
    recurrent = [each for each in path.batch if each[0] == axis[0]]
    return axis in recurrent if recurrent else axis[1] == 0 and path.ranks[axis[0]] > 1


def guessed_sizes(path: Conditions, usual: tuple[int, int]) -> dict[Axis, int] | None:
    """A size for each axis. If possible, they keep each sample in one row."""
    for wishes in [path.one_row, []][not path.one_row :]:
        with suppress(Rejected, Lost, RecursionError, *ARGUMENT_ERRORS):
            narrowed = path.copy()
            for condition in wishes:
                narrowed.require(condition)
            narrowed.settle()
            return _solved(narrowed, {axis: _usual_size(path, axis, *usual) for axis in path.candidates})
    return None


def oddness(path: Conditions, sizes: dict[Axis, int], usual: tuple[int, int]) -> float:
    """A branch of the code may be for one size alone, such as a sequence of length 1."""
    return sum(abs(math.log(size / _usual_size(path, axis, *usual))) for axis, size in sizes.items())


def _usual_size(path: Conditions, axis: Axis, side: int, length: int) -> int:
    name, rank = axis[0], path.ranks[axis[0]]
    if is_batch(path, axis):
        return 1
    if path.dtypes.get(name) == INDICES or (rank < 4 and path.batch):
        return min(length, STEPS)
    if rank < 4:
        return length if rank < 3 or path.fixed((name, 1)) or path.fixed((name, 2)) else min(length, side)
    if axis[1] == 1:
        return 3
    return side if rank == 4 and (path.fixed((name, 1)) or 0) <= 4 else min(side, SMALL_SIDE)


def _solved(path: Conditions, usual: dict[Axis, int]) -> dict[Axis, int]:
    """The axes that depend on each other get one size, as in a square image. Failing that, the last gets its own."""
    sizes = {axis: _roundest(candidates, usual[axis]) for axis, candidates in path.candidates.items()}
    if path.all_hold(path.joint, sizes):
        return sizes
    tied = {axis for condition in path.joint for axis in path.open_axes(condition)}
    if not (axes := sorted(axis for axis in tied if not is_batch(path, axis))):
        raise Rejected
    sides = _in_common(path, axes)
    if (fitting := sides[_holds(path, sizes | dict.fromkeys(axes, sides), sides.shape)]).size:
        return sizes | dict.fromkeys(axes, _roundest(fitting, usual[axes[-1]]))
    rows, columns = (each[each <= LONGEST_SIDE] for each in (_in_common(path, axes[:-1]), path.candidates[axes[-1]]))
    grid = sizes | dict.fromkeys(axes[:-1], rows[:, None]) | {axes[-1]: columns}
    at_rows, at_columns = np.nonzero(_holds(path, grid, (len(rows), len(columns))))
    squarest = np.argmin(abs(np.log(rows[at_rows] / columns[at_columns])))
    return (
        sizes | dict.fromkeys(axes[:-1], int(rows[at_rows[squarest]])) | {axes[-1]: int(columns[at_columns[squarest]])}
    )


def _in_common(path: Conditions, axes: list[Axis]) -> Array:
    common = path.candidates[axes[0]]
    for axis in axes[1:]:
        common = np.intersect1d(common, path.candidates[axis], assume_unique=True)
    return common


def _holds(path: Conditions, sizes: dict[Axis, int | Array], shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(path.all_hold(path.joint, sizes), shape)


def _roundest(candidates: Array, usual: int) -> int:
    """The usual size, or else the one near it with the most factors of two: 32 of 29 to 60, and 28 of 28 to 31."""
    nearest = candidates[np.argmin(abs(np.log(candidates / usual)))]
    if nearest == usual:
        return usual
    near = candidates[(candidates > nearest / 2) & (candidates <= nearest * 1.25)]  # a pool's range is under twofold
    return int(near[np.argmax(near & -near)])
