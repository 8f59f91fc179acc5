"""Winograd's kernel and AVX2's sums of 16 bits are exact only within bounds. Here each meets its worst inputs."""

import numpy as np
import pytest
import torch
from native_harness import (
    ENGINE_NAMES,
    ISAS,
    Draw,
    QTensor,
    assert_same_bits,
    compiled,
    declare,
    exact,
    exact_dynamic,
    run,
)
from torch.nn import functional

from qconvert.backends.native import programs as native
from qconvert.backends.native.programs import weighted, winograd
from qconvert.backends.native.programs.sizes import hint
from qconvert.engines import ENGINES
from qconvert.model import Convolution, Geometry, QuantizedArray


@pytest.fixture
def winograd_is_free(monkeypatch):
    """So that every instruction set takes it wherever it is exact, whatever the size."""
    monkeypatch.setattr(winograd, "PRODUCT_COSTS", dict.fromkeys(winograd.PRODUCT_COSTS, 0))


def takes_winograd(layer, x, isa):
    builder = native.Builder(isa)
    weighted.static_to_float(builder, declare(builder, x), layer, "fbgemm")
    (conv,) = (each.parameters for each in builder.instructions if each.kernel.name == "conv")
    return hint(conv.patch_chunk) > 0


def convolution(values, padding=(1, 1), scale=1.0, bias=None, stride=(1, 1), dilation=(1, 1), groups=1, zero_point=0):
    weight = QuantizedArray(np.int8(values), np.float32(scale), zero_point)
    return Convolution(weight, bias, Geometry(stride, padding, dilation, (0, 0), groups))


def assert_true_sums(layer, x):
    """With scales of 1, the float result is the sum of products, which float64 holds exactly."""

    def sums(x):
        values, weight = x.data.double() - x.zero_point, torch.from_numpy(layer.weight.values).double()
        return functional.conv2d(values, weight, padding=layer.geometry.padding, groups=layer.groups).float()

    assert_same_bits(sums, lambda builder, x: weighted.static_to_float(builder, x, layer, "fbgemm"), x)


def draw_winograd_case(seed):
    """The channels lie on both sides of a vector, a slab and a block, and the sizes on both sides of a patch."""
    draw = Draw(seed)
    inputs, outputs = draw.pick(16, 48, 64, 80, 144), draw.pick(32, 64, 96)
    values, bias = draw.random.integers(-128, 128, (outputs, inputs, 3, 3)), draw.random.standard_normal(outputs, "f4")
    layer = convolution(values, draw.pick((1, 1), (1, 1), (0, 2), (5, 0)), 2**-8, bias)
    shape = (draw.pick(1, 2), inputs, *draw.pick(draw.sizes(2, 3, 12), (3, 30), (26, 19) if inputs == 16 else (4, 4)))
    return draw, layer, shape, ENGINE_NAMES[seed % len(ENGINE_NAMES)]


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("seed", range(16))
def test_winograd_at_any_size(seed):
    draw, layer, shape, engine = draw_winograd_case(seed)
    x, qparams, rounding = draw.quantized(shape), draw.qparams(0.5), ENGINES[engine].rounding(layer)
    assert all(takes_winograd(layer, x, isa) for isa in ISAS)
    assert_same_bits(
        lambda x: exact(engine, "quantized::conv2d", x, layer, *qparams),
        lambda builder, x: weighted.static(builder, x, layer, rounding, qparams),
        x,
        draw=draw,
        growing=(-4, -2, -1),
    )


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("seed", range(20, 28))
def test_winograd_with_each_epilogue(seed):
    draw, layer, shape, engine = draw_winograd_case(seed)
    x, qparams, total, rounding = (
        draw.quantized(shape),
        draw.qparams(0.5),
        draw.qparams(1),
        ENGINES[engine].rounding(layer),
    )
    first = exact(engine, "quantized::conv2d", x, layer, *qparams)
    other = draw.quantized(first.shape, draw.qparams(0.5))

    def with_residual(builder, x, other):
        residual = weighted.Residual(other, total, (0, 255), ENGINES[engine].rounding())
        return weighted.static(builder, x, layer, rounding, qparams, residual=residual)

    def with_float_residual(builder, x, other):
        return weighted.with_float_residual(builder, x, layer, rounding, other, total, (0, 255))

    added = exact(engine, "quantized::add", first, other, *total)
    assert_same_bits(lambda *_: added, with_residual, x, other)
    floats = exact(engine, "qconvert::conv_to_float", x, layer) + other.dequantize()
    added = exact(engine, "aten::quantize_per_tensor", floats, *total, torch.quint8)
    assert_same_bits(lambda *_: added, with_float_residual, x, other)
    assert_same_bits(
        lambda x: exact_dynamic(engine, x, layer, False),
        lambda builder, x: weighted.dynamic(builder, x, layer, rounding, False),
        draw.floats(shape),
    )


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("kernel, stride, zero_point", [(3, 1, 0), (6, 2, 0), (3, 1, 20)])
def test_winograd_in_a_transposed_layer(kernel, stride, zero_point):
    """By phase, each of these is a plain 3x3 layer. The last has a zero point that keeps its weights within int8."""
    draw = Draw(0)
    weight = QuantizedArray(draw.random.integers(-100, 100, (16, 32, kernel, kernel), np.int8), 2**-8, zero_point)
    layer = Convolution(weight, None, Geometry((stride,) * 2, (1, 0), (1, 1), (0, stride - 1), transposed=True))
    x, qparams = draw.quantized((2, 16, 5, 6)), draw.qparams(0.5)
    assert all(takes_winograd(layer, x, isa) for isa in ISAS)
    assert_same_bits(
        lambda x: exact("fbgemm", "quantized::conv_transpose2d", x, layer, *qparams),
        lambda builder, x: weighted.static(builder, x, layer, "fbgemm", qparams),
        x,
    )


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("total, is_safe", [(2**25 // 255, True), (2**25 // 255 + 1, False)])
def test_winograd_is_taken_only_if_the_worst_input_keeps_its_sums_in_range(total, is_safe, sign):
    """One channel's weights of one sign add up to `total`, and the input is 255 under just those."""
    values = Draw(0).random.integers(-9, 10, (32, 128 * 9))
    values[21] = -sign * 100
    values[21, : total // 127 + 1] = [sign * 127] * (total // 127) + [sign * (total % 127)]
    layer = convolution(values.reshape(32, 128, 3, 3), padding=(0, 0))
    worst = np.uint8(255) * (sign * layer.weight.values[21] > 0)
    x = QTensor(torch.from_numpy(np.tile(worst, (1, 1, 3, 3))), 1.0, 0)
    assert [takes_winograd(layer, x, isa) for isa in ISAS] == [is_safe] * len(ISAS)
    assert_true_sums(layer, x)


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("zero_point", [0, 255])
def test_winograds_largest_factors_fit_16_bits(zero_point):
    """Each image makes one transformed input as large as it can be, and the weights do likewise."""
    signs = np.sign([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0], [0, 4, 0, -5, 0, 1]])
    images = [sign * np.outer(down, across) > 0 for sign in (1, -1) for down in signs for across in signs]
    x = torch.from_numpy(np.uint8(images) * 255)[:, None].repeat(1, 16, 1, 1)
    filters = [sign * np.outer([1, a, 1], [1, b, 1]) for sign in (1, -1) for a in (1, -1) for b in (1, -1)]
    values = np.where(np.array(filters) > 0, 127, -128)[:, None].repeat(4, 0).repeat(16, 1)
    for padding in (0, 0), (1, 1):
        assert_true_sums(convolution(values, padding), QTensor(x, 1.0, zero_point))


@pytest.mark.usefixtures("winograd_is_free")
@pytest.mark.parametrize("change", [{"stride": (1, 2)}, {"dilation": (2, 1)}, {"groups": 2}, {"zero_point": 99}])
def test_other_3x3_layers_take_the_direct_kernel(change):
    layer = convolution(Draw(0).random.integers(-128, 128, (64, 16, 3, 3)), **change)
    x = Draw(0).quantized((1, 16 * layer.groups, 8, 8))
    assert not any(takes_winograd(layer, x, isa) for isa in ISAS)


def test_one_program_chooses_its_kernel_by_the_size_of_each_call(monkeypatch):
    monkeypatch.setattr(winograd, "PRODUCT_COSTS", dict.fromkeys(winograd.PRODUCT_COSTS, 150))
    draw = Draw(0)
    layer, qparams = convolution(draw.random.integers(-128, 128, (64, 64, 3, 3)), scale=2**-8), draw.qparams(0.5)
    small, large = (QTensor(draw.quantized((1, 64, n, n)).data.contiguous(), 0.03, 57) for n in (2, 16))
    for isa in ISAS:
        assert [takes_winograd(layer, x, isa) for x in (small, large)] == [False, True]
        built = compiled(lambda builder, x: weighted.static(builder, x, layer, "fbgemm", qparams), [small], isa)
        for x in small, large:
            expected = exact("fbgemm", "quantized::conv2d", x, layer, *qparams)
            np.testing.assert_array_equal(run(*built, [x], threads=3), expected.data.numpy())


# The eight weights of a turn, on both sides of each bound: 128 for a pair, and 258 for four.
TURNS = [
    *([a, b, 0, 0, 0, 0, 0, 0] for a, b in [(64, 64), (64, 65), (127, 127), (127, -127)]),
    *([0, 0, 0, 0, 0, 0, a, b] for a, b in [(127, 1), (127, 2)]),
    *([64, 64, 0, 0, 65, last, 0, 0] for last in (65, 66)),
    *([0, 0, 127, 127, 0, 0, third, -127] for third in (4, 5)),
    [64] * 8,
    [128] * 8,
]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("turn", TURNS, ids=str)
def test_sums_of_16_bits_never_overflow(turn, sign):
    """The turn stands once in each group, in another vector of channels, and each row is worst for one route."""
    values = np.zeros((5, 40, 24), int)
    for group in range(5):
        values[group, 9 * group, 8 * (group % 3) :][:8] = (sign * np.array(turn)).clip(max=127)
    worst = np.tile(np.array(turn) > 0, 15)
    # Rows that are multiplied together share a route. So some have their like beside them, and some only zeros.
    alone = np.pad(np.diag([255] * 4), [(0, 0), (0, 8)])
    largest = [*[127] * 8, *[128] * 8, *[129] * 4, *[255] * 4, *alone.ravel(), 127, 127, 255]
    x = torch.from_numpy(np.uint8(np.outer(worst, largest)))[None, :, None]
    assert_true_sums(convolution(values.reshape(200, 24, 1, 1), (0, 0), groups=5), QTensor(x, 1.0, 0))


@pytest.mark.parametrize("seed", range(12))
def test_rare_large_inputs_and_weights_among_small_ones(seed):
    draw = Draw(seed)
    inputs, outputs, size = draw.pick(3, 20, 72), draw.pick(7, 24, 70), draw.pick(1, 3)
    values = (draw.random.standard_normal((outputs, inputs, size, size)) * draw.pick(20, 40, 60)).clip(-128, 127)
    x = draw.random.choice(np.uint8([0, 127, 255]), (2, inputs, 5, 7), p=[0.1, 0.89, 0.01])
    assert_true_sums(convolution(values, (size // 2,) * 2), QTensor(torch.from_numpy(x), 1.0, draw.pick(0, 200)))
