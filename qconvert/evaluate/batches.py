"""Runs a data set in batches, after checking that a sample's result does not depend on the other samples."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from qconvert.agreement import Tolerance, compare
from qconvert.errors import BadInput, Unsupported, about
from qconvert.evaluate.runners import Runner
from qconvert.evaluate.samples import SampleFile
from qconvert.messages import warn
from qconvert.model.arrays import Array
from qconvert.script.values import leaves

T = TypeVar("T")
TRIAL_SIZE = 3  # the smallest batch in which two samples can occur in unequal numbers
SEARCHED_SAMPLES = 16  # how many samples are searched for two that differ
FLOAT_ROUNDING = Tolerance(mean=1e-4, worst=1e-3)
MIXES_ROWS = "its result for one row of the input depends on the other rows"
IN_ONE_CALL = "If the first axis does not count samples, run all of them in one call, with --batch-size {}."


class Batches:
    """Iterates over the outputs of each batch. `choose` picks the outputs that are wanted.

    All batches have the same size, since an export or a trace may accept no other. The last batch is padded with copies
    of its last sample, which do not change the range that dynamic quantization finds.
    """

    def __init__(
        self, runner: Runner, samples: SampleFile, size: int, choose: Callable[[list[Array]], list[Array]] = list
    ) -> None:
        self.runner, self.samples, self._choose = runner, samples, choose
        with about(file=runner.file):
            self.size, self._first = first_working_size(
                [min(size, samples.count), size, *runner.batch_sizes],
                lambda size: runner.outputs(samples.batch(_padded(range(min(size, samples.count)), size))),
            )
            self._first = self._per_sample(self._first, self.size)
            if self.size != samples.count:
                self._check_independence()

    def __len__(self) -> int:
        return len(self.samples.ranges(self.size))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each output, for one sample."""
        return [array.shape[1:] for array in self._first]

    def first_values(self) -> dict[str, Any]:
        return self.samples.batch(_padded(self.samples.ranges(self.size)[0], self.size))

    def __iter__(self) -> Iterator[tuple[slice, list[Array]]]:
        for rows in self.samples.ranges(self.size):
            with about(file=self.runner.file):
                outputs = self._run(_padded(rows, self.size)) if rows.start else self._first
                if [array.shape[1:] for array in outputs] != self.shapes:
                    raise self._refusal(f"the shapes of its outputs change at sample {rows.start}")
            yield slice(rows.start, rows.stop), [array[: len(rows)] for array in outputs]

    def joined(self, advance: Callable[[], None]) -> list[Array]:
        parts = []
        for _, outputs in self:
            parts.append(outputs)
            advance()
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _run(self, indices: list[int]) -> list[Array]:
        return self._per_sample(self.runner.outputs(self.samples.batch(indices)), len(indices))

    def _per_sample(self, outputs: list[Array], size: int) -> list[Array]:
        outputs = self._choose(outputs)
        for array in outputs:
            if array.shape[:1] != (size,):
                raise Unsupported(
                    f"a batch of {size} gives an output of shape {array.shape}, which has no row for each sample",
                    "Inputs and outputs must have the samples on their first axis. If the model was traced for one "
                    "batch size, give that as --batch-size.",
                )
        return outputs

    def _check_independence(self) -> None:
        """Runs two samples, a and b, in several arrangements, and refuses a model in which one affects the other.

        The batches (a, b, b) and (b, a, a) span the same range, so even dynamic quantization treats them alike.
        """
        if self.runner.has_state:
            raise self._refusal("it keeps state from one call to the next")
        a, b, size = 0, self._other_sample(), self.size
        # An error here may only mean that the batch size is fixed. But an output without a row for each sample is
        # refused if that size is 1, since any axis of length 1 could then be taken for the batch.
        with suppress(*((BadInput, Unsupported) if size > 1 else (BadInput,))):
            self._run([a] * TRIAL_SIZE)
            size = TRIAL_SIZE
        only_a, only_b, a_first, b_first, again = (
            self._run([first] + [rest] * (size - 1)) for first, rest in ((a, a), (b, b), (a, b), (b, a), (a, a))
        )
        if not _are_equal(only_a, again):
            raise self._refusal("it answers the same input differently each time, so it keeps state or is random")
        if size == 1:
            return
        # A row's place in the batch may change how its floats are rounded. Another row's values may not.
        b_last = self._run([a] * (size - 1) + [b])
        ends = [_by_output(_row(outputs, 0) + _row(outputs, -1)) for outputs in (a_first, b_last)]
        if not _are_equal(*ends) and not compare(ends[0], ends[1], FLOAT_ROUNDING).ok:
            raise self._refusal(MIXES_ROWS)
        at_start, at_end = _row(a_first, 0) + _row(b_first, 0), _row(b_first, -1) + _row(a_first, -1)
        if not _are_equal(at_start, at_end):
            got, wanted = (_by_output(rows) for rows in (at_start, at_end))
            if not compare(got, wanted).ok:
                raise self._refusal(MIXES_ROWS)
            if not compare(got, wanted, FLOAT_ROUNDING).ok:
                self._warn("its results change a little with a sample's place in the batch, as float layers' may.")
        if not _are_equal(at_start, _row(only_a, 0) + _row(only_b, 0)):
            self._warn("its results depend on the batch, as with dynamic quantization, and so on --batch-size.")

    def _other_sample(self) -> int:
        first, last = _inputs(self.samples.batch([0])), min(self.samples.count, SEARCHED_SAMPLES) - 1
        return next((i for i in range(1, last) if not _are_equal(first, _inputs(self.samples.batch([i])))), last)

    def _refusal(self, cause: str) -> Unsupported:
        return Unsupported(f"it cannot run in batches: {cause}", IN_ONE_CALL.format(self.samples.count))

    def _warn(self, message: str) -> None:
        warn("", f"{self.runner.file}: {message}")


def first_working_size(sizes: Iterable[int], run: Callable[[int], T]) -> tuple[int, T]:
    """The first batch size that `run` accepts, and its result. If there is none, the first error is raised."""
    errors = []
    for size in dict.fromkeys(sizes):
        try:
            return size, run(size)
        except BadInput as error:
            errors.append(error)
    if errors[0].remedy == BadInput.usual_remedy:
        errors[0].remedy += " If the model was traced for one batch size, give that as --batch-size."
    raise errors[0]


def _padded(rows: range, size: int) -> list[int]:
    return [*rows, *[rows[-1]] * (size - len(rows))]


def _inputs(values: dict[str, Any]) -> list[Array]:
    return [np.asarray(getattr(leaf, "values", leaf)) for leaf in leaves(values)]


def _row(outputs: list[Array], index: int) -> list[Array]:
    return [np.asarray(array[index]) for array in outputs]


def _by_output(rows: list[Array]) -> list[Array]:
    """Joins each output's row for sample a with that for b, so that errors are measured on the range of both."""
    half = len(rows) // 2
    return [np.append(a, b) for a, b in zip(rows[:half], rows[half:], strict=True)]


def _are_equal(first: list[Array], second: list[Array]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(np.array_equal(a, b, equal_nan=a.dtype.kind in "fc") for a, b in pairs)
