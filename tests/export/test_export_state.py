"""Attributes that a call changes become further inputs and outputs."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from planted_faults import plant
from small_models import Base, X, from_both_sources, opened, run_file, runner
from torch import Tensor, nn

from qconvert.errors import CheckFailed, Unsupported
from qconvert.export.exporter import export
from qconvert.export.passes.rewrite import calling

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]


class Assigned(Base):
    def forward(self, x):
        self.tensor = torch.maximum(self.tensor, x.max())
        return self.fc(x / self.tensor)


class InPlace(Base):
    def forward(self, x):
        return self.fc(x / self.buffer.copy_(torch.maximum(self.buffer, x.max())))


class InList(Base):
    def forward(self, x):
        self.items[0] = torch.maximum(self.items[0], x.max())
        return self.fc(x / self.items[0])


class InDict(Base):
    def forward(self, x):
        self.table["peak"] = torch.maximum(self.table["peak"], x.max())
        return self.fc(x / self.table["peak"])


class Appended(Base):
    def forward(self, x):
        self.items.append(x.max().reshape(1))
        return self.fc(x / torch.cat(self.items).max())


class WarmUp(Base):
    def forward(self, x):
        self.count += 1
        return self.fc(x) if self.count < 11 else x


class CountsOutliers(Base):
    def forward(self, x):
        self.count += (x > 100).sum().item()
        return self.fc(x) + self.count


class FirstInput(Base):
    def forward(self, x):
        if not self.is_ready:
            self.tensor = x.max()
            self.is_ready = True
        return self.fc(x / self.tensor)


class ThroughData(Base):
    def forward(self, x):
        self.buffer.data[:1].clamp_(min=x.max())
        return self.fc(x / self.buffer)


class DataAssigned(Base):
    def forward(self, x):
        self.buffer.data = torch.maximum(self.buffer, x.max())
        return self.fc(x / self.buffer)


class InHelper(Base):
    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(window=deque([torch.ones(())] * 3, 3))

    def forward(self, x):
        self.helper.window.append(x.max())
        return self.fc(x / torch.stack(list(self.helper.window)).max())


class Streaming(Base):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(8, 4), torch.zeros(2, 4)
        self.register_buffer("tail", torch.zeros(2, 4))

    def forward(self, x):
        self.hidden = self.cell(torch.cat([self.tail, x], 1), self.hidden)
        self.tail.copy_(x)
        return self.fc(self.hidden)


class StartsEmpty(Base):
    """As Silero VAD does."""

    def __init__(self):
        super().__init__()
        self.tensor = torch.zeros(0)

    def forward(self, x):
        if not len(self.tensor) or self.count != x.size(0):
            self.tensor = torch.zeros(x.size(0), 2)
        joined = torch.cat([self.tensor, x], 1)
        self.tensor, self.count = joined[:, -2:], x.size(0)
        return self.fc(joined[:, :4])


class Grows(StartsEmpty):
    def forward(self, x):
        self.tensor = torch.cat([self.tensor, self.fc(x)])
        return self.tensor.mean(0)


class WrittenInABranch(Base):
    def forward(self, x):
        if x.max() > 5:
            self.buffer.add_(1)
        return self.fc(x / self.buffer)


@pytest.mark.parametrize(
    ("architecture", "state", "source", "suffix"),
    [
        (Streaming, ["tail", "hidden"], "script", ".onnx"),
        (StartsEmpty, ["tensor"], "script", ".pt2"),
        (Grows, ["tensor"], "script", ".onnx"),
        (Assigned, ["tensor"], "state dict", ".pt2"),
        (InPlace, ["buffer"], "state dict", ".pt2"),
        (InList, ["items_0"], "script", ".pt2"),
        (InDict, ["table_peak"], "state dict", ".pt2"),
        (WarmUp, ["count"], "script", ".onnx"),
        (CountsOutliers, ["count"], "state dict", ".pt2"),
        (FirstInput, ["tensor", "has_started"], "script", ".onnx"),
        (ThroughData, ["buffer"], "state dict", ".pt2"),
        (InHelper, ["helper_window_1", "helper_window_2"], "state dict", ".pt2"),
        (WrittenInABranch, ["buffer"], "state dict", ".pt2"),
        (WrittenInABranch, ["buffer"], "script", ".pt2"),
    ],
)
def test_an_export_tracks_the_model_over_many_calls(architecture, state, source, suffix, tmp_path):
    compiled, model = opened(architecture, source, tmp_path)
    path = tmp_path / f"model{suffix}"
    assert export(compiled, path, [X]).state == state
    first_values, run = np.load(tmp_path / "model.state.npz"), runner(path)
    assert list(first_values) == state
    values = [torch.from_numpy(each) for each in first_values.values()]
    for x in torch.randn(12, 2, 4) * torch.tensor([1, 0.1, 200, 10] * 3).view(-1, 1, 1):
        output, *values = run(x, *values)
        torch.testing.assert_close(output, expected := model(x), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(compiled.call("forward", [x], {}), expected)  # the export left it at its start


class SharedMemory(Base):
    def __init__(self):
        super().__init__()
        self.tensor = torch.ones(2)

    def forward(self, x):
        if not self.is_ready:
            self.items[0], self.is_ready = self.tensor[:1], True
        self.tensor.clamp_(min=x.max())
        return self.fc(x / self.items[0])


@pytest.mark.parametrize(
    ("architecture", "message", "source"),
    [
        *from_both_sources((Appended, "items, whose length"), (SharedMemory, "share memory")),
        (DataAssigned, "buffer, and assigns to its .data", "state dict"),
    ],
)
def test_state_that_no_inputs_can_hold_is_refused_by_name(architecture, message, source, tmp_path):
    compiled, _ = opened(architecture, source, tmp_path)
    with pytest.raises(Unsupported, match="keeps state between calls") as refusal:
        export(compiled, tmp_path / "model.onnx", [X])
    assert message in str(refusal.value) and [each.name for each in tmp_path.iterdir()] == ["source.pt"]


def test_a_wrong_new_state_is_not_written(monkeypatch, tmp_path):
    """The example's values leave this state as it is, so only further calls can show the fault."""
    compiled, _ = opened(Assigned, "script", tmp_path)
    plant(monkeypatch, ".pt2", {"aten::maximum": calling(lambda peak, other: peak.clone())})
    with pytest.raises(CheckFailed):
        export(compiled, tmp_path / "model.pt2", [X])


def test_float_torchscript_with_state_exports(cli, tmp_path):
    torch.jit.script(model := Streaming()).save(source := tmp_path / "float.pt")
    finished = cli("export", source, "--shape", "2x4", "--output-names", "y", "-o", path := tmp_path / "a.b.onnx")
    assert "outputs: y, next_tail, next_hidden" in finished.out and "a.b.state.npz" in finished.out
    assert "passed: against" in cli("verify", source, "--shape", "2x4", "--against", path).out
    assert "no quantized operator" in cli("verify", source, "--shape", "2x4", status=1).err
    state = map(torch.from_numpy, np.load(tmp_path / "a.b.state.npz").values())
    torch.testing.assert_close(run_file(path, X, *state)[0], model(X))


class Harmless(Base):
    """It fills a cache, and writes attributes whose values from earlier calls never reach a result."""

    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1)

    def forward(self, x: Tensor):
        if not self.is_ready:
            self.tensor = torch.arange(4.0)
            self.is_ready = True
        self.buffer = self.buffer.to(x.device)
        self.count += 1
        self.last = self.fc(x)
        self.table["peak"] = self.last + self.tensor
        self.items.append(x)
        return self.table["peak"] * self.buffer


@pytest.mark.parametrize(("source", "suffix"), [("script", ".onnx"), ("state dict", ".pt2")])
def test_a_cache_a_counter_and_a_log_do_not_count_as_state(source, suffix, tmp_path):
    compiled, model = opened(Harmless, source, tmp_path)
    export(compiled, path := tmp_path / f"model{suffix}", [X])
    x = torch.randn(5, 4)
    torch.testing.assert_close(run_file(path, x)[0], model(x))
    torch.testing.assert_close(compiled.call("forward", [x], {}), model(x))
