"""The submodules, tensors and state dict of a loaded model, and the code that usually surrounds one."""

import copy
import gc
import io
import pickle
import weakref

import make_fx as fx_fixture
import pytest
import torch
from architectures import ConvNet
from cases import CASES, CONVNET, ROOT, inputs_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import qconvert
from qconvert import QconvertError
from qconvert.backends import available_backends

NEWEST = CASES / "torch-2.13"
(X,) = inputs_of(CONVNET / "traced.pt")


def saved(value):
    torch.save(value, stream := io.BytesIO())
    stream.seek(0)
    return stream


def load(name, **options):
    return qconvert.load(CONVNET / f"{name}.pt", model=ConvNet() if name == "state_dict" else None, **options)


def contents(value):
    """Of an entry that stock torch has loaded, as plain Python."""
    if isinstance(value, torch.ScriptObject):
        return contents(value.__getstate__())
    if isinstance(value, torch.Tensor):
        return (value.int_repr().tolist(), value.dequantize().tolist()) if value.is_quantized else value.tolist()
    return list(map(contents, value)) if isinstance(value, list | tuple) else value


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    "name", ["gated/traced", "lstm_dynamic/scripted", "fx_graph/scripted", "embedding_8bit/traced"]
)
def test_names_and_state_dict_are_those_of_stock_torch(name):
    model, stock = qconvert.load(path := NEWEST / f"{name}.pt"), torch.jit.load(path)
    for listing in ("named_modules", "named_children", "named_parameters", "named_buffers"):
        assert list(dict(getattr(model, listing)())) == list(dict(getattr(stock, listing)()))
    assert [each.original_name for each in model.modules()] == [each.original_name for each in stock.modules()]
    want = torch.load(path.with_name("state_dict.pt"), weights_only=False)
    got = torch.load(saved(model.state_dict()), weights_only=False)
    assert {key: contents(value) for key, value in got.items()} == {key: contents(value) for key, value in want.items()}
    model.load_state_dict(want)


@pytest.mark.parametrize("name", ["scripted", "traced", "state_dict"])
def test_a_saved_state_dict_opens_again_with_the_same_bits(name):
    model = load(name)
    state = copy.deepcopy(model.state_dict())
    assert torch.equal(qconvert.load(saved(state), model=ConvNet())(X), model(X))
    assert (
        state["stem.weight"].int_repr().numpy() == qconvert.read(CONVNET / "traced.pt").layers["stem"].weight.values
    ).all()


@pytest.mark.parametrize(
    "path",
    [
        "2.13/convnet/frozen.pt",
        "2.13/embedding_4bit/scripted.pt",
        "1.9/sparse_static/scripted.pt",
        "1.7/convnet_qnnpack/mobile.ptl",
    ],
)
def test_no_layer_is_lost_from_a_state_dict(path):
    def layers(file):
        found = qconvert.read(file).layers.items()
        return {
            name: (each.weight.dequantize().tolist(), each.bias is None or each.bias.tolist()) for name, each in found
        }

    path = CASES / f"torch-{path}"
    assert layers(saved(qconvert.load(path).state_dict())) == layers(path)


def test_a_graph_keeps_its_scales_and_shows_only_the_users_modules():
    folder = ROOT / "fixtures/fx/torch-2.13"
    model, x = qconvert.load(folder / "state_dict.pt", model=fx_fixture.Net()), torch.randn(2, 3, 8, 8)
    assert dict(model.named_modules()).keys() <= dict(fx_fixture.Net().named_modules()).keys()
    for each in (model, qconvert.load(folder / "module.pt")):
        assert torch.equal(qconvert.load(saved(each.state_dict()), model=fx_fixture.Net())(x), model(x))


def test_state_dict_hooks_fire():
    model, prefixes = load("traced"), []
    model.register_state_dict_pre_hook(lambda module, prefix, keep_vars: prefixes.append(prefix))
    model.register_state_dict_post_hook(lambda module, state, prefix, metadata: state.update({f"{prefix}note": 1}))
    assert torch.nn.Sequential(model).state_dict()["0.note"] == 1 and prefixes == ["0."]


def test_a_state_dict_follows_an_assigned_scale():
    model = load("state_dict")
    before, model.fc.scale = model(X), 0.1
    assert not torch.equal(model(X), before)
    assert torch.equal(qconvert.load(saved(model.state_dict()), model=ConvNet())(X), model(X))


@pytest.mark.parametrize("name", ["traced", "state_dict"])
def test_a_module_around_a_loaded_model_is_copied_saved_and_restored(name):
    outer = nn.Sequential(load(name), nn.Linear(10, 2)).eval().to("cpu")
    state, want = copy.deepcopy(outer.state_dict()), outer(X)
    assert {"0.stem.weight", "1.weight"} <= state.keys() and outer.get_submodule("0.fc") is outer[0].fc
    for other in (copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))):
        nn.init.zeros_(other[1].weight)
        other.load_state_dict(state)
        assert torch.equal(other(X), want)
    with pytest.raises(QconvertError, match=r"cannot change a loaded model, and 0\.stem\.bias differs"):
        outer.load_state_dict(state | {"0.stem.bias": state["0.stem.bias"] + 1})
    head = {"1.weight": torch.zeros(2, 10), "1.bias": torch.ones(2)}
    assert "0.stem.weight" in outer.load_state_dict(head, strict=False).missing_keys
    assert outer(X).eq(1).all()
    del state["0.fc.scale"]
    assert tuple(outer.load_state_dict(state | {"0.more": X}, strict=False)) == (["0.fc.scale"], ["0.more"])


@pytest.mark.parametrize("name", ["traced", "state_dict"])
def test_members_that_the_caller_adds_are_trained_saved_and_loaded(name):
    model, head = load(name), nn.Linear(10, 2)
    model.add_module("new_head", head)
    model.fc.register_buffer("mean", torch.zeros(3))
    model.register_buffer("scratch", torch.zeros(3), persistent=False)
    model.fc.mean = torch.ones(3)
    assert model.new_head is head and model.new_head(model(X)).requires_grad
    state = model.state_dict()
    assert state["fc.mean"].tolist() == [1] * 3 and "scratch" not in state
    model.load_state_dict(state | {"new_head.bias": torch.ones(2), "fc.mean": torch.full((3,), 2.0)})
    assert head.bias.tolist() == [1] * 2 and model.fc.mean.tolist() == [2] * 3
    del state["new_head.bias"], state["fc.mean"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["fc.mean", "new_head.bias"]


def test_a_sequential_is_indexed_sliced_and_iterated():
    model, (x,) = qconvert.load(path := NEWEST / "mlp_static/scripted.pt"), inputs_of(path)
    assert list(model) == list(model.children()) and model[-1] is model[len(model) - 1]
    assert torch.equal(model[2:](model[:2](x)), model(x))


def test_asking_a_buffer_for_its_device_keeps_the_plan_and_changing_it_takes_effect():
    model = load("scripted")
    before, scale = model(X), dict(model.named_buffers())["quant.scale"]
    assert (scale.device.type, scale.numel()) == ("cpu", 1) and not model._compiled.source.get_state()
    scale.data.mul_(8)
    other = load("scripted")
    other.quant.scale = other.quant.scale * 8
    assert torch.equal(model(X), other(X)) and not torch.equal(model(X), before)


def test_deleting_a_model_frees_it_at_once():
    model = load("traced")
    model(X), list(model.modules())
    compiled = weakref.ref(model._compiled)
    gc.disable()
    try:
        del model
        assert compiled() is None
    finally:
        gc.enable()


def test_what_only_a_script_module_has_is_explained():
    model = load("traced")
    assert (
        model.code.startswith("def forward(") and "(fc): LoadedModule(" in repr(model) and not hasattr(model, "graph")
    )
    with pytest.raises(QconvertError, match=r"qconvert\.save"):
        model.save("copy.pt")
    with pytest.raises(QconvertError, match="cannot be replaced"):
        model.fc = nn.Identity()


def test_make_fx_records_the_computation_of_the_fast_backend():
    if "fast" not in available_backends(torch.device("cpu")):
        pytest.skip("needs oneDNN")
    model = load("state_dict", backend="fast")
    model(X)
    assert torch.equal(make_fx(lambda x: model(x))(X)(-X), load("state_dict", backend="exact")(-X))


@pytest.mark.parametrize(
    "trace",
    [
        torch.fx.symbolic_trace,
        lambda model: torch.fx.symbolic_trace(nn.Sequential(model)),
        lambda model: torch.vmap(model)(X[None]),
        lambda model: make_fx(lambda x: model(x), tracing_mode="fake")(X),
        pytest.param(lambda model: torch.jit.trace(model, X), marks=pytest.mark.old_kernels),
        pytest.param(lambda model: torch.jit.script(model), marks=pytest.mark.old_kernels),
    ],
)
def test_a_tracer_that_cannot_follow_the_model_is_refused(trace):
    with pytest.raises(QconvertError, match="a loaded model"):
        trace(load("traced"))
