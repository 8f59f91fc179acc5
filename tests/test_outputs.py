"""Outputs are written whole or not at all, for one file and for many."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from cases import CASES, CONVNET

import qconvert

OLD = CASES / "torch-1.4/convnet/scripted.pt"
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_earlier_output(cli, monkeypatch, tmp_path, command, number):
    (tmp_path / "out").write_text("earlier")
    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(number))  # the draft is on the disk by then
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        cli(*command, OLD, "-o", tmp_path / "out", status=128 + number)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert contents(tmp_path) == {"out": b"earlier"}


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
    finished = cli("pack", models / "net.pth", models / "old/net.pt", "-o", tmp_path / "out", status=2)
    assert "2 files would be written" in finished.err and not (tmp_path / "out").exists()


POOL_SCRIPT = """
import shutil, signal
from pathlib import Path
from qconvert.cli import batch
from qconvert.formats.files import replacing

def job(path):
    with replacing(path) as draft:
        draft.write_text("whole")
        if path.name == "stopped":
            remove = shutil.rmtree
            shutil.rmtree = lambda *args, **kwargs: (signal.raise_signal(signal.SIGTERM), remove(*args, **kwargs))
            signal.raise_signal(signal.SIGINT)

if __name__ == "__main__":
    outcomes = batch.work_on(job, [(Path("out", name),) for name in ("stopped", "sound")], "", 2)
    print([outcome.error and outcome.error.cause for outcome in outcomes])
"""


def test_a_worker_that_is_stopped_twice_leaves_no_draft_and_costs_only_its_own_file(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "pool.py").write_text(POOL_SCRIPT)
    finished = subprocess.run([sys.executable, "pool.py"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout == "['the process that worked on it died', None]\n", finished.stderr
    assert contents(tmp_path / "out") == {"sound": b"whole"}
