"""Small models that reach the corners of FX graph mode, and the steps that convert them."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F


class Convolutions(nn.Module):
    """Every fusion, and the modules that have a scale of their own."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode="reflect")
        self.body = nn.Sequential(
            *(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4), nn.ReLU6(True), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.AvgPool2d(2), nn.ConvTranspose2d(4, 4, 2, 2), nn.BatchNorm2d(4), nn.Hardswish(), nn.LeakyReLU(0.2)),
            *(nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=2), nn.MaxPool2d(2)),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardsigmoid())
        self.line = nn.Conv1d(4, 2, 3, 2)
        self.head = nn.Sequential(
            *(nn.Flatten(), nn.Linear(78, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.LayerNorm(8)),
            *(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 6)),
        )

    def forward(self, x):
        x = F.relu(self.first(x))
        y = self.body(x)
        x = torch.relu(y * self.gate(y) + x)
        return self.head(self.line(x.reshape(x.shape[0], 4, -1))), x


class Functions(nn.Module):
    """Weights that go to functions, and many scales that differ only in their number."""

    def __init__(self):
        super().__init__()
        self.kernel, self.matrix = nn.Parameter(torch.randn(4, 3, 3, 3)), nn.Parameter(torch.randn(6, 8))
        self.gain, self.offset = nn.Parameter(torch.rand(8) + 0.5), nn.Parameter(torch.randn(8))
        self.softmax = nn.Softmax(-1)

    def forward(self, x):
        x = F.relu(F.conv2d(x * 2 + 0.5, self.kernel, None, (1, 1), (1, 1), (1, 1), 1))
        x = F.leaky_relu(x + self.offset, 0.1) + F.hardswish(F.elu(x, 0.5))
        x = F.interpolate(F.max_pool2d(F.dropout(x, 0.1, self.training), 2), size=(8, 8)) + F.gelu(x)
        first, second = F.layer_norm(x, (8,), self.gain, self.offset).chunk(2, 1)
        x = torch.matmul(self.softmax(first), second.transpose(2, 3))
        x = torch.cat([x, x * torch.sigmoid(x)], dim=1).mean((1, 2))
        return F.linear(x, self.matrix)


class Python(nn.Module):
    """Operators, subscripts and keywords, on floats."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.floats = nn.Sequential(nn.ZeroPad2d(1), nn.GELU(), nn.AdaptiveMaxPool2d((None, 3)), nn.LogSoftmax(1))
        self.attention = nn.MultiheadAttention(8, 2)
        self.register_buffer("order", torch.tensor([3, 0]))

    def forward(self, x, gain: float = 2.0):
        x = F.silu(self.conv(x))
        batch, channels, height, _ = x.shape
        parts = x.split([1, 3], dim=1)
        return {
            "reversed": (1 - x) / (2 / (x.abs() + 1)) - 2**x + (x > 0).float() * -x % 3,
            "sizes": (x / gain / math.sqrt(height))
            .reshape(*(batch, channels // 2), -1)
            .mean(2)
            .expand(x.size()[:1] + (-1,)),  # noqa: RUF005
            "slices": x[1:, None, -1, ::2][..., None, 1 : height - 1],
            "from the end": x[..., 0, :3],
            "gathered": x[:, self.order],
            "masked": x.masked_fill(~(x > 0.1), float("-inf")).max(dim=1).values.clamp(min=-1),
            "parts": torch.einsum("bchw,bdhw->bcd", parts[0], parts[-1]).norm(dim=-1),
            "padded": F.normalize(F.pad(x, (1, 0), value=2.0)).softmax(axis=1).permute(0, 2, 3, 1).to(torch.float64),
            "attention": tuple(self.attention(x[:, 0], x[1:, 1], x[1:, 2])[index] for index in (0, 1)),
            "layers": self.floats(x) - torch.arange(3, device=x.device, dtype=x.dtype),
        }


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell, self.head = nn.GRU(8, 8), nn.LSTMCell(8, 8), nn.Sequential(nn.Linear(8, 5), nn.ReLU())

    def forward(self, tokens):
        x, (hidden, _) = self.lstm(self.table(tokens))
        return self.head(self.cell(self.gru(x)[0][:, -1])[0]), hidden


def made(cls):
    """For evaluation, with batch norms that matter."""
    torch.manual_seed(0)
    model = cls()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.2, 2), norm.bias.data.normal_(0, 0.3)
    return model.eval().requires_grad_(False)


def default_mapping(is_qat=False):
    """With observers that are quicker than the default histograms."""
    from torch.ao import quantization as tq

    if is_qat:
        return tq.get_default_qat_qconfig_mapping("fbgemm")
    mapping, activation = tq.get_default_qconfig_mapping("fbgemm"), tq.MinMaxObserver.with_args(reduce_range=True)
    usual = mapping.global_qconfig.activation
    for target, qconfig in list(mapping.object_type_qconfigs.items()):
        if qconfig.activation is usual:
            mapping.set_object_type(target, qconfig._replace(activation=activation))
    return mapping.set_global(mapping.global_qconfig._replace(activation=activation))


def converted(model, x, mapping=None, convert="convert_fx", **options):
    from torch.ao.quantization import quantize_fx

    torch.backends.quantized.engine = "fbgemm"
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping or default_mapping(), (x,), **options)
    prepared(x)
    return getattr(quantize_fx, convert)(prepared)


def picklable(model):
    """Without the qconfigs, which hold local functions."""
    model.meta.clear()
    for module in model.modules():
        vars(module).pop("qconfig", None)
    return model
