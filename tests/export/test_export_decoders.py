"""Exports of models that generate text, against stock torch."""

import numpy as np
import onnxruntime
import pytest
import torch
from small_models import opened, runner
from torch import nn
from torch.nn import functional

from qconvert.errors import QconvertWarning, Unsupported
from qconvert.export.capture import capture
from qconvert.export.checks.own_noise import own_noise
from qconvert.export.example import Example
from qconvert.export.exporter import export
from qconvert.export.model_outputs import outputs_of

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
EXAMPLE = {"input_ids": np.array([[0, 5, 6, 7], [3, 9, 8, 4]]), "attention_mask": np.array([[0, 1, 1, 1], [1] * 4])}
STEPS = 5


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(got, wanted):
    """A value may round the other way in a dynamic layer, which moves a few outputs."""
    errors = np.abs(np.asarray(got) - np.asarray(wanted)) / np.ptp(np.asarray(wanted))
    assert np.median(errors) < 1e-4
    assert errors.max() < 0.03


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, past, mask):
        keys = torch.cat([past, self.project(x)], 1)
        allowed = (torch.arange(keys.shape[1]) <= torch.arange(x.shape[1])[:, None] + past.shape[1]) & mask[:, None]
        heads = [each[:, None] for each in (x, keys, keys, allowed)]
        return functional.scaled_dot_product_attention(*heads), keys


def step_inputs(batch, new, past):
    """The first token is padding, so with an empty cache it may see no key."""
    return torch.randn(batch, new, 8), torch.randn(batch, past, 8), (torch.arange(past + new) > 0).repeat(batch, 1)


@pytest.mark.parametrize(
    ("example", "suffix"),
    [
        ((1, 1, 5), ".onnx"),
        ((2, 3, 0), ".onnx"),
        slow((2, 3, 3), ".onnx"),
        slow((2, 3, 4), ".pt2"),
    ],
)
def test_a_mask_is_found_to_be_as_long_as_the_cache_and_the_new_tokens(example, suffix, tmp_path):
    compiled, model = opened(Step, "state dict", tmp_path)
    done = export(compiled, path := tmp_path / f"step{suffix}", step_inputs(*example), dynamic=[("x", 1), ("past", 1)])
    assert done.inputs == {"x": (None, None, 8), "past": (None, None, 8), "mask": (None, None)}
    run = runner(path)
    for sizes in (3, 4, 0), (1, 1, 9), (2, 5, 2):
        inputs = step_inputs(*sizes)
        for got, wanted in zip(run(*inputs), model(*inputs), strict=True):
            assert_close(got, wanted)


@pytest.mark.slow
def test_a_mask_grows_with_the_new_tokens_beside_a_fixed_cache(tmp_path):
    compiled, model = opened(Step, "state dict", tmp_path)
    done = export(compiled, path := tmp_path / "step.onnx", step_inputs(2, 3, 4), dynamic=[("x", 1)])
    assert done.inputs == {"x": (None, None, 8), "past": (None, 4, 8), "mask": (None, None)}
    inputs = step_inputs(3, 6, 4)
    assert_close(runner(path)(*inputs)[0], model(*inputs)[0])


class FirstStepDiffers(Step):
    def forward(self, x, past):
        return torch.cat([past, self.project(x) * (1 if past.shape[1] else 1.01)], 1)


def test_another_path_for_an_empty_cache_is_not_lost_in_the_tolerance(tmp_path):
    compiled, _ = opened(FirstStepDiffers, "state dict", tmp_path)
    with pytest.raises(Unsupported, match=r"past:1 dynamic, it takes another branch .* \(2, 0, 8\)"):
        export(compiled, tmp_path / "step.onnx", step_inputs(2, 3, 0)[:2], dynamic=[("past", 1)])


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.other = (nn.Embedding(2000, 16) for _ in range(3))
        self.tied.weight, self.head = self.first.weight, nn.Linear(16, 4)

    def forward(self, ids):
        return self.head(self.first(ids) - 2 * self.tied(ids + 1) + self.other(ids))


@pytest.mark.parametrize("suffix", [".onnx", slow(".pt2")])
def test_tied_tables_are_stored_once(suffix, tmp_path):
    compiled, model = opened(Tables, "state dict", tmp_path)
    export(compiled, path := tmp_path / f"model{suffix}", [ids := torch.randint(1000, (2, 5))])
    assert round(path.stat().st_size / model.first.weight.nbytes - 0.25) == 2
    assert_close(runner(path)(ids)[0], model(ids))


class Chaotic(nn.Module):
    """Each layer magnifies the rounding of those before it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def forward(self, x):
        x = x * torch.sigmoid(x + 100)  # a float operator, which leaves the example's ties as they are
        for layer in self.layers:
            x = torch.sin(layer(x) * 12)
        return x


class OnlyLayers(Chaotic):
    def forward(self, x):
        return self.layers[1](self.layers[0](x).relu())


def ties():
    steps = torch.randint(127, (32, 256)) + 0.5
    steps[0, :2] = torch.tensor([0, 127])
    return steps * 0.0123


def test_drift_is_accepted_where_the_model_moves_as_far_from_itself(tmp_path):
    compiled, _ = opened(Chaotic, "state dict", tmp_path)
    with pytest.warns(QconvertWarning, match="The model itself moves by"):
        export(compiled, tmp_path / "model.onnx", [ties()])


def test_a_model_whose_bits_a_file_can_have_has_no_noise_to_excuse_it(tmp_path):
    compiled, _ = opened(OnlyLayers, "state dict", tmp_path)
    example = Example.of(compiled, "forward", [x := ties()], {})
    assert own_noise(capture(example, set()).graph, compiled.backend, [x.numpy()], outputs_of(example, [x])) == 0


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Saves a quantized model, and returns it with the options that open it."""
    tiny = pytest.importorskip("tiny_transformers")
    monkeypatch.chdir(tmp_path)

    def make(name, example=EXAMPLE):
        torch.manual_seed(0)
        model = torch.ao.quantization.quantize_dynamic(getattr(tiny, name)().eval(), {nn.Linear})
        torch.save(model.state_dict(), "state.pth")
        np.savez("prompt.npz", **example)
        return model, ["state.pth", "--model", f"tiny_transformers:{name}", "--input", "prompt.npz"]

    return make


def generated(model, prompt):
    """Stock's tokens and logits. Its head gets every position, as an export's does, since that sets its scale."""
    options = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True}
    options |= {} if model.config.is_encoder_decoder else {"logits_to_keep": 0}
    generate = pytest.importorskip("transformers").GenerationMixin.generate  # Whisper's own wants a language
    result = generate(model, **{name: torch.tensor(x) for name, x in prompt.items()}, **options)
    return zip(result.sequences[:, -STEPS:].T.numpy(), result.logits, strict=True)


def fed_back(session, feeds):
    names = [each.name.replace("present", "past_key_values") for each in session.get_outputs()]
    return dict(zip(names, session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()}), strict=True))


def empty_cache(session, batch):
    cache = [each for each in session.get_inputs() if each.name.startswith("past_key_values")]
    return {each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32) for each in cache}


def padded_prompt():
    mask = (np.arange(7) >= np.array([[3], [0], [1]])).astype(np.int64)
    return {"input_ids": np.random.default_rng(0).integers(3, 99, mask.shape) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", ["llama", *map(slow, ["qwen2", "mistral", "gpt2"])])
def test_a_decoder_generates_as_in_stock_torch(name, source, cli):
    model, options = source(name)
    cli("export", *options, "--method", "decode", "-o", "decoder.onnx")
    session, prompt = onnxruntime.InferenceSession("decoder.onnx"), padded_prompt()
    inputs, outputs = ([each.name for each in ports] for ports in (session.get_inputs(), session.get_outputs()))
    assert inputs[:5] == "input_ids attention_mask position_ids past_key_values.0.key past_key_values.0.value".split()
    assert outputs[:3] == ["logits", "present.0.key", "present.0.value"]
    feeds, (ids, mask) = empty_cache(session, 3), prompt.values()
    for tokens, logits in generated(model, prompt):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feeds |= fed_back(session, feeds | {"input_ids": ids, "attention_mask": mask, "position_ids": positions})
        assert_close(feeds["logits"][:, -1], logits)
        ids, mask = tokens[:, None], np.pad(mask, [(0, 0), (0, 1)], constant_values=1)

    np.savez("prompt.npz", **prompt)
    cli("verify", *options, "--method", "decode", "--against", "decoder.onnx")
    cli("run", "decoder.onnx", "--input", "prompt.npz", "-o", "first.npz")
    assert_close(next(iter(np.load("first.npz").values()))[:, -1], next(generated(model, prompt))[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_an_encoder_and_its_decoder_generate_as_in_stock_torch(name, source, cli):
    sounds = np.random.default_rng(0).normal(size=(4, 8, 20)).astype(np.float32)
    example, prompt = (
        ({"input_features": x} for x in np.split(sounds, [1])) if name == "whisper" else (EXAMPLE, padded_prompt())
    )
    model, options = source(name, example)
    for method in "encode", "decode":
        cli("export", *options, "--method", method, "-o", f"{method}.onnx")
        cli("verify", *options, "--method", method, "--against", f"{method}.onnx")
    if name != "whisper":
        assert (
            "its encoder's outputs" in cli("run", "decode.onnx", "--input", "prompt.npz", "-o", "y.npz", status=3).err
        )
    encoder, decoder = map(onnxruntime.InferenceSession, ("encode.onnx", "decode.onnx"))
    assert [each.name for each in decoder.get_inputs()][-4:] == [
        f"past_key_values.1.{part}.{kind}" for part in ("decoder", "encoder") for kind in ("key", "value")
    ]
    feeds, ids = empty_cache(decoder, 3) | fed_back(encoder, prompt), np.ones((3, 1), np.int64)
    feeds |= {
        "encoder_hidden_states": feeds["last_hidden_state"],
        "encoder_attention_mask": prompt.get("attention_mask"),
    }
    for tokens, logits in generated(model, prompt):
        feeds |= fed_back(decoder, feeds | {"input_ids": ids})
        assert_close(feeds["logits"][:, -1], logits)
        ids = tokens[:, None]


@pytest.mark.slow
def test_forward_is_exported_without_its_cache_at_any_length(source, cli):
    model, options = source("llama")
    assert "--method decode" in cli("export", *options, "--dynamic", "input_ids:1", "-o", "model.onnx").err
    prompt = {name: torch.tensor(x) for name, x in padded_prompt().items()}
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(["output_logits"], padded_prompt())
    assert_close(logits, model(**prompt).logits)


@pytest.mark.parametrize(
    ("name", "example", "method", "output", "message"),
    [
        ("mamba", EXAMPLE, "decode", "a.onnx", "not a key and a value for each layer"),
        ("llama", EXAMPLE, "decode", "a.tflite", "has fixed sizes"),
        ("llama", EXAMPLE, "encode", "a.onnx", "has no encoder"),
        ("llama", EXAMPLE | {"labels": np.ones((2, 4))}, "decode", "a.onnx", "labels is not one of"),
        ("llama", EXAMPLE | {"attention_mask": np.ones((2, 3))}, "decode", "a.onnx", "and not (2, 4)"),
    ],
)
def test_what_is_no_step_is_refused(name, example, method, output, message, source, cli, tmp_path):
    if output.endswith(".tflite"):
        pytest.importorskip("ai_edge_litert")
    _, options = source(name, example)
    assert message in cli("export", *options, "--method", method, "-o", output, status=3).err
    assert not (tmp_path / output).exists()
