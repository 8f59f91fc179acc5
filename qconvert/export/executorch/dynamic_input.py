"""Torch's quantization of a dynamic layer's input, in the operators that the XNNPACK delegate takes.

It takes no `amin`, `amax` or `round`, and ExecuTorch's portable kernels for those take longer than the layer.
"""

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.rounding import ROUNDER, SMALLEST_DYNAMIC_SCALE


def quantize_dynamic(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes a matrix. Returns, as floats, its integers minus their zero point, the scale and the zero point."""
    above_zero, below_zero = _largest(torch.cat([x, -x]).view(2, *x.shape, 1)).relu().split(1)
    scale = (above_zero + below_zero) / (127.0 if reduce_range else 255.0)
    zero_point = _rounded(below_zero / scale.clamp(min=torch.finfo(torch.float32).tiny))
    scale = scale.clamp(min=SMALLEST_DYNAMIC_SCALE)
    return _rounded(x / scale + zero_point).clamp(0.0, 255.0) - zero_point, scale, zero_point


def _largest(images: Tensor) -> Tensor:
    """The largest value of each image, as a column. Pooling is fast only with many channels, so it has two stages."""
    count, rows, columns, _ = images.shape
    if rows > 1:
        images = functional.max_pool2d(images.view(count, columns, rows, 1), (rows, 1)).view(count, 1, columns, 1)
    return (functional.max_pool2d(images, (columns, 1)) if columns > 1 else images).view(count, 1)


def _rounded(x: Tensor) -> Tensor:
    return x + ROUNDER - ROUNDER
