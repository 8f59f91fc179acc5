"""The nodes that each of torch's quantized operators must become, stated independently of the runtime's adapters."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor

from qconvert.model import Convolution, Layer
from qconvert.model.catalog import RANKS
from qconvert.runtime.operators.pooling import GivenSizes
from qconvert.script.values import leaves
from qconvert.tensors import QTensor, is_tensor
from qconvert.verify.oracles import ORACLES


@dataclass
class Expected:
    """An expected node, with the arguments to check. Any one of `operators` is accepted."""

    operators: list[str]
    arguments: dict[str, Any]


def node(operators: str, /, **arguments: Any) -> Expected:
    return Expected(operators.split(" or "), arguments)


def output(scale: float | None, zero_point: int | None) -> dict[str, Any]:
    return {"scale": scale, "zero_point": zero_point}


# Each rule takes the torch operator's arguments, and returns the expected nodes in order.
Rule = Callable[..., list[Expected]]
RELU, FLOAT_RELU = node("clamp", low=0, high=None), node("aten::relu")


def _op(layer: Layer, suffix: str = "") -> str:
    return ("conv" if isinstance(layer, Convolution) else "linear") + suffix


def _static(relu: bool, x: QTensor, layer: Layer, scale: float, zero_point: int) -> list[Expected]:
    return [node(_op(layer), x=x, layer=layer, relu=relu, **output(scale, zero_point))]


def _dynamic(after: list[Expected], x: Tensor, layer: Layer, reduce_range: bool = False) -> list[Expected]:
    return [node(_op(layer, "_dynamic"), x=x, layer=layer, reduce_range=reduce_range), *after]


def _dynamic_convolution(x: Tensor, layer: Layer, reduce_range: bool = False) -> list[Expected]:
    return _dynamic([node("fake_quantize_dynamic", x=x, reduce_range=reduce_range)], x, layer, reduce_range)


def _fused(between: list[Expected], x: QTensor, layer: Layer, scale: float, zero_point: int, *_: Any) -> list[Expected]:
    return [node(_op(layer, "_to_float"), x=x, layer=layer), *between, node("quantize", **output(scale, zero_point))]


def _convolution_add(after: list[Expected], x: QTensor, other: QTensor, *rest: Any) -> list[Expected]:
    return _fused([node("dequantize", x=other), node("aten::add"), *after], x, *rest)


def _quantize_then_linear(
    after: list[Expected], x: Tensor, scale: float, zero_point: int, layer: Layer
) -> list[Expected]:
    return [node("quantize", x=x, **output(scale, zero_point)), node(_op(layer, "_to_float"), layer=layer), *after]


def _binary(name: str, relu: bool, a: Any, b: Any, *rest: Any) -> list[Expected]:
    if isinstance(a, QTensor) and isinstance(b, QTensor):
        qparams = rest[0].qparams[:2] if len(rest) == 1 else rest
        return [node(name, a=a, b=b, relu=relu, **output(*qparams))]
    return [node("activation", x=a if isinstance(a, QTensor) else b, function=name), *[RELU] * relu]


def _cat(relu: bool, tensors: list[QTensor], dim: int, scale: Any = None, zero_point: Any = None) -> list[Expected]:
    qparams = scale.qparams[:2] if isinstance(scale, QTensor) else (scale, zero_point)  # a tensor here is `out`
    given = {name: value for name, value in output(*qparams).items() if value is not None}
    return [node("cat", tensors=tensors, dim=dim, relu=relu, **given)]


def _activation(function: str, x: QTensor, *parameters: Any, **qparams: Any) -> list[Expected]:
    return [node("activation", x=x, function=function, parameters=parameters, **qparams)]


def _elu(
    x: QTensor, scale: float, zero_point: int, alpha: float = 1, gain: float = 1, input_gain: float = 1
) -> list[Expected]:
    return _activation("elu", x, alpha, gain, input_gain, **output(scale, zero_point))


def _clamp(x: QTensor, min: float | None = None, max: float | None = None) -> list[Expected]:
    return [node("clamp", x=x, low=min, high=max)]


def _prelu(x: QTensor, weight: QTensor, *qparams: Any) -> list[Expected]:
    """Torch scales positive inputs by 1.0 quantized with the weight's qparams. If that is 0, they become 0."""
    drops_positives = round(1 / weight.scale) == 0 or weight.zero_point == weight.qparams.bounds[1]
    return [
        *[node("clamp", low=None, high=0)] * drops_positives,
        node("prelu", **(output(*qparams) if qparams else {})),
    ]


def _max_pool(
    x: QTensor,
    kernel_size: GivenSizes,
    stride: GivenSizes | None = None,
    padding: GivenSizes = 0,
    dilation: GivenSizes = 1,
    ceil_mode: bool = False,
) -> list[Expected]:
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding, "dilation": dilation}
    return [node("max_pool", x=x, ceil_mode=ceil_mode, **window)]


def _avg_pool(
    x: QTensor,
    kernel_size: GivenSizes,
    stride: GivenSizes | None = None,
    padding: GivenSizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Expected]:
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding, "ceil_mode": ceil_mode}
    return [node("avg_pool", x=x, count_include_pad=count_include_pad, divisor=divisor_override, **window)]


def _bilinear(x: QTensor, size: Any, align_corners: bool, *_: Any) -> list[Expected]:
    return [node("bilinear or aten::clone", align_corners=align_corners)]  # a copy, if the size stays


def _interpolate(
    x: QTensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None, *_: Any
) -> list[Expected]:
    """Torch refuses a quantized tensor in the other modes, such as bicubic."""
    nodes = {"area": [node("adaptive_avg_pool")], "bilinear": _bilinear(x, size, bool(align_corners))}
    return nodes.get(mode, [] if "nearest" in mode else [node("dequantize", x=x)])


def _recurrent(kind: str, x: Tensor, *args: Any) -> list[Expected]:
    _state, cells, _biased, _depth, _dropout, _train, bidirectional, *_ = (
        args if isinstance(args[2], bool) else args[1:]
    )
    nodes = []
    for index, cell in enumerate(cells):
        flags = {"kind": kind, "reduce_range": cell.reduce_range, "reverse": bidirectional and index % 2 == 1}
        nodes += [node("linear_dynamic", layer=cell.ih, reduce_range=cell.reduce_range)]
        nodes += [node("rnn_layer", hidden_layer=cell.hh, **flags)]
    return nodes


def _cell(kind: str, x: Tensor, state: Any, input_layer: Layer, hidden_layer: Layer, *_: Any) -> list[Expected]:
    products = _dynamic([], x, input_layer, True) + _dynamic([], next(leaves(state)), hidden_layer, True)
    return [*products, node("gates", kind=kind)]


def _bag(
    bits: int | None, table: Any, indices: Tensor, *rest: Any, include_last_offset: bool = False
) -> list[Expected]:
    return [node("embedding_bag", bits=bits, include_last_offset=rest[6] if len(rest) > 6 else include_last_offset)]


def _roi_align_on_integers(x: Tensor, rois: Tensor, *rest: Any) -> list[Expected]:
    operands = QTensor(x, *rest[:2]), QTensor(rois, *rest[2:4])
    return _same_arguments("roi_align")(*operands, *rest[4:])


def _same_arguments(op: str, *after: Expected) -> Rule:
    """A rule for a node that takes torch's arguments unchanged. They have the names that its oracle gives them."""
    _context, *names = signature(ORACLES[op]).parameters
    return lambda *args: [node(op, **dict(zip(names, args, strict=False))), *after]


def _always(*nodes: Expected) -> Rule:
    return lambda *_: list(nodes)


WITH_IN_PLACE_VARIANT: dict[str, Rule] = {
    "relu": lambda x: _clamp(x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "leaky_relu": lambda x, negative_slope=0.01: _activation("leaky_relu", x, negative_slope),
    "gelu": lambda x, approximate="none": _activation("gelu", x, approximate),
    **{name: partial(_activation, name) for name in ("hardsigmoid", "sigmoid", "tanh", "threshold")},
}


def _with_relu_variant(relu: bool) -> dict[str, Rule]:
    """The rules of the operators that exist both with and without a fused ReLU."""
    suffix, float_relu = "_relu" * relu, [FLOAT_RELU] * relu
    return {
        **{f"quantized::conv{rank}d{suffix}": partial(_static, relu) for rank in RANKS},
        f"quantized::conv2d_add{suffix}": partial(_convolution_add, float_relu),
        **{f"{name}{suffix}": partial(_static, relu) for name in ("quantized::linear", "sparse::qlinear")},
        **{f"quantized::linear{suffix}_dynamic{half}": partial(_dynamic, float_relu) for half in ("", "_fp16")},
        f"sparse::qlinear{suffix}_dynamic": partial(_dynamic, float_relu),
        f"quantized::linear_with_input_q_dq_qweight_dq{suffix}_output_fp32": partial(_quantize_then_linear, float_relu),
        **{
            f"quantized::{name}{scalar}{suffix}{out}": partial(_binary, name, relu)
            for name in ("add", "mul")
            for scalar in ("", "_scalar")
            for out in ("", "_out")
        },
        **{f"quantized::cat{suffix}{out}": partial(_cat, relu) for out in ("", "_out")},
        **{
            f"quantized::batch_norm{rank}{suffix}": _same_arguments("batch_norm", *[RELU] * relu)
            for rank in ("", "1d", "2d", "3d")
        },
    }


RULES: dict[str, Rule] = {
    **_with_relu_variant(False),
    **_with_relu_variant(True),
    **{f"aten::{name}{in_place}": rule for name, rule in WITH_IN_PLACE_VARIANT.items() for in_place in ("", "_")},
    # Convolutions and linear layers
    **{f"quantized::conv_transpose{rank}d": partial(_static, False) for rank in RANKS},
    **{f"quantized::conv{kind}{rank}d_dynamic": _dynamic_convolution for kind in ("", "_transpose") for rank in RANKS},
    "quantized::linear_leaky_relu": partial(_fused, [node("aten::leaky_relu")]),
    "quantized::linear_tanh": partial(_fused, [node("aten::tanh")]),
    "quantized::linear_dynamic_fp16_unpacked_weight": _always(node("aten::linear")),
    # Recurrent layers and embeddings
    **{f"aten::quantized_{kind}": partial(_recurrent, kind) for kind in ("lstm", "gru")},
    **{
        f"quantized::quantized_{kind}_cell_dynamic": partial(_cell, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
    **{f"quantized::embedding_{rate}": _same_arguments("embedding") for rate in ("byte", "4bit")},
    **{f"quantized::embedding_bag_{rate}": partial(_bag, None) for rate in ("byte", "4bit")},
    **{
        f"quantized::embedding_bag_{rate}_{name}": rule
        for rate, bits in (("byte", 8), ("4bit", 4), ("2bit", 2))
        for name, rule in (
            ("rowwise_offsets", partial(_bag, bits)),
            ("unpack", _always(node("embedding_fused", bits=bits))),
            ("prepack", _always(node("embedding_prepack", bits=bits))),
        )
    },
    # Conversions
    "aten::quantize_per_tensor": lambda x, scale, zero_point, dtype: (
        [node("quantize", x=x, **output(scale, zero_point))] if is_tensor(x) else [node("quantize", x=y) for y in x]
    ),
    "aten::quantize_per_tensor_dynamic": lambda x, dtype, reduce_range: [
        node("choose_qparams", x=x, reduce_range=reduce_range),
        node("quantize", x=x),
    ],
    "aten::quantize_per_channel": lambda *args: _same_arguments("quantize_per_channel")(*args[:4]),
    "aten::dequantize": lambda x: [node("dequantize", x=each) for each in leaves(x) if isinstance(each, QTensor)],
    "aten::_choose_qparams_per_tensor": _same_arguments("choose_qparams"),
    # Activations
    "quantized::clamp": _clamp,
    "quantized::relu6": lambda x, inplace=False: _clamp(x, 0, 6),
    "quantized::threshold": partial(_activation, "threshold"),
    "quantized::elu": _elu,
    "quantized::celu": lambda x, scale, zero_point, alpha=1: _elu(x, scale, zero_point, alpha, 1, 1 / alpha),
    "quantized::hardswish": lambda x, *qparams: _activation("hardswish", x, **output(*qparams)),
    "quantized::sigmoid": lambda x, *qparams: _activation("sigmoid", x, **output(*qparams)),
    "quantized::leaky_relu": lambda x, slope, inplace, *qparams: _activation(
        "leaky_relu", x, slope, **output(*qparams)
    ),
    **dict.fromkeys(["quantized::prelu", "aten::prelu", "aten::_prelu_kernel"], _prelu),
    # Products, concatenations and norms
    **dict.fromkeys(
        ["aten::cat", "aten::concat", "aten::concatenate"],
        lambda tensors, dim=0: [node("cat or unequal_cat", tensors=tensors, dim=dim, relu=False)],
    ),
    "aten::stack": lambda tensors, dim=0: [node("cat or unequal_cat", dim=dim, relu=False)],
    "aten::hstack": lambda tensors: [node("cat or unequal_cat", dim=int(len(tensors[0].shape) > 1), relu=False)],
    "aten::vstack": _always(node("cat or unequal_cat", dim=0, relu=False)),
    "aten::dstack": _always(node("cat or unequal_cat", dim=2, relu=False)),
    "aten::quantized_batch_norm": _same_arguments("batch_norm"),
    "quantized::instance_norm": lambda x, *rest: _same_arguments("group_norm")(x, x.shape[1], *rest),
    # Pooling and resampling
    **{f"{space}max_pool{rank}d": _max_pool for space in ("aten::", "aten::quantized_") for rank in RANKS},
    **{f"quantized::max_pool{rank}d": _max_pool for rank in (1, 2)},
    **{f"aten::avg_pool{rank}d": _avg_pool for rank in RANKS},
    **dict.fromkeys(
        [f"aten::{name}_avg_pool{rank}d" for name in ("adaptive", "_adaptive") for rank in RANKS],
        lambda x, output_size: [node("adaptive_avg_pool", x=x, size=output_size)],
    ),
    "aten::mean": lambda x, dim=None, keepdim=False: [
        node("mean", x=x, keepdim=keepdim, dims=range(len(x.shape)) if dim in (None, [], ()) else dim)
    ],
    "aten::std": lambda x, *_: [node("std", x=x)],
    "aten::upsample_bilinear2d": _bilinear,
    "aten::__upsample_bilinear": lambda x, *_: _bilinear(x, None, True),
    **dict.fromkeys(["aten::__interpolate", "aten::__upsample"], _interpolate),
    **dict.fromkeys(["aten::grid_sampler", "aten::grid_sampler_2d"], _same_arguments("grid_sample")),
    # Detection
    **dict.fromkeys(["torchvision::nms", "torchvision::qnms"], _same_arguments("nms")),
    "torchvision::roi_align": _same_arguments("roi_align"),
    "torchvision::qroi_align": _roi_align_on_integers,
}


def rule_of(name: str) -> Rule | None:
    """`quantized::NAME` and `qconvert::NAME` need no rule if they are the operator NAME with the same arguments."""
    op = name.removeprefix("quantized::").removeprefix("qconvert::")
    return RULES.get(name) or (_same_arguments(op) if op in ORACLES else None)


# The operators in a name such as `quantized::conv2d_add_relu`.
FLOAT_PARTS = re.compile(
    r"(conv(?:_transpose)?\dd|q?linear|batch_norm|.+?)(?:(?<=norm)\dd|_scalar)?(?:_(add))?(?:_(leaky_relu|relu|tanh))?"
)


def on_floats(name: str) -> list[str] | None:
    """The operators that stand for a quantized one which is given floats. None if it takes floats anyway."""
    space, _, short = name.partition("::")
    if space == "aten" or "dynamic" in short:
        return None
    if short in ("leaky_relu", "instance_norm"):
        return ["aten::group_norm" if short == "instance_norm" else "aten::leaky_relu"]
    first, *after = filter(None, FLOAT_PARTS.fullmatch(short).groups())  # type: ignore[union-attr]
    layer = "conv_dynamic" if first.startswith("conv") else "linear_dynamic" if first.endswith("linear") else None
    return [layer or f"aten::{first}", *(f"aten::{each}" for each in after)]
