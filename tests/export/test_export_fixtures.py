"""Exports of the recorded cases: what the files hold, and that they compute what their release of torch computed."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import CASES, CONVNET, assert_recorded_outputs, inputs_of
from onnx import TensorProto
from planted_faults import plant
from torch import nn

import qconvert
from qconvert.export.onnx import writer as onnx_writer
from qconvert.export.passes.rewrite import calling

NEWEST = CASES / "torch-2.13"
MLP = NEWEST / "mlp_static/traced.pt"


def run_file(path, inputs):
    if path.suffix == ".pt2":
        return [torch.export.load(path).module()(*inputs).numpy()]
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)})


def nodes_after_optimizing(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def weight_types(path):
    return {each.name: each.data_type for each in onnx.load(path).graph.initializer if each.name.endswith(".weight")}


@pytest.fixture
def export(cli, tmp_path):
    def run(source, suffix, *options, status=0):
        output = tmp_path / f"model{suffix}"
        given = () if "--shape" in options else ("--input", source.parent / "inputs.npz")
        return output, cli("export", source, *given, "-o", output, *options, status=status)

    return run


@pytest.mark.parametrize(
    ("case", "suffix"),
    [
        ("torch-2.13/deconv2d/traced.pt", ".onnx"),
        ("torch-2.13/sparse_static/scripted.pt", ".pt2"),
        ("torch-1.12/mixed_float/mobile.ptl", ".onnx"),
        ("torch-1.12/convnet/frozen.pt", ".pt2"),
        ("torch-1.3/mlp_dynamic/scripted.pt", ".pt2"),
    ],
)
def test_an_export_computes_the_recorded_outputs(export, case, suffix):
    output, _ = export(CASES / case, suffix)
    assert_recorded_outputs(CASES / case, run_file(output, inputs_of(CASES / case)), tolerance=0.05)


def test_the_batch_of_an_lstm_is_found_in_a_file_without_recurrent_cells(export):
    _, finished = export(CASES / "torch-1.4/lstm_dynamic/scripted.pt", ".pt2")
    assert ": 7 x any" in finished.out


def test_a_static_model_is_standard_qdq_that_onnxruntime_fuses(export):
    source = CONVNET / "scripted.pt"
    output, finished = export(source, ".onnx", "--shape", "1x3x18x18")
    assert "input x: any x 3 x 18 x 18" in finished.out
    graph = onnx.load(output).graph
    assert onnx.load(output).ir_version == 9  # which came with opset 20
    assert {node.domain for node in graph.node} == {""}
    layers = ["stem", "depthwise", "grouped", "fc"]
    assert [node.name for node in graph.node if node.op_type in ("Conv", "Gemm")] == layers
    assert weight_types(output).keys() == {f"{layer}.weight" for layer in layers}
    fused = nodes_after_optimizing(output)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"], fused["Conv"]) == (3, 1, 1, 0)
    assert b"/qconvert/" not in output.read_bytes()
    assert_recorded_outputs(source, run_file(output, inputs_of(source)), tolerance=0.05)


@pytest.mark.slow
def test_a_pt2_holds_core_operators_and_loads_without_qconvert(export):
    source = CONVNET / "traced.pt"
    output, _ = export(source, ".pt2", "--shape", "1x3x18x18")
    program = torch.export.load(output)
    operators = [node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert all(each.namespace == "aten" and torch.Tag.core in each.tags for each in operators)
    assert {each.dtype for name, each in program.state_dict.items() if name.endswith("_weight")} == {torch.int8}
    assert b"/qconvert/" not in output.read_bytes()
    script = """
import sys, numpy, torch
sys.modules["qconvert"] = None
(x,) = numpy.load(sys.argv[2]).values()
numpy.save(sys.argv[3], torch.export.load(sys.argv[1]).module()(torch.from_numpy(x)))"""
    result = output.with_name("result.npy")
    command = [sys.executable, "-W", "ignore", "-c", script, output, CONVNET / "inputs.npz", result]
    assert not subprocess.run(command, check=True, capture_output=True).stderr
    assert_recorded_outputs(source, [np.load(result)], tolerance=0.05)


@pytest.mark.parametrize(("case", "suffix"), [("lstm_dynamic", ".onnx"), ("gru_dynamic", ".pt2")])
def test_a_recurrent_model_is_right_at_another_length_and_batch(export, case, suffix):
    source = NEWEST / case / "scripted.pt"
    output, _ = export(source, suffix, "--shape", "3x2:int64", "--dynamic", "tokens:0")
    assert_recorded_outputs(source, run_file(output, inputs_of(source)))
    if suffix == ".onnx":
        loops = [node.attribute for node in onnx.load(output).graph.node if node.op_type == "Scan"]
        bodies = [each.g for attributes in loops for each in attributes if each.name == "body"]
        assert [sum(node.op_type == "MatMulInteger" for node in body.node) for body in bodies] == [1] * 4


@pytest.mark.parametrize(
    ("case", "stored"), [("mlp_dynamic", TensorProto.INT8), ("mlp_fp16", TensorProto.FLOAT16)], ids=str
)
def test_a_dynamic_layer_keeps_its_weights_and_its_arithmetic(export, case, stored):
    source = NEWEST / case / "traced.pt"
    output, finished = export(source, ".onnx")
    assert set(weight_types(output).values()) == {stored} and not finished.err
    assert_recorded_outputs(source, run_file(output, inputs_of(source)), tolerance=1e-4)


def test_a_table_of_four_bits_stays_packed(export):
    source = NEWEST / "embedding_4bit/scripted.pt"
    output, _ = export(source, ".onnx")
    stored = [each for each in onnx.load(output).graph.initializer if each.name.endswith(".weight")]
    packed = [layer.weight.values.shape for layer in qconvert.read(source).layers.values()]
    assert sorted(tuple(each.dims) for each in stored) == sorted(packed)
    assert {each.data_type for each in stored} == {TensorProto.UINT8}
    assert_recorded_outputs(source, run_file(output, inputs_of(source)), tolerance=1e-4)


def test_a_large_model_keeps_its_weights_in_a_second_file(export, monkeypatch, tmp_path):
    monkeypatch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
    output, _ = export(MLP, ".onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_recorded_outputs(MLP, run_file(output, inputs_of(MLP)), tolerance=0.05)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_wrong_export_is_not_written(export, monkeypatch, tmp_path, suffix):
    assert export(MLP, suffix)[0].stat().st_size
    for written in tmp_path.iterdir():
        written.unlink()
    plant(monkeypatch, suffix, {"layer_output": calling(lambda x, *_: x.with_data(x.data.flip(-1)))})
    _, finished = export(MLP, suffix, status=1)
    assert "disagrees" in finished.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "options", "status", "message"),
    [
        (".pb", (), 2, ".onnx or .pt2"),
        (".pt2", ("--weights", "uint8"), 2, "for ONNX"),
        (".pt2", ("--dynamic", "input"), 2, "tokens:1"),
        (".pt2", ("--dynamic", "nothing:0"), 3, "It has input"),
        (".pt2", ("--dynamic", "input:2"), 3, "no axis 2"),
        (".pt2", ("--dynamic", "input:1"), 3, "input:1 cannot vary"),
        (".pt2", ("--shape", "2x5"), 3, "24 features"),
    ],
)
def test_a_wrong_request_is_explained(export, tmp_path, suffix, options, status, message):
    _, finished = export(MLP, suffix, *options, status=status)
    assert message in finished.err and not list(tmp_path.iterdir())


def mixed_float():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5))


@pytest.mark.parametrize(
    ("case", "architecture", "suffix"),
    [
        ("mixed_float", f"{__name__}:mixed_float", ".pt2"),
        pytest.param("convnet", "make_cases:ConvNet", ".onnx", marks=pytest.mark.old_kernels),
    ],
)
def test_a_state_dict_is_exported_with_its_architecture(export, case, architecture, suffix):
    source = NEWEST / case / "state_dict.pt"
    output, _ = export(source, suffix, "--model", architecture)
    assert_recorded_outputs(source, run_file(output, inputs_of(source)), tolerance=0.05)
