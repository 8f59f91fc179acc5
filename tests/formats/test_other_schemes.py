"""Quantized checkpoints that qconvert does not read are named. fixtures/int8_checkpoints/record_others.py made them."""

import json

import pytest
import safetensors.torch
import torch
from cases import CONVNET
from int8_checkpoints.record import FOLDER, net

import qconvert

OTHERS = {
    "awq": "AWQ weights",
    "bitsandbytes_4bit": "4-bit weights of bitsandbytes",
    "compressed_float8": "float8_e4m3fn weights with a weight_scale (the layout of compressed-tensors)",
    "compressed_int4": "packed weights of compressed-tensors",
    "compressed_int8": "int8 weights with a weight_scale (the layout of compressed-tensors)",
    "gptq": "GPTQ weights",
    "hqq": "HQQ weights",
    "mlx": "packed weights of MLX",
    "quanto_int4": "2-bit or 4-bit weights of optimum-quanto",
    "quanto_int8": "int8 weights of optimum-quanto",
    "torchao_float8": "torchao quantized it as Float8Tensor",
    "torchao_int4": "torchao quantized it as int4",
}
COMMANDS = [
    "inspect",
    "verify",
    "migrate --check",
    "pack -o out",
    "unpack --to float -o out",
    "run -o out.npz",
    "bench --shape 1x32",
    "export --shape 1x32 -o out.onnx",
]


def ones(dtype, *shape):
    return torch.ones(shape or (2, 2)).to(dtype)


INNOCENT = {
    "table": ones(torch.int8, 99, 99),
    "class_weights": ones(torch.int32, 5),
    "dilate.kernel": ones(torch.uint8),
    "shuffle.order": ones(torch.int32),
    "shuffle.scale": torch.ones(1),
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_named(cli, path, words):
    messages = [cli(*command.split(), path, status=3).err for command in COMMANDS]
    [row] = json.loads(cli("scan", path, "--json").out)["files"]
    for message in [*messages, row["reason"]]:
        assert words in message and "float model" not in message and "damaged" not in message


@pytest.mark.parametrize("name", OTHERS)
def test_each_command_names_the_scheme(cli, name):
    assert_named(cli, path := FOLDER / f"others/{name}.safetensors", OTHERS[name])
    if not name.startswith("torchao"):
        torch.save(state := safetensors.torch.load_file(path), "m.bin")
        assert_named(cli, "m.bin", OTHERS[name])
        cli("unpack", path, "--to", "tensors", "-o", "tensors")
        assert safetensors.torch.save(safetensors.torch.load_file("tensors")) == safetensors.torch.save(state)


@pytest.mark.parametrize(
    "state",
    [
        {"fc.weight": ones(torch.int8)},
        {"fc.weight": ones(torch.uint8), "fc.scale": torch.ones(2), "fc.zero_point": torch.ones(2)},
        {"fc.packed": ones(torch.int32), "fc.scales": torch.ones(2)},
        {"fc.weight": ones(torch.float8_e5m2), "fc.weight_scale_inv": torch.ones(2)},
        {"fc.weight_int8": ones(torch.int8), "fc.scale": torch.ones(2), "table.weight": torch.ones(99, 99)},
        {"fc.weights": ones(torch.uint8, 4)},
    ],
)
def test_an_unknown_scheme_is_named_by_its_dtype(cli, state):
    torch.save({"epoch": 3, "model": state}, "m.bin")
    safetensors.torch.save_file(state, "m.safetensors")
    for path in "m.bin", "m.safetensors":
        assert_named(cli, path, f"{str(next(iter(state.values())).dtype)[6:]} weights of an unknown scheme")


def test_a_pickled_module_with_integer_weights_is_named(cli):
    (model := net())[0].weight = torch.nn.Parameter(ones(torch.int8), requires_grad=False)
    torch.save(model, "m.pt")
    assert_named(cli, "m.pt", "int8 weights of an unknown scheme (such as 0.weight)")


def test_a_float_model_stays_one_with_integer_buffers(cli):
    buffers = {"attn.bias": ones(torch.uint8), "attn.scale": torch.ones(1), "attn.W_q": torch.ones(2, 2)}
    buffers |= {"position_ids": ones(torch.int32), "0.weight_mask": ones(torch.int8), "image": ones(torch.uint8)}
    buffers |= INNOCENT
    optimizer = {"state": {0: {"state1": ones(torch.uint8), "absmax1": torch.ones(1)}}}
    torch.save({"model": net().state_dict() | buffers, "optimizer": optimizer, "rng": torch.get_rng_state()}, "m.pt")
    safetensors.torch.save_file(net().state_dict() | buffers, "m.safetensors")
    assert "it is a float model" in cli("inspect", "m.pt", status=3).err
    assert "it is a safetensors file of a float model" in cli("inspect", "m.safetensors", status=3).err
    rows = json.loads(cli("scan", ".", "--json").out)["files"]
    assert [(row["kind"], "scheme" in row["reason"]) for row in rows] == [("checkpoint", False), ("safetensors", False)]


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao_dynamic"])
def test_integer_buffers_do_not_hide_a_quantized_model(name):
    with safetensors.safe_open(path := FOLDER / f"{name}.safetensors", "pt") as file:
        safetensors.torch.save_file(safetensors.torch.load_file(path) | INNOCENT, "m.safetensors", file.metadata())
    model = qconvert.read("m.safetensors")
    assert len(model.layers) == 2 and INNOCENT.keys() < model.root.attributes.keys()


def test_integers_alone_are_called_neither_float_nor_quantized(cli):
    torch.save({"x": ones(torch.int8), "y": torch.ones(2)}, "m.pt")
    assert "int8 tensors without scales (such as x)" in cli("inspect", "m.pt", status=3).err
    assert "(state dict): torch.load reads it\n" in cli("scan", "m.pt").out


@pytest.mark.parametrize(("target", "words"), [("float", "of a float model"), ("plain", "int8 weights with")])
def test_what_unpack_wrote_is_not_taken_for_a_model_without_layers(cli, target, words):
    cli("unpack", CONVNET / "state_dict.pt", "--to", target, "-o", "out.safetensors")
    assert words in cli("inspect", "out.safetensors", status=3).err
