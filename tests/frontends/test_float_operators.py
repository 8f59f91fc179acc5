"""Models that torch converts and then cannot run. The float model, or torch's float kernels, give the answers."""

import copy
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError, QconvertWarning
from qconvert.backends import available_backends
from qconvert.frontends import compile_model
from qconvert.model import catalog
from qconvert.runtime.dispatcher import takes_only_floats
from qconvert.runtime.registry import FALLBACKS
from qconvert.verify.check import ModelCall, verify

tq = pytest.importorskip("torch.ao.quantization", exc_type=ImportError)
recipes = pytest.importorskip("quantization_recipes", exc_type=ImportError)
pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))
BACKENDS = [name for name in ("exact", "native") if name in available_backends(torch.device("cpu"))]


class Net(nn.Module):
    """`middle` is given a quantized tensor. It is a module, or a function of this module and that tensor."""

    def __init__(self, middle=None, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.first, self.last = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 3, 1)
        self.middle = middle
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        x = self.first(self.quant(x))
        return self.dequant(self.last(self.middle(x) if isinstance(self.middle, nn.Module) else self.middle(self, x)))


class Yolo(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quant, self.dequant, self.join = tq.QuantStub(), tq.DeQuantStub(), nn.quantized.FloatFunctional()
        self.stem, self.inner, self.head = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Linear(12, 5)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        x = self.quant(x)
        y = self.stem(x)
        self.act(y)
        y = y + self.act(self.inner(y))
        return self.dequant(self.head(self.join.cat([x, y], 1).permute(0, 2, 3, 1)))


def converted(model, x=X, qconfig=None):
    torch.backends.quantized.engine = "fbgemm"
    return recipes.static(qconfig=qconfig)(copy.deepcopy(model).eval(), (x,))


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(model, form="state dict", convert=converted, **options):
        path = tmp_path / "model.pt"
        if form == "scripted":
            torch.jit.script(convert(model)).save(path)
            return qconvert.load(path, engine="fbgemm", **options)
        torch.save(convert(model).state_dict(), path)
        return qconvert.load(path, model=model, engine="fbgemm", **options)

    with torch.no_grad():
        yield saved_and_loaded


def assert_near(got, want, share=0.02):
    assert type(got) is torch.Tensor and got.shape == want.shape
    assert (got - want).abs().mean() < share * (want.max() - want.min())


def add_in_place(self, x):
    alias = x
    x.add_(30)  # far outside the range of its scale
    return alias


def set_channels(self, x):
    x[:, :2] = x[:, :2] * 30
    return x


def write_to_floats(self, x):
    floats = torch.zeros(x.shape)
    floats[:, :2] = x[:, :2]
    floats[:, 2:].copy_(x[:, 2:])
    floats += x
    return floats


def augmented(self, x):
    x *= 3
    x /= 2
    x **= 2
    return x


FUNCTIONS = {
    "silu": lambda self, x: F.silu(x),
    "hardswish": lambda self, x: F.hardswish(x, inplace=True),
    "gate": lambda self, x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "arithmetic": lambda self, x: (1 - x) / 2 + 2**x + 1 / (x.abs() + 1) - x**2 + (-x) @ x,
    "augmented": augmented,
    "add_": add_in_place,
    "setitem": set_channels,
    "into floats": write_to_floats,
    "mixed cat": lambda self, x: torch.cat([x[:, :2], x[:, 2:].exp() * 9], 1).view(2, -1).view(x.shape),
    "mixed stack": lambda self, x: torch.stack([x, x + 9]).sum(0),
    "max of two": lambda self, x: torch.max(x, x.flip(1)),
    "softmax": lambda self, x: F.softmax(x, dim=1),
    "normalize": lambda self, x: F.normalize(x),
    "batch_norm": lambda self, x: F.batch_norm(x, torch.ones(4), torch.full((4,), 4.0)),
    "bicubic": lambda self, x: F.interpolate(x, scale_factor=2.0, mode="bicubic"),
    "unfold": lambda self, x: F.unfold(x, 1).view(x.shape),
    "adaptive max pool": lambda self, x: F.adaptive_max_pool2d(x, 2),
    "pool with indices": lambda self, x: F.max_pool2d(x, 2, return_indices=True)[0],
    "float and type_as": lambda self, x: x.float().pow(2).type_as(x),
    "to": lambda self, x: x.to(torch.float64).to(torch.float32),
    "type and new_tensor": lambda self, x: x.type(torch.float32) + x.new_tensor([30.0]),
    "a mask of its type": lambda self, x: x * (x > 0).type_as(x),
    "sigmoid_": lambda self, x: x.sigmoid_(),
    "keyword": lambda self, x: torch.exp(input=x),
    "dequantized twice": lambda self, x: self.dequant(self.dequant(x)),
    "quantized twice": lambda self, x: self.quant(x.clamp(-1, 1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_that_torch_refuses_runs_on_floats(load, tmp_path, name):
    model = Net(FUNCTIONS[name])
    with pytest.raises(Exception, match=r"(?i)quantize|QUInt8"):
        converted(model)(X)
    loaded = load(model)
    with pytest.warns(QconvertWarning, match="stock torch cannot run"):
        assert_near(loaded(X), model(X))
    saved = qconvert.read(tmp_path / "model.pt")
    report = verify(saved, ModelCall(compile_model(saved, model), "forward", [X.numpy()], {}))
    assert report.steps and not [step.reason for step in report.steps if step.verdict != "passed"]


def test_verify_notices_a_wrong_fallback(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(FALLBACKS, "quantized::conv2d", FALLBACKS["quantized::conv2d_relu"])
    assert "it ran conv_dynamic, aten::relu" in cli("verify", *saved_yolo(tmp_path, "scripted"), status=1).err


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_mode_of_padding_runs(load, mode):
    model = Net(lambda self, x: F.pad(x, (1, 2, 0, 1), mode))
    assert_near(load(model)(X), model(X))


def left_float(module):
    module.qconfig = None
    return module


def after_silu(*modules):
    return nn.Sequential(nn.SiLU(), *modules)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.add, self.mul, self.cat = (nn.quantized.FloatFunctional() for _ in range(3))

    def forward(self, x):
        y = self.mul.mul(self.add.add_relu(x, F.silu(x)), x)
        return self.cat.cat([x, self.add.add_scalar(self.mul.mul_scalar(y, 2.0), 1.0)], 2)


MODULES = {
    "Mish": lambda: nn.Mish(inplace=True),
    "Softmax": lambda: nn.Softmax(1),
    "float convolution": lambda: left_float(nn.Conv2d(4, 4, 3)),
    "float norms": lambda: left_float(nn.Sequential(nn.GroupNorm(2, 4), nn.BatchNorm2d(4))),
    "float PReLU": lambda: left_float(nn.PReLU(4)),
    "norms": lambda: after_silu(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(6)),
    "activations": lambda: after_silu(nn.Hardswish(), nn.LeakyReLU(0.3), nn.ReLU6(), nn.Dropout(), nn.MaxPool2d(2)),
    "ELU": lambda: after_silu(nn.Conv2d(4, 4, 1), nn.ELU(0.5)),
    "fused ReLU": lambda: after_silu(nn.intrinsic.ConvReLU2d(nn.Conv2d(4, 4, 3, padding_mode="reflect"), nn.ReLU())),
    "Conv1d": lambda: after_silu(nn.Flatten(2), nn.Conv1d(4, 4, 1), nn.Unflatten(2, (6, 6))),
    "FloatFunctional": Joined,
    "a second QuantStub": lambda: after_silu(tq.QuantStub(), nn.Conv2d(4, 4, 1), nn.Mish()),
}


@pytest.mark.parametrize("form", ["state dict", "scripted"])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_runs_on_the_other_kind_of_tensor(load, cli, tmp_path, name, form):
    model = nn.Sequential(tq.QuantStub(), nn.Conv2d(4, 4, 1), MODULES[name](), nn.Conv2d(4, 3, 1), tq.DeQuantStub())
    loaded = load(model.eval(), form)
    for x in (X, X[:1], X):
        assert_near(loaded(x), model(x))
    if form == "scripted":
        cli("verify", tmp_path / "model.pt", "--shape", "2x4x6x6")


def test_a_module_whose_scale_torch_lost_is_not_run_on_floats_in_its_place(load):
    with pytest.raises(QconvertError, match=r"layer middle\.2: .*lacks its output's scale"):
        load(Net(nn.Sequential(nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ELU())))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_layers_that_take_floats_need_no_dequantstub(load, is_dynamic):
    def middle(self, x):
        return (self.gru(x.flatten(2))[0] + self.linear(x.flatten(2))).view(x.shape)

    def convert(model):
        return tq.quantize_dynamic(converted(model), {"gru", "linear"}) if is_dynamic else converted(model)

    model = Net(middle, gru=left_float(nn.GRU(36, 36)), linear=left_float(nn.Linear(36, 36)))
    assert_near(load(model, convert=convert)(X), model(X), 0.01)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["state dict", "scripted"])
def test_the_next_layer_quantizes_its_input_to_8_bits_and_gives_floats(load, form, backend):
    model = nn.Sequential(tq.QuantStub(), nn.SiLU(), nn.Conv2d(4, 3, 3), tq.DeQuantStub())
    stub, _, conv, _ = converted(model)
    loaded = load(model, form, backend=backend)
    for x in (X, X / 4, X[:1, :, :4], X):
        rounded = torch.quantize_per_tensor_dynamic(F.silu(stub(x).dequantize()), torch.quint8, False).dequantize()
        torch.testing.assert_close(loaded(x), F.conv2d(rounded, conv.weight().dequantize(), conv.bias()))


@pytest.mark.parametrize("form", ["state dict", "scripted"])
def test_it_says_once_what_was_done(load, form):
    loaded = load(Yolo(), form)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (X, X, X[:1]):
            assert_near(loaded(x), Yolo()(x))
    [message] = [str(each.message) for each in caught if each.category is QconvertWarning]
    assert "ran silu, cat on floats" in message and "2 static layers" in message


def test_a_model_that_torch_runs_gets_its_bits_and_no_warning(load):
    model = Net(lambda self, x: x.sigmoid())
    activation, weight = tq.get_default_qconfig("fbgemm")
    stock = converted(model, qconfig=tq.QConfig(activation, weight.with_args(**recipes.SEVEN_BITS)))
    loaded = load(model, convert=lambda _: stock, backend="exact")
    with warnings.catch_warnings(action="error", category=QconvertWarning):
        assert torch.equal(loaded(X), stock(X))


def test_no_operator_that_torch_runs_on_quantized_tensors_is_dequantized():
    def quantized(*shape):
        return torch.quantize_per_tensor(torch.rand(shape), 0.01, 3, torch.quint8)

    row, square, image, indices = quantized(2), quantized(2, 2), quantized(2, 2, 2, 2), torch.tensor([0, 1])
    calls = [(row,), (square,), (image,), ([row, row],), (square, square), (square, 1), (square, indices)]
    calls += [(square, [2, 2]), (square, row, 0, 0), (image, [1, 1, 1, 1])]

    def runs(name):
        for args in calls:
            with suppress(Exception):
                getattr(torch.ops.aten, name.removeprefix("aten::"))(*args)
                return True
        return False

    assert runs("aten::msort")
    assert not list(filter(runs, filter(takes_only_floats, catalog.FLOAT)))


def test_a_class_with_silu_is_refused_for_a_file_with_a_fused_relu(load):
    def with_relu(model):
        return converted(tq.fuse_modules(Net(nn.Sequential(nn.ReLU(), nn.SiLU())).eval(), ["first", "middle.0"]))

    right = Net(nn.Sequential(nn.ReLU(), nn.SiLU()))
    assert_near(load(right, convert=with_relu)(X), right(X))
    with pytest.raises(QconvertError, match=r"layer first: .*fused ReLU, but the architecture has silu"):
        load(Net(nn.SiLU()), convert=with_relu)(X)


def set_item(x):
    x[:, 0] = 30.0
    return x


CLIPPING_WRITES = {
    "masked_fill": lambda x: x.masked_fill(X > 0, value=-30.0),
    "masked_fill_": lambda x: x.masked_fill_(X > 0, torch.tensor(-30.0)),
    "setitem": set_item,
    "copy_": lambda x: x.copy_(30 * X),
    "index_put": lambda x: x.index_put((torch.tensor([0]),), torch.tensor(30.0)),
    "pad": lambda x: F.pad(x, (1, 1), value=30.0),
    "full_like": lambda x: torch.full_like(x, 30.0),
    "new_full": lambda x: x.new_full(x.shape, 30.0),
}


@pytest.mark.parametrize("name", CLIPPING_WRITES)
def test_a_write_beyond_the_range_is_refused_before_a_fallback_and_is_float_after_one(load, tmp_path, name):
    write = CLIPPING_WRITES[name]
    with pytest.raises(QconvertError, match=r"may clip, and stock torch cannot run the silu that follows\. Dequantize"):
        load(Net(lambda self, x: F.silu(write(x))))(X)
    model = Net(lambda self, x: torch.cat([F.silu(x), write(x)], 3))
    assert_near(load(model)(X), model(X), 0.01)
    saved = qconvert.read(tmp_path / "model.pt")
    assert verify(saved, ModelCall(compile_model(saved, model), "forward", [X.numpy()], {})).passed


def test_a_write_that_loses_nothing_may_come_before_a_fallback(load):
    def middle(self, x):
        pooled = F.max_pool2d(F.pad(x.masked_fill(X > 0, 0.0), (0, 1, 0, 1), value=-torch.inf), 2, 1)
        return pooled * torch.full_like(x, 30.0, dtype=torch.float32)

    assert_near(load(Net(middle))(X), Net(middle)(X))


def test_a_write_is_clipped_in_a_model_that_torch_runs(load):
    model = Net(lambda self, x: x.masked_fill(X > 0, -30.0))
    assert torch.equal(load(model, backend="exact")(X), converted(model)(X))


@pytest.mark.parametrize("write", [lambda x: x.mul_(30), lambda x: x.sigmoid_(), lambda x: x.tanh_()])
def test_a_view_that_misses_a_write_in_place_is_refused(load, write):
    def middle(self, x):
        write(x[:, :2])
        return x

    with pytest.raises(QconvertError, match="another view of it in place"):
        load(Net(middle))(X)


def test_a_write_in_place_outlasts_the_call(load):
    loaded = load(Yolo())
    y = loaded.stem(loaded.quant(X))
    want = F.silu(y.dequantize())
    loaded.act(y)
    assert not y.is_quantized and torch.equal(y + 0, want)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.quantize_per_tensor(X, 0.1, 128, torch.quint8)

    def forward(self, x):
        return self.total.add_(x)


def test_a_write_to_a_quantized_attribute_of_a_program_is_refused(load):
    with pytest.raises(QconvertError, match="quantized attributes in place"):
        load(Accumulating(), "scripted", convert=lambda model: model)(X)


def saved_yolo(folder, form):
    np.savez(folder / "x.npz", X.numpy())
    if form == "scripted":
        torch.jit.script(converted(Yolo())).save(folder / "model.pt")
        return folder / "model.pt", "--input", folder / "x.npz"
    torch.save(converted(Yolo()).state_dict(), folder / "model.pt")
    return folder / "model.pt", "--input", folder / "x.npz", "--model", f"{__name__}:Yolo"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["state dict", "scripted"])
def test_it_verifies_without_hazards_of_stock_torch(cli, tmp_path, form, backend):
    done = cli("verify", *saved_yolo(tmp_path, form), "--backend", backend, "--strict")
    assert done.err.count("stock torch cannot run") == 1


def test_without_an_input_each_layer_is_verified_as_the_architecture_has_it(cli, tmp_path):
    path, _, _, *model = saved_yolo(tmp_path, "state dict")
    done = cli("verify", path, *model)
    assert "holds no geometry" not in done.out and "layer inner: saturation" not in done.err


def test_bench_says_once_what_was_done(cli, tmp_path):
    done = cli("bench", *saved_yolo(tmp_path, "scripted"), "--only", "exact", "--only", "legacy", "--seconds", "0")
    assert done.err.count("stock torch cannot run") == 1


@pytest.mark.parametrize(
    ("form", "output"),
    [
        ("state dict", "m.onnx"),
        ("scripted", "m.pt2"),
        *(
            pytest.param(form, output, marks=pytest.mark.slow)
            for form in ("state dict", "scripted")
            for output in ("m.onnx --exact", "m.onnx --weights float", "m.pt2 --target pt2e", "m.pte", "m.tflite")
        ),
        pytest.param("scripted", "m.onnx", marks=pytest.mark.slow),
        pytest.param("state dict", "m.pt2", marks=pytest.mark.slow),
    ],
)
def test_it_exports(cli, tmp_path, form, output):
    name, *options = output.split()
    pytest.importorskip({"m.pte": "executorch", "m.tflite": "ai_edge_litert"}.get(name, "torch"))
    done = cli("export", *saved_yolo(tmp_path, form), "-o", tmp_path / name, *options)
    assert done.err.count("stock torch cannot run") == 1
    cli("run", tmp_path / name, "--input", tmp_path / "x.npz", "-o", tmp_path / "y.npy")
    assert_near(torch.from_numpy(np.load(tmp_path / "y.npy")), Yolo()(X).detach())


def test_a_submodule_gets_the_kind_of_tensor_that_the_whole_model_gives_it(cli, tmp_path):
    saved = saved_yolo(tmp_path, "scripted")
    done = cli("run", *saved, "--module", "stem", "-o", tmp_path / "y.npy")
    assert "stock torch cannot run" not in done.err
    np.savez(tmp_path / "x.npz", (x := X.repeat(1, 2, 1, 1)).numpy())
    cli("run", *saved, "--module", "inner", "-o", tmp_path / "y.npy")
    assert_near(torch.from_numpy(np.load(tmp_path / "y.npy")), Yolo().inner(x).detach())
