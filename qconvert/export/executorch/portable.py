"""Decomposes float operators into those that the XNNPACK delegate takes, or else ExecuTorch's portable kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.export.executorch import wide_types
from qconvert.export.passes.decompositions import from_result
from qconvert.export.passes.pooling import each_axis
from qconvert.ir.ops import NEAREST
from qconvert.model import Geometry
from qconvert.model.arrays import along_axis
from qconvert.script.values import leaves
from qconvert.torch_compat import quantized_decomposed

aten = torch.ops.aten
# These are not decomposed, since the delegate takes only the whole operator.
KEPT = (
    aten.hardswish.default,
    aten.linear.default,
    aten.prelu.default,
    aten.upsample_nearest2d.vec,
)


def volumes_as_images(x: Tensor, kernel: Sequence[int], shape: Geometry, zero: int) -> Tensor:
    """Rearranges the input of a 1-d or 3-d convolution for a 2-d one. ExecuTorch has no 3-d convolution.

    Each output plane becomes an image of the batch, whose channels hold all the input planes under the kernel.
    """
    if len(kernel) == 1:
        return x.unsqueeze(2)
    batch, channels, depth, *image = x.shape
    stride, padding, reach = shape.stride[0], shape.padding[0], (kernel[0] - 1) * shape.dilation[0]
    taps = torch.arange(kernel[0]) * shape.dilation[0]
    if shape.transposed:
        planes = (depth - 1) * stride - 2 * padding + reach + 1 + shape.output_padding[0]
        places = torch.arange(planes)[:, None] + padding - taps
        sources = torch.where(places % stride == 0, places // stride, depth)
    else:
        planes = (depth + 2 * padding - reach - 1) // stride + 1
        sources = torch.arange(planes)[:, None] * stride - padding + taps
    index = torch.where(sources < 0, depth, sources.clamp(max=depth)).flatten()  # the plane at `depth` is padding
    with_blank = torch.constant_pad_nd(x, [0, 0, 0, 0, 0, 1], zero)
    gathered = with_blank.index_select(2, index).reshape(batch, channels, planes, -1).transpose(1, 2)
    return gathered.reshape(batch * planes, channels * kernel[0], *image)


def images_as_volumes(result: Tensor, x: Tensor) -> Tensor:
    """The result of the original convolution on `x`, from that of the 2-d one."""
    if x.ndim == 3:
        return result.squeeze(2)
    batch, planes, (channels, *image) = x.shape[0], len(result) // x.shape[0], result.shape[1:]
    return result.reshape(batch, planes, channels, -1).transpose(1, 2).reshape(batch, -1, planes, *image)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Any:
    if weight.ndim != 5:
        return NotImplemented
    *sizes, transposed, output_padding, groups = window
    stride, padding, dilation, output_padding = (tuple(each_axis(3, each)) for each in (*sizes, output_padding))
    folded = weight.transpose(1, 2).flatten(0, 1) if transposed else weight.flatten(1, 2)
    rest = stride[1:], padding[1:], dilation[1:], transposed, output_padding[1:], groups
    shape = Geometry(stride, padding, dilation, output_padding, groups, transposed)
    images = volumes_as_images(x, weight.shape[2:], shape, 0)
    return images_as_volumes(torch.convolution(images, folded, bias, *rest), x)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim % x.ndim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    dim, start = dim % x.ndim, index % x.shape[dim]
    return aten.slice(x, dim, start, start + 1).view(x.shape[:dim] + x.shape[dim + 1 :])


def _squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    chosen = [dim % max(x.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]
    return x.view([size for dim, size in enumerate(x.shape) if size != 1 or dim not in chosen])


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return x.view(*x.shape[:dim], 1, *x.shape[dim:])


def _mean(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    if keepdim or dtype or x.ndim != 4 or sorted(dim % 4 for dim in dims or ()) != [2, 3]:
        return NotImplemented
    return x.mean([2, 3], keepdim=True).view(x.shape[:2])


def _adaptive_avg_pool(x: Tensor, size: Sequence[int]) -> Any:
    if x.shape[-2] % size[0] or x.shape[-1] % size[1]:
        return NotImplemented
    kernel = x.shape[-2] // size[0], x.shape[-1] // size[1]
    return x.clone() if kernel == (1, 1) else functional.avg_pool2d(x, kernel)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """Flattens a 4-d input. The delegate may hold it as channels last, and would then normalize the channels."""
    if x.ndim != 4 or dim % 4 != 3:
        return NotImplemented
    return x.reshape(-1, x.shape[-1]).softmax(-1).view(x.shape)


def _batched(pool: Callable[..., Tensor], x: Tensor, *window: Any) -> Any:
    return NotImplemented if x.ndim == 4 else pool(x[None], *window)[0]


def _pool3d(pool: Callable[..., Tensor], blanks: Sequence[int], x: Tensor, *arguments: Any) -> Any:
    """Pools each plane, and then across the planes.

    `blanks` has, for each list of sizes in `arguments`, the size that leaves an axis unchanged, or -1 for its length.
    """
    if len(arguments) == 6 and arguments[5] is not None and pool is aten.avg_pool2d:  # a divisor does not separate
        return NotImplemented
    sizes = [each_axis(3, each or arguments[0]) for each in arguments[: len(blanks)]]
    flags = arguments[len(blanks) :]
    planes = pool(x.reshape(1, -1, *x.shape[-2:]), *(each[1:] for each in sizes), *flags)
    columns = planes.reshape(1, -1, x.shape[-3], planes.shape[2] * planes.shape[3])
    across = ([each[0], columns.shape[3] if blank < 0 else blank] for each, blank in zip(sizes, blanks, strict=False))
    return pool(columns, *across, *flags).reshape(*x.shape[:-3], -1, *planes.shape[2:])


def _follows_sizes(x: Tensor, align_corners: bool, factors: Sequence[float | None]) -> bool:
    """Whether each scale factor is the ratio of the sizes. The delegate uses that ratio, and torch the factor."""
    pairs = zip(x.shape[2:], factors, strict=False)
    return align_corners or all(not factor or length * factor % 1 == 0 for length, factor in pairs)


def _bilinear(x: Tensor, size: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None) -> Any:
    if not factors or _follows_sizes(x, align_corners, factors):
        return NotImplemented
    size = [int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    return aten.upsample_bilinear2d.default(x, size, align_corners, *factors)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool2d.default: _adaptive_avg_pool,  # noqa: SLF001
    aten._softmax.default: _softmax,  # noqa: SLF001
    aten.adaptive_avg_pool3d.default: partial(_pool3d, aten.adaptive_avg_pool2d, [-1]),
    aten.avg_pool2d.default: partial(_batched, aten.avg_pool2d),
    aten.avg_pool3d.default: partial(_pool3d, aten.avg_pool2d, [1, 1, 0]),
    aten.convolution.default: _convolution,
    aten.max_pool2d.default: partial(_batched, aten.max_pool2d),
    aten.max_pool3d.default: partial(_pool3d, aten.max_pool2d, [1, 1, 0, 1]),
    aten.mean.dim: _mean,
    aten.select.int: _select,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.upsample_bilinear2d.vec: _bilinear,
}


def for_delegate() -> Any:
    """Torch's default decompositions, changed to leave the operators that the delegate takes."""
    table = torch.export.default_decompositions()
    for operator in KEPT:
        table.pop(operator, None)
    table.update(DECOMPOSITIONS | wide_types.DECOMPOSITIONS)
    return table


def _nearest(is_exact: bool, result: Tensor, x: Tensor, size: Sequence[int] | None, *factors: Any) -> Tensor:
    for axis, factor in zip(range(2, x.ndim), [*leaves(factors), None, None, None], strict=False):
        before, after = x.shape[axis], result.shape[axis]
        uses_factor = is_exact or after not in (before, 2 * before)  # as in torch's kernels
        sources = (torch.arange(after) + 0.5 * is_exact) * (1 / factor if factor and uses_factor else before / after)
        x = x.index_select(axis, sources.long().clamp(max=before - 1))
    return x


def _bilinear_by_sizes(
    result: Tensor, x: Tensor, size: Sequence[int] | None, align_corners: bool, *factors: Any
) -> Tensor:
    if not _follows_sizes(x, align_corners, list(leaves(factors))):
        return result
    return aten.upsample_bilinear2d.vec(x, result.shape[2:], align_corners, None)


# ExecuTorch lacks these overloads, and its table of decompositions cannot replace them. So the trace does.
WHILE_TRACING = {
    **{name: partial(from_result, partial(_nearest, "exact" in name)) for name in NEAREST},
    "upsample_bilinear2d": partial(from_result, _bilinear_by_sizes),
}


def _quantize(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return ((x / scale).round() + zero_point).clamp(low, high).to(dtype)


def _dequantize(x: Tensor, scale: Tensor | float, zero_point: Tensor | int, *_: Any, **__: Any) -> Tensor:
    return (x.float() - zero_point) * scale


def _dequantize_per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *_: Any, **__: Any) -> Tensor:
    shape = along_axis(axis, x.ndim)
    return _dequantize(x, scale.view(shape), zero_point.view(shape))


def _choose_qparams(x: Tensor, low: int, high: int, smallest_scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = x.flatten().amin(0, True).clamp(max=0.0), x.flatten().amax(0, True).clamp(min=0.0)
    scale = ((most - least) / (high - low)).clamp(min=smallest_scale)
    return scale, (low - (least / scale).round()).clamp(low, high)


def without_delegate() -> dict[Any, Callable[..., Any]]:
    """Decompositions into plain arithmetic, since the stock runtime has these operators only in the delegate."""
    operators = quantized_decomposed()
    return {
        operators.choose_qparams.tensor: _choose_qparams,
        operators.dequantize_per_channel.default: _dequantize_per_channel,
        operators.dequantize_per_tensor.default: _dequantize,
        operators.dequantize_per_tensor.tensor: _dequantize,
        operators.quantize_per_tensor.default: _quantize,
        operators.quantize_per_tensor.tensor: _quantize,
    }
