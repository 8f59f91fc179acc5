"""Repeats the structural changes made before quantizing: `QuantWrapper`, and the quantizable LSTM and attention."""

import importlib
import warnings
from typing import Any

from torch import Tensor, nn

from qconvert.errors import Unsupported
from qconvert.frontends.eager.entries import Entries
from qconvert.model.tree import join
from qconvert.torch_compat import children_of


class QuantStub(nn.Identity): ...


class DeQuantStub(nn.Identity): ...


class QuantWrapper(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.quant, self.module, self.dequant = QuantStub(), module, DeQuantStub()

    def forward(self, x: Tensor) -> Tensor:
        return self.dequant(self.module(self.quant(x)))


def rewritten(module: nn.Module, name: str, entries: Entries) -> nn.Module:
    """The float module whose structure matches the file's keys. Usually that is `module` itself."""
    is_wrapped = entries.holds(name, "quant.scale") and entries.holds(join(name, "module"))
    if is_wrapped and not {"quant", "module"} & children_of(module).keys():
        return QuantWrapper(module)
    if type(module) is nn.LSTM and entries.holds(join(name, "layers")):
        options = "input_size hidden_size num_layers bias batch_first dropout bidirectional"
        is_split = entries.holds(join(name, "layers.0.layer_fw.cell.igates.input"))
        return _quantizable("LSTM", *(getattr(module, key) for key in options.split()), split_gates=is_split)
    if type(module) is nn.MultiheadAttention and entries.holds(join(name, "linear_Q")):
        biases = module.in_proj_bias is not None, module.bias_k is not None
        options = "add_zero_attn kdim vdim batch_first"
        rest = (getattr(module, key) for key in options.split())
        made = _quantizable("MultiheadAttention", module.embed_dim, module.num_heads, module.dropout, *biases, *rest)
        for key in ("in_proj_weight", "in_proj_bias"):  # torch's `convert` deletes them
            if not entries.holds(name, key):
                setattr(made, key, None)
        return made
    return module


def _quantizable(kind: str, *args: Any, **kwargs: Any) -> nn.Module:
    """Makes a `torch.ao.nn.quantizable` module, which static quantization uses to split a layer into Linear layers."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return getattr(importlib.import_module("torch.ao.nn.quantizable"), kind)(*args, **kwargs)
    except (ImportError, AttributeError) as error:
        raise Unsupported(
            f"it is a statically quantized {kind}, which needs torch.ao.nn.quantizable, and this torch lacks it",
            "Use an older torch, or the model saved as TorchScript.",
        ) from error
