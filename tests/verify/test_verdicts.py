"""`verify` passes a right model, and exits 1 for one that it could not check or that cannot be right."""

import json

import numpy as np
import pytest
import torch
from quantization_recipes import FloatFunctional, stubbed, tq
from torch import nn
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
INPUT = "--input", "x.npy"
SAVERS = {
    "scripted": lambda model: torch.jit.script(model).save("m.pt"),
    "traced": lambda model: torch.jit.trace(model, X, check_trace=False).save("m.pt"),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)).save("m.pt"),
    "state dict": lambda model: torch.save(model.state_dict(), "m.pt"),
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X.numpy())
    torch.backends.quantized.engine = "fbgemm"


@pytest.fixture
def failures(cli):
    return lambda *flags: " ".join(json.loads(cli("verify", "m.pt", *flags, "--json", status=1).out)["failures"])


def converted(model, data=X):
    model.qconfig = tq.get_default_qconfig("fbgemm")
    prepared = tq.prepare(model.eval())
    if data is not None:
        prepared(data)
    return tq.convert(prepared)


def mlp(*between):
    return stubbed(nn.Linear(16, 32), *between, nn.Linear(32, 10))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Dropouts(nn.Module):
    def forward(self, x):
        x = F.dropout(F.dropout(x, 0.5, self.training), 0.5, self.training, inplace=True)
        return F.alpha_dropout(torch.feature_dropout(x, 0.5, self.training), 0.5, self.training)


def test_dropout_in_eval_mode_passes(cli):
    SAVERS["scripted"](converted(mlp(Dropouts(), nn.Dropout())))
    cli("verify", "m.pt", *INPUT)


def test_a_random_model_draws_the_same_numbers_in_each_call_that_is_compared(cli):
    SAVERS["traced"](converted(mlp()).append(Apply(lambda x: F.dropout(x, 0.5, True))))
    cli("verify", "m.pt", *INPUT, "--against", "qnnpack")


@pytest.mark.parametrize("form", SAVERS)
def test_a_model_that_was_never_calibrated_fails(cli, failures, form):
    SAVERS[form](converted(mlp(), None))
    assert "never calibrated" in failures()
    assert form == "state dict" or "never calibrated" in failures(*INPUT)
    for right in (converted(mlp()), tq.quantize_dynamic(mlp().eval())):
        SAVERS[form](right)
        cli("verify", "m.pt")


@pytest.mark.parametrize("form", ["scripted", "state dict"])
def test_an_fx_model_that_was_never_calibrated_fails(failures, form):
    prepared = quantize_fx.prepare_fx(mlp()[1:-1].eval(), tq.get_default_qconfig_mapping("fbgemm"), (X,))
    SAVERS[form](quantize_fx.convert_fx(prepared))
    assert "never calibrated" in failures()


class AddsInLargeBatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip = FloatFunctional()

    def forward(self, x):
        return self.skip.add(x, x) if len(x) > 8 else x


def test_a_layer_that_calibration_missed_fails_only_if_the_input_reaches_it(cli, failures):
    SAVERS["scripted"](converted(mlp(AddsInLargeBatches()), X[:8]))
    assert "layer 2.skip: it was never calibrated" in failures(*INPUT)
    cli("verify", "m.pt", "--shape", "8x16")


def test_the_scale_1_is_right_for_pixels(cli):
    model = converted(mlp(), X * 40 + 128)
    model[0].scale.fill_(1), model[0].zero_point.fill_(0)
    SAVERS["scripted"](model)
    cli("verify", "m.pt", *INPUT)


class RarelyUnsupported(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x) if len(x) == 1 else x


def test_an_unsupported_operator_fails_unless_an_input_shows_that_it_is_not_reached(cli, failures):
    SAVERS["scripted"](converted(mlp()).append(RarelyUnsupported()))
    assert "bessel_j0" in failures()
    cli("verify", "m.pt", *INPUT)


def test_a_step_that_could_not_be_checked_fails(failures):
    SAVERS["traced"](converted(mlp()))
    np.save("x.npy", np.where(X > 2, np.nan, X))
    assert "layer 0: not checked: its input holds NaN" in failures(*INPUT)


def test_a_masked_logit_does_not_hide_an_unrelated_model(cli, failures):
    masking = Apply(lambda x: x.masked_fill(torch.arange(10) == 0, -1e4))
    model, unrelated = (converted(mlp()).append(masking) for _ in range(2))
    SAVERS["traced"](model)
    np.save("right.npy", model(X)), np.save("unrelated.npy", unrelated(X))
    cli("verify", "m.pt", *INPUT, "--expect", "right.npy")
    assert "expect" in failures(*INPUT, "--expect", "unrelated.npy")


@pytest.mark.parametrize("other", ["other.pt", "other.onnx"])
def test_a_layer_that_differs_fails_although_the_outputs_agree(cli, failures, other):
    model = mlp()
    model[2].weight.data[:, :16] = 0
    SAVERS["traced"](converted(model))
    model[1].weight.data[:16] *= -1  # which the last layer does not read
    torch.jit.trace(converted(model), X).save("other.pt")
    if other == "other.onnx":
        cli("export", "other.pt", *INPUT, "-o", other)
    assert "the first layer that differs is 1 " in failures(*INPUT, "--against", other)


def test_the_same_weights_with_other_scales_differ_without_an_input(failures):
    model = mlp()
    SAVERS["scripted"](converted(model))
    torch.save(converted(model, 2 * X).state_dict(), "other.pt")
    assert "output scale or zero point differs" in failures("--against", "other.pt")


def test_a_comparison_of_constant_outputs_says_that_it_shows_nothing(cli):
    SAVERS["traced"](converted(mlp()).append(Apply(lambda x: x * 0)))
    assert "shows nothing" in cli("verify", "m.pt", *INPUT, "--against", "qnnpack").out


@pytest.mark.parametrize("flags", [("--junit", "r", "--markdown", "./r"), ("--markdown", "r.svg", "--plot", "r.svg")])
def test_two_reports_cannot_name_one_file(cli, tmp_path, flags):
    SAVERS["traced"](converted(mlp()))
    assert "both name" in cli("verify", "m.pt", *flags, status=2).err and not list(tmp_path.glob("r*"))
