"""The modules for a state dict of torchao, which quantizes a module's weight and leaves the module as it is."""

import numpy as np
import torch
from torch import Tensor, nn

from qconvert.errors import Unsupported
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.quantized_modules import Packed, QuantizedModule
from qconvert.frontends.eager.rules import CPU, ModuleInfo
from qconvert.frontends.eager.scope import CURRENT
from qconvert.frontends.eager.tensor_subclass import apply
from qconvert.model import Embedding, QuantizedArray, TorchaoLinear
from qconvert.runtime.operators.weighted import linear_torchao_dynamic, linear_weight_only
from qconvert.tensors import to_runtime


class TorchaoModule(Packed):
    @property
    def bias(self) -> Tensor | None:
        return to_runtime(self.layer.bias, _device())


class TorchaoLinearModule(TorchaoModule):
    def forward(self, input: Tensor) -> Tensor:
        x = input.float() if input.dtype in (torch.bfloat16, torch.float16) else input
        return apply(linear_torchao_dynamic if self.layer.quantizer else linear_weight_only, x, self.layer)


class TorchaoEmbeddingModule(TorchaoModule):
    def forward(self, input: Tensor) -> Tensor:
        return apply("quantized::embedding_byte", self.layer, input)


def torchao_module(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    """Builds the module's replacement. Returns None unless torchao quantized its weight."""
    layer, module = entries.take(info.name, "_packed_params", TorchaoLinear), info.module
    if layer is None:
        return None
    made: TorchaoModule
    if info.kind == "Linear":
        made = TorchaoLinearModule(module, info.name)
        made.layer, shape = layer, (module.out_features, module.in_features or layer.in_channels)
    elif info.kind == "Embedding" and layer.quantizer is None and layer.bias is None:
        made, shape = TorchaoEmbeddingModule(module, info.name), (module.num_embeddings, module.embedding_dim)
        made.layer = _as_table(layer)
    else:
        raise Unsupported(
            f"torchao quantized its weight, but it is a {type(module).__name__} in the architecture",
            "Give an architecture with a plain nn.Linear or nn.Embedding here, without a forward of its own.",
        )
    entries.fits(info.name, layer.weight.shape, shape)
    return made


def in_float32(root: nn.Module) -> nn.Module:
    """torchao's models are often in bfloat16, and qconvert's layers take and give float32."""
    return root.float() if any(isinstance(each, TorchaoModule) for each in root.modules()) else root


def _as_table(layer: TorchaoLinear) -> Embedding:
    weight = layer.weight
    scale, zero_point = (np.resize(part, layer.out_channels) for part in (weight.scale, weight.zero_point + 128.0))
    return Embedding(QuantizedArray(weight.values.view(np.uint8) ^ 128, scale, zero_point, 0))


def _device() -> torch.device:
    return scope.ops.backend.device if (scope := CURRENT.get()) else CPU
