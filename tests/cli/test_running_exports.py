"""`run`, `bench` and `verify --against` on exported files."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from cases import CASES, CONVNET, arrays, assert_recorded_outputs

from qconvert import read
from qconvert.engines import ENGINES
from qconvert.formats import artifact

MLP = CASES / "torch-2.13/mlp_static"
A, B, TOTAL = np.arange(18, dtype=np.float32).reshape(3, 2, 3) ** 2


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stream():
    """An export that takes `left` and `right`, and has the state `total`."""
    graph = """<ir_version: 9, opset_import: ["": 20]>
    stream (float[n, 3] left, float[n, 3] right, float[n, 3] total) => (float[n, 3] output, float[n, 3] next) {
        output = Sub(left, right)
        next = Add(total, output)
    }"""
    onnx.save(onnx.parser.parse_model(graph), "stream.onnx")
    np.savez("stream.state.npz", total=TOTAL)
    return "stream.onnx"


def run(cli, file, *args, status=0, **kwargs):
    np.savez("x.npz", *args, **kwargs)
    finished = cli("run", file, "--input", "x.npz", "-o", "y.npz", status=status)
    return finished.err if status else np.stack(arrays("y.npz")).tolist()


def test_inputs_are_bound_by_name_or_in_order_and_state_comes_from_its_file(cli, stream):
    first = np.stack([A - B, TOTAL + A - B]).tolist()
    assert run(cli, stream, A, B) == run(cli, stream, right=B, left=A) == run(cli, stream, A, right=B) == first
    assert run(cli, stream, total=B, right=B, left=A) == np.stack([A - B, A]).tolist()
    torch.save({"pair": (torch.tensor(A), torch.tensor(B))}, "x.pt")
    cli("run", stream, "--input", "x.pt", "-o", "y.npz")
    assert np.stack(arrays("y.npz")).tolist() == first


def test_inputs_that_could_give_wrong_numbers_are_refused(cli, stream):
    assert "Right would be passed as left" in run(cli, stream, Right=B, Left=A, status=3)
    assert "Give left, right, and either all or none" in run(cli, stream, left=A, total=B, status=3)
    assert "takes 3 inputs, and is given 4" in run(cli, stream, A, A, A, A, status=3)
    assert "right takes any x 3, and is given 2 x 1" in run(cli, stream, A, B[:, :1], status=3)
    assert "left takes float32, and is given int64" in run(cli, stream, A.astype(np.int64), B, status=3)
    np.savez("stream.state.npz", other=TOTAL)
    assert "stream.state.npz: it holds other" in run(cli, stream, A, B, status=3)
    assert "put alone.state.npz" in run(cli, shutil.copy(stream, "alone.onnx"), A, B, status=3)
    cli("run", stream, "--input", "x.npz", "-o", "stream.state.npz", status=2)


def test_bench_times_exports_alone_and_takes_no_option_of_a_model(cli, stream):
    given = "--shape", "2x3", "--shape", "2x3", "--seconds", 0
    shutil.copy("stream.state.npz", "other.state.npz")
    report = json.loads(cli("bench", stream, *given, "--against", shutil.copy(stream, "other.onnx"), "--json").out)
    assert [(each["name"], each["worst_error"]) for each in report["timings"]] == [(stream, 0), ("other.onnx", 0)]
    assert report["baseline"] == stream and report["engine"] is None
    for option in (["--backend", "exact"], ["--device", "cpu"], ["--module", "a"], ["--only", "exact"], ["--layers"]):
        assert f"{option[0]} is for a PyTorch file" in cli("bench", stream, *given, *option, status=2).err
    cli("run", stream, "--engine", "qnnpack", "-o", "y.npz", status=2)
    model = MLP / "scripted.pt", "--shape", "2x24", "--only", "exact"
    cli("bench", *model, "--against", MLP / "traced.pt", status=2)
    assert f"{stream}: it takes 2 inputs" in cli("bench", *model, "--against", stream, status=3).err


def test_a_model_is_a_model_under_any_name(cli):
    cli("run", shutil.copy(CONVNET / "scripted.pt", "model.pt2"), "--input", CONVNET / "inputs.npz", "-o", "y.npz")
    assert_recorded_outputs(CONVNET / "scripted.pt", arrays("y.npz"))


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_an_export_gives_the_recorded_outputs_and_verify_names_a_layer_that_was_changed(cli, tmp_path, name):
    given = "--input", MLP / "inputs.npz"
    cli("export", MLP / "scripted.pt", *given, "-o", name)
    cli("run", name, *given, "-o", "y.npz")
    assert_recorded_outputs(MLP / "scripted.pt", arrays("y.npz"))
    cli("inspect", name, status=3)

    def first_difference(file, status):
        report = json.loads(cli("verify", file, *given, "--against", name, "--json", status=status).out)
        return report["comparisons"][0]["first_difference"]

    assert first_difference(MLP / "scripted.pt", 0) is None
    model = read(MLP / "scripted.pt")
    weight = model.layers["1"].weight
    weight.values = weight.values[::-1]
    artifact.write(model, ENGINES["x86"], wrong := tmp_path / "wrong.safetensors")
    assert first_difference(wrong, 1)["layer"] == "1"


class Streaming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.hidden = torch.nn.Linear(4, 4), torch.ones(1, 4)

    def forward(self, chunk):
        self.hidden = self.mix(chunk + self.hidden)
        return 2 * self.hidden


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore")
def test_a_stateful_export_is_compared_on_the_models_own_outputs_of_its_first_call(cli):
    (stock := torch.jit.script(torch.ao.quantization.quantize_dynamic(Streaming()))).save("model.pt")
    np.savez("x.npz", chunk=(chunk := torch.randn(1, 4)).numpy())
    cli("export", "model.pt", "--input", "x.npz", "-o", "model.pt2")
    np.testing.assert_allclose(run(cli, "model.pt2", chunk), [stock(chunk), stock.hidden], atol=0.02)
    report = json.loads(cli("verify", "model.pt", "--input", "x.npz", "--against", "model.pt2", "--json").out)
    assert report["comparisons"][0]["first_difference"] is None
