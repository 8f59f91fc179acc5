"""Exports at sizes that they were not traced with, against stock torch."""

import math
from unittest import mock

import onnx
import pytest
import torch
from exports import exported
from small_models import Base, X, opened, runner
from torch import Tensor, nn
from torch.nn import functional

from qconvert.export.exporter import export
from qconvert.frontends.torchscript.source import ScriptSource

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
STEP = 0.03


class Masked(nn.Module):
    """As in transformers, the mask is indexed, so torch sees no tie. `gains` has the same size only by chance."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4)

    def forward(self, ids: Tensor, mask: Tensor, gains: Tensor):
        rows = mask[torch.arange(ids.size(0))]
        return self.words(ids) * rows.unsqueeze(-1) * gains[0]


def test_an_axis_frees_those_that_the_model_ties_to_it(tmp_path):
    model, example = Masked(), [torch.randint(20, (2, 4)), torch.ones(2, 4), torch.rand(1, 4)]
    done, run = exported(torch.jit.script(model), path := tmp_path / "model.onnx", example, dynamic=[("ids", 1)])
    assert done.inputs == {"ids": (None, None), "mask": (None, None), "gains": (None, 4)}
    ids, mask, _ = (
        [size.dim_param for size in each.type.tensor_type.shape.dim] for each in onnx.load(path).graph.input
    )
    assert ids == mask == ["ids_axis0", "ids_axis1"]
    inputs = torch.randint(20, (5, 7)), torch.rand(5, 7).round(), example[2]
    torch.testing.assert_close(run(*inputs)[0], model(*inputs))


class Resampled(nn.Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        quantized = torch.quantize_per_tensor(x, 0.03, 120, torch.quint8)
        results = [
            functional.interpolate(quantized, scale_factor=2.0, mode="bilinear"),
            functional.interpolate(x, scale_factor=1.25, mode="bilinear"),  # torch copies an axis of 3
            functional.interpolate(x, size=[7, 16]),  # from 30 to 16, ONNX's Resize picks another column
            functional.avg_pool2d(quantized, 2, 2, 1, True, False),
        ]
        return [each.dequantize() + each.size(2) for each in results]  # so the traced sizes must be right too


class Pooled(nn.Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        results = [functional.avg_pool2d(x, 2, 2, 1, True), functional.max_pool1d(x[:, 0], 2, 3, ceil_mode=True)]
        return [each + each.size(2) for each in results]


BILINEAR = pytest.mark.old_kernels(since="2.13", before="cannot trace a bilinear scale factor on a free axis")


@pytest.mark.parametrize(("model", "suffix"), [pytest.param(Resampled(), ".onnx", marks=BILINEAR), (Pooled(), ".pt2")])
@pytest.mark.slow
def test_image_size_varies_through_resampling_and_pooling(tmp_path, model, suffix):
    example, axes = [torch.randn(2, 1, 12, 12)], [("x", 2), ("x", 3)]
    _, run = exported(torch.jit.script(model), tmp_path / f"model{suffix}", example, dynamic=axes)
    for x in torch.randn(1, 1, 21, 30), torch.randn(3, 1, 3, 5):
        torch.testing.assert_close(run(x), model(x), atol=STEP * 1.001, rtol=0)


class ScriptedLengths(nn.Module):
    def forward(self, x: Tensor):
        size = x.size(1)
        return (
            x[:, max(size - 3, 0) :],
            x[:, : min([size, 5])],
            x * abs(size - 6),
            x[:, : math.ceil(size / 3)] * math.floor((size - 6) / 4),
        )


class TracedLengths(nn.Module):
    def forward(self, x):
        size = torch.as_tensor(x.size(1))
        return (
            x[:, (size - 3).clamp(min=0) :],
            x[:, : torch.min(size, torch.tensor(5))],
            x.repeat(1, (size - 6).abs() + 1),
        )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("model", "suffix"), [(ScriptedLengths(), ".pt2"), (TracedLengths(), ".onnx")])
def test_a_length_varies_through_max_and_its_kin(tmp_path, model, suffix):
    example = torch.randn(2, 8)
    script = torch.jit.script(model) if suffix == ".pt2" else torch.jit.trace(model, example)
    _, run = exported(script, tmp_path / f"model{suffix}", [example], dynamic=[("x", 1)])
    for length in 1, 2, 4, 11:
        x = torch.randn(3, length)
        torch.testing.assert_close(run(x), list(model(x)))


class NumbersFromSizes(Base):
    """`round` meets ties, and `count` is used after its axis has moved."""

    def forward(self, x):
        places = (x > 0).nonzero()
        count = places.size(0)
        places.t_()
        return self.fc(x) + round(x.size(0) / 2) + count * 10


def test_numbers_from_sizes_are_those_of_python(tmp_path):
    compiled, model = opened(NumbersFromSizes, "state dict", tmp_path)
    done = export(compiled, path := tmp_path / "model.pt2", [X])
    assert done.inputs == {"x": (None, 4)}
    run = runner(path)
    for x in (torch.randn(size, 4) for size in range(1, 8)):
        torch.testing.assert_close(run(x)[0], model(x))


class TwoInputs(Base):
    def forward(self, x, y):
        return self.fc(x) + y


class TimeMajor(Base):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.fc(self.lstm(x)[1][0].squeeze(0))


@pytest.mark.parametrize(
    ("architecture", "example", "inputs"),
    [
        (TwoInputs, [X, X + 1], {"x": (None, 4), "y": (None, 4)}),
        (TimeMajor, [torch.linspace(-1, 1, 60).view(5, 3, 4)], {"x": (5, None, 4)}),
    ],
)
def test_torchscript_runs_at_most_twice(architecture, example, inputs, tmp_path):
    compiled, _ = opened(architecture, "script", tmp_path)
    with mock.patch.object(ScriptSource, "_run", autospec=True, side_effect=ScriptSource._run) as run:
        assert export(compiled, tmp_path / "model.pt2", example).inputs == inputs
    assert 1 <= run.call_count <= 2


class SqueezedStep(TimeMajor):
    """While the number of steps is a symbol, `squeeze` keeps that axis."""

    def forward(self, x):
        y = self.lstm(x)[0].squeeze(0)
        return y.softmax(y.dim() - 1) if y.dim() == 2 else y


class UntraceableSteps(TimeMajor):
    """It cannot be captured while the number of steps is a symbol."""

    def forward(self, x):
        return self.lstm(x)[0] * int(x.size(0) > 4)


@pytest.mark.parametrize(("architecture", "steps"), [(SqueezedStep, 1), (UntraceableSteps, 5)])
def test_a_recurrent_batch_varies_though_the_steps_cannot(architecture, steps, tmp_path):
    compiled, model = opened(architecture, "script", tmp_path)
    done = export(compiled, path := tmp_path / "model.pt2", [torch.randn(steps, 3, 4)])
    assert done.inputs == {"x": (steps, None, 4)}
    x = torch.randn(steps, 6, 4)
    torch.testing.assert_close(runner(path)(x)[0], model(x), atol=0.01, rtol=0)


class Attending(Base):
    def forward(self, x):
        rows = self.fc(x)[None, None]
        is_causal = x.size(0) > 1 and self.is_ready  # as in transformers; for a single row this is a symbol
        return functional.scaled_dot_product_attention(rows, rows, rows, is_causal=is_causal)


def test_a_flag_that_is_made_from_a_size_leaves_it_dynamic(tmp_path):
    compiled, model = opened(Attending, "state dict", tmp_path)
    done = export(compiled, path := tmp_path / "model.pt2", [X], dynamic=[("x", 0)])
    assert done.inputs == {"x": (None, 4)}
    for x in torch.randn(1, 4), torch.randn(5, 4):
        torch.testing.assert_close(runner(path)(x)[0], model(x), atol=1e-4, rtol=1e-4)
