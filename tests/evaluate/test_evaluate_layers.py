"""`evaluate --float`, against the same ratios worked out layer by layer with stock torch."""

import copy
import json

import numpy as np
import pytest
import torch
from architectures import ConvNet
from cases import CONVNET, inputs_of
from float_classes import Branching, Residual, Stubbed, Tagger, Uncopyable, seeded
from safetensors.torch import save_file
from torch import nn

import qconvert

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = torch.randn(11, 3, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare(cli):
    def run(file, floats, x, *flags, status=0):
        np.save("x.npy", x)
        if isinstance(floats, nn.Module):
            torch.save(floats.state_dict(), "float.pth")
            floats, flags = "float.pth", ("--model", f"{type(floats).__module__}:{type(floats).__name__}", *flags)
        done = cli("evaluate", file, "--input", "x.npy", "--float", floats, "--json", *flags, status=status)
        return done.err if status else json.loads(done.out) | {"err": done.err}

    return run


def db(expected, actual):
    return 20 * (expected.norm() / (expected - actual.dequantize()).norm()).log10().item()


def figures(layer, float_layer, inputs, expected):
    """For a layer of the quantized model, its float form, its quantized inputs, and the float model's result there."""
    actual, own = layer(*inputs), float_layer(*(x.dequantize() for x in inputs))
    steps = (own / actual.q_scale()).round() + actual.q_zero_point()
    return [db(expected, actual), db(own, actual), 100 * ((steps < 0) | (steps > 255)).float().mean().item()]


def reported(report):
    return {each["layer"]: [each["sqnr_db"], each["own_sqnr_db"], 100 * each["clipped"]] for each in report["layers"]}


def saved_as(form, model, x):
    if form == "state dict":
        torch.save(model.state_dict(), "model.pt")
    else:
        traced = torch.jit.trace(model, x, check_trace=False)
        (torch.jit.freeze(traced) if form == "frozen" else traced).save("model.pt")
    return "model.pt"


@pytest.fixture(scope="module")
def eager():
    from torch.ao import quantization as tq

    model = seeded(Stubbed)
    fused = tq.fuse_modules(model, [["conv", "norm", "relu"], ["fc", "fc_relu"]])
    fused.qconfig = tq.default_per_channel_qconfig
    tq.prepare(fused, inplace=True)(IMAGES)
    quantized = tq.convert(fused)
    quantized.plain.scale /= 6
    return model, quantized


@pytest.mark.old_kernels
@pytest.mark.parametrize("form", ["state dict", "traced"])
def test_eager_layers_fused_or_not_over_several_batches(eager, compare, form):
    model, quantized = eager
    layers = {
        "quant": (quantized.quant, lambda x: x, ["input"]),
        "conv": (quantized.conv, lambda x: model.norm(model.conv(x)).relu(), ["quant"]),
        "plain": (quantized.plain, model.plain, ["conv"]),
        "plain_norm": (quantized.plain_norm, model.plain_norm, ["plain"]),
        "skip": (quantized.skip.add_relu, lambda a, b: (a + b).relu(), ["conv", "plain_norm"]),
        "fc": (lambda x: quantized.fc(x.flatten(1)), lambda x: model.fc(x.flatten(1)).relu(), ["skip"]),
        "out": (quantized.out, model.out, ["fc"]),
    }
    ours, floats, expected = {"input": IMAGES}, {"input": IMAGES}, {}
    for name, (layer, float_layer, sources) in layers.items():
        inputs = [ours[source] for source in sources]
        ours[name], floats[name] = layer(*inputs), float_layer(*(floats[source] for source in sources))
        expected[name] = pytest.approx(figures(layer, float_layer, inputs, floats[name]), abs=0.05)
    if form == "traced":  # which inlines a FloatFunctional
        expected["(add)"] = expected.pop("skip")
        torch.jit.trace(model, IMAGES, check_trace=False).save("float.pt")
    np.save("y.npy", floats["out"].argmax(1))
    flags = "--batch-size", 4, "--engine", "fbgemm", "--labels", "y.npy"
    report = compare(saved_as(form, quantized, IMAGES), "float.pt" if form == "traced" else model, IMAGES, *flags)
    assert reported(report) == expected and not report["unpaired"]
    assert report["layers"][0]["layer"] == "plain" and report["layers"][0]["clipped"] > 0.01
    assert report["float"]["top1"] == 1 and report["top1"] == report["float"]["agreement"]


@pytest.fixture(scope="module")
def fx():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model = seeded(Residual)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping("fbgemm"), (IMAGES,))
    prepared(IMAGES)
    return model, quantize_fx.convert_fx(prepared)


@pytest.mark.old_kernels
@pytest.mark.parametrize("form", ["state dict", "frozen"])
def test_fx_layers_with_a_shared_relu_that_works_in_place(fx, compare, form):
    (model, quantized), seen = fx, {}
    hooks = [
        quantized.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args}))
        for name in ("second.conv1", "second.conv2", "head.0")
    ]
    quantized(IMAGES), [hook.remove() for hook in hooks]
    block, x = model.second, model.first(model.stem(IMAGES))
    first, second = lambda x: block.bn1(block.conv1(x)).relu(), lambda x: block.bn2(block.conv2(x))
    report = compare(saved_as(form, quantized, IMAGES), model, IMAGES, "--engine", "fbgemm")
    found = reported(report)
    for name, layer, result in (("second.conv1", first, first(x)), ("second.conv2", second, second(first(x)))):
        assert found[name] == pytest.approx(figures(quantized.get_submodule(name), layer, seen[name], result), abs=0.05)
    last_sum = found["add_relu_1" if form == "state dict" else "second"]
    assert last_sum[0] == pytest.approx(db(block(x).flatten(1), *seen["head.0"]), abs=0.05)
    assert len(found) == 11 and not report["unpaired"]
    assert min(total for total, *_ in found.values()) > 25


@pytest.mark.old_kernels
def test_dynamic_layers(compare):
    model, x = seeded(Tagger), torch.randn(5, 4, 6)
    quantized = torch.ao.quantization.quantize_dynamic(model)
    hidden, result = quantized.lstm(x)[0], quantized(x)
    found = reported(compare(saved_as("state dict", quantized, x), model, x))
    assert found == {
        "lstm": pytest.approx([db(model.lstm(x)[0], hidden)] * 2 + [0], abs=0.1),
        "fc": pytest.approx([db(model(x), result), db(model.fc(hidden[:, -1]), result), 0], abs=0.1),
    }


@pytest.mark.old_kernels
def test_a_layer_after_a_branch_a_custom_operator_and_a_write_to_a_view(compare):
    model, x = seeded(Branching), IMAGES[:8, 0, 0]
    quantized = torch.ao.quantization.quantize_dynamic(model)
    hidden, result = model.between(quantized.first(x)), quantized(x)
    found = reported(compare(saved_as("state dict", quantized, x), model, x))
    assert found["second"] == pytest.approx([db(model(x), result), db(model.second(hidden), result), 0], abs=0.1)


@pytest.mark.old_kernels
def test_weights_count_before_names_and_a_layer_without_a_twin_is_named(compare):
    a, b, extra, x = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    torch.jit.trace(nn.Sequential(nn.Identity(), a, b), x).save("float.pt")
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(a, b, extra))
    report = compare(saved_as("traced", quantized, x), "float.pt", x)
    assert {name: own > 30 for name, (_, own, _) in reported(report).items()} == {"0": True, "1": True}
    assert [each["layer"] for each in report["unpaired"]] == ["2"]


class Float(ConvNet):
    """The fixture's network, with the arithmetic of a FloatFunctional."""

    def __init__(self):
        super().__init__()
        self.skip.add_relu, self.join.cat = lambda a, b: (a + b).relu(), torch.cat


@pytest.fixture
def convnet():
    """The float weights behind the fixture were not kept. Its own, dequantized, stand for them."""
    model = Float().eval()
    weights = model.state_dict()
    for name, layer in qconvert.read(CONVNET / "traced.pt").layers.items():
        weights[f"{name}.weight"] = torch.tensor(layer.weight.dequantize())
        if layer.bias is not None:
            weights["bn.bias" if name == "stem" else f"{name}.bias"] = torch.tensor(layer.bias)
    model.load_state_dict(weights)
    return model, inputs_of(CONVNET / "traced.pt")[0]


def test_an_artifact_is_compared_and_drawn_on_any_torch(convnet, compare, cli, tmp_path):
    cli("pack", CONVNET / "traced.pt", "-o", "model.safetensors")
    report = compare("model.safetensors", *convnet, "--plot", "layers.svg")
    own = [each["own_sqnr_db"] for each in report["layers"]]
    assert len(own) == 7 and own == sorted(own) and own[0] > 20 and "warning" not in report["err"]
    assert "stem  (convolution + batch norm + relu)" in (tmp_path / "layers.svg").read_text()


def test_files_of_float_weights(convnet, compare):
    (model, x), file, flags = convnet, CONVNET / "traced.pt", ("--model", f"{__name__}:Float")
    weights, expected = model.state_dict(), compare(file, model, x)["layers"]
    save_file(weights, "plain.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in weights.items()}}, "nested.pth")
    for path in ("plain.safetensors", "nested.pth"):
        assert compare(file, path, x, *flags)["layers"] == expected
    torch.save({"model": weights, "ema": dict(weights)}, "two.pth")
    torch.save({key: value for key, value in weights.items() if key != "bn.running_var"}, "short.pth")
    torch.save(weights | {"fc.bias": torch.ones(3)}, "wide.pth")
    refused = {"two.pth": "several", "short.pth": "lacks bn.running_var", "wide.pth": "fc.bias", file: "is quantized"}
    for path, message in refused.items():
        assert message in compare(file, path, x, *flags, status=3)
    assert "--model" in compare(file, "nested.pth", x, status=3)
    assert "layer fc: its weights are unlike" in compare(file, seeded(Float), x)["err"]


def test_a_layer_is_not_compared_without_the_batch_norm_in_it(convnet, compare):
    assert "may be fused into it" in compare(CONVNET / "traced.pt", *convnet, "--module", "stem", status=3)


def test_values_that_are_not_finite_give_no_figure(convnet, compare):
    model, x = convnet
    report = compare(CONVNET / "traced.pt", model, torch.full_like(x, torch.inf))
    assert not report["layers"] and {each["reason"] for each in report["unpaired"]} == {
        "its values hold NaN or infinity"
    }


@pytest.mark.old_kernels
def test_a_class_with_lazy_layers_or_weight_norm_is_compared(compare):
    model, x, inputs = Uncopyable().eval(), IMAGES[:, 0], []
    with torch.no_grad(), model.fc.register_forward_pre_hook(lambda module, args: inputs.append(args[0])):
        expected = model(x)
    torch.save(model.state_dict(), "float.pth")
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
    torch.save(model.state_dict(), "model.pt")
    flags = "--model", "float_classes:Uncopyable", "--batch-size", len(x)
    (layer,) = compare("model.pt", "float.pth", x, *flags)["layers"]
    assert layer["sqnr_db"] == pytest.approx(db(expected, model.fc(inputs[0])), abs=0.1)


def test_a_class_on_the_meta_device_is_refused(compare):
    torch.save(Tagger().state_dict(), "float.pth")
    flags = "--model", "float_classes:OnMeta"
    assert "meta device" in compare(CONVNET / "traced.pt", "float.pth", IMAGES, *flags, status=3)
