"""The statically and dynamically quantized modules of torch, each as the operator that its `forward` applies."""

from functools import partial
from typing import Any

from qconvert.folding.fx.calls import Emit, Module, Untranslatable
from qconvert.folding.fx.float_modules import FLOAT, Forward, identity
from qconvert.folding.fx.functions import softmax_axis
from qconvert.folding.fx.recurrent import cell, cell_kind, recurrent
from qconvert.ir import Value
from qconvert.model import HalfLinear
from qconvert.model.catalog import RANKS
from qconvert.model.rescaling import RESCALED, RESCALED_BY_CLASS

LINEAR = "_packed_params._packed_params"
REDUCE_RANGE_VERSION = 4


def _output(emit: Emit, module: Module) -> tuple[Value, Value]:
    """The code reads the attributes, as a scripted module's does, so that a caller may assign them."""
    return emit("Float", module.packed("scale")), emit("Int", module.packed("zero_point"))


def _rescaling(name: str, before: str = "", after: str = "") -> Forward:
    """The operator takes these attributes before and after the output's scale and zero point."""
    return lambda emit, module, x: emit(name, x, *module.each(before), *_output(emit, module), *module.each(after))


def _linear(suffix: str, after: str, emit: Emit, module: Module, x: Any) -> Value:
    return emit(f"quantized::linear{suffix}", x, module.packed(LINEAR), *_output(emit, module), *module.each(after))


def _convolution(name: str, emit: Emit, module: Module, x: Any, *addend: Any) -> Value:
    if (mode := module["padding_mode"]) != "zeros":
        sides = [size for size in reversed(module["padding"][: len(module["kernel_size"])]) for _ in range(2)]
        x = emit("pad", x, sides, mode)
    last = [True] if name.endswith("dynamic") else _output(emit, module)  # the flag is reduce_range
    return emit(f"quantized::{name}", x, *addend, module.packed("_packed_params"), *last)


def _softmax(emit: Emit, module: Module, x: Any) -> Value:
    return emit("quantized::softmax", x, softmax_axis(emit, x, module["dim"]), *_output(emit, module))


def _embedding(emit: Emit, module: Module, x: Any) -> Value:
    layer = module.packed("_packed_params._packed_weight")
    return emit(f"quantized::embedding_{'byte' if layer.weight.bits == 8 else '4bit'}", layer, x)


def _bag(emit: Emit, module: Module, x: Any, offsets: Any = None, per_sample_weights: Any = None) -> Value:
    if module.get("pruned_weights"):
        raise Untranslatable(f"its table {module.path} is pruned")
    layer = module.packed("_packed_params._packed_weight")
    name = f"quantized::embedding_bag_{'byte' if layer.weight.bits == 8 else '4bit'}"
    has_last_offset = module.get("include_last_offset", False)
    return emit(name, layer, x, offsets, False, 0, False, per_sample_weights, None, has_last_offset)


def _dynamic_linear(suffix: str, emit: Emit, module: Module, x: Any) -> Value:
    if isinstance(layer := module.packed(LINEAR), HalfLinear):
        return emit(f"quantized::linear{suffix}_dynamic_fp16", x, layer)
    reduce_range = bool(suffix) or (module.get("version") or 0) >= REDUCE_RANGE_VERSION
    return emit(f"quantized::linear{suffix}_dynamic", x, layer, reduce_range)


def _dynamic_recurrent(kind: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Any:
    count = len(module["_all_weight_values"].children())
    cells = [module.packed(f"_all_weight_values.{index}.param") for index in range(count)]
    return recurrent(f"quantized_{kind}", cells, emit, module, x, hx)


def _dynamic_cell(kind: str, emit: Emit, module: Module, x: Any, hx: Any = None) -> Value:
    unused = emit("new_zeros", x, [0])  # for the two biases, which the operator takes from the packed layers
    weights = module.packed("_packed_weight_ih"), module.packed("_packed_weight_hh"), unused, unused
    return cell(f"quantized::quantized_{cell_kind(kind, module)}_cell_dynamic", weights, emit, module, x, hx)


STATIC: dict[str, Forward] = {
    **{f"Conv{rank}d": partial(_convolution, f"conv{rank}d") for rank in RANKS},
    **{f"ConvReLU{rank}d": partial(_convolution, f"conv{rank}d_relu") for rank in RANKS},
    **{f"ConvTranspose{rank}d": partial(_convolution, f"conv_transpose{rank}d") for rank in RANKS},
    **{f"BatchNorm{rank}d": _rescaling(f"quantized::batch_norm{rank}d", *RESCALED["batch_norm"]) for rank in (2, 3)},
    **{f"BNReLU{rank}d": _rescaling(f"quantized::batch_norm{rank}d_relu", *RESCALED["batch_norm"]) for rank in (2, 3)},
    **{kind: _rescaling(f"quantized::{name}", *RESCALED[name]) for kind, name in RESCALED_BY_CLASS.items()},
    "ConvAdd2d": partial(_convolution, "conv2d_add"),
    "ConvAddReLU2d": partial(_convolution, "conv2d_add_relu"),
    "Linear": partial(_linear, "", ""),
    "LinearReLU": partial(_linear, "_relu", ""),
    "LinearTanh": partial(_linear, "_tanh", ""),
    "LinearLeakyReLU": partial(_linear, "_leaky_relu", "negative_slope"),
    "Softmax": _softmax,
    "Sigmoid": lambda emit, module, x: emit("quantized::sigmoid", x, *module.each("output_scale output_zero_point")),
    "ReLU": FLOAT["ReLU"],  # up to torch 1.7
    "ReLU6": lambda emit, module, x: emit("quantized::relu6", x, module["inplace"]),
    "Dropout": identity,
    "Quantize": _rescaling("quantize_per_tensor", after="dtype"),
    "DeQuantize": lambda emit, module, x: emit("dequantize", x),
    "Embedding": _embedding,
    "EmbeddingBag": _bag,
}
SPARSE: dict[str, Forward] = {
    "Linear": lambda emit, module, x: emit("sparse::qlinear", x, module.packed(LINEAR), *_output(emit, module))
}
SPARSE_DYNAMIC: dict[str, Forward] = {
    "Linear": lambda emit, module, x: emit("sparse::qlinear_dynamic", x, module.packed(LINEAR))
}
DYNAMIC: dict[str, Forward] = {
    **{f"Conv{rank}d": partial(_convolution, f"conv{rank}d_dynamic") for rank in RANKS},
    **{f"ConvTranspose{rank}d": partial(_convolution, f"conv_transpose{rank}d_dynamic") for rank in RANKS},
    "Linear": partial(_dynamic_linear, ""),
    "LinearReLU": partial(_dynamic_linear, "_relu"),
    **{name: partial(_dynamic_recurrent, name.lower()) for name in ("LSTM", "GRU")},
    **{f"{name}Cell": partial(_dynamic_cell, name.lower()) for name in ("LSTM", "GRU", "RNN")},
}
