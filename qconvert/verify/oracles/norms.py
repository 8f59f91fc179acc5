"""Normalizations, for which onnxruntime has only float operators."""

import numpy as np

from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort
from qconvert.verify.oracles.answer import Answer, Context, Integers, in_float, oracle

Affine = Array | None


def _affine(weight: Affine, bias: Affine, shape: int | list[int]) -> list[Array]:
    parts = (weight, 1), (bias, 0)
    return [np.full(shape, default, np.float32) if part is None else part.astype(np.float32) for part, default in parts]


def _normalized(rows: Array, eps: float) -> Array:
    # In float32, LayerNormalization's variance loses precision when the mean is large.
    return ort.run("LayerNormalization", rows.astype(np.float64), np.ones(rows.shape[-1]), epsilon=float(eps))


@oracle()
def batch_norm(
    context: Context,
    x: Integers,
    weight: Affine,
    bias: Affine,
    mean: Array,
    variance: Array,
    eps: float,
    scale: float,
    zero_point: int,
) -> Answer:
    statistics = mean.astype(np.float32), variance.astype(np.float32)
    real = ort.run("BatchNormalization", x.real(), *_affine(weight, bias, len(mean)), *statistics, epsilon=float(eps))
    return in_float("BatchNormalization", real, x.with_qparams(scale, zero_point))


@oracle()
def layer_norm(
    context: Context,
    x: Integers,
    shape: list[int],
    weight: Affine,
    bias: Affine,
    eps: float,
    scale: float,
    zero_point: int,
) -> Answer:
    gain, shift = _affine(weight, bias, shape)
    real = _normalized(x.real().reshape(-1, gain.size), eps).reshape(x.values.shape) * gain + shift
    return in_float("LayerNormalization", real, x.with_qparams(scale, zero_point))


@oracle()
def group_norm(
    context: Context, x: Integers, groups: int, weight: Affine, bias: Affine, eps: float, scale: float, zero_point: int
) -> Answer:
    batch, channels, *size = x.values.shape
    gain, shift = (part.reshape(-1, *[1] * len(size)) for part in _affine(weight, bias, channels))
    real = _normalized(x.real().reshape(batch * groups, -1), eps).reshape(x.values.shape) * gain + shift
    return in_float("LayerNormalization", real, x.with_qparams(scale, zero_point))
