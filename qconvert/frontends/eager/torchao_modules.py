"""The modules for a state dict of torchao or bitsandbytes, whose layers take and give floats."""

import numpy as np
import torch
from torch import Tensor, nn

from qconvert.errors import Unsupported
from qconvert.formats.checkpoint.bitsandbytes import WEIGHT_FORMAT
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.quantized_modules import Packed, QuantizedModule
from qconvert.frontends.eager.rules import CPU, ModuleInfo
from qconvert.frontends.eager.scope import CURRENT
from qconvert.frontends.eager.tensor_subclass import apply
from qconvert.model import Embedding, FloatInputLinear, QuantizedArray
from qconvert.model.tree import join
from qconvert.runtime.operators.weighted import linear_torchao_dynamic, linear_weight_only
from qconvert.tensors import to_runtime


class TorchaoModule(Packed):
    @property
    def bias(self) -> Tensor | None:
        return to_runtime(self.layer.bias, _device())


class FloatInputLinearModule(TorchaoModule):
    def forward(self, input: Tensor) -> Tensor:
        x = input.float() if input.dtype in (torch.bfloat16, torch.float16) else input
        return apply(linear_torchao_dynamic if self.layer.quantizer else linear_weight_only, x, self.layer)


class Conv1DModule(FloatInputLinearModule):
    @property
    def weight(self) -> Tensor:
        return super().weight.T

    def forward(self, input: Tensor) -> Tensor:
        """It multiplies rows, as the float class does, so that `evaluate` can pair the two."""
        return super().forward(input.flatten(0, -2)).view(*input.shape[:-1], self.layer.out_channels)


class TorchaoEmbeddingModule(TorchaoModule):
    def forward(self, input: Tensor) -> Tensor:
        return apply("quantized::embedding_byte", self.layer, input)


def torchao_module(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    """Builds the module's replacement. Returns None unless one of these libraries quantized its weight."""
    layer, module = entries.take(info.name, "_packed_params", FloatInputLinear), info.module
    if layer is None:
        return None
    made: TorchaoModule
    is_from_bitsandbytes = entries.take(info.name, WEIGHT_FORMAT)
    if info.kind == "Linear":
        made = FloatInputLinearModule(module, info.name)
        made.layer, shape = layer, (module.out_features, module.in_features or layer.in_channels)
    elif is_conv1d(module) and is_from_bitsandbytes:
        made = Conv1DModule(module, info.name)
        made.layer, shape = layer, module.weight.shape[::-1]
    elif info.kind == "Embedding" and layer.quantizer is None and layer.bias is None:
        made, shape = TorchaoEmbeddingModule(module, info.name), (module.num_embeddings, module.embedding_dim)
        made.layer = _as_table(layer)
    else:
        raise Unsupported(
            f"its weight is that of an int8 linear layer, but it is a {type(module).__name__} in the architecture",
            "Give an architecture with a plain nn.Linear or nn.Embedding here, without a forward of its own.",
        )
    entries.fits(info.name, layer.weight.shape, shape)
    if layer.bias is None and isinstance(getattr(module, "bias", None), Tensor):
        entries.miss(join(info.name, "bias"))
    return made


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' linear layer with a weight of (in, out), which bitsandbytes transposes."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def in_float32(root: nn.Module) -> nn.Module:
    """These models are often in 16-bit floats, and qconvert's layers take and give float32."""
    return root.float() if any(isinstance(each, TorchaoModule) for each in root.modules()) else root


def _as_table(layer: FloatInputLinear) -> Embedding:
    weight = layer.weight
    scale, zero_point = (np.resize(part, layer.out_channels) for part in (weight.scale, weight.zero_point + 128.0))
    return Embedding(QuantizedArray(weight.values.view(np.uint8) ^ 128, scale, zero_point, 0))


def _device() -> torch.device:
    return scope.ops.backend.device if (scope := CURRENT.get()) else CPU
