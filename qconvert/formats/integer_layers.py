"""The constants with which hardware runs each static layer in integers, for `unpack --to plain`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qconvert.errors import Unsupported
from qconvert.formats.containers.files import tensor_name
from qconvert.model import Convolution, Linear, SparseLinear
from qconvert.model.arrays import Array
from qconvert.model.layers import per_output_channel
from qconvert.model.static_calls import StaticCall
from qconvert.model.tree import join

INT32_MAX = 2**31 - 1
LOWEST_SHIFT, HIGHEST_SHIFT = -31, 30
NEGLIGIBLE = 0.25  # of an output's step


class IntegerLayers(NamedTuple):
    tensors: dict[str, Array]  # those that were given, and the new ones
    layers: int  # how many got their constants
    unfit: dict[str, list[str]]  # the layers whose constants 32 bits cannot hold, by the cause


def with_integer_layers(tensors: dict[str, Array], calls: Mapping[str, Sequence[StaticCall]]) -> IntegerLayers:
    """A layer whose calls have different scales gets the constants of each, as `LAYER.call_0` and so on."""
    tensors, unfit, count = dict(tensors), defaultdict[str, list[str]](list), 0
    for name, own in calls.items():
        are_alike = len({call[1:] for call in own}) == 1
        prefixes = {name: own[0]} if are_alike else {join(name, f"call_{i}"): call for i, call in enumerate(own)}
        try:
            found = {join(p, key): x for p, call in prefixes.items() for key, x in _constants(call).items()}
        except Unsupported as error:
            unfit[error.cause].append(name)
            continue
        if not found.keys().isdisjoint(tensors):
            unfit["the model has tensors of the same names"].append(name)
            continue
        tensors |= {tensor_name(key, tensors): array for key, array in found.items()}
        count += 1
    return IntegerLayers(tensors, count, unfit)


def _constants(call: StaticCall) -> dict[str, Array]:
    layer, x, y = call.layer.dense() if isinstance(call.layer, SparseLinear) else call.layer, call.input, call.output
    weight_scale, weight_zero_point = per_output_channel(layer)
    step = weight_scale.astype(np.float64) * np.float32(x.scale)  # of the accumulator
    bias = np.zeros(len(step)) if layer.bias is None else layer.bias / step
    products = _largest_sums(layer, weight_zero_point)
    found: dict[str, Any] = {"input_scale": np.float32(x.scale), "input_zero_point": np.int32(x.zero_point)}
    if isinstance(layer, Convolution) and layer.geometry:
        keys = ["stride", "padding", "dilation", "groups", *["output_padding"] * layer.transposed]
        found |= {key: np.asarray(getattr(layer.geometry, key), np.int64) for key in keys}
    if y is not None:
        # A channel of zero weights has a tiny scale, at which its bias overflows. A coarser one does as well for it.
        factor, excess = step / np.float32(y.scale), np.maximum(np.abs(bias) / 2**30, 1)
        excess = np.where((excess - 1) * factor * products <= NEGLIGIBLE, excess, 1)
        bias, (multiplier, shift) = bias / excess, _fixed_point(factor * excess)
        lowest = -128 if y.is_signed else 0
        found |= {
            "output_scale": np.float32(y.scale),
            "output_zero_point": np.int32(y.zero_point),
            "output_min": np.int32(y.zero_point if call.relu else lowest),
            "output_max": np.int32(lowest + 255),
            "multiplier": multiplier,
            "shift": shift,
        }
    if not (np.abs(np.rint(bias)) + products <= INT32_MAX).all():
        raise Unsupported("the bias and the sum of products can exceed int32")
    return {key: np.asarray(value) for key, value in (found | {"bias_int32": np.rint(bias).astype(np.int32)}).items()}


def _largest_sums(layer: Convolution | Linear, weight_zero_point: Array) -> Array:
    """For each channel, a bound on its sum of products."""
    weights = layer.grouped().reshape(layer.out_channels, -1).astype(np.int16)
    return 255 * np.abs(weights - weight_zero_point.astype(np.int16)[:, None]).sum(1, dtype=np.int64)


def _fixed_point(factors: Array) -> tuple[Array, Array]:
    """Each factor as `multiplier * 2**(shift - 31)`. One that rounds every int32 to 0 becomes 0."""
    fraction, shift = np.frexp(factors)
    if not np.isfinite(factors).all() or shift.max() > HIGHEST_SHIFT:
        raise Unsupported("the output's scale is too small for a 32-bit multiplier")
    multiplier, is_kept = np.minimum(np.rint(fraction * 2**31), INT32_MAX), shift >= LOWEST_SHIFT
    return (multiplier * is_kept).astype(np.int32), (shift * is_kept).astype(np.int32)
