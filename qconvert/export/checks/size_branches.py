"""Decides whether a branch on a size changes nothing, as when it skips a mask that is all ones.

An export holds only the side that the example took. Within the tolerance of a comparison with the model, another side
could hide. So that side is exported too, and the two files, which round alike, must agree up to float noise.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qconvert.errors import BadInput
from qconvert.export.checks.variations import variations
from qconvert.export.runtimes.base import ExportedFile
from qconvert.export.tracing import Trace
from qconvert.model.arrays import Array
from qconvert.runtime.tensors import flat_arrays
from qconvert.torch_compat import qualified_name

FLOAT_NOISE = 1e-5
# These may change only values that no trial has.
THRESHOLDS = """clamp clamp_min clamp_max clip hardtanh relu relu6 threshold maximum minimum nan_to_num
isnan isinf isfinite gt ge lt le eq ne""".split()


def thresholds_in(trace: Trace) -> Counter[tuple[str, str]]:
    """How often the trace applies each of `THRESHOLDS` to floats, by its name and its numbers."""
    found: Counter[tuple[str, str]] = Counter()
    for node in trace.program.graph.nodes:
        name = (qualified_name(node.target) or "").removeprefix("aten::").removesuffix("_")
        if name in THRESHOLDS and _holds_floats(node.all_input_nodes[0]):
            numbers = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, int | float)]
            found[name, repr(numbers)] += 1
    return found


def compute_the_same(file: ExportedFile, other: ExportedFile, inputs: Sequence[Tensor]) -> bool:
    """On these inputs, and on others of their sizes."""
    for given in map(flat_arrays, (inputs, *variations(inputs))):
        ours, theirs = _outputs(file, given), _outputs(other, given)
        if len(ours) != len(theirs) or not all(map(_is_same, ours, theirs)):
            return False
    return True


def _holds_floats(node: torch.fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()


def _outputs(file: ExportedFile, inputs: list[Array]) -> list[Array]:
    try:
        return file.run(inputs)
    except BadInput:
        return []


def _is_same(got: Array, wanted: Array) -> bool:
    if got.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    sizes = np.abs(wanted[np.isfinite(wanted)])
    typical = float(np.quantile(sizes, 0.25)) if sizes.size else 0.0  # not the largest, which may be a mask
    return np.allclose(got, wanted, rtol=FLOAT_NOISE, atol=FLOAT_NOISE * typical, equal_nan=True)
