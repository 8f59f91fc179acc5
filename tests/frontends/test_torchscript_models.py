"""Models that stock torch quantizes and saves here, against what it computes with them."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import qconvert
from qconvert.script.values import leaves

pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]


def both(module, tmp_path):
    """The module with dynamic int8 layers, as stock torch and as qconvert open it."""
    module = torch.ao.quantization.quantize_dynamic(module.eval())
    torch.jit.script(module).save(tmp_path / "model.pt")
    return torch.jit.load(tmp_path / "model.pt"), qconvert.load(tmp_path / "model.pt")


def assert_same(models, call):
    with torch.no_grad():
        expected, got = (list(leaves(call(model))) for model in models)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, gain: float = 2.0, shift: Tensor | None = None):
        y = self.linear(x) * gain
        return y if shift is None else y + shift

    @torch.jit.export
    def count(self, x):
        self.calls += 1
        return self.linear(x) * self.calls

    @torch.jit.export
    def gather(self, x):
        self.total.add_(self.linear(x).sum(0))
        return self.total * 1

    @torch.jit.export
    def use_total(self, x):
        return x * float(self.total[0])

    @torch.jit.export
    def branch(self, x):
        while bool(x.abs().max() > 1):
            x = x / 2
        return self.linear(x) if bool(x.sum() > 0) else -x

    @torch.jit.export
    def positives(self, x):
        found = x[x > 0]
        return found, torch.ones(found.size(0))

    @torch.jit.export
    def overwrite(self, x, y):
        x[:, 0] = 5
        return y + 1


def test_default_and_keyword_arguments(tmp_path):
    models, x = both(Stateful(), tmp_path), torch.randn(3, 4)
    for _ in range(2):
        assert_same(models, lambda model: [model(x), model(x, 3.0), model(x=x, shift=x), model(x, gain=-1.0)])
        assert_same(models, lambda model: model.linear(x))


@pytest.mark.parametrize("methods", [["count"], ["use_total", "gather"], ["branch"], ["positives"]])
def test_branches_on_state_and_values_are_evaluated_on_every_call(methods, tmp_path):
    models = both(Stateful(), tmp_path)
    for scale in (1, -30, 4, 0.1, 9):
        x = torch.randn(3, 4) + scale / 4
        assert_same(models, lambda model, x=x: [getattr(model, name)(x) for name in methods])


def test_one_tensor_given_twice_and_then_two(tmp_path):
    models = both(Stateful(), tmp_path)
    assert_same(models, lambda model: model.overwrite(*[torch.zeros(2, 2)] * 2))
    assert_same(models, lambda model: model.overwrite(torch.zeros(2, 2), torch.zeros(2, 2)))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.rnn = (
            nn.Conv1d(9, 6, 3, padding="same"),
            nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
        )
        self.head = nn.Linear(10, 7)

    def forward(self, sound, lengths):
        spectrum = torch.stft(sound, 16, 8, window=torch.hann_window(16), return_complex=True).abs().log1p()
        frames = functional.silu(self.front(spectrum)).transpose(1, 2)
        packed = nn.utils.rnn.pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
        output, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return {"scores": self.head(output).log_softmax(-1)}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 16, activation="gelu")

    def forward(self, source, target):
        mask = torch.full((target.size(0), target.size(0)), float("-inf")).triu(1)
        return self.head(self.decoder(self.embed(target), self.embed(source), tgt_mask=mask))


PROGRAMS = {
    Speech: lambda size: (torch.randn(2, 16 * size), torch.tensor([3, size])),
    Translator: lambda size: (torch.randint(20, (size, 2)), torch.randint(20, (size - 1, 2))),
}


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_program_at_several_sizes(kind, is_traced, tmp_path):
    module = torch.ao.quantization.quantize_dynamic(kind().eval())
    saved = torch.jit.trace(module, PROGRAMS[kind](5), strict=False) if is_traced else torch.jit.script(module)
    saved.save(tmp_path / "model.pt")
    models = saved, qconvert.load(tmp_path / "model.pt")
    for size in (5, 8, 5):
        inputs = PROGRAMS[kind](size)
        assert_same(models, lambda model, inputs=inputs: model(*inputs))


def test_prelu_keeps_the_gain_that_torch_gives_it_and_says_so(tmp_path):
    module = torch.ao.quantization.QuantWrapper(nn.PReLU(3)).eval()
    module.qconfig = torch.ao.quantization.QConfig(*[torch.ao.quantization.default_observer] * 2)
    x = torch.randn(2, 3, 4, 4)
    torch.ao.quantization.prepare(module, inplace=True)(x)
    torch.jit.script(torch.ao.quantization.convert(module, inplace=True)).save(tmp_path / "model.pt")
    with pytest.warns(qconvert.QconvertWarning, match="layer module: PReLU multiplies positive values by 0.5"):
        got = qconvert.load(tmp_path / "model.pt")(x)
    torch.testing.assert_close(got, module(x), rtol=0, atol=module.module.scale * 1.01)


class Sharing(nn.Module):
    """Each method lets the caller reach something that `forward` reads."""

    def __init__(self):
        super().__init__()
        self.linear, self.sizes = nn.Linear(4, 4), [1, 2]
        self.register_buffer("gain", torch.ones(2))

    def forward(self, x):
        return self.linear(x) * float(self.gain[0]) * self.sizes[0]

    @torch.jit.export
    def with_state(self, x):
        return x * float(self.gain[0]), self.gain[:1], self.sizes

    @torch.jit.export
    def keep(self, gain):
        self.gain = gain


def test_a_change_to_what_was_returned_or_kept_leaves_no_stale_result(tmp_path):
    x = torch.randn(2, 4)

    def calls(model):
        before, (_, gain, sizes) = model(x), model.with_state(x)
        gain.mul_(3)
        sizes[0] = 5
        after = model(x), model(x[:1]), model.with_state(x)[0]
        model.keep(kept := torch.ones(2))
        model(x)
        kept.mul_(7)
        return before, after, model(x)

    assert_same(both(Sharing(), tmp_path), calls)


def test_a_hook_on_the_model_itself_sees_its_result(tmp_path):
    model, seen = both(Sharing(), tmp_path)[1], []
    model.register_forward_hook(lambda module, args, result: seen.append(result))
    assert model(torch.ones(1, 4)) is seen[0]


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.is_fresh, self.hidden = nn.GRUCell(4, 4), True, torch.zeros(0)
        self.register_buffer("first", torch.zeros(1, 4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if self.is_fresh:
            self.hidden, self.is_fresh = self.first, False
        self.hidden = self.cell(x, self.hidden)
        return self.hidden * 1, self.total.add_(x[0]) * 1

    @torch.jit.export
    def reset(self):
        self.is_fresh = True


def test_a_model_with_state_runs_as_a_plan(tmp_path, monkeypatch):
    models, chunks = both(Streaming(), tmp_path), torch.randn(6, 1, 4)

    def stream(model):
        model.reset()
        return [model(chunk) for chunk in chunks], model.hidden

    assert_same(models, stream)
    assert_same(models, stream)
    assert_same(models, stream)
    monkeypatch.setattr("qconvert.frontends.torchscript.source.ScriptSource.run", None)
    assert_same(models, stream)
