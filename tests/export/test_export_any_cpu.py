"""The default ONNX file is right where onnxruntime's int8 products saturate, and keeps its int8 kernels elsewhere."""

import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from cases import CASES
from onnx import TensorProto
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd

import qconvert
from qconvert.export.exporter import export
from qconvert.export.onnx import writer as onnx_writer
from qconvert.frontends import compile_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
X = torch.linspace(150, 255, 2 * 16 * 9).round().view(2, 16, 3, 3)
FUSED = {"QLinearConv": 4, "QGemm": 1, "MatMulInteger": 3}


def large_weight(*shape):
    return torch.quantize_per_tensor(torch.randint(100, 128, shape) / 1024, 1 / 1024, 0, torch.qint8)


def static(layer):
    layer.set_weight_bias(large_weight(*layer.weight().shape), None)
    layer.scale, layer.zero_point = 4.0, 0
    return layer


class EveryKind(nn.Module):
    """Large inputs and weights, in a shared, a depthwise, a float and a dynamic layer, a Scan and an If."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = static(nnq.Conv2d(16, 16, 1)), static(nnq.Linear(16, 4))
        self.depthwise, self.grouped = static(nnq.Conv2d(16, 16, 3, groups=16)), static(nnq.Conv2d(16, 4, 1, groups=2))
        self.float_conv, self.dynamic = nn.Conv2d(16, 4, 1), nnqd.Linear(16, 4)
        self.dynamic.set_weight_bias(large_weight(4, 16), None)
        nn.init.uniform_(self.float_conv.weight, 0.1, 0.125)
        cell = nn.LSTM(16, 16)
        for parameter in cell.parameters():
            nn.init.uniform_(parameter, 0.04, 0.05)
        self.lstm = torch.ao.quantization.quantize_dynamic(nn.Sequential(cell))[0]

    def forward(self, x):
        image, rows = torch.quantize_per_tensor(x, 1.0, 0, torch.quint8), x[:, :, 0, 0]
        results = [
            self.conv(self.conv(image)[:, :, 1:]),
            self.depthwise(image),
            self.grouped(image),
            self.fc(image[:, :, 0, 0]),
            torch.quantize_per_tensor(self.float_conv(image.dequantize()), 2.0, 0, torch.quint8),
            self.lstm(x.flatten(2).permute(2, 0, 1) / 255)[0],
        ]
        return [each.dequantize() for each in results] + [self.dynamic(rows) if x.min() > 0 else rows[:, :4]]


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """The file, with its weights beside it, and stock torch's outputs. Only qnnpack gives dynamic layers all 8 bits."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
        patch.setattr(torch.backends.quantized, "engine", "qnnpack")
        model, path = EveryKind(), tmp_path_factory.mktemp("any_cpu") / "model.onnx"
        torch.jit.script(model).save(source := path.with_name("source.pt"))
        export(compile_model(qconvert.read(source), engine="qnnpack"), path, [X])
        return path, [each.detach().numpy() for each in model(X)]


def assert_right(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0.025)


def optimized(path):
    """Its outputs, and the nodes and weights that onnxruntime is left with."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    outputs = onnxruntime.InferenceSession(path, options).run(None, {"x": X.numpy()})
    return outputs, list(ir.load(options.optimized_model_filepath).graph.all_nodes())


@pytest.mark.old_kernels
@pytest.mark.parametrize("is_exact", [True, False], ids=["this CPU", "as if it saturated"])
def test_either_side_is_folded_into_integer_kernels(every_kind, is_exact):
    path, expected = every_kind
    model = ir.load(path)
    if not is_exact:
        model.graph.initializers["probe.exact_sum"].const_value = ir.tensor(np.array(-1, np.int32))
    ir.save(model, copy := path.with_name("copy.onnx"))
    outputs, nodes = optimized(copy)
    assert_right(outputs, expected)
    counts = Counter(node.op_type.removesuffix("ToFloat") for node in nodes)
    assert {name: counts[name] for name in (*FUSED, "If", "Conv", "BitwiseXor")} == FUSED | {
        "If": 1,  # the model's own
        "Conv": 1,
        "BitwiseXor": 0,
    }


@pytest.mark.old_kernels
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind's virtual CPU has AVX2 and no VNNI")
def test_it_is_right_without_vnni(every_kind, tmp_path):
    path, expected = every_kind
    script = """
import sys, numpy, onnxruntime
numpy.savez("y.npz", *onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": numpy.load("x.npy")}))"""
    np.save(tmp_path / "x.npy", X.numpy())
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script, path], check=True, cwd=tmp_path)
    assert_right(np.load(tmp_path / "y.npz").values(), expected)


@pytest.mark.parametrize(
    ("case", "weights", "stored", "has_choice"),
    [
        ("mlp_static", None, TensorProto.INT8, True),
        ("mlp_static", "int8", TensorProto.INT8, False),
        ("mlp_static", "uint8", TensorProto.UINT8, False),
        ("lstm_dynamic", None, TensorProto.INT8, False),  # reduce_range leaves room for any sum
    ],
)
def test_only_a_default_file_that_can_saturate_has_the_choice(cli, tmp_path, case, weights, stored, has_choice):
    source, output = CASES / "torch-2.13" / case / "scripted.pt", tmp_path / "model.onnx"
    options = ("--weights", weights) if weights else ()
    finished = cli("export", source, "--input", source.with_name("inputs.npz"), "-o", output, *options)
    assert ("without VNNI" in finished.err) == (weights == "int8")
    assert any(node.op_type == "If" for node in ir.load(output).graph.all_nodes()) == has_choice
    types = {each.data_type for each in onnx.load(output).graph.initializer if each.name.endswith(".weight")}
    assert types - {TensorProto.FLOAT} == {stored}
