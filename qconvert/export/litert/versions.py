"""The version of each operator, as TensorFlow's op_version.cc gives it for the uses that the converter has.

A runtime refuses a version that it does not know. If the version is too low, an old one runs the operator wrongly.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qconvert.export.litert.graph import BYTES, BuiltinOperator

Condition = Callable[[Any], bool]  # takes a `BuiltinOperator`


def _takes(dtype: torch.dtype) -> Condition:
    return lambda operator: operator.inputs[0].element.dtype == dtype


def _casts(*dtypes: torch.dtype) -> Condition:
    return lambda operator: any(each.element.dtype in dtypes for each in (*operator.inputs, *operator.outputs))


def _has_rank_over(rank: int) -> Condition:
    return lambda operator: len(operator.inputs[0].shape) > rank


def _always(operator: Any) -> bool:
    return True


def _int8(operator: Any) -> bool:
    return operator.inputs[0].element.dtype in BYTES


def _broadcasts_over_4d(operator: Any) -> bool:
    a, b = (each.shape for each in operator.inputs)
    return bool(a != b and max(len(a), len(b)) > 4)


def _is_grouped(operator: Any) -> bool:
    return bool(operator.inputs[0].shape[3] != operator.inputs[1].shape[3])


def _is_dilated(operator: Any) -> bool:
    return (operator.options["dilationHFactor"], operator.options["dilationWFactor"]) != (1, 1)


def _is_hybrid(operator: Any) -> bool:
    return "asymmetricQuantizeInputs" in operator.options


def _is_hybrid_per_channel(operator: Any) -> bool:
    weight = operator.inputs[1]
    return _is_hybrid(operator) and bool(np.size(weight.element.scale) == weight.shape[0])


def _dequantizes_per_channel(operator: Any) -> bool:
    return np.size(operator.inputs[0].element.scale) > 1


def _scales_up(operator: Any) -> bool:
    a, b, result = (np.float32(each.element.scale) for each in (*operator.inputs, *operator.outputs))
    return _int8(operator) and bool(a * b / result >= 1)


_bool, _int16, _int32, _int64 = map(_takes, (torch.bool, torch.int16, torch.int32, torch.int64))
# The highest version whose condition holds is written, or else 1.
VERSIONS: dict[str, dict[int, Condition]] = {
    **{code: {2: _int8} for code in ("ARG_MAX", "ARG_MIN")},
    **{code: {2: _int8} for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "LOGISTIC", "TANH")},
    **{code: {2: _int8, 3: _int16} for code in ("CONCATENATION", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2")},
    **{code: {3: _broadcasts_over_4d, 4: _int16} for code in ("MAXIMUM", "MINIMUM")},
    **{code: {2: _int8, 3: _int16, 4: _has_rank_over(4), 5: _bool} for code in ("PAD", "PADV2")},
    "ADD": {2: _int8, 4: _int64},
    "BROADCAST_TO": {2: _always, 3: lambda operator: _int8(operator) or _int16(operator)},
    "CAST": {3: _casts(torch.int8), 5: _casts(torch.float16, torch.float64)},
    "CONV_2D": {3: _int8, 6: _is_grouped},
    "DEPTHWISE_CONV_2D": {2: _is_dilated, 3: _int8},
    "DEQUANTIZE": {2: _int8, 3: _takes(torch.float16), 5: _dequantizes_per_channel},
    "DIV": {2: _broadcasts_over_4d},
    "FLOOR_DIV": {2: _takes(torch.float32)},
    "FULLY_CONNECTED": {4: _int8, 9: _is_hybrid, 12: _is_hybrid_per_channel},
    "GATHER": {2: _int8, 3: _bool, 4: _int16},
    "MUL": {2: _int8, 3: _scales_up, 5: _int64},
    "RESIZE_BILINEAR": {2: _int8, 3: lambda operator: operator.options["halfPixelCenters"]},
    "SIGN": {2: _int32},
    "SLICE": {2: _int8, 4: _int16, 5: _has_rank_over(4)},
    "STRIDED_SLICE": {2: _int8, 3: _bool, 4: _has_rank_over(4)},
    "SUB": {3: _broadcasts_over_4d, 4: _int64},
    "TILE": {3: _int8},
    "TRANSPOSE": {2: _int8, 3: _bool, 4: _has_rank_over(4), 5: _int16, 6: _has_rank_over(5)},
    "TRANSPOSE_CONV": {3: _always},  # since it is given a bias
}


def version_of(operator: BuiltinOperator) -> int:
    conditions = VERSIONS.get(operator.code, {})
    return max((version for version, holds in conditions.items() if holds(operator)), default=1)
