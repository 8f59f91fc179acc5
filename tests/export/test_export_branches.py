"""A branch on a tensor's values keeps both sides."""

import onnx
import pytest
import torch
from planted_faults import plant
from small_models import Base, X, opened, runner
from torch import nn

from qconvert.errors import BadInput, CheckFailed, Unsupported
from qconvert.export.exporter import export
from qconvert.export.file_calls import open_exported
from qconvert.export.passes.rewrite import calling
from qconvert.export.targets import TARGETS

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]


class InARow(Base):
    def forward(self, x):
        y = self.fc(x)
        if x.abs().max() > 5:
            y = self.fc(y).relu_()
        if x.mean().item() > 0.1:
            y += 1
        return y


class OtherSizes(Base):
    def forward(self, x):
        return self.fc(x)[:1] if x.abs().max() > 5 else self.fc(x)


class Recurrent(Base):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x[:, None])[0][:, 0] if x.abs().max() > 5 else self.fc(x)


class TorchCond(Base):
    def forward(self, x):
        y = torch.cond(x.abs().max() > 5, lambda y: y * self.buffer + x, lambda y: y.sin(), (self.fc(x),))
        return torch.cond(x.size(0) > 2, lambda y: y * 2, lambda y: -y, (y,))


class GuardedIndex(Base):
    """The side that is not taken would fail."""

    def forward(self, x):
        index = x.abs().max().long().reshape(1)
        return self.fc(x).index_select(1, index) if index < 4 else x[:, :1]


@pytest.mark.parametrize(
    ("architecture", "source", "suffix"),
    [
        (InARow, "script", ".onnx"),
        (InARow, "state dict", ".pt2"),
        (OtherSizes, "state dict", ".onnx"),
        (Recurrent, "script", ".pt2"),
        (GuardedIndex, "script", ".pt2"),
        (TorchCond, "state dict", ".pt2"),
    ],
)
def test_every_path_is_right_at_another_batch(architecture, source, suffix, tmp_path):
    compiled, model = opened(architecture, source, tmp_path)
    export(compiled, path := tmp_path / f"model{suffix}", [X])
    run, x = runner(path), torch.rand(3, 4)
    for given in x, -x, x * 50, x * -50:
        torch.testing.assert_close(run(given)[0], model(given), atol=1e-4, rtol=1e-4)
    if (architecture, suffix) == (InARow, ".onnx"):  # the work before a branch is done once
        nodes = [node.op_type for node in onnx.load(path).graph.node]
        assert nodes.count("If") == nodes.count("MatMulInteger") == 1


class Checked(Base):
    def forward(self, x):
        assert not x.isnan().any(), "it has a NaN"
        return self.fc(x)


class CheckedByTorch(Base):
    def forward(self, x):
        torch._assert_async(x.max() < 9000, "it is too large")
        return self.fc(x)


class CheckedInASide(Base):
    def forward(self, x):
        if x.min() < -5:
            if x.max() > 1000:
                raise IndexError("it is not normalized")
            return -self.fc(x)
        return self.fc(x)


@pytest.mark.parametrize(
    ("architecture", "refused", "message", "source", "name", "target"),
    [
        (Checked, X * torch.nan, "it has a NaN", "script", "model.pt2", "pt2e"),
        (Checked, X * torch.nan, "it has a NaN", "state dict", "model.onnx", None),
        (CheckedByTorch, X + 9000, "too large", "state dict", "model.onnx", None),
        (CheckedInASide, X * 5000, "not normalized", "state dict", "model.pt2", None),
        (CheckedInASide, X * 5000, "not normalized", "script", "model.onnx", None),
    ],
)
def test_a_check_of_the_input_is_kept(architecture, refused, message, source, name, target, tmp_path):
    compiled, model = opened(architecture, source, tmp_path)
    path, noise = tmp_path / name, torch.randn(3, 4)
    assert export(compiled, path, [X], target=target).inputs == {"x": (None, 4)}
    run, own_runtime = runner(path), open_exported(path)
    for x in noise, noise * 20, noise + 5000:
        torch.testing.assert_close(run(x)[0], model(x), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(torch.tensor(own_runtime.run([x.numpy()])[0]), run(x)[0])
    with pytest.raises(Exception, match=message):
        run(refused)
    with pytest.raises(BadInput, match=message):
        own_runtime.run([refused.numpy()])


class EvenBatch(Base):
    def forward(self, x):
        assert x.size(0) % 2 == 0 and x.size(0) <= 8
        return self.fc(x)


@pytest.mark.parametrize(("source", "suffix"), [("script", ".onnx"), ("state dict", ".pt2")])
def test_a_check_of_a_dynamic_size_is_kept(source, suffix, tmp_path):
    compiled, model = opened(EvenBatch, source, tmp_path)
    export(compiled, path := tmp_path / f"model{suffix}", [X])
    run, x = runner(path), torch.randn(10, 4)
    torch.testing.assert_close(run(x[:8])[0], model(x[:8]))
    for size in 1, 5, 10:
        with pytest.raises(Exception, match=r"does not take these sizes|to be <= 8"):
            run(x[:size])


class Loop(Base):
    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2
        return self.fc(x)


class OtherRanks(Base):
    def forward(self, x):
        return self.fc(x)[0] if x.max() > 5 else x


class Untraceable(Base):
    """The side that cannot be traced must not be taken for one that raises."""

    def forward(self, x):
        return x * float(x.max()) if x.max() > 5 else self.fc(x)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [(Loop, "loops on the values"), (OtherRanks, "or rank"), (Untraceable, "Python number")],
)
def test_what_no_branch_can_hold_is_refused(architecture, message, tmp_path):
    with pytest.raises(Unsupported, match=message):
        export(opened(architecture, "state dict", tmp_path)[0], tmp_path / "model.pt2", [X])


def test_a_format_without_branches_refuses_one(monkeypatch, tmp_path):
    monkeypatch.setitem(TARGETS, (".pt2", None), TARGETS[".pt2", None]._replace(has_branches=False))
    with pytest.raises(Unsupported, match="this format cannot hold"):
        export(opened(OtherSizes, "script", tmp_path)[0], tmp_path / "model.pt2", [X])


def test_a_fault_on_the_side_that_the_example_does_not_take_is_found(monkeypatch, tmp_path):
    plant(monkeypatch, ".pt2", {"aten::relu_": calling(lambda x: x)})
    with pytest.raises(CheckFailed):
        export(opened(InARow, "script", tmp_path)[0], tmp_path / "model.pt2", [X])
