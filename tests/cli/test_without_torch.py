"""`run` where torch is not installed, against the same command where it is."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from cases import ROOT, arrays

SUM = ROOT / "fixtures/other_runtimes/sum"  # a model with state
X = np.linspace(-1, 1, 20, dtype=np.float32).reshape(5, 4)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_without_torch(*arguments, status=0):
    code = "import sys; sys.modules['torch'] = None; from qconvert.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "run", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "source, output, save, load",
    [
        ("x.npy", "y.safetensors", lambda: np.save("x.npy", X), lambda y: safetensors.numpy.load_file(y)["arr_0"]),
        ("x.safetensors", "y.npy", lambda: safetensors.numpy.save_file({"x": X}, "x.safetensors"), np.load),
        ("x.pt", "y.npz", lambda: torch.save(torch.tensor(X), "x.pt"), lambda y: np.load(y)["arr_0"]),
    ],
)
def test_an_onnx_file_runs_in_batches_on_each_format(source, output, save, load):
    graph = '<ir_version: 7, opset_import: ["": 13]> negate (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), "m.onnx")
    save()
    run_without_torch("m.onnx", "--input", source, "--batch-size", 2, "-o", output)
    assert np.array_equal(load(output), -X)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_an_export_starts_from_its_state_file(suffix, cli):
    if suffix == ".tflite" and not find_spec("ai_edge_litert"):
        pytest.skip("needs LiteRT")
    np.savez("x.npz", X[:1])
    assert "first state from" in run_without_torch(SUM.with_suffix(suffix), "--input", "x.npz", "-o", "y.npz")
    cli("run", SUM.with_suffix(suffix), "--input", "x.npz", "-o", "expected.npz")
    assert np.array_equal(arrays("y.npz"), arrays("expected.npz"))


@pytest.mark.parametrize("file", [SUM.with_suffix(".pte"), ROOT / "fixtures/digits/digits.pt"], ids=lambda x: x.name)
def test_a_file_that_needs_torch_says_so(file):
    message = run_without_torch(file, "-o", "y.npz", status=3)
    assert "needs torch, which is not installed" in message and "Traceback" not in message
