"""Checks that each of torch's quantized operators becomes the right nodes, with the right arguments.

An oracle sees only the node, so it would pass a correct `mul` where the program asked for `add`. This module states
the nodes for each torch operator a second time, independently of the runtime's adapters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.model import Convolution, Layer, catalog
from qconvert.runtime.operators import QUANTIZED_ONLY, TORCHVISION
from qconvert.runtime.operators.prim_ops import DROPOUTS
from qconvert.runtime.tensors import QTensor, data_of, is_tensor, tensors_in
from qconvert.script.values import leaves
from qconvert.verify.oracles import NO_QUANTIZED_ARITHMETIC, ORACLES


class ExecutedNode(NamedTuple):
    """A node with the arguments that it was given, and its result."""

    op: str
    args: dict[str, Any]
    result: Any


@dataclass
class Expected:
    """An expected node, with the arguments to check. Any one of `operators` is accepted."""

    operators: list[str]
    arguments: dict[str, Any]


def node(operators: str, /, **arguments: Any) -> Expected:
    return Expected(operators.split(" or "), arguments)


def output(scale: Any, zero_point: Any) -> dict[str, Any]:
    return {"scale": scale, "zero_point": zero_point}


# Each rule takes the torch operator's arguments, and returns the expected nodes in order.
Rule = Callable[..., list[Expected]]
RELU, FLOAT_RELU = node("clamp", low=0, high=None), node("aten::relu")
FUSED_FLOAT_OPERATORS = ("aten::add", "aten::leaky_relu", "aten::linear", "aten::relu", "aten::tanh")


def _op(layer: Any, suffix: str = "") -> str:
    return ("conv" if isinstance(layer, Convolution) else "linear") + suffix


def _static(relu: bool, x: Any, layer: Any, scale: Any, zero_point: Any) -> list[Expected]:
    return [node(_op(layer), x=x, layer=layer, relu=relu, **output(scale, zero_point))]


def _dynamic(after: list[Expected], x: Any, layer: Any, reduce_range: bool = False) -> list[Expected]:
    return [node(_op(layer, "_dynamic"), x=x, layer=layer, reduce_range=reduce_range), *after]


def _dynamic_convolution(x: Any, layer: Any, reduce_range: bool = False) -> list[Expected]:
    return _dynamic([node("fake_quantize_dynamic", x=x, reduce_range=reduce_range)], x, layer, reduce_range)


def _fused(between: list[Expected], x: Any, layer: Any, scale: Any, zero_point: Any, *_: Any) -> list[Expected]:
    return [node(_op(layer, "_to_float"), x=x, layer=layer), *between, node("quantize", **output(scale, zero_point))]


def _convolution_add(after: list[Expected], x: Any, other: Any, *rest: Any) -> list[Expected]:
    return _fused([node("dequantize", x=other), node("aten::add"), *after], x, *rest)


def _quantize_then_linear(after: list[Expected], x: Any, scale: Any, zero_point: Any, layer: Any) -> list[Expected]:
    return [node("quantize", x=x, **output(scale, zero_point)), node(_op(layer, "_to_float"), layer=layer), *after]


def _binary(name: str, relu: bool, a: Any, b: Any, *rest: Any) -> list[Expected]:
    if isinstance(a, QTensor) and isinstance(b, QTensor):
        qparams = rest[0].qparams[:2] if len(rest) == 1 else rest
        return [node(name, a=a, b=b, relu=relu, **output(*qparams))]
    return [node("activation", x=a if isinstance(a, QTensor) else b, function=name), *[RELU] * relu]


def _cat(relu: bool, tensors: Any, dim: int, scale: Any = None, zero_point: Any = None) -> list[Expected]:
    qparams = scale.qparams[:2] if isinstance(scale, QTensor) else (scale, zero_point)  # the former is `out`
    given = {name: value for name, value in output(*qparams).items() if value is not None}
    return [node("cat", tensors=tensors, dim=dim, relu=relu, **given)]


def _activation(function: str, x: Any, *parameters: Any, **qparams: Any) -> list[Expected]:
    return [node("activation", x=x, function=function, parameters=parameters, **qparams)]


def _elu(x: Any, scale: Any, zero_point: Any, alpha: Any = 1, gain: Any = 1, input_gain: Any = 1) -> list[Expected]:
    return _activation("elu", x, alpha, gain, input_gain, **output(scale, zero_point))


def _clamp(x: Any, min: Any = None, max: Any = None) -> list[Expected]:
    return [node("clamp", x=x, low=min, high=max)]


def _prelu(x: Any, weight: Any, *qparams: Any) -> list[Expected]:
    """Torch scales positive inputs by 1.0 quantized with the weight's qparams. If that is 0, they become 0."""
    drops_positives = round(1 / weight.scale) == 0 or weight.zero_point == weight.qparams.bounds[1]
    return [
        *[node("clamp", low=None, high=0)] * drops_positives,
        node("prelu", **(output(*qparams) if qparams else {})),
    ]


def _max_pool(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Expected]:
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding, "dilation": dilation}
    return [node("max_pool", x=x, ceil_mode=ceil_mode, **window)]


def _avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> list[Expected]:
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding, "ceil_mode": ceil_mode}
    return [node("avg_pool", x=x, count_include_pad=count_include_pad, divisor=divisor_override, **window)]


def _bilinear(x: Any, size: Any, align_corners: bool, *_: Any) -> list[Expected]:
    return [node("bilinear or aten::clone", align_corners=align_corners)]  # a copy, if the size stays


def _interpolate(
    x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None, *_: Any
) -> list[Expected]:
    nodes = {"area": [node("adaptive_avg_pool")], "bilinear": _bilinear(x, size, bool(align_corners))}
    return nodes.get(mode, [])


def _recurrent(kind: str, x: Any, *args: Any) -> list[Expected]:
    _state, cells, _biased, _depth, _dropout, _train, bidirectional, *_ = (
        args if isinstance(args[2], bool) else args[1:]
    )
    nodes = []
    for index, cell in enumerate(cells):
        flags = {"kind": kind, "reduce_range": cell.reduce_range, "reverse": bidirectional and index % 2 == 1}
        nodes += [node("linear_dynamic", layer=cell.ih, reduce_range=cell.reduce_range)]
        nodes += [node("rnn_layer", hidden_layer=cell.hh, **flags)]
    return nodes


def _cell(kind: str, x: Any, state: Any, input_layer: Any, hidden_layer: Any, *_: Any) -> list[Expected]:
    products = _dynamic([], x, input_layer, True) + _dynamic([], next(leaves(state)), hidden_layer, True)
    return [*products, node("gates", kind=kind)]


def _bag(bits: int | None, table: Any, indices: Any, *rest: Any, include_last_offset: bool = False) -> list[Expected]:
    return [node("embedding_bag", bits=bits, include_last_offset=rest[6] if len(rest) > 6 else include_last_offset)]


def _roi_align_on_integers(x: Any, rois: Any, *rest: Any) -> list[Expected]:
    operands = QTensor(x, *rest[:2]), QTensor(rois, *rest[2:4])
    return _same_arguments("roi_align", f"x rois {ROI_ALIGN}")(*operands, *rest[4:])


def _same_arguments(name: str, parameters: str, *after: Expected) -> Rule:
    """A rule for a node that takes torch's arguments unchanged. A parameter named `_` is not checked."""

    def rule(*args: Any) -> list[Expected]:
        given = {key: value for key, value in zip(parameters.split(), args, strict=False) if key != "_"}
        return [node(name, **given), *after]

    return rule


def _always(*nodes: Expected) -> Rule:
    return lambda *_: list(nodes)


RANKS = (1, 2, 3)
BATCH_NORM = "x weight bias mean variance eps scale zero_point"
GROUP_NORM = "x groups weight bias eps scale zero_point"
ROI_ALIGN = "spatial_scale height width sampling_ratio aligned"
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
# In a name, `{relu}` stands for `_relu` if `relu` is true, and else for nothing.
WITH_RELU_VARIANT: dict[str, Callable[[bool], Rule]] = {
    **{f"quantized::conv{rank}d{{relu}}": lambda relu: partial(_static, relu) for rank in RANKS},
    "quantized::conv2d_add{relu}": lambda relu: partial(_convolution_add, [FLOAT_RELU] * relu),
    "quantized::linear{relu}": lambda relu: partial(_static, relu),
    "sparse::qlinear{relu}": lambda relu: partial(_static, relu),
    **dict.fromkeys(
        ["quantized::linear{relu}_dynamic", "quantized::linear{relu}_dynamic_fp16", "sparse::qlinear{relu}_dynamic"],
        lambda relu: partial(_dynamic, [FLOAT_RELU] * relu),
    ),
    "quantized::linear_with_input_q_dq_qweight_dq{relu}_output_fp32": lambda relu: partial(
        _quantize_then_linear, [FLOAT_RELU] * relu
    ),
    **{
        f"quantized::{name}{scalar}{{relu}}{out}": partial(partial, _binary, name)
        for name in ("add", "mul")
        for scalar in ("", "_scalar")
        for out in ("", "_out")
    },
    **{f"quantized::cat{{relu}}{out}": lambda relu: partial(_cat, relu) for out in ("", "_out")},
    **dict.fromkeys(
        [f"quantized::batch_norm{rank}{{relu}}" for rank in ("", "1d", "2d", "3d")],
        lambda relu: _same_arguments("batch_norm", BATCH_NORM, *[RELU] * relu),
    ),
}
RULES: dict[str, Rule] = {
    **{
        name.format(relu="_relu" * relu): rule(relu)
        for name, rule in WITH_RELU_VARIANT.items()
        for relu in (False, True)
    },
    **{f"aten::{name}{in_place}": rule for name, rule in WITH_IN_PLACE_VARIANT.items() for in_place in ("", "_")},
    # Convolutions and linear layers
    **{f"quantized::conv_transpose{rank}d": partial(_static, False) for rank in RANKS},
    **{f"quantized::conv{kind}{rank}d_dynamic": _dynamic_convolution for kind in ("", "_transpose") for rank in RANKS},
    "quantized::linear_leaky_relu": partial(_fused, [node("aten::leaky_relu")]),
    "quantized::linear_tanh": partial(_fused, [node("aten::tanh")]),
    "quantized::linear_dynamic_fp16_unpacked_weight": _always(node("aten::linear")),
    **{
        f"qconvert::{op}": _same_arguments(op, "x layer reduce_range")
        for op in "conv_to_float conv_dynamic conv_weight_only linear_to_float linear_weight_only".split()
    },
    # Recurrent layers and embeddings
    **{f"aten::quantized_{kind}": partial(_recurrent, kind) for kind in ("lstm", "gru")},
    **{
        f"quantized::quantized_{kind}_cell_dynamic": partial(_cell, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
    **{f"quantized::embedding_{rate}": _same_arguments("embedding", "layer indices") for rate in ("byte", "4bit")},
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
    "aten::quantize_per_channel": _same_arguments("quantize_per_channel", "x scale zero_point axis"),
    "aten::dequantize": lambda x: [node("dequantize", x=each) for each in leaves(x) if isinstance(each, QTensor)],
    "aten::_choose_qparams_per_tensor": _same_arguments("choose_qparams", "x reduce_range"),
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
    "aten::quantized_batch_norm": _same_arguments("batch_norm", BATCH_NORM),
    "quantized::instance_norm": lambda x, *rest: _same_arguments("group_norm", GROUP_NORM)(x, x.shape[1], *rest),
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
    "aten::std": _same_arguments("std", "x"),
    "aten::upsample_bilinear2d": _bilinear,
    "aten::__upsample_bilinear": lambda x, *_: _bilinear(x, None, True),
    **dict.fromkeys(["aten::__interpolate", "aten::__upsample"], _interpolate),
    **dict.fromkeys(
        ["aten::grid_sampler", "aten::grid_sampler_2d"],
        _same_arguments("grid_sample", "x grid mode padding align_corners"),
    ),
    # Detection
    **dict.fromkeys(["torchvision::nms", "torchvision::qnms"], _same_arguments("nms", "boxes scores iou_threshold")),
    "torchvision::roi_align": _same_arguments("roi_align", f"x rois {ROI_ALIGN}"),
    "torchvision::qroi_align": _roi_align_on_integers,
}
# Operators without a rule, each with another operator that the runtime may run in its place.
EQUIVALENTS = {
    "aten::copy_": "assign",
    "aten::pad": "aten::constant_pad_nd",
    "aten::zero_": "aten::fill_",
    **{f"aten::{name}": f"aten::{name}_" for name in ("index_put", "masked_fill")},
    **{f"aten::{name}_as": f"aten::{name}" for name in ("expand", "reshape")},
    **{
        f"aten::{pattern.format(name)}": "aten::full"
        for pattern in ("new_{}", "{}_like")
        for name in ("full", "ones", "zeros")
    },
    **{name: "aten::clone" for name in catalog.FLOAT if "upsample_nearest" in name},  # if the size stays
}
MAY_RUN_NOTHING = {"aten::equal", "aten::type_as", *DROPOUTS}


def is_quantized(name: str, args: Any) -> bool:
    """Whether this call of a torch operator works on quantized tensors or layers, or is computed by our own code."""
    return name in QUANTIZED_ONLY or name in TORCHVISION or any(isinstance(leaf, QTensor) for leaf in leaves(args))


def fault(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], executed: Sequence[ExecutedNode], result: Any
) -> str | None:
    """What is wrong, if anything, with the nodes that the runtime ran for this torch operator, or with its result."""
    arithmetic = list(filter(_is_arithmetic, executed))
    rule = rule_of(name)
    if rule is None:
        return _movement_fault(name, executed)
    expected = rule(*args, **{key: value for key, value in kwargs.items() if key in signature(rule).parameters})
    if not arithmetic and len(expected) == 1:
        arithmetic = [each for each in executed if each.op in expected[0].operators]
    ran = [each.op for each in arithmetic]
    if len(ran) != len(expected) or any(one not in two.operators for one, two in zip(ran, expected, strict=True)):
        wanted = ", ".join(each.operators[0] for each in expected)
        return f"it ran {', '.join(ran) or 'nothing'}, and should run {wanted or 'nothing'}"
    for each, wanted_node in zip(arithmetic, expected, strict=True):
        given = each.args
        for key, value in wanted_node.arguments.items():
            if (key in given or len(wanted_node.operators) == 1) and not _is_same(given[key], value):
                return f"it ran {each.op} with the wrong {key}{_shown(given[key], value)}"
    return None if _returns(name, arithmetic, result) else "it does not return what its last step computed"


def rule_of(name: str) -> Rule | None:
    """`quantized::NAME` needs no rule if it is the operator NAME, with the arguments that its oracle takes."""
    op = name.removeprefix("quantized::")
    if name in RULES or op not in ORACLES:
        return RULES.get(name)
    return _same_arguments(op, " ".join(list(signature(ORACLES[op]).parameters)[1:]))


def _movement_fault(name: str, executed: Sequence[ExecutedNode]) -> str | None:
    """An operator without a rule only moves or compares values, so the same ATen operator must run on plain tensors."""
    ran = [each.op for each in executed]
    extra = [each.op for each in executed if _is_arithmetic(each)]
    if extra := [each for each in extra if each not in ("quantize", "dequantize")]:
        return f"it ran {', '.join(extra)}, and should do no arithmetic"
    if name in catalog.FLOAT - MAY_RUN_NOTHING and name not in ran and EQUIVALENTS.get(name) not in ran:
        return f"it did not run {EQUIVALENTS.get(name, name)} on the tensor's values"
    return None


def _is_arithmetic(each: ExecutedNode) -> bool:
    return each.op in FUSED_FLOAT_OPERATORS if "::" in each.op else each.op not in NO_QUANTIZED_ARITHMETIC


def _is_same(given: Any, wanted: Any) -> bool:
    """Tensors and layers are compared by identity. A number may be wanted as a tensor, or once for all axes."""
    if isinstance(given, QTensor) and isinstance(wanted, QTensor) and given is not wanted:
        return given.data is wanted.data and given.qparams == wanted.qparams
    if is_tensor(given) or isinstance(given, Layer):
        return given is wanted
    if isinstance(given, list | tuple):
        items = list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]
        items *= len(given) if len(items) == 1 and isinstance(given, list) else 1
        return len(given) == len(items) and all(map(_is_same, given, items))
    wanted = wanted.dequantize() if isinstance(wanted, QTensor) else wanted
    return bool(given == (wanted.item() if isinstance(wanted, Tensor) else wanted))


def _shown(given: Any, wanted: Any) -> str:
    is_plain = not any(is_tensor(leaf) or isinstance(leaf, Layer) for leaf in leaves((given, wanted)))
    return f": {given} for {wanted}" if is_plain else ""


def _returns(name: str, arithmetic: Sequence[ExecutedNode], result: Any) -> bool:
    """Whether `result` is the last node's. For an RNN it is the last layer's outputs, then all the final states."""
    if layers := [each for each in arithmetic if each.op == "rnn_layer"]:
        directions = 1 + layers[-1].args["reverse"]
        outputs = torch.cat([each.result[0] for each in layers[-directions:]], -1)
        states = [torch.stack(parts) for parts in zip(*(each.result[1] for each in layers), strict=True)]
        layouts = [outputs, outputs.transpose(0, 1)]  # the latter with `batch_first`
        return any(_are_equal(result, [each, *states]) for each in layouts)
    if not arithmetic or arithmetic[-1].op in ("bilinear", "aten::clone"):  # the result may be cropped afterwards
        return True
    if name == "torchvision::qroi_align":
        return result is arithmetic[-1].result.data
    return _are_equal(tensors_in(result)[-1:], tensors_in(arithmetic[-1].result)[-1:])


def _are_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    def is_equal(a: Any, b: Any) -> bool:
        if a is b or isinstance(a, QTensor) != isinstance(b, QTensor) or a.shape != b.shape:
            return a is b
        has_same_qparams = not isinstance(a, QTensor) or a.qparams == b.qparams
        return has_same_qparams and torch.allclose(data_of(a), data_of(b), rtol=0, atol=0, equal_nan=True)

    return len(ours) == len(theirs) and all(map(is_equal, ours, theirs))
