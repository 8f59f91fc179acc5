"""The native operators without weights have the bits of the exact backend."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from native_harness import Draw, QTensor, all_axes, assert_same_bits, batch_and_pixels, exact

from qconvert import tensors
from qconvert.backends import rounding
from qconvert.backends.native.programs import ByteQParams, elementwise, movement, pooling

ROUNDINGS = ("fbgemm", "qnnpack")  # also the names of engines


def draw_shape(draw):
    return draw.pick(draw.sizes(1, 1, 200), draw.sizes(2, 1, 150), draw.sizes(4, 1, 12), (2, 3, 75, 75))


def draw_images(draw, rank, smallest):
    """A batch that is contiguous or channels last, and whether torch takes it for the latter."""
    size = np.add(smallest, draw.sizes(rank, 0, draw.pick(2, (300, 30, 7)[rank - 1]))).tolist()
    x = draw.quantized((draw.pick(1, 2), draw.pick(1, 5, 16, 40, 64, 83), *size))
    x.data = draw.pick(x.data.contiguous(), x.data.movedim(1, -1).contiguous().movedim(-1, 1))
    return x, x.data.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("seed", range(20))
def test_quantize(seed):
    draw = Draw(seed)
    qparams, x = draw.qparams(), draw.floats(draw_shape(draw), 4)
    if seed % 2:  # on ties, or next to them
        x.copy_(((x / qparams.scale).round() + 0.5) * qparams.scale)
    zero_point = "after" if seed % 4 > 1 else "fused"
    assert_same_bits(
        lambda x: QTensor(rounding.quantize(x, tensors.QParams(*qparams), zero_point), *qparams),
        lambda builder, x: elementwise.quantize(builder, x, qparams, zero_point),
        x,
        draw=draw,
        growing=all_axes(x),
    )


@pytest.mark.parametrize("zero_point", ["fused", "after"])
def test_quantize_saturates_infinities_and_gives_0_for_nan(zero_point):
    x, qparams = torch.tensor([math.inf, 3e38, 1e10, -1e10, -math.inf, math.nan]), ByteQParams(0.1, 9)
    expected = QTensor(torch.tensor([255, 255, 255, 0, 0, 0], dtype=torch.uint8), *qparams)
    assert_same_bits(lambda x: expected, lambda builder, x: elementwise.quantize(builder, x, qparams, zero_point), x)


@pytest.mark.parametrize("seed", range(10))
def test_dequantize_clamp_and_look_up(seed):
    draw = Draw(seed)
    x = draw.quantized(draw_shape(draw))
    bounds, table = draw.sizes(2, 0, 255), draw.random.integers(0, 256, 256, np.uint8)
    cases = {
        elementwise.dequantize: partial(exact, "x86", "aten::dequantize"),
        partial(elementwise.clamp, bounds=bounds): lambda x: x.with_data(x.data.clamp(*bounds)),
        partial(elementwise.look_up, table=table, qparams=ByteQParams(0.5, 3)): lambda x: QTensor(
            torch.from_numpy(table)[x.data.int()], 0.5, 3
        ),
    }
    for build, reference in cases.items():
        assert_same_bits(reference, build, x, draw=draw, growing=all_axes(x))


@pytest.mark.parametrize("seed", range(40))
def test_add_and_mul(seed):
    draw, rounding = Draw(seed), ROUNDINGS[seed % 2]
    shape = draw_shape(draw)
    other_shape = draw.pick(shape, shape, shape, shape[1:] or shape, tuple(draw.pick(1, size) for size in shape))
    a, b = draw.pick(lambda *pair: pair, lambda *pair: pair[::-1])(draw.quantized(shape), draw.quantized(other_shape))
    qparams, relu = draw.qparams(draw.pick(0.05, 0.05, 0.3, 2e-4, 1e-5, 20, 200, 1e4)), draw.pick(False, True)
    bounds, suffix = (qparams.zero_point * relu, 255), "_relu" * relu
    for name, build in {"add": partial(elementwise.add, rounding=rounding), "mul": elementwise.mul}.items():
        assert_same_bits(
            lambda a, b, name=name: exact(rounding, f"quantized::{name}{suffix}", a, b, *qparams),
            partial(build, qparams=qparams, bounds=bounds),
            a,
            b,
            draw=draw,
            growing=range(-len(shape), 0),
        )


@pytest.mark.parametrize("seed", range(15))
def test_cat(seed):
    draw = Draw(seed)
    shape, qparams = draw_shape(draw), draw.qparams()
    axis, order = int(draw.random.integers(len(shape))), tuple(draw.random.permutation(len(shape)).tolist())
    parts = [draw.quantized((*shape[:axis], n, *shape[axis + 1 :]), qparams) for n in draw.sizes(3, 1, 9)]
    assert_same_bits(
        lambda *parts: exact("x86", "quantized::cat", list(parts), axis, *qparams),
        lambda builder, *parts: movement.cat(builder, parts, axis, order),
        *parts,
        draw=draw,
        growing=all_axes(parts[0]),
    )


@pytest.mark.parametrize("seed", range(15))
def test_a_copy_to_any_order_of_axes(seed):
    draw = Draw(seed)
    shape = draw_shape(draw)
    x, order = draw.pick(draw.floats, draw.quantized)(shape), draw.random.permutation(len(shape)).tolist()
    assert_same_bits(lambda x: x, partial(movement.dense, order=order), x, draw=draw, growing=all_axes(x))


def draw_window(draw, rank):
    kernel = draw.sizes(rank, 1, draw.pick(2, 4))
    return list(kernel), list(draw.sizes(rank, 1, 3)), [draw.sizes(1, 0, size // 2)[0] for size in kernel]


@pytest.mark.parametrize("seed", range(30))
def test_max_pool(seed):
    draw, rank = Draw(seed), 1 + seed % 3
    window = *draw_window(draw, rank), list(draw.sizes(rank, 1, 2)), draw.pick(False, True)
    x, _ = draw_images(draw, rank, [d * (k - 1) + 1 for k, d in zip(window[0], window[3], strict=True)])
    assert_same_bits(
        lambda x: exact("x86", f"aten::max_pool{rank}d", x, *window),
        lambda builder, x: pooling.max_pool(builder, x, *window),
        x,
        draw=draw,
        growing=batch_and_pixels(x),
    )


@pytest.mark.parametrize("seed", range(48))
def test_avg_pool(seed):
    draw, rank, rounding = Draw(seed), 1 + seed % 3, ROUNDINGS[seed % 2]
    window = *draw_window(draw, rank), draw.pick(False, True), draw.pick(False, True), draw.pick(None, None, 6)
    x, is_last = draw_images(draw, rank, window[0])
    assert_same_bits(
        lambda x: exact(rounding, f"aten::avg_pool{rank}d", x, *window),
        lambda builder, x: pooling.avg_pool(builder, x, *window, rounding, is_last),
        x,
        draw=draw,
        growing=batch_and_pixels(x),
    )


@pytest.mark.parametrize("seed", range(48))
def test_adaptive_avg_pool(seed):
    draw, rank, rounding = Draw(seed), 1 + seed % 3, ROUNDINGS[seed % 2]
    x, is_last = draw_images(draw, rank, [2] * rank)
    size = list(
        draw.pick((1, 1, 2)[:rank], draw.sizes(rank, 2, 7), [length // 2 + (rank > 2) for length in x.shape[2:]])
    )
    assert_same_bits(
        lambda x: exact(rounding, f"aten::adaptive_avg_pool{rank}d", x, size),
        lambda builder, x: pooling.adaptive_avg_pool(builder, x, size, rounding, is_last),
        x,
        draw=draw,
        growing=batch_and_pixels(x),
        is_one_program=rounding != "qnnpack",
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_mean_over_the_innermost_axes(seed):
    draw, rounding = Draw(seed), ROUNDINGS[seed % 2]
    x, axes = draw.quantized(draw.sizes(4, 1, 12)), draw.pick(1, 2, 2, 3)
    x.data = x.data.contiguous()
    as_qnnpack = rounding == "qnnpack" and axes == 2
    assert_same_bits(
        lambda x: exact(rounding, "aten::mean", x, list(range(4 - axes, 4))),
        lambda builder, x: pooling.innermost_mean(builder, x, axes, as_qnnpack),
        x,
        draw=draw,
        growing=batch_and_pixels(x),
    )
