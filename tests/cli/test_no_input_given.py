"""`run`, `verify`, `export` and `bench` when they are given no input."""

import json
import shlex
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from cases import CASES, CONVNET, assert_recorded_outputs, inputs_of
from small_nets import LeNet, saved, scripted
from torch import nn
from torch.ao.quantization import quantize_dynamic

pytestmark = pytest.mark.filterwarnings("ignore")
MLP = CASES / "torch-2.13/mlp_static"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_onnx(*inputs):
    session = onnxruntime.InferenceSession("m.onnx")
    return session.run(None, {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)})


def test_run_uses_the_shape_of_a_trace_and_says_so(cli):
    assert "in the shape that the file shows (x 4x3x18x18)" in cli("run", CONVNET / "traced.pt", "-o", "y.npy").err
    assert "no input" not in cli("run", CONVNET / "traced.pt", "--shape", "4x3x18x18", "-o", "wanted.npy").err
    assert np.array_equal(np.load("y.npy"), np.load("wanted.npy"))


@pytest.mark.parametrize("case", ["torch-1.12/convnet/mobile.ptl", "torch-2.13/gru_dynamic/scripted.pt"])
def test_the_command_that_scan_suggests_exports_for_any_size(case, cli):
    shutil.copy(CASES / case, "m.pt")
    (row,) = json.loads(cli("scan", "m.pt", "--json").out)["files"]
    assert cli(*shlex.split(row["export"])[1:]).err.count("no input was given") == 1
    assert_recorded_outputs(CASES / case, run_onnx(*inputs_of(CASES / case)))
    assert "Give --input or --shape" in cli("run", "m.onnx", "-o", "y.npz", status=2).err


def test_a_format_with_fixed_sizes_asks_for_a_shape(cli):
    pytest.importorskip("ai_edge_litert")
    said = cli("export", CONVNET / "traced.pt", "-o", "m.tflite", status=2).err
    assert "as in --shape 4x3x18x18." in said


@pytest.mark.old_kernels
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_a_size_that_makes_several_rows_of_an_image_is_not_chosen_and_the_guess_is_not_fixed(as_state_dict, cli):
    model, x = quantize_dynamic(LeNet().eval()), torch.randn(3, 3, 16, 112)
    torch.save(model.state_dict(), "m.pth")
    file = ["m.pth", "--model", "small_nets:LeNet"] if as_state_dict else [saved(model)]
    assert "1x3x32x32" in cli("export", *file, "-o", "m.onnx").err
    np.testing.assert_allclose(run_onnx(x)[0], model(x).detach(), atol=0.01)


@pytest.mark.old_kernels
def test_a_guessed_size_that_a_linear_layer_restricts_does_not_shut_out_the_right_one(cli):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)), torch.randn(2, 3, 6, 11)
    cli("export", saved(model), "-o", "m.onnx")
    np.testing.assert_allclose(run_onnx(x)[0], model(x).detach(), atol=1e-5)


@pytest.mark.old_kernels
def test_a_mask_that_the_code_was_not_followed_to_is_as_free_as_the_tokens(cli):
    body = "return self.table(ids).cumprod(1) * mask.unsqueeze(2)"
    scripted(body, "ids, mask", table=nn.Embedding(5, 2)).save("m.pt")
    assert "dtype, rank and open sizes are a guess" in cli("export", "m.pt", "-o", "m.pt2").err
    inputs = torch.randint(5, (3, 7)), torch.randint(2, (3, 7))
    torch.testing.assert_close(torch.export.load("m.pt2").module()(*inputs), torch.jit.load("m.pt")(*inputs))


@pytest.mark.old_kernels
def test_an_export_is_not_fixed_at_an_arbitrary_size(cli, tmp_path):
    scripted("return self.conv(x) * (2 if x.size(2) < 200 else 1)", conv=nn.Conv1d(3, 2, 1)).save("m.pt")
    assert "as in --shape 1x3x128." in cli("export", "m.pt", "-o", "m.onnx", status=3).err
    assert [each.name for each in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.old_kernels
def test_a_shape_that_makes_several_rows_of_an_image_gets_a_warning(cli):
    said = cli("run", saved(LeNet()), "--shape", "1x3x52x52", "-o", "y.npy").err
    assert "--shape 1x3x32x32" in said and np.load("y.npy").shape == (4, 10)
    assert "warning" not in cli("run", "m.pt", "--shape", "2x3x33x33", "-o", "y.npy").err


@pytest.mark.parametrize("command", [["run", "-o", "y.npz"], ["export", "-o", "m.onnx"], ["bench"]])
def test_offsets_cannot_be_made_up(command, cli):
    said = cli(*command, CASES / "torch-2.13/embedding_8bit/traced.pt", status=2).err
    assert "by --input or --shape" in said


@pytest.mark.parametrize("backend", ["native", "fast", "exact"])
def test_offsets_that_decrease_are_refused(backend, cli):
    np.savez("x.npz", np.ones(9, np.int64), np.array([0, 0, 1, 0, 1]))
    model = CASES / "torch-2.13/embedding_8bit/traced.pt"
    assert "decrease" in cli("run", model, "--input", "x.npz", "--backend", backend, "-o", "y.npz", status=3).err


def test_verify_checks_the_operators_between_layers_and_each_layer_alone(cli):
    report = json.loads(cli("verify", CONVNET / "scripted.pt", "--json").out)
    given = json.loads(cli("verify", CONVNET / "scripted.pt", "--shape", "1x3x224x224", "--json").out)
    alone = json.loads(cli("verify", CONVNET / "state_dict.pt", "--json").out)
    assert [each for each in report["steps"] if not each["seeded"]] == given["steps"]
    assert sum(each["seeded"] for each in report["steps"]) == len(alone["steps"])
    assert "No input was given" in report["notes"][0]


def test_verify_refuses_a_method_that_the_model_lacks(cli):
    assert "no method froward" in cli("verify", CONVNET / "scripted.pt", "--method", "froward", status=3).err


@pytest.mark.old_kernels
def test_a_model_that_takes_a_logarithm_gets_positive_values(cli):
    linear = quantize_dynamic(nn.Sequential(nn.Linear(8, 2)))
    scripted("return self.linear(x.log())", linear=linear).save("m.pt")
    assert any(not each["seeded"] for each in json.loads(cli("verify", "m.pt", "--json").out)["steps"])


@pytest.mark.old_kernels
def test_two_samples_stand_for_a_large_traced_batch(cli):
    model = saved(nn.Conv2d(3, 1, 1), torch.ones(9, 3, 200, 200))
    assert "(2x1x200x200)" in cli("run", model, "-o", "y.npy").out


def test_bench_and_a_submodule(cli):
    assert "input 4x24" in cli("bench", MLP / "traced.pt", "--only", "exact", "--seconds", 0).err
    assert "1 output (1x10)" in cli("run", MLP / "scripted.pt", "--module", "3", "-o", "y.npz").out


def test_an_export_runs_on_the_shape_that_it_declares(cli):
    cli("export", MLP / "scripted.pt", "-o", "m.onnx")
    assert "declares (1x24)" in cli("run", "m.onnx", "-o", "y.npy").err
    cli("run", MLP / "scripted.pt", "--shape", "1x24", "-o", "wanted.npy")
    np.testing.assert_allclose(np.load("y.npy"), np.load("wanted.npy"), atol=1e-6)
