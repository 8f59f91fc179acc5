"""A .pt2, and an ONNX file with --exact, give the bits of stock torch."""

import re
import shutil
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from cases import CASES
from draws import Draw, Made, call_ours, call_stock
from golden import golden_rows
from operator_calls import model_of
from small_models import Base, opened, run_file
from torch import nn
from torch.nn import functional

from qconvert.backends import rounding
from qconvert.export.exact import formulas
from qconvert.export.exporter import export
from qconvert.tensors import QParams, QTensor

pytestmark = pytest.mark.filterwarnings("ignore")
FORMS = [("model.onnx", "exact"), ("model.pt2", None)]
EVERY_OUTPUT = "same bits: every output equals the model's"


def exported_calls(calls, engine, path, target, **options):
    model, inputs = model_of(calls, engine)
    done = export(model, path, inputs, target=target, **options)
    assert done.notes == [EVERY_OUTPUT]
    return inputs


@pytest.fixture
def fixed_batch(monkeypatch):
    """The operands of unrelated calls have no batch in common."""
    monkeypatch.setattr("qconvert.export.exporter._Job._batch_axes", lambda *_: set())


def assert_bits(outputs, expected, names):
    for got, wanted, name in zip(outputs, expected, names, strict=True):
        assert torch.equal(got, wanted.dequantize()), name


# qconvert's own results for the others differ from torch's in a few ties, or come from float operators.
EXACT_ROWS = r"""(?x)( conv(_transpose)?\dd(_relu)? | conv[12]d_dynamic | q?linear(_relu)?(_dynamic)? | matmul
| (add|mul|cat)(_relu)? | (batch|layer|group|instance)_norm(\dd_relu)? | sigmoid | tanh | hardswish | elu | softmax
| embedding_4bit | quantize_per_tensor | (max|avg|adaptive_avg)_pool\dd )-\d+"""


def recorded(engine, seeds, every=1):
    rows = [row for row in golden_rows() if row.engine == engine and not row.name.startswith("qconvert")]
    rows = [row for row in rows if re.fullmatch(EXACT_ROWS, row.id.partition("::")[2])][::every]
    calls = [(row, call) for row in rows for call in row.calls()[seeds]]
    return [(row, call) for row, call in calls if not isinstance(call.arguments[0], list) or "cat" in row.name]


@pytest.mark.parametrize(("name", "target"), FORMS)
@pytest.mark.parametrize(
    ("seeds", "every"), [(slice(1), 4), pytest.param(slice(1, 3), 1, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_operators_give_the_recorded_results(fixed_batch, tmp_path, name, target, seeds, every):
    calls = recorded("fbgemm", seeds, every)
    inputs = exported_calls([(row.name, call.arguments) for row, call in calls], "fbgemm", tmp_path / name, target)
    expected, names = [call.results[0] for _, call in calls], [row.id for row, _ in calls]
    assert_bits(run_file(tmp_path / name, *inputs), expected, names)


def wide_convolution(d, kernel, stride, padding, dilation, **options):
    """Enough channels that ONNX takes it as a matrix product."""
    weight = d.weight(5, 64, *kernel, **options)
    return Made(f"quantized::conv{len(kernel)}d_prepack", [weight, d.floats(5), stride, padding, dilation, 1])


@pytest.mark.old_kernels
@pytest.mark.parametrize(("name", "target"), [FORMS[0], pytest.param(*FORMS[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack", "onednn"])
def test_each_engine_rounds_its_own_way(fixed_batch, monkeypatch, tmp_path, engine, name, target):
    if engine not in torch.backends.quantized.supported_engines:
        pytest.skip(f"this torch has no {engine}")
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    d, options = Draw(0), {"symmetric": engine != "fbgemm"}
    layers = [
        wide_convolution(d, (3, 2), [2, 1], [1, 1], [1, 2], per_channel=True, **options),
        wide_convolution(d, (1, 1), [2, 2], [0, 0], [1, 1], per_channel=False, **options),
    ]
    calls = [
        *(("quantized::conv2d_relu", [d.q(2, 64, 19, 20), layer, *d.qparams(0.01)]) for layer in layers),
        ("quantized::linear", [d.q(300, 12), d.linear(**options), *d.qparams(0.01)]),
        ("quantized::add", [d.q(2, 9, 30, 30), d.q(2, 9, 30, 30), *d.qparams()]),
        ("quantized::add", [d.q(2, 9, 30, 30), d.q(2, 9, 1, 1), *d.qparams()]),
        ("aten::avg_pool2d", [d.q(), [2, 2]]),
        ("aten::adaptive_avg_pool2d", [d.q(2, 19, 4, 6), [2, 3]]),
    ]
    inputs = exported_calls(calls, engine, tmp_path / name, target)
    expected = [call_stock(*call)[0] for call in calls]
    assert_bits(run_file(tmp_path / name, *inputs), expected, [name for name, _ in calls])


@pytest.mark.old_kernels
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind's virtual CPU has AVX2 and no VNNI")
def test_the_bits_hold_without_vnni(fixed_batch, tmp_path):
    d, path = Draw(0), tmp_path / "model.onnx"
    calls = []
    for channels in 3, 64:  # as ConvInteger, and as MatMulInteger
        weight = torch.quantize_per_tensor(d.floats(5, channels, 3, 3), 0.005, 0, torch.qint8)
        layer = Made("quantized::conv2d_prepack", [weight, None, [1, 1], [1, 1], [1, 1], 1])
        calls.append(("quantized::conv2d", [d.q(1, channels, 9, 9), layer, *d.qparams(0.5)]))
    np.savez(tmp_path / "x.npz", *exported_calls(calls, "fbgemm", path, "exact"))
    run = [sys.executable, "-m", "qconvert", "run", path, "--input", "x.npz", "-o", "y.npz"]
    subprocess.run(["valgrind", "-q", "--tool=none", *run], check=True, cwd=tmp_path)
    expected = [call_ours(*call, "exact", "fbgemm")[0] for call in calls]
    assert_bits(map(torch.tensor, np.load(tmp_path / "y.npz").values()), expected, ["3 channels", "64 channels"])


@pytest.mark.old_kernels
@pytest.mark.parametrize(("name", "target"), FORMS)
def test_sums_that_float32_cannot_hold(fixed_batch, tmp_path, name, target):
    """A transposed convolution is a float one in both formats. Its result here shows each of its sums' last bits."""
    weight = torch._make_per_tensor_quantized_tensor(torch.randint(55, 64, (4001, 3, 1, 1), dtype=torch.int8), 1.0, 0)
    x = torch._make_per_tensor_quantized_tensor(torch.randint(200, 256, (1, 4001, 2, 2), dtype=torch.uint8), 1.0, 0)
    layer = Made("quantized::conv_transpose2d_prepack", [weight, None, [1, 1], [0, 0], [0, 0], [1, 1], 1])
    inputs = exported_calls([("qconvert::conv_to_float", [x, layer])], "fbgemm", tmp_path / name, target)
    sums = functional.conv_transpose2d(x.int_repr().double(), weight.int_repr().double())
    assert sums.min() > 2**25 and torch.equal(run_file(tmp_path / name, *inputs)[0], sums.float())


POOLS = [
    ("aten::avg_pool2d", [[3, 2], [2, 2], [1, 1], True, False]),
    ("aten::adaptive_avg_pool2d", [[2, 3]]),
    ("aten::adaptive_avg_pool2d", [[1, 1]]),
    ("aten::upsample_bilinear2d", [[7, 9], False]),
]


@pytest.mark.old_kernels
@pytest.mark.parametrize(("name", "target"), [FORMS[0], pytest.param(*FORMS[1], marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ["qnnpack", pytest.param("fbgemm", marks=pytest.mark.slow)])
def test_pools_keep_the_bits_at_other_sizes(tmp_path, engine, name, target):
    """qnnpack takes an adaptive pool only at sizes that it divides."""

    def calls(*shape):
        data = torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
        x = torch._make_per_tensor_quantized_tensor(data, 0.05, 77)
        return [(operator, [x, *args]) for operator, args in POOLS]

    torch.manual_seed(0)
    exported_calls(calls(2, 19, 8, 6), engine, tmp_path / name, target, dynamic=[(f"x{i}", 2) for i in range(4)])
    for others in calls(3, 19, 12, 6), calls(1, 19, 7, 6):
        expected = [call_ours(*call, "exact", engine)[0] for call in others]
        assert_bits(run_file(tmp_path / name, *model_of(others, engine)[1]), expected, POOLS)


@pytest.mark.old_kernels
def test_a_mean_that_torch_sums_in_floats_is_no_promise(fixed_batch, tmp_path):
    volume = Draw(0).q(2, 19, 2, 3, 4)
    integers = volume.int_repr().contiguous(memory_format=torch.channels_last_3d)
    ours = QTensor(integers, volume.q_scale(), volume.q_zero_point())
    model, inputs = model_of([("aten::adaptive_avg_pool3d", [ours, [1, 1, 1]])], "fbgemm")
    assert "float operator, adaptive_avg_pool" in export(model, tmp_path / "m.onnx", inputs, target="exact").notes[0]
    (got,), wanted = run_file(tmp_path / "m.onnx", *inputs), functional.adaptive_avg_pool3d(volume, 1)
    torch.testing.assert_close(got, wanted.dequantize(), atol=wanted.q_scale() * 1.001, rtol=0)


class Normalized(Base):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.fc(x).relu()
        return hidden, self.last(self.fc(hidden.softmax(-1)))


def test_the_report_says_how_far_the_bits_hold(tmp_path):
    (model, stock), x = opened(Normalized, "state dict", tmp_path), torch.randn(5, 4)
    done = export(model, tmp_path / "model.onnx", [x], target="exact")
    assert done.notes == [
        "same bits: up to the first float operator, aten::softmax, after 1 layer; and in 1 later layer, "
        "given the same input"
    ]
    assert torch.equal(run_file(tmp_path / "model.onnx", x * 2)[0], model.call("forward", [x * 2], {})[0])
    torch.testing.assert_close(run_file(tmp_path / "model.onnx", x)[1], stock(x)[1], atol=0.02, rtol=0)


def test_exact_is_for_formats_that_can_hold_it(cli, tmp_path):
    arguments = "export", CASES / "torch-2.13/convnet/scripted.pt", "--shape", "1x3x18x18", "--exact", "-o"
    assert "--exact is for .onnx or .pt2, and not for .tflite" in cli(*arguments, tmp_path / "m.tflite", status=2).err
    for other in ("--weights", "float"), ("--target", "tensorrt"):
        assert "ask for different files" in cli(*arguments, tmp_path / "m.onnx", *other, status=2).err


def nearest_float32(value):
    """Of an exact fraction, with ties to even."""
    near = np.float32(value)
    candidates = [np.nextafter(near, -np.inf), near, np.nextafter(near, np.inf)]
    return min(candidates, key=lambda each: (abs(Fraction(float(each)) - value), each.view(np.int32) & 1))


def test_a_fused_multiply_add_rounds_once():
    """Each product is a hair from half a unit of the addend's last place, so float64 alone would make a tie of it."""
    addend, hair = torch.rand(400) + 1, torch.randint(1, 4, (400,)) * 2.0**-23
    sign = torch.randint(2, (400,)) * 2 - 1
    factor, other = (1 + hair) * sign, (1 - hair) * 2**-24
    operands = zip(factor.tolist(), other.tolist(), addend.tolist(), strict=True)
    expected = torch.tensor([nearest_float32(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in operands])
    assert not torch.equal((factor.double() * other + addend).float(), expected)
    assert torch.equal(formulas.fma(factor, other, addend), expected)


def test_an_input_is_quantized_with_one_rounding():
    """At the 199 floats around each tie of the steps, and at the infinities."""
    for scale, zero_point in zip((torch.rand(20) + 0.01).tolist(), torch.randint(1, 256, (20,)).tolist(), strict=True):
        ties = ((torch.arange(256) + 0.5 - zero_point) * scale).view(torch.int32)
        x = torch.cat([(ties[:, None] + torch.arange(-99, 100)).int().view(torch.float32).flatten(), ties / 0])
        qparams = QParams(scale, zero_point)
        steps, shift = formulas.quantized(x, qparams, "fused")
        assert torch.equal(rounding.to_integers(steps, qparams, shift=shift), rounding.quantize(x, qparams))
