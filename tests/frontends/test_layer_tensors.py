"""A float class that reads the `weight` and `bias` of a quantized layer."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError
from qconvert.frontends.eager import stand_ins

tq = pytest.importorskip("torch.ao.quantization", exc_type=ImportError)
pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.tensor([[1, 4, 2], [0, 3, 3]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.query, self.key = nn.Embedding(5, 8), nn.Linear(8, 4), nn.Linear(8, 4, bias=False)

    def forward(self, tokens):
        x = F.linear(self.table(tokens), torch.cat([self.query.weight, self.key.weight]))
        x = x.to(self.key.weight.dtype)
        if self.key.bias is not None:
            x = x + torch.cat([self.query.bias, self.key.bias])
        return x @ self.table.weight.T


def converted(model, dtype=torch.qint8):
    linear = tq.default_dynamic_qconfig if dtype == torch.qint8 else tq.float16_dynamic_qconfig
    return tq.quantize_dynamic(model.eval(), {nn.Linear: linear, nn.Embedding: tq.float_qparams_weight_only_qconfig})


def loaded(folder, stock, model):
    torch.save(stock.state_dict(), folder / "model.pt")
    return qconvert.load(folder / "model.pt", model=model)


def expected(stock):
    table, query, key = (each.weight().dequantize() for each in (stock.table, stock.query, stock.key))
    return (F.linear(table[TOKENS], torch.cat([query, key])) + F.pad(stock.query.bias(), (0, 4))) @ table.T


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_they_are_the_dequantized_values_and_no_bias_is_zeros(tmp_path, dtype):
    stock = converted(Tied(), dtype)
    model = loaded(tmp_path, stock, Tied())
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(each(TOKENS), expected(stock))


def test_they_can_still_be_called(tmp_path):
    model = loaded(tmp_path, stock := converted(Tied()), Tied())
    assert torch.equal(model.query.weight().int_repr(), stock.query.weight().int_repr())
    assert torch.equal(model.query.bias(), stock.query.bias())
    assert model.key.bias() is None and not hasattr(model.table, "bias")


def test_metadata_dequantizes_nothing_and_values_are_dequantized_once(tmp_path, monkeypatch):
    made, dequantize = [], stand_ins._weight
    monkeypatch.setattr(stand_ins, "_weight", lambda *args: made.append(1) or dequantize(*args))
    layer = loaded(tmp_path, converted(Tied()), Tied()).query
    weight = layer.weight
    assert isinstance(weight, torch.Tensor) and not weight.is_quantized
    assert (weight.dtype, weight.shape, weight.data.size(1), weight.device.type) == (torch.float32, (4, 8), 8, "cpu")
    assert not made
    assert layer.weight.sum() == layer.weight.sum() and len(made) == 1


@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: w.__setitem__(0, 1.0), nn.init.zeros_])
def test_a_write_is_refused_since_the_layer_would_not_see_it(tmp_path, write):
    with pytest.raises(QconvertError, match="cannot be changed"):
        write(loaded(tmp_path, converted(Tied()), Tied()).query.weight)


def test_attention_and_the_encoder_read_their_quantized_layers(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    layers = {f"layers.0.{name}" for name in ("self_attn.out_proj", "linear1", "linear2")}
    stock, x = tq.quantize_dynamic(model, layers), torch.randn(2, 5, 8)
    assert "layers.0.self_attn.out_proj.scale" in stock.state_dict()
    torch.testing.assert_close(loaded(tmp_path, stock, model)(x), model(x), atol=0.05, rtol=0)


def test_a_static_convolutions_weight_takes_a_quantized_input(tmp_path):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.quant, self.conv = tq.QuantStub(), nn.Conv1d(2, 3, 3)

        def forward(self, x):
            return F.conv1d(self.quant(x), self.conv.weight, self.conv.bias, dilation=2)

    model, x = Shared().eval(), torch.randn(2, 2, 9)
    model.qconfig = tq.default_qconfig
    (prepared := tq.prepare(model))(x)
    stock = tq.convert(prepared)
    want = F.conv1d(stock.quant(x).dequantize(), stock.conv.weight().dequantize(), stock.conv.bias(), dilation=2)
    torch.testing.assert_close(loaded(tmp_path, stock, model)(x), want)


@pytest.mark.parametrize("output", ["m.onnx", pytest.param("m.pt2", marks=pytest.mark.slow)])
def test_it_verifies_and_exports(cli, tmp_path, output):
    torch.save((stock := converted(Tied())).state_dict(), tmp_path / "model.pt")
    np.savez(tmp_path / "x.npz", TOKENS.numpy())
    given = tmp_path / "model.pt", "--model", f"{__name__}:Tied", "--input", tmp_path / "x.npz"
    cli("verify", *given)
    cli("inspect", *given, "--graph")
    cli("export", *given, "-o", tmp_path / output)
    cli("run", tmp_path / output, "--input", tmp_path / "x.npz", "-o", tmp_path / "y.npy")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(stock).detach(), atol=1e-4)
