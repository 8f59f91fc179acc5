"""Writes each quantized operator as `dequantize_linear`, a float operator and `quantize_linear`.

The qparams of those two are in the types of their values. The float operator of a static layer is a `float_layer`,
whose weight is still packed, and a fused ReLU becomes a `quantized_relu` after the rounding.
"""

from typing import Any

from torch import Tensor

from qconvert.engines.base import Dense
from qconvert.export.passes.layers import QUANTIZED_INPUT, moved
from qconvert.export.passes.rewrite import FLOATS, Rewriter, Rule, rewritten
from qconvert.ir import Graph, TensorType, Value
from qconvert.model import Linear
from qconvert.runtime.registry import OPERATORS, OUTPUT_ARGUMENTS
from qconvert.script.values import map_leaves
from qconvert.tensors import qparams_of

# `clamp` stays as it is, since it gives the same result on the integers.
FLOAT_OPS = {name: operator.float_op for name, operator in OPERATORS.items() if operator.float_op and name != "clamp"}


def to_qdq(graph: Graph) -> Graph:
    rules: dict[str, Rule] = {"quantize": lambda emit, x, *_: quantized(emit, x), "dequantize": _dequantize}
    rules |= dict.fromkeys(QUANTIZED_INPUT, _static_layer)
    rules |= dict.fromkeys(FLOAT_OPS, lambda emit, *_: quantized(emit, float_result(emit)))
    return rewritten(graph, rules)


def dequantized(emit: Rewriter, x: Value, is_for_model: bool = False) -> Value:
    """`is_for_model` says that the model's own code gets the result, and may write to it."""
    return emit.add("dequantize_linear", FLOATS, x=x, is_for_model=is_for_model)


def quantized(emit: Rewriter, values: Value, like: TensorType | None = None) -> Value:
    """By default, as the result of the node that is being replaced, with its fused ReLU."""
    result = emit.add("quantize_linear", like, values=values, result_of=emit.node.op)
    return result if like else with_fused_relu(emit, result)


def with_fused_relu(emit: Rewriter, x: Value) -> Value:
    qparams = qparams_of(x.type)
    is_needed = emit.node.args.get("relu") and qparams.zero_point > qparams.bounds[0]
    return emit.add("quantized_relu", x.type, x=x) if is_needed else x


def float_result(emit: Rewriter) -> Value:
    """Adds the float equivalent of the node that is being replaced, on its dequantized inputs."""
    operands = [value for name, value in emit.node.args.items() if name not in OUTPUT_ARGUMENTS]
    floats = map_leaves(lambda x: dequantized(emit, x) if isinstance(x, Value) and x.type.is_quantized else x, operands)
    return emit.call(FLOAT_OPS[emit.node.op], *floats, result=FLOATS)


def _dequantize(emit: Rewriter, x: Value) -> Value:
    """The model's code may rely on the strides of the result, which were contiguous when it was captured."""
    return emit.call(Tensor.contiguous, dequantized(emit, x, is_for_model=True))


def _static_layer(emit: Rewriter, x: Value, layer: Dense, *output_qparams: Any) -> Value:
    """Runtimes fuse dequantize, linear, quantize only for a 2-d input, so any other is reshaped outside those."""
    is_reshaped = isinstance(layer, Linear) and len(emit.node.outputs[0].type.shape) != 2
    rows = moved(emit, lambda data: data.reshape(-1, layer.in_channels), x) if is_reshaped else x
    result = emit.add("float_layer", FLOATS, x=dequantized(emit, rows), layer=layer)
    result = quantized(emit, result) if output_qparams else result
    return (
        moved(emit, lambda data, x: data.reshape(*x.shape[:-1], layer.out_channels), result, x)
        if is_reshaped
        else result
    )
