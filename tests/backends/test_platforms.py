"""Other processors, torch's global engine, and forked processes."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from cases import CONVNET, assert_recorded_outputs, inputs_of
from draws import Draw, call_ours, call_stock

import qconvert
from qconvert.backends.stock.engines import stock_engines

MODEL = CONVNET / "scripted.pt"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.old_kernels
def test_only_qnnpack_is_used_on_arm(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert stock_engines() == ["qnnpack"]
    assert_recorded_outputs(MODEL, qconvert.load(MODEL, backend="legacy")(*inputs_of(MODEL)), tolerance=0.05)


@pytest.mark.old_kernels
def test_legacy_runs_where_torch_starts_without_an_engine(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_qengine", lambda: 0)  # "none", which torch refuses to set
    assert_recorded_outputs(MODEL, qconvert.load(MODEL, backend="legacy", engine="qnnpack")(*inputs_of(MODEL)), 0.05)


@pytest.mark.old_kernels
@pytest.mark.parametrize(("ours", "torchs"), [("qnnpack", "fbgemm"), ("fbgemm", "qnnpack")])
def test_legacy_follows_its_own_engine_and_leaves_torchs_as_it_was(ours, torchs):
    d = Draw(0)
    x, y = (d.q(2, 32, 20, 20, qparams=(0.05, 101)) for _ in range(2))
    calls = {
        "quantized::add": [x, y, 0.1, 125],
        "aten::adaptive_avg_pool2d": [x, [10, 10]],
        "aten::max_pool2d": [x, [3, 3], [1, 1], [1, 1], [2, 2]],
    }
    for name, arguments in calls.items():
        torch.backends.quantized.engine = "fbgemm" if "max" in name else ours  # qnnpack gets dilation wrong
        expected = call_stock(name, arguments)[0].int_repr()
        torch.backends.quantized.engine = torchs
        assert torch.equal(call_ours(name, arguments, "legacy", ours)[0].data, expected), name
        assert torch.backends.quantized.engine == torchs


FORKING = """
import multiprocessing, sys, threading, torch, qconvert
torch.set_num_threads(2)
model = qconvert.load(sys.argv[1])

def call(size):
    return model(torch.ones(8, 3, size, size)).tolist()

def hold_the_lock():
    with model._compiled._lock:
        held.set()
        forked.wait()

call(64)
held, forked = threading.Event(), threading.Event()
threading.Thread(target=hold_the_lock).start()
held.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    forked.set()
    assert pool.map_async(call, [64, 32]).get(60) == [call(64), call(32)]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_model_runs_after_a_fork_during_another_threads_call():
    subprocess.run([sys.executable, "-c", FORKING, MODEL], check=True, timeout=120)
