"""`--io` and `--channels-last`, against stock torch's own integers, in onnxruntime, LiteRT and TFLite Micro."""

import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import CASES, ROOT, arrays
from torch import nn
from torch.ao.nn import quantized as nnq

from qconvert.export import ports

litert = pytest.importorskip("ai_edge_litert.interpreter")
pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]
DIGITS = ROOT / "fixtures/digits"
INPUT, OUTPUT = (0.03, 120), (0.05, 100)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def export(cli, tmp_path):
    def run(model, inputs, output, *options, status=0, save=None):
        (save(model) if save else torch.jit.trace(model, tuple(inputs), check_trace=False)).save("m.pt")
        np.savez("x.npz", *(each.numpy() for each in inputs))
        finished = cli("export", "m.pt", "--input", "x.npz", "-o", output, *options, status=status)
        assert (tmp_path / output).exists() == (status == 0)
        return finished

    return run


@pytest.fixture
def micro():
    runtime = pytest.importorskip("tflite_micro").runtime
    return lambda path: runtime.Interpreter.from_file(str(path), arena_size=1 << 20)


def quantize(x):
    return torch.quantize_per_tensor(x, *INPUT, torch.quint8)


def convolution(zero_point=0):
    layer, scales = nnq.Conv2d(3, 4, 3), 0.002 + 0.004 * torch.rand(4)
    integers = torch.randint(-60, 60, (4, 3, 3, 3)).char().index_fill(1, torch.tensor(0), -128 * bool(zero_point))
    weight = torch._make_per_channel_quantized_tensor(integers, scales.double(), torch.full([4], zero_point), 0)
    layer.set_weight_bias(weight, torch.randn(4))
    layer.scale, layer.zero_point = OUTPUT
    return layer


class Net(nn.Module):
    def __init__(self, function=lambda conv, x: conv(quantize(x)).dequantize(), zero_point=0):
        super().__init__()
        self.conv, self.function = convolution(zero_point), function

    def forward(self, *inputs):
        return self.function(self.conv, *inputs)


def as_type(quantized, dtype):
    return (quantized.int_repr().int() + np.iinfo(dtype).min).numpy().astype(dtype)


def call(path, *inputs):
    """The file's outputs, and the scale and zero point that it declares for each input and output that has them."""
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        entries, names = session.get_modelmeta().custom_metadata_map, [each.name for each in session.get_inputs()]
        outputs = session.run(None, dict(zip(names, inputs, strict=True)))
        names = [name for name in names + [each.name for each in session.get_outputs()] if f"{name}.scale" in entries]
        return outputs, [(float(entries[f"{name}.scale"]), int(entries[f"{name}.zero_point"])) for name in names]
    interpreter = litert.Interpreter(path)
    interpreter.allocate_tensors()
    for port, x in zip(first := interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], np.ascontiguousarray(x))
    interpreter.invoke()
    outputs = [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
    return outputs, [
        each["quantization"] for each in first + interpreter.get_output_details() if each["quantization"][0]
    ]


def operators(path):
    return [each["op_name"] for each in litert.Interpreter(path)._get_ops_details()]


def assert_within_a_step(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape) and np.ptp(want.astype(int)) > 20
    assert np.abs(got.astype(int) - want).max() <= 1


def many_ends(conv, x, signed, ids):
    """The ends are rearranged, one is qint8, one result is used again as floats, and the indices are no values."""
    y = conv(quantize(x.transpose(2, 3))).dequantize()
    other = torch.quantize_per_tensor(signed[:, 1:], 0.02, -5, torch.qint8).relu().dequantize()
    return y.flatten(1), y[:, 1], other, y.flatten(1).argmax(1), ids + 1


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", ["m.onnx", "m.tflite"])
def test_a_file_takes_and_gives_the_integers_of_torch(export, path, dtype):
    model, shift = Net(many_ends), np.iinfo(dtype).min
    printed = export(model, [torch.randn(2, 3, 6, 7), torch.randn(2, 30), torch.arange(2)], path, "--io", dtype).out
    x, signed = torch.randn(2, 3, 6, 7), torch.quantize_per_tensor(torch.randn(2, 30), 0.02, -5, torch.qint8)
    with_sign = (signed.int_repr().int() + 128 + shift).numpy().astype(dtype)
    (flat, plane, other, _, ids), qparams = call(path, as_type(quantize(x), dtype), with_sign, np.array([5, 7]))

    want = as_type(model.conv(quantize(x.transpose(2, 3))), dtype)
    assert_within_a_step(flat, want.reshape(2, -1))
    assert_within_a_step(plane, want[:, 1])
    np.testing.assert_array_equal(other, with_sign[:, 1:].clip(123 + shift), strict=True)
    assert ids.tolist() == [6, 8] and printed.count(": stays int64") == 3
    wanted = [(np.float32(scale), zero + shift) for scale, zero in (INPUT, (0.02, 123), OUTPUT, OUTPUT, (0.02, 123))]
    assert qparams == wanted
    shown = re.findall(rf": {dtype}, scale (\S+), zero point (\S+)", printed)
    assert [(np.float32(scale), int(zero)) for scale, zero in shown] == wanted


def test_an_onnx_file_of_torchs_own_type_has_no_conversion_at_its_ends(export):
    export(Net(), [torch.randn(2, 3, 6, 7)], "m.onnx", "--io", "uint8", "--weights", "int8")
    graph = onnx.load("m.onnx").graph
    assert [node.op_type for node in graph.node] == ["DequantizeLinear", "DequantizeLinear", "Conv", "QuantizeLinear"]
    assert call("m.onnx", np.zeros((5, 3, 6, 7), np.uint8))[0][0].shape == (5, 4, 4, 5)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["--io", "int8"], ["CONV_2D"]),
        (["--io", "uint8"], ["QUANTIZE", "CONV_2D", "QUANTIZE"]),
        ([], ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]),
    ],
)
def test_channels_last_leaves_no_transposition(export, options, wanted):
    printed = export(model := Net(), [x := torch.randn(2, 3, 6, 7)], "m.tflite", "--channels-last", *options).out
    assert operators("m.tflite") == wanted and "2 x 6 x 7 x 3" in printed
    image, y = x.permute(0, 2, 3, 1), model.conv(quantize(x)).permute(0, 2, 3, 1)
    if options:
        assert_within_a_step(call("m.tflite", as_type(quantize(image), options[1]))[0][0], as_type(y, options[1]))
    else:
        np.testing.assert_allclose(call("m.tflite", image.numpy())[0][0], y.dequantize(), atol=OUTPUT[0] * 1.01)


def test_a_grouped_transposed_convolution_needs_no_transposition_either(export):
    layer, x = nnq.ConvTranspose2d(4, 4, 3, stride=(2, 3), groups=2), torch.randn(2, 4, 3, 5)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(4, 2, 3, 3), 0.03, 0, torch.qint8), torch.randn(4))
    layer.scale, layer.zero_point = OUTPUT
    model = nn.Sequential(nnq.Quantize(*INPUT, torch.quint8), layer, nnq.DeQuantize())
    export(model, [x], "m.tflite", "--channels-last")
    assert "TRANSPOSE" not in operators("m.tflite")
    (got,), _ = call("m.tflite", x.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(got, model(x).permute(0, 2, 3, 1), atol=OUTPUT[0] * 1.01)


def test_a_model_that_is_channels_last_itself_keeps_its_order(export):
    model = Net(lambda conv, x: conv(quantize((x / 2).permute(0, 3, 1, 2))).movedim(1, 3).dequantize())
    printed = export(model, [x := torch.randn(1, 6, 7, 3)], "m.tflite", "--channels-last").out
    assert printed.count("keeps the model's own order") == 2 and "TRANSPOSE" not in operators("m.tflite")
    np.testing.assert_allclose(call("m.tflite", x.numpy())[0][0], model(x), atol=OUTPUT[0] * 1.01)


def test_an_image_that_the_model_permutes_there_and_back_becomes_channels_last(export):
    model = Net(lambda conv, x: conv(quantize(x)).dequantize().movedim(1, 3).softmax(3).movedim(3, 1))
    assert export(model, [torch.randn(1, 3, 6, 7)], "m.tflite", "--channels-last").out.count(": NHWC") == 2
    assert "TRANSPOSE" not in operators("m.tflite")


def written_in_place(conv, x):
    y = conv(quantize(x)).dequantize()
    y[:, 0].mul_(2)
    return y


def two_scales(conv, x):
    return conv(quantize(x)).dequantize(), torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).dequantize()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda conv, x: conv(quantize(x)).dequantize().softmax(1), "output is computed in float, by aten::"),
        (lambda conv, x: conv(quantize(x - 0.5)).dequantize(), "is used as floats, by aten::sub"),
        (lambda conv, x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint32).dequantize(), "to 32 bits"),
        (written_in_place, "changed in place"),
        (two_scales, "2 different scales"),
    ],
)
def test_a_float_end_is_refused(export, function, cause):
    error = export(Net(function), [torch.randn(1, 3, 6, 7)], "m.tflite", "--io", "int8", status=3).err
    assert cause in error and "m.pt" in error and "Leave out --io" in error


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.first, self.second = nnq.Quantize(*INPUT, torch.quint8), convolution(), convolution()

    def forward(self, x, mode):
        if bool(mode > 0):
            return self.first(self.quant(x)).dequantize()
        return self.second(self.quant(x)).dequantize()


@pytest.mark.slow
def test_both_sides_of_a_branch_give_integers(export):
    model, x = Branching(), torch.randn(1, 3, 6, 7)
    export(model, [x, torch.tensor(1)], "m.onnx", "--io", "int8", save=torch.jit.script)
    for mode, layer in enumerate([model.second, model.first]):
        (got,), _ = call("m.onnx", as_type(quantize(x), "int8"), np.array(mode))
        assert_within_a_step(got, as_type(layer(quantize(x)), "int8"))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.conv = nnq.Quantize(*INPUT, torch.quint8), convolution()
        self.last = quantize(torch.randn(1, 3, 2, 7))

    def forward(self, x):
        rows = torch.cat([self.last, self.quant(x)], 2)
        self.last = rows[:, :, -2:]
        return self.conv(rows).dequantize()


def test_quantized_state_is_integers_in_the_file_and_in_its_first_values(export, cli):
    model, x = Streaming(), torch.randn(1, 3, 4, 7)
    export(model, [x], "m.tflite", "--io", "int8", "--channels-last", save=torch.jit.script)
    (state,) = np.load("m.state.npz").values()
    np.testing.assert_array_equal(state, as_type(model.last, "int8"), strict=True)
    cli("verify", "m.pt", "--input", "x.npz", "--against", "m.tflite")
    for chunk in x, -x:
        (got, state), _ = call("m.tflite", as_type(quantize(chunk.permute(0, 2, 3, 1)), "int8"), state)
        want = torch.quantize_per_tensor(model(chunk).permute(0, 2, 3, 1), *OUTPUT, torch.quint8)
        assert_within_a_step(got, as_type(want, "int8"))


def test_the_self_check_finds_a_wrongly_declared_zero_point(export, monkeypatch):
    right = ports.as_dtype
    monkeypatch.setattr(ports, "as_dtype", lambda *args: right(*args)._replace(zero_point=60))
    assert "disagrees" in export(Net(), [torch.randn(1, 3, 6, 7)], "m.onnx", "--io", "int8", status=1).err


@pytest.mark.parametrize(("path", "options"), [("m.onnx", []), ("m.tflite", ["--channels-last"])])
def test_run_bench_and_verify_convert_at_the_ends(export, cli, path, options):
    export(model := Net(), [x := torch.randn(1, 3, 6, 7)], path, "--io", "int8", *options)
    own = as_type(quantize(x.permute(0, 2, 3, 1) if options else x), "int8")
    np.savez("own.npz", own)
    for given in "x.npz", "own.npz":
        cli("run", path, "--input", given, "-o", "y.npy")
        np.testing.assert_allclose(np.load("y.npy"), model(x), atol=OUTPUT[0] * 1.01)
    np.savez("pixels.npz", own.clip(0).astype(np.uint8))
    assert "takes int8" in cli("run", path, "--input", "pixels.npz", "-o", "y.npy", status=3).err

    timed = cli("bench", "m.pt", "--input", "x.npz", "--only", "exact", "--against", path, "--seconds", 0, "--json")
    assert json.loads(timed.out)["timings"][-1]["worst_error"] < 0.01
    cli("verify", "m.pt", "--input", "x.npz", "--against", path)
    torch.jit.trace(Net(), x).save("other.pt")
    cli("verify", "other.pt", "--input", "x.npz", "--against", path, status=1)


def test_an_image_whose_shape_fits_both_orders_is_compared_rightly(export, cli):
    export(model := Net(), [x := torch.randn(1, 3, 3, 3) * 2], "m.tflite", "--channels-last")
    assert "NCHW" not in cli("verify", "m.pt", "--input", "x.npz", "--against", "m.tflite").err
    assert "read as NCHW" in cli("run", "m.tflite", "--input", "x.npz", "-o", "y.npy").err
    np.testing.assert_allclose(np.load("y.npy"), model(x), atol=OUTPUT[0] * 1.01)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_digits_model_keeps_its_accuracy_in_tflite_micro(cli, micro, dtype):
    images, labels = np.load(DIGITS / "images.npz")["images"], np.load(DIGITS / "labels.npy")
    np.savez("x.npz", images[:1])
    options = "--io", dtype, "--channels-last"
    assert "TFLite Micro has" in cli("export", DIGITS / "digits.pt", "--input", "x.npz", *options, "-o", "m.tflite").out
    interpreter, answers = micro("m.tflite"), []
    qparams = interpreter.get_input_details(0)["quantization_parameters"]
    for image in np.rint(images.transpose(0, 2, 3, 1) / qparams["scales"]) + qparams["zero_points"]:
        interpreter.set_input(image[None].astype(dtype), 0)
        interpreter.invoke()
        answers.append(interpreter.get_output(0).argmax())
    assert interpreter.get_output(0).dtype == dtype
    (recorded,) = np.load(DIGITS / "logits.npz").values()
    assert np.sum(answers == labels) >= np.sum(recorded.argmax(1) == labels) > 0.97 * len(labels)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["convnet_qnnpack", "pool_cat", "deconv2d"])
def test_a_file_whose_operators_tflite_micro_has_is_within_a_step_of_torch_there(cli, micro, case):
    given = (source := CASES / "torch-2.13" / case / "scripted.pt").with_name("inputs.npz")
    assert "TFLite Micro has" in cli("export", source, "--input", given, "--io", "int8", "-o", "m.tflite").out

    def in_steps(values, port):
        qparams = port["quantization_parameters"]
        return (np.rint(values / qparams["scales"]) + qparams["zero_points"]).clip(-128, 127).astype(np.int8)

    interpreter = micro("m.tflite")
    interpreter.set_input(in_steps(arrays(given)[0], interpreter.get_input_details(0)), 0)
    interpreter.invoke()
    for place, want in enumerate(arrays(source.with_name("outputs.npz"))):
        assert_within_a_step(interpreter.get_output(place), in_steps(want, interpreter.get_output_details(place)))


@pytest.mark.parametrize(
    ("function", "lacking"),
    [
        (lambda conv, x: nn.functional.gelu(conv(quantize(x)).dequantize()), "GELU"),
        (lambda conv, x: conv(quantize(x)).dequantize().argmax(1), "ARG_MAX with int64"),
        (lambda conv, x: torch.cat([x + step for step in range(11)], 1), "CONCATENATION of more than 10 tensors"),
        (lambda conv, x: x.view(1, 3, 2, 3, 7)[..., ::2], "STRIDED_SLICE of 5 axes"),
    ],
)
def test_an_operator_that_tflite_micro_refuses_is_named(export, micro, function, lacking):
    assert f"TFLite Micro lacks: {lacking}\n" in export(Net(function), [torch.randn(1, 3, 6, 7)], "m.tflite").out
    with pytest.raises(RuntimeError):
        micro("m.tflite").invoke()


def test_an_operator_that_tflite_micro_gets_wrong_is_named(export, micro):
    printed = export(model := Net(zero_point=20), [x := torch.randn(1, 3, 6, 7)], "m.tflite").out
    assert "TFLite Micro lacks: DEQUANTIZE per channel" in printed
    (interpreter := micro("m.tflite")).set_input(x.numpy(), 0)
    interpreter.invoke()
    assert np.abs(interpreter.get_output(0) - model(x).numpy()).max() > 2 * OUTPUT[0]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_exact_file_gives_the_very_integers_of_torch(export, dtype):
    model, x = Net(), torch.randn(2, 3, 6, 7)
    assert "same bits: every output" in export(model, [x], "m.onnx", "--io", dtype, "--exact").out
    (got,), _ = call("m.onnx", as_type(quantize(-x), dtype))
    np.testing.assert_array_equal(got, as_type(model.conv(quantize(-x)), dtype), strict=True)
