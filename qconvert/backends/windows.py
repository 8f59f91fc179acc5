"""The geometry of convolutions: explicit padding, and a transposed convolution expressed as a regular one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qconvert.model import Convolution, Geometry


@dataclass(frozen=True)
class Window:
    """A regular convolution whose input is first dilated by `spread` and then padded. Negative padding crops."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    spread: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def of(cls, layer: Convolution) -> Self:
        geometry, ones = layer.geometry or Geometry.plain(layer.rank), (1,) * layer.rank
        if not geometry.transposed:
            return cls(layer.kernel, geometry.stride, geometry.dilation, ones, geometry.padding, geometry.padding)
        before = tuple(
            d * (k - 1) - p for d, k, p in zip(geometry.dilation, layer.kernel, geometry.padding, strict=True)
        )
        after = tuple(size + extra for size, extra in zip(before, geometry.output_padding, strict=True))
        return cls(layer.kernel, ones, geometry.dilation, geometry.stride, before, after)

    @property
    def extent(self) -> tuple[int, ...]:
        """The kernel's size along each axis, including its dilation."""
        return tuple(dilation * (size - 1) + 1 for dilation, size in zip(self.dilation, self.kernel, strict=True))

    def padded_size(self, size: Sequence[int]) -> list[int]:
        axes = zip(size, self.spread, self.before, self.after, strict=True)
        return [before + (length - 1) * spread + 1 + after for length, spread, before, after in axes]

    def output_size(self, size: Sequence[int]) -> list[int]:
        axes = zip(self.padded_size(size), self.extent, self.stride, strict=True)
        return [(length - extent) // stride + 1 for length, extent, stride in axes]

    def padded(self, x: Tensor, fill: int | Tensor) -> Tensor:
        """Dilates and pads (batch, channels, *size) with `fill`. If that makes a copy, the copy is channels-last."""
        size = self.padded_size(x.shape[2:])
        if not any(self.before + self.after) and size == list(x.shape[2:]):
            return x
        starts, crops = [max(pad, 0) for pad in self.before], [max(-pad, 0) for pad in self.before]
        ends = [start + (n - 1) * spread + 1 for start, n, spread in zip(starts, x.shape[2:], self.spread, strict=True)]
        whole = [end + max(pad, 0) for end, pad in zip(ends, self.after, strict=True)]
        canvas = torch.empty([len(x), *whole, x.shape[1]], dtype=x.dtype, device=x.device).movedim(-1, 1).fill_(fill)
        canvas[:, :, *map(slice, starts, ends, self.spread)] = x
        return canvas[:, :, *(slice(crop, crop + length) for crop, length in zip(crops, size, strict=True))]

    def windows(self, padded: Tensor) -> Tensor:
        """The sliding windows, as a view of shape (batch, *output size, channels, *kernel)."""
        view = padded.movedim(1, -1)
        for axis, (extent, stride, dilation) in enumerate(zip(self.extent, self.stride, self.dilation, strict=True)):
            view = view.unfold(axis + 1, extent, stride)[..., ::dilation]
        return view

    def triggers_onednn_bug(self, size: Sequence[int]) -> bool:
        """Whether oneDNN can give wrong values or crash when it applies this padding and stride itself."""
        is_overpadded = any(pad >= length for pad, length in zip(self.before, self.kernel, strict=True))
        return is_overpadded or (self.output_size(size)[-1] == 1 and self.stride[-1] > 1)
