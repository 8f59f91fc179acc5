"""Native convolutions and linear layers have the bits of the exact backend."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from native_harness import (
    ENGINE_NAMES,
    ISAS,
    Draw,
    QTensor,
    all_axes,
    assert_same_bits,
    batch_and_pixels,
    compiled,
    exact,
    exact_dynamic,
)

from qconvert.backends.native.programs import ByteQParams, NoKernel, weighted
from qconvert.backends.native.programs.weights import PackedArray, keep_only_packed
from qconvert.engines import ENGINES
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray

# Groups, and the input and output channels of each. They lie on both sides of every vector and block size.
CHANNELS = [(1, 1, 1), (1, 3, 19), (1, 4, 32), (1, 18, 7), (1, 16, 48), (1, 5, 70), (1, 64, 64), (2, 3, 5), (3, 8, 17)]
DEPTHWISE_CHANNELS = [(3, 1, 1), (32, 1, 1), (64, 1, 1), (101, 1, 1), (12, 1, 2), (5, 1, 15)]


def draw_layer(draw, rank, transposed=False):
    """A layer, and the shape of an input for it. Rank 0 is a linear layer."""
    groups, inputs, outputs = draw.pick(*CHANNELS, *DEPTHWISE_CHANNELS) if rank else (1, *draw.sizes(2, 1, 150))
    kernel = draw.pick((1,) * rank, (3,) * rank, draw.sizes(rank, 1, 7 - rank))
    shape = (groups * inputs, outputs, *kernel) if transposed else (groups * outputs, inputs, *kernel)
    count = shape[:1] if not transposed and draw.pick(False, True) else ()
    scale = draw.pick(2.0 ** draw.random.integers(-9, -7, count), draw.random.uniform(0.002, 0.004, count))
    zero_point = draw.pick(*[np.zeros(count, int)] * 3, draw.random.integers(-128, 128, count), np.full(count, -128))
    values = draw.random.integers(-128, 128, shape, np.int8)
    weight = QuantizedArray(values, np.float32(scale), zero_point, 0 if count else None)
    bias = draw.pick(None, *[np.float32(draw.random.integers(-64, 64, groups * outputs) / n) for n in (64, 37)])
    if not rank:
        return Linear(weight, bias), (*draw.pick((), (1,), (5,), (2, 13), (3, 171)), inputs)
    stride, dilation = (draw.sizes(rank, 1, draw.pick(1, 3)) for _ in range(2))
    padding = draw.sizes(rank, 0, draw.pick(0, 1, 3))
    output_padding = tuple(int(draw.random.integers(step)) * transposed for step in stride)
    axes = zip(kernel, dilation, padding, strict=True)
    smallest = [2 * p + 1 if transposed else max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in axes]
    size = np.add(smallest, draw.sizes(rank, 0, draw.pick(1, (700, 30, 5)[rank - 1] // (1 + transposed)))).tolist()
    layer = Convolution(weight, bias, Geometry(stride, padding, dilation, output_padding, groups, transposed))
    return layer, (draw.pick(1, 2), groups * inputs, *size)


def draw_case(seed):
    draw = Draw(seed)
    rank = draw.pick(0, 1, 2, 2, 2, 3)
    layer, shape = draw_layer(draw, rank, transposed=bool(rank) and draw.pick(False, False, False, True))
    engine = ENGINE_NAMES[seed % len(ENGINE_NAMES)]
    return draw, layer, shape, engine, ENGINES[engine].rounding(layer)


def operator_name(layer):
    if isinstance(layer, Linear):
        return "quantized::linear"
    return f"quantized::conv{'_transpose' * layer.transposed}{layer.rank}d"


def other_sizes(draw, layer, x):
    """A transposed layer's last copy merges axes when nothing is cropped from them, which depends on the size."""
    growing = all_axes(x)[:-1] if isinstance(layer, Linear) else batch_and_pixels(x)
    return {"draw": draw, "growing": growing, "is_one_program": not getattr(layer, "transposed", False)}


def draw_output_qparams(draw, layer):
    """With which most results lie within 0..255."""
    return draw.qparams(0.02 * math.sqrt(layer.weight.values.size / layer.out_channels))


@pytest.mark.parametrize("seed", range(160))
def test_a_static_layer(seed):
    draw, layer, shape, engine, rounding = draw_case(seed)
    x, qparams = draw.quantized(shape), draw_output_qparams(draw, layer)
    assert_same_bits(
        lambda x: exact(engine, operator_name(layer), x, layer, *qparams),
        lambda builder, x: weighted.static(builder, x, layer, rounding, qparams),
        x,
        **other_sizes(draw, layer, x),
    )


@pytest.mark.parametrize("seed", range(400, 412))
def test_a_1d_convolution_as_torch_packs_it(seed):
    draw = Draw(seed)
    layer, shape = draw_layer(draw, 1, transposed=seed % 3 == 0)
    x, qparams = draw.quantized(shape), draw_output_qparams(draw, layer)
    assert_same_bits(
        lambda x: exact("fbgemm", operator_name(layer), x, layer, *qparams),
        lambda builder, x: weighted.static(builder, x, layer.with_rank(2), "fbgemm", qparams),
        x,
        **other_sizes(draw, layer, x),
    )


@pytest.mark.parametrize("seed", range(500, 540))
def test_a_weight_that_is_kept_only_packed_gives_back_its_integers(seed):
    draw = Draw(seed)
    layer, _ = draw_layer(draw, seed % 4)
    layer.weight.zero_point[...] = 0
    values, is_depthwise = layer.weight.values, getattr(layer, "groups", 1) > 1 and layer.weight.shape[1] == 1
    keep_only_packed(layer, draw.pick(*ISAS))
    assert isinstance(layer.weight, PackedArray) != is_depthwise
    for weight in (layer.weight, copy.deepcopy(layer.weight), replace(layer.weight, axis=layer.weight.axis)):
        np.testing.assert_array_equal(weight.values, values, strict=True)


@pytest.mark.parametrize("seed", range(200, 260))
def test_a_fused_clamp_and_residual_keep_both_roundings(seed):
    draw, layer, shape, engine, rounding = draw_case(seed)
    x, qparams, bounds = draw.quantized(shape), draw_output_qparams(draw, layer), draw.pick((0, 255), (57, 200))
    first = exact(engine, operator_name(layer), x, layer, *qparams)
    first.data.clamp_(*bounds)
    other = draw.quantized(draw.pick(first.shape, first.shape, first.shape[-1:]), draw.qparams(qparams.scale))
    total, relu = draw.qparams(2 * qparams.scale), draw.pick(False, True)
    expected = exact(engine, "quantized::add" + "_relu" * relu, first, other, *total)

    def build(builder, x, other):
        residual = weighted.Residual(other, total, (total.zero_point * relu, 255), ENGINES[engine].rounding())
        return weighted.static(builder, x, layer, rounding, qparams, bounds, residual)

    assert_same_bits(lambda *_: expected, build, x, other)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("per_channel", [False, True])
def test_results_next_to_a_tie_round_as_their_engine_does(engine, per_channel):
    """Each channel's bias puts one accumulator within a few float32 steps of a tie, where formulas differ."""
    draw, channels = Draw(0), 4096
    scale = np.float32(draw.random.uniform(0.002, 0.004, channels if per_channel else ()))
    values = draw.random.integers(-128, 128, (channels, 32), np.int8)
    x, qparams = draw.quantized((1, 32), ByteQParams(0.0317, 57)), ByteQParams(0.0731, 121)
    products = ((x.data.numpy().astype(int) - 57) @ values.T)[0] * scale.astype(float) * x.scale
    bias = np.float32((draw.random.integers(-100, 100, channels) + 0.5) * qparams.scale - products)
    layer = Linear(QuantizedArray(values, scale, np.zeros(scale.shape, int), 0 if per_channel else None), bias)
    expected, rounding = exact(engine, "quantized::linear", x, layer, *qparams), ENGINES[engine].rounding(layer)
    assert_same_bits(lambda *_: expected, lambda builder, x: weighted.static(builder, x, layer, rounding, qparams), x)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("weight_scale, output_scale", [(1e-9, 0.01), (1e-30, 0.01), (1.0, 1e-12), (1e4, 1e-30)])
def test_biases_and_results_far_beyond_int32_saturate(engine, weight_scale, output_scale):
    draw = Draw(0)
    weight = QuantizedArray(draw.random.integers(-128, 128, (70, 9), np.int8), np.float32(weight_scale), 0)
    layer, x = Linear(weight, np.float32(draw.random.uniform(-1, 1, 70))), draw.quantized((7, 9))
    qparams, rounding = ByteQParams(output_scale, 128), ENGINES[engine].rounding(layer)
    expected = exact(engine, "quantized::linear", x, layer, *qparams)
    assert_same_bits(lambda *_: expected, lambda builder, x: weighted.static(builder, x, layer, rounding, qparams), x)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("weight_scale, bias", [(1e5, 0), (0.003, 1e9), (10.0, 5e8)])
def test_one_channel_beyond_int32_leaves_the_others_as_they_were(engine, weight_scale, bias):
    """Such a layer cannot requantize its sums in registers."""
    draw = Draw(0)
    scales, biases = np.full(70, 0.003, np.float32), np.float32(draw.random.uniform(-1, 1, 70))
    scales[33], biases[33] = weight_scale, bias
    weight = QuantizedArray(draw.random.integers(-128, 128, (70, 9), np.int8), scales, np.zeros(70, int), 0)
    layer, x, qparams = Linear(weight, biases), draw.quantized((31, 9), ByteQParams(0.03, 57)), ByteQParams(0.04, 100)
    expected, rounding = exact(engine, "quantized::linear", x, layer, *qparams), ENGINES[engine].rounding(layer)
    assert_same_bits(lambda *_: expected, lambda builder, x: weighted.static(builder, x, layer, rounding, qparams), x)


@pytest.mark.parametrize("weight", [-128, 127])
def test_the_largest_products_do_not_saturate(weight):
    layer = Linear(QuantizedArray(np.full((3, 1024), weight, np.int8), 1.0, 0), None)
    x = Draw(0).quantized((2, 1024), ByteQParams(1.0, 0))
    x.data.fill_(255)
    expected = torch.full((2, 3), 1024.0 * 255 * weight)
    assert_same_bits(lambda *_: expected, lambda builder, x: weighted.static_to_float(builder, x, layer, "fbgemm"), x)


@pytest.mark.parametrize("seed", range(300, 360))
def test_a_dynamic_layer(seed):
    draw, layer, shape, engine, rounding = draw_case(seed)
    x = draw.floats(shape, draw.pick(1, 1, 1e-3, 1e-41, 0, 1e30))
    x, reduce_range = draw.pick(x, x, x.abs(), -x.abs()), draw.pick(False, True) and engine != "qnnpack"
    assert_same_bits(
        lambda x: exact_dynamic(engine, x, layer, reduce_range),
        lambda builder, x: weighted.dynamic(builder, x, layer, rounding, reduce_range),
        x,
        **other_sizes(draw, layer, x),
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("position", [0, 9000, -1])
def test_a_dynamic_layer_gives_only_nan_for_an_input_that_is_not_finite(value, position):
    layer = Linear(QuantizedArray(np.ones((5, 67), np.int8), 1.0, 0), None)
    x = torch.ones(300, 67)
    x.view(-1)[position] = value
    expected = torch.full((300, 5), math.nan)
    assert_same_bits(lambda *_: expected, lambda builder, x: weighted.dynamic(builder, x, layer, "fbgemm", True), x)


@pytest.mark.parametrize(
    "shape, geometry",
    [
        ((1, 3, 8, 8), Geometry.plain(2)),
        ((1, 2, 8), Geometry.plain(2)),
        ((1, 2, 2, 8), Geometry.plain(2)),
        ((0, 2, 8, 8), Geometry.plain(2)),
        ((1, 2, 8, 8), Geometry((2**31 - 1,) * 2, (2**31 - 1,) * 2, (1, 1), (0, 0))),
        ((1, 2, 1, 1), Geometry((1, 1), (2**30,) * 2, (2**30,) * 2, (0, 0), transposed=True)),
    ],
)
def test_a_shape_that_does_not_fit_or_is_vast_has_no_kernel(shape, geometry):
    layer = Convolution(QuantizedArray(np.ones((2, 2, 3, 3), np.int8), 1.0, 0), None, geometry)
    x, qparams = Draw(0).quantized(shape), ByteQParams(1.0, 0)
    with pytest.raises(NoKernel):
        compiled(lambda builder, x: weighted.static(builder, x, layer, "fbgemm", qparams), [x], ISAS[-1])


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (1, 2, 8), (1, 2, 2, 8), (0, 2, 8, 8), (2**40, 2, 2**30, 2**30)])
def test_a_program_refuses_a_later_shape_that_does_not_fit_or_is_vast(shape):
    layer = Convolution(QuantizedArray(np.ones((2, 2, 3, 3), np.int8), 1.0, 0), None, Geometry.plain(2))
    x, qparams = QTensor(torch.zeros(2, 2, 8, 8, dtype=torch.uint8), 1.0, 0), ByteQParams(1.0, 0)
    built, _ = compiled(lambda builder, x: weighted.static(builder, x, layer, "fbgemm", qparams), [x], ISAS[-1])
    assert built.reshape([(3, 2, 9, 7), (126, 63, 7, 1)], 1)[1] == [(3, 2, 7, 5), (70, 1, 10, 2)]
    assert (
        built.reshape([shape, tuple(min(math.prod(shape[axis + 1 :]), 2**62) for axis in range(len(shape)))], 1) is None
    )
