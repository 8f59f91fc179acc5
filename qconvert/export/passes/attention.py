"""Attention in plain operators."""

import math
from typing import Any

import torch
from torch import Tensor


def attention(
    original: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Gives zeros, as torch does, for a query that may see no key, such as padding on the left.

    Torch's ONNX exporter gives the mean of the values. That changes the next dynamic layer's scale, and so every token.
    """
    if attn_mask is None or dropout_p or is_causal:
        return original()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    return torch.where(attn_mask.amax(-1, keepdim=True) == -math.inf, 0.0, (scores + attn_mask).softmax(-1) @ value)
