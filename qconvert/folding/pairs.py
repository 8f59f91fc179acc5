"""Recognizes each way in which a float activation is quantized and dequantized again."""

from typing import Any, NamedTuple

import numpy as np

from qconvert.folding import quantizers
from qconvert.folding.constants import KnownValues
from qconvert.folding.graphs import GET_ITEM
from qconvert.ir import Node, Value
from qconvert.model.arrays import check_scale
from qconvert.script.builtins import ARGUMENT_ERRORS


class ActivationQParams(NamedTuple):
    """Always for quint8: an int8 zero point and bounds are shifted by 128. `bounds` may be narrower than 0 to 255."""

    scale: float
    zero_point: int
    bounds: tuple[int, int]


class Rounded(NamedTuple):
    """A float value that is `x`, quantized and dequantized."""

    x: Any
    qparams: ActivationQParams | None  # None if they are chosen from `x` at each call
    reduce_range: bool = False
    from_training: bool = False


def rounded_by(node: Node, producers: dict[Value, Node], constants: KnownValues) -> Rounded | None:
    """Returns None unless the node is a fake quantizer, or the second of a pair that quantizes and dequantizes."""
    if not node.positional:
        return None
    if node.op in (*quantizers.FAKE_QUANTIZE, quantizers.MOVING_AVERAGE):
        qparams = qparams_of(node, constants)
        return qparams and Rounded(node.positional[0], qparams._replace(bounds=(0, 255)), from_training=True)
    first = producers.get(node.positional[0]) if isinstance(node.positional[0], Value) else None
    if first is None or not first.positional:
        return None
    if node.op == "aten::dequantize" and first.op == "aten::quantize_per_tensor_dynamic":
        reduce_range = first.argument(2, "reduce_range")
        is_8_bit = type(dtype := first.argument(1, "dtype")) is int and dtype in quantizers.BOUNDS
        return Rounded(first.positional[0], None, reduce_range) if is_8_bit and isinstance(reduce_range, bool) else None
    is_decomposed = node.op in quantizers.DEQUANTIZE_DECOMPOSED and first.op in quantizers.QUANTIZE_DECOMPOSED
    if not (is_decomposed or (node.op == "aten::dequantize" and first.op in quantizers.QUANTIZE)):
        return None
    if qparams := qparams_of(first, constants):
        second = qparams_of(node, constants) if is_decomposed else qparams
        return Rounded(first.positional[0], qparams) if second and second[:2] == qparams[:2] else None
    return _dynamic(first, node, producers) if is_decomposed else None


def qparams_of(node: Node, constants: KnownValues) -> ActivationQParams | None:
    found = constants.quantizer(node)
    if found is None or found.axis is not None:
        return None
    try:
        scale, zero_point = float(np.asarray(found.scale).item()), int(np.asarray(found.zero_point).item())
        shift = 128 if found.bounds[0] < 0 else 0
        low, high = (int(each) + shift for each in found.bounds)
    except ARGUMENT_ERRORS:
        return None
    check_scale(scale)
    is_valid = 0 <= low <= zero_point + shift <= high <= 255
    return ActivationQParams(scale, zero_point + shift, (low, high)) if is_valid else None


def _dynamic(quantize: Node, dequantize: Node, producers: dict[Value, Node]) -> Rounded | None:
    """A pair is dynamic if both of its nodes take the results of one `choose_qparams` of the same tensor."""
    x, choices = quantize.positional[0], set[Node | None]()
    for index, part in (*enumerate(quantize.positional[1:3]), *enumerate(dequantize.positional[1:3])):
        match producers.get(part) if isinstance(part, Value) else None:
            case Node(op=op, positional=[Value() as results, position, *_]) if op == GET_ITEM and position == index:
                choices.add(producers.get(results))
            case _:
                return None
    choice = choices.pop() if len(choices) == 1 else None
    if choice is None or choice.op != "quantized_decomposed::choose_qparams" or choice.argument(0, "input") is not x:
        return None
    low, high = choice.argument(1, "quant_min"), choice.argument(2, "quant_max")
    steps = high - low if type(low) is type(high) is int else 0
    return Rounded(x, None, steps == 127) if steps in (127, 255) else None
