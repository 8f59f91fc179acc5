"""Files of a wrong format and damaged files are refused with the cause, and no file can run code."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import fuzz
import numpy as np
import pytest
import safetensors.numpy
import torch
from cases import CASES, CONVNET, ROOT, members, write_zip

from qconvert.errors import BadFile
from qconvert.formats.artifact import checksum
from qconvert.formats.tensor_files import read_values

pytestmark = pytest.mark.filterwarnings("ignore")
STATE, SCRIPT, FROZEN = (CONVNET / name for name in ("state_dict.pt", "scripted.pt", "frozen.pt"))
STREAM = CASES / "torch-1.4/convnet/state_dict.pt"
ARTIFACT = ROOT / "fixtures/artifacts/v1/torch-2.13--convnet--scripted.pt--x86.safetensors"


def zipped(entries):
    return write_zip(io.BytesIO(), entries).getvalue()


def swapped(data, old, new):
    assert old in data
    return data.replace(old, new)


def edited(path, member, change):
    """The CRCs stay valid. A change that gives None removes the member."""
    entries, name = members(path), f"{path.stem}/{member}"
    entries[name] = change(entries[name])
    return zipped({name: data for name, data in entries.items() if data is not None})


def flipped_weight(path):
    weight = members(path)[f"{path.stem}/data/2"]
    return swapped(path.read_bytes(), weight, bytes([weight[0] ^ 1]) + weight[1:])


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


# What the message says, and the file.
BAD_FILES = {
    "it is empty": lambda: b"",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "web page": lambda: b"\n<!DOCTYPE html><html>",
    "gzip": lambda: gzip.compress(STATE.read_bytes()),
    "zip file of net.pt": lambda: zipped({"net.pt": STATE.read_bytes()}),
    "ONNX": lambda: b"\x08\x08\x12\x07pytorch",
    "flatbuffer": lambda: b"\0\0\0\0PTMF",
    "NumPy archive": (CONVNET / "inputs.npz").read_bytes,
    "torch.save did not write": lambda: pickle.dumps({"a": 1}),
    "not a PyTorch model": lambda: b"some text",
    "safetensors file of a float model": lambda: safetensors.numpy.save({"a": np.ones(2)}),
    "float model": lambda: saved(torch.nn.Linear(2, 2).state_dict()),
    "with no quantized layer": lambda: saved({"fc.bias": torch.ones(2), "fc._packed_params.dtype": torch.float16}),
    "never converted": lambda: saved({"fc.weight": torch.ones(2), "fc.activation_post_process.eps": torch.ones(1)}),
    "neither a state dict nor a module": lambda: saved({"epoch": 3}),
    "zip file is truncated": lambda: SCRIPT.read_bytes()[:9000],
    "pickle is truncated": lambda: STREAM.read_bytes()[:1000],
    "ends within the storage": lambda: STREAM.read_bytes()[:-3],
    "CRLF": lambda: STREAM.read_bytes().replace(b"\n", b"\r\n"),
    "state_dict/data/2 is damaged": lambda: flipped_weight(STATE),
    "scripted/data/2 is damaged": lambda: flipped_weight(SCRIPT),
    "data/2 is missing": lambda: edited(STATE, "data/2", lambda data: None),
    "too short": lambda: edited(STATE, "data/2", lambda data: data[:100]),
    "beyond the storage": lambda: edited(STATE, "data.pkl", lambda data: swapped(data, b"(K\x1bK\1", b"(K\xffK\1")),
    "layer stem.weight: a scale": lambda: edited(STATE, "data/3", lambda data: struct.pack("<d", np.nan) + data[8:]),
    "not a positive, finite": lambda: edited(STATE, "data/6", lambda data: bytes(4)),
    "unknown version 9": lambda: edited(
        FROZEN, "constants.pkl", lambda data: swapped(data, b")\x81h\1", b")\x81X\1\0\0\x009")
    ),
    "name is not a string": lambda: edited(
        CONVNET / "module.pt", "data.pkl", lambda data: swapped(data, b"X\2\0\0\0fc", b"K\7")
    ),
    "does not parse": lambda: edited(SCRIPT, "code/__torch__.py", lambda data: data + b"("),
    "Lambda, which torch never writes": lambda: edited(SCRIPT, "code/__torch__.py", lambda data: data + b"lambda: 0"),
    "artifact is truncated": lambda: ARTIFACT.read_bytes()[:-1],
    "checksum does not match": lambda: ARTIFACT.read_bytes()[:-4] + b"\1\2\3\4",
    "its checksum": lambda: swapped(ARTIFACT.read_bytes(), b'groups\\":2', b'groups\\":1'),
    "format version 7": lambda: swapped(ARTIFACT.read_bytes(), b'format_version\\":1', b'format_version\\":7'),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_and_the_earlier_output_stays(cli, tmp_path, cause):
    (path := tmp_path / "model.pt").write_bytes(BAD_FILES[cause]())
    (output := tmp_path / "output").write_text("earlier")
    writers = (["pack"], ["migrate"], ["unpack", "--to", "plain"])
    for command in (["inspect"], *([*writer, "-o", output] for writer in writers)):
        finished = cli(*command, path, status=3)
        assert cause in finished.err.removeprefix(f"error: {path}: ").replace(str(path), "")
        assert finished.err.startswith(f"error: {path}: ") and finished.err.count("\n") == 1 and not finished.out
    assert output.read_text() == "earlier" and set(tmp_path.iterdir()) == {path, output}


def test_a_missing_file_is_bad_input(cli, tmp_path):
    assert "cannot be read" in cli("inspect", tmp_path / "absent.pt", status=3).err


def test_an_input_file_is_not_trusted(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(BadFile, match="array of object"):
        read_values(tmp_path / "objects.npy")
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with pytest.raises(BadFile, match="truncated"):
        read_values(tmp_path / "huge.npy")


def test_a_pickle_calls_nothing(cli, tmp_path):
    marker = tmp_path / "marker"
    call = b"Vextra\ncio\nopen\nV%s\nVw\n\x86Rs." % bytes(marker)
    (path := tmp_path / "model.pt").write_bytes(edited(STATE, "data.pkl", lambda data: data[:-1] + call))
    assert "are ignored: extra" in cli("inspect", path).err
    cli("pack", path, "-o", tmp_path / "packed")
    for target in ("state-dict", "tensors"):
        cli("unpack", tmp_path / "packed", "--to", target, "-o", tmp_path / "unpacked")
    cli("migrate", path, "-o", tmp_path / "migrated")
    assert not marker.exists()


def test_a_program_writes_no_file_while_it_is_read(cli, tmp_path):
    marker, line = tmp_path / "marker", b"    self.in_channels = "
    call = b'    torch.save(1, "%s")\n' % bytes(marker)
    member = "code/__torch__/torch/ao/nn/quantized/modules/conv.py"
    (path := tmp_path / "model.pt").write_bytes(edited(SCRIPT, member, lambda data: swapped(data, line, call + line)))
    assert "aten::save" in cli("inspect", path, status=3).err
    assert not marker.exists()


@pytest.mark.parametrize("name", ["[bold]a[/oops]:smile:", "\x1b[31m\x9b\r\n", "\u202e<b>&\"'", "../../\ud800"])
def test_a_hostile_name_stays_text(cli, tmp_path, name):
    def text(key):
        return b"X" + struct.pack("<I", len(data := key.encode(errors="surrogatepass"))) + data

    def renamed(data):
        for part in ("weight", "bias", "scale", "zero_point"):
            data = swapped(data, text(f"stem.{part}"), text(f"{name}.{part}"))
        return data

    source = CASES / "torch-2.13/convnet_asymmetric/state_dict.pt"
    (path := tmp_path / "model.pt").write_bytes(edited(source, "data.pkl", renamed))
    cli("pack", path, "-o", packed := tmp_path / "packed")
    assert json.loads(cli("inspect", packed, "--json").out)["layers"][0]["name"] == name
    refusal = cli("pack", packed, "-o", tmp_path / "refused", "--engine", "onednn", status=3).err
    for printed in (cli("inspect", packed).out, refusal):
        assert name.encode("unicode_escape").decode() in printed
        assert printed.replace("\n", "").isprintable()


def test_an_extra_file_cannot_climb_out_of_a_written_archive(cli, tmp_path):
    path = write_zip(tmp_path / "model.pt", members(SCRIPT) | {"scripted/extra/../../marker": b"x"})
    cli("migrate", path, "-o", tmp_path / "migrated")
    with zipfile.ZipFile(tmp_path / "migrated") as archive:
        assert not [name for name in archive.namelist() if "marker" in name]


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (50, 100, 150))])
def test_a_mutated_file_is_read_or_clearly_refused(tmp_path, first):
    were_read = {fuzz.attempt(seed, tmp_path) for seed in range(first, first + 50)}
    assert were_read == {True, False}


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("deconv2d", '"transposed":true', '"transposed":1.0'),
        ("convnet", '"axis":0', '"axis":0.0'),
        ("embedding_4bit", '"bits":4', '"bits":4.0'),
        ("sparse_static", '"shape":[32,24]', '"shape":[32,24.0]'),
        ("sparse_static", '"dynamic":false', '"dynamic":"no"'),
    ],
)
def test_a_manifest_field_of_the_wrong_type_is_refused_whatever_the_checksum(cli, tmp_path, case, old, new):
    (source,) = ARTIFACT.parent.glob(f"torch-2.13--{case}--*")
    with safetensors.safe_open(source, "numpy") as file:
        header, tensors = (
            json.loads(swapped(file.metadata()["qconvert"], old, new)),
            safetensors.numpy.load_file(source),
        )
    header["checksum"] = checksum(header["manifest"], tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "model", {"qconvert": json.dumps(header)})
    assert "layer " in cli("inspect", tmp_path / "model", status=3).err
