"""Whole models through `qconvert.load` and `qconvert run`."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
from cases import CASES, CONVNET, ROOT, RUNNABLE, arrays, assert_recorded_outputs, case_id, inputs_of, settings_of
from draws import CPU

import qconvert
from qconvert import backends
from qconvert.backends import available_backends, choose_backend
from qconvert.engines import ENGINES
from qconvert.model import catalog
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS
from qconvert.tensors import tensors_in

MODEL, DIGITS = CONVNET / "scripted.pt", ROOT / "fixtures/digits"
# The old kernels saturate without VNNI, unlike those that computed the expected outputs.
SOUND_BACKENDS = [name for name in available_backends(CPU) if name != "legacy"]


@pytest.mark.parametrize("backend", SOUND_BACKENDS)
@pytest.mark.parametrize("path", RUNNABLE, ids=case_id)
def test_a_model_gives_torchs_outputs_on_the_first_call_and_on_the_second(path, backend):
    model = qconvert.load(path, backend=backend, engine=settings_of(path)["engine"])
    first, again = model(*inputs_of(path)), model(*inputs_of(path))
    assert_recorded_outputs(path, first)
    assert all(map(torch.equal, tensors_in(first), tensors_in(again)))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_packed_model_runs_on_every_engine(engine, cli, tmp_path):
    packed, output = tmp_path / "digits.safetensors", tmp_path / "out.npz"
    cli("pack", DIGITS / "digits.pt", "-o", packed, "--engine", engine)
    assert f"engine {engine}" in cli("run", packed, "--input", DIGITS / "images.npz", "-o", output).err
    assert np.mean(arrays(output)[0].argmax(1) == np.load(DIGITS / "labels.npy")) > 0.97
    cli("verify", packed, "--input", DIGITS / "images.npz", "--expect", DIGITS / "logits.npz")


def test_the_default_path_warns_of_nothing(tmp_path):
    command = ["run", MODEL, "--input", CONVNET / "inputs.npz", "-o", tmp_path / "out.npz"]
    finished = subprocess.run(
        [sys.executable, "-W", "error", "-m", "qconvert", *command], capture_output=True, text=True
    )
    assert finished.returncode == 0 and len(finished.stderr.splitlines()) == 1, finished.stderr


WRITERS = {
    "in.npy": np.save,
    "named.npz": lambda path, x: np.savez(path, x=x),
    "double.npz": lambda path, x: np.savez(path, np.asfortranarray(x.astype(">f8"))),
    "in.pt": lambda path, x: torch.save(torch.tensor(x), path),
    "tuple.pt": lambda path, x: torch.save((torch.tensor(x).requires_grad_(),), path),
    "in.safetensors": lambda path, x: safetensors.numpy.save_file({"images": x}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_input_file_gives_the_same(name, cli, tmp_path):
    WRITERS[name](tmp_path / name, arrays(CONVNET / "inputs.npz")[0])
    cli("run", MODEL, "--input", tmp_path / name, "-o", tmp_path / "out.npz")
    assert np.array_equal(arrays(tmp_path / "out.npz")[0], qconvert.load(MODEL)(*inputs_of(MODEL)))


@pytest.mark.parametrize(
    ("values", "options", "said"),
    [
        ([np.zeros((1, 7, 8, 8), np.float32)], [], "channels"),
        ([np.zeros((3, 8), np.float32)], [], "shape"),
        ([np.zeros((1, 3, 8, 8), np.int64)], [], "floats"),
        ([], [], "forward"),
        ([np.zeros(1)] * 2, [], "forward"),
        ([np.zeros(1)], ["--method", "nothing"], "no method nothing"),
    ],
)
def test_a_bad_call_names_file_and_cause_and_keeps_the_earlier_output(values, options, said, cli, tmp_path):
    np.savez(tmp_path / "in.npz", *values)
    (output := tmp_path / "out.npz").write_text("earlier")
    error = cli("run", MODEL, "--input", tmp_path / "in.npz", "-o", output, *options, status=3).err
    assert said in error and "scripted.pt" in error and output.read_text() == "earlier"


def test_threads_share_a_model():
    model, alone = qconvert.load(MODEL), qconvert.load(MODEL)
    # More shapes than the cache holds.
    inputs = [torch.randn(1 + seed % 3, 3, 16 + seed % 7, 16) for seed in range(120)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(model, inputs), map(alone, inputs)))


@pytest.mark.parametrize("path", [MODEL, CASES / "torch-2.13/lstm_dynamic/scripted.pt"], ids=case_id)
@pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), lambda model: model.to("cpu")]
)
def test_a_model_that_has_run_can_be_copied(path, twin):
    model = qconvert.load(path)
    expected = tensors_in(model(*inputs_of(path)))
    assert all(map(torch.equal, tensors_in(twin(model)(*inputs_of(path))), expected))


def test_a_missing_gpu_and_a_cast_are_refused():
    with pytest.raises(qconvert.QconvertError, match="no GPU"):
        qconvert.load(MODEL, device="cuda:99")
    with pytest.raises(qconvert.QconvertError, match="cannot be cast"):
        qconvert.load(MODEL).half()


def test_the_cache_does_not_grow_with_the_number_of_input_sizes():
    model = qconvert.load(DIGITS / "digits.pt")

    def objects_after(sizes):
        for size in sizes:
            model(torch.zeros(1, 1, 8, size))
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(range(8, 48)) + 200 > objects_after(range(48, 148))


def test_a_machine_without_onednn_has_a_correct_default_backend(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(backends, "is_x86", lambda: True)
    monkeypatch.setattr(backends, "available_isas", tuple)
    with warnings.catch_warnings(action="ignore"):
        model = qconvert.load(MODEL)
    assert "backend=exact" in repr(model)
    assert_recorded_outputs(MODEL, model(*inputs_of(MODEL)))
    with pytest.raises(qconvert.QconvertError, match="oneDNN"):
        qconvert.load(MODEL, backend="fast")


def test_the_catalog_lists_what_the_runtime_has():
    runtime_only = {name for name in ADAPTERS if name.endswith(".old")} | {"method::tolist"}
    assert ADAPTERS.keys() - runtime_only == catalog.ADAPTED, "list the name in model/catalog.py"
    assert QUANTIZED_ADAPTERS.keys() <= catalog.FLOAT
    assert [name for name in catalog.FLOAT if not hasattr(torch.ops.aten, name.removeprefix("aten::"))] in (
        [],
        ["aten::_upsample_lanczos2d_aa"],  # which is newer than the oldest torch that will do
    )


def call(name, *args):
    return Dispatcher(choose_backend(None, ENGINES["x86"], CPU), {}).call(name, *args)


def q(*shape, scale=0.1, dtype=torch.uint8):
    return QTensor(torch.ones(shape, dtype=dtype), scale, 0)


PER_CHANNEL = QTensor(torch.ones(1, 2, 4, 4, dtype=torch.uint8), torch.ones(2), torch.zeros(2), 1)


@pytest.mark.parametrize(
    ("name", "args", "said"),
    [
        ("quantized::cat", ([q(2), q(2, dtype=torch.int8)], 0), "different integer types"),
        ("quantized::cat", ([q(), q()], 0), "zero-dimensional"),
        ("aten::cat", ([PER_CHANNEL, PER_CHANNEL], 0), "per channel"),
        ("aten::max_pool2d", (PER_CHANNEL, [2, 2]), "per channel"),
        ("aten::max_pool2d", (q(1, 2, 3, 3), [5, 5]), "(?i)too small|greater than 0"),
        ("aten::max_pool2d", (q(3, 3), [2, 2]), "rank"),
        ("aten::from_file", ("name",), "not supported"),
    ],
)
def test_what_torch_refuses_is_refused(name, args, said):
    with pytest.raises((qconvert.QconvertError, RuntimeError), match=said):
        call(name, *args)


def test_plain_cat_warns_once_of_unlike_scales_and_takes_the_first():
    with warnings.catch_warnings(record=True, action="default") as caught:
        call("aten::cat", [q(1), q(1, scale=0.10005)], 0)
        assert not caught
        results = [call("aten::cat", [q(1), q(1, scale=0.3)], 0) for _ in range(2)]
    assert len(caught) == 1 and (results[0].scale, results[0].data.tolist()) == (0.1, [1, 3])
