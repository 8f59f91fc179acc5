"""`--module`, against what the same submodule computes inside the whole model in stock torch."""

import json

import numpy as np
import pytest
import torch
from cases import CONVNET, arrays
from torch import nn

from qconvert.agreement import compare

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        stubs = torch.ao.quantization
        self.backbone = nn.Sequential(stubs.QuantStub(), nn.Conv2d(3, 4, 3), nn.ReLU())
        self.blocks = nn.ModuleList([nn.Sequential(nn.Conv2d(4, 6, 3), nn.MaxPool2d(2))])
        self.twice, self.dequant = nn.Conv2d(6, 6, 1), stubs.DeQuantStub()

    def forward(self, x):
        return self.dequant(self.twice(self.twice(self.blocks[0](self.backbone(x))).relu()))


@pytest.fixture
def parts(cli, tmp_path, monkeypatch):
    """Each way to give the model, and its backbone's and its block's outputs. x.npy and y.npy are their inputs."""
    monkeypatch.chdir(tmp_path)
    torch.backends.quantized.engine = "qnnpack"
    model, x = Parts().eval(), torch.randn(2, 3, 10, 10)
    model.qconfig = torch.ao.quantization.default_qconfig
    torch.ao.quantization.prepare(model, inplace=True)(x)
    model = torch.ao.quantization.convert(model)
    torch.jit.script(model).save("model.pt")
    torch.save(model.state_dict(), "weights.pth")
    cli("pack", "model.pt", "-o", "model.safetensors")
    y = model.backbone(x)
    np.save("x.npy", x.numpy())
    np.save("y.npy", y.dequantize().numpy())
    torch.save(model.blocks[0](y), "quantized.pt")
    files = [["model.pt"], ["model.safetensors"], ["weights.pth", "--model", f"{__name__}:Parts"]]
    return files, y, model.blocks[0](y)


def assert_within_a_step(path, wanted):
    assert np.abs(arrays(path)[0] - wanted.dequantize().numpy()).max() < 1.01 * wanted.q_scale()


@pytest.mark.old_kernels
def test_a_submodule_runs_alone_and_floats_get_the_scale_that_it_has_in_the_whole_model(cli, parts):
    files, y, z = parts
    for file in files:
        cli("run", *file, "--module", "backbone", "--input", "x.npy", "-o", "out.npz")
        assert_within_a_step("out.npz", y)
        said = cli("run", *file, "--module", "blocks.0", "--input", "y.npy", "-o", "out.npz").err
        assert f"scale {y.q_scale():.6g}, zero point {y.q_zero_point()}" in said
        assert_within_a_step("out.npz", z)


@pytest.mark.old_kernels
def test_what_cannot_be_called_alone_is_explained(cli, parts):
    for file in parts[0][::2]:

        def error(module, shape, file=file):
            return cli("verify", *file, "--module", module, "--shape", shape, status=3).err

        assert "It has backbone, blocks, twice, dequant." in error("backbon", "1x3x9x9")
        assert "backbone has backbone.0, backbone.1, backbone.2." in error("backbone.3", "1x3x9x9")
        assert "Choose one within it: blocks.0." in error("blocks", "1x4x9x9")
        assert "takes 4 channels" in error("blocks.0", "1x5x9x9")
        assert "the scale for these floats is unknown" in error("twice", "1x6x9x9")  # its two calls have two
        cli("run", *file, "--module", "twice", "--input", "quantized.pt", "-o", "out.npz")


@pytest.mark.old_kernels
def test_verify_bench_and_export_cover_the_submodule_only(cli, parts):
    chosen = "--module", "blocks.0", "--input", "y.npy"
    cli("export", "model.pt", *chosen, "-o", "block.onnx")
    cli("run", "block.onnx", "--input", "y.npy", "-o", "out.npz")
    assert compare(arrays("out.npz"), [parts[2].dequantize().numpy()]).worst_error < 0.02
    for file in parts[0][::2]:
        report = json.loads(cli("verify", *file, *chosen, "--against", "block.onnx", "--json").out)
        assert [(step["layer"], step["seeded"]) for step in report["steps"]] == [
            ("blocks.0.0", False),
            ("blocks.0.1", False),
        ]
    race = "--only", "torch-qnnpack", "--against", "block.onnx", "--seconds", 0, "--json"
    report = json.loads(cli("bench", "model.pt", *chosen, *race).out)
    assert report["baseline"] == "torch-qnnpack"
    assert [each["name"] for each in report["timings"] if each["worst_error"] < 0.02][1:] == [race[1], race[3]]


def test_without_an_input_verify_checks_the_layers_of_the_submodule(cli):
    model = CONVNET / "state_dict.pt"
    report = json.loads(cli("verify", model, "--module", "stem", "--against", CONVNET / "traced.pt", "--json").out)
    assert {step["layer"] for step in report["steps"]} == {"stem"}
    assert report["comparisons"][0]["summary"].startswith("1 of 1 layers")
    assert "stem, depthwise, grouped, fc" in cli("verify", model, "--module", "ste", status=3).err


@pytest.mark.parametrize("given", [(), ("--shape", "1x3x9x9")])
def test_a_frozen_file_has_no_submodules(cli, given):
    assert "Freezing" in cli("verify", CONVNET / "frozen.pt", "--module", "stem", *given, status=3).err
