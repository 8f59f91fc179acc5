"""Hooks on the submodules of a loaded model, against those of the same model in Python."""

import copy

import pytest
import torch
from architectures import ConvNet
from cases import CASES, CONVNET, ROOT, inputs_of
from torch import nn

import qconvert
from qconvert import QconvertError

(X,) = inputs_of(CONVNET / "traced.pt")


@pytest.fixture(params=["scripted", "traced", "state_dict"])
def model(request):
    loaded = qconvert.load(CONVNET / f"{request.param}.pt", model=ConvNet() if request.param == "state_dict" else None)
    loaded(X)
    return loaded


def test_a_hook_fires_on_each_call_and_plans_run_again_without_it(model, monkeypatch):
    plain, seen = model(X), []
    with model.stem.register_forward_hook(lambda module, args, output: seen.append((module, output))):
        assert torch.equal(model(X), plain)
        first = seen[0][1].int_repr()
        model(-X)
    model(X)
    monkeypatch.setattr("qconvert.frontends.torchscript.source.ScriptSource.run", None)
    assert torch.equal(model(X), plain)
    monkeypatch.undo()
    assert [module for module, _ in seen] == [model.stem] * 2
    output = seen[0][1]
    assert torch.equal(output.int_repr(), first) and not torch.equal(seen[1][1].int_repr(), first)
    assert torch.equal(first, model.stem(model.quant(X)).int_repr())
    torch.testing.assert_close(
        output.detach().cpu().dequantize(), (first.int() - output.q_zero_point()) * output.q_scale()
    )


def test_what_a_hook_returns_replaces_the_value(model):
    flipped, swapped = model(X.flip(0)), model(-X)
    with model.stem.register_forward_hook(lambda module, args, output: module.forward(model.quant(-X))):
        assert torch.equal(model(X), swapped)
    with model.quant.register_forward_pre_hook(lambda module, args: args[0].flip(0)):
        assert torch.equal(model(X), flipped)
    with model.quant.register_forward_pre_hook(lambda module, args, kwargs: ((-args[0],), kwargs), with_kwargs=True):
        assert torch.equal(model(X), swapped) and torch.equal(copy.deepcopy(model)(X), swapped)


def test_an_exception_of_a_hook_reaches_the_caller_as_it_is(model):
    def stop(*_):
        raise KeyError("enough")

    with model.fc.register_forward_pre_hook(stop), pytest.raises(KeyError, match="enough"):
        model(X)


class Collect(nn.Module):
    def forward(self, x, found: list[torch.Tensor]):
        found.append(x * 2)
        return {"x": x + 1}


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.rnn, self.collect = nn.ModuleList([nn.Tanh(), nn.Sigmoid()]), nn.GRU(2, 2), Collect()

    def forward(self, x):
        for layer in self.layers:
            x = layer(layer(x))
        found = [self.rnn(x)[0]]
        return self.collect(x, found)["x"] + found[-1]


@pytest.mark.old_kernels
@pytest.mark.parametrize("kind", ["script", "trace"])
def test_repeated_calls_overloads_and_shared_lists_are_as_in_python(kind, tmp_path):
    original, x = Reusing().eval(), torch.randn(3, 1, 2)
    (torch.jit.script(original) if kind == "script" else torch.jit.trace(original, x)).save(tmp_path / "model.pt")
    results = []
    for model in (original, qconvert.load(tmp_path / "model.pt")):
        names = []
        for name, module in model.named_modules():
            module.register_forward_hook(lambda *_, name=name, names=names: names.append(name))
        model.layers[-1].register_forward_hook(lambda module, args, output: output * 3)
        if kind == "script":
            model.collect.register_forward_hook(lambda module, args, output: output.update(x=-output["x"]))
        results.append((names, model(x)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1])


def test_a_hook_fires_on_a_scripted_dynamic_lstm():
    model, seen = qconvert.load(path := CASES / "torch-2.13/lstm_dynamic/scripted.pt"), []
    model.rnn.register_forward_hook(lambda module, args, output: seen.append(output))
    model(*inputs_of(path))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("path", "name", "cause"),
    [
        ("cases/torch-2.13/convnet/traced.pt", "bn", "tracing kept no input"),
        ("cases/torch-1.3/mlp_static/traced.pt", "1", "never calls it"),
        ("cases/torch-1.7/convnet_qnnpack/frozen.pt", "stem", "freezing inlined"),
        ("cases/torch-2.13/fx_graph/scripted.pt", "a", "FX graph mode inlined"),
        ("simulated/qat_traced.pt", "4", "folded"),
        ("pt2e/torch-2.14/static.pt2", "stem.0", "folded"),
    ],
)
def test_a_hook_that_could_not_fire_is_refused(path, name, cause):
    module = dict(qconvert.load(ROOT / "fixtures" / path).named_modules())[name]
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with pytest.raises(QconvertError, match=f"layer {name}: a hook cannot fire.*{cause}"):
            register(print)
