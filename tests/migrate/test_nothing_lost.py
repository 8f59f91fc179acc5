"""`migrate` keeps what lies beside a model, and replaces no file of which it would lose a part."""

import shutil

import pytest
import torch
from cases import CASES, CONVNET, ROOT, members, write_zip

pytestmark = pytest.mark.filterwarnings("ignore")
STREAM = CASES / "torch-1.4/convnet/state_dict.pt"


def inside_top(path):
    return {name.partition("/")[2]: data for name, data in members(path).items()}


def with_member(source, name, path):
    top = next(iter(members(source))).partition("/")[0]
    return write_zip(path, members(source) | {name.format(top=top): b"cat"})


def assert_refused_in_place(cli, path, loss):
    before = path.read_bytes()
    assert loss in cli("migrate", path, "-o", path, status=3).err
    assert path.read_bytes() == before
    assert loss in cli("migrate", path, "-o", path.with_name("new")).out


@pytest.mark.parametrize(
    "source",
    [
        CONVNET / "traced.pt",
        CONVNET / "state_dict.pt",
        ROOT / "fixtures/pt2e/torch-2.14/static.pt2",
        ROOT / "fixtures/artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors",
    ],
    ids=lambda path: path.name,
)
def test_a_current_file_is_not_touched(cli, tmp_path, source):
    before = (path := shutil.copyfile(source, tmp_path / source.name)).stat()
    assert "not kept" not in cli("migrate", path, "-o", path).out
    assert path.read_bytes() == source.read_bytes() and path.stat().st_ino == before.st_ino


@pytest.mark.old_kernels
def test_example_inputs_and_debug_records_are_kept(cli, tmp_path):
    torch.jit.trace(torch.nn.Linear(3, 2), torch.ones(5, 3)).save(old := tmp_path / "old.pt")
    new = tmp_path / "new.pt"
    assert "not kept" not in cli("migrate", old, "-o", new).out
    kept = {name: data for name, data in inside_top(old).items() if "debug" in name or "traced_inputs" in name}
    assert len(kept) == 3 and kept.items() <= inside_top(new).items()
    module = torch.jit.load(new, _restore_shapes=True)
    assert list(module.graph.inputs())[1].type().sizes() == [5, 3]
    with pytest.raises(RuntimeError, match=r"linear\.py\(\d+\): forward"):
        module(torch.ones(5, 4))


def test_debug_records_go_only_with_the_code_that_they_describe(cli, tmp_path):
    source = CASES / "torch-2.13/gated/scripted.pt"
    path = shutil.copy(source, tmp_path)
    assert "not kept: the debug records" in cli("migrate", path, "-o", path).out
    old, new = inside_top(source), inside_top(path)
    is_unchanged = {name: old[name] == new[name] for name in new if name.endswith(".py")}
    assert is_unchanged == {name: f"{name}.debug_pkl" in new for name in is_unchanged}
    assert set(is_unchanged.values()) == {False, True}


@pytest.mark.parametrize(
    "source", [CASES / "torch-1.3/convnet/scripted.pt", CONVNET / "module.pt"], ids=["script", "save"]
)
def test_an_added_member_is_kept(cli, tmp_path, source):
    path = with_member(source, "{top}/labels.txt", tmp_path / "model.pt")
    assert "replaced" in cli("migrate", path, "-o", path).out
    assert inside_top(path)["labels.txt"] == b"cat"


def test_a_member_outside_the_models_folder_is_not_lost(cli, tmp_path):
    assert_refused_in_place(cli, with_member(CONVNET / "state_dict.pt", "labels.txt", tmp_path / "a.pt"), "labels.txt")


def test_a_file_that_was_zipped_again_is_stale(cli, tmp_path):
    path = write_zip(tmp_path / "model.pt", inside_top(CONVNET / "state_dict.pt"))
    assert "zip file that torch does not open" in cli("migrate", path, "-o", path).out
    assert torch.load(path).keys() == torch.load(CONVNET / "state_dict.pt").keys()


def test_a_second_object_in_a_pickle_stream_is_not_lost(cli, tmp_path):
    with (path := shutil.copyfile(STREAM, tmp_path / "model.pt")).open("ab") as file:
        torch.save({"epoch": 7}, file, _use_new_zipfile_serialization=False)
    assert_refused_in_place(cli, path, f"the {path.stat().st_size - STREAM.stat().st_size:,} bytes after")


class Own(torch.nn.Module):
    """A pickle stream holds this source."""


def test_the_source_of_a_pickled_class_is_not_lost(cli, tmp_path):
    saved = {"model": torch.load(CONVNET / "state_dict.pt"), "module": Own()}
    torch.save(saved, path := tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    assert b"A pickle stream holds this source" in path.read_bytes()
    assert_refused_in_place(cli, path, "the source code")


def test_the_devices_of_tensors_are_not_lost(cli, tmp_path):
    (path := tmp_path / "model.pt").write_bytes(STREAM.read_bytes().replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    assert_refused_in_place(cli, path, "cuda:0")
