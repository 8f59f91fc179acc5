"""Top-1 and top-5 accuracy, and the agreement of two models. If scores tie, the lowest index wins, as in argmax."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qconvert.errors import Unsupported
from qconvert.evaluate.batches import Batches
from qconvert.evaluate.labels import Labels
from qconvert.messages import listed, warn
from qconvert.model.arrays import Array

NO_ANSWER = -1  # the class of a sample whose scores hold NaN
TOP_K = 5


def class_scores(outputs: list[Array], index: int | None, threshold: float | None) -> list[Array]:
    """Picks the output that has a row of class scores for each sample. A lone score above `threshold` means class 1."""
    if (index is None and len(outputs) > 1) or (index or 0) >= len(outputs):
        shapes = listed(f"{index}: {array.shape}" for index, array in enumerate(outputs))
        raise Unsupported(f"its outputs are {shapes or 'none'}", "Say which holds the scores, as in --scores 0.")
    scores = outputs[index or 0]
    if scores.dtype.kind != "f" or not scores.ndim or not scores.size or sum(n > 1 for n in scores.shape[1:]) > 1:
        raise Unsupported(
            f"its output is {scores.dtype} of shape {scores.shape}, not one row of float scores for each sample",
            "Accuracy is for classifiers. For other models, use --float without --labels, or verify --against.",
        )
    scores = scores.reshape(len(scores), -1)
    if threshold is None and scores.shape[1] == 1:
        remedy = "Say above which it means class 1: --threshold 0 for a logit, or 0.5 for a probability."
        raise Unsupported("it gives a single score for each sample", remedy)
    if threshold is None:
        return [scores]
    if scores.shape[1] > 1:
        raise Unsupported(f"it gives {scores.shape[1]} scores for each sample", "Leave out --threshold.")
    return [np.hstack([np.full_like(scores, threshold), scores])]


@dataclass
class Accuracy:
    file: str
    setting: str
    batch_size: int
    classes: int
    answers: Array  # each sample's class, or NO_ANSWER
    tied: int = 0  # samples whose highest score several classes share
    top1: float | None = None
    top5: float | None = None  # None with five classes or fewer, where every label is in the top five

    @property
    def with_nan(self) -> int:
        return int(np.sum(self.answers == NO_ANSWER))

    def differing(self, other: "Accuracy") -> list[int]:
        return np.flatnonzero((self.answers != other.answers) | (self.answers == NO_ANSWER)).tolist()


def measure(batches: Batches, labels: Labels | None, advance: Callable[[], None]) -> Accuracy:
    ((classes,),), runner, count = batches.shapes, batches.runner, batches.samples.count
    if labels:
        labels.check_classes(classes)
    found, in_top5 = Accuracy(runner.file, runner.setting, batches.size, classes, np.empty(count, np.int64)), 0
    for rows, (scores,) in batches:
        is_valid = ~np.isnan(scores).any(1)
        found.answers[rows] = np.where(is_valid, scores.argmax(1), NO_ANSWER)
        found.tied += int(np.sum((scores == scores.max(1, keepdims=True)).sum(1) > 1))
        if labels:
            in_top5 += int(np.sum(is_valid & (_ranks(scores, labels.indices[rows]) < TOP_K)))
        advance()
    if found.with_nan:
        warn("", f"{found.file}: the scores of {found.with_nan:,} of the samples hold NaN, and count as wrong.")
    if labels:
        found.top1 = int(np.sum(found.answers == labels.indices)) / count
        found.top5 = in_top5 / count if classes > TOP_K else None
        _warn_if_shifted(found, labels)
    return found


def _ranks(scores: Array, labels: Array) -> Array:
    """For each sample, counts the classes that rank above its label."""
    own, is_earlier = np.take_along_axis(scores, labels[:, None], 1), np.arange(scores.shape[1]) < labels[:, None]
    return np.sum((scores > own) | ((scores == own) & is_earlier), 1)


def _warn_if_shifted(found: Accuracy, labels: Labels) -> None:
    """Warns if the labels seem off by one, as when they count from 1 or the model has a background class."""
    for shift in (-1, 1):
        share = np.mean((found.answers == labels.indices + shift) & (found.answers != NO_ANSWER))
        if share > 0.5 and found.classes > 2:
            advice = "Do the labels and the model count the classes from the same number?"
            warn("", f"{found.file}: top-1 would be {share:.2%} with {shift:+} on each label. {advice}")
