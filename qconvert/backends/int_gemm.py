"""The exact int32 accumulator of a convolution or linear layer, from int8 matrix products that CUDA also accepts."""

import itertools
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.backends.windows import Window
from qconvert.engines.base import Dense
from qconvert.engines.cuda import ALIGNMENT, Cuda, plain_weight
from qconvert.model import Convolution
from qconvert.model.arrays import Array
from qconvert.model.layers import per_output_channel
from qconvert.tensors import from_array
from qconvert.torch_compat import int_mm, untraced

FEWEST_ROWS = 17  # CUDA's `_int_mm` rejects a matrix with fewer rows


@cache
@untraced()
def cpu_has_integer_product() -> bool:
    """Whether `_int_mm` is fast and exact here. It is slow without AVX-512, and may saturate int16 without VNNI."""
    full = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    is_exact = bool((int_mm(full, full.t()) == 64 * 127 * 127).all())
    return is_exact and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _in_float64(left: Tensor, right: Tensor) -> Tensor:
    """An int8 matrix product in float64. It is exact, since every sum is far below 2**53."""
    return (left.double() @ right.double()).int()


def centred_weight(layer: Dense) -> Array:
    """`weight - zero_point` as int16 (groups, out, in, *kernel). A transposed convolution becomes a regular one."""
    weight = plain_weight(layer)
    zero_point = per_output_channel(layer)[1].astype(np.int16)
    return weight - zero_point.reshape(*weight.shape[:2], *[1] * (weight.ndim - 2))


class Accumulator:
    """Computes `sum((x - x_zero_point) * (w - w_zero_point))` for uint8 `x`. The result's last axis is the channel."""

    def __init__(self, layer: Dense, device: torch.device) -> None:
        self.window = Window.of(layer) if isinstance(layer, Convolution) else None
        self.groups, self.outputs, self.inputs, *kernel = layer.grouped().shape
        self.depth = self.inputs * math.prod(kernel)
        self.is_depthwise = self.groups > 1 and self.inputs == 1
        if self.is_depthwise:
            taps = centred_weight(layer).reshape(self.groups, self.outputs, -1)
            self.taps = from_array(np.moveaxis(taps, -1, 0), device).int().contiguous()
            return
        packed, zero_point = Cuda().pack(layer), per_output_channel(layer)[1]
        weight = packed["weight"].reshape(self.groups, *packed["weight"].shape[-2:])
        self.weight = from_array(np.ascontiguousarray(weight), device)
        self.multiply = int_mm if device.type != "cpu" or cpu_has_integer_product() else _in_float64
        self.row_sums = from_array(packed["row_sums"] - zero_point * self.depth, device)
        self.zero_point = from_array(zero_point.reshape(self.groups, -1), device) if zero_point.any() else None

    def __call__(self, x: Tensor, zero_point: int | Tensor) -> Tensor:
        if self.window is None:
            return self._product(_signed(x).reshape(-1, 1, self.depth), zero_point).view(*x.shape[:-1], self.outputs)
        padded = self.window.padded(x, zero_point)
        if self.is_depthwise:
            return self._depthwise(self.window.windows(padded.int() - zero_point))
        windows, rank = self.window.windows(_signed(padded)), x.ndim - 2
        rows = windows.unflatten(rank + 1, (self.groups, self.inputs)).movedim(rank + 2, -1)
        sums = self._product(rows.reshape(-1, self.groups, self.depth), zero_point)
        return sums.view(*windows.shape[: rank + 1], self.groups * self.outputs)

    def _product(self, rows: Tensor, zero_point: int | Tensor) -> Tensor:
        """`rows` is (count, groups, depth), and holds `x - 128`."""
        count = len(rows)
        margins = (0, -self.depth % ALIGNMENT, 0, max(FEWEST_ROWS - count, 0))
        products = []
        for group in range(self.groups):
            left = (pad(rows[:, group], margins) if any(margins) else rows[:, group]).contiguous()
            products.append(self.multiply(left, self.weight[group].t())[:count, : self.outputs])
        sums = torch.stack(products, 1) if self.groups > 1 else products[0][:, None]
        if self.zero_point is not None:
            sums = sums - rows.sum(2, keepdim=True, dtype=torch.int32) * self.zero_point
        return sums.flatten(1) + (128 - zero_point) * self.row_sums

    def _depthwise(self, windows: Tensor) -> Tensor:
        rank = (windows.ndim - 2) // 2
        sums = windows.new_zeros(*windows.shape[: rank + 2], self.outputs)
        for tap, weight in zip(itertools.product(*map(range, windows.shape[-rank:])), self.taps, strict=True):
            sums.addcmul_(windows[..., *tap, None], weight)
        return sums.flatten(-2)


def _signed(x: Tensor) -> Tensor:
    return (x ^ 128).view(torch.int8)
