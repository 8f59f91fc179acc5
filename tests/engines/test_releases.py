"""`like_torch`: inputs are rounded as the named release of torch rounds them."""

import copy
import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from cases import CASES, ROOT, arrays, inputs_of
from graphs import plan_of

import qconvert
from qconvert.backends import available_backends, choose_backend
from qconvert.engines import ENGINES
from qconvert.engines.releases import ROUNDINGS
from qconvert.model import Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher

CPU, QUINT8 = torch.device("cpu"), 13
MLP, ARTIFACT = CASES / "torch-2.13/mlp_static/traced.pt", ROOT / "fixtures/artifacts/v4/mlp_static.safetensors"
BACKENDS = [name for name in available_backends(CPU) if name != "legacy"]
INSTALLED = ".".join(torch.__version__.split(".")[:2])
SCALE, ZERO_POINT, WIDTH = 0.0371, 117, 32
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def near_ties(scale, zero_point, top, shape=(64, WIDTH)):
    """Floats within a few last bits of the middle between two integers."""
    random = np.random.default_rng(0)
    ties = np.float32((random.integers(0, top, shape) - zero_point + 0.5) * scale)
    return torch.from_numpy((ties.view(np.int32) + random.integers(-9, 10, shape, np.int32)).view(np.float32))


def dynamic_input(top):
    low, high = -3.3, 4.1
    x = near_ties((high - low) / top, round(-low * top / (high - low)), top - 1).clamp(low, high)
    x[0, :2] = torch.tensor([low, high])
    return x


def ours(backend, engine, release, name, *args):
    return Dispatcher(choose_backend(backend, ENGINES[engine].like(release), CPU)).call(name, *args)


def identity():
    return Linear(QuantizedArray(np.eye(WIDTH, dtype=np.int8), np.float32(1), 0), None)


@pytest.fixture
def installed_kernels():
    if list(ROUNDINGS)[-1] < INSTALLED or "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("needs a known release of torch that still has its kernels for x86")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
def test_the_installed_release_is_matched(backend, engine, installed_kernels):
    torch.backends.quantized.engine, x = engine, near_ties(SCALE, ZERO_POINT, 255)
    stock = torch.quantize_per_tensor(x, SCALE, ZERO_POINT, torch.quint8)
    got = ours(backend, engine, torch.__version__, "aten::quantize_per_tensor", x, SCALE, ZERO_POINT, QUINT8)
    assert torch.equal(got.data, stock.int_repr())

    x = dynamic_input(127 if engine == "fbgemm" else 255)
    packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(torch.eye(WIDTH), 1.0, 0, torch.qint8), None)
    stock = torch.ops.quantized.linear_dynamic(x, packed, engine == "fbgemm")
    assert torch.equal(ours(backend, engine, INSTALLED, "quantized::linear_dynamic", x, identity(), True), stock)


def test_cat_rounds_its_ties_as_the_installed_release(installed_kernels):
    every_byte = torch.arange(256, dtype=torch.uint8).view(1, -1)
    for scale in np.linspace(0.01, 0.1, 20).tolist():
        stock = torch._make_per_tensor_quantized_tensor(every_byte, scale, 60)
        got = ours("exact", "fbgemm", INSTALLED, "quantized::cat", [QTensor(every_byte, scale, 60)], 0, 2 * scale, 101)
        assert torch.equal(got.data, torch.ops.quantized.cat([stock], 0, 2 * scale, 101).int_repr())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("release", "is_fused"), [("1.13.1", False), ("2.9", False), ("2.13", True), ("2.14", False)])
def test_each_formula(backend, release, is_fused):
    x, inverse = near_ties(SCALE, ZERO_POINT, 255), np.float32(1) / np.float32(SCALE)
    products = [Fraction(value) * Fraction(float(inverse)) for value in x.flatten().tolist()]
    fused = [round(np.float32(product + ZERO_POINT)) for product in products]
    after = [round(np.float32(product)) + ZERO_POINT for product in products]
    got = ours(backend, "x86", release, "aten::quantize_per_tensor", x, SCALE, ZERO_POINT, QUINT8)
    assert fused != after and got.data.flatten().tolist() == (fused if is_fused else after)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("engine", "like_2_13"), [("x86", {"2.12", "2.13"}), ("qnnpack", {"2.13"})])
def test_fbgemms_dynamic_layers_changed_a_release_later(backend, engine, like_2_13):
    arguments = "quantized::linear_dynamic", dynamic_input(255), identity(), False
    default = ours("exact", engine, None, *arguments)
    results = {release: ours(backend, engine, release, *arguments) for release in ROUNDINGS}
    assert {release for release, result in results.items() if torch.equal(result, default)} == like_2_13
    assert torch.equal(results["2.16"], ours("exact", engine, "2.16", *arguments))


@pytest.mark.skipif("native" not in BACKENDS, reason="needs the C kernels")
@pytest.mark.parametrize("release", ROUNDINGS)
def test_a_fused_float_residual_follows_the_choice(release):
    """Each sum is an exact tie, and the zero point is odd."""
    layer, x = identity(), QTensor(torch.arange(256, dtype=torch.uint8).view(-1, WIDTH), 0.25, 128)

    def program(call, x):
        total = call("aten::add", call("qconvert::linear_to_float", x, layer), call("aten::dequantize", x))
        return call("aten::quantize_per_tensor", total, 1.0, 101, QUINT8)

    plan = plan_of(program, choose_backend("native", ENGINES["x86"].like(release), CPU), x)
    halves = (x.data - 128.0) / 2
    assert [each.op for each in plan.execution.instructions] == ["subgraph"]
    assert torch.equal(plan.run([x])[0].data, (halves + 101).round() if release == "2.13" else halves.round() + 101)


@pytest.fixture
def x():
    """An input on which the releases give the model different outputs."""
    model, (example,) = qconvert.load(MLP), inputs_of(MLP)
    quantized = next(model.children())(example)
    x = near_ties(quantized.q_scale(), quantized.q_zero_point(), 127, (64, *example.shape[1:]))
    assert not torch.equal(model(x), qconvert.load(MLP, like_torch="2.16")(x))
    return x


def test_every_call_and_every_copy_keeps_the_choice(x, tmp_path):
    model, wanted = qconvert.load(MLP, like_torch="2.16"), qconvert.load(MLP, like_torch="2.16", backend="exact")(x)
    qconvert.save(model, tmp_path / "saved.safetensors")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), qconvert.load(tmp_path / "saved.safetensors")
    for each in (model, model, *copies, qconvert.load(ARTIFACT)):
        assert torch.equal(each(x), wanted) and torch.equal(each(x[:5]), wanted[:5])
    assert torch.equal(qconvert.load(ARTIFACT, like_torch="2.13")(x), qconvert.load(MLP)(x))


def test_an_artifact_keeps_the_choice_until_another_is_made(cli, tmp_path, monkeypatch):
    def choice(path):
        described = json.loads(cli("inspect", path, "--json").out)
        return described["like_torch"], described["artifact"]["format_version"]

    monkeypatch.chdir(tmp_path)
    assert "x86 like torch 2.8" in cli("pack", MLP, "-o", "a.safetensors", "--like-torch", "2.8.0+cu128").out
    cli("pack", "a.safetensors", "-o", "b.safetensors", "--engine", "qnnpack")
    cli("migrate", "a.safetensors", "-o", "c.safetensors")
    cli("pack", "a.safetensors", "-o", "d.safetensors", "--like-torch", "2.13")
    assert [choice(f"{name}.safetensors") for name in "abcd"] == [("2.8", 4)] * 3 + [(None, 1)]
    assert choice(ARTIFACT) == ("2.16", 4)


def test_verify_names_a_release_that_gives_the_recorded_outputs(cli, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x.numpy())
    cli("run", MLP, "--input", "x.npz", "-o", "y.npz", "--like-torch", "2.15")
    np.savez("other.npz", arrays("y.npz")[0] + np.float32(1e-4))
    verify = "verify", MLP, "--input", "x.npz", "--worst-error", "100%", "--expect"
    assert "--like-torch 2.16 gives exactly these outputs" in cli(*verify, "y.npz").out
    assert "--like-torch" not in cli(*verify, "y.npz", "--like-torch", "2.16").out + cli(*verify, "other.npz").out


@pytest.mark.parametrize("release", ["2.99", "0.4", "2", "latest", "", 2.1])
def test_an_unknown_release_is_refused(release, cli):
    with pytest.raises(qconvert.QconvertError, match=r"does not know how torch .* Name a release"):
        qconvert.load(MLP, like_torch=release)
    cli("verify", MLP, "--like-torch", f"{release}!", status=2)


@pytest.mark.skipif("legacy" not in available_backends(CPU), reason="needs torch's old kernels")
def test_the_legacy_backend_cannot_follow_another_release():
    with pytest.raises(qconvert.QconvertError, match="rounds as the installed torch does"):
        qconvert.load(ARTIFACT, backend="legacy")
