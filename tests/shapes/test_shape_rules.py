"""Torch says which shapes a program takes and gives. The conditions must say the same."""

import random

import pytest
import small_nets
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional

import qconvert
from qconvert.script.values import leaves
from qconvert.shapes.sizes import SymSize
from qconvert.shapes.tensors import Input
from qconvert.shapes.walk import walk

pytestmark = [pytest.mark.old_kernels, pytest.mark.filterwarnings("ignore")]

# Each is the body of `forward(self, x)`, with a shape that it takes.
CODE = {
    "return x.flatten(1) @ torch.ones(24, 2)": (2, 4, 6),
    "return x.view(x.size(0), -1).mm(torch.ones(24, 2))": (2, 4, 6),
    "return x.view(-1, 6), x.reshape(2, -1, 3), x.view(x.size(1), x.size(0), 2, 3)": (2, 4, 6),
    "n, c, h = x.size(); return x.view(n, 2, c // 2, h).transpose(1, 2).reshape(n, c, h)": (2, 4, 6),
    "return x.unflatten(1, (2, -1)).flatten(0, -2)": (2, 4, 6),
    "return x[:, 1:-1], x[:, ::2], x[:, -3:], x[:, :5, 2:], x[:, 3], x[:, -4], x[:, 7:2]": (2, 4, 6),
    "return x[:, : x.size(1) // 2] + x[:, x.size(1) // 2 :]": (2, 4),
    "assert x.dim() < 3; return x.squeeze(), x.squeeze(1), x.unsqueeze(-2), x.t()": (2, 1),
    "return x.permute(2, 0, -2).mean(1), x.sum([0, 2], True), x.max(1), x.std(0), x.argmax(), x.max()": (2, 4, 6),
    "return x + torch.ones(4, 1), x * x.transpose(-1, -2)": (2, 4, 4),
    "assert x.dim() > 1; return torch.cat([x, torch.ones(2, 3)], 1), torch.stack([x, x], -1)": (2, 4),
    "return x.split([1, 3], 1), x.chunk(3, 1), x.split(3, 1), x.narrow(0, 0, 1)": (2, 4),
    "return x.expand(2, -1, 5), x.repeat(2, 1, 3)": (4, 1),
    "return torch.bmm(x, x), x @ torch.ones(4), torch.ones(4) @ x": (2, 4, 4),
    "return torch.constant_pad_nd(x, [1, 2, 0, 3]) + torch.arange(x.size(-1) + 3)": (2, 4),
    "return torch.where(x > 0, x, torch.zeros(x.size(0), 1)), x.new_zeros([x.numel(), 2])": (2, 4),
    "return x[:1] if x.size(0) > 2 or x.size(1) % 3 == 0 else x.t()": (2, 4),
    "assert x.dim() == 2 and x.size(1) >= 3; return torch.ones(min(x.size(0), 3), max(x.size(1), 5))": (2, 4),
    "return torch.stft(x, 4, 2, 4, torch.ones(4), center=False, return_complex=True)": (2, 8),
    "return torch.ops.aten.scaled_dot_product_attention(x, x, x[..., :2])": (2, 4, 6),
    "return (x.flatten(1) @ torch.ones(4, 3)).unbind(1), torch.ops.aten.glu(x.repeat(1, 2), 1)": (2, 4),
    "return x.topk(3), x.norm(2, 0), x.prod(1), (x > 0).any(0, True), x.gather(0, (x * 0).long()[:1])": (2, 4),
    "return torch.meshgrid([x.flatten(), torch.ones(3), x.new_ones([2])], indexing='xy')": (2, 4),
    "return torch.baddbmm(torch.ones(1), x, x.transpose(1, 2))": (2, 4, 6),
    "h = torch.ones(2, 3); return torch.lstm_cell(x, [h, h], torch.ones(12, 4), torch.ones(12, 3))": (2, 4),
    "return torch.gru_cell(x, torch.ones(x.size(0), 3), torch.ones(9, 4), torch.ones(9, 3))": (2, 4),
}
LAYERS = {
    "strides": (lambda: [nn.Conv2d(2, 3, (3, 2), 2, (1, 0), (1, 2)), nn.Conv2d(3, 3, 3, padding="same")], (1, 2, 7, 6)),
    "groups": (lambda: [nn.Conv1d(4, 6, 3, groups=2, padding="valid"), nn.BatchNorm1d(6)], (1, 4, 7)),
    "transposed": (lambda: [nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2), nn.GroupNorm(1, 2)], (1, 4, 3, 2)),
    "volume": (lambda: [nn.Conv3d(2, 2, 2), nn.AdaptiveAvgPool3d((3, 2, 1))], (1, 2, 3, 4, 3)),
    "ceil": (lambda: [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 3, 1, ceil_mode=True)], (1, 2, 6, 7)),
    "pool": (lambda: [nn.MaxPool1d(2, dilation=2), nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(3)], (1, 2, 7)),
    "classifier": (lambda: [nn.Conv2d(2, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)], (1, 2, 6, 7)),
    "upsampling": (lambda: [nn.Upsample(scale_factor=1.5), nn.Upsample((2, 3), mode="bilinear")], (1, 2, 3, 5)),
    "shuffle": (lambda: [nn.Conv2d(2, 8, 1), nn.PixelShuffle(2), nn.ZeroPad2d((1, 0, 2, 1))], (1, 2, 3, 2)),
    "norm": (lambda: [nn.LayerNorm((3, 4)), nn.Linear(4, 2), nn.Softmax(-1)], (2, 3, 4)),
    "lstm": (lambda: [nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2)], (5, 2, 4)),
    "gru": (lambda: [nn.GRU(4, 3, batch_first=True)], (2, 5, 4)),
}
# The rules take these to have a batch axis, though torch does without.
NEED_BATCH = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.join = quantization.QuantStub(), FloatFunctional()
        self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 2, 2)
        self.mix, self.last = nn.Conv2d(4, 4, 1, groups=2), nn.Linear(4, 3)

    def forward(self, x):
        x = self.quant(x)
        both = self.mix(self.join.cat([x, self.up(self.down(x))], 1))
        return self.last(both.mean([2, 3])).dequantize()


def shapes_near(shape):
    draw = random.Random(0)
    yield shape
    for _ in range(40):
        near = [max(size + draw.choice([0, 0, 0, 0, -2, -1, 1, 2, size]), 1) for size in shape]
        yield tuple(draw.choice([near] * 6 + [near[1:], [1, *near]]))


def predicted(paths, shape):
    """The output shapes on the path that admits this input, or None."""
    sizes = {("x", axis): size for axis, size in enumerate(shape)}
    for path, result in paths:
        is_listed = path.ranks["x"] == len(shape) and all(n in path.candidates[axis] for axis, n in sizes.items())
        if is_listed and path.all_hold(path.joint, sizes):
            shapes = [x.shape for x in leaves(result)]
            return [
                tuple(int(path.evaluate(n, sizes)) if isinstance(n, SymSize) else n for n in each) for each in shapes
            ]
    return None


def assert_agrees(scripted, shape, tmp_path, needs_batch=False):
    scripted.save(tmp_path / "model.pt")
    model = qconvert.read(tmp_path / "model.pt")
    parameter = scripted.forward.schema.arguments[1].name
    paths = walk(model, model.root, "forward", lambda conditions: {parameter: Input("x", conditions)})
    assert all(path.is_complete for path, _ in paths)
    assert predicted(paths, shape)
    for each in shapes_near(shape):
        try:
            with torch.jit.optimized_execution(False):
                wanted = [tuple(x.shape) for x in leaves(scripted(torch.ones(each)))]
        except (RuntimeError, IndexError, torch.jit.Error):
            wanted = None
        if not (needs_batch and len(each) < len(shape)):
            assert predicted(paths, each) == wanted, each


@pytest.mark.parametrize("body", CODE)
def test_operators(body, tmp_path):
    assert_agrees(small_nets.scripted(body), CODE[body], tmp_path)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, tmp_path):
    make, shape = LAYERS[name]
    layers = make()
    traced = isinstance(layers[0], nn.RNNBase) and torch.jit.trace(layers[0].eval(), torch.ones(shape))
    scripted = traced or torch.jit.script(nn.Sequential(*layers).eval())
    assert_agrees(scripted, shape, tmp_path, isinstance(layers[0], NEED_BATCH))


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_quantized_layers(form, tmp_path):
    model, x = Residual().eval(), torch.randn(2, 2, 4, 6)
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(x)
    converted = quantization.convert(prepared)
    scripted = torch.jit.trace(converted, x) if form == "traced" else torch.jit.script(converted)
    assert_agrees(torch.jit.freeze(scripted) if form == "frozen" else scripted, x.shape, tmp_path)
