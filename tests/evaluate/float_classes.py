"""Float models for `evaluate --float`."""

import torch
from torch import nn


class Block(nn.Module):
    """As in torchvision's ResNet: one in-place ReLU runs twice, and the sum is in place."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(inplace=True))
        self.first, self.second = Block(), Block()
        self.head = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))

    def forward(self, x):
        return self.head(self.second(self.first(self.stem(x))).flatten(1))


class Stubbed(nn.Module):
    """For eager mode. `conv` is fused with its batch norm and ReLU, `plain` with neither, and `fc` with its ReLU."""

    def __init__(self):
        from torch.ao.nn.quantized import FloatFunctional
        from torch.ao.quantization import DeQuantStub, QuantStub

        super().__init__()
        self.quant, self.dequant, self.skip = QuantStub(), DeQuantStub(), FloatFunctional()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.plain, self.plain_norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.fc, self.fc_relu, self.out = nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)

    def forward(self, x):
        x = self.relu(self.norm(self.conv(self.quant(x))))
        x = self.skip.add_relu(x, self.plain_norm(self.plain(x)))
        return self.dequant(self.out(self.fc_relu(self.fc(x.flatten(1)))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


class Uncopyable(Tagger):
    """copy.deepcopy fails on both of the added layers."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LazyBatchNorm1d(), nn.utils.weight_norm(nn.Conv1d(6, 6, 1))

    def forward(self, x):
        print("a line that must stay out of the JSON")
        return super().forward(self.mix(self.norm(x)))


class OnMeta(Tagger):
    def __init__(self):
        with torch.device("meta"):
            super().__init__()


@torch.library.custom_op("float_classes::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


class Branching(nn.Module):
    """Between its layers it branches on values, calls a custom operator, and writes through a view."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 10)

    def between(self, x):
        x = reverse(x * 2 if x.sum() > 0 else x)
        x[:, :4].neg_()
        return x

    def forward(self, x):
        return self.second(self.between(self.first(x)))


def seeded(cls):
    torch.manual_seed(0)
    model = cls().eval().requires_grad_(False)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_mean.normal_(), norm.running_var.uniform_(0.1, 2), norm.bias.normal_(), norm.weight.uniform_(1, 3)
    return model
