"""What `bench` reports. How long anything takes is never asserted."""

import json
import sys
from importlib.util import find_spec
from itertools import islice, product

import pytest
import torch
from cases import CONVNET, assert_recorded_outputs, inputs_of
from torch import nn
from torch.ao import quantization
from torch.utils.flop_counter import FlopCounterMode

from qconvert import read
from qconvert.bench import exported
from qconvert.bench.half import in_float16
from qconvert.bench.requests import drawn_requests
from qconvert.frontends import compile_model
from qconvert.runtime import CompiledModel

MODEL, INPUT = CONVNET / "scripted.pt", CONVNET / "inputs.npz"


@pytest.mark.old_kernels
def test_every_baseline_computes_the_same_and_ratios_refer_to_the_fastest_peer(cli):
    engine = torch.backends.quantized.engine
    report = json.loads(cli("bench", MODEL, "--input", INPUT, "--seconds", 0, "--json", "--layers").out)
    timings = {each["name"]: each for each in report["timings"]}
    assert {"exact", "legacy", "torch-qnnpack", "onnxruntime"} <= timings.keys()
    assert [each["skipped"] for each in timings.values()] == [None] * len(timings)
    assert all(each["worst_error"] < 0.05 for each in timings.values())
    peers = [each["ratio"] for name, each in timings.items() if name.startswith(("torch-", "onnx", "openvino"))]
    assert min(peers) == timings[report["baseline"]]["ratio"] == 1
    assert {each["layer"] for each in report["layers"]} >= set(read(MODEL).layers)
    assert torch.backends.quantized.engine == engine


def test_openvino_runs_the_export_and_is_kept_from_sending_usage_events(cli):
    if not find_spec("openvino"):
        pytest.skip("needs OpenVINO")
    report = json.loads(cli("bench", MODEL, "--input", INPUT, "--seconds", 0, "--json", "--only", "openvino").out)
    assert report["baseline"] == "openvino" and report["timings"][1]["worst_error"] < 0.05
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.old_kernels
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_multiply_adds_are_those_that_torch_counts_in_the_float_model(cli, tmp_path):
    layers = [nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.ConvTranspose2d(6, 5, 2, stride=2), nn.Linear(8, 3)]
    float_model, x = nn.Sequential(*layers), torch.rand(2, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        float_model(x)
    torch.backends.quantized.engine = "qnnpack"
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(x)
    torch.jit.script(quantization.convert(model)).save(path := tmp_path / "model.pt")
    options = ["--shape", "2x4x9x9", "--seconds", 0, "--only", "exact", "--json", "--layers"]
    report = json.loads(cli("bench", path, *options).out)
    counted = {each["layer"]: each for each in report["layers"] if each["multiply_adds"]}
    flops = counter.get_flop_counts()
    assert {name: 2 * each["multiply_adds"] for name, each in counted.items()} == {
        str(index + 1): sum(flops[f"Sequential.{index}"].values()) for index in range(3)
    }
    if peak := report["int8_peak"]:
        for each in counted.values():
            assert each["share_of_peak"] == pytest.approx(1000 * each["multiply_adds"] / each["milliseconds"] / peak)


def test_layers_are_the_fused_steps_of_the_native_program(cli):
    def steps(backend):
        options = ["--input", INPUT, "--seconds", 0, "--backend", backend, "--only", backend, "--json", "--layers"]
        return json.loads(cli("bench", MODEL, *options).out)["layers"]

    fused, alone = steps("native"), steps("exact")
    assert "static+add" in {each["operator"] for each in fused} - {each["operator"] for each in alone}
    counts = [{each["layer"]: each["multiply_adds"] for each in x if each["multiply_adds"]} for x in (fused, alone)]
    assert counts[0] == counts[1] and counts[0].keys() == read(MODEL).layers.keys()
    assert all(each["milliseconds"] > 0 for each in fused if each["multiply_adds"])


@pytest.mark.old_kernels
def test_layers_of_a_call_that_has_no_graph(cli, tmp_path):
    class Positives(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return y[y > 0]

    model = torch.ao.quantization.quantize_dynamic(Positives(nn.Linear(8, 4)))
    torch.jit.trace(model, torch.ones(2, 8)).save(path := tmp_path / "positives.pt")
    options = ["--shape", "2x8", "--seconds", 0, "--only", "exact", "--json", "--layers"]
    layers = json.loads(cli("bench", path, *options).out)["layers"]
    assert [each["multiply_adds"] for each in layers if each["multiply_adds"]] == [2 * 8 * 4]


def test_only_chooses_baselines(cli):
    shape = "x".join(map(str, inputs_of(MODEL)[0].shape))
    table = cli("bench", MODEL, "--shape", shape, "--seconds", 0, "--backend", "exact", "--only", "exact").out
    assert [line.split()[0] for line in table.splitlines()] == ["Runs", "exact"]
    assert "--only takes" in cli("bench", MODEL, "--shape", shape, "--only", "nothing", status=2).err


def test_inputs_with_the_same_range_get_the_same_size():
    shapes = [((2, range(5, 9)), "int64"), ((2, range(5, 9)), "bool"), ((range(5, 9), 3), "float32")]
    drawn = [[x.shape for x in request.values()] for request in islice(drawn_requests(shapes), 100)]
    assert all(ids == mask for ids, mask, _ in drawn)
    assert {(ids[1], other[0]) for ids, _, other in drawn} == set(product(range(5, 9), repeat=2))


@pytest.mark.old_kernels
def test_on_changing_shapes_every_contender_gets_the_same_calls(cli, monkeypatch):
    batches, call, export = [], CompiledModel.call, exported.export

    def export_unrecorded(*args, **kwargs):
        """Export calls the model at sizes of its own choice, which are not timed."""
        with monkeypatch.context() as patch:
            patch.setattr(CompiledModel, "call", call)
            return export(*args, **kwargs)

    monkeypatch.setattr(CompiledModel, "call", lambda *args: batches.append(len(args[2][0])) or call(*args))
    monkeypatch.setattr(exported, "export", export_unrecorded)
    shape = "x".join(["1..6", *map(str, inputs_of(MODEL)[0].shape[1:])])
    options = ["--shape", shape, "--seconds", 0, "--only", "torch-qnnpack", "--only", "onnxruntime"]
    report = json.loads(cli("bench", MODEL, *options, "--json").out)
    assert report["changing_shapes"] and set(batches) == set(range(1, 7))
    assert [(each["skipped"], each["calls"]) for each in report["timings"]] == [(None, 50)] * 3
    baseline = next(each for each in report["timings"] if each["name"] == report["baseline"])
    for each in report["timings"]:
        assert each["ratio"] == pytest.approx(each["total_milliseconds"] / baseline["total_milliseconds"])
        assert each["p99_ratio"] == pytest.approx(each["p99_milliseconds"] / baseline["p99_milliseconds"])
    assert "Total ms of 50 calls" in cli("bench", MODEL, "--shape", shape, "--seconds", 0, "--only", "exact").out


def test_a_range_is_only_for_bench_and_must_rise(cli):
    assert "smaller first" in cli("bench", MODEL, "--shape", "9..2x3", status=2).err
    assert "write it as" in cli("verify", MODEL, "--shape", "2..9x3", status=2).err


def test_a_wrong_input_is_an_error_and_not_a_skipped_baseline(cli):
    assert "layer" in cli("bench", MODEL, "--shape", "1x77x8x8", status=3).err


def test_the_float16_peer_is_the_same_model():
    once = in_float16(compile_model(read(MODEL), backend="exact"), "forward", inputs_of(MODEL), {})
    assert_recorded_outputs(MODEL, once(), tolerance=0.1)  # it rounds no activation
