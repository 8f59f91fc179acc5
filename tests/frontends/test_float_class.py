"""A loaded float class does at every call what its Python says."""

import copy
import inspect
import pickle
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from architectures import ConvNet
from cases import CONVNET, inputs_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import qconvert
from qconvert import QconvertError, QconvertWarning
from qconvert.frontends import compile_model

STATE_DICT = CONVNET / "state_dict.pt"
(X,) = inputs_of(STATE_DICT)
GAIN, SETTINGS, LOG = 2, {}, []
THIS = sys.modules[__name__]


class Tail(ConvNet):
    """`after` is float code that follows the quantized layers."""

    factor = 2

    def __init__(self, after=None):
        super().__init__()
        self.after, self.gain, self._gain, self.items, self.config = after, 2, 2, [2], SimpleNamespace(gain=2)
        self.register_buffer("shift", torch.ones(10), persistent=False)

    def forward(self, x, *rest):
        return self.after(self, self.logits(x), *rest)

    def logits(self, x):
        return super().forward(x)

    def set_gain(self, gain):
        self.gain = gain


def assert_as_in_python(after, change=lambda model: None):
    """Against the same class, never loaded, that gets its logits from the traced file."""
    plain = Tail(after).eval().requires_grad_(False)
    plain.logits, results = qconvert.load(CONVNET / "traced.pt").forward, []
    for model in (qconvert.load(STATE_DICT, model=Tail(after)), plain):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"GAIN": 2, "SETTINGS": {"gain": 2}, "LOG": []}.items():
                patch.setattr(THIS, name, value)
            patch.setattr(Tail, "factor", 2)
            scaled.gain = 2
            set_enclosed(2)
            found = [model(X), model(-X)]
            change(model)
            results.append([*found, model(X), model(X.flip(1)), len(LOG)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results[0]


def scaled(self, y):
    return y * scaled.gain


def enclosing():
    gain = 2

    def set_gain(value):
        nonlocal gain
        gain = value

    return lambda self, y: y * gain, set_gain


enclosed, set_enclosed = enclosing()


def counting(self, y):
    self.gain += 1
    return y * self.gain


def with_gradient(self, y):
    with torch.enable_grad():
        y = y.clone().requires_grad_()
        return torch.autograd.grad((y @ self.shift).square().sum(), y)[0]


def with_fallback(self, y):
    try:
        return y + torch.linalg.cholesky(y[:1, :1] - y[:1, 1:2])
    except RuntimeError:
        return y


CODE = {
    "containers": lambda self, y: {"top": y.topk(2), "rest": [y[:, 1:], None, y.shape[0]]},
    "a buffer in place": lambda self, y: y + self.shift.add_(1),
    "apply_": lambda self, y: y.apply_(lambda value: value * 2),
    "torch's random": lambda self, y: y + torch.rand_like(y),
    "python's random": lambda self, y: y * random.random() * np.random.rand(),
    "a branch": lambda self, y: y if y[0, 0] > y[0, 1] else -y,
    "numpy": lambda self, y: y * float(y.numpy().max()),
    "a sparse tensor": lambda self, y: y.to_sparse().to_dense(),
    "a counter": counting,
    "a global list": lambda self, y: LOG.append(1) or y,
    "a gradient": with_gradient,
    "an error that it catches": with_fallback,
}


@pytest.mark.parametrize("name", CODE)
def test_the_code_runs_at_every_call(name):
    assert_as_in_python(CODE[name])


CHANGES = {
    "an attribute": (lambda self, y: y * self.gain, lambda model: setattr(model, "gain", 3)),
    "a private attribute": (lambda self, y: y * self._gain, lambda model: setattr(model, "_gain", 3)),
    "a deleted attribute": (lambda self, y: y * getattr(self, "gain", 3), lambda model: delattr(model, "gain")),
    "a new buffer": (
        lambda self, y: y * getattr(self, "extra", 2),
        lambda model: model.register_buffer("extra", torch.tensor(3)),
    ),
    "through a method": (lambda self, y: y * self.gain, lambda model: model.set_gain(3)),
    "a list": (lambda self, y: y * self.items[0], lambda model: model.items.insert(0, 3)),
    "an object": (lambda self, y: y * self.config.gain, lambda model: setattr(model.config, "gain", 3)),
    "a buffer": (lambda self, y: y * self.shift.exp(), lambda model: model.shift.mul_(3)),
    "a global": (lambda self, y: y * GAIN, lambda model: setattr(THIS, "GAIN", 3)),
    "a global dict": (lambda self, y: y * SETTINGS["gain"], lambda model: SETTINGS.update(gain=3)),
    "a class attribute": (lambda self, y: y * getattr(self, "factor", 1), lambda model: setattr(Tail, "factor", 3)),
    "a function's attribute": (scaled, lambda model: setattr(scaled, "gain", 3)),
    "a closure": (enclosed, lambda model: set_enclosed(3)),
    "a hook": (lambda self, y: y, lambda model: model.register_forward_hook(lambda module, args, result: result * 3)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect(name):
    before, _, after, *_ = assert_as_in_python(*CHANGES[name])
    assert not torch.equal(before, after)


class Caching(ConvNet):
    def forward(self, x, cache, options=None):
        cache.append(self.quant(x))
        return cache, options, sum(map(self.dequant, cache))


def test_arguments_and_results_are_the_callers_own_objects():
    model, cache, options = qconvert.load(STATE_DICT, model=Caching()), [], {"mask": np.ones(2)}
    one = model.quant(X).dequantize()
    for count in (1, 2, 3):
        returned, same, total = model(X, cache, options=options)
        assert returned is cache and len(cache) == count and same is options
        assert type(options["mask"]) is np.ndarray and torch.equal(total, sum([one] * count))


def test_quantized_results_pass_between_a_float_class_and_torchscript():
    ours, script = qconvert.load(STATE_DICT, model=Caching()), qconvert.load(CONVNET / "scripted.pt")
    assert torch.equal(script.stem(ours.quant(X)).int_repr(), ours.stem(script.quant(X)).int_repr())
    assert torch.equal(ours(X, cache := [script.quant(X)])[2], 2 * script.quant(X).dequantize()) and len(cache) == 2


def test_it_is_an_instance_of_the_class_with_its_signatures():
    model = qconvert.load(STATE_DICT, model=Caching())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(each) is Caching and isinstance(each.relu, nn.ReLU) and each.forward.__self__ is each
        assert list(inspect.signature(each.forward).parameters) == ["x", "cache", "options"]
        assert (each.relu.original_name, each.stem.original_name) == ("ReLU", "Conv2d")


def test_it_stays_in_evaluation_in_every_method_and_under_autocast():
    architecture = Tail(lambda self, y: self.drop(y) @ y.T)
    architecture.drop = nn.Dropout()
    model = qconvert.load(STATE_DICT, model=architecture)
    logits = model.logits(X)
    model.add_module("head", nn.Dropout().eval())
    assert model.train().head.training
    with torch.autocast("cpu"):
        assert torch.equal(model.forward(X.clone().requires_grad_()), model(X)) and not model(X).requires_grad
        result = model(X)
    assert torch.equal(result, logits @ logits.T)


def test_its_own_exception_reaches_the_caller_as_it_is():
    def refuse(self, y):
        raise KeyError("not normalized")

    with pytest.raises(KeyError, match="not normalized"):
        qconvert.load(STATE_DICT, model=Tail(refuse))(X)


def test_a_loaded_model_that_another_calls_keeps_its_own_backend(monkeypatch):
    inner = qconvert.load(STATE_DICT, model=ConvNet(), backend="exact")
    outer, want = qconvert.load(STATE_DICT, model=Caching()), inner(X)
    outer.quant = inner
    monkeypatch.setattr(outer.forward.setup.backend, "weighted", None)
    assert torch.equal(outer(X, [])[2], want)


def test_a_global_hook_fires():
    model, seen = qconvert.load(STATE_DICT, model=ConvNet()), set()
    model(X)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(type(module))):
        model(X)
    assert ConvNet in seen


def test_torch_compile_leaves_it_as_it_is():
    model = qconvert.load(STATE_DICT, model=ConvNet())
    whole = torch.compile(qconvert.load(STATE_DICT, model=ConvNet()), backend="eager")
    around = torch.compile(lambda x: model(x * 1), backend="eager")
    for step in range(3):
        assert torch.equal(whole(X * step), model(X * step)) and torch.equal(around(X * step), model(X * step))
    with pytest.raises(Exception, match=r"Leave out fullgraph=True"):
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(X)


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.fx.symbolic_trace(model),
        lambda model: torch.vmap(model)(X[None]),
        lambda model: make_fx(lambda x: model(x), tracing_mode="fake")(X),
        lambda model: torch.export.export(model, (X,)),
        pytest.param(lambda model: torch.jit.trace(model, X), marks=pytest.mark.old_kernels),
        pytest.param(lambda model: torch.jit.script(model), marks=pytest.mark.old_kernels),
    ],
)
def test_a_tracer_that_cannot_follow_it_is_refused(trace):
    with pytest.raises(QconvertError, match="a loaded model"):
        trace(qconvert.load(STATE_DICT, model=ConvNet()))


def test_a_state_dict_has_the_graph_of_its_traced_file():
    def nodes(compiled):
        graph = compiled.graph_of("forward", [X], {}).graph
        return [(node.op, node.outputs[0].type) for node in graph.nodes if "::" not in node.op]

    traced = compile_model(qconvert.read(CONVNET / "traced.pt"))
    assert nodes(compile_model(qconvert.read(STATE_DICT), ConvNet())) == nodes(traced)


class FloatHead(ConvNet):
    """Stock torch runs neither SiLU on a quantized tensor, nor a static layer on floats."""

    def forward(self, x):
        features = self.features(x)
        pooled = F.adaptive_avg_pool2d(F.silu(features), 2).flatten(1)
        return self.dequant(features), self.fc(pooled), F.linear(pooled, self.fc.weight, self.fc.bias)


def test_a_static_layer_takes_floats_and_shows_its_weight_without_the_old_kernels():
    with pytest.warns(QconvertWarning, match="ran silu on floats"):
        features, from_layer, from_weight = qconvert.load(STATE_DICT, model=FloatHead())(X)
    recorded, pooled = np.load(CONVNET / "weights.npz"), F.adaptive_avg_pool2d(F.silu(features), 2).flatten(1)
    weight, bias = (torch.from_numpy(recorded[name]) for name in ("fc.dequantized", "fc.bias"))
    torch.testing.assert_close(from_weight, want := F.linear(pooled, weight, bias))
    half_step = pooled.max() / 255 / 2  # the layer rounds its input, which is not negative, to 8 bits
    assert ((from_layer - want).abs() <= half_step * weight.abs().sum(1)).all()


def test_inspect_prints_the_float_operators_of_a_float_class(cli):
    shape = "x".join(map(str, X.shape))
    found = cli("inspect", STATE_DICT, "--graph", "--shape", shape, "--model", f"{__name__}:with_softmax")
    assert "aten::softmax.int(self=%" in found.out and not found.err


def with_softmax():
    return Tail(lambda self, y: y.softmax(1))
