"""Outputs are written whole or not at all, for one file and for many."""

import json
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
from cases import CASES, CONVNET

import qconvert
from qconvert.cli.destinations import destinations

OLD = CASES / "torch-1.4/convnet/scripted.pt"
STATE_DICT = CONVNET / "state_dict.pt"
WRITERS = [["pack"], ["migrate"], *(["unpack", "--to", to] for to in ("float", "torchscript", "state-dict"))]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def full_disk():
    """Writing beyond a file's first kilobyte fails."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, usual[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a .pyc that was cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


@pytest.mark.parametrize("command", WRITERS, ids=" ".join)
def test_a_full_disk_leaves_the_earlier_output(cli, tmp_path, command):
    (tmp_path / "out").write_text("earlier")
    with full_disk():
        finished = cli(*command, OLD, "-o", tmp_path / "out", status=3)
    assert f"{tmp_path / 'out'}: it cannot be written" in finished.err
    assert contents(tmp_path) == {"out": b"earlier"}


def test_a_file_migrated_in_place_survives_a_failed_write(cli, tmp_path):
    (path := shutil.copyfile(OLD, tmp_path / "model.pt")).chmod(0o640)
    with full_disk():
        cli("migrate", path, "-o", path, status=3)
    assert contents(tmp_path) == {"model.pt": OLD.read_bytes()}
    cli("migrate", path, "-o", path)
    cli("migrate", path, "--check")
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("command", WRITERS, ids=" ".join)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_the_earlier_output(cli, monkeypatch, tmp_path, command, number):
    (tmp_path / "out").write_text("earlier")
    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(number))  # the draft is on the disk by then
    with handling(number, signal.default_int_handler):  # a job in the background may start with it ignored
        cli(*command, OLD, "-o", tmp_path / "out", status=128 + number)
    assert contents(tmp_path) == {"out": b"earlier"}


@pytest.mark.parametrize("step", ["mkdir", "rmdir"])
def test_a_signal_while_the_drafts_folder_is_made_or_removed_leaves_nothing(cli, monkeypatch, tmp_path, step):
    usual = getattr(os, step)

    def interrupted(*args, **kwargs):
        if step == "rmdir":
            signal.raise_signal(signal.SIGTERM)
        usual(*args, **kwargs)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(os, step, interrupted)
        cli("pack", OLD, "-o", tmp_path / "out", status=143)
    assert contents(tmp_path).keys() <= {"out"}


def test_a_command_under_nohup_ignores_a_hang_up(cli, monkeypatch, tmp_path):
    (tmp_path / "out").write_text("earlier")
    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGHUP))
    with handling(signal.SIGHUP, signal.SIG_IGN):
        cli("pack", OLD, "-o", tmp_path / "out")
    assert qconvert.read(tmp_path / "out").engine


@pytest.mark.parametrize("command", WRITERS, ids=" ".join)
@pytest.mark.parametrize("name", ["loop/out", "n" * 300, "missing/out"], ids=["loop", "long", "missing"])
def test_an_output_path_that_cannot_exist_is_refused(cli, tmp_path, command, name):
    (tmp_path / "loop").symlink_to("loop")
    assert "it cannot be written" in cli(*command, OLD, "-o", tmp_path / name, status=3).err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("command", "source"),
    [("migrate", OLD), ("migrate", CASES / "torch-1.4/convnet/state_dict.pt"), ("pack", None)],
    ids=["TorchScript", "checkpoint", "pack artifact"],
)
def test_a_file_is_neither_open_nor_mapped_when_it_is_replaced(cli, monkeypatch, tmp_path, command, source):
    """Windows would refuse to replace it."""
    path, replace, in_use = tmp_path / "model", Path.replace, []
    shutil.copyfile(source, path) if source else cli("pack", OLD, "-o", path)

    def noting_use(draft, target):
        opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        held = opened + Path("/proc/self/maps").read_text().split()
        in_use.append(str(target) in held or str(draft) in held)
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", noting_use)
    cli(command, path, "-o", path)
    assert in_use == [False]


def test_a_source_is_not_replaced_by_another_kind_of_file(cli, tmp_path):
    path = shutil.copyfile(OLD, tmp_path / "model.pt")
    cli("pack", path, "-o", path, status=3)
    cli("unpack", path, "-o", path, "--to", "float", status=2)
    assert path.read_bytes() == OLD.read_bytes()


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models/old").mkdir(parents=True)
    shutil.copyfile(OLD, tmp_path / "models/old/net.pt")
    shutil.copyfile(CONVNET / "state_dict.pt", tmp_path / "models/net.pth")
    for name in ("bad.pt", "notes.txt", ".hidden.pt"):
        (tmp_path / "models" / name).write_text("no model")
    return tmp_path / "models"


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_is_mirrored_and_a_bad_file_does_not_stop_the_rest(cli, tmp_path, models, jobs):
    finished = cli("pack", models, "-o", out := tmp_path / "out", "--jobs", jobs, status=3)
    assert "bad.pt: it is not a PyTorch" in finished.err and "2 of 3 files packed, 1 refused" in finished.err
    assert sorted(contents(out)) == ["net.safetensors", "old", "old/net.safetensors"]
    assert qconvert.read(out / "old/net.safetensors").origin.form == "TorchScript"
    assert qconvert.read(out / "net.safetensors").origin.form == "state dict"


def test_json_has_an_entry_for_each_file_in_order(cli, models):
    bad, current, old = json.loads(cli("migrate", models, "--check", "--json", "--jobs", 1, status=3).out)
    assert "not a PyTorch" in bad["error"] and (current["stale"], old["stale"]) == (False, True)
    (only,) = json.loads(cli("inspect", models / "old", "--json").out)
    assert only["file"] == str(models / "old/net.pt")


def test_two_files_are_never_written_to_one_place(cli, tmp_path, models):
    shutil.copyfile(OLD, models / "net.pt")
    finished = cli("pack", models / "net.pt", models / "old/net.pt", "-o", tmp_path / "out", status=2)
    assert "would both be written" in finished.err and not (tmp_path / "out").exists()


def copies(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    return folder


def forms(folder):
    """What each artifact in the folder was made from."""
    return {str(path.relative_to(folder)): qconvert.read(path).origin.form for path in folder.rglob("*.safetensors")}


def test_files_of_one_stem_keep_their_suffixes(cli, tmp_path):
    copies(tmp_path / "models", {"a.pt": OLD, "a.pth": STATE_DICT, "b.pt": OLD})
    cli("pack", tmp_path / "models/b.pt", "-o", tmp_path / "models/b.safetensors")
    cli("pack", tmp_path / "models", "-o", tmp_path / "out", "--jobs", 1)
    scripts = dict.fromkeys(["a.pt.safetensors", "b.pt.safetensors", "b.safetensors"], "TorchScript")
    assert forms(tmp_path / "out") == scripts | {"a.pth.safetensors": "state dict"}


def test_names_that_differ_in_case_are_one_name_on_macos(monkeypatch, tmp_path):
    copies(tmp_path, {"A.pt": OLD, "a.pth": STATE_DICT})
    monkeypatch.setattr(sys, "platform", "darwin")
    found = destinations([tmp_path], tmp_path / "out", ".safetensors")
    assert [each.path.name for each in found.values()] == ["A.pt.safetensors", "a.pth.safetensors"]


@pytest.mark.parametrize("inside", [".", "packed"])
def test_a_folder_can_be_packed_into_itself_again(cli, tmp_path, inside):
    copies(tmp_path, {"a.pt": OLD, "b.pt": OLD, "b.pth": STATE_DICT})
    cli("pack", tmp_path, "-o", tmp_path / inside, "--jobs", 1)
    earlier = forms(tmp_path / inside)
    copies(tmp_path, {"c.pt": STATE_DICT})
    assert "4 of 4 files" in cli("pack", tmp_path, "-o", tmp_path / inside, "--jobs", 1, "--engine", "qnnpack").err
    assert forms(tmp_path / inside) == earlier | {"c.safetensors": "state dict"}
    assert qconvert.read(tmp_path / inside / "a.safetensors").engine == "qnnpack"


def test_pack_spares_an_input_that_is_the_artifact_of_another_model(cli, tmp_path):
    copies(tmp_path, {"a.pt": OLD, "b.pt": OLD})
    cli("pack", STATE_DICT, "-o", tmp_path / "a.safetensors")
    assert "one of the inputs" in cli("pack", tmp_path, "-o", tmp_path, "--jobs", 1, status=3).err
    assert forms(tmp_path) == {"a.safetensors": "state dict", "b.safetensors": "TorchScript"}


@pytest.mark.parametrize(
    "earlier", ["another model", "another key", "more entries", "a PyTorch file", "a later format"]
)
@pytest.mark.parametrize("source", ["models", "models/net.pt"])
def test_pack_into_a_folder_replaces_only_an_artifact_of_the_same_model(cli, monkeypatch, tmp_path, source, earlier):
    monkeypatch.chdir(copies(tmp_path, {"out/net.safetensors": OLD, "models/net.pt": OLD}))
    saved = {"a": torch.load(STATE_DICT), "b": torch.load(STATE_DICT)}
    torch.save(saved | ({"b": 1} if earlier == "more entries" else {}), "models/net.pt")
    words = {"another model": [OLD], "another key": ["models/net.pt", "--key", "b"], "more entries": ["models/net.pt"]}
    path = Path("out/net.safetensors")
    if earlier != "a PyTorch file":
        cli("pack", *words.get(earlier, ["models/net.pt", "--key", "a"]), "-o", path)
    if earlier == "a later format":
        path.write_bytes(path.read_bytes().replace(b'format_version\\":1', b'format_version\\":7'))
    before = path.read_bytes()
    assert "-o FILE" in cli("pack", source, "--key", "a", "-o", "out", status=3).err
    assert path.read_bytes() == before
    cli("pack", "models/net.pt", "--key", "a", "-o", path)
    cli("pack", source, "--key", "a", "-o", "out", "--engine", "qnnpack")


def test_migrate_into_a_folder_replaces_no_other_model(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(copies(tmp_path, {"a/net.pt": OLD, "b/net.pt": STATE_DICT}))
    cli("migrate", "a", "-o", "out")
    before = Path("out/net.pt").read_bytes()
    cli("migrate", "a", "-o", "out")
    assert "-o FILE" in cli("migrate", "b", "-o", "out", status=3).err
    assert Path("out/net.pt").read_bytes() == before
    cli("migrate", "b/net.pt", "-o", "out/net.pt")
    assert Path("out/net.pt").read_bytes() != before


@pytest.mark.parametrize("through_link", [False, True])
def test_migrate_spares_another_of_its_inputs(cli, tmp_path, through_link):
    models = copies(tmp_path / "models", {"a.pt": OLD, "b.pt": OLD, "new/a.pt": STATE_DICT})
    (tmp_path / "link").symlink_to(models / "new")
    finished = cli(
        "migrate", models, "-o", tmp_path / "link" if through_link else models / "new", "--jobs", 1, status=3
    )
    assert "one of the inputs" in finished.err and "1 of 2 files migrated" in finished.err
    assert (models / "new/a.pt").read_bytes() == STATE_DICT.read_bytes() and (models / "new/b.pt").exists()


def test_a_model_and_a_link_to_it_are_migrated_in_place(cli, tmp_path):
    (copies(tmp_path, {"a.pt": OLD}) / "latest.pt").symlink_to("a.pt")
    cli("migrate", tmp_path, "-o", tmp_path, "--jobs", 1)
    cli("migrate", tmp_path, "--check", "--jobs", 1)
    assert (tmp_path / "latest.pt").is_symlink()


@pytest.mark.parametrize("command", ["pack", "migrate"])
@pytest.mark.parametrize("output", ["out", "out/model.safetensors"])
def test_a_safetensors_file_that_is_no_artifact_is_not_replaced(cli, tmp_path, command, output):
    cli("pack", OLD, "-o", source := tmp_path / "model.safetensors")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_bytes(weights := safetensors.numpy.save({"qconvert": np.ones(2)}))
    assert "not an artifact" in cli(command, source, "-o", tmp_path / output, status=3).err
    assert contents(tmp_path / "out") == {"model.safetensors": weights}


def test_a_truncated_artifact_can_be_packed_anew(cli, tmp_path):
    cli("pack", OLD, "-o", path := tmp_path / "model.safetensors")
    path.write_bytes((whole := path.read_bytes())[:100])
    cli("pack", OLD, "-o", path)
    assert path.read_bytes() == whole


def test_all_that_a_folders_search_skips_is_counted(cli, monkeypatch, tmp_path):
    names = ["a.pt", "b.pkl", "sub/c.model", ".d.pt", ".cache/e.pt", "../elsewhere/f.pt"]
    (copies(tmp_path / "models", dict.fromkeys(names, OLD)) / "linked").symlink_to("../elsewhere")
    monkeypatch.chdir(tmp_path / "models")
    assert cli("inspect", ".").err.splitlines() == [
        "skipped 1 file with a hidden name: .d.pt",
        "skipped 2 files without a model's suffix: b.pkl, sub/c.model",
        "skipped 1 folder behind a symbolic link: linked",
        "skipped 1 folder with a hidden name: .cache",
    ]
