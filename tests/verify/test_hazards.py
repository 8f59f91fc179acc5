"""Hazards are found where they are, with the right figures, and nowhere else."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import CASES, CONVNET, ROOT
from verify_calls import OUT, X, Y, activations, checked, convolution

from qconvert import read
from qconvert.engines import ENGINES
from qconvert.formats import artifact
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray, RecurrentCell
from qconvert.runtime import QTensor

WITHOUT_VNNI = os.environ | {"FBGEMM_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
on_x86 = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs the x86 kernels")
FULL = QTensor(torch.full((2, 64), 255, dtype=torch.uint8), 1 / 255, 0)


def python(code):
    """The last line that it prints, as JSON, with the kernels of a CPU that has no VNNI."""
    command = [sys.executable, "-c", f"import sys; sys.path += ['support', 'verify']; {code}"]
    done = subprocess.run(command, env=WITHOUT_VNNI, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def flat_linear(*rows, scale=1 / 127, bias=None):
    return Linear(QuantizedArray(np.array(rows, np.int8)[:, None].repeat(64, axis=1), scale, 0), bias)


def hazards(*call, engine="x86"):
    return {hazard.kind: hazard for hazard in checked(*call, engine=engine).hazards}


def test_saturation_comes_with_the_share_of_outputs_that_it_changes():
    found = hazards("quantized::linear", FULL, flat_linear(127, 64, -64, -100), 1.0, 128)
    assert found.keys() == {"saturation"} and found["saturation"].share == 0.5


def test_nothing_saturates_with_small_inputs_or_on_qnnpack():
    assert not hazards("quantized::linear", FULL.with_data(FULL.data // 2), flat_linear(127), 1.0, 0)
    assert not hazards("quantized::linear", FULL, flat_linear(127), 1.0, 0, engine="qnnpack")
    assert not hazards("quantized::linear_dynamic", torch.ones(2, 64), flat_linear(127), True)
    assert hazards("quantized::linear_dynamic", torch.ones(2, 64), flat_linear(127), False)["saturation"].share == 1


def test_the_hidden_weights_of_a_recurrent_layer_saturate_too():
    cell, state = RecurrentCell(flat_linear(*[1] * 192), flat_linear(*[127] * 192), False), torch.ones(1, 2, 64)
    call = "aten::quantized_gru", torch.ones(1, 2, 64), state, [cell], True, 1, 0.0, False, False, False
    assert hazards(*call)["saturation"].share == 1


def test_a_depthwise_layer_saturates_on_fbgemm_even_with_vnni_and_never_on_onednn():
    call = "quantized::conv2d", activations(2, 8, 9, 7), convolution(8, 1, 3, 3, groups=8), *OUT
    assert "any x86 CPU" in hazards(*call, engine="fbgemm")["saturation"].detail
    assert "without VNNI" in hazards(*call, engine="x86")["saturation"].detail
    assert not hazards(*call, engine="onednn")


def predicted_and_observed():
    """Each layer's predicted share, and the share in which torch's own kernels differ from the exact backend."""
    layers = [
        ("linear", activations(9, 64), flat_linear(127, 3, -90, 70, scale=0.001)),
        ("conv2d", activations(2, 3, 9, 7), convolution(16, 3, 3, 3, padding=1, stride=2)),
        ("conv2d", activations(2, 16, 9, 7), convolution(16, 16, 3, 2, dilation=2)),
        ("conv2d", activations(2, 8, 9, 7), convolution(8, 1, 3, 3, padding=1, groups=8)),
        ("conv2d", activations(2, 8, 9, 7), convolution(8, 1, 5, 5, padding=2, groups=8)),
        ("conv3d", activations(1, 5, 4, 5, 6), convolution(8, 5, 2, 3, 2)),
    ]
    pairs = []
    for engine in ("fbgemm", "onednn"):
        for name, x, layer in layers:
            results = []
            for backend in ("exact", "legacy"):
                keep = lambda y: results.append(y.data) or y  # noqa: B023, E731
                report = checked(f"quantized::{name}", x, layer, *OUT, engine=engine, backend=backend, spoil=keep)
            pairs.append([sum(each.share for each in report.hazards), (results[0] != results[1]).float().mean().item()])
    return pairs


@on_x86
@pytest.mark.old_kernels
def test_the_predicted_share_is_what_torchs_kernels_do_without_vnni():
    pairs, _ = python("import test_hazards; print(test_hazards.predicted_and_observed())")
    predicted, observed = np.transpose(pairs)
    assert predicted == pytest.approx(observed, abs=0.002) and np.count_nonzero(observed > 0.1) == 10


@pytest.fixture
def saturating(tmp_path):
    """A model whose first linear layer has weights of 127 and is given inputs of 255."""
    case = CASES / "torch-2.13/mlp_static"
    model = read(case / "scripted.pt")
    name, layer = next(iter(model.layers.items()))
    layer.weight = QuantizedArray(np.full(layer.weight.shape, 127, np.int8), 1e-4, 0)
    artifact.write(model, ENGINES["x86"], tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", np.full((2, layer.in_channels), 1e3, np.float32))
    return name, ["verify", str(tmp_path / "model.safetensors"), "--input", str(tmp_path / "x.npy")]


def test_a_hazard_is_a_warning_that_strict_turns_into_a_failure(cli, saturating):
    name, command = saturating
    command += ["--backend", "exact"]
    assert f"warning: {command[1]}: layer {name}: saturation" in cli(*command).err
    finished = cli(*command, "--strict", status=1)
    assert f"error: {command[1]}: layer {name}: saturation" in finished.err and "remedy: " in finished.err


@on_x86
@pytest.mark.old_kernels
def test_without_vnni_the_legacy_backend_fails_and_the_others_stay_exact(saturating):
    name, command = saturating
    runs = [[*command, *backend] for backend in ([], ["--backend", "exact"], ["--backend", "legacy"])]
    statuses, log = python(f"from qconvert.cli import _status; print([_status(run) for run in {runs}])")
    assert statuses == [0, 0, 1] and f"error: {command[1]}: layer {name}: " in log


def test_a_layer_that_the_engine_gets_wrong_in_stock_torch_comes_with_the_engines_that_do_not():
    layer = convolution(6, 4, 3, 3, transposed=True)
    layer.weight = QuantizedArray(layer.weight.values // 2, 0.002, 0)
    assert "fbgemm or qnnpack" in hazards("quantized::conv_transpose2d", X, layer, *OUT)["engine fault"].remedy
    assert not hazards("quantized::conv_transpose2d", X, layer, *OUT, engine="fbgemm")


POOLS = [
    ("max_pool2d", (3, 1, 1, 2), True),
    ("max_pool2d", (3, 1, (0, 1), (1, 2)), True),
    ("max_pool1d", (3, 2, 1, 2), True),
    ("max_pool2d", (3, 1, (1, 0), (1, 2)), False),
    ("max_pool2d", (3, 1, 1, 2, True), False),
    ("max_pool2d", (3, 1, 1, 1), False),
    ("avg_pool2d", (3, 1, 1, False, False), True),
    ("avg_pool1d", (3, 1, 1, False, False), True),
    ("avg_pool2d", (3, 1, 0, False, True, 20), True),
    ("avg_pool2d", (3, 1, 1, False, False, 9), False),
    ("avg_pool2d", (3, 1, 0, False, False), False),
    ("avg_pool2d", (3, 1, 1, False, True), False),
    ("avg_pool2d", (3, 1, 1, True, False), False),
    ("avg_pool3d", (3, 1, 1, False, False), False),
]


def pooled(name):
    return activations(2, 8, *[7] * int(name[-2]))


@pytest.mark.parametrize(("name", "options", "is_wrong"), POOLS)
def test_a_pool_that_qnnpack_gets_wrong(name, options, is_wrong):
    call = f"aten::{name}", pooled(name), *options
    assert ("engine fault" in hazards(*call, engine="qnnpack")) == is_wrong
    assert not hazards(*call, engine="fbgemm")


def stock(x):
    return torch._make_per_tensor_quantized_tensor(x.data, x.scale, x.zero_point)


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "options", "is_wrong"), POOLS)
def test_torch_gets_just_those_pools_wrong(name, options, is_wrong):
    torch.backends.quantized.engine = "qnnpack"
    pool, x = getattr(torch.nn.functional, name), stock(pooled(name))
    error = (pool(x, *options).dequantize() - pool(x.dequantize(), *options)).abs().max()
    assert (error > x.q_scale()) == is_wrong


# The weight's shape, stride, padding, dilation and groups.
TRANSPOSED = [
    ((8, 8, 2, 2), (2, 2), (0, 0), (1, 1), 1, True),
    ((8, 8, 2, 1), (1, 2), (0, 0), (1, 1), 1, True),
    ((16, 16, 2, 6), (2, 1), (0, 0), (1, 1), 1, True),
    ((8, 8, 2, 7), (2, 2), (0, 0), (1, 1), 1, False),
    ((8, 8, 3, 2), (2, 2), (0, 0), (1, 1), 1, False),
    ((4, 4, 2, 2), (2, 2), (0, 0), (1, 1), 1, False),
    ((16, 8, 2, 2), (2, 2), (0, 0), (1, 1), 2, False),
    *(((8, 8, 2, 2), stride, (0, 0), (1, 1), 1, False) for stride in [(3, 2), (2, 3)]),
    *(((8, 8, 2, 2), (2, 2), padding, (1, 1), 1, False) for padding in [(0, 1), (1, 0)]),
    *(((8, 8, 2, 2), (2, 2), (0, 0), dilation, 1, False) for dilation in [(1, 2), (2, 1)]),
]
EACH_TRANSPOSED = pytest.mark.parametrize(("shape", "stride", "padding", "dilation", "groups", "is_wrong"), TRANSPOSED)


def small_weight(shape):
    return QuantizedArray(np.random.default_rng(0).integers(-64, 64, shape, np.int8), 0.002, 0)


@EACH_TRANSPOSED
def test_x86_shares_fbgemms_fault_on_a_cpu_without_vnni(shape, stride, padding, dilation, groups, is_wrong):
    layer = Convolution(small_weight(shape), None, Geometry(stride, padding, dilation, (0, 0), groups, True))
    call = "quantized::conv_transpose2d", activations(2, shape[0], 5, 6), layer, *OUT
    on_fbgemm, on_x86 = (hazards(*call, engine=engine).get("engine fault") for engine in ("fbgemm", "x86"))
    assert bool(on_fbgemm) == bool(on_x86) == is_wrong
    assert not is_wrong or ("without AVX-512 VNNI" in on_x86.detail and "x86" not in on_fbgemm.remedy)


@on_x86
@pytest.mark.old_kernels(since="2.13", before="may lack this fault: 2.11 does")
@pytest.mark.filterwarnings("ignore")
@EACH_TRANSPOSED
def test_fbgemm_gets_just_those_convolutions_wrong(shape, stride, padding, dilation, groups, is_wrong):
    torch.backends.quantized.engine = "fbgemm"
    x = stock(activations(2, shape[0], 5, 6))
    weight = torch._make_per_tensor_quantized_tensor(torch.from_numpy(small_weight(shape).values), 0.002, 0)
    packed = torch.ops.quantized.conv_transpose2d_prepack(weight, None, stride, padding, (0, 0), dilation, groups)
    right = torch.conv_transpose2d(x.dequantize(), weight.dequantize(), None, stride, padding, 0, groups, dilation)
    error = (torch.ops.quantized.conv_transpose2d(x, packed, 0.1, 128).dequantize() - right).abs().max()
    assert (error > 0.1) == is_wrong


@pytest.mark.parametrize(("bias", "kinds"), [(0.99, set()), (1.01, {"bias overflow"})])
def test_a_bias_overflows_at_two_to_the_31st_steps(bias, kinds):
    layer = flat_linear(1, scale=255 / 2**31, bias=np.array([bias], np.float32))
    assert hazards("quantized::linear", FULL, layer, 0.01, 0, engine="qnnpack").keys() == kinds


def test_a_bias_that_overflows_is_found_without_an_input(cli, tmp_path):
    model = read(CONVNET / "state_dict.pt")
    model.layers["fc"].weight.scale = model.layers["fc"].weight.scale * 1e-9
    artifact.write(model, ENGINES["qnnpack"], tmp_path / "model.safetensors")
    report = json.loads(cli("verify", tmp_path / "model.safetensors", "--json").out)
    assert [(each["layer"], each["kind"]) for each in report["hazards"]] == [("fc", "bias overflow")]


@pytest.mark.filterwarnings("ignore::qconvert.QconvertWarning")
def test_plain_cat_of_unequal_scales():
    outside = (X.dequantize() < -31.5 * Y.scale) | (X.dequantize() > 226.5 * Y.scale)
    assert hazards("aten::cat", [Y, X], 1)["unequal cat"].share == pytest.approx(outside.float().mean() / 2)
    assert not hazards("aten::cat", [X, X], 1)


def test_outputs_that_mostly_clip():
    values = torch.tensor([-9.0, 9.0, 9.0, 0.5])
    assert hazards("aten::quantize_per_tensor", values, 0.01, 128, 13)["clipping"].share == 0.75
    assert not hazards("aten::quantize_per_tensor", values, 0.1, 128, 13)
    assert not hazards("aten::quantize_per_tensor", -values.abs(), 0.01, 0, 13)  # as a ReLU does
