"""LiteRT exports, against stock torch and against the outputs that old releases recorded."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import CASES, CONVNET, assert_recorded_outputs, inputs_of
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd
from torch.nn import functional
from wide_integers import INT64_OPERATORS, LARGE_INTEGERS

from qconvert.errors import BadFile, BadInput
from qconvert.export.litert.runner import LiteRtFile
from qconvert.script.values import leaves

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
OLD = torch.ops.quantized
STEP = 0.03
RESOLVERS = litert.OpResolverType.AUTO, litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


@pytest.fixture
def export(cli, tmp_path):
    """Gives the path of the file, and what the command printed."""

    def run(source, inputs, *options, status=0):
        if isinstance(source, nn.Module):
            torch.jit.trace(source, tuple(inputs), check_trace=False).save(source := tmp_path / "source.pt")
        np.savez(tmp_path / "x.npz", *(each.numpy() for each in inputs))
        output = tmp_path / "model.tflite"
        finished = cli("export", source, "--input", tmp_path / "x.npz", "-o", output, *options, status=status)
        assert output.exists() == (status == 0)
        return output, finished

    return run


def opened(path, resolver=RESOLVERS[0]):
    interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def call(path, inputs, resolver=RESOLVERS[0]):
    interpreter = opened(path, resolver)
    for port, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], x.numpy())
    interpreter.invoke()
    return [torch.as_tensor(interpreter.get_tensor(port["index"])) for port in interpreter.get_output_details()]


def input_types(path, *codes):
    operators = opened(path)._get_ops_details()
    return [
        each["operand_types"][each["op_name"] == "TRANSPOSE_CONV"] for each in operators if each["op_name"] in codes
    ]


def versions(path):
    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    codes = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).operatorCodes
    return {names[each.builtinCode]: each.version for each in codes}


def most_lowest_weights(path):
    """How many times a channel of an int8 weight holds -128, at most."""
    model, counts = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0), []
    for tensor in model.subgraphs[0].tensors:
        if tensor.buffer and tensor.type == schema.TensorType.INT8 and len(tensor.shape) > 1:
            values = model.buffers[tensor.buffer].data.view(np.int8).reshape(tensor.shape)
            counts += [np.sum(each == -128) for each in np.moveaxis(values, tensor.quantization.quantizedDimension, 0)]
    return max(counts)


class Each(nn.Module):
    """Applies each function or layer of a table to the input."""

    def __init__(self, table, first=None):
        super().__init__()
        self.table, self.first = table, first or (lambda x: x)
        for name, each in table.items():
            if isinstance(each, nn.Module):
                self.add_module(name, each)

    def forward(self, x):
        return tuple(each(self.first(x)) for each in self.table.values())

    def assert_agrees(self, path, x, float_error=1e-4, steps=1):
        """With XNNPACK and without it."""
        for resolver in RESOLVERS:
            for name, got, want in zip(self.table, call(path, [x], resolver), self(x), strict=True):
                allowed = want.q_scale() * (steps + 0.001) if want.is_quantized else float_error
                want = want.dequantize() if want.is_quantized else want
                torch.testing.assert_close(got, want, atol=allowed, rtol=0, msg=lambda text, n=name: f"{n}: {text}")


def quantize(x, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, STEP, 120 if dtype == torch.quint8 else 3, dtype)


def with_weights(layer, per_channel=True, zero_point=0, scale=0.002, bias=1.0, drawn=(-128, 128)):
    shape, channels = layer.weight().shape, getattr(layer, "out_channels", None) or layer.out_features
    integers = torch.randint(*drawn, shape).clamp(-128, 127).char()
    if per_channel:
        scales, zero_points = scale * (0.5 + torch.rand(channels).double()), torch.full([channels], zero_point)
        weight = torch._make_per_channel_quantized_tensor(integers, scales, zero_points, 0)
    else:
        weight = torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    layer.set_weight_bias(weight, torch.randn(channels) * bias)
    layer.scale, layer.zero_point = STEP, 128
    return layer


class Reshaped(nn.Module):
    def __init__(self, layer, *shape):
        super().__init__()
        self.layer, self.shape = layer, shape

    def forward(self, x):
        return self.layer(x.reshape(self.shape))


def test_a_convolution_network_is_int8_in_one_delegate_and_shows_its_layers(export):
    path, finished = export(source := CONVNET / "scripted.pt", inputs := inputs_of(CONVNET / "scripted.pt"))
    assert "float" not in finished.out and not finished.err
    assert_recorded_outputs(source, opened(path).get_signature_runner()(x=inputs[0].numpy())["output"])
    assert set(input_types(path, "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MAX_POOL_2D")) == {np.int8}
    (delegate,) = (each for each in opened(path)._get_ops_details() if each["op_name"] == "DELEGATE")
    assert delegate["outputs"].tolist() == [opened(path).get_output_details()[0]["index"]] and 0 in delegate["inputs"]
    assert len(input_types(path, "TRANSPOSE")) == 2
    assert versions(path).items() >= {"QUANTIZE": 1, "DEQUANTIZE": 2, "MAX_POOL_2D": 2, "FULLY_CONNECTED": 4}.items()

    file = LiteRtFile(path)
    outputs, layers = file.run_layers([inputs[0].numpy()])
    assert (file.inputs[0].shape, file.outputs) == (inputs[0].shape, ["output"])
    np.testing.assert_array_equal(layers["fc.output"], outputs[0])
    pooled = functional.max_pool2d(torch.from_numpy(layers["stem.output"]), 3, 2, 1)
    assert pooled.max() > 0 and np.array_equal(layers["pool.output"], pooled)
    with pytest.raises(BadInput, match="fixed shape"):
        file.run([inputs[0].numpy()[:1]])

    for damaged in b"", b"not a model", path.read_bytes()[:300], path.read_bytes()[:-3000]:
        path.with_name("damaged.tflite").write_bytes(damaged)
        with pytest.raises(BadFile, match="LiteRT cannot open it"):
            LiteRtFile(path.with_name("damaged.tflite"))


def test_float_weights_leave_nothing_quantized(export):
    path, _ = export(source := CONVNET / "scripted.pt", inputs_of(source), "--weights", "float")
    assert {each["dtype"] for each in opened(path).get_tensor_details()} == {np.float32, np.int32}
    assert_recorded_outputs(source, call(path, inputs_of(source)), 0.05)


@pytest.mark.parametrize("name", ["embedding_4bit", "mlp_fp16"])
def test_narrow_weights_give_the_recorded_outputs(export, name):
    path, _ = export(source := CASES / "torch-2.13" / name / "scripted.pt", inputs_of(source))
    assert_recorded_outputs(source, call(path, inputs_of(source)))
    assert {np.int8, np.float16} & set(input_types(path, "DEQUANTIZE"))


@pytest.mark.old_kernels
def test_each_static_layer_is_int8_and_within_a_step_of_torch(export):
    def transposed(layer):
        return with_weights(layer, per_channel=False)

    layers = {
        "strided": with_weights(nnq.Conv2d(4, 6, 3, 2, 1)),
        "uneven": with_weights(nnq.Conv2d(4, 6, (2, 3), (1, 2), (3, 0), (2, 1), groups=2), per_channel=False),
        "depthwise": with_weights(nnq.Conv2d(4, 8, 3, padding=1, groups=4)),
        "huge_bias": with_weights(nnq.Conv2d(4, 4, 1), scale=1e-10),
        "line": Reshaped(with_weights(nnq.Conv1d(4, 4, 3, 2, 2, 2)), 2, 4, 90),
        "volume": Reshaped(with_weights(nnq.Conv3d(4, 6, 2, (2, 1, 1), 1, (2, 1, 1), 2)), 2, 4, 5, 3, 6),
        "transposed": transposed(nnq.ConvTranspose2d(4, 3, (3, 4), 2, (0, 1), 1)),
        "transposed_groups": transposed(nnq.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)),
        "linear": with_weights(nnq.Linear(10, 5)),
        "asymmetric": with_weights(nnq.Conv2d(4, 6, 3), zero_point=9),
    }
    model = Each(layers, lambda x: quantize(x.clamp(max=0.2)))  # below 128, so that no CPU saturates
    path, finished = export(model, [torch.randn(2, 4, 9, 10)])
    model.assert_agrees(path, torch.randn(2, 4, 9, 10))
    types = input_types(path, "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
    assert types == [np.int8] * (len(layers) - 1) + [np.float32]
    assert "in float, since the weight has a zero point: asymmetric\n" in finished.out
    assert (
        versions(path).items() >= {"CONV_2D": 6, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 3, "DEQUANTIZE": 5}.items()
    )


@pytest.mark.old_kernels
def test_no_channel_holds_minus_128_twice_and_no_result_changes(export, monkeypatch):
    """On ARM, LiteRT adds two products in 16 bits."""
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")  # x86 gets this transposed layer wrong

    def clipped(layer, drawn=(-300, 128), **options):
        return with_weights(layer, per_channel=False, drawn=drawn, bias=0.1, **options)

    layers = {
        "dense": clipped(nnq.Conv2d(4, 6, 3, 2, 1)),
        "groups": clipped(nnq.Conv2d(4, 6, 3, groups=2)),
        "depthwise": clipped(nnq.Conv2d(4, 8, 3, 2, 1, groups=4)),
        "dilated": clipped(nnq.Conv2d(4, 4, 3, dilation=2, groups=4)),
        "line": Reshaped(clipped(nnq.Conv1d(4, 4, 5, 1, 2, groups=4)), 2, 4, 90),
        "volume": Reshaped(clipped(nnq.Conv3d(4, 4, 2, groups=4)), 2, 4, 5, 3, 6),
        "transposed": clipped(nnq.ConvTranspose2d(4, 3, 3, 2)),
        "transposed_groups": clipped(nnq.ConvTranspose2d(4, 6, 3, 2, groups=2)),
        "linear": clipped(nnq.Linear(10, 5)),
        "lowest_once_centered": clipped(nnq.Conv2d(4, 4, 3), drawn=(-119, -115), zero_point=9),
    }
    for each in (each for layer in layers.values() for each in layer.modules() if hasattr(each, "scale")):
        each.scale, each.zero_point = 0.004, 128  # so fine that -127 in place of -128 would show
    model = Each(layers, lambda x: quantize(x.clamp(-0.2, 0.2)))
    path, finished = export(model, [torch.randn(2, 4, 9, 10)], "--engine", "fbgemm")
    assert most_lowest_weights(path) == 1 and "in float" not in finished.out
    assert len(input_types(path, "DEPTHWISE_CONV_2D")) == 2
    model.assert_agrees(path, x := torch.randn(2, 4, 9, 10))
    for name, got, want in zip(layers, call(path, [x]), model(x), strict=True):
        assert (got != want.dequantize()).float().mean() < 0.03, name


POOLS = {
    "average": lambda x: functional.avg_pool2d(x, 3, 2, 1),
    "ceil_mode": lambda x: functional.avg_pool2d(x, 2, 2, 1, True, False),
    "divisor": lambda x: functional.avg_pool2d(x, 3, 2, 1, divisor_override=7),
    "max": lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "dilated max": lambda x: functional.max_pool2d(x, 2, 1, 1, 2),
    "adaptive": lambda x: functional.adaptive_avg_pool2d(x, (2, 4)),
    "adaptive 3d": lambda x: functional.adaptive_avg_pool3d(x[:, None], (3, 4, 3)),
    "mean": lambda x: x.mean([2, 3]),
    "nearest": lambda x: functional.interpolate(x, scale_factor=2.0),
    "nearest-exact": lambda x: functional.interpolate(x, (5, 13), mode="nearest-exact"),
    "bilinear": lambda x: functional.interpolate(x, (12, 7), mode="bilinear"),
    "pad": lambda x: functional.pad(x, (1, -2, 0, 3), value=0.3),
    "clamp": lambda x: x.clamp(-0.6, 0.9),
    "relu": torch.relu,
    "shuffle": lambda x: functional.max_pool2d(x, 2).reshape(2, 2, 2, 4, 5).transpose(1, 2).reshape(2, -1),
}
GAIN, SHIFT = torch.tensor([0.5, 1, 1.5, 2]), torch.tensor([0.3, -0.2, 0, 1])
QUANTIZED = {
    "mul_relu": lambda x: OLD.mul_relu(x, x[:, :, :1, :1], STEP, 10),
    "add": lambda x: OLD.add(x, x.flip(1), 0.05, 100),
    "add with scales far apart": lambda x: OLD.add(x, x, 1e-5, 100),
    "cat": lambda x: OLD.cat([x, torch.sigmoid(x), torch.tanh(x)], 1, 0.02, 90),
    "int8": lambda x: OLD.add_relu(*[quantize(x.dequantize(), torch.qint8)] * 2, STEP, -5),
    "group norm": lambda x: OLD.group_norm(x, 2, GAIN, SHIFT, 1e-5, STEP, 100),
    "integers": lambda x: x.int_repr() + 100,
}
FLOAT = {
    "layer norm": lambda x: functional.gelu(functional.layer_norm(x, [10])),
    "batch norm": lambda x: functional.batch_norm(x, SHIFT, GAIN, GAIN, SHIFT),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(2),
    "functions": lambda x: (
        functional.elu(x).erf().atan() + x.abs().log1p() + x % 0.7 + x.div(0.3, rounding_mode="trunc")
    ),
    "indices": lambda x: x[:, x[0, 0, 0].gt(0).long() - 2, ::2].gather(2, x[:, :2, :3].argsort(2)),
    "extremes": lambda x: x.topk(2, 1).values.amin(1) + x.max(1).indices + x.cumsum(2).var(1),
    "reflect": lambda x: functional.pad(x, (2, 1, 0, 2), "reflect"),
    "stft": lambda x: torch.stft(x.flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True).abs(),
    "fft": lambda x: torch.view_as_real(torch.fft.rfft(x, dim=2)),
    "encoder": Reshaped(nn.TransformerEncoderLayer(10, 2, 8, batch_first=True).eval().requires_grad_(False), 8, 9, 10),
    "input": lambda x: x,
}


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("table", "first"), [(POOLS | QUANTIZED, quantize), (POOLS | FLOAT, None)], ids=["int8", "float"]
)
def test_each_operator_agrees_with_torch(export, table, first):
    model = Each(table, first)
    path, _ = export(model, [torch.randn(2, 4, 9, 10)])
    model.assert_agrees(path, torch.randn(2, 4, 9, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(64, 64, bidirectional=True)))[0]

    def forward(self, x):
        return self.rnn(x)


@pytest.mark.old_kernels
def test_dynamic_layers_give_torchs_products_and_store_a_weight_once(export):
    layers = {
        "plain": with_weights(nnqd.Linear(32, 12), per_channel=False),
        "asymmetric": with_weights(nnqd.Linear(32, 12), zero_point=-7),
        "clipped": with_weights(nnqd.Linear(32, 12), drawn=(-200, 140)),
    }
    assert (layers["plain"].weight().int_repr() == -128).any()  # which LiteRT's own kernel gets wrong
    path, _ = export(model := Each(layers), [torch.randn(3, 2, 32)])
    model.assert_agrees(path, torch.randn(3, 2, 32) * torch.tensor([[0.1], [3]]))
    assert most_lowest_weights(path) == 0 and versions(path)["FULLY_CONNECTED"] == 12

    path, _ = export(model := Recurrent(), [x := torch.randn(40, 1, 64)])
    torch.testing.assert_close(call(path, [x]), list(leaves(model(x))), atol=2e-3, rtol=0)
    assert path.stat().st_size < 2 * (4 * 256 * 64)  # twice the bytes of the four weights
    assert versions(path)["FULLY_CONNECTED"] == 9


@pytest.mark.old_kernels
def test_int64_and_float64_keep_every_bit(export):
    table = INT64_OPERATORS | {"through float64": lambda x: x.double().t().float(), "qint32": through_qint32}
    path, _ = export(model := Each(table), [torch.arange(1, LARGE_INTEGERS.numel() + 1).view_as(LARGE_INTEGERS)])
    model.assert_agrees(path, LARGE_INTEGERS, float_error=0)
    assert versions(path).items() >= {"ADD": 4, "SUB": 4, "MUL": 5}.items()


def through_qint32(x):
    return torch.quantize_per_tensor((x % 10**6).float(), 2**-10, 5, torch.qint32).dequantize()


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.lgamma(), "aten::lgamma"),
        (lambda x: (x.double() - 1.7e12).float(), "aten::sub in float64"),
        (lambda x: x.long().double() > 2**24, "aten::gt in float64"),
        (lambda x: x.long().double(), "would round a float64 output"),
        (lambda x: x.nonzero(), "aten::nonzero"),
        (lambda x: functional.max_pool2d(x, 2, return_indices=True)[1], "when its indices are used"),
    ],
)
def test_an_operator_that_litert_lacks_is_named(export, function, message):
    model = Each({"refused": function, "quantized": quantize})
    assert message in export(model, [torch.rand(1, 4, 4)], status=3)[1].err


def test_the_targets_are_listed_without_litert_and_name_its_install_line(tmp_path):
    script = "import sys; sys.modules['ai_edge_litert'] = None; from qconvert.cli import main; main()"
    command = "export", CONVNET / "scripted.pt", "--input", CONVNET / "inputs.npz", "-o", tmp_path / "model.tflite"
    finished = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert finished.returncode == 3 and "pip install 'qconvert[litert]'" in finished.stderr
