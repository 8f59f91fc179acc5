"""torchao's state dicts, against the outputs that fixtures/torchao_weights/record.py recorded from torchao."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchao_weights.record import CASES, FOLDER, Net, example

import qconvert
from qconvert.backends import available_backends, torchao_dynamic

MODEL = "--model", "torchao_weights.record:Net"
REFUSED = ("int4", "float8", "group-wise")
NAMES = [f"{release}-{name}" for release, cases in CASES.items() for name in cases]
READ = [name for name in NAMES if not name.endswith(REFUSED)]


@pytest.fixture
def inputs(tmp_path):
    np.savez(tmp_path / "x.npz", example().numpy())
    return "--input", tmp_path / "x.npz"


def assert_recorded(name, got):
    """torchao ran the bfloat16 model in bfloat16, whose last bit is 2**-8 of a value."""
    release, _, case = name.partition("-")
    want = np.load(FOLDER / f"{release}.npz")[case]
    np.testing.assert_allclose(got, want, rtol=0, atol=np.ptp(want) * (0.01 if "bfloat16" in name else 1e-5))


@pytest.mark.parametrize("name", READ)
def test_it_packs_runs_and_verifies(cli, tmp_path, inputs, name):
    cli("pack", FOLDER / f"{name}.pt", "-o", packed := tmp_path / "packed.safetensors")
    assert json.loads(cli("inspect", packed, "--json").out)["artifact"]["format_version"] == 2
    for backend in available_backends(torch.device("cpu")):
        model = qconvert.load(packed, model=Net(), backend=backend)
        for _ in range(2):
            assert_recorded(name, model(example()))
    kind = "dynamic linear" if "dynamic" in name else "weight-only linear"
    assert kind in cli("inspect", packed).out
    for options in [], [*MODEL, *inputs]:
        steps = json.loads(cli("verify", packed, "--json", *options).out)["steps"]
        checked = {step["layer"]: step["operator"] for step in steps if step["verdict"] == "passed"}
        assert checked["first"] == checked["second"] == kind


@pytest.mark.parametrize("name", ["0.18-weights", "0.7-dynamic"])
def test_an_artifact_of_format_version_2_opens(name):
    assert_recorded(name, qconvert.load(FOLDER.parent / f"artifacts/v2/{name}.safetensors", model=Net())(example()))


def test_verify_fails_a_layer_that_takes_one_scale_for_all_rows(cli, monkeypatch):
    right = torchao_dynamic.quantize_rows
    monkeypatch.setattr(torchao_dynamic, "quantize_rows", lambda x, rule: right(x, replace(rule, per_row=False)))
    assert "further from MatMulInteger" in cli("verify", FOLDER / "0.7-dynamic_asymmetric.pt", status=1).err


@pytest.mark.parametrize("name", ["0.18-weights", "0.18-dynamic_asymmetric_reduced"])
def test_onnx_keeps_the_weights_in_8_bits(cli, tmp_path, inputs, name):
    cli("export", FOLDER / f"{name}.pt", *MODEL, *inputs, "-o", path := tmp_path / "model.onnx")
    assert_recorded(name, onnxruntime.InferenceSession(path).run(None, {"x": example().numpy()})[0])
    graph = onnx.load(path).graph
    weights = [each for each in graph.initializer if sorted(each.dims) in ([20, 24], [6, 20])]
    assert [onnx.numpy_helper.to_array(each).itemsize for each in weights] == [1, 1]
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 2 * ("dynamic" in name)


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(READ)))
def test_another_dtype_is_named(cli, name):
    assert f"quantized it as {name.partition('-')[2]}" in cli("inspect", FOLDER / f"{name}.pt", status=3).err.lower()


def test_what_stock_torch_gets(cli, tmp_path):
    path, output = FOLDER / "0.18-dynamic.pt", tmp_path / "out"
    assert "--to float" in cli("unpack", path, "--to", "state-dict", "-o", output, status=3).err
    cli("migrate", path, "-o", output)
    assert_recorded("0.18-dynamic", qconvert.load(output, model=Net())(example()))


def test_a_layer_with_a_forward_of_its_own_is_refused():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    net = Net()
    net.first = Doubling(24, 20)
    with pytest.raises(qconvert.QconvertError, match=r"first.*it is a Doubling"):
        qconvert.load(FOLDER / "0.18-weights.pt", model=net)


@pytest.mark.parametrize("name", ["0.18-dynamic_asymmetric_reduced", "0.18-weights_table"])
def test_a_saved_state_dict_still_says_how_each_layer_treats_its_input(name, tmp_path):
    model = qconvert.load(FOLDER / f"{name}.pt", model=Net())
    torch.save(model.state_dict(), tmp_path / "again.pt")
    assert torch.equal(qconvert.load(tmp_path / "again.pt", model=Net())(example()), model(example()))
