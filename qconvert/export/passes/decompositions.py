"""Decompositions of the float operators that a trace, torch's ONNX exporter or onnxruntime lacks or gets wrong.

Those here take the original operator's result, for its shape, and return it where the operator exports correctly.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qconvert.export.passes import pooling, resampling
from qconvert.export.passes.attention import attention
from qconvert.export.passes.pooling import is_fixed
from qconvert.model.catalog import RANKS


def _adaptive_pool(is_max: bool, rank: int, result: Any, input: Tensor, *_: Any, **__: Any) -> Any:
    """Pools one axis at a time. Windows are gathered at one width; the excess repeats the last element or is masked."""
    sizes = (result[0] if isinstance(result, tuple) else result).shape[-rank:]
    for axis, size in zip(range(input.ndim - rank, input.ndim), sizes, strict=True):
        length, bounds = input.shape[axis], torch.arange(size + 1) * input.shape[axis]
        count = torch.sym_max(size, 1)  # shrinking a short axis can leave nothing
        starts, ends = bounds[:-1, None] // count, (bounds[1:, None] + (count - 1)) // count
        members = starts + torch.arange(length // count + 2)
        windows = input.movedim(axis, -1)[..., torch.minimum(members, ends - 1)]
        pooled = windows.amax(-1) if is_max else (windows * (members < ends)).sum(-1) / (ends - starts)[:, 0]
        input = pooled.movedim(-1, axis)
    return (input, *result[1:]) if isinstance(result, tuple) else input


def _adaptive_avg_pool(rank: int, result: Tensor, input: Tensor, *_: Any, **__: Any) -> Tensor:
    """The exporter's own translation is faster, but needs fixed sizes and at most two pooled axes."""
    is_global = all(type(size) is int and size == 1 for size in result.shape[-rank:])
    if is_global:
        return input.mean(list(range(-rank, 0)), keepdim=True)
    return result if is_fixed(input, rank) and rank < 3 else _adaptive_pool(False, rank, result, input)


def _elu(result: Tensor, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """The exporter applies `input_scale` to positive values too."""
    return result if input_scale == 1 else torch.where(x > 0, x, ((x * input_scale).exp() - 1) * alpha) * scale


def _linear(result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """onnxscript 0.6 gives the result an axis too many if the weight is a vector."""
    if weight.ndim != 1:
        return result
    return input @ weight if bias is None else input @ weight + bias


def from_result(decomposition: Callable[..., Any], original: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return decomposition(original(), *args, **kwargs)


FROM_RESULTS: dict[str, Callable[..., Any]] = {
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_avg_pool, rank) for rank in RANKS},
    **{f"_adaptive_avg_pool{rank}d": partial(_adaptive_avg_pool, rank) for rank in RANKS},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_pool, True, rank) for rank in RANKS},
    **{f"upsample_nearest{rank}d": partial(resampling.nearest, 0.0) for rank in RANKS},
    **{f"_upsample_nearest_exact{rank}d": partial(resampling.nearest, 0.5) for rank in RANKS},
    **dict.fromkeys(
        ["upsample_linear1d", "upsample_bilinear2d.vec", "upsample_bilinear2d.default", "upsample_trilinear3d"],
        resampling.linear,
    ),
    "upsample_bilinear2d": partial(resampling.linear, is_quantized=True),  # as the quantized operator calls it
    "elu.default": _elu,
    "linear": _linear,
    "flatten": lambda result, x, *_, **__: x.reshape(result.shape),  # which needs no second trace
}
# An entry takes a function that calls the original operator, and then that operator's arguments.
FOR_ATEN: dict[str, Callable[..., Any]] = {
    **{f"avg_pool{rank}d": partial(pooling.avg_pool, False, rank) for rank in RANKS},
    **{f"max_pool{rank}d": partial(pooling.max_pool, True, rank) for rank in RANKS},
}
FOR_ONNX: dict[str, Callable[..., Any]] = {
    **FOR_ATEN,
    **{f"avg_pool{rank}d": partial(pooling.avg_pool, True, rank) for rank in RANKS},
    **{name: partial(from_result, decomposition) for name, decomposition in FROM_RESULTS.items()},
    "scaled_dot_product_attention": attention,
    # With any of these, torch would trace the whole model again.
    "to.device": lambda _, x, device, *args, **kwargs: x.to(*args, **kwargs),
    "to.dtype_layout": lambda _, x, dtype=None, copy=False, **__: x.to(dtype or x.dtype, copy=copy),
    "__and__.Tensor": lambda _, x, y: torch.bitwise_and(x, y),
    "detach_": lambda _, x: x,
}
FOR_EXACT_ONNX = FOR_ONNX | {
    f"upsample_bilinear2d.{overload}": partial(from_result, resampling.image_as_torch)
    for overload in ("vec", "default")
}
FOR_TENSORRT = FOR_ONNX | {f"max_pool{rank}d": partial(pooling.max_pool, False, rank) for rank in RANKS}


class Decompositions(TorchFunctionMode):
    """A function mode and not a pass, so that it also covers the float operator within a quantized one."""

    def __init__(self, table: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.table = table

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        original, name = partial(func, *args, **kwargs or {}), getattr(func, "__name__", "")
        decomposition = self.table.get(name) or self.table.get(name.partition(".")[0])
        return decomposition(original, *args, **kwargs or {}) if decomposition else original()
