"""Converts between `QTensor` and torch's own quantized tensors, without copying."""

from typing import Any

import torch
from torch import Tensor

from qconvert.tensors import QUANTIZED_NAMES, QParams, QTensor
from qconvert.torch_compat import empty_quantized


class TorchQTensor(QTensor):
    """Holds a quint8 tensor, so that torch's next kernel can take it directly. Reading `data` converts it to uint8."""

    __slots__ = ("held",)

    def __init__(self, quantized: Tensor, qparams: QParams) -> None:
        self.held, self.scale, self.zero_point, self.axis = quantized, qparams.scale, qparams.zero_point, None

    @property
    def data(self) -> Tensor:
        if (x := self.held).is_quantized:
            blank = torch.empty(0, dtype=torch.uint8)
            self.held = blank.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return self.held

    @data.setter
    def data(self, integers: Tensor) -> None:
        self.held = integers

    def __reduce__(self) -> Any:
        return QTensor, (self.data, self.scale, self.zero_point)


def to_torch(x: QTensor) -> Tensor:
    if type(x) is TorchQTensor and x.held.is_quantized:
        return x.held
    data, dtype = x.data, getattr(torch, QUANTIZED_NAMES[x.data.dtype])
    blank = empty_quantized(x.scale, x.zero_point, dtype)
    return blank.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())
