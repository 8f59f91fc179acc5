"""Element-wise operators, and conversions between types."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from qconvert.export.litert.graph import BOOL, BYTES, FLOAT, INT32, Element, LiteGraph, LiteValue, arranged, constant
from qconvert.export.litert.rules import NoOperator, Result, element_of

Operand = LiteValue | float
ACTIVATIONS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}
JUST_BELOW_ONE = 1 - 2**-21  # keeps a float32 quotient below the true one, whose product cannot overflow


def broadcast(graph: LiteGraph, code: str, operands: Sequence[Any], element: Element | None = None) -> LiteValue:
    """Adds an element-wise operator, in the largest operand's order of axes. A number gets the first one's type."""
    values = [each if isinstance(each, LiteValue) else constant(each, operands[0].element) for each in operands]
    shape = tuple(torch.broadcast_shapes(*(each.shape for each in values)))
    values = [graph.reshape(each, (1,) * (len(shape) - each.rank) + each.shape) for each in values]
    largest = max(values, key=lambda each: (each.tensor.data is None, math.prod(each.shape)))
    inputs = [graph.stored(each if each is largest else _shrunk(each, largest.shape), largest.order) for each in values]
    output = graph.add(code, inputs, arranged(shape, largest.order), element or values[0].element)
    return LiteValue.of(output, largest.order)


def _shrunk(x: LiteValue, other: Sequence[int]) -> LiteValue:
    """A constant is not stored along the axes where broadcasting against the shape `other` restores it."""
    if (data := x.constant) is None:
        return x
    for axis, size in enumerate(other):
        if size > 1 and bool((data == data.narrow(axis, 0, 1)).all()):
            data = data.narrow(axis, 0, 1)
    return constant(data, x.element, x.tensor.name)


def dequantized(graph: LiteGraph, x: LiteValue) -> LiteValue:
    """The floats that an 8-bit or float16 tensor stands for."""
    return graph.like(x, "DEQUANTIZE", element=FLOAT)


def quantized(graph: LiteGraph, x: LiteValue, target: Element) -> LiteValue:
    return graph.like(x, "QUANTIZE", element=target)


def cast(graph: LiteGraph, x: Operand, target: Element) -> LiteValue:
    """Converts to another type, as torch does. The integers of an 8-bit tensor stay the same, whatever their scale."""
    if not isinstance(x, LiteValue):
        return constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None), target)
    if x.element == target:
        return x
    is_byte = x.element.dtype in BYTES
    if x.constant is not None and not (is_byte and target == FLOAT):  # that would store a weight as floats
        return constant(x.constant, target, x.tensor.name)
    is_in_range = x.element.dtype in (target.dtype, torch.bool)
    if is_byte:
        x, (scale, zero_point) = dequantized(graph, x), x.element[1:3]
        if (scale, zero_point) != (1, 0):
            x = graph.like(broadcast(graph, "ADD", [broadcast(graph, "DIV", [x, scale]), zero_point]), "ROUND")
    if target.dtype not in BYTES:
        return x if x.element == target else graph.like(x, "CAST", element=target)
    if not is_in_range:  # torch wraps around
        lowest = torch.iinfo(target.dtype).min
        shifted = broadcast(graph, "SUB", [cast(graph, x, INT32), lowest])
        x = broadcast(graph, "ADD", [broadcast(graph, "FLOOR_MOD", [shifted, 256]), lowest])
    steps = broadcast(graph, "SUB", [cast(graph, x, FLOAT), target.zero_point])
    return quantized(graph, broadcast(graph, "MUL", [steps, target.scale]), target)


def alike(graph: LiteGraph, operands: Sequence[Operand], dtype: torch.dtype) -> list[LiteValue]:
    """Casts the operands to one type. 8-bit ones get the scale of the first operand that is not constant."""
    computed = [x.element for x in operands if isinstance(x, LiteValue) and x.tensor.data is None]
    element = next((each for each in computed if each.dtype == dtype), element_of(dtype))
    return [cast(graph, each, element) for each in operands]


def for_arithmetic(dtype: torch.dtype) -> Element:
    return INT32 if dtype in (*BYTES, torch.int16, torch.bool) else element_of(dtype)


def clamp(graph: LiteGraph, x: LiteValue, low: Any = None, high: Any = None) -> LiteValue:
    if x.element.dtype in BYTES:
        return _clamp_integers(graph, x, low, high)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    if x.element == FLOAT and bounds in ACTIVATIONS:
        return graph.like(x, ACTIVATIONS[bounds])
    x = x if low is None else broadcast(graph, "MAXIMUM", [x, cast(graph, low, x.element)])
    return x if high is None else broadcast(graph, "MINIMUM", [x, cast(graph, high, x.element)])


def _clamp_integers(graph: LiteGraph, x: LiteValue, low: Any, high: Any) -> LiteValue:
    info, (_, scale, zero_point, _) = torch.iinfo(x.element.dtype), x.element
    if isinstance(low, LiteValue) or isinstance(high, LiteValue):
        return cast(graph, clamp(graph, cast(graph, x, INT32), low, high), x.element)
    bounds = [info.min if low is None else max(low, info.min), info.max if high is None else min(high, info.max)]
    if bounds == [info.min, info.max]:
        return x
    for ends, code in ACTIVATIONS.items():
        steps = [min(max(end / scale + zero_point, info.min), info.max) for end in ends]
        if all(abs(step - bound) < 0.499 for step, bound in zip(steps, bounds, strict=True)):
            return graph.like(x, code)
    reals = [(bound - zero_point) * scale for bound in bounds]
    return quantized(graph, clamp(graph, dequantized(graph, x), *reals), x.element)


def _arithmetic(code: str, graph: LiteGraph, result: Result, *operands: Operand, alpha: float = 1) -> LiteValue:
    element = for_arithmetic(result.dtype)
    values = [cast(graph, each, element) for each in operands]
    if alpha != 1:
        values[1] = broadcast(graph, "MUL", [values[1], alpha])
    return cast(graph, broadcast(graph, code, values), element_of(result.dtype))


def _divide(graph: LiteGraph, result: Result, a: Any, b: Any, rounding_mode: str | None = None) -> LiteValue:
    if rounding_mode is None:
        return _arithmetic("DIV", graph, result, a, b)
    a, b = (cast(graph, each, for_arithmetic(result.dtype)) for each in (a, b))
    quotient = _floor_divide(graph, a, b)
    if rounding_mode == "trunc":
        is_inexact = broadcast(graph, "NOT_EQUAL", [broadcast(graph, "FLOOR_MOD", [a, b]), 0], BOOL)
        is_low = broadcast(graph, "LOGICAL_AND", [is_inexact, broadcast(graph, "LESS", [quotient, 0], BOOL)])
        quotient = broadcast(graph, "ADD", [quotient, cast(graph, is_low, quotient.element)])
    return cast(graph, quotient, element_of(result.dtype))


def _floor_divide(graph: LiteGraph, a: LiteValue, b: LiteValue) -> LiteValue:
    if a.element.dtype != torch.int64:
        return broadcast(graph, "FLOOR_DIV", [a, b])
    # LiteRT has no division of int64. This is a long division, whose digits of 20 bits are estimated in float32.
    divisor, rest, digits = cast(graph, b, FLOAT), a, []
    for _ in range(3):
        estimate = broadcast(graph, "DIV", [cast(graph, rest, FLOAT), divisor])
        digits.append(cast(graph, broadcast(graph, "MUL", [estimate, JUST_BELOW_ONE]), a.element))
        rest = broadcast(graph, "SUB", [rest, broadcast(graph, "MUL", [digits[-1], b])])
    remainder = broadcast(graph, "FLOOR_MOD", [rest, b])
    multiple = broadcast(graph, "SUB", [cast(graph, each, FLOAT) for each in (rest, remainder)])
    quotient = cast(graph, graph.like(broadcast(graph, "DIV", [multiple, divisor]), "ROUND"), a.element)
    for digit in digits:
        quotient = broadcast(graph, "ADD", [quotient, digit])
    return quotient


def _abs(graph: LiteGraph, result: Result, x: LiteValue) -> LiteValue:
    x = cast(graph, x, for_arithmetic(result.dtype))
    size = graph.like(x, "ABS") if x.element == FLOAT else broadcast(graph, "MAXIMUM", [x, graph.like(x, "NEG")])
    return cast(graph, size, element_of(result.dtype))


def arctangent(graph: LiteGraph, y: LiteValue, x: LiteValue) -> LiteValue:
    """Expands both operands first, since ATAN2 does not broadcast."""
    shape = torch.broadcast_shapes(y.shape, x.shape)
    y, x = (graph.expand(cast(graph, each, FLOAT), shape) for each in (y, x))
    return graph.like(y, "ATAN2", [graph.stored(x, y.order)])


def _power(graph: LiteGraph, result: Result, x: Operand, exponent: Operand) -> LiteValue:
    if isinstance(exponent, int | float) and exponent == 2:
        return _arithmetic("MUL", graph, result, x, x)
    return _arithmetic("POW", graph, result, x, exponent)


def _compare(code: str, graph: LiteGraph, result: Result, *operands: Any) -> LiteValue:
    samples = [torch.empty([1] * x.rank, dtype=x.element.dtype) if isinstance(x, LiteValue) else x for x in operands]
    element = for_arithmetic(torch.result_type(*samples))
    return broadcast(graph, code, [cast(graph, each, element) for each in operands], BOOL)


def _logical(code: str, graph: LiteGraph, result: Result, *operands: Operand) -> LiteValue:
    if result.dtype != torch.bool:
        raise NoOperator("on integers")
    return broadcast(graph, code, [cast(graph, each, BOOL) for each in operands])


def _where(graph: LiteGraph, result: Result, condition: LiteValue, *choices: Operand) -> LiteValue:
    a, b = alike(graph, choices, result.dtype)
    return broadcast(graph, "SELECT_V2", [cast(graph, condition, BOOL), a, b], a.element)


def _clamp(graph: LiteGraph, result: Result, x: LiteValue, min: Any = None, max: Any = None) -> LiteValue:
    return clamp(graph, alike(graph, [x], result.dtype)[0], min, max)


def _to_copy(graph: LiteGraph, result: Result, x: LiteValue, **_: Any) -> LiteValue:
    if result.dtype in (torch.float16, torch.bfloat16):
        raise NoOperator("to 16-bit floats")
    return alike(graph, [x], result.dtype)[0]


def _rounding(code: str, graph: LiteGraph, result: Result, x: LiteValue, decimals: int = 0) -> LiteValue:
    if decimals:
        raise NoOperator("with decimals")
    return graph.like(x, code) if x.element == FLOAT else x


ARITHMETIC = {
    **{name: name.upper() for name in "add cos exp log maximum minimum mul neg rsqrt sin sqrt sub tanh".split()},
    **{"hardswish": "HARD_SWISH", "remainder": "FLOOR_MOD", "sigmoid": "LOGISTIC", "sign": "SIGN"},
}
COMPARISONS = {
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}
LOGICAL = {"and": "LOGICAL_AND", "or": "LOGICAL_OR", "not": "LOGICAL_NOT", "xor": "NOT_EQUAL"}
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_arithmetic, code) for name, code in ARITHMETIC.items()},
    **{name: partial(_compare, code) for name, code in COMPARISONS.items()},
    **{f"{kind}_{name}": partial(_logical, code) for name, code in LOGICAL.items() for kind in ("logical", "bitwise")},
    **{name: partial(_rounding, name.upper()) for name in ("ceil", "floor", "round")},
    "_to_copy": _to_copy,
    "abs": _abs,
    "atan2": lambda graph, _, y, x: arctangent(graph, y, x),
    "clamp": _clamp,
    "div": _divide,
    "gelu": lambda graph, _, x, approximate="none": graph.like(x, "GELU", approximate=approximate == "tanh"),
    "hardtanh": lambda graph, _, x, min_val=-1.0, max_val=1.0: clamp(graph, x, min_val, max_val),
    "isnan": lambda graph, result, x: _compare("NOT_EQUAL", graph, result, x, x),
    "leaky_relu": lambda graph, _, x, negative_slope=0.01: graph.like(x, "LEAKY_RELU", alpha=negative_slope),
    "pow": _power,
    "reciprocal": lambda graph, result, x: _arithmetic("DIV", graph, result, 1.0, x),
    "relu": lambda graph, _, x: clamp(graph, x, 0),
    "where": _where,
}
