"""Seeded comparisons of each Triton kernel with `exact` on the CPU: values, strides and qparams.

They need no pytest, since `make gpu` runs them too.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from graphs import plan_of
from layers import CHANNELS, trial
from native_harness import ENGINE_NAMES, Draw
from triton.runtime.jit import KernelInterface

from qconvert.backends import Backend
from qconvert.backends.triton import tiles
from qconvert.backends.triton.fusion import Triton
from qconvert.backends.windows import Window
from qconvert.engines import ENGINES
from qconvert.engines.releases import ROUNDINGS
from qconvert.model import Convolution, Embedding, Geometry, Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators import weighted
from qconvert.script.values import map_leaves
from qconvert.tensors import data_of, tensors_in, type_of, without_repeats

CPU = torch.device("cpu")
DEVICE = torch.device("cuda:0") if torch.cuda.is_available() else CPU
QINT8, QUINT8 = 12, 13  # as TorchScript numbers them
NO_ARITHMETIC = set(
    """alias as_strided clone contiguous copy_ empty empty_like flatten movedim new_empty new_empty_strided permute
    reshape select set_ slice to transpose unflatten view""".split()
)
WIDE_CHANNELS = [(32, 32), (24, 40), (48, 16), (64, 80), (96, 24), (128, 144), (160, 33)]


@contextmanager
def launches():
    """Gives the list of the kernels that are launched within, by name."""
    names, launcher = [], KernelInterface.__getitem__

    def noting(kernel, grid):
        names.append(kernel.fn.__name__)
        return launcher(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", noting):
        yield names


@contextmanager
def torch_operators():
    """Gives a set, which at the end holds the names of torch's operators that have computed something within."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    outermost = (event.name for event in profile.events() if event.cpu_parent is None)
    names |= {name.removeprefix("aten::") for name in outermost if name.startswith("aten::")} - NO_ARITHMETIC


def on_device(leaf):
    if isinstance(leaf, QTensor):
        return replace(leaf, data=on_device(leaf.data))
    if not isinstance(leaf, torch.Tensor):
        return leaf
    moved = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=DEVICE)
    without_repeats(moved).copy_(without_repeats(leaf))
    return moved


def assert_identical(got, expected):
    for a, b in zip(tensors_in(got), tensors_in(expected), strict=True):
        assert type_of(a) == type_of(b), f"{type_of(a)} is not {type_of(b)}"
        np.testing.assert_array_equal(data_of(a).cpu().numpy(), data_of(b).numpy())


def backends(draw):
    engine = ENGINES[draw.pick(*ENGINE_NAMES)].like(draw.pick(*ROUNDINGS))
    return Triton(engine, DEVICE), Backend(engine, CPU)


def compare(draw, kernel, operator, *args):
    """`operator` is one of the runtime's, or the name of one of torch's. It must launch `kernel`."""

    def run(backend, args):
        ops = Dispatcher(backend)
        return ops.call(operator, *args) if isinstance(operator, str) else operator(ops, *args)

    triton, exact = backends(draw)
    with launches() as launched:
        got = run(triton, map_leaves(on_device, args))
    assert kernel in launched, f"it launched only {launched}"
    assert_identical(got, run(exact, args))


def with_either_tile(draw):
    return mock.patch.object(tiles, "FEWEST_PROGRAMS", draw.pick(0, 10**9))


def quantized(draw, shape, dtype=torch.uint8):
    x = draw.quantized(shape)
    if len(shape) > 2 and draw.pick(False, True):
        x = x.with_data(x.data.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1))
    return x if dtype == torch.uint8 else QTensor(x.data.view(torch.int8), x.scale, x.zero_point - 128)


def any_dtype(draw):
    return draw.pick(torch.uint8, torch.uint8, torch.int8)


def target(draw, dtype=torch.uint8, scale=0.03):
    scale, zero_point = draw.qparams(scale)
    return scale, zero_point - 128 * (dtype == torch.int8)


def any_shape(draw):
    """Some fill more than one of a kernel's blocks, and many have axes of size 1."""
    return draw.pick((3, 16, 9, 7), (5000,), *(draw.sizes(rank, 1, draw.pick(2, 6)) for rank in (2, 3, 4, 4, 5)))


def a_layer(draw):
    each = trial(draw.random, channels=draw.pick(CHANNELS, CHANNELS, WIDE_CHANNELS))
    layer = each.layer
    if isinstance(layer, Convolution):
        pixels = np.prod(Window.of(layer).output_size(each.x.shape[2:])) + 64
        if pixels * np.prod(layer.kernel) * (layer.groups + layer.weight.shape[0] / 16) > 50_000:
            return a_layer(draw)  # the interpreter would take seconds
    is_depthwise = isinstance(layer, Convolution) and 1 < layer.groups == layer.in_channels
    return each, "conv" if isinstance(layer, Convolution) else "linear", "depthwise" if is_depthwise else "dense"


def static_layer(draw):
    each, kind, kernel = a_layer(draw)
    x, layer = each.x.with_data(draw.layout(each.x.data.numpy())), each.layer
    if layer.bias is not None and draw.pick(False, False, True):  # as qnnpack's int32 cannot hold it
        layer = replace(layer, bias=layer.bias * np.float32(draw.pick(1e4, 1e6)))
        each.scale *= 1e4
    with with_either_tile(draw):
        if draw.pick(False, False, False, True):
            compare(draw, kernel, getattr(weighted, f"{kind}_to_float"), x, layer)
        else:
            compare(draw, kernel, getattr(weighted, kind), x, layer, each.scale, each.zero_point, each.relu)


def dynamic_layer(draw):
    each, kind, kernel = a_layer(draw)
    x = draw.floats(each.x.shape, draw.pick(1, 1, 1, 1e-6, 1e-38, 1e-42, 0, 1e30))
    x = draw.pick(x, x, x.abs(), -x.abs())
    x[(0,) * x.ndim] *= draw.pick(*[1] * 9, float("nan"), float("inf"), -float("inf"))
    with with_either_tile(draw):
        compare(draw, kernel, getattr(weighted, f"{kind}_dynamic"), x, each.layer, draw.pick(False, True))


def quantize(draw):
    dtype = any_dtype(draw)
    (scale, zero_point), x = target(draw, dtype), draw.floats(any_shape(draw), 3)
    if draw.pick(False, True):  # within a last bit of a tie, where rounding twice would show
        x.copy_(((x / scale).round() + 0.5) * scale)
    x[(0,) * x.ndim] = draw.pick(0, float("nan"), float("inf"), -1e30)
    name = QUINT8 if dtype == torch.uint8 else QINT8
    compare(draw, "elementwise", "aten::quantize_per_tensor", draw.pick(x, x, x.half()), scale, zero_point, name)


def dequantize(draw):
    compare(draw, "elementwise", "aten::dequantize", quantized(draw, any_shape(draw), any_dtype(draw)))


def add_and_mul(draw):
    shape, dtype, name = any_shape(draw), any_dtype(draw), draw.pick("add", "add", "mul")
    broadcast = [draw.pick(size, 1) for size in shape][draw.pick(0, 0, len(shape) - 1) :]
    operands = [quantized(draw, each, dtype) for each in (shape, draw.pick(shape, shape, broadcast))]
    qparams = target(draw, dtype, draw.pick(0.05, 0.05, 0.5, 3e-4, 300))
    operator = f"quantized::{name}{draw.pick('', '_relu')}"
    compare(draw, "elementwise", operator, *draw.pick(operands, operands[::-1]), *qparams)


def look_up(draw):
    dtype = any_dtype(draw)
    compare(draw, "elementwise", "quantized::hardswish", quantized(draw, any_shape(draw), dtype), *target(draw, dtype))


def cat(draw):
    shape, dtype = list(draw.pick(any_shape(draw), (2, 32, 9, 5), (2, 1, 3, 3))), any_dtype(draw)
    dim = draw.pick(1 % len(shape), draw.sizes(1, -len(shape), len(shape) - 1)[0])
    parts, are_last = [], len(shape) == 4 and draw.pick(False, True)
    for _ in range(draw.pick(1, 2, 3)):
        shape[dim] = draw.pick(shape[dim], 1, 5, 16)
        x = quantized(draw, shape, dtype)
        parts.append(x.with_data(x.data.clone(memory_format=torch.channels_last)) if are_last else x)
    qparams = draw.pick(target(draw, dtype), parts[0].qparams[:2])
    compare(draw, "elementwise", "quantized::cat" + draw.pick("", "_relu"), parts, dim, *qparams)


def an_image(draw, rank, smallest):
    shape = (*draw.pick((1,), (2,), (2,), ()), draw.pick(1, 3, 16, 35), *draw.sizes(rank, smallest, 9))
    return quantized(draw, shape, any_dtype(draw))


def max_pool(draw):
    rank = draw.pick(1, 2, 2, 3)
    kernel = draw.sizes(rank, 1, 3)
    padding = [draw.pick(0, size // 2) for size in kernel]
    window = kernel, draw.sizes(rank, 1, draw.pick(3, 9)), padding, draw.sizes(rank, 1, 2), draw.pick(False, True)
    compare(draw, "pool", f"aten::max_pool{rank}d", an_image(draw, rank, 5), *window)


def avg_pool(draw):
    rank = draw.pick(1, 2, 2, 3)
    kernel = draw.sizes(rank, 2, 4)
    window = kernel, draw.sizes(rank, 1, draw.pick(3, 9)), draw.sizes(rank, 0, 1), draw.pick(False, True)
    options = [draw.pick(False, True), *[draw.pick(None, None, 6)] * (rank > 1)]
    compare(draw, "pool", f"aten::avg_pool{rank}d", an_image(draw, rank, 4), *window, *options)


def adaptive_avg_pool(draw):
    rank = draw.pick(1, 2, 2, 3)
    size = draw.pick([1] * rank, draw.sizes(rank, 1, 3 if rank < 3 else 2))
    x = an_image(draw, rank, 1)
    if list(size) == [1, 1, 1]:  # torch takes that for a mean, which is a float sum in any other format
        x = x.with_data(x.data.contiguous())
    compare(draw, "pool", f"aten::adaptive_avg_pool{rank}d", x, size)


def mean(draw):
    x = quantized(draw, (2, draw.pick(1, 3), *draw.sizes(2, 1, draw.pick(4, 60))), any_dtype(draw))
    dims = draw.pick([2, 3], [-1, -2], [3] if x.shape[2] < 5 else [2, 3], [1, 2, 3], [0, 1, 2, 3])
    compare(draw, "pool", "aten::mean", x.with_data(x.data.contiguous()), dims, draw.pick(False, True))


def embedding_bag(draw):
    random, bits, columns = draw.random, draw.pick(8, 4, 2), draw.pick(4, 20, 132)
    offsets, count = torch.tensor([0, 2, 2, *draw.pick([5], [])]), 9
    has_last, weights = draw.pick(False, True), draw.pick(None, draw.floats((count,)))
    offsets = torch.cat([offsets, torch.tensor([count])]) if has_last else offsets
    indices, mapping = torch.from_numpy(random.integers(10, size=count)), torch.from_numpy(random.integers(-1, 10, 10))
    rate, is_pruned = {8: "byte", 4: "4bit", 2: "2bit"}[bits], draw.pick(False, True)
    if bits > 2 and draw.pick(False, True):
        values = random.integers(0, 256, (10, columns * bits // 8), np.uint8)
        scale, zero_point = (random.uniform(0.01, 3, 10).astype(np.float32) for _ in range(2))
        table, name = Embedding(QuantizedArray(values, scale, zero_point, 0, bits)), rate
    else:
        prepack = f"quantized::embedding_bag_{rate}_prepack"
        table, name = Dispatcher(backends(draw)[1]).call(prepack, draw.floats((10, columns))), f"{rate}_rowwise_offsets"
    arguments = indices, offsets, False, 0, is_pruned, weights, mapping, has_last
    compare(draw, "sum_bag", f"quantized::embedding_bag_{name}", table, *arguments)


def convolution(draw, inputs, outputs, size=1, groups=1, stride=1):
    shape = outputs, inputs // groups, size, size
    scale = 0.02 / np.sqrt(np.prod(shape[1:])) * draw.random.uniform(0.5, 1.5, draw.pick((), outputs))
    values = draw.random.integers(-128, 128, shape, np.int8)
    weight = QuantizedArray(values, np.float32(scale), np.zeros(np.shape(scale), int), 0 if np.ndim(scale) else None)
    geometry = Geometry((stride,) * 2, (size // 2,) * 2, (1, 1), (0, 0), groups)
    return Convolution(weight, draw.random.standard_normal(outputs).astype(np.float32), geometry)


def linear(draw, inputs, outputs):
    weight = QuantizedArray(draw.random.integers(-128, 128, (outputs, inputs), np.int8), 0.02 / np.sqrt(inputs), 0)
    return Linear(weight, draw.random.standard_normal(outputs).astype(np.float32))


def fused_layers(draw):
    """A plan of residual blocks, at the size that it was made for and at another."""
    channels, blocks = draw.pick(5, 16, 32), []
    for _ in range(3):
        layer = convolution(draw, channels, channels, draw.pick(1, 3), draw.pick(1, 1, channels))
        ending = draw.pick("", "quantized::add", "quantized::add_relu", "quantized::conv2d_add_relu")
        blocks.append((layer, ending, [(draw.qparams().scale, draw.pick(57, 128)) for _ in range(2)], draw.pick(0, 1)))

    def program(call, x):
        for layer, ending, (own, total), has_clamp in blocks:
            if ending == "quantized::conv2d_add_relu":
                x = call(ending, x, x, layer, *total)
                continue
            y = call("quantized::conv2d", x, layer, *own)
            y = call("aten::relu6", y) if has_clamp else y
            x = call(ending, x, y, *total) if ending else y
        return x

    def image():
        x = draw.quantized((draw.pick(1, 2), channels, *draw.sizes(2, 1, draw.pick(1, 9))), (0.03, 100))
        return x.with_data(x.data.clone(memory_format=torch.channels_last))

    (triton, exact), first = backends(draw), image()
    with with_either_tile(draw):
        plan = plan_of(program, triton, on_device(first))
        for x in (first, image()):
            with launches() as launched:
                got = plan.run([on_device(x)])
            assert len(launched) == len(blocks), launched
            assert_identical(got, program(Dispatcher(exact).call, x))


def image_network(draw):
    """Each kind of layer of ResNet and MobileNetV2, with their widths."""
    stem, narrow, wide = convolution(draw, 3, 64, 7, stride=2), convolution(draw, 64, 64, 3), convolution(draw, 64, 256)
    residual, depthwise = convolution(draw, 256, 256, 3), convolution(draw, 256, 256, 3, groups=256)
    projection, classifier = convolution(draw, 256, 24), linear(draw, 24, 1000)

    def program(call, x):
        x = call("quantized::conv2d_relu", call("aten::quantize_per_tensor", x, 0.03, 128, QUINT8), stem, 0.03, 0)
        x = call("quantized::conv2d_relu", call("aten::max_pool2d", x, [3, 3], [2, 2], [1, 1]), narrow, 0.03, 0)
        x = call("quantized::conv2d_relu", x, wide, 0.03, 0)
        x = call("quantized::add_relu", call("quantized::conv2d", x, residual, 0.05, 128), x, 0.05, 0)
        x = call("aten::relu6", call("quantized::conv2d", x, depthwise, 0.05, 100))
        x = call("aten::adaptive_avg_pool2d", call("quantized::conv2d", x, projection, 0.05, 128), [1, 1])
        return call("aten::dequantize", call("quantized::linear", call("aten::flatten", x, 1), classifier, 0.05, 128))

    return program


def transformer(draw, width=64):
    """One block, of dynamic layers."""
    query, key, value, output = (linear(draw, width, width) for _ in range(4))
    up, down = linear(draw, width, 4 * width), linear(draw, 4 * width, width)

    def program(call, x):
        def through(layer, values):
            return call("quantized::linear_dynamic", values, layer, True)

        attended = call("aten::scaled_dot_product_attention", *(through(each, x) for each in (query, key, value)))
        x = call("aten::layer_norm", call("aten::add", x, through(output, attended)), [width])
        return call("aten::add", x, through(down, call("aten::gelu", through(up, x))))

    return program


# Each with the number of seeds that the interpreter runs.
CHECKS = {
    static_layer: 80,
    dynamic_layer: 40,
    fused_layers: 24,
    quantize: 40,
    dequantize: 20,
    add_and_mul: 120,
    look_up: 20,
    cat: 60,
    max_pool: 40,
    avg_pool: 60,
    adaptive_avg_pool: 60,
    mean: 20,
    embedding_bag: 20,
}


def run_seeds(check, seeds):
    for seed in seeds:
        try:
            check(Draw(seed))
        except Exception as error:
            error.add_note(f"in {check.__name__}, with the seed {seed}")
            raise
