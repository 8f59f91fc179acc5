"""What the two backends that call torch's own quantized CPU kernels have in common."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.exact import Backend, Kernel
from qconvert.tensors import QParams, QTensor


class TorchKernels(Backend):
    precision = torch.float32

    def look_up(self, table: Tensor, target: QParams) -> Kernel:
        """Uses `bytes.translate`. Torch's indexing would first widen every byte, and takes several times as long."""
        results = table.numpy().tobytes()

        def kernel(x: QTensor) -> QTensor:
            data = x.data.clone()
            memory = data.as_strided((data.numel(),), (1,)).numpy()
            memory[:] = np.frombuffer(memory.tobytes().translate(results), memory.dtype)
            return QTensor.of(target, data)

        return kernel

    def max_pool(self, x: QTensor, rank: int, *window: Sequence[int] | bool) -> QTensor:
        if (rank, x.data.ndim) != (2, 4) or x.qparams.dtype != torch.uint8 or not x.data.numel():
            return super().max_pool(x, rank, *window)
        # Given plain uint8, this operator ignores the engine, which avoids qnnpack's bug with dilation.
        return x.with_data(torch.ops.quantized.max_pool2d.default(x.data, *window))
