"""A pickled module that is made only of torch's own layers and containers runs without its class."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn import intrinsic, quantized
from torch.ao.nn.intrinsic import quantized as fused
from torch.ao.nn.sparse import quantized as sparse

import qconvert
from qconvert.folding.fx import float_modules
from qconvert.script.values import leaves

pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
CASES = Path(__file__).parents[2] / "fixtures/cases"
SHAPES = {0: (3, 4), 1: (2, 4, 8), 2: (2, 4, 6, 8), 3: (2, 4, 4, 6, 8)}


def ranked(names, *arguments, ranks=(1, 2, 3), **options):
    """A row for each class and rank: the class, its arguments, and the rank of its input."""
    return [(f"{name}{rank}d", arguments, options, rank) for name in names.split() for rank in ranks]


def plain(names, *arguments, rank=2, **options):
    return [(name, arguments, options, rank) for name in names.split()]


# `convert` has a quantized class for these, or their operator takes quantized tensors.
QUANTIZABLE = [
    *ranked("Conv ConvTranspose", 4, 4, 3, stride=2, padding=1, groups=2),
    *ranked("Conv", 4, 3, 3, padding=1, padding_mode="reflect", ranks=(1, 2)),
    *ranked("BatchNorm", 4, eps=0.1, ranks=(2, 3)),
    *ranked("InstanceNorm", 4, affine=True),
    *ranked("MaxPool", 3, 2, 1, ceil_mode=True),
    *ranked("AvgPool", 3, 2, 1, count_include_pad=False),
    *ranked("AdaptiveAvgPool", 2),
    *ranked("ConstantPad", 1, 0.5),
    *ranked("ZeroPad", 1),
    *ranked("ReflectionPad", 1, ranks=(1, 2)),
    *plain("ReLU ReLU6 Sigmoid Tanh Hardswish Hardsigmoid Hardtanh Identity Dropout Flatten PReLU"),
    *plain("ReLU ReLU6 Hardtanh", inplace=True),
    *plain("LeakyReLU ELU", 0.3),
    *plain("Linear", 8, 5),
    *plain("LayerNorm", [6, 8]),
    *plain("GroupNorm", 2, 4),
    *plain("ChannelShuffle PixelShuffle PixelUnshuffle", 2),
    *plain("Unflatten", 1, (2, 2)),
    *plain("Upsample UpsamplingNearest2d", scale_factor=2),
]
ONLY_FLOAT = [
    *ranked("Conv", 4, 3, 2, padding="same", bias=False),
    *ranked("Conv", 4, 3, 3, padding=1, padding_mode="circular"),
    *ranked("BatchNorm", 4, track_running_stats=False),
    *ranked("InstanceNorm", 4, track_running_stats=True),
    *ranked("AdaptiveMaxPool", 3),
    *ranked("LPPool", 2, 2),
    *ranked("ReplicationPad ReflectionPad CircularPad", 1),
    *ranked("Dropout"),
    *plain("SiLU SELU Mish GELU GLU LogSigmoid Softsign Tanhshrink Softmax2d RReLU AlphaDropout FeatureAlphaDropout"),
    *plain("GELU", "tanh"),
    *plain("Softmax LogSoftmax Softmin"),
    *plain("Softmax LogSoftmax Softmin", -1),
    *plain("CELU Hardshrink Softshrink", 0.3),
    *plain("Softplus Threshold", 0.5, 2),
    *plain("SyncBatchNorm", 4),
    *plain("RMSNorm", 8),
    *(row for rank in (1, 2, 3) for row in plain("LocalResponseNorm", 3, 0.5, rank=rank)),
    *plain("Unfold", 2, padding=1),
    *plain("Fold", (3, 5), 2, rank=1),
    *plain("AdaptiveAvgPool2d", (None, 3)),
    *plain("MaxPool2d", 2, return_indices=True),
    *plain("Upsample", (7, 9), mode="bicubic"),
    *plain("UpsamplingBilinear2d", scale_factor=1.5),
    *plain("LSTM GRU RNN", 8, 5, 2, bidirectional=True, rank=1),
    *plain("RNN", 8, 5, nonlinearity="relu", bias=False, batch_first=True, rank=1),
    *plain("LSTMCell GRUCell RNNCell", 4, 5, rank=0),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.backends.quantized.engine = "fbgemm"
    with torch.no_grad():
        yield


def made(name, arguments, options, rank):
    layer = getattr(nn, name)(*arguments, **options)
    for key, tensor in layer.state_dict().items():
        if "Norm" in name and key != "num_batches_tracked":
            tensor.uniform_(0.5, 1.5)
    return layer.eval().requires_grad_(False), torch.randn(SHAPES[rank])


def prepared(model, x, qconfig=tq.default_qconfig):
    model.qconfig = qconfig
    model = tq.prepare(model.eval())
    model(x)
    return model


def without_qconfigs(model):
    for each in model.modules():
        vars(each).pop("qconfig", None)  # which cannot be pickled
    return model


def static(x, *layers):
    return tq.convert(prepared(nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub()), x))


def dynamic(*layers, **options):
    return tq.quantize_dynamic(nn.Sequential(*layers).eval(), **options)


def loaded(model, /, **options):
    torch.save(model, "m.pt")
    return qconvert.load("m.pt", backend="exact", engine=torch.backends.quantized.engine, **options)


def assert_same_bits(model, *inputs, stock=None):
    got, wanted = (list(leaves(each(*copy.deepcopy(inputs)))) for each in (loaded(model), stock or model))
    for ours, theirs in zip(got, wanted, strict=True):
        assert torch.equal(*(each.dequantize() for each in (ours, theirs)) if theirs.is_quantized else (ours, theirs))


@pytest.mark.parametrize("row", QUANTIZABLE, ids=lambda row: row[0])
def test_a_layer_between_stubs(row):
    layer, x = made(*row)
    assert_same_bits(static(x, layer), x)


@pytest.mark.parametrize("row", QUANTIZABLE + ONLY_FLOAT, ids=lambda row: row[0])
def test_a_float_layer_after_quantized_ones(row):
    layer, x = made(*row)
    assert_same_bits(nn.Sequential(static(x), layer), x)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_fused_layers(rank):
    conv, x = made(f"Conv{rank}d", (4, 4, 3), {}, rank)
    layers = [getattr(intrinsic, f"ConvReLU{rank}d")(conv, nn.ReLU()), intrinsic.LinearReLU(nn.Linear(6, 3), nn.ReLU())]
    if rank > 1:
        norm, _ = made(f"BatchNorm{rank}d", (4,), {}, rank)
        layers.insert(0, getattr(intrinsic, f"BNReLU{rank}d")(norm, nn.ReLU()))
    assert_same_bits(static(x, *layers), x)
    assert_same_bits(nn.Sequential(static(x), *layers), x)


def test_layers_that_convert_does_not_make_by_default():
    x = torch.randn(SHAPES[2])
    quantize, dequantize = static(x)
    for layer in (quantized.Sigmoid(0.01, 3), quantized.Softmax(1, 1 / 256, 0), tq.QuantStub(), tq.DeQuantStub()):
        assert_same_bits(nn.Sequential(quantize, layer, dequantize), x)


@pytest.mark.parametrize("name", ["LinearTanh", "LinearLeakyReLU", "ConvAdd2d", "ConvAddReLU2d"])
def test_onednns_fused_layers(name):
    torch.backends.quantized.engine = "onednn"
    arguments = {"LinearTanh": (8, 4), "LinearLeakyReLU": (8, 4, 0.2)}.get(name, (4, 4, 1))
    layer, x = (
        getattr(fused, name)(*arguments),
        torch.quantize_per_tensor(torch.randn(SHAPES[2]), 0.1, 60, torch.quint8),
    )
    weight = torch.quantize_per_tensor(torch.randn(layer.weight().shape), 0.05, 0, torch.qint8)
    layer.set_weight_bias(weight, torch.randn(4))
    layer.scale, layer.zero_point = 0.125, 100
    assert_same_bits(layer, *[x] * (1 + ("Add" in name)))


@pytest.mark.parametrize("row", ranked("Conv ConvTranspose", 4, 3, 3, padding=1), ids=lambda row: row[0])
def test_a_dynamic_convolution(row):
    layer, x = made(*row)
    layer.qconfig = tq.default_dynamic_qconfig
    assert_same_bits(getattr(quantized.dynamic, row[0]).from_float(layer), x)


@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
def test_a_block_sparse_layer(engine):
    """Torch has the static one on fbgemm, and the dynamic one on qnnpack."""
    torch.backends.quantized.engine, x = engine, torch.randn(3, 8)
    (layer := nn.Linear(8, 4)).sparse_params = {"sparse_block_shape": (1, 4)}
    if engine == "fbgemm":
        mapping = tq.get_default_static_quant_module_mappings() | {nn.Linear: sparse.Linear}
        assert_same_bits(tq.convert(prepared(tq.QuantWrapper(nn.Sequential(layer)), x), mapping), x)
    else:
        layer.qconfig = tq.default_dynamic_qconfig
        assert_same_bits(sparse.dynamic.Linear.from_float(layer), x)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_linear_layers(dtype):
    layers = nn.Linear(4, 8), nn.Tanh(), intrinsic.LinearReLU(nn.Linear(8, 3), nn.ReLU())
    model = dynamic(*layers, qconfig_spec={nn.Linear, intrinsic.LinearReLU}, dtype=dtype)
    x = torch.randn(3, 4)
    for each in (model, model[0]):
        if dtype == torch.qint8:
            assert_same_bits(each, x)
        else:  # fbgemm adds the products of float16 weights in an order of its own
            assert torch.allclose(loaded(each)(x), each(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"])
def test_a_recurrent_layer_takes_a_state_or_none(name, cli):
    is_cell = name.endswith("Cell")
    options = {} if is_cell else {"num_layers": 2, "bidirectional": True, "batch_first": name == "GRU"}
    layer, x = dynamic(getattr(nn, name)(8, 5, **options))[0], torch.randn((3, 8) if is_cell else SHAPES[1])
    state = layer(x) if is_cell else layer(x)[1]
    assert_same_bits(layer, x)
    assert_same_bits(layer, x, state)
    with pytest.raises(qconvert.QconvertError, match="takes a batch"):
        loaded(layer)(x[0])
    cli("unpack", "m.pt", "--to", "torchscript", "-o", "script.pt")
    assert_same_bits(layer, x, state, stock=torch.jit.load("script.pt"))


@pytest.mark.parametrize("qconfig", [tq.float_qparams_weight_only_qconfig, tq.float_qparams_weight_only_qconfig_4bit])
def test_tables(qconfig):
    ids = torch.tensor([[1, 5, 2], [0, 9, 9]])
    assert_same_bits(dynamic(nn.Embedding(10, 8, padding_idx=0), nn.Linear(8, 2)), ids)
    bag = dynamic(nn.EmbeddingBag(10, 8, mode="sum"), qconfig_spec={nn.EmbeddingBag: qconfig})
    table = dynamic(nn.Embedding(10, 8), qconfig_spec={nn.Embedding: qconfig})
    assert_same_bits(bag, ids)
    # Torch's module reads a table of 4 bits as one of 8, so its operator gives the answer.
    operator = (
        torch.ops.quantized.embedding_byte
        if qconfig.weight().dtype == torch.quint8
        else torch.ops.quantized.embedding_4bit
    )
    assert_same_bits(table, ids[0], stock=lambda x: operator(table[0]._packed_params._packed_weight, x))
    assert_same_bits(bag[0], ids.flatten(), torch.tensor([0, 2]), torch.rand(6))


def test_containers_and_wrappers():
    x, shared = torch.randn(3, 4), nn.Linear(4, 4)
    inner = nn.Sequential(nn.Sequential(shared, nn.ReLU()), nn.Sequential(), shared)
    model = tq.convert(prepared(tq.QuantWrapper(inner), x))
    for whole in (model, nn.DataParallel(model), nn.Sequential(nn.DataParallel(model), nn.Tanh())):
        assert_same_bits(whole, x)
    assert_same_bits({"epoch": 2, "model": model}, x, stock=model)
    assert_same_bits(model.module[0][0], model.quant(x))


def test_what_torch_compile_wraps_runs_and_keeps_its_attributes(cli):
    x, model = torch.randn(3, 4), dynamic(nn.Linear(4, 4))
    model.labels = ["cat", "dog"]
    compiled = torch.compile(model, backend="eager")
    assert_same_bits(nn.Sequential(compiled, nn.Tanh()), x, stock=nn.Sequential(model, nn.Tanh()))
    assert_same_bits(compiled, x, stock=model)
    assert "1 plain value" in cli("unpack", "m.pt", "--to", "float", "-o", "float.safetensors").out


def test_scan_suggests_export_only_if_no_class_is_needed(cli):
    torch.save({"epoch": 1, "model": dynamic(nn.Linear(4, 4))}, "alone.pt")
    torch.save(dynamic(nn.Linear(4, 4), nn.FractionalMaxPool2d(2, 2)), "unknown.pt")
    rows = json.loads(cli("scan", ".", "--json").out)["files"]
    assert [row["export"] for row in rows] == ["qconvert export alone.pt -o alone.onnx", None]


def test_a_module_that_was_saved_in_training_mode_runs_as_in_evaluation():
    model, x = dynamic(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(3, 4)
    assert_same_bits(copy.deepcopy(model).train(), x, stock=model)


def test_an_observer_that_convert_left_behind_is_no_obstacle():
    x = torch.randn(3, 4)
    model = nn.Sequential(static(x), prepared(nn.Sequential(nn.Linear(4, 2)), x))
    assert_same_bits(without_qconfigs(model), x)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_model_that_was_never_converted_runs_as_convert_leaves_it(rank):
    conv, norm, x = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d"), torch.randn(SHAPES[rank])
    layers = [conv(4, 4, 3, 1, 1), norm(4), nn.ReLU(), conv(4, 4, 1), norm(4), conv(4, 4, 3, 2), nn.ReLU()]
    layers += [nn.Hardswish(), nn.GroupNorm(2, 4), nn.PReLU(), nn.ReLU6(), nn.Sigmoid(), nn.Linear(3, 2), nn.Dropout()]
    layers += [norm(4), nn.ReLU()] * (rank == 2)
    groups = [["0", "1", "2"], ["3", "4"], ["5", "6"], *[["14", "15"]] * (rank == 2)]
    model = tq.QuantWrapper(tq.fuse_modules_qat(nn.Sequential(*layers), groups))
    model.qconfig = tq.get_default_qat_qconfig("fbgemm")
    model.module[9].qconfig = tq.default_qat_qconfig  # torch quantizes a PReLU only per tensor
    model = tq.prepare_qat(model)
    model(x)
    stock = tq.convert(model.eval())
    assert_same_bits(without_qconfigs(model), x, stock=stock)


def test_every_float_class_has_a_row():
    with_own_tests = {"Embedding", "MultiheadAttention"}  # only a GraphModule can call the second
    assert float_modules.FLOAT.keys() - {row[0] for row in QUANTIZABLE + ONLY_FLOAT} == with_own_tests


class Doubled(nn.ReLU):
    def forward(self, x):
        return 2 * x


def doubling(module, args, output):
    return 2 * output


def hooked():
    (layer := nn.ReLU()).register_forward_hook(doubling)
    return layer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Doubled, "its module 1.0 is a test_pickled_layers.Doubled"),
        (hooked, "the module 1.0 has a hook"),
        (lambda: nn.utils.weight_norm(nn.Conv1d(3, 2, 1)), "the module 1.0 has a hook"),
    ],
)
def test_a_subclass_or_a_hook_still_needs_the_class(make, cause):
    architecture, x = nn.Sequential(nn.Linear(4, 4), nn.Sequential(make())), torch.randn(3, 4)
    model = dynamic(*architecture)
    with pytest.raises(qconvert.QconvertError, match=f"m.pt: .*{cause}.*--model"):
        loaded(model)
    assert torch.equal(loaded(model, model=architecture)(x), model(x))


def test_fake_quantization_beside_converted_layers_is_refused():
    with pytest.raises(qconvert.QconvertError, match="a part of it has fake quantization"):
        loaded(nn.Sequential(dynamic(nn.Linear(4, 4)), tq.FakeQuantize()))


@pytest.mark.parametrize("path", sorted(CASES.glob("*/mixed_float/module.pt")), ids=lambda path: path.parts[-3])
def test_the_pickles_of_older_releases(path, cli):
    cli("verify", path, "--input", path.with_name("inputs.npz"), "--expect", path.with_name("outputs.npz"))


def small():
    layers = nn.Conv2d(4, 3, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 2)
    return nn.Sequential(tq.QuantStub(), nn.Sequential(*layers), tq.DeQuantStub())


def test_the_commands_take_it_with_and_without_its_class(cli):
    x = torch.randn(SHAPES[2])
    model, given = tq.convert(prepared(small(), x)), ("--input", "x.npy")
    torch.save(model, "m.pt"), np.save("x.npy", x)
    cli("pack", "m.pt", "-o", "m.safetensors", "--engine", "fbgemm")
    for file in ("m.pt", "m.safetensors"):
        for architecture in ((), ("--model", f"{__name__}:small")):
            cli("run", file, *given, *architecture, "--engine", "fbgemm", "-o", "y.npz")
            assert np.array_equal(*np.load("y.npz").values(), model(x))
        cli("unpack", file, "--to", "state-dict", "-o", "state.pt")
        assert torch.load("state.pt").keys() == model.state_dict().keys()
        cli("unpack", file, "--to", "tensors", "-o", "tensors.safetensors")
        cli("unpack", file, "--to", "plain", "-o", "plain.safetensors")
        scales = {key for key in load_file("plain.safetensors") if key.endswith(".scale")}
        assert scales == {"0.scale", "1.0.scale", "1.3.scale"}
    cli("unpack", "m.pt", "--to", "torchscript", "-o", "script.pt")
    assert torch.equal(torch.jit.load("script.pt")(x), model(x))
    assert "--key 1," in cli("run", "m.pt", *given, "--module", "1", "-o", "y.npz", status=3).err
    cli("run", "m.pt", *given, "--module", "1", "--model", f"{__name__}:small", "-o", "y.npz")


@pytest.mark.slow
def test_it_exports_without_its_class(cli):
    x = torch.randn(SHAPES[2])
    model = tq.convert(prepared(small(), x))
    torch.save(model, "m.pt"), np.save("x.npy", x)
    cli("export", "m.pt", "--input", "x.npy", "-o", "m.onnx")
    cli("run", "m.onnx", "--input", "x.npy", "-o", "y.npy")
    assert np.abs(np.load("y.npy") - model(x).numpy()).max() < 1.5 * model[1][3].scale  # one step at most


def test_a_loaded_model_has_stocks_state_dict_and_follows_an_assigned_scale():
    x = torch.randn(SHAPES[2])
    model = tq.convert(prepared(small(), x))
    ours = loaded(model)
    assert ours.state_dict().keys() == model.state_dict().keys()
    ours(x)
    ours.get_submodule("1.3").scale = model[1][3].scale = 0.125
    assert torch.equal(ours(x), model(x))
