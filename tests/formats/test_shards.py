"""A model in shards is one model, by whichever of its files it is named."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from int8_checkpoints.record import FOLDER

import qconvert

INDEX = "model.safetensors.index.json"
FIRST, SECOND, THIRD = SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
KEY = "transformer.h.0.attn.c_attn.weight"  # in the first shard


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(FOLDER / "gpt2_bitsandbytes", tmp_path / "m")
    shutil.copytree(FOLDER / "llama_bitsandbytes_bin", tmp_path / "bin")
    monkeypatch.chdir(tmp_path)


def edit_index(change):
    index = json.loads(Path("m", INDEX).read_text())
    Path("m", INDEX).write_text(json.dumps({"weight_map": change(index["weight_map"])}))


def edit_shard(name, change):
    safetensors.torch.save_file(change(safetensors.torch.load(Path("m", name).read_bytes())), Path("m", name))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def scanned(cli, *paths, status=0):
    return json.loads(cli("scan", *paths, "--json", status=status).out)["files"]


@pytest.mark.parametrize("name", ["", INDEX, *SHARDS])
def test_each_name_gives_the_whole_model(cli, name):
    model = qconvert.read(Path("m", name))
    assert len(model.layers) == 4 and model.path == f"m/{INDEX}"
    assert model.origin.sha256 == hashlib.sha256(b"".join(Path("m", x).read_bytes() for x in SHARDS)).hexdigest()
    assert "4 layers packed" in cli("pack", Path("m", name), "-o", "packed.safetensors").out
    assert Path("packed.safetensors").is_file()


def test_a_search_counts_it_once(cli):
    indexes = ["bin/pytorch_model.bin.index.json", f"m/{INDEX}"]
    for paths in ["."], [*Path("bin").iterdir(), "m", f"m/{FIRST}", f"m/{SECOND}"]:
        assert [row["file"] for row in scanned(cli, *paths)] == indexes
    for paths in ["."], ["bin", "m", f"m/{FIRST}", f"m/{SECOND}"]:
        assert [each["file"] for each in json.loads(cli("inspect", *paths, "--json", "--jobs", 1).out)] == indexes
    cli("pack", ".", "-o", "out", "--jobs", 1)
    assert sorted(len(qconvert.read(path).layers) for path in Path("out").rglob("*.safetensors")) == [4, 7]


def test_the_links_of_hugging_faces_cache_are_followed(cli):
    Path("blobs").mkdir()
    for number, path in enumerate(sorted(Path("m").iterdir())):
        path.symlink_to(f"../{path.rename(f'blobs/{number}')}")
    Path("latest.safetensors").symlink_to(f"m/{SECOND}")
    assert [len(qconvert.read(path).layers) for path in ("m", f"m/{FIRST}", "latest.safetensors")] == [4, 4, 4]
    assert [row["file"] for row in scanned(cli, "m", "latest.safetensors")] == [f"m/{INDEX}"]
    assert [row["file"] for row in scanned(cli, "blobs", "m")] == [f"m/{INDEX}"]
    before = contents()
    cli("unpack", "m", "--to", "float", "-o", "blobs/2", status=2)
    cli("pack", f"m/{INDEX}", "-o", "blobs/2", status=3)
    assert contents() == before


def test_a_search_skips_what_a_trainer_leaves_beside_the_model(cli):
    for name in "optimizer.pt", "training_args.bin", "rng_state_0.pth", "adapter_model.bin":
        torch.save({"step": torch.ones(1)}, Path("m", name))
    assert "skipped 4 files from training" in cli("inspect", "m").err


def test_shards_may_have_any_names():
    names = dict(zip(SHARDS, ["a.safetensors", "b.safetensors", "c.safetensors"], strict=True))
    edit_index(lambda places: {key: names[shard] for key, shard in places.items()})
    for old, new in names.items():
        Path("m", old).rename(Path("m", new))
    assert len(qconvert.read("m/a.safetensors").layers) == 4


def moved_away(name):
    Path("m", FIRST).rename(Path("bin", FIRST))
    edit_index(lambda places: {key: name if shard == FIRST else shard for key, shard in places.items()})


FAULTS = {
    f"lacks the shard {THIRD}": lambda: Path("m", THIRD).unlink(),
    f"lacks the shard ../bin/{FIRST}": lambda: moved_away(f"../bin/{FIRST}"),
    "lacks the shard /": lambda: moved_away(str(Path("bin", FIRST).absolute())),
    f"{KEY} is in two shards, {FIRST} and {THIRD}": lambda: edit_shard(THIRD, lambda x: x | {KEY: torch.ones(1)}),
    "holds extra, which the index lacks": lambda: edit_shard(THIRD, lambda x: x | {"extra": torch.ones(1)}),
    f"{FIRST} lacks extra": lambda: edit_index(lambda places: places | {"extra": FIRST}),
    "names 2 of 3 shards": lambda: edit_index(lambda places: {k: v for k, v in places.items() if v != THIRD}),
    "the index is not JSON": lambda: Path("m", INDEX).write_text('{"weight_map": '),
    "'weight_map' has the wrong type": lambda: edit_index(list),
    f"its shard {THIRD}: it is truncated": lambda: Path("m", THIRD).write_bytes(Path("m", THIRD).read_bytes()[:-1]),
    f"{THIRD}: it is a Git LFS pointer": lambda: Path("m", THIRD).write_text("version https://git-lfs.github.com/"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_once(cli, cause):
    FAULTS[cause]()
    for command in ["inspect"], ["migrate", "--check"], ["unpack", "--to", "tensors", "-o", "out"]:
        message = cli(*command, f"m/{SECOND}", status=3).err
        assert message.startswith(f"error: m/{INDEX}: ") and cause in message
    rows = [row for row in scanned(cli, "m", status=3) if "no index beside it" not in row["reason"]]
    assert [(row["file"], row["status"], cause in row["reason"]) for row in rows] == [
        (f"m/{INDEX}", "unreadable", True)
    ]


@pytest.mark.parametrize("shard", [f"m/{FIRST}", "bin/pytorch_model-00001-of-00003.bin"])
def test_one_shard_is_not_taken_for_the_model(cli, shard):
    path = shutil.copy(shard, ".")
    for command in "inspect", "pack -o out", "migrate -o out", "unpack --to float -o out", "unpack --to tensors -o out":
        assert "shard 1 of 3" in cli(*command.split(), path, status=3).err
    assert "shard 1 of 3" in scanned(cli, path, status=3)[0]["reason"]


def test_a_part_of_a_data_set_is_no_shard_of_a_model(cli):
    safetensors.torch.save_file({"images": torch.ones(2, 2)}, "train-00000-of-00002.safetensors")
    assert scanned(cli, "train-00000-of-00002.safetensors")[0]["status"] == "fine"


def test_an_artifact_may_be_named_like_a_shard(cli):
    cli("pack", "m", "-o", FIRST)
    assert len(qconvert.read(FIRST).layers) == 4 and scanned(cli, FIRST)[0]["status"] == "fine"


def test_a_shard_of_torchao_knows_that_it_is_one(cli):
    shutil.copy(FOLDER / "llama_torchao" / FIRST, "renamed.safetensors")
    assert "If it is a shard" in cli("inspect", "renamed.safetensors", status=3).err


@pytest.mark.parametrize("output", [f"m/{THIRD}", "bin/pytorch_model-00002-of-00003.bin", f"m/{INDEX}"])
def test_no_output_replaces_a_shard(cli, output):
    before, small = contents(), FOLDER / "bitsandbytes.bin"
    is_own = output.startswith("m/")
    cli("pack", f"m/{FIRST}", "-o", output, status=3)
    cli("unpack", "m", "--to", "float", "-o", output, status=2 if is_own else 3)
    cli("migrate", small, "-o", output, status=3)
    assert "a model in shards" in cli("unpack", small, "--to", "plain", "-o", output, status=3).err
    assert contents() == before


def test_a_folders_one_file_is_not_replaced_either(cli):
    Path("one").mkdir()
    path = shutil.copy(FOLDER / "bitsandbytes.safetensors", "one/model.safetensors")
    cli("unpack", "one", "--to", "float", "-o", path, status=2)
    cli("pack", "one", "-o", path, status=3)
    assert Path(path).read_bytes() == (FOLDER / "bitsandbytes.safetensors").read_bytes()


def test_migrating_leaves_shards_as_they_are(cli):
    before = contents()
    cli("migrate", ".", "--check", "--jobs", 1)
    cli("migrate", ".", "-o", ".", "--jobs", 1)
    assert "does not rewrite shards" in cli("migrate", f"m/{FIRST}", "-o", "out", status=3).err
    assert contents() == before


def test_the_shards_of_a_float_model_are_joined_by_the_command_that_scan_gives(cli):
    Path("old").mkdir()
    state = {f"{number}.weight": torch.full((2, 2), float(number)) for number in (1, 2)}
    places = {key: f"pytorch_model-0000{key[0]}-of-00002.bin" for key in state}
    for key, name in places.items():
        torch.save({key: state[key]}, Path("old", name), _use_new_zipfile_serialization=False)
    Path("old/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert "it is a float model" in cli("inspect", "old", status=3).err
    [row] = scanned(cli, "old")
    assert (row["status"], row["kind"]) == ("stranded", "state dict, in 2 shards")
    cli(*(words := row["next"].split())[1:])
    np.testing.assert_equal(
        *({k: v.numpy() for k, v in x.items()} for x in (safetensors.torch.load_file(words[-1]), state))
    )
