"""Checkpoints as other libraries write them, against the models that stock torch saved them from."""

import itertools

import pytest
import torch
from torch import nn

import qconvert
from qconvert import QconvertError, QconvertWarning

tq = pytest.importorskip("torch.ao.quantization", exc_type=ImportError)
pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]
X = torch.randn(4, 3, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mlp():
    return nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 8))


def dynamic(model):
    return tq.quantize_dynamic(model.eval(), {nn.Linear}, inplace=True)


def assert_runs_as(model, architecture, path="saved.pt", **options):
    got = qconvert.load(path, model=architecture, backend="exact", engine="fbgemm", **options)(X)
    torch.testing.assert_close(got, model(X), rtol=0, atol=1e-5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = mlp()
        self.register_buffer("gate", (torch.rand(3, 8) < 0.5).to_sparse())
        self.register_buffer("shift", torch.randn(3, 8).relu().to_sparse_csr())

    def forward(self, x):
        return self.head(x) * self.gate.to_dense() + self.shift.to_dense()


@pytest.mark.parametrize("whole", [False, True])
def test_sparse_buffers_survive_packing_unpacking_and_migrating(whole, cli):
    model = dynamic(Gated())
    torch.save(model if whole else model.state_dict(), "saved.pt")
    cli("pack", "saved.pt", "-o", "packed.safetensors")
    cli("migrate", "saved.pt", "-o", "migrated.pt")
    for path in ("saved.pt", "packed.safetensors", "migrated.pt"):
        assert_runs_as(model, Gated(), path)
    cli("unpack", "packed.safetensors", "--to", "state-dict", "-o", "unpacked.pt")
    unpacked = torch.load("unpacked.pt")
    torch.testing.assert_close([unpacked["gate"], unpacked["shift"]], [model.gate, model.shift], rtol=0, atol=0)


def test_sparse_index_out_of_range_is_refused():
    damaged = torch.sparse_coo_tensor([[0], [99]], [True], (3, 8), check_invariants=False)
    torch.save(dynamic(Gated()).state_dict() | {"gate": damaged}, "saved.pt")
    with pytest.raises(QconvertError, match="sparse tensor gate is damaged"):
        qconvert.load("saved.pt", model=Gated())


def test_settings_among_the_weights_are_named_and_migrated(cli):
    model = dynamic(mlp())
    settings = {
        "best_configure": {"op": {("0", "Linear"): "int8"}},
        ("2", "Linear"): 8,
        "epoch": 3,
        "args": {"lr": 0.1},
    }
    weights = model.state_dict()
    weights.update(settings)
    torch.save(weights, "saved.pt")
    with pytest.warns(QconvertWarning) as said:
        assert_runs_as(model, mlp())
    on_reading, on_loading = (str(each.message) for each in said if each.category is QconvertWarning)
    assert on_reading.endswith("are ignored: 2.Linear, best_configure")
    assert on_loading.endswith(": epoch, args")
    cli("migrate", "saved.pt", "-o", "migrated.pt")
    assert {key: torch.load("migrated.pt")[key] for key in settings} == settings
    torch.save(weights | {"mean": torch.ones(3)}, "saved.pt")
    with pytest.raises(QconvertError, match=r"unexpected: mean\."):
        qconvert.load("saved.pt", model=mlp())


def test_prefix_is_that_of_the_one_quantized_module_that_fits():
    model = dynamic(mlp())
    inner = nn.ModuleDict({"net": nn.DataParallel(model)})
    wrapper = nn.ModuleDict({"teacher": mlp(), "model": inner, "loss": nn.NLLLoss(torch.ones(8))})
    torch.save({"epoch": 3, "state_dict": wrapper.state_dict()}, "saved.pt")
    with pytest.warns(QconvertWarning, match=r"prefix model\.net\. is taken off .*outside it: teacher, loss$"):
        assert_runs_as(model, mlp())


@pytest.mark.parametrize("whole", [False, True])
def test_key_chooses_where_the_prefix_is_ambiguous(whole):
    wrapper = dynamic(nn.ModuleDict({"model": mlp(), "ema": mlp()}))
    torch.save({"state": wrapper if whole else wrapper.state_dict()}, "saved.pt")
    with pytest.raises(QconvertError, match=r"under ema and under model\. .*--key: 'state\.ema', 'state\.model'"):
        qconvert.load("saved.pt", model=mlp())
    for name, model in wrapper.items():
        assert_runs_as(model, mlp(), key=f"state.{name}")


def test_stubs_on_the_wrapper_are_kept():
    wrapper = nn.Sequential()
    wrapper.quant, wrapper.net, wrapper.dequant = tq.QuantStub(), mlp(), tq.DeQuantStub()
    wrapper.qconfig = tq.default_qconfig
    tq.prepare(wrapper.eval(), inplace=True)(X)
    torch.save(tq.convert(wrapper, inplace=True).state_dict(), "saved.pt")
    assert_runs_as(wrapper, mlp())


FORMS = {
    "weight_g and weight_v": nn.utils.weight_norm,
    "parametrized": nn.utils.parametrizations.weight_norm,
    "removed": lambda module, **_: module,
}


class Normed(nn.Module):
    def __init__(self, form):
        super().__init__()
        norm = FORMS[form]
        self.head, self.line = mlp(), norm(nn.Conv1d(3, 4, 3), dim=2)
        self.up, self.out = norm(nn.ConvTranspose1d(4, 4, 2), dim=0), norm(nn.Linear(7, 5), dim=None)

    def forward(self, x):
        return self.out(self.up(self.line(self.head(x))))


@pytest.mark.parametrize("saved, today", itertools.permutations(FORMS, 2))
def test_weight_norm_in_one_form_runs_in_another(saved, today):
    model = Normed(saved)
    dynamic(model.head)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= torch.rand_like(parameter) + 0.5
            if name == "up.weight":
                parameter[0] = 0
    torch.save(model.state_dict(), "saved.pt")
    with pytest.warns(QconvertWarning, match=f"from {saved} into {today}: line.weight, up.weight, out.weight$"):
        assert_runs_as(model, Normed(today))
    if saved == "weight_g and weight_v":  # a pickled module also holds the stale weight of its last call
        model.line.weight_g.data *= 2
        torch.save(model, "saved.pt")
        assert_runs_as(model, Normed(today))
    elif saved == "removed":
        torch.save(dynamic(model).state_dict(), "saved.pt")
        assert_runs_as(model, Normed(today))


def test_weight_in_two_forms_is_refused():
    model = Normed("parametrized")
    dynamic(model.head)
    torch.save(model.state_dict() | {"line.weight": torch.ones(4, 3, 3)}, "saved.pt")
    with pytest.raises(QconvertError, match="layer line: the file has its weight in two forms"):
        qconvert.load("saved.pt", model=Normed("weight_g and weight_v"))
