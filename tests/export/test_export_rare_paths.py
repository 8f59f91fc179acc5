"""What a model does only in its first calls, or only for values that the self-check does not try."""

import numpy as np
import pytest
import torch
from small_models import Base, X, opened, runner

from qconvert.errors import QconvertWarning, Unsupported
from qconvert.export.example import Example
from qconvert.export.exporter import export
from qconvert.export.model_outputs import outputs_of
from qconvert.export.state.snapshot import Snapshot
from qconvert.export.state.values import MoreState
from qconvert.export.state_search import with_state

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
STREAM = [(X + 0.3) * gain for gain in (0, 0, 1, 1000, -2, 2000, 3, -1000)]


class SkipsFirst(Base):
    def forward(self, x):
        y, self.is_ready = x * self.is_ready, True
        return y


class FadesIn(Base):
    def forward(self, x):
        y, self.count = x * self.count, min(self.count + 1, 2)
        return y


class Wakes(Base):
    def forward(self, x):
        self.is_ready = self.is_ready or bool(x.any())
        return x + self.is_ready


class HidesItsStart(Base):
    mean = None

    def forward(self, x):
        self.mean, self.count = x + 1 if self.mean is None else (self.mean + x) / 2, self.count + 1
        return self.mean * (self.count > 4)


class Periodic(Base):
    def forward(self, x):
        if not self.is_ready:
            self.tensor, self.is_ready = x.max(), True
        self.count = (self.count + 1) % 4
        return x + self.tensor + self.count // 3


class Quantized(Base):
    def __init__(self):
        super().__init__()
        self.quantize, self.last = torch.ao.nn.quantized.Quantize(0.1, 128, torch.quint8), None

    def forward(self, x):
        last, self.last = self.last, self.quantize(x)
        return x if last is None else last.dequantize()


class Window(Base):
    def forward(self, x):
        self.tensor = torch.cat([self.tensor, x[0]])[-9:]
        return self.tensor.mean()


@pytest.mark.parametrize("architecture", [SkipsFirst, FadesIn, Wakes, HidesItsStart, Periodic, Quantized, Window])
def test_the_state_starts_as_the_model_does(architecture, tmp_path):
    compiled, model = opened(architecture, "state dict", tmp_path)
    example = with_state(Example.of(compiled, "forward", [X], {}), Snapshot(compiled), ())
    assert bool(example.state.growing) == (architecture is Window)
    state = example.state.first_values
    for x in STREAM:
        output, *state = map(torch.tensor, outputs_of(example, [x, *state]))
        torch.testing.assert_close(output, model(x))


class Repeats(SkipsFirst):
    def forward(self, x):
        y, self.tensor = self.tensor if x.max() > 500 else super().forward(x), x
        return y


def test_what_the_first_call_writes_is_still_watched_in_later_calls(tmp_path):
    compiled, _ = opened(Repeats, "state dict", tmp_path)
    example = with_state(Example.of(compiled, "forward", [X], {}), Snapshot(compiled), ())
    assert example.state_inputs == ["has_started"]
    with pytest.raises(MoreState, match="tensor"):
        outputs_of(example, [X * 2000, torch.tensor(True)])


class Collects(Base):
    def __init__(self):
        super().__init__()
        self.tensor = torch.ones(2)

    def forward(self, x):
        y = self.tensor.sum()
        self.tensor = torch.cat([self.tensor, x[0]]) if x.max() > 500 else self.tensor + 1
        return y


class GuardedAfterABranch(Base):
    def forward(self, x):
        y, index = x + 1 if x.min() < -1 else x, x.max().long().reshape(1)
        return y + x.index_select(1, index) if index < 4 else y


class LogsANumber(Base):
    def forward(self, x):
        self.peak = x.max().item()
        return x + 1


@pytest.mark.parametrize("architecture", [Collects, GuardedAfterABranch, LogsANumber])
def test_a_rare_side_is_right(architecture, tmp_path):
    compiled, model = opened(architecture, "state dict", tmp_path)
    names = export(compiled, path := tmp_path / "model.pt2", [X]).state
    assert bool(names) == (architecture is Collects)
    run, state = runner(path), [torch.from_numpy(np.load(tmp_path / "model.state.npz")[name]) for name in names]
    for x in STREAM:
        output, *state = run(x, *state)
        torch.testing.assert_close(output, model(x))


class SizeInASide(Base):
    def forward(self, x):
        return x * 2 if x.max() > 500 and x.size(0) > 2 else x + 1


def test_a_branch_on_a_size_within_a_rare_side_fixes_that_size(tmp_path):
    with pytest.warns(QconvertWarning, match="on sizes as well as on values"):
        exported = export(opened(SizeInASide, "state dict", tmp_path)[0], tmp_path / "model.pt2", [X])
    assert exported.inputs == {"x": (2, 4)}


class DividesByLength(Base):
    def forward(self, x):
        self.tensor = torch.cat([self.tensor, x[0]])
        return self.tensor.sum() / len(self.tensor)


def test_state_whose_size_cannot_vary_is_not_blamed_on_an_option(tmp_path):
    with pytest.raises(Unsupported, match=r"attribute tensor, which changes its size.*--module"):
        export(opened(DividesByLength, "state dict", tmp_path)[0], tmp_path / "model.pt2", [X])
