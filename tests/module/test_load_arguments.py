"""`qconvert.load` takes the arguments of `torch.jit.load`."""

import io

import pytest
import torch
from cases import CASES, CONVNET, ROOT, assert_recorded_outputs, inputs_of, members, write_zip

import qconvert
from qconvert import QconvertError

TRACED = CASES / "torch-2.13/mlp_static/traced.pt"


class Pipe(io.RawIOBase):
    """It cannot seek, and gives a few bytes at a time."""

    def __init__(self, content):
        self.rest = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.rest.readinto(memoryview(buffer)[:999])


def at_an_offset(content):
    stream = io.BytesIO(b"header" + content)
    stream.seek(6)
    return stream


@pytest.mark.parametrize("opened", [Pipe, at_an_offset])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_file_object_may_be_closed_after_loading(opened, is_packed, cli, tmp_path):
    cli("pack", TRACED, "-o", artifact := tmp_path / "model.safetensors")
    with opened((artifact if is_packed else TRACED).read_bytes()) as stream:
        model = qconvert.load(stream, "cpu")
    assert_recorded_outputs(TRACED, model(*inputs_of(TRACED)))


@pytest.mark.parametrize("path", [CONVNET / "state_dict.pt", ROOT / "fixtures/pt2e/torch-2.14/static.pt2"])
def test_read_takes_an_open_file(path):
    with path.open("rb") as file:
        model = qconvert.read(file)
    assert (model.path, model.origin) == (str(path), qconvert.read(path).origin)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": b"PK"}, "neither a path nor a file object"),
        ({"path": io.StringIO("PK")}, "text mode"),
        ({"path": io.BytesIO()}, r"seek\(0\)"),
        ({"path": io.BytesIO(b"\x09\0\0\0\0\0\0\0{")}, "<BytesIO>: it is truncated or damaged"),
        ({"map_location": {"cuda:0": "cpu"}}, "map_location is a dict"),
        ({"map_location": "cpu", "device": "cuda"}, "map_location is cpu, but device is cuda"),
        ({"map_location": "meta"}, "does not run on meta"),
        ({"_extra_files": ["labels.txt"]}, "_extra_files is a list"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(QconvertError, match=message):
        qconvert.load(**{"path": TRACED} | arguments)


def with_extra_files(path, folder):
    entries = members(path)
    top = next(iter(entries)).partition("/")[0]
    extras = {f"{top}/extra/labels.txt": b"cat\0\xff", f"{top}/extra/other": b"x"}
    return write_zip(folder / f"extra{path.suffix}", entries | extras)


@pytest.mark.parametrize(
    "path", [TRACED, CASES / "torch-1.12/mixed_float/mobile.ptl", ROOT / "fixtures/pt2e/torch-2.14/static.pt2"]
)
def test_extra_files_survive_each_conversion(path, cli, tmp_path):
    path = with_extra_files(path, tmp_path)
    cli("pack", path, "-o", packed := tmp_path / "packed.safetensors")
    cli("unpack", packed, "--to", "torchscript", "-o", unpacked := tmp_path / "unpacked.pt")
    cli("migrate", path, "-o", migrated := tmp_path / f"migrated{path.suffix}")
    for each in (path, packed, unpacked, migrated):
        qconvert.load(each, torch.device("cpu"), extra := {"labels.txt": "", "absent": "old"}, device="cpu")
        assert extra == {"labels.txt": b"cat\0\xff", "absent": b""}


@pytest.mark.old_kernels
def test_extra_files_are_filled_as_by_torch(tmp_path):
    path, ours, theirs = with_extra_files(TRACED, tmp_path), *({"labels.txt": "", "absent": "old"} for _ in range(2))
    qconvert.load(path, _extra_files=ours), torch.jit.load(path, _extra_files=theirs)
    assert ours == theirs
