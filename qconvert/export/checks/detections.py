"""What the self-check does for a detector, whose outputs jump when a score changes in its last bit.

Each operator that chooses among boxes is judged on the file's own operands, as a layer is on the file's own input.
End to end, detections are paired by their values and not by their places.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from qconvert.agreement import Agreement, Tolerance, compare
from qconvert.export.boxes import box_operator, nms
from qconvert.ir import Graph, Node
from qconvert.model.arrays import Array

FLOAT_NOISE = 1e-3  # relative to a value, and to the mean size of its tensor's values
SAME_DETECTION = 0.01  # as a share of each output's range


def with_ties_in_order(node: Node, args: dict[str, Any]) -> Any:
    """The result of a node that ranks, or else None. Of equal values ONNX takes the first, and torch takes any."""
    if box_operator(node) == "nms":
        return nms(*args["args"], stable=True)  # type: ignore[misc]
    return RANKING[node.op](**args) if node.op in RANKING else None


def _topk(self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(each.narrow(dim, 0, k) for each in self.sort(dim=dim, descending=largest, stable=True))


def _sort(self: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return self.sort(dim=dim, descending=descending, stable=True)


RANKING: dict[str, Callable[..., Any]] = {
    "aten::topk": _topk,
    "aten::sort": _sort,
    "aten::argsort": lambda **args: _sort(**args).indices,
}


def beyond_noise(got: Array, wanted: Array) -> str | None:
    """How two results of the same float operators differ, if that is by more than their rounding."""
    if got.shape != wanted.shape:
        return f"shape {got.shape} against {wanted.shape}"
    if wanted.dtype.kind == "f":
        sizes, noise = np.abs(wanted[np.isfinite(wanted)]), max(FLOAT_NOISE, 8 * float(np.finfo(wanted.dtype).eps))
        is_same = np.isclose(got, wanted, noise, noise * sizes.mean() if sizes.size else 0, equal_nan=True)
    else:
        is_same = got == wanted
    return None if is_same.all() else f"{np.count_nonzero(~is_same)} of {is_same.size} values differ"


def compare_detections(
    graph: Graph, actual: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance
) -> Agreement:
    """As `compare`. The share of detections that only one side has counts as a mean error."""
    if [each.shape[1:] for each in actual] != [each.shape[1:] for each in expected]:
        return compare(actual, expected, tolerance)
    got, wanted, counts = list(actual), list(expected), np.zeros(3, int)
    for table in _tables(graph, actual, expected):
        rows = _paired_rows([actual[place] for place in table], [expected[place] for place in table])
        counts += len(rows[0]), len(actual[table[0]]), len(expected[table[0]])
        for place in table:
            got[place], wanted[place] = actual[place][rows[0]], expected[place][rows[1]]
    found = compare(got, wanted, tolerance) if any(each.size for each in (*got, *wanted)) else Agreement(tolerance)
    paired, in_file, in_model = counts
    share = 1 - paired / max(in_file, in_model) if counts.any() else 0.0
    fault = f"{paired} of the model's {in_model} detections are among the file's {in_file}"
    return replace(
        found,
        mean_error=max(found.mean_error, float(share)),
        top1_agreed=0,
        top1_total=0,
        other_answers=fault if share > tolerance.mean else found.other_answers,
    )


def _tables(graph: Graph, actual: Sequence[Array], expected: Sequence[Array]) -> list[list[int]]:
    """The places of the outputs that have a row for each detection in one image, such as boxes, labels and scores."""
    tables: list[list[int]] = []
    lengths = first_column = None
    for place, (value, got, wanted) in enumerate(zip(graph.outputs, actual, expected, strict=False)):
        if value.type.shape[:1] == (0,):  # as is any size that depends on values
            column = wanted.dtype, wanted.shape[1:]
            if column == first_column or lengths != (len(got), len(wanted)):
                lengths, first_column = (len(got), len(wanted)), column
                tables.append([])
            tables[-1].append(place)
    return tables


def _paired_rows(got: list[Array], wanted: list[Array]) -> tuple[list[int], list[int]]:
    """Each row of `wanted` takes the nearest of `got` that is left, if that is near enough. Masks do not count."""
    columns = [(a, b) for a, b in zip(got, wanted, strict=True) if b.ndim <= 2] or [(got[0], wanted[0])]
    if not (len(got[0]) and len(wanted[0])):
        return [], []
    parts = []
    for pair in columns:
        a, b = (np.nan_to_num(each.astype(np.float32)).reshape(len(each), -1).astype(np.float64) for each in pair)
        unit = SAME_DETECTION * (np.ptp(np.append(b, 0)) or 1) if pair[1].dtype.kind == "f" else 0.5
        parts.append((a / unit, b / unit))
    theirs, ours = map(np.hstack, zip(*parts, strict=True))
    found: dict[int, int] = {}
    for index, row in enumerate(ours):
        distances = np.abs(theirs - row).max(1, initial=0)
        if distances[nearest := int(distances.argmin())] <= 1:
            found[nearest], theirs[nearest] = index, np.inf
    return list(found), list(found.values())
