"""Random convolutions and linear layers with their inputs, in NumPy alone."""

from dataclasses import dataclass

import numpy as np
import torch

from qconvert.backends import choose_backend
from qconvert.engines import ENGINES
from qconvert.model import Convolution, Geometry, Linear, QuantizedArray
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.weighted import conv, linear

CHANNELS = [(1, 1), (1, 1), (1, 2), (2, 2), (3, 5), (4, 4), (8, 16), (18, 7)]  # in and out, of each group


@dataclass(repr=False)
class Trial:
    layer: object
    x: QTensor
    scale: float
    zero_point: int
    relu: bool

    def __repr__(self):
        return f"{self.layer.weight.shape} {getattr(self.layer, 'geometry', '')} on {tuple(self.x.shape)}"

    def integers(self, backend, engine, device="cpu"):
        run = Dispatcher(choose_backend(backend, ENGINES[engine], torch.device(device)), {})
        x = self.x.with_data(self.x.data.to(device))
        operator = conv if isinstance(self.layer, Convolution) else linear
        return operator(run, x, self.layer, self.scale, self.zero_point, self.relu).data.cpu().int()


def trial(random, largest_weight=127, channels=CHANNELS):
    def pick(*options):
        return options[random.integers(len(options))]

    def sizes(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    rank = pick(0, 1, 2, 2, 2, 3)
    groups, transposed = pick(1, 1, 2, 3, 16) if rank else 1, bool(rank) and pick(False, False, False, True)
    inputs, outputs = pick(*channels) if rank else (pick(1, 7, 64), pick(1, 33))
    kernel, stride, dilation, padding = (
        sizes(1, pick(1, 3, 3, 7 - rank)),
        sizes(1, 3),
        sizes(1, 2),
        sizes(0, pick(0, 1, 3)),
    )
    shape = (groups * inputs, outputs, *kernel) if transposed else (groups * outputs, inputs, *kernel)
    # Powers of two put many results on ties.
    on_ties, per_channel = pick(False, True), not transposed and pick(False, True)
    count = shape[:1] if per_channel else ()
    scale = 2.0 ** random.integers(-9, -7, count) if on_ties else random.uniform(0.002, 0.004, count)
    zero_point = random.integers(-9, 10, count) * pick(0, 0, 1)
    values = random.integers(-largest_weight - 1, largest_weight + 1, shape, np.int8)
    weight = QuantizedArray(values, np.float32(scale), zero_point, 0 if per_channel else None)
    bias = pick(None, (random.integers(-64, 64, groups * outputs) / (64 if on_ties else 37)).astype(np.float32))
    if rank:
        output_padding = tuple(int(random.integers(step)) * transposed for step in stride)
        layer = Convolution(weight, bias, Geometry(stride, padding, dilation, output_padding, groups, transposed))
        smallest = [
            2 * p + 1 if transposed else max(1, d * (k - 1) + 1 - 2 * p)
            for k, d, p in zip(kernel, dilation, padding, strict=True)
        ]
        size = (pick(1, 2), groups * inputs, *np.add(smallest, sizes(0, pick(1, 9))))
    else:
        layer, size = Linear(weight, bias), (*pick((1,), (20,), (2, 3), (3, 50)), inputs)
    data = random.integers(0, pick(128, 256, 256), size, np.uint8)
    data[random.random(size) < pick(0, 0, 0.002, 0.5)] = 255
    if size[1 if rank else -1] % 2 == 0 and pick(False, True):  # large values, but never two in a pair of channels
        channels_last = np.moveaxis(data, 1, -1) if rank else data
        is_first = random.random(channels_last[..., ::2].shape) < 0.5
        channels_last[..., ::2], channels_last[..., 1::2] = 255 * is_first, 255 * ~is_first
    x = QTensor(torch.from_numpy(data), 2.0**-5 if on_ties else random.uniform(0.02, 0.04), pick(0, 57, 128, 200))
    output_scale = pick(2.0**-7, 2.0**-3) if on_ties else random.uniform(0.02, 0.2)
    return Trial(layer, x, output_scale, pick(0, 63, 128), not transposed and pick(False, True))
