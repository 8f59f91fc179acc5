"""Finds a convolution or a linear layer among nodes of float operators, and makes its packed layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qconvert.folding.constants import Dequantized, KnownValues, as_array
from qconvert.folding.graphs import call
from qconvert.ir import Node, Value
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.script.builtins import ARGUMENT_ERRORS

SAME_SCALE = 1e-5  # a gain this near to 1 is float noise
BATCHING = ("aten::expand", "aten::view", "aten::reshape", "aten::clone")


class LayerCall(NamedTuple):
    """A value that is this layer's result on `x`, before any rounding."""

    x: Any
    layer: Convolution | Linear
    name: str


def _convolution(
    weight: QuantizedArray,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: Any,
    extra: Any,
    groups: int,
) -> Convolution | None:
    rank = weight.values.ndim - 2

    def each_axis(sizes: Any) -> tuple[int, ...]:
        listed = [sizes] if isinstance(sizes, int) else list(sizes)
        return tuple(listed * rank if len(listed) == 1 else listed)

    if isinstance(padding, str):
        spans = zip(each_axis(dilation), weight.shape[2:], strict=True)
        totals = [spacing * (size - 1) * (padding == "same") for spacing, size in spans]
        if any(total % 2 for total in totals):
            return None
        padding = [total // 2 for total in totals]
    if weight.axis not in (None, int(transposed)) or (transposed and weight.axis and groups > 1):
        return None
    sizes = map(each_axis, (stride, padding, dilation, extra if transposed else 0))
    return Convolution(weight, bias, Geometry(*sizes, groups, bool(transposed)))  # type: ignore[call-arg,arg-type]


def _conv(weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> Any:
    return _convolution(weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    return _convolution(weight, bias, stride, padding, dilation, True, output_padding, groups)


def _linear(weight: QuantizedArray, bias: Any = None) -> Linear | None:
    fits = weight.values.ndim == 2 and weight.axis in (None, 0) and (bias is None or bias.shape == weight.shape[:1])
    return Linear(weight, bias) if fits else None


def _product(weight: QuantizedArray, bias: Any = None) -> Linear | None:
    axis = None if weight.axis is None else 1 - weight.axis
    return _linear(replace(weight, values=weight.values.T, axis=axis), bias) if weight.values.ndim == 2 else None


# Each takes the operator's arguments after its input.
LAYERS: dict[str, Callable[..., Convolution | Linear | None]] = {
    **{f"aten::conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"aten::conv_transpose{rank}d": _conv_transpose for rank in (1, 2, 3)},
    "aten::convolution": _convolution,
    "aten::_convolution": lambda *args: _convolution(*args[:8]),
    "aten::_convolution_mode": _conv,
    "aten::linear": _linear,
    "aten::matmul": _product,
    "aten::mm": _product,
    "aten::addmm": _product,
}


def weighted_by(node: Node, constants: KnownValues) -> LayerCall | None:
    """Returns None unless the node applies a quantized weight in a way that a packed layer can."""
    args, kwargs = node.positional, node.keywords
    if node.op == "aten::addmm":
        if len(args) != 3 or any(value != 1 for value in kwargs.values()):
            return None
        args, kwargs = [*args[1:], args[0]], {}
    if node.op not in LAYERS or len(args) < 2 or not constants.knows((args[1:], kwargs)):
        return None
    (weight, *rest), options = constants.of((args[1:], kwargs))
    if not isinstance(weight, Dequantized) or weight.source.values.itemsize != 1 or weight.source.bits != 8:
        return None
    try:
        bias = rest[0] if rest else options.pop("bias", None)
        bias = None if bias is None else as_array(bias)
        layer = LAYERS[node.op](_signed(weight.source), bias, *rest[1:], **options)
    except ARGUMENT_ERRORS:
        return None
    name = node.layer or constants.graphs.path_of(weight).removesuffix(".weight")
    return LayerCall(args[0], layer, name) if layer else None


def as_matmul(node: Node, producers: dict[Value, Node], constants: KnownValues) -> Node:
    """Core ATen may apply a linear layer as a `bmm`, with its weight expanded along the batch."""
    if node.op != "aten::bmm" or len(node.positional) != 2:
        return node
    operand, chain = node.positional[1], list[Node]()
    while isinstance(operand, Value) and (link := producers.get(operand)) and link.op in BATCHING and link.positional:
        operand, chain = link.positional[0], [*chain, link]
    if not chain or not isinstance(weight := constants.of(operand), Dequantized):
        return node
    matrix, sizes = list(weight.source.shape), [link.positional[-1] for link in chain if link.op != "aten::clone"]
    is_kept = all(isinstance(size, list) and [n for n in size[-2:] if type(n) is int] == matrix for size in sizes)
    return call("aten::matmul", [node.positional[0], operand], node.keywords, node.layer) if is_kept else node


def _signed(weight: QuantizedArray) -> QuantizedArray:
    if weight.values.dtype == np.int8:
        return weight
    return replace(weight, values=(weight.values ^ 128).view(np.int8), zero_point=weight.zero_point - 128)


def _batch_norm(
    weight: Any, bias: Any, mean: Array, variance: Array, training: bool, momentum: float, eps: float, *_: Any
) -> tuple[Array, Array] | None:
    gain = (1 if weight is None else weight) / np.sqrt(variance.astype(np.float64) + eps)
    return None if training else (gain, (0 if bias is None else bias) - mean * gain)


# Each takes the operator's constant arguments, and gives the gain and the offset that it applies.
AFFINE: dict[str, Callable[..., Any]] = {
    "aten::add": lambda other, alpha=1: (1, as_array(other) * alpha),
    "aten::mul": lambda other: (as_array(other), 0),
    "aten::div": lambda other: (1 / as_array(other).astype(np.float64), 0),
    "aten::batch_norm": _batch_norm,
}


class Affine(NamedTuple):
    """A layer's result, times a gain and plus an offset for each channel, as after a batch norm."""

    source: LayerCall
    gain: Any = 1.0
    offset: Any = 0.0

    def then(self, node: Node, constants: KnownValues) -> "Affine | None":
        """Applies one more node. Returns None unless that node is a gain or an offset for each channel."""
        layer = self.source.layer
        if node.op not in AFFINE or not constants.knows((node.positional[1:], node.keywords)):
            return None
        is_norm, rank = node.op == "aten::batch_norm", layer.rank if isinstance(layer, Convolution) else 0
        if is_norm and not rank:  # its channels are the second axis, which need not be a linear layer's last
            return None
        try:
            with np.errstate(all="ignore"):
                args, kwargs = constants.of((node.positional[1:], node.keywords))
                gain, offset = (
                    _per_channel(x, layer.out_channels, rank, is_norm) for x in AFFINE[node.op](*args, **kwargs)
                )
                return Affine(self.source, self.gain * gain, self.offset * gain + offset)
        except ARGUMENT_ERRORS:
            return None

    def folded(self) -> LayerCall | None:
        """Returns None unless every gain is positive, since it goes into the weight's scale."""
        layer, gain = self.source.layer, np.asarray(self.gain)
        if not (np.all(gain > 0) and np.isfinite(gain).all() and np.isfinite(self.offset).all()):
            return None
        weight, channels = layer.weight, layer.out_channels
        if np.abs(gain - 1).max() > SAME_SCALE:
            if isinstance(layer, Convolution) and layer.transposed:
                return None
            scale, zero_point = np.resize(weight.scale * gain, channels), np.resize(weight.zero_point, channels)
            if scale.min() < np.finfo(np.float32).tiny:
                return None
            weight = QuantizedArray(weight.values, scale.astype(np.float32), zero_point, 0)
        if layer.bias is None and not np.any(self.offset):
            return self.source._replace(layer=replace(layer, weight=weight))
        bias = np.resize((0 if layer.bias is None else layer.bias) * gain + self.offset, channels)
        return self.source._replace(layer=replace(layer, weight=weight, bias=bias.astype(np.float32)))


def _per_channel(value: Any, channels: int, rank: int, is_vector: bool) -> Array:
    """Returns one number for each channel. Raises ValueError if the value would broadcast along any other axis."""
    array = np.asarray(value, np.float64)
    shapes = [(channels,)] if is_vector else [(channels, *[1] * rank), (1, channels, *[1] * rank)][: 1 + bool(rank)]
    if array.ndim and array.shape not in shapes:
        raise ValueError
    return np.resize(array, channels)
