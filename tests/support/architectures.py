"""Float classes for the state dict of the `convnet` fixture."""

from torch import nn
from torch.nn import functional as F


# qconvert recognizes these by their class names, so they also work on a torch that has dropped its own.
class QuantStub(nn.Identity): ...


class DeQuantStub(nn.Identity): ...


class FloatFunctional(nn.Module): ...


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = QuantStub(), DeQuantStub()
        self.stem, self.bn, self.relu = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
        self.depthwise = nn.Conv2d(16, 16, 3, padding="same", groups=16)
        self.grouped = nn.Conv2d(16, 8, (3, 1), padding=(2, 0), dilation=(2, 1), groups=2, bias=False)
        self.skip, self.join, self.fc = FloatFunctional(), FloatFunctional(), nn.Linear(96, 10)

    def features(self, x):
        x = F.max_pool2d(self.relu(self.bn(self.stem(self.quant(x)))), 3, 2, 1)
        x = self.skip.add_relu(x, self.depthwise(x))
        return self.join.cat([x, self.grouped(x)], 1)

    def forward(self, x):
        return self.dequant(self.fc(F.adaptive_avg_pool2d(self.features(x), 2).view(len(x), -1)))


# The same network with torch's own stubs, as the source of a module for `--model`.
ARCHITECTURE = """
import torch
from torch import nn
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import DeQuantStub, QuantStub

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = QuantStub(), DeQuantStub()
        self.skip, self.join = FloatFunctional(), FloatFunctional()
        self.stem, self.bn, self.relu = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.grouped = nn.Conv2d(16, 8, (3, 1), padding=(2, 0), dilation=(2, 1), groups=2, bias=False)
        self.pool, self.gap, self.fc = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2), nn.Linear(96, 10)

    def forward(self, x):
        x = self.pool(self.relu(self.bn(self.stem(self.quant(x)))))
        x = self.skip.add_relu(x, self.depthwise(x))
        x = self.join.cat([x, self.grouped(x)], 1)
        return self.dequant(self.fc(torch.flatten(self.gap(x), 1)))
"""
