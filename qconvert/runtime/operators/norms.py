"""Normalization layers on quantized tensors. Their weights and statistics are float."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators import activations
from qconvert.runtime.registry import ADAPTERS, define_by_float_op
from qconvert.tensors import QTensor

Affine = Tensor | None
BATCH_NORMS = [f"quantized::batch_norm{rank}" for rank in ("", "1d", "2d", "3d")]


@define_by_float_op(*BATCH_NORMS, "aten::quantized_batch_norm")
def batch_norm(x: Tensor, weight: Affine, bias: Affine, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


@define_by_float_op("quantized::layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Affine, bias: Affine, eps: float) -> Tensor:
    return functional.layer_norm(x, shape, weight, bias, eps)


@define_by_float_op("quantized::group_norm")
def group_norm(x: Tensor, groups: int, weight: Affine, bias: Affine, eps: float) -> Tensor:
    return torch.group_norm(x, groups, weight, bias, eps)


def _batch_norm_relu(ops: Dispatcher, *args: Any) -> QTensor:
    return activations.relu(ops, batch_norm(ops, *args))


ADAPTERS |= {
    **{f"{name}_relu": _batch_norm_relu for name in BATCH_NORMS},
    "quantized::instance_norm": lambda ops, x, *rest: group_norm(ops, x, x.shape[1], *rest),
}
