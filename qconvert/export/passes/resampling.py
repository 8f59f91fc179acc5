"""Resampling for ONNX, whose Resize does not pick the same source elements as torch at every size.

Each function takes the original operator's result, for its shape, and then that operator's arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.export.passes.pooling import is_fixed
from qconvert.runtime.operators.pooling import scaled_sizes
from qconvert.script.values import leaves

aten = torch.ops.aten
LINEAR = (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)


def nearest(offset: float, result: Tensor, input: Tensor, size: Any, *scales: Any) -> Tensor:
    """`offset` is 0.5 for nearest-exact. Resize divides where torch multiplies, so a source can be off by one."""
    axes = list(_axes(result, input, scales))
    if not offset and all(_is_multiple(*axis) for axis in axes):
        return result
    for axis, (length, count, scale) in enumerate(axes, 2):
        ratio = _number(length) / _number(count)
        step = ratio if scale is None else _number(1 / scale)
        if not offset and input.is_floating_point():  # that kernel ignores the scale at these two ratios
            step = torch.where((ratio == 1) | (ratio == 0.5), ratio, step)
        input = input.index_select(axis, ((torch.arange(count) + offset) * step).long().clamp(max=length - 1))
    return input


def linear(
    result: Tensor, input: Tensor, size: Any, align_corners: bool, *scales: Any, is_quantized: bool = False
) -> Tensor:
    """As Resize. The exporter expands some overloads into many nodes, and ignores the scales of others."""
    resize, axes = LINEAR[input.ndim - 3], list(_axes(result, input, scales))
    factors = [scale for *_, scale in axes]
    if align_corners or all(scale is None or _is_multiple(length, count, scale) for length, count, scale in axes):
        return resize(input, result.shape[2:], align_corners, None)
    if None in factors or scaled_sizes(input.shape[2:], factors) != list(result.shape[2:]):
        return result
    if is_quantized or not any(1 < factor < 1.5 for factor in factors):
        return resize(input, None, False, factors)
    # With such a factor a short axis keeps its length, and then torch's float kernel copies it.
    for place, (length, count, factor) in enumerate(axes):
        resized = resize(input, None, False, [factor if other == place else 1.0 for other in range(len(axes))])
        copied = input.index_select(place + 2, torch.arange(count).clamp(max=length - 1))
        input = torch.where(_number(count) == _number(length), copied, resized)
    return input


def image_as_torch(result: Tensor, input: Tensor, size: Any, align_corners: bool, *scales: Any) -> Tensor:
    """Resizes an RGB image with the bits of torch's kernels for AVX2 and later. Any other tensor goes to `linear`.

    Resize is off by enough to move dozens of pixels by a step once they are quantized, which a deep model magnifies.
    """
    is_image = input.dtype == torch.float32 and type(input.shape[1]) is int and input.shape[1] == 3
    if not is_image or align_corners or any(leaves(scales)):
        return linear(result, input, size, align_corners, *scales)
    (rows, (upper, lower)), (columns, (left, right)) = map(_neighbors, input.shape[2:], result.shape[2:])
    upper, lower = upper[:, None], lower[:, None]
    a, b, c, d = (line.index_select(3, each) for line in (input.index_select(2, x) for x in rows) for each in columns)
    is_small = is_fixed(result, 2) and sum(result.shape[2:]) <= 128
    if is_small or torch.get_num_threads() == 1:  # torch then has another kernel
        return _fma(d, lower * right, _fma(c, lower * left, _fma(a, upper * left, b * (upper * right))))
    return _fma(_fma(a, left, b * right), upper, _fma(c, left, d * right) * lower)


def _neighbors(length: int, count: int) -> tuple[list[Tensor], list[Tensor]]:
    """For each place along an axis, the pixels before and after it, and their weights."""
    places = _fma(_number(length) / _number(count), torch.arange(count).float() + 0.5, _number(-0.5)).clamp(min=0)
    before, share = places.long(), places - places.floor()
    return [each.clamp(max=length - 1) for each in (before, before + 1)], [1 - share, share]


def _fma(factor: Tensor, other: Tensor, addend: Tensor) -> Tensor:
    """It rounds twice, which changes the last bit of too few values to matter before they are quantized."""
    return (factor.double() * other.double() + addend.double()).float()


def _number(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float32)


def _axes(result: Tensor, input: Tensor, scales: Sequence[Any]) -> Any:
    """Each resampled axis's length before and after, and its scale factor or None."""
    return zip(input.shape[2:], result.shape[2:], [*leaves(scales), None, None, None], strict=False)


def _is_multiple(length: int, count: int, scale: float | None) -> bool:
    if type(length) is int and type(count) is int:
        return count % length == 0 and scale in (None, count / length)
    return scale is not None and scale % 1 == 0
