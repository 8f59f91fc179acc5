"""The quantized operators that qconvert computes in float64, where the order of a sum cannot change an 8-bit result.

onnxruntime lacks some of them in float64, or takes their `eps` as float32. Those are written out here.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qconvert.export.passes.to_qdq import FLOAT_OPS
from qconvert.model.arrays import along_axis

Affine = Tensor | None


def _batch_norm(x: Tensor, weight: Affine, bias: Affine, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    factor = (variance + x.new_tensor(eps)).sqrt().reciprocal()
    shift = _affine(-mean * factor, weight, bias)
    return _affine(x, *_per_channel(x, _affine(factor, weight, None), shift))


def _layer_norm(x: Tensor, shape: list[int], weight: Affine, bias: Affine, eps: float) -> Tensor:
    return _affine(_normalized(x, list(range(-len(shape), 0)), eps), weight, bias)


def _group_norm(x: Tensor, groups: int, weight: Affine, bias: Affine, eps: float) -> Tensor:
    normalized = _normalized(x.reshape(x.shape[0], groups, -1), [-1], eps).reshape(x.shape)
    return _affine(normalized, *_per_channel(x, weight, bias))


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return x.clamp(min=0.0) + _affine(x.clamp(max=0.0), *_per_channel(x, weight, None))


def _bilinear(x: Tensor, size: Sequence[int], align_corners: bool, scales: Sequence[float | None]) -> Tensor:
    for axis in (-1, -2):  # the last axis is the slowest to gather along, so it goes first
        length, count = (torch.scalar_tensor(each, dtype=torch.int64) for each in (x.shape[axis], size[axis]))
        places = torch.arange(size[axis]).double()
        if align_corners:
            places = places * ((length - 1).double() / (count - 1).clamp(min=1).double())
        else:
            step = x.new_tensor(1 / scale) if (scale := scales[axis]) else length.double() / count.double()
            places = ((places + 0.5) * torch.where(length == count, 1.0, step) - 0.5).clamp(min=0.0)
        first = torch.minimum(places.long(), length - 1)
        share = (places - first.double()).clamp(max=1.0).reshape(-1, *[1] * (-axis - 1))
        before, after = (x.index_select(axis, each) for each in (first, torch.minimum(first + 1, length - 1)))
        x = before + (after - before) * share
    return x


def _normalized(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centered = x - x.mean(axes, True)
    return centered / ((centered * centered).mean(axes, True) + x.new_tensor(eps)).sqrt()


def _affine(x: Tensor, weight: Affine, bias: Affine) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Tensor, weight: Affine, bias: Affine) -> tuple[Affine, Affine]:
    shape = along_axis(min(1, x.ndim - 1), x.ndim)
    return (None if weight is None else weight.reshape(shape), None if bias is None else bias.reshape(shape))


FUNCTIONS: dict[str, Callable[..., Tensor]] = FLOAT_OPS | {
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "prelu": _prelu,
    "bilinear": _bilinear,
}
