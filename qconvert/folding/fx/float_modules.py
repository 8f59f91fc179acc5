"""The layers of torch.nn, and their reference and QAT forms, whose weights pass through a quantizer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qconvert.folding.fx.attention import attention
from qconvert.folding.fx.calls import Emit, Module, Untranslatable, number
from qconvert.folding.fx.functions import FUNCTIONALS, aten, per_axis
from qconvert.folding.fx.recurrent import float_cell, float_recurrent
from qconvert.folding.quantizers import BOUNDS, MOVING_AVERAGE
from qconvert.ir import Value
from qconvert.model.arrays import Array
from qconvert.model.catalog import RANKS
from qconvert.model.tree import join

Forward = Callable[..., Any]  # takes an `Emit` and a `Module`, then the arguments


def identity(emit: Emit, module: Module, x: Any) -> Any:
    return x


def _calling(name: str, attributes: str = "") -> Forward:
    """A module that passes these attributes, and `inplace` if it has that, to a function."""

    def forward(emit: Emit, module: Module, x: Any) -> Any:
        options = {"inplace": True} if module.get("inplace") else {}
        return FUNCTIONALS.get(name, partial(aten, name))(emit, x, *module.each(attributes), **options)

    return forward


def fake_quantize(emit: Emit, module: Module, x: Any) -> Any:
    name, observer = module.class_name.rpartition(".")[2], module.get("activation_post_process")
    if module.class_name.startswith("torch.") and name in ("PlaceholderObserver", "NoopObserver", "Identity"):
        return x
    if not module.class_name.startswith("torch.") or name not in FAKE_QUANTIZERS:
        raise Untranslatable(f"its module {module.path} is a {module.class_name}, which qconvert does not know")
    if observer.get("is_dynamic") or module["dtype"] not in BOUNDS or "float" in module["qscheme"]:
        raise Untranslatable(f"its module {module.path} simulates another scheme than static 8-bit quantization")
    bounds = [observer.get(key, module.get(key)) for key in ("quant_min", "quant_max")]
    if name == "FusedMovingAvgObsFakeQuantize":
        observer.get("eps")  # reading the buffer records its path, by which `KnownValues` finds it
        state = *module.each("observer_enabled fake_quant_enabled"), *observer.each("min_val max_val")
        qparams, options = module.each("scale zero_point"), module.each("ch_axis is_per_channel is_symmetric_quant")
        return emit(MOVING_AVERAGE, x, *state, *qparams, observer["averaging_constant"], *bounds, *options)
    if module.get("is_per_channel"):
        return emit("fake_quantize_per_channel_affine", x, *module.each("scale zero_point ch_axis"), *bounds)
    return emit("fake_quantize_per_tensor_affine", x, *map(number, module.each("scale zero_point")), *bounds)


def _reference_weight(emit: Emit, module: Module) -> Value:
    weight, scale, zero_point, dtype = module.each("weight weight_scale weight_zero_point weight_dtype")
    if dtype not in BOUNDS or module["weight_qscheme"] not in ("per_tensor_affine", "per_channel_affine"):
        raise Untranslatable(f"its reference module {module.path} has no 8-bit weight")
    if module["weight_qscheme"] == "per_tensor_affine":
        kind, qparams = "tensor", [number(scale), number(zero_point)]
    else:
        kind, qparams = "channel", [scale, zero_point, number(module["weight_axis"])]
    bounds = module.get("weight_quant_min"), module.get("weight_quant_max")
    if module.get("is_decomposed") and None not in bounds:
        return emit(f"fake_quantize_per_{kind}_affine", weight, *qparams, *bounds)
    return emit("dequantize", emit(f"quantize_per_{kind}", weight, *qparams, dtype))


def _with_batch_norm(weight: Array, bias: Array | None, norm: Module) -> tuple[Array, Array]:
    """Computes in the order of torch's `fuse_conv_bn_weights`, so that the weights round alike."""
    mean, variance, gain, offset, eps = norm.each("running_mean running_var weight bias eps")
    with np.errstate(all="ignore"):
        inverse = np.float32(1) / np.sqrt(variance + np.float32(eps))
        scaled = weight * (gain * inverse).reshape(len(weight), *[1] * (weight.ndim - 1))
        return scaled, ((0 if bias is None else bias) - mean) * inverse * gain + offset


def _weight_and_bias(emit: Emit, module: Module) -> tuple[Any, Any]:
    weight, bias = module.each("weight bias")
    if "reference" in module.class_name:
        return _reference_weight(emit, module), bias
    if ".qat." not in module.class_name:
        return weight, bias
    if norm := module.get("bn"):
        weight, bias = _with_batch_norm(weight, bias, norm)
        emit.graphs.name(weight, join(module.path, "weight"))
        emit.graphs.name(bias, join(module.path, "bias"))
    return fake_quantize(emit, module["weight_fake_quant"], weight), bias


def _linear(emit: Emit, module: Module, x: Any) -> Value:
    return emit("linear", x, *_weight_and_bias(emit, module))


def _convolution(rank: int, emit: Emit, module: Module, x: Any) -> Value:
    stride, padding, dilation, groups, mode = module.each("stride padding dilation groups padding_mode")
    if mode != "zeros" and "reference" not in module.class_name:  # in torch, a reference module pads with zeros
        sides, padding = module["_reversed_padding_repeated_twice"], [0] * rank
        x = emit(f"{COPYING[mode]}_pad{rank}d", x, sides) if mode in COPYING else emit("pad", x, sides, mode)
    return emit(f"conv{rank}d", x, *_weight_and_bias(emit, module), stride, padding, dilation, groups)


def _transposed(rank: int, emit: Emit, module: Module, x: Any) -> Value:
    geometry = module.each("stride padding output_padding groups dilation")
    return emit(f"conv_transpose{rank}d", x, *_weight_and_bias(emit, module), *geometry)


def then_relu(forward: Forward) -> Forward:
    return lambda emit, module, x: emit("relu", forward(emit, module, x))


def _normalizing(name: str, emit: Emit, module: Module, x: Any) -> Value:
    """A norm without running statistics uses the statistics of its input."""
    tensors = module.each("weight bias running_mean running_var")
    return emit(name, x, *tensors, tensors[2] is None, 0.1, module["eps"], False)


def _instance_norm(rank: int, emit: Emit, module: Module, x: Any) -> Value:
    emit.require_rank(x, rank + 2, module)
    return _normalizing("instance_norm", emit, module, x)


def _local_response_norm(emit: Emit, module: Module, x: Any) -> Value:
    size, alpha, beta, k = module.each("size alpha beta k")
    squares = emit("reshape", emit("mul", x, x), [emit("size", x, 0), 1, emit("size", x, 1), -1])
    means = emit("avg_pool2d", emit("pad", squares, [0, 0, size // 2, (size - 1) // 2]), [size, 1], [1, 1])
    return emit("div", x, emit("pow", emit("add", emit("mul", emit("reshape_as", means, x), alpha), k), beta))


def _power_pool(rank: int, emit: Emit, module: Module, x: Any) -> Value:
    power, kernel, stride, ceil_mode = module.each("norm_type kernel_size stride ceil_mode")
    if math.isinf(power):
        raise Untranslatable(f"its pooling {module.path} has an infinite norm")
    means = FUNCTIONALS[f"avg_pool{rank}d"](emit, emit("pow", x, power), kernel, stride, 0, ceil_mode)
    return emit("pow", emit("mul", means, math.prod(per_axis(kernel, rank))), 1 / power)


def _windows(op: str, attributes: str) -> Forward:
    return lambda emit, module, x: emit(op, x, *(per_axis(each, 2) for each in module.each(attributes)))


def _upsample(emit: Emit, module: Module, x: Any) -> Any:
    options = module.each("size scale_factor mode align_corners")
    return FUNCTIONALS["interpolate"](emit, x, *options, module.get("recompute_scale_factor"))


def _gelu(emit: Emit, module: Module, x: Any) -> Value:
    return emit("gelu", x, approximate=module.get("approximate", "none"))


def _padding(mode: str) -> Forward:
    return lambda emit, module, x: emit("pad", x, module["padding"], mode, module.get("value"))


def _embedding(emit: Emit, module: Module, x: Any) -> Any:
    return FUNCTIONALS["embedding"](emit, x, module["weight"], max_norm=module["max_norm"])


FAKE_QUANTIZERS = ("FakeQuantize", "FusedMovingAvgObsFakeQuantize", "FixedQParamsFakeQuantize")
PADDINGS = {"Zero": "constant", "Constant": "constant", "Reflection": "reflect", "Replication": "replicate"}
PADDINGS["Circular"] = "circular"
COPYING = {"reflect": "reflection", "replicate": "replication"}  # unlike `pad`, `fold` knows these as exact
POOLING = "kernel_size stride padding"
# These also have a reference form and a QAT form.
WEIGHTED: dict[str, Forward] = {
    "Linear": _linear,
    **{f"Conv{rank}d": partial(_convolution, rank) for rank in RANKS},
    **{f"ConvTranspose{rank}d": partial(_transposed, rank) for rank in RANKS},
}
QAT: dict[str, Forward] = {
    **WEIGHTED,
    "LinearReLU": then_relu(_linear),
    "LinearBn1d": _linear,
    **{f"ConvBn{rank}d": partial(_convolution, rank) for rank in RANKS},
    **{f"Conv{norm}ReLU{rank}d": then_relu(partial(_convolution, rank)) for norm in ("", "Bn") for rank in RANKS},
}
FLOAT: dict[str, Forward] = {
    **WEIGHTED,
    **{name: _calling(name.lower()) for name in "ReLU Sigmoid Tanh SiLU SELU Mish Hardswish Hardsigmoid".split()},
    **dict.fromkeys("Identity Dropout Dropout1d Dropout2d Dropout3d".split(), identity),
    **dict.fromkeys(("AlphaDropout", "FeatureAlphaDropout"), identity),
    **dict.fromkeys(("Hardtanh", "ReLU6"), _calling("hardtanh", "min_val max_val")),
    **dict.fromkeys(("Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"), _upsample),
    **{f"{kind}Pad{rank}d": _padding(mode) for kind, mode in PADDINGS.items() for rank in RANKS},
    **{f"BatchNorm{rank}d": partial(_normalizing, "batch_norm") for rank in RANKS},
    **{f"InstanceNorm{rank}d": partial(_instance_norm, rank) for rank in RANKS},
    **{f"MaxPool{n}d": _calling(f"max_pool{n}d", f"{POOLING} dilation ceil_mode return_indices") for n in RANKS},
    **{
        f"AvgPool{n}d": _calling(f"avg_pool{n}d", f"{POOLING} ceil_mode count_include_pad divisor_override")
        for n in (2, 3)
    },
    **{f"AdaptiveAvgPool{n}d": _calling(f"adaptive_avg_pool{n}d", "output_size") for n in RANKS},
    **{f"AdaptiveMaxPool{n}d": _calling(f"adaptive_max_pool{n}d", "output_size return_indices") for n in RANKS},
    **{name: partial(float_recurrent, name.lower()) for name in ("LSTM", "GRU", "RNN")},
    **{f"{name}Cell": partial(float_cell, name.lower()) for name in ("LSTM", "GRU", "RNN")},
    **{f"LPPool{rank}d": partial(_power_pool, rank) for rank in RANKS},
    **{name: _calling(name.lower(), "lambd") for name in ("Hardshrink", "Softshrink")},
    "SyncBatchNorm": partial(_normalizing, "batch_norm"),
    "LocalResponseNorm": _local_response_norm,
    "RReLU": lambda emit, module, x: aten("leaky_relu", emit, x, sum(module.each("lower upper")) / 2),
    "Softsign": lambda emit, module, x: emit("div", x, emit("add", emit("abs", x), 1)),
    "Tanhshrink": lambda emit, module, x: emit("sub", x, emit("tanh", x)),
    "Softmin": lambda emit, module, x: FUNCTIONALS["softmax"](emit, emit("neg", x), module["dim"]),
    "Softmax2d": lambda emit, module, x: emit("softmax", x, -3),
    "Unfold": _windows("im2col", "kernel_size dilation padding stride"),
    "Fold": _windows("col2im", "output_size kernel_size dilation padding stride"),
    "AvgPool1d": _calling("avg_pool1d", f"{POOLING} ceil_mode count_include_pad"),
    "LeakyReLU": _calling("leaky_relu", "negative_slope"),
    "ELU": _calling("elu", "alpha"),
    "CELU": _calling("celu", "alpha"),
    "PReLU": _calling("prelu", "weight"),
    "GELU": _gelu,
    "GLU": _calling("glu", "dim"),
    "Softplus": _calling("softplus", "beta threshold"),
    "Threshold": _calling("threshold", "threshold value"),
    "LogSigmoid": _calling("log_sigmoid"),
    "Softmax": _calling("softmax", "dim"),
    "LogSoftmax": _calling("log_softmax", "dim"),
    "LayerNorm": _calling("layer_norm", "normalized_shape weight bias eps"),
    "GroupNorm": _calling("group_norm", "num_groups weight bias eps"),
    "RMSNorm": _calling("rms_norm", "normalized_shape weight eps"),
    "Flatten": _calling("flatten", "start_dim end_dim"),
    "Unflatten": _calling("unflatten", "dim unflattened_size"),
    "PixelShuffle": _calling("pixel_shuffle", "upscale_factor"),
    "PixelUnshuffle": _calling("pixel_unshuffle", "downscale_factor"),
    "ChannelShuffle": _calling("channel_shuffle", "groups"),
    "Embedding": _embedding,
    "MultiheadAttention": attention,
}
