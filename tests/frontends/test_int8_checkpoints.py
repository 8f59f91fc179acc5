"""Files that bitsandbytes and torchao wrote, against what fixtures/int8_checkpoints/record.py recorded with them."""

import io
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from int8_checkpoints import record
from int8_checkpoints.record import FOLDER, TOKENS, X
from safetensors.numpy import load_file

import qconvert

SMALL = [
    *(f"bitsandbytes.{suffix}" for suffix in ("bin", "safetensors", "module.pt")),
    *(f"torchao_{kind}.safetensors" for kind in ("dynamic", "asymmetric", "per_tensor", "intx")),
]
PRETRAINED = ["gpt2_bitsandbytes", "llama_bitsandbytes_bin", "llama_torchao", "llama_torchao_bin"]
NET = "--model", "int8_checkpoints.record:net"


def recorded(name):
    return dict(np.load(FOLDER / f"{name.partition('.')[0]}.npz"))


def is_dynamic(name):
    return name.startswith("torchao") and "intx" not in name


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.ptp(want))


def architecture(name):
    pytest.importorskip("transformers")
    return name.partition("_")[0]


def edited(tmp_path, changes):
    state = torch.load(FOLDER / "bitsandbytes.bin") | changes
    torch.save({key: value for key, value in state.items() if value is not None}, tmp_path / "edited.bin")
    return tmp_path / "edited.bin"


@pytest.mark.parametrize("name", SMALL + PRETRAINED)
def test_it_unpacks_to_the_weights_of_its_library(cli, tmp_path, name):
    cli("pack", FOLDER / name, "-o", packed := tmp_path / "packed.safetensors")
    layers = json.loads(cli("inspect", packed, "--json").out)["layers"]
    assert len(layers) == {"gpt2": 4, "llam": 7}.get(name[:4], 2)
    assert all((layer["input"] != "float") == is_dynamic(name) for layer in layers)
    want = {key: value for key, value in recorded(name).items() if "." in key}
    for source in FOLDER / name, packed:
        cli("unpack", source, "--key", "", "--to", "float", "-o", tmp_path / "float")
        cli("unpack", source, "--to", "plain", "-o", tmp_path / "plain")
        floats, plain = load_file(tmp_path / "float"), load_file(tmp_path / "plain")
        assert want.keys() - {"lm_head.weight"} <= floats.keys()  # safetensors leaves out a tied weight
        for key in want.keys() & floats.keys():
            np.testing.assert_allclose(floats[key], want[key], rtol=3e-7, atol=0)
        for key in (f"{layer['name']}.weight" for layer in layers):
            assert plain[key].dtype == np.int8
            np.testing.assert_allclose(plain[key] * plain[f"{key}_scale"].reshape(-1, 1), want[key], rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", SMALL)
def test_it_runs_and_verifies(cli, name):
    got, want = qconvert.load(FOLDER / name, model=record.net())(X), recorded(name)
    assert_close(got, want["output" if is_dynamic(name) else "weight_only"])
    assert np.abs(got.numpy() - want["output"]).max() < 0.01 * np.ptp(want["output"])
    steps = json.loads(cli("verify", FOLDER / name, *NET, "--shape", "2x24", "--json").out)["steps"]
    assert {"0", "3"} <= {step["layer"] for step in steps if step["verdict"] == "passed"}


@pytest.mark.parametrize("name", PRETRAINED)
def test_a_model_of_transformers_runs_and_fills_its_float_class(cli, tmp_path, name):
    make, want = getattr(record, architecture(name)), recorded(name)["weight_only"]
    model = qconvert.load(FOLDER / name, model=make())
    assert_close(model(TOKENS).logits, want)
    torch.save(model.state_dict(), tmp_path / "again.pt")
    qconvert.save(model, tmp_path / "again.safetensors")
    for again in "again.pt", "again.safetensors":
        assert_close(qconvert.load(tmp_path / again, model=make())(TOKENS).logits, want)
    np.savez(tmp_path / "x.npz", TOKENS)
    options = "--model", f"int8_checkpoints.record:{make.__name__}", "--input", tmp_path / "x.npz"
    cli("unpack", FOLDER / name, "--to", "float", *options, "-o", tmp_path / "float")
    (filled := make().eval()).load_state_dict(safetensors.torch.load_file(tmp_path / "float"))
    assert_close(record.output(filled), want)


def test_float_weights_without_the_class_warn_of_conv1d(cli, tmp_path):
    assert "transposed" in cli("unpack", FOLDER / "gpt2_bitsandbytes", "--to", "float", "-o", tmp_path / "a").err
    assert not cli("unpack", FOLDER / "llama_bitsandbytes_bin", "--to", "float", "-o", tmp_path / "b").err


def test_conv1d_layers_are_compared_with_the_float_model(cli, tmp_path):
    pytest.importorskip("transformers")
    folder, weights = FOLDER / "gpt2_bitsandbytes", tmp_path / "float.safetensors"
    np.save(tmp_path / "tokens.npy", TOKENS)
    given = folder, "--model", folder, "--input", tmp_path / "tokens.npy"
    cli("unpack", *given, "--to", "float", "-o", weights)
    assert "4 of 4 layers compared" in cli("evaluate", *given, "--float", weights).out


def test_a_conv1d_shows_its_weight_as_the_float_class_has_it():
    name, key = "gpt2_bitsandbytes", "transformer.h.0.attn.c_proj"
    layer = qconvert.load(FOLDER / name, model=getattr(record, architecture(name))()).get_submodule(key)
    np.testing.assert_allclose(layer.weight.numpy(), recorded(name)[f"{key}.weight"].T, rtol=3e-7)


def test_a_square_conv1d_is_not_run_with_a_weight_that_torchao_did_not_transpose(tmp_path):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    name = "model.layers.0.self_attn.q_proj"
    (model := record.llama()).set_submodule(name, conv1d(16, 16))
    with pytest.raises(qconvert.QconvertError, match=rf"{name}.*it is a Conv1D"):
        qconvert.load(FOLDER / "llama_torchao_bin", model=model)


def test_it_exports_with_its_weights_in_8_bits(cli, tmp_path):
    cli("export", FOLDER / "bitsandbytes.safetensors", *NET, "--shape", "5x24", "-o", path := tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(path)
    got = session.run(None, {session.get_inputs()[0].name: X.numpy()})[0]
    assert_close(got, recorded("bitsandbytes")["weight_only"])
    weights = [each for each in pytest.importorskip("onnx").load(path).graph.initializer if np.prod(each.dims) >= 120]
    assert [len(each.raw_data) for each in weights] == [480, 120]


def test_reading_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; import qconvert; [qconvert.read(x) for x in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", code, *(FOLDER / name for name in SMALL + PRETRAINED)], check=True)


def test_a_file_object_is_read_unless_it_is_a_shard():
    assert list(qconvert.read(io.BytesIO((FOLDER / "torchao_dynamic.safetensors").read_bytes())).layers) == ["0", "3"]
    shard = FOLDER / "gpt2_bitsandbytes/model-00001-of-00003.safetensors"
    with shard.open("rb") as file, pytest.raises(qconvert.QconvertError, match="shard 1 of 3"):
        qconvert.read(file)


@pytest.mark.parametrize("name", ["bitsandbytes.bin", "bitsandbytes.safetensors", "bitsandbytes.module.pt"])
def test_migrating_keeps_it(cli, tmp_path, name):
    cli("migrate", FOLDER / name, "-o", path := tmp_path / "migrated")
    assert_close(qconvert.load(path, model=record.net())(X), recorded(name)["weight_only"])


@pytest.mark.parametrize("saved", ["row", 0, torch.tensor(0.0).half(), None])
def test_each_way_to_say_rows_is_read(tmp_path, saved):
    model = qconvert.load(edited(tmp_path, {"0.weight_format": saved, "3.weight_format": saved}), model=record.net())
    assert_close(model(X), recorded("bitsandbytes")["weight_only"])


@pytest.mark.parametrize(("number", "name"), list(enumerate(["col32", "col_turing", "col_ampere"], 1)))
def test_the_tiles_of_a_gpu_are_refused(cli, tmp_path, number, name):
    for saved in name, torch.tensor(number, dtype=torch.uint8):
        message = cli("inspect", edited(tmp_path, {"3.weight_format": saved}), status=3).err
        assert "layer 3" in message and f"tiles of a GPU ({name})" in message


def test_tiles_are_noticed_where_the_format_was_dropped(cli, tmp_path):
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    rows = (weight * 127 / weight.abs().amax(1, keepdim=True)).round().to(torch.int8)
    col32 = rows.reshape(64, 4, 32).transpose(0, 1).reshape(64, 128)
    for integers, status in (rows, 0), (col32, 3):
        torch.save({"fc.weight": integers, "fc.SCB": weight.abs().amax(1)}, tmp_path / "m.bin")
        assert ("tiles" in cli("inspect", tmp_path / "m.bin", status=status).err) == bool(status)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"3.weight_format": torch.tensor(7)}, "unknown 7"),
        ({"3.SCB": None}, "without their scales"),
        ({"3.SCB": None, "3.weight_format": None}, "int8 weights of an unknown scheme (such as 3.weight)"),
        ({"3.weight": None}, "its weight is missing"),
        ({"3.weight": torch.ones(6, 20).half()}, "its weight is float16"),
        ({"3.SCB": torch.ones(20)}, "one value for each row"),
        ({"3.SCB": -torch.ones(6)}, "not a positive, finite number"),
    ],
)
def test_a_layer_that_is_not_whole_is_refused(cli, tmp_path, changes, cause):
    assert cause in cli("unpack", edited(tmp_path, changes), "--to", "float", "-o", tmp_path / "out", status=3).err
    assert not (tmp_path / "out").exists()


def test_a_missing_bias_is_a_mismatch(tmp_path):
    with pytest.raises(qconvert.QconvertError, match=r"missing from the file: 0\.bias"):
        qconvert.load(edited(tmp_path, {"0.bias": None}), model=record.net())


def test_a_table_of_integers_beside_the_layers_is_kept(tmp_path):
    model = qconvert.read(edited(tmp_path, {"lookup": torch.ones(2, 2, dtype=torch.int8)}))
    assert len(model.layers) == 2 and model.root.attributes["lookup"].dtype == np.int8
