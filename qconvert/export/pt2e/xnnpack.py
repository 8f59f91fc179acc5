"""The lowering for ExecuTorch: the PT2E form, within the limits of XNNPACK's int8 kernels.

The stock runtime has no `quantized_decomposed` kernel, and the partitioner takes layers that XNNPACK then computes
wrongly. So each such layer is traced as plain arithmetic, which stays outside the delegate.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.engines.base import Dense, bias_in_accumulator_steps
from qconvert.errors import Unsupported
from qconvert.export.lowerings.base import Lowering
from qconvert.export.lowerings.lowest_weights import Split, split_lowest_weights
from qconvert.export.lowerings.packed import Packing
from qconvert.export.lowerings.qdq import LARGEST_BIAS, with_room_for_bias
from qconvert.export.pt2e.dynamic_input import quantize_dynamic
from qconvert.export.pt2e.lowering import Pt2e
from qconvert.export.pt2e.portable import Resampling, as_2d
from qconvert.model import Convolution, Geometry, HalfLinear, Linear
from qconvert.model.layers import per_output_channel
from qconvert.runtime.backends import Kernel
from qconvert.runtime.backends.exact import Weighted
from qconvert.runtime.operators import recurrent
from qconvert.runtime.tensors import QParams, QTensor

# The ratios of scales that XNNPACK's fixed-point multipliers can hold.
LAYER_RATIOS, ADD_RATIOS, MUL_RATIOS = (2.0**-32, 2.0**8), (2.0**-10, 2.0**8), (2.0**-16, 2.0**8)


def _within(limits: tuple[float, float], ratios: Any) -> bool:
    return bool(limits[0] <= np.min(ratios) and np.max(ratios) < limits[1] * 0.999)


def _binary(function: Kernel, is_in_range: Callable[[float, float, float], bool]) -> Kernel:
    def rule(lowering: Lowering, a: QTensor, b: QTensor, scale: float, zero_point: int, relu: bool) -> QTensor:
        quantize = Pt2e.quantize if is_in_range(a.scale, b.scale, scale) else Lowering.quantize
        values = function(lowering.dequantize(a), lowering.dequantize(b))
        return lowering.apply_relu(quantize(lowering, values, a.with_qparams(scale, zero_point)), relu)  # type: ignore[arg-type]

    return rule


def _unrolled_rnn_layer(lowering: Lowering, *args: Any) -> Any:
    """A loop's body gets its weights as arguments, and the delegate takes only constants."""
    if isinstance(args[-1], Packing):
        raise Unsupported(
            "aten::_pack_padded_sequence is given lengths that are an input, and a .pte has fixed sizes",
            "Export as ONNX or .pt2.",
        )
    return recurrent.rnn_layer.function(lowering, *args)


class Xnnpack(Pt2e):
    rules: ClassVar[dict[str, Callable[..., Any]]] = Pt2e.rules | {
        "add": _binary(torch.add, lambda a, b, result: _within(ADD_RATIOS, [a / result, b / result])),
        "mul": _binary(torch.mul, lambda a, b, result: _within(MUL_RATIOS, a * b / result)),
        "rnn_layer": _unrolled_rnn_layer,
    }

    def tracing(self) -> Resampling:
        return Resampling()

    def fit_bias(self, layer: Dense, input_scale: float) -> Dense:
        return self.cached(_for_one_input_scale, layer, input_scale)

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        dense = self._dense(layer, x.data.ndim - 2)
        if isinstance(dense, Convolution) and dense.rank != 2:
            return lambda x: self._in_2d(dense, x, target, relu)
        if target and _is_static_int8(self.fit_bias(dense, x.scale), x.scale, target.scale):
            split = self.cached(split_lowest_weights, self.fit_bias(dense, x.scale))
            product = super().weighted(split.layer, x, target, relu)
            return lambda x: product(split.widen_quantized(self, x))

        def kernel(x: QTensor) -> Any:
            values = self._plain._apply(dense, self.dequantize(x))  # noqa: SLF001  # of our own base class
            return values if target is None else self.apply_relu(self.quantize(values, target), relu)

        return kernel

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        if isinstance(layer, Convolution | HalfLinear) or not x.numel():
            return self._plain.dynamic(layer, x, reduce_range)
        dense = self._dense(layer, 0)

        def kernel(x: Tensor) -> Tensor:
            rows = x if x.ndim == 2 else x.reshape(-1, dense.in_channels)
            result = self._dynamic_rows(dense, rows, reduce_range)
            return result if x.ndim == 2 else result.reshape(*x.shape[:-1], dense.out_channels)

        return kernel

    def weight_only(self, layer: Weighted, x: Tensor) -> Kernel:
        return self._plain.weight_only(layer, x)

    @property
    def _plain(self) -> Lowering:
        """A lowering to plain arithmetic, which shares this one's constants and their names."""
        plain = self.cached(Lowering, self.engine)
        plain.layer, plain.names = self.layer, self.names
        return plain

    def _dynamic_rows(self, layer: Dense, x: Tensor, reduce_range: bool) -> Tensor:
        """Torch quantizes the whole input with one scale. XNNPACK takes floats, and quantizes each row over its range.

        So it is given torch's integers, and two more columns that hold the lowest and the highest integer and have
        weights of zero. It then chooses a scale of 1 for every row, and its product is torch's.
        """
        split, terms = self.cached(_split_dynamic, layer), self.cached(_float_terms, layer)
        integers, scale, zero_point = quantize_dynamic(x, self.reduces(reduce_range))
        ends = self.cached(_uint8_ends, len(x)) - zero_point
        widened = torch.cat([split.widen(integers), ends], 1)
        sums = self.dynamic_linear(widened, self.cached(self.weights, split.layer), reduce_range=False)
        if terms.weight_offset is not None:
            row_sums = functional.linear(integers, self.cached(torch.ones, 1, x.shape[1]))  # the delegate has no `sum`
            sums = sums - row_sums * terms.weight_offset
        return sums * scale if terms.bias is None else sums * scale + terms.bias

    def _in_2d(self, layer: Convolution, x: QTensor, target: QParams | None, relu: bool) -> Any:
        def convolve(data: Tensor) -> Tensor:
            images = x.with_data(data)
            result = self.weighted(self.cached(_folded, layer), images, target, relu)(images)
            return result.data if target else result

        result = as_2d(convolve, x.data, layer.kernel, layer.geometry or Geometry.plain(layer.rank), x.zero_point)
        return QTensor.of(target, result) if target else result


class _FloatTerms(NamedTuple):
    """What a dynamic layer adds to its integer product."""

    weight_offset: Tensor | None  # each channel's scale times its zero point
    bias: Tensor | None


def _float_terms(layer: Dense) -> _FloatTerms:
    scale, zero_point = per_output_channel(layer)
    offset = torch.tensor(scale * zero_point, dtype=torch.float32) if zero_point.any() else None
    return _FloatTerms(offset, None if layer.bias is None else torch.tensor(layer.bias))


def _split_dynamic(layer: Dense) -> Split:
    """The integer product alone, with two more columns of zeros."""
    weight = replace(layer.weight, zero_point=np.zeros_like(layer.weight.zero_point))
    split = split_lowest_weights(Linear(weight, None))
    values = np.pad(split.layer.weight.values, [(0, 0), (0, 2)])
    return split._replace(layer=Linear(replace(weight, values=values), None))


def _uint8_ends(rows: int) -> Tensor:
    return torch.tensor([0.0, 255.0]).repeat(rows, 1)


def _folded(layer: Convolution) -> Convolution:
    """The 2-d layer that `as_2d` calls."""
    if layer.rank == 1:
        return layer.with_rank(2)
    shape, values = layer.geometry or Geometry.plain(3), layer.weight.values
    values = values.swapaxes(1, 2) if layer.transposed else values
    leading = (-1, values.shape[2]) if layer.transposed else (len(values), -1)
    window = shape.stride[1:], shape.padding[1:], shape.dilation[1:], shape.output_padding[1:]
    weight = replace(layer.weight, values=values.reshape(*leading, *layer.kernel[1:]))
    return Convolution(weight, layer.bias, Geometry(*window, shape.groups, shape.transposed))


def _for_one_input_scale(layer: Dense, input_scale: float) -> Dense:
    """Always a copy. The delegate quantizes a bias once, so calls with different scales must not share it."""
    return replace(with_room_for_bias(layer, input_scale))


def _is_static_int8(layer: Dense, input_scale: float, output_scale: float) -> bool:
    weight, ratios = layer.weight, layer.weight.scale * input_scale / output_scale
    if isinstance(layer, Convolution) and layer.transposed:
        if layer.groups > 1 and weight.axis is not None:
            return False
    else:  # the scales are per channel, and those multipliers are floats, which may be small
        ratios = np.maximum(ratios, LAYER_RATIOS[0])
    has_room = bias_in_accumulator_steps(layer, input_scale).max() < 1.5 * LARGEST_BIAS
    return has_room and not weight.zero_point.any() and _within(LAYER_RATIOS, ratios)
