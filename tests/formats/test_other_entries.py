"""All that a checkpoint holds beside its model goes into the artifact, and comes back. `torch.load` is the judge."""

import argparse
import collections
import json
import shutil
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import safetensors.numpy
import torch
from cases import CONVNET, ROOT, members, write_zip
from safetensors import safe_open
from torch import nn

import qconvert

pytestmark = pytest.mark.filterwarnings("ignore")
CHECKPOINTS, ARTIFACTS = ROOT / "fixtures/checkpoints", ROOT / "fixtures/artifacts/v3"
Pair = collections.namedtuple("Pair", "weights label")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(path):
    return torch.load(path, weights_only=False)


def weights():
    return torch.load(CONVNET / "state_dict.pt")


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.requires_grad, got.layout) == (want.dtype, want.requires_grad, want.layout)
        got, want = (x.dequantize() if x.is_quantized else x.detach().to_dense() for x in (got, want))
        assert got.shape == want.shape and got.tolist() == want.tolist()
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


def flat(path):
    with safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), json.loads((file.metadata() or {}).get("values", "{}"))


def round_trip(cli, checkpoint, **options):
    torch.save(checkpoint, "saved.pt", **options)
    cli("pack", "saved.pt", "-o", "packed")
    cli("unpack", "packed", "--to", "state-dict", "-o", "back.pt")
    return loaded("back.pt")


@pytest.mark.parametrize("name", ["training", "other_entries"])
def test_an_artifact_of_format_version_3_gives_its_checkpoint_back(cli, name):
    path = ARTIFACTS / f"{name}.safetensors"
    assert json.loads(cli("inspect", path, "--json").out)["artifact"]["format_version"] == 3
    cli("unpack", path, "--to", "state-dict", "-o", "back.pt")
    got, want = loaded("back.pt"), loaded(CHECKPOINTS / f"{name}.pt")
    key = qconvert.read(path).origin.key
    models = got.pop(key), want.pop(key)
    assert_same(got, want)
    assert models[0].keys() == models[1].keys()
    for entry, value in models[1].items():
        if not isinstance(value, tuple):  # a packed layer's bias is no longer a Parameter
            assert_same(models[0][entry], value)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_values_of_every_kind_come_back(cli, options):
    rows = torch.randn(6, 8)
    others = {
        "views": [rows, rows.T[1:], rows.double().requires_grad_(), torch.empty(0, 3), torch.tensor(2)],
        "dtypes": [rows.bfloat16(), rows.to(torch.complex128), rows > 0, rows.to_sparse(), torch.Size([2, 3])],
        "quantized": [[0], torch.quantize_per_tensor(rows, 0.1, 3, torch.quint8)],
        "numpy": [rows.numpy().T, np.arange(9).astype(">i2"), np.array([{"a": 1}, None]), np.float16(2), np.zeros(0)],
        "keys": {1: "int", "1": "str", 2.5: "float", (1, ("a", None)): "tuple", b"b": "bytes", False: "bool"},
        "numbers": [-(2**80), 2**63, float("-inf"), 1j],
        "texts": ["é\ud800\n" * 500, b"", bytes(range(256)), bytearray(b"ab")],
        "objects": [argparse.Namespace(data=PurePosixPath("a/b")), Pair(rows, "x"), {1, 2}, collections.deque([1])],
        "counts": collections.Counter("aab"),
    }
    back = round_trip(cli, {"deep": [{"model": weights()}], **others}, **options)
    assert_same(dict(back.pop("deep")[0]["model"])["stem.weight"], weights()["stem.weight"])
    assert_same(back, {key: value for key, value in loaded("saved.pt").items() if key != "deep"})


def test_shared_values_and_cycles_stay_so(cli):
    tied, state, history = torch.randn(50), weights(), [1]
    history.append((history, "itself"))
    back = round_trip(cli, {"model": state, "best": state, "a": tied, "b": tied, "history": history})
    assert back["model"] is back["best"] and back["a"] is back["b"] and back["history"][1][0] is back["history"]


def test_settings_among_the_weights_come_back(cli):
    settings = {"types": {"input": torch.float16}, "args": argparse.Namespace(rate=0.1), 3: "three", "epoch": 2}
    back = round_trip(cli, weights() | settings)
    assert_same({key: back[key] for key in settings}, settings)


def test_plain_values_still_load_with_weights_only(cli):
    round_trip(cli, {"epoch": 3, "model": weights(), "mean": torch.ones(3)})
    assert list(torch.load("back.pt", weights_only=True)) == ["epoch", "model", "mean"]


def test_key_asks_for_the_model_alone(cli):
    source, whole = CHECKPOINTS / "training.pt", ARTIFACTS / "training.safetensors"
    assert "not kept: all of the file but" in cli("pack", source, "--key", "model", "-o", "alone").out
    assert json.loads(cli("inspect", "alone", "--json").out)["artifact"]["format_version"] == 1
    for words in (["alone"], [whole, "--key", "model"], [source, "--key", "model"]):
        cli("unpack", *words, "--to", "state-dict", "-o", "back.pt")
        assert list(torch.load("back.pt")) == list(loaded(source)["model"])


def test_repacking_and_migrating_an_artifact_keep_its_entries(cli):
    path = Path(shutil.copyfile(ARTIFACTS / "training.safetensors", "packed"))
    cli("pack", path, "-o", path, "--engine", "qnnpack")
    assert "would lose its other entries" in cli("pack", path, "-o", path, "--key", "model", status=3).err
    cli("migrate", path, "-o", "migrated")
    cli("pack", CHECKPOINTS / "training.pt", "-o", "direct", "--engine", "qnnpack")
    assert path.read_bytes() == Path("migrated").read_bytes() == Path("direct").read_bytes()


def test_what_cannot_be_kept_is_refused_with_the_key_that_leaves_it_out(cli, monkeypatch):
    torch.save({"model": weights(), "steps": list(range(3000))}, "saved.pt")
    monkeypatch.setenv("QCONVERT_MAX_VALUES", "2000")
    said = cli("pack", "saved.pt", "-o", "packed", status=3).err
    assert "other entries cannot be kept" in said and "--key 'model'" in said and not Path("packed").exists()
    cli("pack", "saved.pt", "-o", "packed", "--key", "model")


@pytest.mark.parametrize("target", ["tensors", "plain", "float"])
@pytest.mark.parametrize("source", [CHECKPOINTS / "training.pt", ARTIFACTS / "training.safetensors"], ids=["pt", "v3"])
def test_safetensors_get_the_tensors_the_arrays_and_the_plain_values(cli, source, target):
    cli("unpack", source, "--to", target, "-o", "out")
    (tensors, values), want = flat("out"), loaded(CHECKPOINTS / "training.pt")
    assert_same(tensors["mean"], want["mean"])
    assert_same(tensors["float.0.weight"], want["float"]["0.weight"].numpy())
    assert_same(tensors["optimizer.state.1.exp_avg"], want["optimizer"]["state"][1]["exp_avg"].numpy())
    assert tensors["random"].tobytes() == want["random"]
    expected = {"epoch": 3, "classes.1": "beagle", "best.top.1": 0.93, "names": ["a", "bc"], "args.tags": ["int8"]}
    assert {name: values[name] for name in expected} == expected


def test_a_second_object_in_a_pickle_stream_is_not_left_behind(cli):
    with open("saved.pt", "wb") as file:
        for value in (weights(), {"epoch": 3}):
            torch.save(value, file, _use_new_zipfile_serialization=False)
    assert "second torch.save" in cli("pack", "saved.pt", "-o", "packed", status=3).err
    cli("pack", "saved.pt", "-o", "packed", "--key", "")


@pytest.mark.parametrize("name", ["state_dict.pt", "traced.pt"])
def test_files_that_were_added_to_the_zip_file_are_kept(cli, name):
    added = {f"{Path(name).stem}/labels.txt": b"cat", "LICENSE": b"free"}
    cli("pack", write_zip("saved.pt", members(CONVNET / name) | added), "-o", "packed")
    assert qconvert.read("packed").extra_files == added


def test_key_takes_a_float_model_out_of_an_artifact(cli):
    cli("unpack", ARTIFACTS / "training.safetensors", "--to", "tensors", "--key", "float", "-o", "out")
    want = {name: value.numpy() for name, value in loaded(CHECKPOINTS / "training.pt")["float"].items()}
    assert_same(dict(sorted(flat("out")[0].items())), dict(sorted(want.items())))


@pytest.mark.parametrize("protocol", [2, 5])
def test_to_tensors_gives_numpy_arrays_of_every_layout(cli, protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = {"c": grid, "fortran": np.asfortranarray(grid / 2), "bool": grid > 5, "scalar": np.array(2, np.float16)}
    arrays |= {"big": grid.astype(">u2"), "empty": np.zeros((0, 2)), "complex": grid.astype(np.complex64) * 1j}
    torch.save({**arrays, "pair": Pair(torch.ones(2), "x")}, "saved.pt", pickle_protocol=protocol)
    cli("unpack", "saved.pt", "--to", "tensors", "-o", "out")
    tensors, values = flat("out")
    assert tensors.pop("pair.0").tolist() == [1, 1] and values == {"pair.1": "x"} and tensors.keys() == arrays.keys()
    for name, want in arrays.items():
        assert_same(tensors[name], want.astype(want.dtype.newbyteorder("=")))


@pytest.mark.old_kernels
def test_a_pickled_modules_own_attributes_are_kept(cli):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3), nn.ReLU()))
    model.classes, model[1].mean = ["cat", "dog"], torch.arange(30.0)
    torch.save(model, "saved.pt")
    cli("pack", "saved.pt", "-o", "packed")
    cli("unpack", "packed", "--to", "tensors", "-o", "out")
    tensors, values = flat("out")
    assert values == {"classes": ["cat", "dog"]} and tensors["1.mean"].tolist() == list(range(30))
    assert "other attributes" in cli("unpack", "packed", "--to", "state-dict", "-o", "back.pt").out
    model.load_state_dict(torch.load("back.pt"))


@pytest.mark.old_kernels
def test_the_other_resources_of_a_package_are_kept(cli, monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    with torch.package.PackageExporter("package.pt") as package:
        package.extern("**")
        package.save_pickle("models", "net", {"rate": 8000, "net": torch.jit.load(CONVNET / "scripted.pt")})
        package.save_pickle("data", "mean", torch.arange(30.0))
        package.save_text("data", "labels.txt", "cat\ndog")
    cli("pack", "package.pt", "-o", "packed")
    assert qconvert.read("packed").extra_files == {"data/labels.txt": b"cat\ndog"}
    cli("unpack", "packed", "--to", "tensors", "-o", "out")
    tensors, values = flat("out")
    assert values == {"models/net.rate": 8000} and tensors["data/mean"].tolist() == list(range(30))


@pytest.mark.old_kernels
@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_the_state_dict_of_a_program_keeps_the_meaning_of_include_last_offset(cli, form, is_dropped):
    tq, bags = torch.ao.quantization, (torch.arange(6), torch.tensor([0, 2, 6]))
    net = Bags().eval()
    net.qconfig = tq.float_qparams_weight_only_qconfig
    model = tq.convert(tq.prepare(net))
    model.bag.include_last_offset = not is_dropped  # converting dropped it before torch 2.1
    (torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, bags)).save("model.pt")
    cli("unpack", "model.pt", "--to", "state-dict", "-o", "back.pt")
    assert len(model(*bags)) == 2 + is_dropped
    torch.testing.assert_close(qconvert.load("back.pt", model=Bags())(*bags), model(*bags))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 8, mode="sum", include_last_offset=True)

    def forward(self, indices, offsets):
        return self.bag(indices, offsets)
