"""The engines' weight layouts, stated a second time.

An engine whose `pack` and `unpack` are wrong in the same way would pass every other check, and yet write artifacts
that no one else can read. An artifact is read only if its tensors are what `pack` gives, so this checks those too.
"""

import numpy as np

from qconvert.engines import Engine
from qconvert.model import Convolution, Linear
from qconvert.model.arrays import Array

# The axes of a convolution, a transposed one and a linear layer: groups, out, in and the kernel.
ORDERS = {
    "fbgemm": ("go...i", "go...i", "oi"),
    "qnnpack": ("go...i", "gi...o", "oi"),
    "onednn": ("goi...", "goi...", "io"),
    "cuda": ("go...i", "go...i", "oi"),
}


def has_right_layout(engine: Engine, layer: Convolution | Linear) -> bool:
    if isinstance(layer, Convolution) and layer.geometry is None:
        return True  # it is stored as torch has it
    name = engine.rounding(layer) if engine.name == "x86" else engine.name
    return np.array_equal(engine.pack(layer)["weight"], _expected(name, layer))


def _expected(engine: str, layer: Convolution | Linear) -> Array:
    (plain, transposed, linear), weight = ORDERS[engine], layer.weight.values
    if isinstance(layer, Linear):
        weight = np.einsum(f"oi->{linear}", weight)
    else:
        grouped = weight.reshape(layer.groups, -1, *weight.shape[1:])
        weight = np.einsum(f"gio...->{transposed}" if layer.transposed else f"goi...->{plain}", grouped)
        if engine == "cuda":
            taps = weight.reshape(*weight.shape[:2], -1, weight.shape[-1])
            weight = (taps[:, :, ::-1] if layer.transposed else taps).reshape(*weight.shape[:2], -1)
    if engine == "cuda":
        return np.pad(weight, [(0, 0)] * (weight.ndim - 2) + [(0, -size % 8) for size in weight.shape[-2:]])
    return weight.astype(np.int16) + 128 if engine == "qnnpack" else weight
