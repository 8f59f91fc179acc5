"""Decides whether a branch on a size changes nothing, as when it skips a mask that is all ones.

An export holds only the side that the example took. Within the tolerance of a comparison with the model, another side
could hide. So that side is captured too, and the two graphs, which round alike, must agree up to float noise.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from qconvert.backends import Backend
from qconvert.export.checks.layers import graph_outputs
from qconvert.export.variations import variations
from qconvert.ir import Graph
from qconvert.model.arrays import Array
from qconvert.runtime.executor import GraphInterpreter
from qconvert.tensors import flat_arrays

FLOAT_NOISE = 1e-5
# These may change only values that no trial has.
THRESHOLDS = """clamp clamp_min clamp_max clip hardtanh relu relu6 threshold maximum minimum nan_to_num
isnan isinf isfinite gt ge lt le eq ne""".split()


def thresholds_in(graph: Graph) -> Counter[tuple[str, str]]:
    """How often the graph applies each of `THRESHOLDS` to real values, by its name and its numbers."""
    found: Counter[tuple[str, str]] = Counter()
    for node in graph.nodes:
        name = node.op.removeprefix("aten::").partition(".")[0].removesuffix("_")
        if name in THRESHOLDS and ("float" in (first := node.inputs[0].type).dtype or first.is_quantized):
            found[name, repr([each for each in node.operands if isinstance(each, int | float)])] += 1
    return found


def compute_the_same(graph: Graph, other: Graph, backend: Backend, inputs: Sequence[Tensor]) -> bool:
    """Whether they do on these inputs, and on others of the same sizes."""
    for given in map(flat_arrays, (inputs, *variations(inputs))):
        ours, theirs = (graph_outputs(each, GraphInterpreter(backend), given) for each in (graph, other))
        if len(ours) != len(theirs) or not all(map(_is_same, ours, theirs)):
            return False
    return True


def _is_same(got: Array, wanted: Array) -> bool:
    if got.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    sizes = np.abs(wanted[np.isfinite(wanted)])
    typical = float(np.quantile(sizes, 0.25)) if sizes.size else 0.0  # not the largest, which may be a mask
    return np.allclose(got, wanted, rtol=FLOAT_NOISE, atol=FLOAT_NOISE * typical, equal_nan=True)
