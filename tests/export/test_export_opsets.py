"""Exports for older opsets. A rewritten node is compared with the original in onnxruntime, and a model with torch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from cases import ROOT
from exports import exported
from onnx import helper, numpy_helper
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn import functional

from qconvert.errors import Unsupported
from qconvert.export.onnx.opsets import in_opset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
DIGITS = ROOT / "fixtures/digits"
IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9}
RANDOM = np.random.default_rng(0)
X, VOLUME = (RANDOM.normal(0, 2, shape).astype(np.float32) for shape in [(2, 3, 5, 7), (2, 3, 4, 4, 4)])
GRID = RANDOM.uniform(-1, 1, (2, 4, 4, 2)).astype(np.float32)
BYTES, EMPTY = np.arange(256, dtype=np.uint8), np.zeros((2, 0, 6), np.float32)
BOXES = X, np.array([[0.5, 1, 4, 3.5], [2, 2, 2.2, 2.4]], np.float32), [0, 1]
SCATTERED = X[0, 0, 0], [1, 1, 4], X[0, 0, 1, :3]


def case(lowest, op_type, *operands, outputs=1, **attributes):
    """Arrays are inputs of any size. Lists and NumPy's scalars are constants."""
    return pytest.param(lowest, op_type, operands, outputs, attributes, id=op_type)


NODES = [
    case(13, "Add", BYTES, BYTES),
    case(13, "Sub", BYTES.view(np.int8), np.int8(100)),
    case(13, "Mul", BYTES, BYTES),
    case(13, "Div", BYTES.view(np.int8), np.int8(-7)),
    case(13, "Max", BYTES, np.uint8(100)),
    case(13, "Min", BYTES, np.uint8(100)),
    case(13, "Max", BYTES, BYTES[::-1]),
    case(13, "Relu", BYTES.view(np.int8)),
    case(13, "BitwiseXor", BYTES, np.uint8(128)),
    case(13, "AveragePool", X, kernel_shape=[2, 2], dilations=[1, 1]),
    case(13, "BatchNormalization", X, *np.abs(X[0, :, 0, :4].T), training_mode=0),
    case(13, "CastLike", X, BYTES.astype(np.int32)),
    case(13, "Gelu", X),
    case(13, "Gelu", X, approximate="tanh"),
    case(13, "HardSwish", X),
    case(13, "Mish", X),
    case(13, "LayerNormalization", X, X[0, 0, 0]),
    case(13, "LayerNormalization", X, X[0, 0], X[1, 1], axis=2, epsilon=0.5, outputs=3),
    case(13, "LayerNormalization", (X * 300).astype(np.float16), np.ones(7, np.float16)),
    case(13, "Pad", X, [0, 0, 2, 0, 0, 1, 1, 0], mode="wrap"),
    case(13, "ReduceMean", X, [1, -1], keepdims=0),
    case(13, "ReduceL2", X),
    case(13, "ReduceMax", X > 3, [2]),
    case(13, "Reshape", X, np.array([6, 35]), allowzero=1),
    case(13, "Reshape", X, np.array([0, -1])),
    case(13, "Reshape", EMPTY, np.array([3, 4, 0]), allowzero=1),
    case(13, "Reshape", EMPTY, [0, 12], allowzero=1),
    case(13, "Resize", X, None, None, [2, 3, 8, 9], mode="linear", antialias=0),
    case(13, "Shape", X, start=1, end=-1),
    case(13, "Shape", X, start=-2),
    case(13, "Split", X, axis=-1, num_outputs=3, outputs=3),
    case(13, "Split", X.tolist(), axis=2, num_outputs=2, outputs=2),
    case(13, "Trilu", X),
    case(13, "Trilu", X > 0, np.int64(-1), upper=0),
    case(13, "Trilu", X, np.array(2)),
    case(13, "RoiAlign", *BOXES, coordinate_transformation_mode="output_half_pixel"),
    case(14, "Reshape", EMPTY, [0, 5, 0], allowzero=1),
    case(14, "CumSum", X.astype(np.float16), np.int64(1)),
    case(16, "RoiAlign", *BOXES),
    case(16, "RoiAlign", *BOXES, coordinate_transformation_mode="half_pixel"),
    case(16, "GridSample", X, GRID),
    case(16, "GridSample", X, GRID, mode="cubic"),
    case(16, "ScatterElements", *SCATTERED, reduction="add"),
    case(17, "DFT", X[..., :1]),
    case(17, "DFT", X[..., :2], None, np.int64(1)),
    case(18, "BitwiseXor", BYTES, np.uint8(3)),
    case(18, "Pad", X, [1, 2], None, [2]),
    case(18, "ReduceMean", X, np.array([1])),
    case(18, "Resize", X, None, None, [2, 3, 2, 3], mode="linear", antialias=1),
    case(18, "ScatterElements", *SCATTERED, reduction="max"),
    case(19, "AveragePool", X, kernel_shape=[2, 2], dilations=[2, 1]),
    case(19, "Resize", X, None, None, [2, 3, 8, 9], coordinate_transformation_mode="half_pixel_symmetric"),
    case(20, "GridSample", VOLUME, np.moveaxis(VOLUME, 1, -1)),
]


def model_of(op_type, operands, outputs, attributes):
    names = [f"x{place}" if x is not None else "" for place, x in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    feeds = {name: np.array(x, order="C") for name, x in named.items() if isinstance(x, np.ndarray)}
    constants = [numpy_helper.from_array(np.array(x), name) for name, x in named.items() if name not in ("", *feeds)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feeds.items()
    ]
    node = helper.make_node(op_type, names, [f"y{place}" for place in range(outputs)], **attributes)
    graph = helper.make_graph([node], "g", inputs, map(helper.make_empty_tensor_value_info, node.output), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), feeds


def results(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def checked_file(path, opset):
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    assert model.ir_version == IR_VERSIONS[opset]
    return model


@pytest.mark.parametrize("lowest, op_type, operands, outputs, attributes", NODES)
def test_a_node_keeps_its_meaning_or_is_refused(lowest, op_type, operands, outputs, attributes):
    model, feeds = model_of(op_type, operands, outputs, attributes)
    expected = results(model, feeds)
    for opset in range(13, lowest):
        with pytest.raises(Unsupported, match=rf"needs {op_type}\b.*opset {opset} lacks.*--opset {lowest}\."):
            in_opset(ir.from_proto(model), opset)
    for opset in range(lowest, 21):
        rewritten = ir.to_proto(in_opset(ir.from_proto(model), opset))
        assert rewritten.opset_import[0].version == opset
        for got, wanted in zip(results(rewritten, feeds), expected, strict=True):
            torch.testing.assert_close(torch.from_numpy(got), torch.from_numpy(wanted))


def test_a_relu_of_bytes_is_a_clip_which_an_older_onnxruntime_has():
    model, _ = model_of("Max", [BYTES, np.uint8(100)], 1, {})
    assert [node.op_type for node in in_opset(ir.from_proto(model), None).graph] == ["Clip"]


@pytest.mark.parametrize(
    "opset, options",
    [(13, []), (13, ["--weights", "float"]), (13, ["--target", "tensorrt"]), (17, ["--weights", "int8"])],
)
def test_each_form_of_a_convolutional_network_keeps_its_answers(opset, options, cli, tmp_path):
    images, output = np.load(DIGITS / "images.npz")["images"], tmp_path / "m.onnx"
    np.savez(tmp_path / "x.npz", images[:8])
    cli("export", DIGITS / "digits.pt", "--input", tmp_path / "x.npz", "--opset", opset, "-o", output, *options)
    model = checked_file(output, opset)
    (logits,) = results(model, {model.graph.input[0].name: images})
    (recorded,) = np.load(DIGITS / "logits.npz").values()
    assert (logits.argmax(1) == recorded.argmax(1)).mean() > 0.99


def test_biases_are_stored_as_the_integers_that_onnxruntime_would_make_of_them(cli, tmp_path):
    feeds = {"images": np.load(DIGITS / "images.npz")["images"]}
    for opset in 19, 20:
        cli("export", DIGITS / "digits.pt", "--shape", "2x1x8x8", "--opset", opset, "-o", tmp_path / f"{opset}.onnx")
    old, new = (checked_file(tmp_path / f"{opset}.onnx", opset) for opset in (19, 20))
    sources = {node.output[0]: node.op_type for node in old.graph.node}
    biases = [sources.get(node.input[2]) for node in old.graph.node if node.op_type in ("Conv", "Gemm")]
    assert biases == ["DequantizeLinear"] * 4
    assert np.array_equal(results(old, feeds), results(new, feeds))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.project = nn.LSTM(8, 8, batch_first=True), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.project(self.norm(self.rnn(x)[0])).chunk(3, -1)
        y = functional.gelu((q @ k.transpose(1, 2)).tril().softmax(-1) @ v)
        return y.mean(1) if x.sum() > 0 else y.amax(1)


@pytest.mark.old_kernels
def test_attention_a_scan_and_both_sides_of_a_branch_are_written_for_opset_13(tmp_path):
    model, path = quantize_dynamic(Sequence().eval()), tmp_path / "m.onnx"
    _, run = exported(torch.jit.script(model), path, [torch.randn(2, 4, 8)], dynamic=[("x", 1)], opset=13)
    assert {"If", "Scan"} <= {node.op_type for node in checked_file(path, 13).graph.node}
    for x in torch.rand(3, 6, 8), -torch.rand(1, 5, 8):
        torch.testing.assert_close(run(x)[0], model(x), atol=1e-4, rtol=0)


@pytest.mark.old_kernels
def test_a_window_that_torch_drops_is_dropped_by_the_standard_too(tmp_path):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.MaxPool2d((2, 3), 2, 1, ceil_mode=True)), torch.randn(2, 3, 9, 6)
    _, run = exported(torch.jit.script(model := quantize_dynamic(model)), path := tmp_path / "m.onnx", [x], opset=13)
    checked_file(path, 13)
    torch.testing.assert_close(run(x)[0], model(x))


class Warp(nn.Module):
    def forward(self, x):
        return functional.grid_sample(x, x[..., :2].tanh(), align_corners=False)


@pytest.mark.old_kernels
def test_a_refusal_names_the_operator_its_layer_and_the_opset_that_then_works(cli, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Warp()))
    torch.jit.script(quantize_dynamic(model)).save(source := tmp_path / "m.pt")
    command = "export", source, "--shape", "2x3x4x4", "-o", tmp_path / "m.onnx", "--opset"
    assert cli(*command, 13, status=3).err.endswith(
        "m.pt: layer 1.0: it needs GridSample, which opset 13 lacks. The lowest that would do is --opset 16.\n"
    )
    assert list(tmp_path.iterdir()) == [source]
    cli(*command, 16)
    checked_file(tmp_path / "m.onnx", 16)
