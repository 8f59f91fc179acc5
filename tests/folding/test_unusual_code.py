"""Code around the layers that flattening or folding could misread computes what torch does, folded or not."""

import warnings

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import Tensor, nn
from torch.nn import functional

import qconvert
from qconvert.errors import BadFile
from qconvert.folding.fold import fold
from qconvert.folding.graphs import MethodInput, ModelGraphs, NodeRecorder
from qconvert.script.values import leaves

pytestmark = [
    pytest.mark.old_kernels,
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning"),
]
X = torch.tensor([[1.0, -2], [0.5, 3], [2, 2]])
LAYER = "y = functional.linear(rounded(x), torch.fake_quantize_per_tensor_affine(self.weight, 0.5, 0, -128, 127))"
DECOMPOSED = "torch.ops.quantized_decomposed"
# Each is the end of a `forward` that has the input `x`, and a quantized layer's result `y`. Both have the shape (3, 2).
BODIES = {
    "a number from a tensor that was written": "z = torch.zeros([1]); z.add_(y.sum()); return y * float(z)",
    "a number from a buffer that is written later": "z = y * int(self.count); self.count.add_(1); return z",
    "a size that was changed in place": "z = torch.zeros([2]); z.unsqueeze_(0); return y * z.size(0)",
    "a missing key": "z = {'a': y}.get('b'); return y if z is None else -y",
    "an optional item": "z = [None, y][x.dim() - 2]; return y if z is None else -y",
    "a size as text": "return y * len(str(x.size(0)))",
    "a size as a key": "return {x.size(0): y, 3: -y}[3] + {3: y, x.size(0): -y}[3] * 2",
    "sorted sizes": "sizes = x.size(); sizes.sort(); return y * sizes[0]",
    "a size removed from a list": "sizes = [x.size(0), 5, 3]; sizes.remove(3); return y * sizes[0]",
    "a list extended under another name": "a = [7]; b = a; b += x.size(); return y * len(a)",
    "an index behind its guard": "s = x.size(); assert not (x.dim() > 2 and s[2] > 1); return y",
    "all the chunks joined": "return rounded(torch.cat(rounded(y).chunk(2, 1)), 0.5)",
    "broadcasting": "z = rounded(y); return rounded(z[0] + z, 0.3), rounded(z[:, :1] * z[0], 0.3)",
    "a write through einsum": "z = rounded(y); w = torch.einsum('ij->ji', z).add_(1); return w, rounded(z)",
    "a result of out": "z = x * 0; w = torch.add(x, x, out=z); v = rounded(w); z.add_(1); return v, rounded(w), z",
    "int8 without negatives": f"return y, {DECOMPOSED}.quantize_per_tensor(y, 0.25, 5, 0, 127, torch.int8)",
    "from that": f"return y, {DECOMPOSED}.dequantize_per_tensor(x.abs().to(torch.int8), 0.5, 5, 0, 127, torch.int8)",
    "alpha": "z = rounded(y); return rounded(torch.add(z, rounded(x), alpha=2))",
    "a padding value": "return rounded(functional.pad(rounded(y), [1, 1], 'constant', 0.3), 0.1)",
}


def rounded(x: Tensor, scale: float = 0.25):
    return torch.quantize_per_tensor(x, scale, 128, torch.quint8).dequantize()


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.tensor([[1.0, -2], [0.5, 3]]))
        self.register_buffer("count", torch.ones(1))


def scripted(path, body, first=LAYER):
    model = torch.jit.script(type("Model", (Buffers,), {})())  # torch shares the methods of one class
    model.define("def forward(self, x):\n" + "".join(f"    {line}\n" for line in [first, *body.split("; ")]))
    model.save(path)
    return model


def assert_same(path, model):
    loaded = qconvert.load(path, backend="exact")
    for _ in range(2):
        torch.testing.assert_close(list(leaves(loaded(X))), list(leaves(model(X))))


@pytest.mark.parametrize("name", BODIES)
def test_the_result_is_torchs(tmp_path, name):
    with warnings.catch_warnings(action="ignore", category=qconvert.QconvertWarning):
        assert_same(tmp_path / "model.pt", scripted(tmp_path / "model.pt", BODIES[name]))


def test_fake_quantization_without_a_layer_runs_as_it_is(tmp_path):
    body = "return torch.fake_quantize_per_tensor_affine(y, 0.25, 0, -8, 7)"
    assert_same(tmp_path / "model.pt", scripted(tmp_path / "model.pt", body, first="y = rounded(x)"))


def test_code_too_long_to_flatten_still_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("QCONVERT_MAX_LISTED_CALLS", "2")
    with pytest.warns(qconvert.QconvertWarning, match="exceeds the limit"):
        assert_same(tmp_path / "model.pt", scripted(tmp_path / "model.pt", "return y"))


def test_rounding_to_float16_is_no_dynamic_layer(tmp_path):
    half = "torch.quantize_per_tensor_dynamic(x, torch.float16, False).dequantize()"
    scripted(tmp_path / "model.pt", "return y", first=LAYER.replace("rounded(x)", half))
    assert "quantized::linear_dynamic" not in qconvert.read(tmp_path / "model.pt").program.operators


def test_a_graph_that_pools_with_indices_gets_both(tmp_path):
    graph = torch.fx.symbolic_trace(lambda x: functional.max_pool1d_with_indices(x, 2)[0])
    graph.layer = torch.ao.nn.quantized.Linear(1, 1)
    torch.save(graph, tmp_path / "model.pt")
    assert_same(tmp_path / "model.pt", graph)


def test_malformed_arguments_are_refused():
    x, emit = MethodInput(name="x"), NodeRecorder(ModelGraphs())
    emit.finish("forward", [x], emit("addmm", x, x, x, alpha=X.numpy()))
    with pytest.raises(BadFile, match="addmm is given arguments"):
        fold(emit.graphs)
