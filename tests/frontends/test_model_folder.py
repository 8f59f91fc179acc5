"""A Hugging Face model runs from its state dict and its folder."""

import json
import socket
import sys
from collections import OrderedDict
from functools import reduce

import numpy as np
import pytest
import torch
from torch.ao.quantization import quantize_dynamic

import qconvert
from qconvert.frontends.eager import import_architecture

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")]

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
IDS = torch.tensor([[5, 9, 3, 41, 7, 22]])


@pytest.fixture(autouse=True)
def no_network(tmp_path, monkeypatch):
    """Nothing can connect, and a test fails if anything tried to."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.chdir(tmp_path)
    torch.backends.quantized.engine = "fbgemm"
    with torch.no_grad():
        yield
    assert not tried


def saved(name, layers=frozenset({torch.nn.Linear}), **settings):
    """Writes the folder `hf` and the state dict `m.pth`, and returns stock torch's quantized model."""
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**(T5 if name.startswith("T5") else SIZES) | settings)).eval()
    model.save_pretrained("hf")
    quantized = quantize_dynamic(model, set(layers))
    torch.save(quantized.state_dict(), "m.pth")
    return quantized


def change(file="hf/config.json", **settings):
    with open(file) as opened:
        changed = json.load(opened) | settings
    with open(file, "w") as opened:
        json.dump(changed, opened)


def assert_runs_as(stock, model="hf", **inputs):
    loaded = qconvert.load("m.pth", model=model)
    assert type(loaded) is type(stock)
    assert torch.equal(loaded(IDS, **inputs)[0], stock(IDS, **inputs)[0])
    return loaded


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_folder_gives_stocks_bits_with_the_buffers_that_no_file_holds(name, tmp_path):
    stock = saved(name)
    assert_runs_as(stock)
    assert_runs_as(stock, tmp_path / "hf" / "config.json")
    assert all(each.is_meta for each in import_architecture("hf").parameters())
    assert not torch.nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("BertModel", ["BertForMaskedLM"]),
        ("BertForSequenceClassification", ["BertModel"]),
        ("BertForTokenClassification", None),
    ],
)
def test_the_keys_choose_the_class_where_the_config_does_not(name, named):
    stock = saved(name)
    change(architectures=named)
    with pytest.warns(qconvert.QconvertWarning, match=f"own {name}"):
        assert_runs_as(stock)


def test_a_model_without_its_tied_head_is_not_given_one():
    stock = saved("T5Model")
    change(architectures=["T5ForConditionalGeneration"])
    assert_runs_as(stock, decoder_input_ids=IDS)


def test_a_tied_weight_may_be_saved_under_one_name():
    stock = saved("LlamaForCausalLM", {"model.layers"}, tie_word_embeddings=True)
    state = stock.state_dict()
    del state["lm_head.weight"]
    torch.save(state, "m.pth")
    assert_runs_as(stock)


def test_the_keys_of_an_older_release_are_renamed():
    stock, pixels = saved("ViTForImageClassification", image_size=8, patch_size=4), torch.randn(1, 3, 8, 8)
    older = {
        "vit.layers.": "vit.encoder.layer.",
        **{f"attention.{name[0]}_proj": f"attention.attention.{name}" for name in ("query", "key", "value")},
        "attention.o_proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    }

    def renamed(table):
        return OrderedDict((reduce(lambda x, pair: x.replace(*pair), older.items(), k), v) for k, v in table.items())

    state = renamed(stock.state_dict())
    state._metadata = renamed(stock.state_dict()._metadata)
    assert "vit.encoder.layer.0.attention.attention.key.scale" in state
    torch.save(state, "m.pth")
    assert torch.equal(qconvert.load("m.pth", model="hf")(pixels).logits, stock(pixels).logits)


def test_buffers_that_an_older_release_saved_are_ignored():
    stock = saved("LlamaForCausalLM")
    state = stock.state_dict()
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = stock.model.rotary_emb.inv_freq
    torch.save(state, "m.pth")
    assert_runs_as(stock)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generate_follows_the_folders_settings(file, tmp_path):
    stock = saved("LlamaForCausalLM")
    (tmp_path / "hf/generation_config.json").write_text("{}")
    if file == "config.json":
        (tmp_path / "hf/generation_config.json").unlink()
    settings = {"max_length": 11, "min_length": 11, "repetition_penalty": 5.0}
    change(f"hf/{file}", **settings)
    assert torch.equal(qconvert.load("m.pth", model="hf").generate(IDS), stock.generate(IDS, **settings))


def test_no_setting_makes_it_fetch_or_import_anything(tmp_path):
    stock, kernel = saved("LlamaForCausalLM"), "someone/kernel"
    (tmp_path / "hf/remote.py").write_text("open('imported', 'w')")
    change(
        attn_implementation=kernel,
        _attn_implementation_internal=kernel,
        experts_implementation=kernel,
        dtype="bfloat16",
        torch_dtype="hub",
        quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True},
        auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"},
    )
    with pytest.warns(qconvert.QconvertWarning, match="auto_map is not followed"):
        assert_runs_as(stock)
    assert not (tmp_path / "imported").exists()


@pytest.mark.skipif(transformers.__version__ < "5", reason="older releases have no such function without kernels")
def test_a_class_that_asks_for_a_kernel_of_the_hub_gets_none(monkeypatch):
    from transformers.integrations import hub_kernels

    stock, loaded, post_init = saved("BertModel"), [], transformers.BertModel.post_init

    def asking(self):
        with pytest.raises(FileNotFoundError):
            hub_kernels.get_kernel("someone/kernel")
        post_init(self)

    monkeypatch.setattr(hub_kernels, "get_kernel", loaded.append)
    monkeypatch.setattr(transformers.BertModel, "post_init", asking)
    assert_runs_as(stock)
    assert not loaded and hub_kernels.get_kernel == loaded.append


def test_the_user_is_not_asked_to_run_the_remote_code_of_a_part(tmp_path, monkeypatch):
    asked, decoder = [], {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "remote.Own"}}
    settings = {"model_type": "encoder-decoder", "encoder": SIZES | {"model_type": "bert"}, "decoder": decoder}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"architectures": ["EncoderDecoderModel"]}))
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    with pytest.raises(qconvert.QconvertError, match="needs the remote code"):
        import_architecture(".")
    assert not asked


def test_an_adapter_is_said_to_be_left_out(tmp_path):
    stock = saved("BertModel")
    (tmp_path / "hf/adapter_config.json").write_text("{}")
    with pytest.warns(qconvert.QconvertWarning, match="adapter is not applied"):
        assert_runs_as(stock)


def test_no_output_replaces_the_folders_files(cli, tmp_path):
    saved("BertModel")
    before = [path.read_bytes() for path in sorted((tmp_path / "hf").iterdir())]
    for command in "pack", "unpack --to plain":
        assert "would be lost" in cli(*command.split(), "m.pth", "--model", "hf", "-o", "hf/config.json", status=3).err
    with pytest.raises(qconvert.QconvertError, match="not an artifact"):
        qconvert.save(qconvert.load("m.pth", model="hf"), "hf/model.safetensors")
    assert [path.read_bytes() for path in sorted((tmp_path / "hf").iterdir())] == before


def test_a_layer_named_attention_keeps_its_bias_behind_a_prefix():
    def made():
        model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
        model.pooler.attention = torch.nn.Linear(16, 1)
        return model

    stock = quantize_dynamic(made(), {"encoder"})
    torch.save(torch.nn.ModuleDict({"net": stock}).state_dict(), "m.pth")
    with pytest.warns(qconvert.QconvertWarning, match="prefix"):
        assert torch.equal(assert_runs_as(stock, made()).pooler.attention.bias, stock.pooler.attention.bias)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "remote.Own"}}, "remote code"),
        ({"architectures": ["OwnBert"], "auto_map": {"AutoModel": "remote.OwnBert"}}, "remote code"),
        ({"architectures": ["OwnBert"]}, "no class OwnBert. If the model is a BertForMaskedLM or a BertLMHeadModel"),
        ({"architectures": ["pipeline"]}, "several classes fit"),
        ({"model_type": "own"}, "no model type 'own'"),
        ({"model_type": None}, "no model_type"),
        ({"num_attention_heads": 5}, "cannot build"),
        ({"hidden_size": 32}, "wrongly shaped"),
        ({"num_hidden_layers": 2}, "missing from the file: bert.encoder.layer.1"),
    ],
)
def test_a_config_that_does_not_give_the_model_is_refused(settings, message):
    saved("BertForMaskedLM")
    change(**settings)
    with pytest.raises(qconvert.QconvertError, match=message):
        qconvert.load("m.pth", model="hf")


@pytest.mark.skipif(transformers.__version__ < "5", reason="older releases do not look a backbone up")
def test_a_backbone_is_not_looked_up_on_the_hub(tmp_path):
    settings = {"model_type": "detr", "backbone": "someone/backbone", "use_timm_backbone": False}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(qconvert.QconvertError, match="only on the hub"):
        import_architecture(".")


def test_what_is_missing_is_named_with_its_remedy(cli, tmp_path, monkeypatch):
    saved("BertModel")
    run = "run", "--input", "ids.npy", "-o", "out.npz"
    np.save("ids.npy", IDS.numpy())
    assert "save_pretrained" in cli(*run, "m.pth", "--model", ".", status=3).err
    assert "nothing is downloaded" in cli(*run, "m.pth", "--model", "someone/model", status=3).err
    (tmp_path / "m.pth").rename("hf/m.pth")
    assert "--model hf is enough" in cli(*run, "hf/m.pth", status=3).err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in cli(*run, "hf/m.pth", "--model", "hf", status=3).err
    (tmp_path / "hf/config.json").write_text("{")
    assert "JSON" in cli(*run, "hf/m.pth", "--model", "hf", status=3).err


def test_the_commands_take_a_folder(cli):
    stock, given = saved("LlamaForCausalLM", initializer_range=0.05), ("--model", "hf", "--input", "ids.npy")
    np.save("ids.npy", IDS.numpy())
    cli("run", "m.pth", *given, "--method", "decode", "-o", "out.npz")
    assert np.array_equal(next(iter(np.load("out.npz").values())), stock(IDS).logits)
    assert "checked against" in cli("unpack", "m.pth", *given, "--to", "float", "-o", "float.safetensors").out
    assert "lm_head" in cli("evaluate", "m.pth", *given, "--float", "hf/model.safetensors").out
