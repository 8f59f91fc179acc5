"""The constants with which each engine turns accumulators into outputs. csrc/epilogue.h has the formulas."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.elementwise import ONE, Bounds, saturation
from qconvert.backends.native.programs.structs import Finish, Formula
from qconvert.backends.native.programs.values import ByteQParams, checked, supported
from qconvert.backends.native.programs.weights import PackedWeights
from qconvert.engines.base import Dense, Rounding
from qconvert.model import Linear
from qconvert.model.arrays import Array

LARGEST_PRODUCT = 255 * 255
IN_TILE = {Formula.REQUANTIZE_FBGEMM: Finish.IN_TILE_FBGEMM, Formula.REQUANTIZE_ONEDNN: Finish.IN_TILE_ONEDNN}


class EpilogueConstants(NamedTuple):
    formula: Formula
    scale: Array
    bias: Array
    integer_bias: Array | None = None
    bias_multiplier: np.float32 = ONE
    input_scale: np.float32 = ONE
    output_multiplier: np.float32 = ONE


def _any_sum_bound(layer: Dense) -> int:
    """A bound on the layer's sums that follows from its shape alone, whatever its weights and zero points."""
    return LARGEST_PRODUCT * (prod(layer.weight.shape) // layer.out_channels)


def _fbgemm(layer: Dense, weight_scale: Array, bias: Array, input_scale: Any, output_scale: Any) -> EpilogueConstants:
    scale = weight_scale * input_scale
    if layer.weight.axis is None:
        return EpilogueConstants(Formula.REQUANTIZE_FBGEMM, scale / output_scale, bias, bias_multiplier=ONE / scale[0])
    return EpilogueConstants(Formula.REQUANTIZE_FBGEMM, scale / output_scale, bias / scale)


def _qnnpack(layer: Dense, weight_scale: Array, bias: Array, input_scale: Any, output_scale: Any) -> EpilogueConstants:
    scale = weight_scale * input_scale
    multiplier, bias = scale * (ONE / output_scale), np.rint(bias * (ONE / scale))
    if float(np.abs(bias).max()) + _any_sum_bound(layer) < 2**31:  # then the bias can join the sum in int32
        return EpilogueConstants(Formula.REQUANTIZE_FBGEMM, multiplier, np.zeros_like(bias), bias.astype(np.int32))
    return EpilogueConstants(Formula.REQUANTIZE_WIDE_BIAS, multiplier, bias)


def _onednn(layer: Dense, weight_scale: Array, bias: Array, input_scale: Any, output_scale: Any) -> EpilogueConstants:
    # Torch hands oneDNN the inverses of scales, and oneDNN inverts them back.
    scale = ONE / (ONE / weight_scale) if isinstance(layer, Linear) else weight_scale
    input_scale, output_multiplier = ONE / (ONE / input_scale), ONE / output_scale
    return EpilogueConstants(
        Formula.REQUANTIZE_ONEDNN, scale, bias, input_scale=input_scale, output_multiplier=output_multiplier
    )


REQUANTIZATIONS: dict[Rounding, Callable[[Dense, Array, Array, np.float32, np.float32], EpilogueConstants]] = {
    "fbgemm": _fbgemm,
    "qnnpack": _qnnpack,
    "onednn": _onednn,
}


def to_uint8(
    builder: Builder,
    layer: Dense,
    weights: PackedWeights,
    rounding: Rounding,
    x: ByteQParams,
    result: ByteQParams,
    bounds: Bounds,
) -> Any:
    scales = np.float32(x.scale), np.float32(checked(result).scale)
    with np.errstate(all="ignore"):
        constants = REQUANTIZATIONS[rounding](layer, weights.scale, weights.bias, *scales)
    factors = np.append(constants.scale, constants.bias_multiplier)
    is_never_nan = np.isfinite(factors).all() and factors.all() and not np.isnan(constants.bias).any()
    supported(is_never_nan, "the scales can give NaN, which `exact` clamps in another way")
    epilogue = _struct(builder, weights, constants)
    if constants.formula in IN_TILE and _largest_result(layer, constants) < 2**30:
        epilogue.finish = IN_TILE[constants.formula]
    epilogue.saturation = saturation(result.zero_point, bounds)
    return epilogue


def _largest_result(layer: Dense, constants: EpilogueConstants) -> float:
    """The largest absolute result for any inputs. It follows the kernel in float32, so it overflows if that can."""
    integer_bias = 0 if constants.integer_bias is None else int(np.abs(constants.integer_bias).max())
    accumulator = np.float32(min(_any_sum_bound(layer) + integer_bias, 2**31))
    scale, bias = np.abs(constants.scale), np.abs(constants.bias)
    with np.errstate(all="ignore"):
        if constants.formula == Formula.REQUANTIZE_ONEDNN:
            return float(((accumulator * constants.input_scale * scale + bias) * constants.output_multiplier).max())
        return float(((bias * abs(constants.bias_multiplier) + accumulator) * scale).max())


def to_float(builder: Builder, layer: Dense, weights: PackedWeights, rounding: Rounding) -> Any:
    formula = Formula.FLOAT_FUSED if rounding == "fbgemm" else Formula.FLOAT_UNFUSED
    return _struct(builder, weights, EpilogueConstants(formula, weights.scale, weights.bias))


def to_sum(
    builder: Builder,
    layer: Dense,
    weights: PackedWeights,
    rounding: Rounding,
    x: ByteQParams,
    other: ByteQParams,
    result: ByteQParams,
    bounds: Bounds,
) -> Any:
    with np.errstate(all="ignore"):
        extremes = np.append(weights.scale * np.float32(x.scale), np.float32(other.scale) * np.float32(255))
    is_never_nan = np.isfinite(extremes).all() and np.isfinite(weights.bias).all()
    supported(is_never_nan, "the scales can give NaN, which `exact` clamps in another way")
    epilogue = to_float(builder, layer, weights, rounding)
    epilogue.residual_scale, epilogue.residual_zero_point = checked(other)
    epilogue.output_multiplier = ONE / np.float32(checked(result).scale)
    epilogue.saturation = saturation(result.zero_point, bounds)
    return epilogue


def _struct(builder: Builder, weights: PackedWeights, constants: EpilogueConstants) -> Any:
    def table(values: Array | None, dtype: type) -> int:
        padded = np.zeros(len(weights.scale), dtype) if values is None else values
        return builder.table(padded, dtype, weights.groups * weights.padded_outputs + builder.isa.block)

    return structs.Epilogue(
        integer_bias=table(constants.integer_bias, np.int32),
        bias=table(constants.bias, np.float32),
        scale=table(constants.scale, np.float32),
        formula=constants.formula,
        bias_multiplier=constants.bias_multiplier,
        input_scale=constants.input_scale,
        output_multiplier=constants.output_multiplier,
    )
