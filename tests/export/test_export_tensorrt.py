"""`--target tensorrt`: the form that TensorRT documents, run in onnxruntime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from cases import CASES, assert_recorded_outputs, inputs_of
from exports import exported, runner
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.nn import functional

from qconvert.errors import Unsupported
from qconvert.export.onnx.tensorrt import rules as tensorrt_rules
from qconvert.export.onnx.tensorrt import symmetric

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def assert_is_symmetric_int8(path):
    graph = onnx.load(path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zero_points = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zero_points and all(each.dtype == np.int8 and not each.any() for each in zero_points)
    assert not any(each.dtype == np.uint8 for each in constants.values())
    producers = {node.output[0]: node.op_type for node in graph.node}
    for node in (node for node in graph.node if node.op_type in ("Conv", "Gemm")):
        assert [producers[name] for name in node.input[:2]] == ["DequantizeLinear"] * 2
        assert all(constants[name].dtype == np.float32 for name in node.input[2:])


@pytest.mark.parametrize(
    ("case", "notes"),
    [
        (
            "convnet_asymmetric",
            ["changed weights coarser steps", "reduce_range", "move the outputs by", "not in TensorRT"],
        ),
        ("embedding_4bit", ["2 of 2 weights are used in float"]),
        ("mlp_dynamic", ["2 of 2 weights are used in float"]),
    ],
)
def test_the_file_is_symmetric_int8_and_computes_the_recorded_outputs(cli, tmp_path, case, notes):
    source, output = CASES / "torch-2.13" / case / "scripted.pt", tmp_path / "model.onnx"
    finished = cli("export", source, "--input", source.with_name("inputs.npz"), "--target", "tensorrt", "-o", output)
    assert all(note in finished.out for note in notes), finished.out
    assert_is_symmetric_int8(output)
    assert_recorded_outputs(source, runner(output)(*inputs_of(source)), tolerance=0.05)


@pytest.mark.old_kernels
@pytest.mark.parametrize(("top", "reach", "within"), [(255, 0.4, 3.1), (127, 1, 0.01)], ids=["full", "reduced"])
def test_the_calibrated_range_is_not_clipped(tmp_path, top, reach, within):
    """A weak example keeps to the lower 128 codes of a full range too. Only a reduced range keeps its own steps."""
    layer, step = nnq.Linear(1, 1), 0.1
    layer.set_weight_bias(torch.quantize_per_tensor(torch.ones(1, 1), 1.0, 0, torch.qint8), None)
    layer.scale, layer.zero_point = step, 0  # which is a ReLU
    model = nn.Sequential(nnq.Quantize(step, 40, torch.quint8), layer, nnq.DeQuantize())
    x = (torch.arange(top + 1.0)[:, None] - 40) * step
    done, run = exported(torch.jit.trace(model, x), tmp_path / "model.onnx", [x * reach], target="tensorrt")
    assert any("reduce_range" in note for note in done.notes) == (top == 127)
    torch.testing.assert_close(run(x)[0], x.relu(), atol=step * within, rtol=0)


class Cubic(nn.Module):
    def forward(self, x):
        return functional.interpolate(x, scale_factor=2.0, mode="bicubic")


@pytest.mark.old_kernels
def test_an_operator_that_tensorrt_lacks_is_named(tmp_path):
    x = torch.randn(2, 1, 4, 4)
    with pytest.raises(Unsupported, match="TensorRT does not support Resize in cubic mode"):
        exported(torch.jit.trace(Cubic(), x), tmp_path / "model.onnx", [x], target="tensorrt")


@pytest.mark.parametrize(
    ("user", "scale", "zero_point", "axis", "fault"),
    [
        ("Conv", [1, 2], np.zeros(2, np.int8), 0, None),
        ("Conv", [1, 2], np.zeros(2, np.uint8), 0, "zero point"),
        ("Conv", [1, 2], np.ones(2, np.int8), 0, "zero point"),
        ("Conv", [1, 0], np.zeros(2, np.int8), 0, "not positive"),
        ("Conv", [1, 2], np.zeros(2, np.int8), 1, "axis"),
        ("ConvTranspose", [1, 2], np.zeros(2, np.int8), 1, "axis"),
    ],
)
def test_each_rule_of_quantization_is_checked(user, scale, zero_point, axis, fault):
    graph = one_layer(user, scale, zero_point, axis)
    assert [fault in each for each in tensorrt_rules.quantization_faults(graph)] == [True] * bool(fault)


def test_a_transposed_convolution_gets_one_scale():
    graph = one_layer("ConvTranspose", [1, 2], np.zeros(2, np.int8), 1)
    assert symmetric.move_weights(graph) == [2] and not list(tensorrt_rules.quantization_faults(graph))
    values, scale, _ = map(symmetric.constant, graph[0].inputs)
    assert (values * scale).tolist() == [[[10], [20]]] * 2


def one_layer(user, scale, zero_point, axis):
    arrays = {"weight": np.full((2, 2, 1), 10, np.int8), "scale": np.float32(scale), "zero_point": zero_point}
    constants, x = [ir.val(name, const_value=ir.tensor(array)) for name, array in arrays.items()], ir.val("x")
    weight = ir.node("DequantizeLinear", constants, {"axis": axis})
    layer = ir.node(user, [x, *weight.outputs])
    return ir.Graph([x], layer.outputs, nodes=[weight, layer], initializers=constants)
