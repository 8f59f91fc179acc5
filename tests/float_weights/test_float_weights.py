"""`unpack --to float --model`: the float class loads the result strictly, and computes what the model did."""

import sys
import types

import numpy as np
import pytest
import torch
from architectures import ConvNet, FloatFunctional
from cases import CASES, CONVNET, ROOT, arrays, assert_recorded_outputs, inputs_of
from safetensors.torch import load_file
from torch import nn

import qconvert
from qconvert.agreement import compare
from qconvert.shapes import first_layer
from qconvert.tensors import flat_arrays

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Functional(FloatFunctional):
    def add_relu(self, x, y):
        return (x + y).relu()

    def cat(self, tensors, dim):
        return torch.cat(tensors, dim)


class Net(ConvNet):
    def __init__(self, **parts):
        super().__init__()
        for name, part in ({"skip": Functional(), "join": Functional()} | parts).items():
            setattr(self, name, part)

    def forward(self, x):
        return self.dequant(self.fc(nn.functional.adaptive_avg_pool2d(self.features(x), 2).flatten(1)))


class Tagger(nn.Module):
    def __init__(self, rnn=nn.LSTM):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(50, 16), rnn(16, 12, 2, bidirectional=True), nn.Linear(24, 5)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


@pytest.fixture
def unpack(cli, tmp_path, monkeypatch):
    """Returns a new instance of the class with the weights loaded, and what the command printed."""

    def run(file, make, *options, status=0):
        monkeypatch.setitem(sys.modules, "nets", types.SimpleNamespace(make=make))
        output = tmp_path / "float.safetensors"
        done = cli("unpack", file, "--to", "float", "--model", "nets:make", "-o", output, *options, status=status)
        if status:
            assert not output.exists()
            return done.err
        model = make()
        model.load_state_dict(load_file(output), strict=True)
        return model.eval().requires_grad_(False), done

    return run


@pytest.mark.parametrize(
    ("file", "make"),
    [
        *((f"torch-2.13/convnet/{form}.pt", Net) for form in ("state_dict", "checkpoint", "scripted", "frozen")),
        ("torch-1.3/convnet/traced.pt", Net),
        ("torch-2.13/convnet/traced.pt", lambda: Net(bn=nn.BatchNorm2d(16, eps=0.5))),
        ("torch-2.13/convnet/traced.pt", lambda: Net(bn=nn.BatchNorm2d(16, affine=False))),
        ("torch-2.13/convnet/traced.pt", lambda: Net(stem=nn.Conv2d(3, 16, 3, padding=1))),
        ("torch-2.13/convnet/state_dict.pt", lambda: nn.DataParallel(Net())),
        ("torch-2.13/lstm_dynamic/state_dict.pt", Tagger),
        ("torch-1.5/lstm_dynamic/scripted.pt", Tagger),
        ("torch-2.13/gru_dynamic/traced.pt", lambda: Tagger(nn.GRU)),
    ],
)
def test_the_float_class_gives_the_recorded_outputs(file, make, unpack):
    file = CASES / file
    model, done = unpack(file, make, "--input", file.parent / "inputs.npz")
    assert_recorded_outputs(file, getattr(model, "module", model)(*inputs_of(file)), 0.04)
    assert "checked against the quantized model: mean error" in done.out


def test_without_an_example_one_is_made_up(unpack):
    model, done = unpack(CONVNET / "traced.pt", Net)
    assert_recorded_outputs(CONVNET / "traced.pt", model(*inputs_of(CONVNET / "traced.pt")), 0.04)
    assert "on a seeded 2x3x" in done.out and "1 folded batch norm" in done.out and not done.err


class Doubling(Net):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_class_that_computes_something_else_fails_with_or_without_an_example(unpack, monkeypatch):
    assert "disagrees" in unpack(CONVNET / "traced.pt", Doubling, "--shape", "2x3x18x18", status=1)
    monkeypatch.setitem(first_layer.SIZES, 2, (18,))
    assert "disagrees" in unpack(CONVNET / "frozen.pt", Doubling, status=1)
    assert "disagrees" in unpack(CONVNET / "traced.pt", Doubling, status=1)
    unpack(CONVNET / "traced.pt", Doubling, "--shape", "2x3x18x18", "--mean-error", "1", "--worst-error", "1")


class Silent(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.ReLU())
        self[0].bias.data.fill_(-100)


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [(), ("--shape", "2x4")])
def test_a_check_on_a_constant_output_says_that_it_shows_nothing(unpack, tmp_path, options):
    torch.jit.script(torch.ao.quantization.quantize_dynamic(Silent())).save(tmp_path / "m.pt")
    said = unpack(tmp_path / "m.pt", Silent, *options)[1].out
    assert "not checked" in said and "is constant" in said


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"extra": nn.PReLU()}, "missing from the file: extra.weight"),
        ({"relu": nn.BatchNorm2d(16)}, "missing from the file: relu.weight"),
        ({"bn": nn.Identity()}, "unexpected: stem.bias"),
        ({"depthwise": nn.Identity()}, "unexpected: depthwise"),
        ({"fc": nn.Linear(96, 7)}, "(10, 96) in the file"),
        ({"stem": nn.Conv2d(3, 16, 3, 2, 1, bias=False)}, "stride (1, 1) in the file"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(parts, named, unpack):
    assert named in unpack(CONVNET / "traced.pt", lambda: Net(**parts), status=3)


class Crossed(nn.Module):
    """Its batch norms are defined in the other order than their layers, and torch.fx cannot trace it."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6, bias=False), nn.Linear(6, 6, bias=False)
        self.late, self.early = nn.BatchNorm1d(6), nn.BatchNorm1d(6)

    def forward(self, x, y):
        return self.late(self.second(self.early(self.first(x + y if len(y) else x)).relu()))


@pytest.mark.old_kernels
def test_each_batch_norm_gets_the_bias_of_the_layer_that_feeds_it(unpack, tmp_path):
    original, x = Crossed().eval().requires_grad_(False), torch.randn(5, 4)
    original.early.bias.fill_(2), original.late.bias.fill_(-1)
    fused = torch.ao.quantization.fuse_modules(original, [["first", "early"], ["second", "late"]])
    torch.save(torch.ao.quantization.quantize_dynamic(fused).state_dict(), file := tmp_path / "weights.pt")
    assert "does not show whether into first or second" in unpack(file, Crossed, status=3)
    model, _ = unpack(file, Crossed, "--shape", "5x4", "--shape", "5x4")
    torch.testing.assert_close(model(x, x), original(x, x), atol=0.05, rtol=0)


@pytest.mark.old_kernels
@pytest.mark.parametrize("name", ["language", "cells", "static_lstm", "transposed", "partly_float", "reparametrized"])
def test_other_kinds_of_layers_agree_with_stock_torch(name, unpack, tmp_path):
    import quantization_recipes as recipes

    _, quantized, inputs = recipes.quantized(name)
    torch.save(quantized.state_dict(), tmp_path / "weights.pt")
    np.savez(tmp_path / "x.npz", *inputs)
    model, _ = unpack(tmp_path / "weights.pt", lambda: recipes.RECIPES[name]()[0], "--input", tmp_path / "x.npz")
    assert compare(flat_arrays(model(*inputs)), flat_arrays(quantized(*inputs))).ok


@pytest.mark.old_kernels
@pytest.mark.parametrize("width", [8, 5])
def test_static_attention_gets_its_projections_back(width, unpack, tmp_path):
    import quantization_recipes as recipes

    class Attending(recipes.Stubbed):
        def __init__(self):
            super().__init__(attention=nn.MultiheadAttention(8, 2, kdim=width, vdim=width))

        def forward(self, x):
            x = self.quant(x)
            return self.dequant(self.attention(x, x[..., :width], x[..., :width])[0])

    original, x = Attending().eval(), torch.randn(3, 4, 8)
    original.attention.in_proj_bias.data.normal_(0, 0.2)
    expected = {key: value.clone() for key, value in original.state_dict().items()}
    quantized = recipes.static(qconfig=recipes.tq.default_qconfig)(original, (x,))
    torch.save(quantized.state_dict(), tmp_path / "weights.pt")
    model, _ = unpack(tmp_path / "weights.pt", Attending)
    torch.testing.assert_close(dict(model.state_dict()), expected, atol=0.005, rtol=0)


def test_a_reference_model_is_matched_by_the_names_in_its_graph(unpack):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            self.depthwise = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6())
            self.pool, self.head = nn.AdaptiveAvgPool2d(2), nn.Linear(32, 6)

        def forward(self, x):
            x = self.stem(x)
            return self.head(self.pool(torch.cat([torch.relu(self.depthwise(x) + x), x], 1)).flatten(1))

    folder = ROOT / "fixtures/simulated"
    model, _ = unpack(folder / "reference_scripted.pt", Branches)
    x = torch.from_numpy(arrays(folder / "inputs.npz")[0]) / 2  # as it was calibrated
    expected = qconvert.load(folder / "reference_scripted.pt")(x)
    assert compare(flat_arrays(model(x)), flat_arrays(expected)).ok


@pytest.mark.parametrize(
    ("file", "is_folded"),
    [
        ("torch-2.13/convnet/state_dict.pt", True),
        ("torch-1.4/convnet/traced.pt", True),
        ("torch-2.13/gated/state_dict.pt", False),
        ("torch-2.13/gated/traced.pt", False),
        ("torch-2.13/mlp_static/scripted.pt", False),
    ],
)
def test_without_the_class_a_folded_batch_norm_gives_a_warning(file, is_folded, cli, tmp_path):
    done = cli("unpack", CASES / file, "--to", "float", "-o", tmp_path / "float.safetensors")
    assert ("Add --model" in done.err) == is_folded


@pytest.mark.parametrize("options", [("--to", "torchscript", "--model", "a:B"), ("--to", "float", "--shape", "1x3")])
def test_the_options_of_the_check_need_each_other(options, cli, tmp_path):
    cli("unpack", CONVNET / "traced.pt", *options, "-o", tmp_path / "out", status=2)
