"""The operators that run in int8 where they stand between a dequantize and a quantize.

XNNPACK takes only some ratios of scales. Outside those, an operator runs in float.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qconvert.export.litert import pooling, weighted
from qconvert.export.litert.elementwise import broadcast, dequantized, quantized
from qconvert.export.litert.graph import Element, LiteGraph, LiteValue
from qconvert.export.litert.movement import concatenate, non_empty
from qconvert.export.litert.reductions import reduce
from qconvert.export.litert.rules import NoInt8, Result, Weight

Rule = Callable[..., LiteValue]
NO_OPERATOR = "LiteRT has no int8 operator like torch's"


def _check_ratio(ratio: float, lowest: float, highest: float) -> None:
    if not lowest * 1.001 < ratio < highest / 1.001:
        raise NoInt8("the scales are too far apart")


def _add(graph: LiteGraph, target: Element, result: Result, a: LiteValue, b: LiteValue | float) -> LiteValue:
    if not isinstance(b, LiteValue):
        raise NoInt8(NO_OPERATOR)
    for each in a, b:
        _check_ratio(each.element.scale / target.scale, 2**-10, 2**8)
    return broadcast(graph, "ADD", [a, b], target)


def _mul(graph: LiteGraph, target: Element, result: Result, a: LiteValue, b: LiteValue | float) -> LiteValue:
    if not isinstance(b, LiteValue):
        raise NoInt8(NO_OPERATOR)
    _check_ratio(a.element.scale * b.element.scale / target.scale, 2**-16, 2**8)
    return broadcast(graph, "MUL", [a, b], target)


def _cat(graph: LiteGraph, target: Element, result: Result, tensors: list[LiteValue], dim: int = 0) -> LiteValue:
    """The inputs of CONCATENATION must have the scale and zero point of its output."""
    parts = [x if x.element == target else quantized(graph, dequantized(graph, x), target) for x in non_empty(tensors)]
    return concatenate(graph, parts, dim % len(result.shape))


def _mean(graph: LiteGraph, result: Result, x: LiteValue, *axes: Any) -> LiteValue:
    return reduce(graph, "MEAN", x, *axes)


def _keeping_qparams(
    rule: Rule, graph: LiteGraph, target: Element, result: Result, x: LiteValue, *args: Any
) -> LiteValue:
    if x.element != target:
        raise NoInt8(NO_OPERATOR)
    return rule(graph, result, x, *args)


def _with_fixed_range(
    code: str, low: float, graph: LiteGraph, target: Element, result: Result, x: LiteValue
) -> LiteValue:
    """LiteRT demands the output scale and zero point that span `low` to 1. They are torch's too, by default."""
    lowest = (torch.iinfo(target.dtype).min - target.zero_point) * target.scale
    if (lowest, target.scale) != (low, (1 - low) / 256):
        raise NoInt8(NO_OPERATOR)
    return graph.like(x, code, element=target)


def _layer(
    layer: Rule, graph: LiteGraph, target: Element, result: Result, x: LiteValue, weight: Weight | LiteValue, *args: Any
) -> LiteValue:
    if not isinstance(weight, Weight) or weight.scale is None:
        raise NoInt8("the weight is not a constant in int8")
    return layer(graph, target, x, weight, *args)


RULES: dict[str, Rule] = {
    **{name: partial(_keeping_qparams, rule) for name, rule in (pooling.KEEPING_QPARAMS | {"mean": _mean}).items()},
    "add": _add,
    "cat": _cat,
    "convolution": partial(_layer, weighted.convolution),
    "linear": partial(_layer, weighted.linear),
    "mul": _mul,
    "sigmoid": partial(_with_fixed_range, "LOGISTIC", 0.0),
    "tanh": partial(_with_fixed_range, "TANH", -1.0),
}
