"""The self-check fails a file that is over its limits, and a wrong one that end to end looks right."""

import numpy as np
import onnx
import pytest
import torch
from cases import CASES
from planted_faults import plant
from small_models import run_file
from torch import nn
from torch.ao.nn import quantized

from qconvert.export.passes.rewrite import calling

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
CONVNET = CASES / "torch-2.13/convnet"
ARGUMENTS = "export", CONVNET / "scripted.pt", "--input", CONVNET / "inputs.npz"


class Amplified(nn.Module):
    """The first layer's bias is just under a tie, and onnxruntime rounds it up to one. The second magnifies that."""

    def __init__(self):
        super().__init__()
        self.first, self.second = quantized.Linear(4, 4), quantized.Linear(4, 4)
        for layer, gain, bias, scale in (self.first, 1.0, 0.9, 2.0), (self.second, 8.0, 0.0, 1.0):
            weight = torch.quantize_per_tensor(torch.eye(4) * gain, 1.0, 0, torch.qint8)
            layer.set_weight_bias(weight, torch.full((4,), bias))
            layer.scale, layer.zero_point = scale, 0

    def forward(self, x):
        return self.second(self.first(torch.quantize_per_tensor(x, 1.0, 0, torch.quint8))).dequantize()


@pytest.mark.old_kernels
def test_rounding_that_adds_up_gets_the_exact_form_unless_limits_are_given(cli, tmp_path):
    torch.jit.script(model := Amplified()).save(source := tmp_path / "model.pt")
    np.save(tmp_path / "x.npy", x := np.array([[2, 6, 4, 2], [6, 2, 0, 2]], np.float32))
    arguments = "export", source, "--input", tmp_path / "x.npy", "-o", (output := tmp_path / "model.onnx")
    finished = cli(*arguments)
    assert "all 3 layers agree and only their rounding adds up" in finished.err and "--exact" in finished.err
    assert "every output equals" in finished.out and "any x 4" in finished.out
    assert torch.equal(run_file(output, torch.tensor(x))[0], model(torch.tensor(x)))
    assert "Try --exact" in cli(*arguments, "--mean-error", "5%", status=1).err
    finished = cli(*arguments, "--mean-error", "100%", "--worst-error", "100%")
    assert "3 layers compared" in finished.out and "same bits" not in finished.out and not finished.err


class Dead(nn.Module):
    """Only a large input gets through the ReLU."""

    def forward(self, x):
        return (x - 20).relu() * 2


@pytest.mark.old_kernels
def test_a_constant_output_is_named_and_checked_on_an_input_that_moves_it(cli, monkeypatch, tmp_path):
    torch.jit.script(Dead()).save(source := tmp_path / "model.pt")
    arguments = "export", source, "--shape", "2x8", "-o", tmp_path / "model.pt2"
    warning = cli(*arguments).err
    assert "output is constant on the example" in warning and "inputs that move it" in warning
    plant(monkeypatch, ".pt2", {"aten::relu": calling(lambda x: x.relu() * 3)})
    assert "disagrees" in cli(*arguments, status=1).err


def shifted_stem(emit, x, layer):
    """A few values of the first convolution's output are far off, which the outputs hardly show."""

    def shifted(result):
        return result + (torch.arange(result[0].numel()) < 4).view(result.shape[1:]) * result.amax((0, 1, 2, 3)) / 4

    return emit.call(shifted, emit.again()) if emit.node.layer == "stem" else None


def test_a_wrong_layer_is_named_though_the_outputs_agree(cli, monkeypatch, tmp_path):
    plant(monkeypatch, ".onnx", {"float_layer": shifted_stem})
    output = tmp_path / "model.onnx"
    refusal = cli(*ARGUMENTS, "-o", output, status=1).err
    assert "the first layer that differs is stem (conv" in refusal and not output.exists()
    assert "the first layer that differs" in cli(*ARGUMENTS, "-o", output, "--worst-error", "20%", status=1).err


def one_step_in_stem(emit, x, name, op):
    def moved(x):
        is_first = (torch.arange(x.data[0].numel()) == 0).view(x.shape[1:])
        return x.with_data((x.data.float() + is_first).to(x.data.dtype))

    return emit.again(x=emit.call(moved, x)) if emit.node.layer == "stem" else None


@pytest.mark.parametrize(("suffix", "variant"), [(".onnx", "exact"), (".pt2", None)])
def test_one_step_in_one_value_fails_an_exact_form_whatever_the_limits(cli, monkeypatch, tmp_path, suffix, variant):
    plant(monkeypatch, suffix, {"layer_output": one_step_in_stem}, variant)
    output = tmp_path / f"model{suffix}"
    refusal = cli(*ARGUMENTS, "-o", output, "--exact", "--mean-error", "99%", "--worst-error", "99%", status=1).err
    assert "is stem (conv: it must have the model's bits, and 4 of" in refusal and not output.exists()


def test_the_last_bit_of_an_output_fails_an_exact_form(cli, monkeypatch, tmp_path):
    def nudged(emit, *args):
        is_last = emit.node.result.type.dtype == "float32" and len(emit.node.result.type.shape) == 2
        return emit.call(lambda x: x * (1 + 2**-23), emit.again()) if is_last else None

    plant(monkeypatch, ".pt2", {"call": nudged})
    assert "output 0 must have the model's bits" in cli(*ARGUMENTS, "-o", tmp_path / "model.pt2", status=1).err


def test_outputs_take_names(cli, tmp_path):
    output = tmp_path / "model.onnx"
    for names, status, message in ("a,b", 3, "outputs is 1"), ("x", 3, "names two"), ("a,", 2, "with commas"):
        assert message in cli(*ARGUMENTS, "-o", output, "--output-names", names, status=status).err
    cli(*ARGUMENTS, "-o", output, "--output-names", "class scores")
    assert [each.name for each in onnx.load(output).graph.output] == ["class scores"]
