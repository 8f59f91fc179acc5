"""Float models beyond the generated cases, each with the steps that quantize it in stock torch."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

with warnings.catch_warnings(action="ignore"):
    from torch.ao import quantization as tq
    from torch.ao.nn.quantized import FloatFunctional

RECIPES = {}
# For the weight's observer, where a layer's input passes 127. With 8 bits, stock torch would saturate without VNNI.
SEVEN_BITS = {"quant_min": -64, "quant_max": 63}


def recipe(build):
    """`build` gives the float model, a function that quantizes a copy of it, and the inputs."""
    RECIPES[build.__name__] = build
    return build


def quantized(name):
    """A float model with other weights, the quantized original, and its inputs."""
    torch.manual_seed(0)
    torch.backends.quantized.engine = "fbgemm"
    with warnings.catch_warnings(action="ignore"):
        model, quantize, inputs = RECIPES[name]()
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.5, 1.5)
        return RECIPES[name]()[0], quantize(model.eval(), inputs), inputs


def static(fuse=(), skip=(), qconfig=None):
    def quantize(model, inputs):
        model = tq.fuse_modules(model, [group.split() for group in fuse]) if fuse else model
        model.qconfig = qconfig or tq.get_default_qconfig(torch.backends.quantized.engine)
        for name in skip:
            model.get_submodule(name).qconfig = None
        tq.prepare(model, inplace=True)(*inputs)
        return tq.convert(model, inplace=True)

    return quantize


def dynamic(spec=None, **options):
    return lambda model, inputs: tq.quantize_dynamic(model, spec, **options)


def stubbed(*layers):
    return nn.Sequential(tq.QuantStub(), *layers, tq.DeQuantStub())


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Stubbed(Parts):
    def __init__(self, **parts):
        super().__init__(quant=tq.QuantStub(), dequant=tq.DeQuantStub(), **parts)


def images(channels=3):
    return (torch.randn(4, channels, 9, 10),)


class Residual(Stubbed):
    def __init__(self):
        first, second = ((nn.Conv2d(n, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)) for n in (3, 8))
        body = nn.Sequential(*second, nn.ReLU(inplace=True))
        norm = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
        head = nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 5), nn.ReLU())
        super().__init__(stem=nn.Sequential(*first), body=body, norm=norm, skip=FloatFunctional(), head=head)

    def forward(self, x):
        x = self.stem(self.quant(x))
        for _ in range(2):
            x = self.skip.add(x, self.body(x))
        x = self.norm(x)
        return self.dequant(x), self.dequant(self.head(x.permute(0, 2, 3, 1).flatten(0, 2)))


RESIDUAL_FUSIONS = ["stem.0 stem.1", "body.0 body.1 body.2", "norm.0 norm.1", "head.0 head.1", "head.3 head.4"]


@recipe
def residual():
    return Residual(), static(RESIDUAL_FUSIONS), images()


@recipe
def trained():
    def quantize(model, inputs):
        model = tq.fuse_modules_qat(model.train(), [group.split() for group in RESIDUAL_FUSIONS])
        model.qconfig = tq.get_default_qat_qconfig("fbgemm")
        tq.prepare_qat(model, inplace=True)
        for _ in range(30):  # until the running statistics have settled
            model(*inputs)
        return tq.convert(model.eval())

    return Residual(), quantize, images()


@recipe
def partly_float():
    front = nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.ELU(), nn.BatchNorm2d(6)
    model = nn.Sequential(nn.Sequential(*front), stubbed(nn.Conv2d(6, 4, 1)), nn.GroupNorm(2, 4), nn.Softmax(1))
    return model, static(["0.0 0.1 0.2"], skip=["0", "2", "3"]), images()


@recipe
def paddings():
    reflecting = nn.Conv2d(3, 4, (3, 5), (2, 1), (1, 2), padding_mode="reflect")
    rows = nn.Conv1d(4, 4, 3, padding=2, dilation=2, padding_mode="reflect")
    return (
        stubbed(reflecting, nn.ZeroPad2d((0, 1, 1, 0)), nn.ReflectionPad2d(1), nn.Flatten(2), rows),
        static(),
        images(),
    )


@recipe
def transposed():
    up = nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, bias=False)  # a square weight, which fits a plain convolution too
    model = stubbed(up, nn.BatchNorm2d(4), nn.Flatten(2), nn.ConvTranspose1d(4, 2, 2, 2))
    return model, static(["1 2"], qconfig=tq.default_qconfig), images(4)


class Branches(Stubbed):
    def forward(self, x):
        x = self.conv(self.quant(x))
        return [self.dequant(branch(x)) for branch in self.branches]


def branches(*modules):
    return Branches(conv=nn.Conv2d(3, 4, 1), branches=nn.ModuleList(modules))


@recipe
def activations():
    own_scales = nn.Hardswish(), nn.LeakyReLU(0.2), nn.LayerNorm([9, 10]), nn.GroupNorm(2, 4)
    norms = nn.InstanceNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.BatchNorm2d(4, eps=0.1)
    fixed = nn.ReLU6(), nn.Sigmoid(), nn.Tanh(), nn.Hardsigmoid(), nn.Hardtanh(-0.3, 0.5), nn.GELU(), nn.Dropout2d()
    return branches(*own_scales, *norms, *fixed), static(), images()


@recipe
def unconverted_activations():
    return branches(nn.LeakyReLU(0.2)), static(skip=["branches"]), images()


@recipe
def resampling():
    pools = nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((None, 2))
    scaled = nn.Upsample(scale_factor=2), nn.Upsample((5, 7), mode="bilinear"), nn.UpsamplingBilinear2d(scale_factor=2)
    return branches(*pools, *scaled, nn.ChannelShuffle(2), nn.Unflatten(1, (2, 2))), static(), images()


class Functions(Stubbed):
    def __init__(self):
        functionals = {name: FloatFunctional() for name in ("add", "mul", "cat", "matmul", "unused")}
        super().__init__(conv=nn.Conv2d(3, 4, 1), **functionals)

    def forward(self, x):
        x = self.conv(self.quant(x))
        assert isinstance(x, torch.Tensor) and x.dim() == 4 and len(x) == x.size(0)
        n, c, h, w = x.shape
        left, right = x.chunk(2, dim=1)
        written = x.clone(memory_format=torch.contiguous_format)
        written[0], written[1] = written[3], 0.25
        F.relu(written[2:], inplace=True)
        results = [
            x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, -1),
            x.permute(0, 2, 3, 1).reshape(-1, c).T,
            x[1:, None, ..., ::2],
            torch.stack(list(x)),
            torch.cat((right, left), axis=1),
            torch.split(x, [1, 3], 1)[1],
            torch.flatten(input=x, start_dim=1),
            torch.mean(x, dim=(2, 3), keepdim=True),
            x.max(dim=1)[0],
            x.max(1).values,
            x.clamp(min=-0.2),
            F.relu6(x),
            F.threshold(x, 0.1, 0.5).type_as(x).contiguous().view(size=(n, -1)),
            F.leaky_relu(x, 0.137),
            F.max_pool2d(x, kernel_size=x.shape[2:]),
            F.avg_pool2d(x, x.size()[3] // 2),
            F.pad(x, (1, 2), value=0.5),
            F.interpolate(x, size=x.shape[1:3]),
            F.dropout(x, 0.5, self.training).to(x.device).detach(),
            written,
            self.add.add_relu(left, right),
            self.mul.mul(left, right),
            self.cat.cat([left, F.sigmoid(right)], dim=1),
            self.matmul.matmul(left, right.transpose(-1, -2)),
            self.add.add_scalar(x, 0.5),
            self.mul.mul_scalar(x, -2.0),
        ]
        return [self.dequant(each) for each in results], x.dequantize().flatten(1).softmax(-1)


@recipe
def functions():
    return Functions(), static(), images()


@recipe
def wrapped():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return model, lambda model, inputs: static(["module.0 module.1"])(tq.QuantWrapper(model), inputs), images()


@recipe
def shared():
    block, layer = nn.Sequential(nn.Linear(6, 6), nn.ReLU()), nn.Linear(6, 6)
    twice = nn.Sequential(layer, nn.Tanh(), layer)  # torch converts only the first of these two
    model = nn.Sequential(block, nn.Sequential(block), twice)
    return model, dynamic(), (torch.randn(4, 6),)


class Language(Parts):
    def __init__(self):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)
        super().__init__(embed=nn.Embedding(20, 8), encoder=encoder, head=nn.Linear(8, 20, bias=False))
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.linspace(0, 1, 8), persistent=False)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens) + self.positions))


@recipe
def language():
    return Language(), dynamic({nn.Linear}), (torch.randint(20, (5, 3)),)


class Sequences(Parts):
    def __init__(self, layer):
        super().__init__(rnn=layer(5, 6, 2, batch_first=True, bidirectional=True), plain=layer(5, 4))

    def forward(self, x, lengths):
        whole, state = self.rnn(x)
        packed, last = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False), state)
        return whole, state, pad_packed_sequence(packed)[0], last, self.plain(x)


def sequences():
    return torch.randn(3, 4, 5), torch.tensor([2, 4, 3])


@recipe
def lstm():
    return Sequences(nn.LSTM), dynamic(), sequences()


@recipe
def gru():
    return Sequences(nn.GRU), dynamic(), sequences()


@recipe
def half_lstm():
    return Sequences(nn.LSTM), dynamic(dtype=torch.float16), sequences()


class Cells(Parts):
    def __init__(self):
        cells = nn.LSTMCell(5, 4), nn.GRUCell(5, 4), nn.RNNCell(5, 4), nn.RNNCell(5, 4, nonlinearity="relu")
        super().__init__(cells=nn.ModuleList(cells))

    def forward(self, x):
        states = [None] * len(self.cells)
        for step in x:
            states = [cell(step, state) for cell, state in zip(self.cells, states, strict=True)]
        return states


@recipe
def cells():
    return Cells(), dynamic(), sequences()[:1]


class Bags(Parts):
    def forward(self, indices, offsets, weights):
        return self.bags(indices, offsets, per_sample_weights=weights), self.bags(indices.view(2, 3))


@recipe
def bags():
    inputs = torch.randint(9, (6,)), torch.tensor([0, 2, 5]), torch.rand(6)
    spec = {nn.EmbeddingBag: tq.float_qparams_weight_only_qconfig}
    return Bags(bags=nn.EmbeddingBag(9, 8, mode="sum")), dynamic(spec), inputs


@recipe
def dynamic_convolution():
    mapping = {nn.Conv2d: torch.ao.nn.quantized.dynamic.Conv2d}
    return (
        nn.Sequential(nn.Conv2d(3, 4, 3, 2)),
        dynamic({nn.Conv2d: tq.default_dynamic_qconfig}, mapping=mapping),
        images(),
    )


@recipe
def dynamic_fused():
    def quantize(model, inputs):
        return tq.quantize_dynamic(tq.fuse_modules(model, ["0", "1"]), {"0"})

    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), quantize, (torch.randn(4, 6),)


class StaticLstm(Stubbed):
    def forward(self, x):
        return self.dequant(self.rnn(self.quant(x))[0])


@recipe
def static_lstm():
    return StaticLstm(rnn=nn.LSTM(5, 4, 2)), static(), sequences()[:1]


class Attention(Stubbed):
    def forward(self, x):
        x = self.quant(x)
        return self.dequant(self.attention(x, x, x)[0])


@recipe
def static_attention():
    return Attention(attention=nn.MultiheadAttention(8, 2, batch_first=True)), static(), (torch.randn(3, 4, 8),)


@recipe
def wrapped_layer():
    def quantize(model, inputs):
        model[1] = tq.QuantWrapper(model[1])
        return static(skip=["0"])(model, inputs)

    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 3)), quantize, images()


@recipe
def reparametrized():
    front = nn.utils.weight_norm(nn.Conv1d(4, 4, 1))
    head = nn.Linear(5, 3)
    head.register_forward_hook(doubled)
    return nn.Sequential(front, head), dynamic({nn.Linear}, inplace=True), sequences()[:1]


def doubled(module, args, result):
    return result * 2
