"""`scan` against what torch does with the same files, and the commands that it suggests."""

import argparse
import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import fuzz
import numpy as np
import pytest
import safetensors.torch
import torch
from cases import CASES, CONVNET, ROOT, members, write_zip
from markdown_it import MarkdownIt
from onnx import TensorProto, helper

from qconvert.scan import examine, weights_only
from qconvert.scan.findings import Finding, NoModel

pytestmark = pytest.mark.filterwarnings("ignore")
on_newest_torch = pytest.mark.skipif(torch.__version__ < "2.16", reason="the rules are those of torch 2.16")
FIXTURES = ROOT / "fixtures"
SCRIPT, STATE, STREAM = CONVNET / "scripted.pt", CONVNET / "state_dict.pt", CASES / "torch-1.4/convnet/state_dict.pt"
PT2, OLD_PT2 = FIXTURES / "pt2e/torch-2.14/static.pt2", FIXTURES / "pt2e/torch-2.5/static.pt2"
ARTIFACT = FIXTURES / "artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors"
OF_OTHER_RUNTIMES = (".onnx", ".pte", ".tflite", ".ff")
NET = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
WEIGHTS, LFS = NET.state_dict(), b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def streamed(value):
    return saved(value, _use_new_zipfile_serialization=False)


def zipped(entries):
    return write_zip(io.BytesIO(), entries).getvalue()


def rezipped(source, rename=str, change=bytes):
    return zipped({rename(name): change(data) for name, data in members(source).items() if rename(name)})


def tarred(entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in entries.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def packaged(value):
    with torch.package.PackageExporter(buffer := io.BytesIO()) as package:
        package.extern("**")
        package.save_pickle("models", "net.pkl", value)
    return buffer.getvalue()


def program():
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (torch.ones(1, 3),)), buffer := io.BytesIO())
    return buffer.getvalue()


def onnx_model():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    return helper.make_model(helper.make_graph([helper.make_node("Relu", "x", "y")], "g", [x], [y])).SerializeToString()


def with_operators(path, namespace):
    return rezipped(path, change=lambda data: data.replace(b"ops.quantized_decomposed.", b"ops.%s." % namespace))


# What the reason says, and the file. Each is saved by its command.
STRANDED = {
    "no TorchScript": SCRIPT.read_bytes,
    "loads no TorchScript": (CASES / "torch-1.12/convnet/mobile.ptl").read_bytes,
    "TorchScript, which it holds": (FIXTURES / "simulated/package.pt").read_bytes,
    "only by running code": lambda: packaged(NET),
    "before torch 1.6": STREAM.read_bytes,
    "the format from before": lambda: streamed(WEIGHTS),
    "torch.ScriptObject": (CASES / "torch-2.13/lstm_dynamic/state_dict.pt").read_bytes,
    "__main__.ConvNet": (CONVNET / "module.pt").read_bytes,
    "container.Sequential": (FIXTURES / "checkpoints/never_converted_module.pt").read_bytes,
    "torch.nn.modules": lambda: saved(NET),
    "argparse.Namespace": lambda: saved({"model": WEIGHTS, "optimizer": OPTIMIZER, "args": argparse.Namespace()}),
    "numpy": lambda: saved({"a": torch.load(STATE), "it's b": torch.load(STATE), "best": np.float64(1)}),
    "__builtin__.bytes": lambda: saved({"model": WEIGHTS, "note": b""}),
    "pickle opcode": lambda: saved(WEIGHTS, pickle_protocol=4),
    "one top folder": lambda: rezipped(STATE, lambda name: name.partition("/")[2]),
    "version record": lambda: rezipped(STATE, lambda name: "" if name.endswith("/version") else name),
    "until torchao is imported": (FIXTURES / "torchao_weights/0.18-dynamic.pt").read_bytes,
    "quantized_decomposed operators": PT2.read_bytes,
    "schema 7": OLD_PT2.read_bytes,
    "as torch 2.6 wrote it": (FIXTURES / "pt2e/torch-2.6/branches.pt2").read_bytes,
    "read its schema 7": lambda: with_operators(OLD_PT2, b"aten"),
}
STRANDED_FOR_GOOD = {
    "as int4": (FIXTURES / "torchao_weights/0.18-int4.pt").read_bytes,
    "group-wise": (FIXTURES / "torchao_weights/0.18-group-wise.pt").read_bytes,
    "its mine operators": lambda: with_operators(PT2, b"mine"),
    "schema 5": lambda: rezipped(OLD_PT2, change=lambda data: data.replace(b'"major": 7', b'"major": 5')),
    "more follows the saved object": lambda: streamed(WEIGHTS) * 2,
    "with torch 1.3": lambda: zipped({"m/version": b"1", "m/model.json": b"{}"}),
}
LOADED = {
    "state dict": lambda: saved(WEIGHTS),
    "checkpoint": lambda: saved({"model": WEIGHTS, "other": [b"a", {1}, 1j, 2**80, Counter("a"), torch.Size([1])]}),
    "quantized state dict": lambda: rezipped(STATE),
    "exported program": program,
    "safetensors": lambda: safetensors.torch.save(WEIGHTS),
    "artifact": ARTIFACT.read_bytes,
}
EXPORTS = {
    "ONNX model": onnx_model,
    "ExecuTorch program": (FIXTURES / "other_runtimes/sum.pte").read_bytes,
    "LiteRT model": lambda: (FIXTURES / "other_runtimes/sum.tflite").read_bytes().replace(b"qconvert", b"somebody"),
    "mobile flatbuffer": (FIXTURES / "other_runtimes/linear.ff").read_bytes,
    "AOTInductor package": lambda: zipped({"m/archive_format": b"pt2", "m/version": b"", "m/data/aotinductor/a": b""}),
}
UNREADABLE = {
    "zip file is truncated": lambda: SCRIPT.read_bytes()[:900],
    "the zip file is": lambda: OLD_PT2.read_bytes()[:900],
    "ends within the storage": lambda: STREAM.read_bytes()[:-3],
    "pickle is truncated": lambda: STREAM.read_bytes()[:1000],
    "CRLF": lambda: STREAM.read_bytes().replace(b"\n", b"\r\n"),
    "data/2 is missing": lambda: rezipped(STATE, lambda name: "" if name.endswith("data/2") else name),
    "weight_0 is missing": lambda: rezipped(PT2, lambda name: "" if name.endswith("weight_0") else name),
    "truncated or damaged (": lambda: ARTIFACT.read_bytes()[:-1],
    "format version 7": lambda: ARTIFACT.read_bytes().replace(b'format_version\\":1', b'format_version\\":7'),
    "it is truncated or damaged.": lambda: onnx_model()[:20],
}
PACKED = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda data: zipped({"notes.txt": b"", "net.pt": data}),
    "tar": lambda data: tarred({"notes.txt": b"a", "net": data}),
    "tar.gz": lambda data: gzip.compress(tarred({"net": data})),
}
NO_MODELS = {
    "inputs.npz": (CONVNET / "inputs.npz").read_bytes,
    "config.json": lambda: b'{"a": 1}',
    "plain.pkl": lambda: pickle.dumps({"a": np.ones(2)}),
    "report.docx": lambda: zipped({"[Content_Types].xml": b"", "word/settings.bin": b"a"}),
    "data.zip": lambda: zipped({"set/data.pkl": b"damaged", "web/model.json": b"{}"}),
    "cut.zip": lambda: zipped({"a.txt": bytes(100)})[:50],
    "tools.whl": lambda: zipped({"tools.pth": b"import tools"}),
    "notes.tar.gz": lambda: gzip.compress(tarred({"notes.txt": b"a"})),
    "saved_model.pb": lambda: b"\x08\x01\x12\x01a",
    "photo.png": lambda: LFS,
    "index.html": lambda: b"<html>",
    "__init__.py": lambda: b"",
    "paths.pth": lambda: b"/usr/lib\n",
    "input.pt": lambda: saved(torch.ones(2)),
    "old_inputs.pt": lambda: streamed((torch.ones(2), torch.ones(2))),
    "training_args.bin": lambda: saved(argparse.Namespace(rate=1)),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scan(cli):
    def rows(*arguments, status=0):
        return {row["file"]: row for row in json.loads(cli("scan", *arguments, "--json", status=status).out)["files"]}

    return rows


def written(content, name="model"):
    Path(name).write_bytes(content)
    return Path(name)


def words_of(command):
    """The arguments of each qconvert in the command, as a real shell passes them."""
    script = f"qconvert() {{ printf '%s\\0' \"$@\"; printf '\\1'; }}; {command}"
    printed = subprocess.run(["bash", "-c", script], check=True, capture_output=True).stdout
    return [list(map(os.fsdecode, call.split(b"\0")[:-1])) for call in printed.split(b"\1")[:-1]]


def torch_loads(path):
    """torch.export.load may unpickle, so this is only for files that the tests or the fixtures' scripts wrote."""
    is_program = zipfile.is_zipfile(path) and any(name.endswith(".json") for name in members(path))
    for load in (torch.export.load,) if is_program else (torch.load, lambda file: safetensors.torch.load(file.read())):
        with open(path, "rb") as file:
            try:
                load(file)
            except Exception:
                continue
            return True
    return False


@pytest.mark.parametrize("reason", STRANDED)
def test_the_next_command_turns_a_stranded_file_into_fine_ones(cli, scan, reason):
    path = written(STRANDED[reason](), "a model's $(name).dat")
    (row,) = scan(".", "--check", status=1).values()
    assert row["status"] == "stranded" and reason in row["reason"]
    for arguments in (calls := words_of(row["next"])):
        cli(*arguments)
    path.unlink()
    assert [row["status"] for row in scan(".", "--check").values()] == ["fine"] * len(calls)
    has_two_parts = reason in ("TorchScript, which it holds", "argparse.Namespace", "__builtin__.bytes")
    assert len(calls) == (3 if reason == "numpy" else 1 + has_two_parts)


@pytest.mark.parametrize(
    "reason", ["only by running code", "the format from before", "torch.nn.modules", "argparse.Namespace"]
)
def test_the_tensors_of_a_float_model_are_its_state_dict(cli, scan, reason):
    written(STRANDED[reason]())
    cli(*(words := words_of(scan(".")["model"]["next"])[0]))
    torch.testing.assert_close(safetensors.torch.load_file(words[-1]), dict(WEIGHTS), rtol=0, atol=0)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_next_command_leaves_out_no_model_of_a_checkpoint(is_quantized, cli, scan):
    models = {"teacher": dict(WEIGHTS), "codebook": {"centres": torch.arange(3.0)}}
    others = {"optimizer": OPTIMIZER, "loss": torch.ones(()), "args": argparse.Namespace()}
    written(saved(models | others | ({"student": torch.load(STATE)} if is_quantized else {})))
    commands = words_of(scan(".")["model"]["next"])
    assert [words[0] for words in commands] == ["pack"] * is_quantized + ["unpack"] * (3 - is_quantized)
    for words in commands:
        cli(*words)
    if is_quantized:
        cli("unpack", "model.safetensors", "--to", "tensors", "-o", "all")
    whole = safetensors.torch.load_file("all" if is_quantized else "model.safetensors")
    assert whole["optimizer.state.0.exp_avg"].tolist() == [1, 1]
    for key, tensors in models.items():
        torch.testing.assert_close(safetensors.torch.load_file(f"model.{key}.safetensors"), tensors, rtol=0, atol=0)


def test_without_a_key_every_tensor_is_unpacked_and_tied_ones_under_each_name(cli):
    tied = torch.arange(3.0).bfloat16()
    written(streamed({"model": {"a": tied, "b": tied}, "optimizer": OPTIMIZER, "epoch": np.int64(1)}))
    cli("unpack", "model", "--to", "tensors", "-o", "out")
    expected = {"model.a": tied, "model.b": tied, "optimizer.state.0.exp_avg": torch.ones(2)}
    torch.testing.assert_close(safetensors.torch.load_file("out"), expected, rtol=0, atol=0)
    assert "'model'" in cli("unpack", "model", "--to", "tensors", "--key", "net", "-o", "out", status=3).err
    assert "--to plain" in cli("unpack", SCRIPT, "--to", "tensors", "-o", "out", status=3).err


@pytest.mark.parametrize("reason", STRANDED_FOR_GOOD)
def test_no_command_is_suggested_that_would_fail(reason):
    found = examine(written(STRANDED_FOR_GOOD[reason]()))
    assert (found.status, found.command) == ("stranded", None) and reason in found.reason


@pytest.mark.parametrize("kind", LOADED | EXPORTS)
def test_a_fine_file_is_known_without_its_suffix(kind):
    found = examine(written((LOADED | EXPORTS)[kind]()))
    assert (found.kind, found.status) == (kind, "fine")


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_damaged_model_is_unreadable_under_any_name(cause):
    found = examine(written(UNREADABLE[cause]()))
    assert found.status == "unreadable" and cause in found.reason


@pytest.mark.parametrize(("content", "cause"), [(LFS, "git lfs pull"), (b"", "empty"), (b"<html>", "web page")])
def test_what_stands_in_for_a_model_is_unreadable(content, cause):
    found = examine(written(content, "pytorch_model.bin"))
    assert found.status == "unreadable" and cause in found.reason


@pytest.mark.parametrize("packing", PACKED)
def test_the_next_command_extracts_a_model(scan, monkeypatch, packing):
    if packing in ("bzip2", "xz") and not shutil.which(packing):
        pytest.skip(f"needs {packing}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    written(PACKED[packing](SCRIPT.read_bytes()), "a:b")
    ((_, output),) = words_of(scan(".", status=3)["a:b"]["next"])
    assert [row["kind"] for row in scan(output).values()] == ["TorchScript archive"]


def test_a_damaged_archive_or_export_raises_nothing():
    """The fuzzer damages only what the other commands read."""
    samples = [*(pack(saved(WEIGHTS)) for pack in PACKED.values()), *(make() for make in EXPORTS.values())]
    rng = random.Random(0)
    found = [examine(written(fuzz.mutated_bytes(sample, rng))) for sample in samples * 20]
    assert {getattr(each, "status", None) for each in found} == {"fine", "unreadable", None}


def test_no_command_runs_code_from_the_file(scan):
    written(tarred(dict.fromkeys(["storages", "tensors", "pickle"], b"a")), "tar")
    written(pickle.dumps(WEIGHTS), "pickled")
    found = [(row["status"], row["next"], "Only if you trust it" in row["reason"]) for row in scan(".").values()]
    assert found == [("stranded", None, True)] * 2


def test_other_files_are_counted_and_not_listed(cli):
    for name, content in NO_MODELS.items():
        written(content(), name)
    finished = cli("scan", ".", "--check")
    assert finished.out == f"0 stranded, 0 unreadable, 0 fine; {len(NO_MODELS)} other files with no model\n"
    assert (
        "2 files of saved tensors or objects that torch 2.16 does not load: old_inputs.pt, training_args.bin"
        in finished.err
    )
    assert "paths.pth" in finished.err


def test_nothing_in_a_folder_is_passed_over_in_silence(cli, monkeypatch):
    for folder in (".git", "shut"):
        Path(folder).mkdir()
        shutil.copy(SCRIPT, folder)
    shutil.copy(STATE, ".hidden")
    os.mkfifo("pipe.pt"), os.symlink(".", "loop"), os.symlink("absent", "gone.pt"), os.symlink("self", "self")
    scandir = os.scandir

    def unless_shut(path):  # permissions do not stop root
        if Path(path).name == "shut":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", unless_shut)
    finished = cli("scan", ".", ".", ".hidden", "--json", status=3)
    statuses = [(row["file"], row["status"]) for row in json.loads(finished.out)["files"]]
    assert statuses == [("gone.pt", "unreadable"), ("shut", "unreadable"), (".hidden", "fine")]
    assert [line.rpartition(": ")[2] for line in finished.err.splitlines()[:-1]] == ["self", "pipe.pt", "loop", ".git"]
    assert "stranded    .git/scripted.pt" in cli("scan", ".git", "pipe.pt", "absent", "--check", status=1).out


def test_a_name_stays_text_and_no_output_replaces_a_file(cli, scan):
    names = ["-o", "net.pt", "net.pth", "a|`b`<i>\n\x1b[0m'!.pt", os.fsdecode(b"\xff.pt")]
    for name in names:
        shutil.copy(SCRIPT, name)
    shutil.copy(ARTIFACT, "net.safetensors"), shutil.copy(ARTIFACT, os.fsdecode(b"\xfe"))
    assert "\x1b" not in cli("scan", ".", "--markdown", "report.md").out
    tokens = MarkdownIt().enable("table").parse(Path("report.md").read_text())
    assert sum(token.type == "td_open" for token in tokens) == 7 * 4
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "code_inline"}
    commands, _exports = [token.content for token in tokens if token.type == "code_block"]
    calls = words_of(commands)
    assert sorted(source.removeprefix("./") for _, source, _, _ in calls) == sorted(names)
    assert len({output for *_, output in calls if not os.path.exists(output) and output[0] != "-"}) == len(names)
    cli("scan", ".", "--markdown", "net.pt", status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
@pytest.mark.parametrize("save", [saved, streamed, safetensors.torch.save])
def test_no_weights_are_read(save):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    path = written(save({f"{index}.weight": torch.zeros(10_000) for index in range(100)}))
    examine(path)  # the first call may import something
    before = bytes_read()
    assert examine(path).status != "unreadable"
    assert bytes_read() - before < path.stat().st_size / 20


def test_a_bug_is_not_blamed_on_the_file_and_stops_no_other(cli, monkeypatch):
    monkeypatch.setattr("qconvert.scan.examine_checkpoint", lambda container: 1 / 0)
    finished = cli("scan", SCRIPT, STREAM, "--check", status=70)
    assert "1 stranded, 0 unreadable" in finished.out and f"{STREAM}: internal error" in finished.err


def test_a_limit_applies_to_a_pickle_stream(monkeypatch):
    monkeypatch.setenv("QCONVERT_MAX_PICKLE_BYTES", "1000")
    assert "QCONVERT_MAX_PICKLE_BYTES" in examine(STREAM).reason


def test_the_page_shows_what_is_printed(cli, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    command, _, shown = (ROOT / "docs/scan.md").read_text().split("$ qconvert ")[1].split("```")[0].partition("\n")
    assert cli(*command.split()).out.splitlines()[:-1] == shown.splitlines()[:-1]


@pytest.fixture(scope="module")
def fixtures():
    return {path: examine(path) for path in FIXTURES.rglob("*") if path.is_file()}


def recorded_status(path):
    """What torch 2.16 did with the fixtures. The next test checks the same on that release."""
    if path.suffix == ".bin" or path.name.endswith(".index.json"):
        return "stranded" if "torchao_bin" in path.parent.name else "fine"
    if path.suffix not in (".pt", ".ptl", ".pt2"):
        return "fine" if path.suffix in (".safetensors", *OF_OTHER_RUNTIMES) else None
    if path.suffix == ".pt2":
        return "fine" if path.parent.name in ("torch-2.7", "torch-2.8") else "stranded"
    is_state_dict = path.stem in "state_dict no_metadata checkpoint converted never_converted other_entries".split()
    is_stream = not zipfile.is_zipfile(path)
    return "fine" if is_state_dict and not is_stream and b"ScriptObject" not in path.read_bytes() else "stranded"


def test_every_fixture_has_its_recorded_status(fixtures):
    statuses = {path: None if isinstance(found, NoModel) else found.status for path, found in fixtures.items()}
    assert statuses == {path: recorded_status(path) for path in fixtures}


@on_newest_torch
def test_torch_loads_exactly_the_fine_files(fixtures):
    made = {written(content(), name) for name, content in (STRANDED | STRANDED_FOR_GOOD | LOADED).items()}
    found = {
        path: each
        for path, each in fixtures.items()
        if isinstance(each, Finding) and path.suffix not in (*OF_OTHER_RUNTIMES, ".json")
    }
    # Whether torch has PT2E's operators depends on what other tests have imported.
    found = {
        path: each
        for path, each in (found | {path: examine(path) for path in made}).items()
        if "quantized_decomposed" not in each.reason
    }
    assert {path: each.status == "fine" for path, each in found.items()} == {path: torch_loads(path) for path in found}


@on_newest_torch
def test_the_allowed_globals_are_torchs():
    assert set(map(str, weights_only.GLOBALS)) == set(torch._weights_only_unpickler._get_allowed_globals())


@on_newest_torch
def test_the_allowed_opcodes_are_torchs():
    def is_known(opcode):
        try:
            torch._weights_only_unpickler.load(io.BytesIO(opcode))
        except Exception as error:
            return str(error) != f"Unsupported operand {opcode[0]}"

    assert set(filter(is_known, (bytes([code]) for code in range(256)))) == weights_only.OPCODES


def test_the_pickles_of_a_stream_may_be_long(cli):
    written(streamed({"model": WEIGHTS, "log": "a" * 2_000_000, "last": torch.ones(1)}))
    cli("unpack", "model", "--to", "tensors", "-o", "out")
    assert safetensors.torch.load_file("out")["last"].tolist() == [1]
