"""What `inspect` says of a model's inputs and float layers."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from cases import CASES, CONVNET, RUNNABLE, arrays, case_id
from small_nets import LeNet, saved, scripted
from torch import nn
from torch.utils import bundled_inputs

import qconvert
from qconvert.formats.description import describe

pytestmark = pytest.mark.filterwarnings("ignore")
needs_script = pytest.mark.old_kernels


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_of(path):
    """Each input's name, dtype and shape, and the example's shapes."""
    described = json.loads(json.dumps(describe(qconvert.read(path))))
    example = described["example"] and [each["shape"] for each in described["example"]["inputs"]]
    return [tuple(each.values()) for each in described["inputs"]], example


@pytest.mark.parametrize("path", RUNNABLE, ids=case_id)
def test_nothing_that_is_stated_contradicts_the_recorded_input(path):
    for (_, dtype, shape), x in zip(inputs_of(path)[0], arrays(path.parent / "inputs.npz"), strict=True):
        assert dtype in (None, x.dtype.name)
        assert shape is None or all(stated in (None, size) for stated, size in zip(shape, x.shape, strict=True))
        assert x.ndim < 3 or shape[1] == x.shape[1]


@pytest.mark.parametrize(
    "file, inputs, example",
    [
        ("torch-1.3/convnet/traced.pt", ("float32", [None, 3, None, None]), [1, 3, 224, 224]),
        ("torch-2.13/convnet/traced.pt", ("float32", [None, 3, None, None]), [4, 3, 18, 18]),
        ("torch-2.13/mlp_static/scripted.pt", ("float32", None), [1, 24]),
        ("torch-2.13/mlp_static/traced.pt", ("float32", [None, 24]), [4, 24]),
        ("torch-2.13/lstm_dynamic/scripted.pt", ("int64", [None, None]), [16, 1]),
    ],
)
def test_a_file_and_its_artifact_show_the_same(file, inputs, example, cli):
    cli("pack", CASES / file, "-o", "m.safetensors")
    (found,), shapes = inputs_of(CASES / file)
    assert (found[1:], shapes) == (inputs, [example])
    assert inputs_of("m.safetensors") == inputs_of(CASES / file)


@needs_script
def test_a_pt2_shows_its_signature():
    model, x = nn.Embedding(5, 2), torch.zeros(3, 7, 4, dtype=torch.int32)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("n", max=50)},)), "m.pt2")
    assert inputs_of("m.pt2") == ([("input", "int32", [3, None, 4])], [[3, 16, 4]])


@needs_script
@pytest.mark.parametrize(
    "layers, shape, example",
    [
        ([nn.Conv1d(5, 4, 3), nn.Flatten(), nn.Linear(72, 2)], [None, 5, 20], [1, 5, 20]),
        # 20 and 21 both fit.
        ([nn.Conv1d(5, 4, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(36, 2)], [None, 5, None], [1, 5, 20]),
        # 8x8 and 6x11 both fit.
        ([nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)], [None, 3, None, None], [1, 3, 8, 8]),
        # No square fits.
        ([nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(35, 2)], [None, 3, None, None], [1, 3, 5, 7]),
        ([nn.Conv2d(3, 4, 3), nn.LayerNorm((6, 9))], [None, 3, 8, 11], [1, 3, 8, 11]),
    ],
)
def test_only_a_size_that_a_later_layer_requires_is_stated(layers, shape, example):
    assert inputs_of(saved(nn.Sequential(*layers))) == ([("input", "float32", shape)], [example])


@needs_script
@pytest.mark.parametrize("features, side", [(400, 32), (256, 28)])
def test_the_example_gives_one_row_and_a_trace_says_which_size_is_meant(features, side):
    model, example = LeNet(features), [[1, 3, side, side]]
    assert inputs_of(saved(model)) == ([("x", "float32", [None, 3, None, None])], example)
    traced = saved(model, torch.randn(2, 3, side + 1, side))
    assert inputs_of(traced) == ([("x", "float32", [None, 3, side + 1, side])], [[2, 3, side + 1, side]])


@needs_script
@pytest.mark.parametrize(
    "body, dtype, shape",
    [
        ("assert x.size() == [1, 480000]; return x", None, [1, 480000]),
        ("assert x.dim() == 1 and x.size(0) % 100000 == 0; return x", None, [None]),
        ("assert x.dim() == 1 and x.size(0) * 2 == 600000; return x", None, [None]),  # beyond the candidates
        ("return self.conv(x / 255)", None, [None, 3, None, None]),  # it takes uint8 too
        ("return self.conv(x.permute(0, 3, 1, 2))", "float32", [None, None, None, 3]),
        ("return self.conv(x if x.dim() == 4 else x[None])", "float32", None),
        ("return self.conv(x.repeat(1, 3, 1, 1) if x.size(1) == 1 else x)", "float32", None),
        ("return self.conv(x if bool(x.sum() > 0) else x[:, :3])", "float32", [None, None, None, None]),
        ("return self.conv(torch.fft.fft(x).real)", None, None),  # it has no rule
        ("for _ in range(9999 * x.dim()):;     x = x[1:]; return x", None, None),
    ],
)
def test_what_holds_on_one_path_only_is_not_stated(body, dtype, shape):
    scripted(body, conv=nn.Conv2d(3, 2, 1)).save("m.pt")
    assert inputs_of("m.pt")[0] == [("x", dtype, shape)]


class Code(nn.Module):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.linear = function, nn.Linear(width, 2)

    def forward(self, x):
        return self.linear(self.function(x))


@needs_script
@pytest.mark.parametrize(
    "function, traced, other, shape",
    [
        (lambda x: x.view(x.size(0), -1), (3, 2, 4), (5, 2, 4), [None, 2, 4]),
        (lambda x: x.view(x.size(0) * x.size(1), -1), (3, 2, 8), (5, 7, 8), [None, None, 8]),
        (lambda x: x.view(-1, 8), (1, 80), (2, 24), [None, None]),  # frames of a sound
    ],
)
def test_a_trace_is_not_held_to_a_size_that_may_be_any(function, traced, other, shape):
    path = saved(Code(function, 8), torch.ones(traced))
    torch.jit.load(path)(torch.ones(other))
    assert inputs_of(path)[0] == [("x", "float32", shape)]


@needs_script
@pytest.mark.parametrize(
    "body, line",
    [
        ("return torch.max_pool2d(self.conv(x), 8).view(-1, 2)", "1x3x32x32 (its open sizes are a guess)"),
        ("return self.conv(x).mean([2, 3]).squeeze()", "1x3x224x224 (its open sizes are a guess)"),
        ("return self.conv(x - torch.ones(1, 3, 1, 1))", "1x3x224x224 (its dtype, rank and open sizes are a guess)"),
        (
            "assert x.dim() == 2; return x @ torch.ones(5, 2) if x.size(1) == 5 else x @ torch.ones(3, 2)",
            "1x5 (its dtype and open sizes are a guess)",
        ),
        ("return x.flatten(1) @ torch.ones(784, 2)", "1x784 (its dtype and rank are a guess)"),
    ],
)
def test_the_example_is_the_likeliest_and_says_what_is_a_guess(body, line, cli):
    scripted(body, conv=nn.Conv2d(3, 2, 5, 4, 2)).save("m.pt")
    assert f"--shape {line}" in cli("inspect", "m.pt").out


@needs_script
def test_shape_is_not_suggested_for_a_dict(cli):
    path = saved(Code(lambda x: x["a"], 8), ({"a": torch.ones(3, 8)},))
    assert "x_a: float32 3 x 8 (from the file)" in cli("inspect", path).out
    assert "has no method other" in cli("inspect", path, "--method", "other", status=3).err


@needs_script
def test_an_argument_that_may_be_none_takes_both_sides():
    body = "if keep is None:;     return self.conv(x[:, :3]); return self.conv(x)"
    scripted(body, "x, keep: Optional[int]", conv=nn.Conv1d(3, 2, 1)).save("m.pt")
    assert inputs_of("m.pt")[0][0] == ("x", "float32", [None, None, None])


@needs_script
def test_sizes_that_grow_without_bound_end_the_walk():
    scripted("y = x.new_zeros([2]); for _ in range(60):;     y = y.repeat([y.size(0)]); return y").save("m.pt")
    assert inputs_of("m.pt") == ([("x", None, None)], None)


@needs_script
def test_tuples_numbers_and_optional_inputs(cli):
    body = "return torch.lstm(x, state, self.rnn._flat_weights, True, 1, 0.0, False, False, False)"
    parameters = "x, state: Tuple[Tensor, Tensor], rate: int, gain: float = 1.0"
    scripted(body, parameters, rnn=nn.LSTM(4, 3)).save("m.pt")
    states = [(f"state_{index}", "float32", [1, None, 3]) for index in (0, 1)]
    assert inputs_of("m.pt") == ([("x", "float32", [None, None, 4]), *states, ("rate", "int", [])], None)
    assert "optional inputs: gain" in cli("inspect", "m.pt").out


@needs_script
@pytest.mark.parametrize("x", [torch.zeros(2, 50, 7), bundled_inputs.bundle_randn(2, 50, 7), torch.randn(1, 2, 7)])
def test_bundled_inputs_are_the_example(x, cli):
    model = nn.Linear(7, 2)
    bundled_inputs.bundle_inputs(torch.jit.script(model), [(x,)]).save("m.pt")
    shape = list(getattr(x, "value", x).shape)
    assert inputs_of("m.pt") == ([("input", "float32", [None, None, 7])], [shape])
    said = cli("run", "m.pt", "-o", "y.npy").err
    if shape == [1, 2, 7]:
        assert "the example that the file holds" in said
        np.testing.assert_allclose(np.load("y.npy"), model(x).detach(), atol=1e-6)
    else:
        assert "seeded values" in said and np.ptp(np.load("y.npy")[..., 0]) > 0


def test_a_damaged_example_counts_as_none():
    with zipfile.ZipFile(CONVNET / "traced.pt") as old, zipfile.ZipFile("m.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 40 if name.endswith("traced_inputs.pkl") else None])
    assert inputs_of("m.pt")[1] == [[1, 3, 224, 224]]


@needs_script
def test_following_the_code_leaves_a_model_with_state_as_it_was(cli):
    body = "self.calls += 1; self.seen.append(x.dim()); return self.linear(x), self.calls"
    scripted(body, linear=nn.Linear(2, 2), calls=0, seen=[9]).save("m.pt")
    describe(model := qconvert.read("m.pt"))
    cli("run", "m.pt", "-o", "y.npz")
    assert (model.root.attributes["calls"], model.root.attributes["seen"], arrays("y.npz")[1]) == (0, [9], 1)


@pytest.mark.parametrize("file", ["scripted.pt", "state_dict.pt"])
def test_float_layers_are_listed_without_torch(file):
    code = "import sys; sys.modules['torch'] = None; from qconvert.cli import main; main()"
    command = [sys.executable, "-c", code, "inspect", CASES / "torch-2.13/mixed_float" / file, "--json"]
    described = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    shapes = {"weight": [6, 3, 3, 3], "bias": [6]}
    assert described["float_layers"] == [{"name": "0", "dtype": "float32", "shapes": shapes}]
    assert len(described["inputs"]) == (file == "scripted.pt")
