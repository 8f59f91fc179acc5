"""`unpack --to plain` holds all that it takes to run a static layer in integers."""

import re

import numpy as np
import pytest
import torch
from cases import CASES, ROOT
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import quantize_fx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
DIGITS = ROOT / "fixtures/digits"
KEYS = "input_scale input_zero_point output_scale output_zero_point output_min output_max bias_int32 multiplier shift"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unpack(cli):
    def run(source, *options):
        finished = cli("unpack", source, "--to", "plain", "-o", "plain.safetensors", *options)
        return load_file("plain.safetensors"), finished.err

    return run


def documented(name):
    """A function from the page that gives the formula."""
    (code,) = re.findall(r"^```python\n(def .*?)^```", (ROOT / "docs/integer-hardware.md").read_text(), re.S | re.M)
    exec(code, names := {"numpy": np})
    return names[name]


def linear(tensors, name, x):
    return documented("linear")(tensors, name, x)


def convolution(tensors, name, x):
    """A linear layer on each window."""
    margins, (down, across) = [(each, each) for each in (0, 0, *tensors[f"{name}.padding"])], tensors[f"{name}.stride"]
    padded = np.pad(x, margins, constant_values=tensors[f"{name}.input_zero_point"])
    windows = sliding_window_view(padded, tensors[f"{name}.weight"].shape[2:], (2, 3))[:, :, ::down, ::across]
    windows = windows.transpose(0, 2, 3, 1, 4, 5)
    return linear(tensors, name, windows.reshape(*windows.shape[:3], -1)).transpose(0, 3, 1, 2)


def digits_in_numpy(tensors, images, seen):
    """`seen` gets each layer's name and integers, and returns the integers to go on with."""

    def real(x, name):
        return (x - tensors[f"{name}.output_zero_point"]) * tensors[f"{name}.output_scale"]

    def quantized(values, name):
        return (np.rint(values / tensors[f"{name}.input_scale"]) + tensors[f"{name}.input_zero_point"]).clip(0, 255)

    stem = seen("stem.0", convolution(tensors, "stem.0", seen("quant", quantized(images, "stem.0").astype(int))))
    body = seen("body.0", convolution(tensors, "body.0", stem))
    total = seen("sum", quantized(real(stem, "stem.0") + real(body, "body.0"), "head.0").astype(int))
    head = seen("head.0", convolution(tensors, "head.0", total.reshape(-1, 16, 4, 2, 4, 2).max((3, 5))))
    return seen("classifier", linear(tensors, "classifier", seen("mean", np.rint(head.mean((2, 3))).astype(int))))


@pytest.mark.old_kernels
def test_a_network_runs_from_the_file_in_numpy_within_a_step_of_torch_in_each_layer(unpack):
    (tensors, warnings), images = unpack(DIGITS / "digits.pt"), np.load(DIGITS / "images.npz")["images"]
    model = torch.jit.load(DIGITS / "digits.pt")
    want = {"quant": model.quant(torch.from_numpy(images))}
    want["stem.0"] = model.stem(want["quant"])
    want["body.0"] = model.body(want["stem.0"])
    want["sum"] = torch.ops.quantized.add(want["stem.0"], want["body.0"], model.skip.scale, model.skip.zero_point)
    want["head.0"] = model.head(torch.max_pool2d(want["sum"], 2))
    want["mean"] = nn.functional.adaptive_avg_pool2d(want["head.0"], 1).flatten(1)
    want["classifier"] = model.classifier(want["mean"])

    def compared(name, got):
        errors = np.abs(got - (theirs := want.pop(name).int_repr().numpy().astype(int)))
        assert errors.max() <= 1 and errors.mean() < 0.01, name
        return theirs

    digits_in_numpy(tensors, images, compared)
    assert not (want or warnings)


def test_a_network_in_numpy_alone_gives_the_recorded_answers(unpack, cli):
    cli("pack", DIGITS / "digits.pt", "-o", "artifact.safetensors")
    tensors, images = unpack("artifact.safetensors")[0], np.load(DIGITS / "images.npz")["images"]
    (recorded,) = np.load(DIGITS / "logits.npz").values()
    assert (digits_in_numpy(tensors, images, lambda name, x: x).argmax(1) == recorded.argmax(1)).all()


def constants(tensors):
    return {key: value.tolist() for key, value in tensors.items() if key.rpartition(".")[2] in KEYS.split()}


@pytest.mark.parametrize("case", ["gated", "pool_cat", "deconv2d", "fx_graph", "sparse_static", "convnet_asymmetric"])
def test_the_code_alone_gives_the_scales_that_a_run_does(unpack, case):
    source = (folder := CASES / "torch-2.13" / case) / "scripted.pt"
    (read, warnings), (run, _) = unpack(source), unpack(source, "--input", folder / "inputs.npz")
    assert constants(read) == constants(run) != {} and not warnings


class Mlp(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(8, 16), nn.Sigmoid(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)
        super().__init__(quantization.QuantStub(), *layers, quantization.DeQuantStub())


def eager(model, x):
    model.qconfig = quantization.get_default_qconfig("fbgemm")
    quantization.prepare(model, inplace=True)(x)
    return quantization.convert(model)


def by_fx(model, x):
    (prepared := quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping("fbgemm"), (x,)))(x)
    return quantize_fx.convert_fx(prepared)


def assert_runs_as(layer, tensors, name, x):
    assert tensors[f"{name}.input_scale"] == np.float32(x.q_scale())
    got, want = linear(tensors, name, x.int_repr().numpy()), layer(x).int_repr().numpy()
    assert np.abs(got - want).max() <= 1 and np.ptp(want) > 20


@pytest.mark.old_kernels
@pytest.mark.parametrize("convert", [eager, by_fx])
def test_a_state_dict_gets_its_constants_from_its_class_and_none_without(unpack, convert):
    torch.backends.quantized.engine = "qnnpack"  # the sigmoid's output passes 127, where fbgemm may saturate
    model, inputs = convert(Mlp().eval(), x := torch.randn(64, 8)), {}
    torch.save(model.state_dict(), "m.pth")
    tensors, warnings = unpack("m.pth")
    assert not constants(tensors) and "--model" in warnings

    tensors, warnings = unpack("m.pth", "--model", f"{__name__}:Mlp")
    for name in "135":
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: inputs.update({name: args[0]}))
    model(x)
    for name, given in dict(inputs).items():
        assert_runs_as(model.get_submodule(name), tensors, name, given)
    assert len(inputs) == 3 and not warnings


@pytest.mark.parametrize("form", ["scripted.pt", "state_dict.pt"])
def test_a_dynamic_model_has_none_and_misses_none(unpack, form):
    tensors, warnings = unpack(CASES / "torch-2.13/mlp_dynamic" / form)
    assert not (constants(tensors) or warnings)


def layer_with(weight, weight_scale=0.01, bias=1.0):
    layer, scales = nnq.Linear(8, 8), torch.tensor([weight_scale] + [0.01] * 7).double()
    integers = torch.randint(-100, 100, (8, 8)).char().index_fill(0, torch.tensor(0), weight)
    zero_points = torch.tensor([0] + [3] * 7)
    layer.set_weight_bias(
        torch._make_per_channel_quantized_tensor(integers, scales, zero_points, 0), torch.full([8], bias)
    )
    layer.scale, layer.zero_point = 0.04, 110
    return layer


def quantize(x):
    return torch.quantize_per_tensor(x, 0.02, 128, torch.quint8)


class Calling(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.fc = function, layer or layer_with(5)

    def forward(self, x):
        return self.function(self.fc, x).dequantize()


def traced(*args):
    torch.jit.trace(model := Calling(*args), x := torch.randn(32, 8)).save("m.pt")
    return model.fc, quantize(x)


@pytest.mark.old_kernels
def test_a_layer_that_is_called_twice_has_the_constants_of_each_call(unpack):
    layer, x = traced(lambda fc, x: fc(fc(quantize(x))))
    tensors, _ = unpack("m.pt")
    assert "fc.multiplier" not in tensors
    for call, given in enumerate([x, layer(x)]):
        assert_runs_as(layer, {key.replace(f".call_{call}", ""): each for key, each in tensors.items()}, "fc", given)


def rescaled_through_another_name(fc, x):
    (x := quantize(x)).contiguous().copy_(torch.sigmoid(x))
    return fc(x)


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda fc, x: fc(torch.ops.quantized.mul_scalar(quantize(x), 2.0)), 0.04),
        (rescaled_through_another_name, 2**-8),
    ],
)
def test_a_scale_that_the_code_does_not_show_takes_a_run(unpack, function, scale):
    traced(function)
    tensors, warnings = unpack("m.pt")
    assert not constants(tensors) and "constants for fc" in warnings and "--shape" in warnings
    assert unpack("m.pt", "--shape", "2x8")[0]["fc.input_scale"] == np.float32(scale)


@pytest.mark.old_kernels
@pytest.mark.parametrize("options", [[], ["--shape", "2x8"]])
def test_a_scale_that_depends_on_the_input_is_never_written(unpack, options):
    traced(lambda fc, x: fc(torch.quantize_per_tensor_dynamic(x, torch.quint8, False)))
    tensors, warnings = unpack("m.pt", *options)
    assert not constants(tensors) and "constants for fc" in warnings


@pytest.mark.old_kernels
def test_a_bias_never_wraps_around(unpack):
    layer, x = traced(lambda fc, x: fc(quantize(x)), layer_with(0, weight_scale=1e-9))
    assert_runs_as(layer, unpack("m.pt")[0], "fc", x)
    traced(lambda fc, x: fc(quantize(x)), layer_with(127, weight_scale=1e-5, bias=2000.0))
    tensors, warnings = unpack("m.pt")
    assert not constants(tensors) and "exceed int32" in warnings
