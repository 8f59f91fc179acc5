"""Where an export could be silently wrong: branches on sizes, products with vectors, and its files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cases import CASES
from planted_faults import plant
from small_models import Base, X, from_both_sources, opened, run_file
from torch import nn
from torch.nn import functional

import qconvert
from qconvert.errors import QconvertWarning, Unsupported
from qconvert.export.exporter import export
from qconvert.export.onnx import writer as onnx_writer
from qconvert.export.passes.rewrite import calling
from qconvert.frontends import compile_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
MLP = CASES / "torch-2.13/mlp_static/traced.pt"


class Nested(Base):
    def forward(self, x):
        return -self.fc(x) if x.size(0) > 10 and x.size(0) % 50 == 7 else self.fc(x)


class Solved(Base):
    def forward(self, x):
        return -self.fc(x) if (x.size(0) + 5) // 3 == 2000 else self.fc(x)


class InEights(Base):
    def forward(self, x):
        is_long = x.size(0) > 100
        assert x.size(0) % 8 == 2
        return -self.fc(x) if is_long else self.fc(x)


class Vast(Base):
    def forward(self, x):
        return -self.fc(x) if x.size(0) > 10_000_000 else self.fc(x)


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("architecture", "message", "source"),
    [
        *from_both_sources((Nested, "wrong for input of shape (57, 4)")),
        (Solved, "wrong for input of shape (5995, 4)", "script"),
        (InEights, "wrong for input of shape (106, 4)", "script"),
        (Vast, "(10000001, 4), too large to check", "state dict"),
    ],
)
@pytest.mark.slow
def test_a_branch_on_a_distant_size_is_found(architecture, message, source, tmp_path):
    compiled, _ = opened(architecture, source, tmp_path)
    with pytest.raises(Unsupported) as refusal:
        export(compiled, tmp_path / "model.onnx", [X], dynamic=[("x", 0)])
    assert message in str(refusal.value)


class Slight(Base):
    def forward(self, x):
        return self.fc(x) * 1.001 if x.size(0) > 8 else self.fc(x)


class SlightForOne(Base):
    """Its code has no file, as with `python -c`."""

    forward = eval("lambda self, x: self.fc(x) + 0.001 if x.size(0) == 1 else self.fc(x)")


class RarelyClipped(Base):
    def forward(self, x):
        return self.fc(x).clamp(max=1e6) if x.size(0) > 8 else self.fc(x)


@pytest.mark.old_kernels
@pytest.mark.parametrize(
    ("architecture", "size", "source", "suffix"),
    [(Slight, 9, "script", ".onnx"), (SlightForOne, 1, "state dict", ".onnx"), (RarelyClipped, 9, "script", ".onnx")],
)
def test_a_branch_on_a_size_fixes_it_however_little_it_changes(architecture, size, source, suffix, tmp_path):
    compiled, _ = opened(architecture, source, tmp_path)
    with pytest.warns(QconvertWarning, match=rf"another branch for input of shape \({size}, 4\)"):
        assert export(compiled, tmp_path / f"model{suffix}", [X]).inputs == {"x": (2, 4)}


class SameEitherWay(Base):
    def forward(self, x):
        assert x.size(0) != 512 and x.size(0) <= 10_000_000
        y = self.fc(x)
        return y + y if x.size(0) > 10 else y * 2


@pytest.mark.old_kernels
@pytest.mark.parametrize("source", ["script", "state dict"])
@pytest.mark.slow
def test_assertions_and_branches_that_agree_leave_the_batch_dynamic(source, tmp_path):
    compiled, _ = opened(SameEitherWay, source, tmp_path)
    assert export(compiled, tmp_path / "model.onnx", [X]).inputs == {"x": (None, 4)}


class Products(Base):
    def __init__(self):
        super().__init__()
        self.vector = nn.Parameter(torch.randn(4))

    def forward(self, x):
        y, v = self.fc(x), self.vector
        return (
            y.permute(0, 2, 1) @ v,
            v @ y.permute(0, 2, 1),
            y.permute(2, 0, 1) @ v,
            y.transpose(1, 2) @ x[0, 0],
            torch.mv(y[0].t(), v),
            torch.mv(y[0].t() * 2, v),
            torch.dot(y[0, 0], v),
            functional.linear(y.transpose(1, 2), v),
            functional.linear(v, y[0]),
            torch.einsum("bij,i->bj", y, v),
            torch.tensordot(y, v, ([1], [0])),
        )


@pytest.mark.old_kernels
@pytest.mark.parametrize("source", ["script", "state dict"])
def test_products_with_a_vector_are_right_in_a_default_session(source, tmp_path):
    compiled, model = opened(Products, source, tmp_path)
    export(compiled, path := tmp_path / "model.onnx", [torch.randn(2, 4, 4)])
    x = torch.randn(3, 4, 4)
    torch.testing.assert_close(run_file(path, x), list(model(x)))


def test_the_name_of_a_link_chooses_the_format(cli, tmp_path):
    (link := tmp_path / "model.pt2").symlink_to("blob.onnx")
    assert f"{link}: " in cli("export", MLP, "--shape", "2x24", "-o", link).out
    assert link.is_symlink() and len(run_file(link, torch.ones(3, 24))[0]) == 3


@pytest.mark.parametrize("victim", ["model", "input"])
def test_external_data_does_not_replace_an_input(cli, monkeypatch, tmp_path, victim):
    monkeypatch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
    files, data = {"model": MLP, "input": MLP.with_name("inputs.npz")}, tmp_path / "model.onnx.data"
    data.write_bytes(before := files[victim].read_bytes())
    files[victim] = data
    finished = cli("export", files["model"], "--input", files["input"], "-o", tmp_path / "model.onnx", status=3)
    assert "which is an input" in finished.err
    assert data.read_bytes() == before and list(tmp_path.iterdir()) == [data]


def test_external_data_is_not_left_where_a_link_cannot_find_it(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(onnx_writer, "LARGEST_WEIGHTS", 100)
    (tmp_path / "store").mkdir()
    (link := tmp_path / "model.onnx").symlink_to("store/blob")
    assert "through the link" in cli("export", MLP, "--shape", "2x24", "-o", link, status=3).err
    assert not list((tmp_path / "store").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="a limit on a file's size stands in for the full disk")
def test_a_full_disk_is_an_error_and_no_abort(tmp_path):
    script = """
import resource, sys
from qconvert.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
main(sys.argv[1:])"""
    command = [sys.executable, "-B", "-c", script, "export", MLP, "--shape", "2x24", "-o", tmp_path / "model.pt2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3 and "cannot be written" in done.stderr and not list(tmp_path.iterdir())


def test_a_bug_in_the_exporter_is_not_blamed_on_the_model(monkeypatch, tmp_path):
    plant(monkeypatch, ".pt2", {"layer_output": calling(lambda x, name, op: x.misspelt)})
    with pytest.raises(AttributeError, match="misspelt"):
        export(compile_model(qconvert.read(MLP)), tmp_path / "model.pt2", [np.ones((2, 24), np.float32)])
