"""fbgemm: int8 as (groups, out, *kernel, in), with each output channel's sum."""

import numpy as np

from qconvert.engines.base import Dense, Engine, Outline, Rounding, per_channel_transposed, sparse_unless
from qconvert.model import Convolution, Layer
from qconvert.model.arrays import Array
from qconvert.model.layers import per_output_channel


class Fbgemm(Engine):
    name = "fbgemm"

    def pack(self, layer: Dense) -> dict[str, Array]:
        weight = np.ascontiguousarray(np.moveaxis(layer.grouped(), 2, -1))
        rows = weight.reshape(layer.out_channels, -1)
        column_offsets = rows.sum(axis=1, dtype=np.int32) - per_output_channel(layer)[1] * rows.shape[1]
        return {"weight": weight if isinstance(layer, Convolution) else rows, "column_offsets": column_offsets}

    def unpack(self, tensors: dict[str, Array], outline: Outline) -> Array:
        weight = tensors["weight"]
        return outline.ungrouped(np.moveaxis(weight, -1, 2)) if outline.geometry else weight

    def rounding(self, layer: Dense | None = None) -> Rounding:
        return "fbgemm"

    def refusal(self, layer: Layer) -> str | None:
        return per_channel_transposed(layer) or sparse_unless(layer, dynamic=False)

    def fault(self, layer: Layer) -> str | None:
        if not (isinstance(layer, Convolution) and layer.geometry and layer.transposed):
            return None
        if (
            layer.kernel == (2, 2)
            and not any(layer.geometry.padding)
            and layer.in_channels % 8 == layer.out_channels % 8 == 0
        ):
            return "an unpadded, transposed 2x2 convolution whose channel counts are multiples of 8"
        return None
