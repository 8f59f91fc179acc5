"""An export replaces or removes a file beside it only if that file is its predecessor's alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES
from torch import nn

from qconvert.export.file_calls import open_exported
from qconvert.export.onnx import writer as onnx_writer
from qconvert.export.side_files import is_ours

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
MLP = "export", CASES / "torch-2.13/mlp_static/traced.pt", "--shape", "2x24"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_another_programs_side_files_are_neither_removed_nor_replaced(cli, monkeypatch):
    Path("m.onnx.data").write_bytes(b"weights")
    np.savez("m.state.npz", total=np.ones(3))
    for _ in range(2):
        cli(*MLP, "-o", "m.onnx")
    before = Path("m.onnx").read_bytes()
    monkeypatch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
    assert "m.onnx.data, which another file may need" in cli(*MLP, "-o", "m.onnx", status=3).err
    assert Path("m.onnx.data").read_bytes() == b"weights" and Path("m.onnx").read_bytes() == before
    assert Path("m.state.npz").exists()


def test_our_own_weights_go_with_the_last_file_that_uses_them(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
        for _ in range(2):
            cli(*MLP, "-o", "m.onnx")
    shutil.copy("m.onnx", "backup.onnx")
    cli(*MLP, "-o", "m.onnx")
    assert open_exported(Path("backup.onnx")).outputs == ["output"]
    shutil.move("backup.onnx", "m.onnx")
    cli(*MLP, "-o", "m.onnx")
    assert not Path("m.onnx.data").exists()


class Sum(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.total = torch.full((1, 4), start)

    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.old_kernels
def test_a_state_file_changes_only_with_the_one_export_that_uses_it(cli):
    def export(start, name, status=0):
        torch.jit.script(Sum(start)).save("source.pt")
        cli("export", "source.pt", "--shape", "1x4", "-o", name, status=status)
        return np.load("m.state.npz")["total"].max()

    assert export(1.0, "m.onnx") == 1
    assert export(2.0, "m.onnx") == 2
    assert export(3.0, "m.pt2", status=3) == 2 and not Path("m.pt2").exists()
    assert export(2.0, "m.pt2") == 2
    assert export(3.0, "m.onnx", status=3) == 2
    Path("m.pt2").unlink()
    cli(*MLP, "-o", "m.onnx")
    assert not Path("m.state.npz").exists()


@pytest.mark.parametrize(
    ("content", "expected"), [(b"\0\0\0\0ET12qconvert", True), (b"\0\0\0\0ET12", False), (b"", False)]
)
def test_a_pte_is_ours_only_if_it_says_so(content, expected):
    Path("m.pte").write_bytes(content)
    assert is_ours(Path("m.pte")) == expected
