"""Without VNNI, oneDNN adds the products of two neighbouring input channels in 16 bits, which can saturate.

So a weight is split into parts that are too small for that, and each input channel is repeated once for each part.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.int_gemm import centred_weight
from qconvert.engines.base import Dense
from qconvert.torch_compat import onednn_ops

SAFE_WEIGHT = 64  # 2 * 64 * 255 fits in int16
# Multiplying a byte by this, in this dtype, repeats it 2 or 4 times.
REPEATERS = {2: (torch.int16, 0x0101), 4: (torch.int32, 0x01010101)}


@cache
def saturates() -> bool:
    x, weight = torch.full((1, 64), 255, dtype=torch.uint8), torch.full((16, 64), 127, dtype=torch.int8)
    packed, unit, zero = onednn_ops.qlinear_prepack(weight, [1, 64]), torch.ones(16).float(), torch.zeros(16).long()
    sums = onednn_ops.qlinear_pointwise(x, 1.0, 0, packed, unit, zero, None, 1.0, 0, torch.float32, "none", [], "")
    return bool((sums != 64 * 255 * 127).any())


def parts_needed(layer: Dense, may_saturate: bool) -> int:
    """Into how many parts to split the weight. oneDNN ignores its zero point, so each must at least fit in int8."""
    weight = centred_weight(layer)
    lowest, highest = (-SAFE_WEIGHT, SAFE_WEIGHT) if may_saturate else (-128, 127)
    least, most = int(weight.min()), int(weight.max())
    return next(parts for parts in (1, *REPEATERS) if lowest * parts <= least and most <= highest * parts)


def split_weight(layer: Dense, parts: int) -> Tensor:
    """`w - zero point` as int8 (out, in * parts, *kernel), in which neighbours add up to the whole."""
    weight = centred_weight(layer)
    if parts > 1:
        weight = np.stack([(weight + part) // parts for part in range(parts)], axis=3)
    return torch.from_numpy(weight.astype(np.int8, order="C").reshape(layer.out_channels, -1, *layer.weight.shape[2:]))


def repeated(x: Tensor, parts: int) -> Tensor:
    """Repeats each byte of the last axis `parts` times. It is many times faster than `repeat_interleave`."""
    if parts == 1:
        return x
    dtype, factor = REPEATERS[parts]
    return x.to(dtype, memory_format=torch.contiguous_format).mul_(factor).view(torch.uint8)
