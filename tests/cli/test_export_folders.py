"""`export --to`, for a folder or several files."""

import pickle
import shutil
from importlib import import_module
from pathlib import Path

import onnx
import onnxruntime
import pytest
from cases import CASES, ROOT, arrays, assert_recorded_outputs

from qconvert.cli import batch, workers
from qconvert.errors import Unsupported
from qconvert.export import runner
from qconvert.export.state.values import UnfitState
from qconvert.export.targets import SUFFIXES
from qconvert.formats.suffixes import EXPORT_SUFFIXES

MLP = CASES / "torch-2.13/mlp_fp16"
TO_ONNX = ("--to", "onnx", "--jobs", "1")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(source, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(MLP / source, name)


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_the_tree_is_kept_and_bad_files_stop_nothing(cli):
    put("traced.pt", "zoo/old/a.pth")
    shutil.copy(MLP.parent / "embedding_8bit/traced.pt", "zoo/no_example.pt")
    put("inputs.npz", "zoo/old/a.npz")
    Path("zoo/old/a.pt").write_text("not a model")
    done = cli("export", "zoo", *TO_ONNX, "-o", "out", status=3)
    assert names_in("out") == ["old/a.pth.onnx"]
    assert "1 of 3 files exported, 2 refused" in done.err and "skipped" not in done.err
    assert "no_example.pt: it has no example input" in done.err
    session = onnxruntime.InferenceSession("out/old/a.pth.onnx")
    outputs = session.run(None, {session.get_inputs()[0].name: arrays(MLP / "inputs.npz")[0]})
    assert_recorded_outputs(MLP / "traced.pt", outputs)


def test_an_example_beside_the_model_comes_before_the_given_one(cli, monkeypatch):
    monkeypatch.setattr(
        import_module("qconvert.cli.export"),
        "export_file",
        lambda file, output, *_, **__: [f"{file.name} to {output.name}"],
    )
    put("traced.pt", "zoo/a.pt", "zoo/b.pth.tar", "zoo/x.pt")
    onnx.save(onnx.helper.make_model(onnx.GraphProto(), producer_name="qconvert"), "zoo/a.onnx")
    put("inputs.npz", "zoo/b.npz")
    assert cli("export", "zoo", *TO_ONNX, "--input", "zoo/x.pt", "-o", "zoo").out.splitlines() == [
        "a.pt to a.onnx",
        f"  example: {Path('zoo/x.pt')}",
        "b.pth.tar to b.pth.onnx",
        f"  example: {Path('zoo/b.npz')}",
    ]


def test_a_model_is_never_replaced(cli):
    put("traced.pt", "a.onnx")
    assert "one of the inputs" in cli("export", "a.onnx", *TO_ONNX, "--shape", "2x24", "-o", ".", status=3).err
    assert Path("a.onnx").read_bytes() == (MLP / "traced.pt").read_bytes()


def test_only_an_export_of_our_own_is_replaced(cli, monkeypatch):
    monkeypatch.setattr(
        import_module("qconvert.cli.export"), "export_file", lambda file, output, *_, **__: [output.name]
    )
    put("traced.pt", "zoo/ours.pt", "zoo/theirs.pt")
    for name, producer in (("ours", "qconvert"), ("theirs", "pytorch")):
        graph = onnx.helper.make_graph([], "model", [], [], doc_string="/home/me/qconvert/net.py")
        onnx.save(onnx.helper.make_model(graph, producer_name=producer), f"zoo/{name}.onnx")
    done = cli("export", "zoo", *TO_ONNX, "-o", "zoo", status=3)
    assert done.out.splitlines()[0::2] == ["ours.onnx"] and "theirs.onnx, which qconvert did not write" in done.err
    shutil.copy(ROOT / "fixtures/pt2e/torch-2.14/static.pt2", "ours.pt2")
    assert "did not write" in cli("export", "zoo/ours.pt", "--to", "pt2", "-o", ".", status=3).err


def test_a_missing_extra_is_said_once(cli, monkeypatch):
    put("traced.pt", "zoo/a.pt", "zoo/b.pt")
    monkeypatch.setattr(runner, "find_spec", lambda name: None)
    assert cli("export", "zoo", "--to", "tflite", "-o", "out", status=3).err.count("qconvert[litert]") == 1
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "zoo -o out",
        "zoo --to onnx -o out.onnx",
        "zoo/a.pt --to onnx -o a.pt2",
        "zoo --to onnx -o out --input x.npz --shape 2x24",
        "zoo --to pt2 --weights uint8 -o out",
    ],
)
def test_wrong_usage_writes_nothing(arguments, cli):
    put("traced.pt", "zoo/a.pt")
    cli("export", *arguments.split(), status=2)
    assert names_in(".") == ["zoo/a.pt"]


def test_any_error_of_an_export_can_come_back_from_a_worker():
    def job(file):
        raise UnfitState(["cache"], "which grows")

    error = pickle.loads(pickle.dumps(batch._attempt(job, (Path("a.pt"),)))).error
    assert isinstance(error, Unsupported) and str(error) == f"a.pt: {UnfitState(['cache'], 'which grows')}"


def test_there_are_no_more_workers_than_fit_in_memory(monkeypatch):
    Path("limit").write_text("3000\n")
    monkeypatch.setattr(workers, "CONTAINER_MEMORY", Path("limit"))
    monkeypatch.setattr(workers, "_cores", lambda: 8)
    assert [workers.affordable_processes(size) for size in (1, 1000, 5000)] == [8, 3, 1]


def test_every_target_can_be_chosen():
    assert set(EXPORT_SUFFIXES) == set(SUFFIXES)
