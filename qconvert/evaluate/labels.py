"""Reads the class of each sample."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qconvert import limits
from qconvert.errors import BadInput, about
from qconvert.formats.data_files import DataFile, StreamedArray
from qconvert.messages import listed
from qconvert.model.arrays import Array

USUAL_NAMES = ("labels", "label", "targets", "target", "y")
VALUES_AT_ONCE = 1 << 22  # one-hot rows are read in parts: those of ImageNet fill gigabytes
REMEDY = "Save one class index for each sample, counted from 0, or one-hot rows."


@dataclass
class Labels:
    path: Path
    name: str  # the name of the array in that file
    indices: Array
    one_hot_width: int | None

    def check_count(self, samples: int) -> None:
        if len(self.indices) != samples:
            with about(file=self.path):
                raise BadInput(f"it has {len(self.indices):,} labels, and there are {samples:,} samples", REMEDY)

    def check_classes(self, classes: int) -> None:
        low, high = self.indices.min(), self.indices.max()
        with about(file=self.path):
            if self.one_hot_width not in (None, classes):
                raise BadInput(f"its rows have {self.one_hot_width} classes, and the model has {classes}", REMEDY)
            if low < 0 or high >= classes:
                remedy = "They seem to count from 1: subtract 1." if low >= 1 and high == classes else REMEDY
                raise BadInput(f"its labels go from {low} to {high}, and the classes from 0 to {classes - 1}", remedy)


def read_labels(path: Path) -> Labels:
    with ExitStack() as closing, about(file=path):
        file = DataFile(path, closing)
        values = file.values
        if len(values) > 1 and all(isinstance(value, int) for value in values.values()):  # torch.save of a list
            values = {"arr_0": np.array(list(values.values()), float)}
        names = list(values) if len(values) == 1 else [name for name in values if name in USUAL_NAMES]
        if len(names) != 1:
            cause = f"it holds {listed(values) or 'nothing'}, and it is not clear which are the labels"
            raise BadInput(cause, "Save them alone, or under the name labels.")
        array = values[names[0]]
        if not isinstance(array, np.ndarray | StreamedArray) or not array.shape or array.dtype.kind not in "biuf":
            raise BadInput("its labels are not an array of numbers", REMEDY)
        is_one_hot = len(array.shape) == 2 and array.shape[1] > 1
        if not is_one_hot and math.prod(array.shape[1:]) != 1:
            raise BadInput(f"its labels have the shape {array.shape}", REMEDY)
        if is_one_hot:
            return Labels(path, names[0], _one_hot_indices(array, file), array.shape[1])
        return Labels(path, names[0], _indices(array[:]), None)


def _one_hot_indices(array: Array | StreamedArray, file: DataFile) -> Array:
    count, classes = array.shape
    limits.INFLATED_BYTES.check(count * np.dtype(np.int64).itemsize)
    indices, size = np.empty(count, np.int64), max(VALUES_AT_ONCE // classes, 1)
    for start in range(0, count, size):
        rows = array[start : start + size]
        if not (np.all((rows == 0) | (rows == 1)) and np.all(rows.sum(1) == 1)):
            raise BadInput(f"its labels have the shape {array.shape}, and are not one-hot", REMEDY)
        indices[start : start + size] = rows.argmax(1)
        file.release()
    return indices


def _indices(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        indices = array.astype(np.int64)
    if np.any(indices != array):
        raise BadInput(f"it holds the label {array[indices != array][0]}, which is no class index", REMEDY)
    return indices.ravel()
