"""A rule for each module class, which builds the quantized replacement or returns None if it stayed float."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from qconvert.formats.checkpoint.prepared import OUTPUT_DTYPE
from qconvert.formats.checkpoint.state_dict import PACKED_LINEAR, REDUCE_RANGE_VERSION
from qconvert.frontends.eager import quantized_modules
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.quantized_modules import KEEP_THE_SCALES, RESCALING, Dequantize, QuantizedModule
from qconvert.frontends.eager.recurrent import Cell, Recurrent
from qconvert.messages import warn
from qconvert.model import (
    Convolution,
    Embedding,
    Geometry,
    HalfLinear,
    Linear,
    QuantizedArray,
    RecurrentCell,
    SparseLinear,
)
from qconvert.model.tree import join
from qconvert.tensors import to_runtime

CPU = torch.device("cpu")
# On a torch without these classes, users define their own with the same names.
STUBS = ("QuantStub", "DeQuantStub", "FloatFunctional")
FUSED_OPERATORS = {"LeakyReLU": "_leaky_relu", "AddReLU": "_add_relu", "Add": "_add", "ReLU": "_relu", "Tanh": "_tanh"}
# `convert` leaves the first two float. A quantized PReLU saves no weight, and LeakyReLU can keep its input's scale.
NEED_NO_SCALE = ("BatchNorm1d", "Softmax", "PReLU", "LeakyReLU")
GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass
class ModuleInfo:
    """A module of the architecture. Classes are recognized by name, so that torch.ao is never imported."""

    name: str
    module: Any  # `whole`, or its first member if it is a fused sequence such as ConvReLU2d
    kind: str  # see `kind_of`
    fused: str  # the suffix of the fused operator, such as `_relu`
    whole: nn.Module
    has_lost_scale: bool = False  # torch may have quantized it, and left its output scale out of the file

    @classmethod
    def of(cls, name: str, whole: nn.Module) -> "ModuleInfo":
        is_fused = _is_from(whole, "intrinsic")
        module = whole[0] if is_fused and isinstance(whole, nn.Sequential) and not kind_of(whole) else whole
        words = (word for word in FUSED_OPERATORS if is_fused and word in type(whole).__name__)
        return cls(name, module, kind_of(module), FUSED_OPERATORS.get(next(words, ""), ""), whole)

    @property
    def is_converted(self) -> bool:
        return _is_from(self.module, "quantized")


def _is_from(module: nn.Module, package: str) -> bool:
    first, *rest = type(module).__module__.split(".")
    return first == "torch" and package in rest


def kind_of(module: nn.Module) -> str:
    """The name of the known class that the module derives from. Empty if it overrides `forward`: torch skips those."""
    for cls in type(module).__mro__:
        is_known = cls.__module__.startswith("torch.") or cls.__name__ in STUBS
        if is_known and (cls.__name__ in RULES or cls is nn.ReLU):
            return cls.__name__
        if not is_known and {"forward", "_conv_forward"} & vars(cls).keys():
            break
    return ""


def _quantize(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    output = entries.output(info.name)
    made = output and quantized_modules.Quantize(info.module, info.name, output)
    if made and (dtype := entries.take(info.name, OUTPUT_DTYPE, str)):
        vars(made)["dtype"] = dtype
    return made


def _functional(info: ModuleInfo, entries: Entries) -> QuantizedModule:
    return quantized_modules.Functional(info.module, info.name, entries.output(info.name))


def _weighted(info: ModuleInfo, entries: Entries, layer: Any, operator: str) -> quantized_modules.Weighted:
    made = quantized_modules.Weighted(info.module, info.name, entries.output(info.name))
    made.layer, made.operator, made.fused = layer, operator, info.fused
    if info.fused == "_leaky_relu" and isinstance(info.whole, nn.Sequential):
        made.negative_slope = info.whole[-1].negative_slope
    if made.output is None and not isinstance(layer, SparseLinear):
        entries.miss(join(info.name, "scale"))
    return made


def _linear(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    layer = entries.take(info.name, PACKED_LINEAR, Linear | HalfLinear | SparseLinear)
    if layer is None:
        return None
    shape = layer.shape if isinstance(layer, SparseLinear) else layer.weight.shape
    entries.fits(info.name, shape, (info.module.out_features, info.module.in_features or shape[1]))  # 0 if lazy
    entries.ignore(info.name, "op_type")
    operator = "sparse::qlinear" if isinstance(layer, SparseLinear) else "quantized::linear"
    made = _weighted(info, entries, layer, operator)
    made.reduce_range = entries.versions.get(info.name, 0) >= REDUCE_RANGE_VERSION
    return made


def _convolution(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    layer, module = entries.take(info.name, "_packed_params", Convolution), info.module
    if layer is None:
        return None
    kernel, is_transposed = tuple(module.kernel_size), "Transpose" in info.kind
    rank = int(info.kind[-2])
    if (rank, layer.rank) == (1, 2) and layer.kernel[0] == 1:  # old releases saved a Conv1d's weight as 2-d
        layer = layer.with_rank(1)
    inner, outer = _padding(module, rank)
    stride, dilation, extra = (tuple(part)[-rank:] for part in (module.stride, module.dilation, module.output_padding))
    geometry = Geometry(stride, inner, dilation, extra if is_transposed else (0,) * rank, module.groups, is_transposed)
    first, second = (module.out_channels, module.in_channels)[:: -1 if is_transposed else 1]
    if entries.fits(info.name, layer.weight.shape, (first, second // module.groups, *kernel[-rank:])):
        if layer.geometry not in (None, geometry):
            entries.differ(info.name, layer.geometry, geometry)
        else:
            layer = Convolution(layer.weight, layer.bias, geometry)
            entries.values[join(info.name, "_packed_params")] = layer
    made = _weighted(info, entries, layer, f"quantized::conv{'_transpose' * is_transposed}{rank}d")
    made.outer_padding = outer
    return made


def _padding(module: Any, rank: int) -> tuple[tuple[int, ...], tuple[list[int], str] | None]:
    """The padding for the packed layer, and the arguments for a separate `pad` before it, if one is needed."""
    if isinstance(module.padding, str):
        spans = zip(module.dilation, module.kernel_size, strict=True)
        totals = [dilation * (size - 1) * (module.padding == "same") for dilation, size in spans]
    else:
        totals = [2 * size for size in tuple(module.padding)[-rank:]]
    if module.padding_mode == "zeros" and not any(total % 2 for total in totals):
        return tuple(total // 2 for total in totals), None
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    return (0,) * rank, (sides, "constant" if module.padding_mode == "zeros" else module.padding_mode)


def _embedding(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    layer, module = entries.take(info.name, "_packed_params._packed_weight", Embedding), info.module
    if layer is None:
        return None
    entries.fits(info.name, layer.weight.shape, (module.num_embeddings, module.embedding_dim))
    if info.kind == "EmbeddingBag" and module.mode != "sum":
        warn(info.name, f"its mode is {module.mode}, but it sums, as torch's quantized EmbeddingBag always does.")
    cls = quantized_modules.EmbeddingBag if info.kind == "EmbeddingBag" else quantized_modules.EmbeddingTable
    made = cls(module, info.name)
    made.layer = layer
    is_dropped = entries.take(info.name, "include_last_offset", bool) is False or entries.origin.is_before_2_1
    if getattr(module, "include_last_offset", False) and is_dropped:
        # The entry is for the loaded model's state dict, which a newer torch will save.
        made.include_last_offset = entries.values[join(info.name, "include_last_offset")] = False
        entries.ignore(info.name, "include_last_offset")
        warn(info.name, "it ignores include_last_offset and gives one more bag, as in the torch that wrote the file.")
    return made


def _check_gates(
    entries: Entries, name: str, layers: list[Linear | HalfLinear], kind: str, inputs: int, hidden: int
) -> None:
    for layer, columns in zip(layers, (inputs, hidden), strict=True):
        entries.fits(name, layer.weight.shape, (GATE_COUNTS[kind] * hidden, columns))


def _recurrent(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    module = info.module
    if not entries.holds(info.name) and (info.is_converted or isinstance(module, nn.RNNBase)):
        entries.miss(info.name, "its weights, which torch 1.3 and 1.4 left out", KEEP_THE_SCALES)
        return Recurrent(module, info.name)
    if not entries.holds(info.name, "_all_weight_values.0.param"):
        return None
    made, directions = Recurrent(module, info.name), 1 + module.bidirectional
    made.kind, made.cells = info.kind.lower(), []
    for index in range(module.num_layers * directions):
        cell = entries.take(info.name, f"_all_weight_values.{index}.param", RecurrentCell)
        if cell is None:
            entries.miss(join(info.name, f"_all_weight_values.{index}"))
            continue
        inputs = module.input_size if index < directions else module.hidden_size * directions
        _check_gates(entries, info.name, [cell.ih, cell.hh], made.kind, inputs, module.hidden_size)
        made.cells.append(cell)
    return made


def _cell(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    keys, module = ("_packed_weight_ih", "_packed_weight_hh"), info.module
    if not all(isinstance(entries.values.get(join(info.name, key)), Linear | HalfLinear) for key in keys):
        return None
    made = Cell(module, info.name)
    made.kind = f"rnn_{module.nonlinearity}" if info.kind == "RNNCell" else info.kind.removesuffix("Cell").lower()
    made.layers = [entries.take(info.name, key) for key in keys]
    entries.ignore(info.name, "bias_ih", "bias_hh")  # the packed layers hold them too
    _check_gates(entries, info.name, made.layers, made.kind, module.input_size, module.hidden_size)
    return made


def _may_have_lost_scale(kind: str, entries: Entries) -> bool:
    """If not, a module without a scale was left float. Torch 2.1 saves the scales that older releases lost."""
    is_recent = entries.origin.container == "zip checkpoint" and not entries.origin.is_before_2_1
    return kind == "ELU" or not (is_recent or kind in NEED_NO_SCALE)


def _rescaling(info: ModuleInfo, entries: Entries) -> QuantizedModule | None:
    name, module, output = info.name, info.module, entries.output(info.name)
    if output is None:
        if info.kind == "PReLU" and not entries.holds(name):
            entries.miss(name, "its weight and scale, which torch leaves out", KEEP_THE_SCALES)
            return QuantizedModule(module, name)
        if info.is_converted:
            raise quantized_modules.missing_scale_error(name)
        is_folded = info.kind.startswith("BatchNorm") and entries.has_folded(name, module)
        info.has_lost_scale = not is_folded and _may_have_lost_scale(info.kind, entries)
        return None
    made = quantized_modules.Rescaling(module, name, output)
    made.kind, made.has_relu = info.kind, info.fused == "_relu"
    entries.ignore(name, "num_batches_tracked")
    if info.kind.startswith("InstanceNorm"):  # the quantized InstanceNorm uses no running statistics
        entries.ignore(name, "running_mean", "running_var")
    for key in ("weight", "bias", *("running_mean", "running_var") * info.kind.startswith("BatchNorm")):
        own = getattr(module, key, None)
        saved = None if own is None else entries.take(name, key, QuantizedArray if info.kind == "PReLU" else np.ndarray)
        if own is not None and saved is None:
            entries.miss(join(name, key))
        elif own is not None and saved is not None:
            entries.fits(join(name, key), saved.shape, own.shape)
        value = to_runtime(saved, CPU)
        if isinstance(saved, QuantizedArray):
            made.weight_qparams, value = value.qparams, value.data
        vars(made).pop(key, None)
        if key.startswith("running"):
            made.register_buffer(key, value)
        else:
            made.register_parameter(key, None if value is None else nn.Parameter(value, requires_grad=False))
    return made


RULES: dict[str, Callable[[ModuleInfo, Entries], QuantizedModule | None]] = {
    **dict.fromkeys(("QuantStub", "Quantize"), _quantize),
    **dict.fromkeys(("DeQuantStub", "DeQuantize"), lambda info, _: Dequantize(info.module, info.name)),
    **dict.fromkeys(("FloatFunctional", "QFunctional"), _functional),
    **{f"Conv{kind}{rank}d": _convolution for kind in ("", "Transpose") for rank in (1, 2, 3)},
    "Linear": _linear,
    **dict.fromkeys(("Embedding", "EmbeddingBag"), _embedding),
    **dict.fromkeys(("LSTM", "GRU"), _recurrent),
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), _cell),
    **dict.fromkeys(RESCALING, _rescaling),
}
