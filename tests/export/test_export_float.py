"""`--weights float`: no 8-bit tensor, and the model's results but for rounding."""

import onnx
import pytest
import torch
from cases import CASES, assert_recorded_outputs, inputs_of
from exports import assert_each_close, exported, runner
from onnx import TensorProto
from torch import nn
from torch.ao.nn.quantized import dynamic as nnqd
from torch.nn import functional

from qconvert.errors import Unsupported

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::DeprecationWarning", "ignore:The current implementation of the Dynamic"
)
OLD = torch.ops.quantized
STEP = 0.03


def assert_has_no_bytes(path):
    if path.suffix == ".pt2":
        values = [node.meta.get("val") for node in torch.export.load(path).graph.nodes]
        assert not {getattr(each, "dtype", None) for each in values} & {torch.int8, torch.uint8}
        return
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {each.data_type for each in graph.initializer} | {x.type.tensor_type.elem_type for x in graph.value_info}
    assert not types & {TensorProto.INT8, TensorProto.UINT8}
    assert not [node for node in graph.node if "uantize" in node.op_type or node.op_type == "Round"]


@pytest.mark.parametrize(
    ("case", "suffix", "options"),
    [
        pytest.param(
            "convnet/state_dict.pt", ".onnx", ("--model", "make_cases:ConvNet"), marks=pytest.mark.old_kernels
        ),
        ("embedding_4bit/scripted.pt", ".pt2", ()),
        ("mlp_fp16/scripted.pt", ".onnx", ()),
    ],
)
def test_a_float_export_computes_the_recorded_outputs(cli, tmp_path, case, suffix, options):
    source, output = CASES / "torch-2.13" / case, tmp_path / f"model{suffix}"
    cli("export", source, "--input", source.with_name("inputs.npz"), "--weights", "float", "-o", output, *options)
    assert_has_no_bytes(output)
    assert_recorded_outputs(source, runner(output)(*inputs_of(source)), tolerance=0.05)


def quantize(x, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, STEP, 120 if dtype == torch.quint8 else 3, dtype)


# Each of these reaches for a quantized tensor's integers, or hides a clamp in its qparams.
OPERATORS = {
    "saturation": lambda x: quantize(x * 9),
    "a ReLU in the zero point": lambda x: OLD.add(quantize(x), quantize(x.flip(1)), STEP, 0),
    "a fused ReLU": lambda x: OLD.add_relu(quantize(x), quantize(x.flip(1)), STEP, 50),
    "hardtanh": lambda x: functional.hardtanh(quantize(x), -0.5, 1),
    "pad": lambda x: functional.pad(quantize(x).transpose(2, 3), (1, 2), value=0.7),
    "masked_fill": lambda x: quantize(x).masked_fill(x > 1, -2.0),
    "fill_": lambda x: quantize(x).fill_(1.5),
    "int8 nearest": lambda x: functional.interpolate(quantize(x, torch.qint8), scale_factor=2.0),
    "int8 sigmoid": lambda x: quantize(x, torch.qint8).flatten(1).sigmoid(),
    "dilated pooling": lambda x: functional.max_pool2d(quantize(x), 2, 2, 1, 2, True),
    "in place": lambda x: quantize(x).relu_(),
}


class Operators(nn.Module):
    def __init__(self):
        super().__init__()
        self.row = quantize(torch.linspace(-2, 2, 5))
        self.conv = nnqd.Conv2d(2, 2, 1)  # it clamps its result to the range of its input
        self.conv.set_weight_bias(
            torch.quantize_per_tensor(torch.eye(2).view(2, 2, 1, 1) * 2, 0.02, 0, torch.qint8), None
        )

    def forward(self, x):
        return *(operator(x) for operator in OPERATORS.values()), self.conv(x / 4), self.row.expand_as(x)


@pytest.mark.old_kernels
@pytest.mark.parametrize("options", [{"weights": "float"}, {"target": "tensorrt"}], ids=["float", "tensorrt"])
@pytest.mark.slow
def test_real_values_take_the_place_of_the_integers(tmp_path, options):
    model, (example, x), path = Operators(), torch.randn(2, 2, 2, 4, 5), tmp_path / "model.onnx"
    _, run = exported(torch.jit.trace(model, example), path, [example], **options)
    assert_each_close([*OPERATORS, "conv", "constant"], run(x), model(x), STEP * (1.5 if "weights" in options else 3))
    if "weights" in options:
        assert_has_no_bytes(path)


class ReadsScales(nn.Module):
    def forward(self, x):
        y = torch.quantize_per_channel(x, torch.tensor([0.01, 0.02]), torch.tensor([120, 130]), 1, torch.quint8)
        constant = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8).int_repr().add_(1)
        return y.dequantize() / y.q_per_channel_scales().float() + y.q_per_channel_zero_points() + constant


@pytest.mark.old_kernels
def test_the_qparams_of_each_channel_can_be_read(tmp_path):
    model, (example, x) = ReadsScales(), torch.rand(2, 3, 2)
    _, run = exported(torch.jit.script(model), tmp_path / "model.pt2", [example], weights="float")
    torch.testing.assert_close(run(x)[0], model(x), atol=0.501, rtol=0)


class ReadsIntegers(nn.Module):
    def forward(self, x):
        return torch.quantize_per_tensor(x, 0.1, 9, torch.quint8).int_repr() % 2


@pytest.mark.old_kernels
def test_a_model_that_reads_its_integers_is_refused(tmp_path):
    with pytest.raises(Unsupported, match="reads the integers"):
        exported(torch.jit.script(ReadsIntegers()), tmp_path / "model.pt2", [torch.randn(2, 9)], weights="float")
