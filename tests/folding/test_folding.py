"""TorchScript that simulates quantization is read as packed layers, and computes what torch does."""

import numpy as np
import pytest
import torch
from cases import CASES
from torch import Tensor, nn
from torch.nn import functional

import qconvert
from qconvert.errors import BadInput
from qconvert.script.values import leaves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
FOLDER = CASES.parent / "simulated"
X, OUTPUTS = torch.from_numpy(np.load(FOLDER / "inputs.npz")["arr_0"]), np.load(FOLDER / "outputs.npz")
LAYERS = {
    "reference_scripted": ["stem.0.0", "depthwise.0", "head"],
    "reference_frozen": 3,
    "decomposed_traced": ["stem.0.0", "depthwise.0", "head"],
    "qat_traced": ["1", "4", "8"],
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_is_packed_and_the_outputs_are_torchs(cli, tmp_path, name):
    cli("pack", FOLDER / f"{name}.pt", "--engine", "fbgemm", "-o", packed := tmp_path / "packed.safetensors")
    model = qconvert.read(packed)
    assert LAYERS[name] in (list(model.layers), len(model.layers))
    assert not [op for op in model.program.operators if op.startswith(("qconvert::", "aten::conv", "aten::linear"))]
    assert not [value for _, value in model.walk() if isinstance(value, np.ndarray) and value.size > 1]
    step, loaded = np.diff(np.unique(OUTPUTS[name])).min(), qconvert.load(packed)
    # A simulation sums floats, which can fall on the other side of a tie.
    assert np.abs(loaded(X).numpy() - OUTPUTS[name]).max() < step * (0.01 if name == "qat_traced" else 1.01)
    assert torch.equal(loaded(X[:3]), loaded(X)[:3])
    assert "convolution" in cli("verify", packed, "--input", FOLDER / "inputs.npz", "--all").out


def rounded(x: Tensor, scale: float = 0.05):
    return torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127)


class Simulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.matrix = nn.Parameter(torch.randn(4, 4, 3) / 4), nn.Parameter(torch.randn(6, 6) / 4)
        self.gain, self.norm = nn.Parameter(torch.rand(4, 1) + 0.5), nn.BatchNorm1d(4)
        self.norm.weight.data = torch.tensor([1.0, -1, 2, 0])

    def conv(self, x):
        return functional.conv1d(rounded(x), rounded(self.line, 0.01), padding=1)


class Rescaled(Simulated):
    def forward(self, x):
        return rounded(self.conv(x) * self.gain + self.gain), self.conv(x) + x[0]


class NegativeGain(Simulated):
    def forward(self, x):
        return rounded(self.norm(self.conv(x)))


class Transposed(Simulated):
    def forward(self, x):
        y = functional.conv_transpose1d(rounded(x), rounded(self.line, 0.01), padding=1)
        return rounded(rounded(torch.relu(y)) @ rounded(self.matrix, 0.01).t() + self.matrix[0])


class WrittenThroughAView(Simulated):
    def forward(self, x):
        y = self.conv(x)
        y[:, 0].add_(1)
        z = rounded(y)
        view = z.view(-1)
        z.relu_()
        return rounded(z + z), view


class Dynamic(Simulated):
    def forward(self, x):
        x = torch.quantize_per_tensor_dynamic(x, torch.quint8, True).dequantize()
        return {"y": functional.linear(x, rounded(self.matrix, 0.01))}


class FloatInput(Simulated):
    def forward(self, x):
        return functional.conv1d(x, rounded(self.line, 0.01), padding=1) @ rounded(self.matrix, 0.01)


@pytest.mark.old_kernels
@pytest.mark.parametrize("kind", [Rescaled, NegativeGain, Transposed, WrittenThroughAView, Dynamic, FloatInput])
def test_a_pattern_is_folded_only_where_that_keeps_its_result(tmp_path, kind):
    model, x = kind().eval().requires_grad_(False), torch.randn(5, 4, 6)
    torch.jit.script(model).save(path := tmp_path / "model.pt")
    assert qconvert.read(path).layers
    got, expected = (torch.cat([y.flatten() for y in leaves(each(x))]) for each in (qconvert.load(path), model))
    assert (got - expected).abs().max() < 0.0501 and ((got - expected).abs() > 1e-4).float().mean() < 0.03


class Checked(Simulated):
    def forward(self, x):
        assert x.size(2) == 6, "six samples"
        return self.conv(x)


class Branching(Simulated):
    def forward(self, x):
        return self.conv(x) if x.size(0) > 2 else x


@pytest.mark.old_kernels
def test_a_check_of_the_input_is_kept_and_a_branch_is_reported(tmp_path):
    torch.jit.script(Checked()).save(path := tmp_path / "model.pt")
    assert qconvert.read(path).layers and qconvert.load(path)(torch.ones(1, 4, 6)).shape == (1, 4, 6)
    with pytest.raises(BadInput, match="six samples"):
        qconvert.load(path)(torch.ones(1, 4, 7))
    torch.jit.script(model := Branching()).save(path)
    with pytest.warns(qconvert.QconvertWarning, match="branches on its input. They run as floats"):
        loaded = qconvert.load(path)
    torch.testing.assert_close(loaded(torch.ones(3, 4, 6)), model(torch.ones(3, 4, 6)))
