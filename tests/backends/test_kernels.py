"""The backends' convolutions, linear layers and sums against torch's kernels and against each other."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layers import trial as random_trial

from qconvert.backends import available_backends, choose_backend
from qconvert.engines import ENGINES
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher

CPU = torch.device("cpu")
needs_fast = pytest.mark.skipif("fast" not in available_backends(CPU), reason="needs oneDNN on x86")
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@st.composite
def trials(draw, largest_weight=127):
    """Drawn from one seed, since hypothesis would favour small layers, which take few of a kernel's paths."""
    return random_trial(np.random.default_rng(draw(st.integers(0, 2**32))), largest_weight)


def stock_tensor(x):
    return torch._make_per_tensor_quantized_tensor(x.data, x.scale, x.zero_point)


def stock_integers(trial, engine):
    torch.backends.quantized.engine, layer, array = engine, trial.layer, trial.layer.weight
    values, scale, zero_point = map(torch.tensor, (array.values, array.scale, array.zero_point))
    if array.axis is None:
        weight = torch._make_per_tensor_quantized_tensor(values, scale.item(), zero_point.item())
    else:
        weight = torch._make_per_channel_quantized_tensor(values, scale, zero_point, 0)
    name, arguments = "linear", [weight, None if layer.bias is None else torch.tensor(layer.bias)]
    if isinstance(layer, Convolution):
        name, geometry = f"conv{'_transpose' * layer.transposed}{layer.rank}d", layer.geometry
        padding = [geometry.padding, *[geometry.output_padding] * layer.transposed]
        arguments += [geometry.stride, *padding, geometry.dilation, geometry.groups]
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(*arguments)
    operator = getattr(torch.ops.quantized, name + "_relu" * trial.relu)
    return operator(stock_tensor(trial.x), packed, trial.scale, trial.zero_point).int_repr().int()


@pytest.mark.old_kernels
@pytest.mark.parametrize(("engine", "largest_weight"), [("fbgemm", 63), ("qnnpack", 127)])  # fbgemm saturates above 63
@settings(max_examples=400)
@given(data=st.data())
def test_exact_equals_torch_bit_for_bit(engine, largest_weight, data):
    trial = data.draw(trials(largest_weight))
    assume(not ENGINES[engine].known_bug(trial.layer))
    assert torch.equal(trial.integers("exact", engine), stock_integers(trial, engine))


@needs_fast
@settings(max_examples=500)
@given(trials(), st.sampled_from(["x86", "fbgemm", "qnnpack"]))
def test_fast_is_within_a_step_of_exact(trial, engine):
    difference = trial.integers("fast", engine) - trial.integers("exact", engine)
    assert difference.abs().max() <= 1


@pytest.mark.old_kernels
@settings(max_examples=200)
@given(trials(largest_weight=63), st.sampled_from(list(ENGINES)))
def test_legacy_is_within_a_step_of_exact(trial, engine):
    assume(not ENGINES[engine].unsupported_reason(trial.layer))
    assert (trial.integers("legacy", engine) - trial.integers("exact", engine)).abs().max() <= 1


@pytest.mark.parametrize("backend", [name for name in available_backends(CPU) if name != "legacy"])
def test_the_largest_products_do_not_saturate(backend):
    layer = Linear(QuantizedArray(np.full((16, 64), 127, np.int8), 1.0, 0), None)
    run = Dispatcher(choose_backend(backend, ENGINES["x86"], CPU), {})
    x = QTensor(torch.full((2, 64), 255, dtype=torch.uint8), 1.0, 0)
    assert run.call("quantized::linear", x, layer, 64.0 * 127 * 255 / 200, 0).data.unique().tolist() == [200]
    assert run.call("quantized::linear_dynamic", torch.full((2, 64), 255.0), layer).unique().tolist() == [
        64 * 127 * 255
    ]


@needs_fast
def test_fast_stays_right_without_vnni():
    chosen = "test_fast_is_within or test_the_largest or test_sums_of_all"
    limited = {"ONEDNN_MAX_CPU_ISA": "AVX2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    finished = subprocess.run(command, env=os.environ | limited, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


def every_pair(seed):
    random, bytes_ = np.random.default_rng(seed), torch.arange(256, dtype=torch.uint8)
    scales, zero_points = random.uniform(0.01, 0.1, 3).tolist(), random.integers(0, 256, 3).tolist()
    left, right = (part.reshape(1, 64, 32, 32).clone() for part in torch.meshgrid(bytes_, bytes_, indexing="ij"))
    return (
        QTensor(left, scales[0], zero_points[0]),
        QTensor(right, scales[1], zero_points[1]),
        scales[2],
        zero_points[2],
    )


@pytest.mark.old_kernels
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
@pytest.mark.parametrize("name", ["add", "add_relu", "mul"])
def test_exact_adds_and_multiplies_as_torch_does(engine, name):
    torch.backends.quantized.engine = engine
    run = Dispatcher(choose_backend("exact", ENGINES[engine], CPU), {})
    for seed in range(10):
        a, b, *qparams = every_pair(seed)
        expected = getattr(torch.ops.quantized, name)(stock_tensor(a), stock_tensor(b), *qparams).int_repr()
        assert torch.equal(run.call(f"quantized::{name}", a, b, *qparams).data, expected)


@needs_fast
@pytest.mark.parametrize("name", ["quantized::add", "quantized::add_relu"])
def test_sums_of_all_bytes_are_within_a_step_and_leave_their_operands(name):
    runs = [Dispatcher(choose_backend(backend, ENGINES["x86"], CPU), {}) for backend in ("fast", "exact")]
    layouts = [
        lambda data: data,
        lambda data: data.contiguous(memory_format=torch.channels_last),
        lambda data: data.flatten()[:65521],
        lambda data: data[:, ::2, :, 1:],
    ]
    for seed in range(16):
        a, b, *qparams = every_pair(seed)
        a, b = a.with_data(layouts[seed % 4](a.data)), b.with_data(layouts[seed % 4 ^ (seed in (4, 5))](b.data))
        before = a.data.clone(), b.data.clone()
        fast, exact = (run.call(name, a, b, *qparams).data.int() for run in runs)
        assert (fast - exact).abs().max() <= 1 and (fast != exact).float().mean() < 0.001
        assert torch.equal(a.data, before[0]) and torch.equal(b.data, before[1])


@needs_fast
@pytest.mark.parametrize("name", ["quantized::add", "quantized::add_relu"])
@pytest.mark.parametrize("count", [1, 16, 47, 48, 4096, 65_551])
def test_a_sum_does_not_depend_on_its_size(name, count):
    run = Dispatcher(choose_backend("fast", ENGINES["x86"], CPU), {})
    for seed in range(8):
        a, b, *qparams = every_pair(seed)
        order = torch.randperm(8 << 16, generator=torch.Generator().manual_seed(seed)) % (1 << 16)
        a, b = (x.with_data(x.data.flatten()[order]) for x in (a, b))
        part = run.call(name, a.with_data(a.data[:count]), b.with_data(b.data[:count]), *qparams)
        assert torch.equal(part.data, run.call(name, a, b, *qparams).data[:count])


@needs_fast
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (7, 7), (16, 16), (257, 1), (258, 1)])
def test_fast_averages_a_whole_image_as_exact_does(engine, size):
    data = torch.randint(256, (3, 40, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    data[:, 0] = 255
    runs = [Dispatcher(choose_backend(backend, ENGINES[engine], CPU), {}) for backend in ("fast", "exact")]
    for laid_out in (data, data.contiguous(memory_format=torch.channels_last), data.transpose(0, 1)):
        fast, exact = (run.call("aten::adaptive_avg_pool2d", QTensor(laid_out, 0.1, 63), [1, 1]).data for run in runs)
        assert torch.equal(fast, exact) and fast.is_contiguous()


@pytest.mark.old_kernels(since="2.13", before="rounds ties otherwise")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_adaptive_pooling_breaks_ties_as_fbgemm_does(layout):
    torch.backends.quantized.engine = "fbgemm"
    x = QTensor(torch.randint(256, (2, 40, 4, 4), dtype=torch.uint8).contiguous(memory_format=layout), 0.125, 63)
    result = Dispatcher(choose_backend(None, ENGINES["fbgemm"], CPU), {}).call("aten::adaptive_avg_pool2d", x, [2, 2])
    assert torch.equal(result.data, torch.nn.functional.adaptive_avg_pool2d(stock_tensor(x), 2).int_repr())


def test_a_weight_only_convolution_is_right_in_any_layout():
    rng = np.random.default_rng(0)
    channels_last = rng.integers(-127, 128, (16, 1, 3, 8), np.int8).transpose(0, 3, 2, 1)
    layer = Convolution(QuantizedArray(channels_last, 0.01, 0), None, replace(Geometry.plain(2), groups=2))
    x = torch.from_numpy(rng.standard_normal((2, 9, 9, 16), np.float32)).movedim(-1, 1)
    got = Dispatcher(choose_backend("exact", ENGINES["x86"], CPU), {}).call("qconvert::conv_weight_only", x, layer)
    want = torch.conv2d(x.double(), torch.from_numpy(channels_last * 0.01), groups=2)
    torch.testing.assert_close(got, want.float(), rtol=0, atol=1e-4)
