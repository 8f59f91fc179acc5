"""cuda: int8 matrices (groups, out, kernel * in), padded for integer matrix products, with each row's sum.

A transposed convolution is stored as the equivalent plain convolution. Every layer is supported.
"""

from math import prod

import numpy as np

from qconvert.engines.base import Dense, Engine, LayerSpec, Layout, stored_weight
from qconvert.model import Convolution
from qconvert.model.arrays import Array

# cuBLAS requires both dimensions of an int8 weight to be multiples of this.
ALIGNMENT = 8


class Cuda(Engine):
    name = "cuda"
    layout = Layout("go...i", "go...i", "oi", is_matrix=True)
    rounding_rule = "fbgemm"

    def pack(self, layer: Dense) -> dict[str, Array]:
        grouped = plain_weight(layer)
        matrices = np.moveaxis(grouped, 2, -1).reshape(*grouped.shape[:2], -1)
        padded = np.pad(matrices, [(0, 0), *((0, -size % ALIGNMENT) for size in matrices.shape[1:])])
        row_sums = matrices.sum(axis=2, dtype=np.int32).reshape(-1)
        return {"weight": padded if isinstance(layer, Convolution) else padded[0], "row_sums": row_sums}

    def unpack(self, tensors: dict[str, Array], spec: LayerSpec) -> Array:
        groups, outputs, inputs, *kernel = spec.grouped_shape
        width = prod(kernel) * inputs
        padded = tuple(size + -size % ALIGNMENT for size in (outputs, width))
        matrices = stored_weight(tensors, (groups, *padded) if spec.geometry else padded)[..., :outputs, :width]
        grouped = np.moveaxis(matrices.reshape(groups, outputs, *kernel, inputs), -1, 2)
        return spec.ungrouped(_flipped(grouped) if spec.transposed else grouped)


def plain_weight(layer: Dense) -> Array:
    """Returns the weight as (groups, out, in, *kernel). A transposed convolution's kernel is flipped."""
    return _flipped(layer.grouped()) if isinstance(layer, Convolution) and layer.transposed else layer.grouped()


def _flipped(grouped: Array) -> Array:
    return np.flip(grouped, tuple(range(3, grouped.ndim)))
