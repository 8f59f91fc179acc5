"""oneDNN's int8 kernels as functions of plain tensors. Arguments for which they give wrong results are avoided."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.backends.stock.saturation import repeated, split_weight
from qconvert.backends.windows import Window
from qconvert.model import Convolution, Linear
from qconvert.tensors import QParams
from qconvert.torch_compat import direct, onednn_ops

Function = Callable[[Tensor], Tensor]
# `addition` is fastest on rows of about this many pixels, each with this many channels.
SUM_WIDTH, SUM_CHANNELS = 128, 32


class PostOps(NamedTuple):
    """How a layer's sums become its result. Without a `target`, that is float."""

    scale: Tensor
    bias: Tensor | None
    target: QParams | None = None
    relu: bool = False

    def channels(self) -> tuple[Any, ...]:
        return self.scale, torch.zeros(len(self.scale), dtype=torch.long), self.bias

    def output(self) -> tuple[Any, ...]:
        qparams = (*self.target[:2], None) if self.target else (1.0, 0, torch.float32)
        return *qparams, _activation(self.relu, self.target), [], ""


def _activation(relu: bool, target: QParams | None) -> str:
    """With a zero point of 0, the clamp to uint8 is the ReLU."""
    return "relu" if relu and (target is None or target.zero_point) else "none"


def convolution(layer: Convolution, parts: int, zero_point: int, shape: tuple[int, ...], epilogue: PostOps) -> Function:
    if epilogue.target and epilogue.relu and layer.rank == 3:  # oneDNN's 3-d convolution takes no ReLU
        plain, floor = (
            convolution(layer, parts, zero_point, shape, epilogue._replace(relu=False)),
            epilogue.target.zero_point,
        )
        return lambda x: plain(x).clamp_(min=floor)
    window, size = Window.of(layer), list(shape[2:])
    stride, padding = list(window.stride), list(window.before)
    pads_by_hand = layer.transposed or window.triggers_onednn_bug(size)
    if pads_by_hand:
        is_narrow = window.output_size(size)[-1] == 1
        size, padding = window.padded_size(size), [0] * layer.rank
        if is_narrow:
            size[-1], stride[-1] = window.extent[-1], 1
    geometry, seen_shape = (stride, padding, list(window.dilation), layer.groups), [shape[0], shape[1] * parts, *size]
    packed = onednn_ops.qconv_prepack(
        split_weight(layer, parts), epilogue.scale, 1.0, zero_point, *geometry, seen_shape
    )
    operator = direct(onednn_ops.qconv_pointwise.default)
    arguments = (1.0, zero_point, packed, *epilogue.channels(), *geometry, *epilogue.output())
    if not pads_by_hand and parts == 1:
        return lambda x: operator(x, *arguments)

    def prepared(x: Tensor) -> Tensor:
        x = window.padded(x, zero_point)[..., : size[-1]] if pads_by_hand else x
        return operator(repeated(x.movedim(1, -1), parts).movedim(-1, 1), *arguments)

    return prepared


def rounded_row_count(shape: tuple[int, ...]) -> int:
    """The next power of two. Similar inputs share a packed weight, so that a new sequence length seldom packs again."""
    return 1 << (math.prod(shape[:-1]) - 1).bit_length()


def packed_linear(layer: Linear, parts: int, rows: int) -> Tensor:
    weight = split_weight(layer, parts)
    return onednn_ops.qlinear_prepack(weight, [rows, weight.shape[1]])


def linear(packed: Tensor, parts: int, shape: tuple[int, ...], epilogue: PostOps) -> Callable[..., Tensor]:
    """Returns the layer as a function of the input's integers, scale and zero point."""
    operator, arguments = direct(onednn_ops.qlinear_pointwise.default), (*epilogue.channels(), *epilogue.output())

    def product(x: Tensor, scale: float, zero_point: int) -> Tensor:
        rows = repeated(x.reshape(-1, shape[-1]), parts)
        return operator(rows, scale, zero_point, packed, *arguments).view(*shape[:-1], -1)

    return product


def addition(count: int, left: QParams, right: QParams, target: QParams, relu: bool) -> Callable[..., Tensor]:
    """Adds two tensors of `count` bytes, as a convolution of the first by 1, with the second as its residual.

    `onednn.qadd` cannot be used: under AVX-512 it reads the bytes as signed.
    """
    channels = math.gcd(count, SUM_CHANNELS)
    width = next(width for width in range(SUM_WIDTH, 0, -1) if count // channels % width == 0)
    shape, strides = (1, channels, count // channels // width, width), (count, 1, width * channels, channels)
    geometry, epilogue = (
        ([1, 1], [0, 0], [1, 1], channels),
        PostOps(torch.full((channels,), left.scale, dtype=torch.float32), None),
    )
    ones = torch.ones(channels, 1, 1, 1, dtype=torch.int8)
    packed = onednn_ops.qconv_prepack(ones, epilogue.scale, 1.0, left.zero_point, *geometry, shape)
    before = (1.0, left.zero_point, packed, *epilogue.channels()[:2])
    after: tuple[Any, ...] = (
        None,
        *geometry,
        *target[:2],
        None,
        *right[:2],
        "sum",
        1.0,
        _activation(relu, target),
        [],
        "",
    )
    operator = direct(onednn_ops.qconv2d_pointwise.binary)

    def add(a: Tensor, b: Tensor) -> Tensor:
        total = b.clone()
        a = a if a.stride() == total.stride() else torch.empty_like(total).copy_(a)
        operator(a.as_strided(shape, strides), *before, total.as_strided(shape, strides), *after)
        return total

    return add
