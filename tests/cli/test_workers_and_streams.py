"""Workers that die or outlive their parent, bugs within a batch, and closed, full or non-UTF-8 output streams."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest
from cases import CASES, CONVNET, members, write_zip

from qconvert.cli import workers

OLD = CASES / "torch-1.4/convnet/scripted.pt"
POOL_SCRIPT = """
import os, shutil, signal, sys, time
from pathlib import Path
from qconvert.cli import batch
from qconvert.cli.signals import exit_on_stop
from qconvert.formats.containers.files import replacing

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def job(path):
    if path.name == "killed":
        signal.raise_signal(signal.SIGKILL)
    if path.name == "killed-once" and not Path("was killed").exists():
        Path("was killed").touch()
        signal.raise_signal(signal.SIGKILL)
    if path.name == "bug":
        raise KeyError("planted")
    with replacing(path) as draft:
        draft.write_text(str(os.getpid()))
        if path.name == "stopped-twice":
            remove = shutil.rmtree
            shutil.rmtree = lambda *args, **kwargs: (signal.raise_signal(signal.SIGTERM), remove(*args, **kwargs))
            signal.raise_signal(signal.SIGINT)
        if path.name.startswith("SIG"):
            os.kill(os.getppid(), signal.Signals[path.name])
            for _ in range(1000):
                time.sleep(0.1)

if __name__ == "__main__":
    with exit_on_stop():
        outcomes = batch.work_on(job, [(Path("out", name),) for name in sys.argv[1:]], "", 2)
    sys.exit(batch.finish(outcomes, "done"))
"""


def run_pool(folder, *names):
    """The status, stderr, and the process that wrote each output. Returns once every worker has closed stderr."""
    (folder / "out").mkdir()
    (folder / "pool.py").write_text(POOL_SCRIPT)
    done = subprocess.run([sys.executable, "pool.py", *names], cwd=folder, capture_output=True, text=True, timeout=90)
    return done.returncode, done.stderr, {path.name: path.read_text() for path in (folder / "out").iterdir()}


def test_a_worker_that_is_stopped_twice_leaves_no_draft_and_costs_only_its_own_file(tmp_path):
    status, err, written = run_pool(tmp_path, "stopped-twice", "sound")
    assert (status, list(written)) == (3, ["sound"])
    assert "out/stopped-twice: the process that worked on it died" in err


def test_after_a_killed_worker_the_other_files_share_a_pool(tmp_path):
    status, err, written = run_pool(tmp_path, "killed", *map(str, range(12)))
    assert status == 3 and "12 of 13 files done" in err
    assert len(set(written.values())) <= 4  # the first pool's other worker, a new pool, and one for a second try


def test_a_file_whose_worker_was_killed_is_tried_again(tmp_path):
    status, _, written = run_pool(tmp_path, "killed-once", "sound")
    assert (status, sorted(written)) == (0, ["killed-once", "sound"])


@pytest.mark.parametrize(("name", "want"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_workers_clean_up_and_end_with_their_parent(tmp_path, name, want):
    status, _, written = run_pool(tmp_path, name, "sound")
    assert status == want and written.keys() <= {"sound"}


def test_a_bug_in_a_worker_costs_only_its_own_file(tmp_path):
    status, err, written = run_pool(tmp_path, "bug", "a", "b")
    assert (status, sorted(written)) == (70, ["a", "b"])
    assert "Traceback" in err and "out/bug: internal error (KeyError: 'planted')" in err
    assert "2 of 3 files done, 1 with an internal error" in err


@pytest.mark.parametrize(("error", "status", "words"), [(TypeError, 70, "internal error"), (MemoryError, 3, "memory")])
def test_json_names_the_file_of_an_unexpected_error(cli, monkeypatch, error, status, words):
    def describe(model, method):
        if model.program:
            raise error
        return {"file": model.path}

    monkeypatch.setattr(import_module("qconvert.cli.inspect"), "describe", describe)
    failed, sound = json.loads(cli("inspect", OLD, CONVNET / "state_dict.pt", "--json", "--jobs", 1, status=status).out)
    assert failed["error"].startswith(f"{OLD}: ") and words in failed["error"] and "error" not in sound


def test_windows_gets_at_most_61_workers(monkeypatch):
    sizes = []
    monkeypatch.setattr(workers, "_run_pool", lambda waiting, size, *_: (sizes.append(size), waiting.clear()))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        workers.run_tasks([int] * 100, 64, lambda: None)
    assert max(sizes) == 61


def run_command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "qconvert", *map(str, arguments)], **options)


@pytest.mark.parametrize(
    ("arguments", "closed", "status"),
    [
        (["inspect", OLD], "stdout", 0),
        (["migrate", "--check", OLD], "stdout", 1),
        (["migrate", OLD], "stderr", 2),
        (["inspect", "missing"], "stderr", 3),
    ],
)
def test_a_closed_pipe_does_not_change_the_exit_status(arguments, closed, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = run_command(*arguments, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer})
    os.close(writer)
    assert done.returncode == status and not done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_stdout_is_an_error():
    with open("/dev/full", "w") as full:
        done = run_command("inspect", OLD, "--json", stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 3 and b"stdout cannot be written" in done.stderr


def test_a_letter_that_the_console_lacks_is_escaped(tmp_path):
    path = write_zip(tmp_path / "\u5c42.pt", members(OLD))
    done = run_command("inspect", path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0 and rb"\u5c42.pt" in done.stdout
