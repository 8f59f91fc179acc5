"""Models that were trained with fake quantization and never converted, against what stock `convert` makes of them."""

import copy
import json
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import qconvert
from qconvert import QconvertError, QconvertWarning

tq = pytest.importorskip("torch.ao.quantization", exc_type=ImportError)
pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]


class Net(nn.Module):
    """Has layers with and without a weight quantizer, outputs that `convert` leaves alone, and an unused module."""

    def __init__(self, eps=(1e-3, 1e-5)):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8, eps[0]), nn.ReLU())
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=4), nn.BatchNorm2d(8, eps[1])
        self.add, self.unused = (torch.ao.nn.quantized.FloatFunctional() for _ in range(2))
        self.alone = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.ReLU6(), nn.Flatten(2))
        self.line = nn.Sequential(nn.Conv1d(8, 6, 3), nn.ReLU(), nn.Conv1d(6, 4, 3), nn.Hardswish(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(48, 12), nn.BatchNorm1d(12, 0.1), nn.Tanh(), nn.Linear(12, 10), nn.ELU())
        self.softmax = nn.Softmax(1)

    def forward(self, x):
        x = self.stem(self.quant(x))
        x = self.add.add(x, self.norm(self.conv(x)))
        return self.softmax(self.dequant(self.head(self.line(self.alone(x)))))


FUSED = ["stem.0 stem.1 stem.2", "conv norm", "alone.0 alone.1", "line.0 line.1", "head.0 head.1"]
X = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def trained(qconfig, model=None, fused=FUSED, observing=False):
    torch.manual_seed(0)
    model = (model or Net)()
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.weight.uniform_(0.5, 2), norm.bias.normal_(0, 0.3), norm.running_var.uniform_(0.01, 0.1)
                norm.weight[0] = 1e-4  # a dead channel, whose saved scale is a stand-in
        model = tq.fuse_modules_qat(model, [names.split() for names in fused]) if fused else model
        model.qconfig = qconfig
        tq.prepare_qat(model, inplace=True)
        for _ in range(3):
            model(X)
            for parameter in model.parameters():
                parameter *= 1 + 0.05 * torch.randn_like(parameter)
    return model.apply(tq.enable_observer if observing else tq.disable_observer).eval()


def picklable(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        vars(module).pop("qconfig", None)  # it holds local functions
    return model


def saved(value, folder, name="saved.pt"):
    torch.save(value, folder / name)
    return folder / name


def backend_like_stock():
    """Some activations here pass 127. Without VNNI, stock torch then saturates, and only `legacy` does the same."""
    weight = torch.quantize_per_tensor(torch.ones(8, 8), 1 / 127, 0, torch.qint8)
    total = torch.ops.quantized.linear_dynamic(torch.ones(1, 8), torch.ops.quantized.linear_prepack(weight), False)
    return "exact" if total.min() > 7.9 else "legacy"


def assert_as_converted(path, model, architecture, folder, outputs=True, **options):
    converted = tq.convert(model)
    loaded = qconvert.load(path, model=architecture, backend=backend_like_stock(), engine="fbgemm", **options)
    layers = qconvert.read(saved(converted.state_dict(), folder, "converted.pt")).layers
    assert len(layers) > 1
    for name, want in layers.items():
        got, stock = loaded, converted.get_submodule(name)
        for part in name.split("."):
            got = getattr(got, part)
        assert (got.scale, got.zero_point) == (stock.scale, stock.zero_point), name
        assert np.array_equal(got.weight().int_repr(), want.weight.values), name
        assert np.array_equal(got.weight().dequantize(), want.weight.dequantize()), name
        assert want.bias is None or np.array_equal(got.bias(), want.bias), name
    if outputs:
        assert len(converted(X).unique()) > 20
        torch.testing.assert_close(loaded(X), converted(X), rtol=0, atol=1e-7)
    return loaded


@pytest.mark.parametrize("observing", [False, True])
@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("engine", ["fbgemm", "onednn", "qnnpack"])  # x86 has the qconfig of fbgemm
def test_state_dict_has_the_integers_of_convert(engine, version, observing, tmp_path):
    model = trained(tq.get_default_qat_qconfig(engine, version), observing=observing)
    # Without reduce_range, stock fbgemm saturates on some CPUs.
    assert_as_converted(saved(model.state_dict(), tmp_path), model, Net(), tmp_path, outputs=engine == "fbgemm")


def custom(activation, weight, kind=tq.FusedMovingAvgObsFakeQuantize):
    weight = {"dtype": torch.qint8, "quant_min": -8, "quant_max": 7, "qscheme": torch.per_tensor_symmetric} | weight
    return tq.QConfig(kind.with_args(**activation), kind.with_args(**weight))


@pytest.mark.parametrize(
    "qconfig",
    [
        custom({"qscheme": torch.per_tensor_symmetric}, {"qscheme": torch.per_tensor_affine}),
        custom({"quant_max": 15}, {"quant_min": -7}),
        custom({"observer": tq.HistogramObserver.with_args(bins=64)}, {}, tq.FakeQuantize),
    ],
    ids=["symmetric activations", "four bits", "histogram"],
)
def test_other_settings_are_inferred(qconfig, tmp_path):
    model = trained(qconfig, Strided, ["a first"])
    assert_as_converted(saved(model.state_dict(), tmp_path), model, Strided(), tmp_path, outputs=False)


def test_a_weight_without_a_quantizer_does_not_get_four_bits_on_a_guess(tmp_path):
    with pytest.raises(QconvertError, match=r"layer line.0: .* how to quantize its weight.*convert on it"):
        qconvert.load(saved(trained(custom({}, {})).state_dict(), tmp_path), model=Net())


def test_signed_activations_are_known_from_the_observer(tmp_path):
    model = trained(tq.qconfig.default_symmetric_qnnpack_qat_qconfig)
    loaded = assert_as_converted(saved(model.state_dict(), tmp_path), model, Net(), tmp_path, outputs=False)
    assert loaded.quant(X).int_repr().dtype == torch.int8


def upsampler():
    layers = nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 3, 2), nn.PReLU(), nn.Flatten(2), nn.ConvTranspose1d(3, 2, 2)
    return nn.Sequential(tq.QuantStub(), *layers, nn.LayerNorm([2, 50]), tq.DeQuantStub())


def test_layers_without_a_weight_quantizer(tmp_path):
    torch.backends.quantized.engine = "fbgemm"
    model = trained(tq.default_qat_qconfig, upsampler, fused=())
    assert_as_converted(saved(model.state_dict(), tmp_path), model, upsampler(), tmp_path)


def test_pickled_module_states_its_settings(tmp_path):
    model = trained(custom({"reduce_range": True}, {"averaging_constant": 0.5}), Strided, ["a first"], observing=True)
    model.apply(tq.disable_fake_quant)(2 * X)  # so that the saved scales are stale
    path = saved(picklable(model), tmp_path)
    assert qconvert.read(path).layers["a"].geometry.stride == (2, 2)
    with warnings.catch_warnings(action="error", category=QconvertWarning):
        assert_as_converted(path, model, Strided(), tmp_path)
    with pytest.raises(QconvertError, match=r"layer quant: .* last ran with fake quantization off"):
        qconvert.read(saved(model.state_dict(), tmp_path, "stale.pt"))


class Strided(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.quant, self.a, self.first = tq.QuantStub(), nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4, 0.1)
        self.b, self.dequant = nn.Conv2d(4, 4, 1), tq.DeQuantStub()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.lstm, self.dequant = tq.QuantStub(), nn.LSTM(8, 8), tq.DeQuantStub()

    def forward(self, x):
        return self.dequant(self.lstm(self.quant(x[:3, 0]))[0])


def test_lstm_is_split_as_in_training(tmp_path):
    model = trained(tq.get_default_qat_qconfig("fbgemm"), Recurrent, fused=())
    assert_as_converted(saved(model.state_dict(), tmp_path), model, Recurrent(), tmp_path)


def mlp():
    layers = nn.Flatten(), nn.Linear(192, 12), nn.BatchNorm1d(12, 0.1), nn.Linear(12, 10)
    return nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub())


@pytest.fixture
def checkpoint(tmp_path):
    """A model whose batch norms have three different eps, and its file."""
    model = trained(tq.get_default_qat_qconfig("x86"))
    return model, saved({"epoch": 3, "state_dict": nn.ModuleDict({"net": model}).state_dict()}, tmp_path)


def test_no_number_comes_out_without_the_architecture(cli, checkpoint, tmp_path):
    (_, path), packed, output = checkpoint, tmp_path / "packed.safetensors", tmp_path / "output"
    assert "kept as trained" in cli("pack", path, "-o", packed).out
    for source in (path, packed):
        with pytest.raises(QconvertError, match=r"eps of the batch norm that is fused into net\.stem\.0.*--model"):
            qconvert.read(source).layers  # noqa: B018
        for target in ("state-dict", "plain", "float"):
            assert "--model" in cli("unpack", source, "--to", target, "-o", output, status=3).err
        assert "--model" in cli("verify", source, status=3).err and not output.exists()
        described = json.loads(cli("inspect", source, "--json").out)
        assert "eps" in described["lacks"] and described["layers"][0]["shape"] == [8, 3, 3, 3]


@pytest.mark.parametrize(
    "words", [[], ["--model", f"{__name__}:Net"], ["--model", f"{__name__}:other_eps"]], ids=["none", "right", "wrong"]
)
def test_an_artifact_keeps_what_was_trained_and_runs_with_the_architectures_eps(cli, checkpoint, tmp_path, words):
    (model, path), packed = checkpoint, tmp_path / "packed.safetensors"
    cli("pack", path, "-o", packed, *words)
    cli("unpack", packed, "--to", "tensors", "-o", tmp_path / "tensors")
    want = {f"state_dict.net.{key}": value for key, value in model.state_dict().items()}
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "tensors"), want, rtol=0, atol=0)
    assert_as_converted(packed, model, Net(), tmp_path)


def other_eps():
    return Net(eps=(1e-5, 1e-5))


def test_an_artifact_of_the_layers_alone_is_refused_with_another_eps(cli, checkpoint, tmp_path):
    (_, path), packed = checkpoint, tmp_path / "packed.safetensors"
    cli("pack", path, "-o", packed, "--key", "state_dict", "--model", f"{__name__}:other_eps")
    with pytest.raises(QconvertError, match=r"net.stem.0: .* eps of 1e-05, but the architecture's has 0.001"):
        qconvert.load(packed, model=Net())


def test_unpack_takes_the_eps_from_the_architecture(cli, tmp_path):
    model, output = trained(tq.get_default_qat_qconfig("fbgemm"), Strided, ["a first"]), tmp_path / "output"
    path, converted = saved(model.state_dict(), tmp_path), tq.convert(model)
    cli("unpack", path, "--to", "state-dict", "--model", f"{__name__}:Strided", "-o", output)
    for key in ("a.weight", "a.bias"):
        torch.testing.assert_close(torch.load(output)[key], converted.state_dict()[key], rtol=0, atol=0)
    cli("unpack", path, "--to", "plain", "--model", f"{__name__}:Strided", "-o", output)
    assert torch.equal(safetensors.torch.load_file(output)["a.weight"], converted.a.weight().int_repr())
    np.savez(tmp_path / "x.npz", X.numpy())
    cli("verify", path, "--model", f"{__name__}:Strided", "--input", tmp_path / "x.npz")


def line():
    return nn.Sequential(tq.QuantStub(), nn.Linear(8, 8), nn.Flatten(2), nn.Conv1d(3, 3, 3), tq.DeQuantStub())


def test_whether_a_convolution_is_transposed_is_not_guessed(tmp_path):
    model = trained(tq.get_default_qat_qconfig("fbgemm"), line, fused=())
    path = saved(model.state_dict(), tmp_path)
    assert qconvert.read(path).lacks == "whether the convolution 3 is transposed"
    assert_as_converted(path, model, line(), tmp_path, outputs=False)


@pytest.mark.parametrize("constant", [0.001, 0.1, 1])
def test_another_averaging_constant_moves_a_weight_by_about_one_step(constant, tmp_path):
    """The constant is not saved. It sets how far `convert` moves a range that is still being observed."""
    weight = {"quant_min": -128, "quant_max": 127, "averaging_constant": constant}
    model = mlp()
    model.qconfig = custom({}, weight)
    optimizer = torch.optim.SGD(tq.prepare_qat(model, inplace=True).parameters(), 0.001)
    with torch.enable_grad():
        for _ in range(30):
            optimizer.zero_grad(), model(X).square().mean().backward(), optimizer.step()
    layers = qconvert.read(saved(model.state_dict(), tmp_path)).layers
    for name, layer in layers.items():
        want = tq.convert(model.eval()).get_submodule(name).weight()
        assert np.abs(layer.weight.dequantize() - want.dequantize().numpy()).max() < 1.5 * want.q_scale()
    assert list(layers) == ["2", "4"]


class Crossed(nn.Module):
    """Either batch norm could have been fused into either convolution."""

    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.a, self.b = tq.QuantStub(), tq.DeQuantStub(), *(nn.Conv2d(3, 3, 1) for _ in "ab")
        self.first, self.second = nn.BatchNorm2d(3, 0.1), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.dequant(self.first(self.b(self.second(self.a(self.quant(x))))))


def test_eps_that_the_architecture_does_not_settle_is_refused(tmp_path):
    pairs = [["a", "second"], ["b", "first"]]
    model = trained(tq.get_default_qat_qconfig("fbgemm"), Crossed, map(" ".join, pairs))
    path = saved(model.state_dict(), tmp_path)
    with pytest.raises(QconvertError, match=r"layer a: .* 1e-05 and 0.1. Give the architecture as fuse_modules_qat"):
        qconvert.load(path, model=Crossed())
    assert_as_converted(path, model, tq.fuse_modules_qat(Crossed(), pairs), tmp_path)


def test_the_converted_model_of_a_checkpoint_is_preferred(tmp_path):
    model = trained(tq.get_default_qat_qconfig("fbgemm"), mlp, fused=())
    path = saved({"model": model.state_dict(), "eval_model": tq.convert(model).state_dict()}, tmp_path)
    assert qconvert.read(path).origin.key == "eval_model"
    assert list(qconvert.read(path, key="model").layers) == ["2", "4"]


def test_what_cannot_be_known_is_refused_with_its_cause(tmp_path):
    from torch.ao.quantization import quantize_fx

    calibrated, untrained = mlp().eval(), mlp()
    calibrated.qconfig, untrained.qconfig = tq.default_qconfig, tq.get_default_qat_qconfig("fbgemm")
    graph = quantize_fx.prepare_qat_fx(mlp(), tq.get_default_qat_qconfig_mapping("fbgemm"), (X,))
    tq.prepare(calibrated, inplace=True)(X)
    causes = {
        "scales cannot be computed": calibrated,
        "seen no data": tq.prepare_qat(untrained),
        "prepare_qat_fx": graph,
    }
    for cause, model in causes.items():
        with pytest.raises(QconvertError, match=cause):
            qconvert.read(saved(model.state_dict(), tmp_path))
