"""How a trace is decomposed: into core ATen operators, and further where LiteRT has nothing like one of those."""

import math
from collections.abc import Container
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Affine = Tensor | None
KEY_PADDING = 1  # the type of an attention mask of (batch, keys)
# Abramowitz and Stegun, formula 7.1.26, whose error is below 1.5e-7.
ERF_FACTOR, ERF_POLYNOMIAL = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _normalized(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    centered = x - (mean := x.mean(axes, keepdim=True))
    factor = ((centered * centered).mean(axes, keepdim=True) + eps).rsqrt()
    return centered * factor, mean, factor


def _affine(x: Tensor, weight: Affine, bias: Affine, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _along_channels(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.ndim - 2)]


def _layer_norm(x: Tensor, shape: list[int], weight: Affine, bias: Affine, eps: float) -> Any:
    normalized, *statistics = _normalized(x, list(range(-len(shape), 0)), eps)
    return _affine(normalized, weight, bias, shape), *statistics


def _group_norm(
    x: Tensor, weight: Affine, bias: Affine, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    normalized, *statistics = _normalized(x.reshape(batch, groups, -1, area), [2, 3], eps)
    result = _affine(normalized.reshape(x.shape), weight, bias, _along_channels(x))
    return result, *(each.reshape(batch, groups) for each in statistics)


def _batch_norm(
    x: Tensor, weight: Affine, bias: Affine, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    factor = _affine((variance + eps).rsqrt(), weight, None, [-1])
    shift = _affine(-mean * factor, None, bias, [-1])
    return _affine(x, factor, shift, _along_channels(x)), x.new_zeros(0), x.new_zeros(0)


def _batch_norm_without_statistics(
    x: Tensor, weight: Affine, bias: Affine, training: bool, momentum: float, eps: float
) -> Any:
    normalized, *statistics = _normalized(x, [0, *range(2, x.ndim)], eps)
    return _affine(normalized, weight, bias, _along_channels(x)), *(each.flatten() for each in statistics)


def _variance(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    axes = dim or list(range(x.ndim))
    centered, count = x - x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    return (centered * centered).sum(axes, keepdim) / max(count - (1 if correction is None else correction), 0)


def _norm(
    x: Tensor, ord: float = 2, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    axes = dim or list(range(x.ndim))
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), axes, keepdim)
    return (x != 0).to(x.dtype).sum(axes, keepdim) if ord == 0 else (x.abs() ** ord).sum(axes, keepdim) ** (1 / ord)


def _erf(x: Tensor) -> Tensor:
    t, total = 1 / (1 + ERF_FACTOR * x.abs()), x.new_zeros(())
    for coefficient in ERF_POLYNOMIAL:
        total = (total + coefficient) * t
    return x.sign() * (1 - total * (-x * x).exp())


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return (x.relu() + ((x.clamp(max=0) * input_scale).exp() - 1) * alpha) * scale


def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Decomposes only the case `x[mask] = number`."""
    mask = indices[0]
    if len(indices) != 1 or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return NotImplemented
    return torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), values.view(()), x)


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    """The fused operator of `nn.MultiheadAttention`. A true in the mask hides a key."""
    *inputs, width, heads, qkv_weight, qkv_bias, weight, bias = args[:9]
    defaults: list[Any] = [None, True, True, None]
    mask, _needs_weights, averages_weights, mask_type = [*args[9:], *defaults[len(args) - 9 :]]
    projected = map(functional.linear, inputs, qkv_weight.chunk(3), qkv_bias.chunk(3))
    query, key, value = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projected)
    scores = query @ key.mT / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == KEY_PADDING else mask) != 0, -math.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ value).transpose(1, 2).flatten(2), weight, bias)
    return result, shares.mean(1) if averages_weights else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    """The fused operator of `nn.TransformerEncoderLayer`."""
    (uses_gelu, norm_first, eps), (mask, mask_type) = args[4:7], (*args[15:], None, None)[:2]
    activation: Any = functional.gelu if uses_gelu else functional.relu
    blocks = (
        lambda x: _attention(x, x, x, width, heads, *args[:4], mask, False, False, mask_type)[0],
        lambda x: functional.linear(activation(functional.linear(x, *args[11:13])), *args[13:15]),
    )
    for block, (weight, bias) in zip(blocks, (args[7:9], args[9:11]), strict=True):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


DECOMPOSITIONS: dict[str, Any] = {
    "native_layer_norm.default": _layer_norm,
    "native_group_norm.default": _group_norm,
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_without_statistics,
    "var.correction": _variance,
    "var_mean.correction": lambda x, dim=None, **options: (
        _variance(x, dim, **options),
        x.mean(dim, options.get("keepdim", False)),
    ),
    "linalg_vector_norm.default": _norm,
    "index_put.default": _index_put,
    "_native_multi_head_attention.default": _attention,
    "_transformer_encoder_layer_fwd.default": _encoder_layer,
    "max.other": torch.maximum,
    "min.other": torch.minimum,
    "elu.default": _elu,
    "erf.default": _erf,
    "atan.default": lambda x: torch.atan2(x, torch.ones_like(x)),
    "cosh.default": lambda x: (x.exp() + (-x).exp()) / 2,
    "expm1.default": lambda x: x.exp() - 1,
    "fmod.Scalar": lambda x, y: x - torch.div(x, y, rounding_mode="trunc") * y,
    "fmod.Tensor": lambda x, y: x - torch.div(x, y, rounding_mode="trunc") * y,
    "isinf.default": lambda x: x.abs() == math.inf,
    "log10.default": lambda x: x.log() / math.log(10),
    "log1p.default": lambda x: (x + 1).log(),
    "log2.default": lambda x: x.log() / math.log(2),
    "sinh.default": lambda x: (x.exp() - (-x).exp()) / 2,
    "tan.default": lambda x: x.sin() / x.cos(),
    "trunc.default": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
}


def name_of(target: Any) -> str:
    """The operator's name without its overload, such as `add`."""
    return getattr(target, "overloadpacket", target).__name__


def table(kept: Container[str]) -> dict[Any, Any]:
    """The table of decompositions. The operators that are named in `kept` are not decomposed."""
    core = torch.export.default_decompositions().materialize()
    ours = {attrgetter(name)(torch.ops.aten): each for name, each in DECOMPOSITIONS.items()}
    return {operator: each for operator, each in core.items() if name_of(operator) not in kept} | ours
