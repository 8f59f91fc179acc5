"""Compares an export with its model at other sizes than the example's."""

from collections.abc import Callable, Iterable

from qconvert.errors import BadInput, Unsupported
from qconvert.export.capture import CapturedModel
from qconvert.export.checks.self_check import SelfCheck
from qconvert.export.checks.size_branches import compute_the_same, thresholds_in
from qconvert.export.example import Axis, Example
from qconvert.export.failures import root_cause
from qconvert.export.input_checks import SizeCheck
from qconvert.export.model_outputs import outputs_of
from qconvert.export.sizes.dynamic import DynamicSizes, Trial
from qconvert.model.arrays import Array

MOST_PATHS = 8  # through a model's branches on sizes
MOST_NAMED = 4


class NotDynamic(Unsupported):
    def __init__(self, axes: Iterable[Axis], cause: str) -> None:
        super().__init__(cause, "Leave that axis out of --dynamic, and export once for each size.")
        self.axes = set(axes)


def try_other_sizes(
    check: SelfCheck,
    example: Example,
    captured: CapturedModel,
    sizes: DynamicSizes,
    recapture: Callable[[Example], CapturedModel],
) -> list[SizeCheck]:
    """Compares file and model at each trial size. A size that takes a new branch is captured, and gives more trials.

    With branches on values, a trial runs one side only, and says nothing of a branch on sizes in another.
    Returns the checks that the file needs, to refuse the sizes that the model refuses.
    """
    paths, tried, refused = [(sizes, captured.graph)], list[Trial](), list[Trial]()
    empty = [axis for axis in sizes.formulas if not check.example.size(axis)]  # as a cache is at first
    for trial in (trial for path, _ in paths for trial in path.trials(empty)):  # the loop appends to `paths`
        if any(trial.shapes == each.shapes for each in tried):
            continue
        tried.append(trial)
        dynamic = f"with {axis_names(trial.axes)} dynamic"
        shapes = f"input of shape {_joined(map(str, trial.shapes.values()))}"
        other = trial.resized(example)
        if trial.is_too_large:
            if _is_rejected(other, recapture):
                refused.append(trial)
                continue
            raise NotDynamic(trial.axes, f"{dynamic}, it takes another branch for {shapes}, too large to check")
        inputs = list(other.inputs.values())
        try:
            expected = outputs_of(example, inputs)
        except BadInput:
            refused.append(trial)
            continue
        if captured.returning_paths > 1 and not sizes.covers(trial):
            raise NotDynamic(
                trial.axes, f"{dynamic}, it branches on sizes as well as on values, which cannot be checked"
            )
        if not (verdict := check.on(inputs, expected)).ok:
            raise NotDynamic(trial.axes, f"{dynamic}, the export is wrong for {shapes} ({verdict.describe()})")
        if not _can_take_back(other, expected):
            raise NotDynamic(trial.axes, f"{dynamic}, the size of its state would change for {shapes}")
        if sizes.covers(trial):
            continue
        if (graph := next((graph for path, graph in paths if path.covers(trial)), None)) is None:
            if len(paths) == MOST_PATHS:
                raise NotDynamic(trial.axes, f"{dynamic}, it has too many branches on sizes to check")
            side = recapture(other)
            if side.paths != captured.paths or thresholds_in(side.graph) != thresholds_in(captured.graph):
                raise NotDynamic(trial.axes, f"{dynamic}, it takes another branch for {shapes}")
            paths.append((side.sizes, graph := side.graph))
        if not compute_the_same(captured.graph, graph, example.model.backend, inputs):
            raise NotDynamic(trial.axes, f"{dynamic}, it takes another branch for {shapes}, with other results")
    return sizes.size_checks(refused, [each for each in tried if each not in refused])


def _is_rejected(example: Example, recapture: Callable[[Example], CapturedModel]) -> bool:
    """Whether the model itself raises an error at these sizes, as for `assert len(x) <= 256`."""
    try:
        recapture(example)
    except Unsupported as error:
        return isinstance(root_cause(error), BadInput | AssertionError | ValueError)
    return False


def _can_take_back(example: Example, outputs: list[Array]) -> bool:
    """Whether the new state has the sizes of the old, except where it is known to grow."""
    old = [example.inputs[name] for name in example.state_inputs]
    return all(
        size == new.shape[axis] or (place, axis) in example.state.growing
        for place, (tensor, new) in enumerate(zip(old, outputs[len(outputs) - len(old) :], strict=True))
        for axis, size in enumerate(tensor.shape)
    )


def axis_names(axes: Iterable[Axis]) -> str:
    return _joined(f"{name}:{index}" for name, index in axes)


def _joined(items: Iterable[str]) -> str:
    """A cache has dozens of tensors."""
    words = list(items)
    return " and ".join(words if len(words) <= MOST_NAMED else [*words[:MOST_NAMED], f"{len(words) - MOST_NAMED} more"])
