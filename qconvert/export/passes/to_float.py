"""Takes the rounding out of a graph in the QDQ form, so that each quantized tensor holds its real values, as floats.

A value keeps its quantized type, which now only says what range it has. It is still clamped to that range, since that
is all that is left of a fused ReLU.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.embedding_tables import Table
from qconvert.backends.rounding import quantize_scalar
from qconvert.engines.base import Dense
from qconvert.errors import Unsupported
from qconvert.export.passes.lower import Primitives, Weights, lower
from qconvert.export.passes.rewrite import FLOATS, Rewriter, Rule, calling, rewritten
from qconvert.ir import Graph, Node, Value, values_in
from qconvert.ir.ops import op_def
from qconvert.model import HalfLinear
from qconvert.model.arrays import along_axis
from qconvert.script.values import map_leaves
from qconvert.tensors import QParams, QTensor, qparams_of

FILLING = ("aten::constant_pad_nd", "aten::fill_", "aten::masked_fill_")  # adapters give these an integer as `value`


class Constant(NamedTuple):
    """A tensor, under the name that it has in the file."""

    weight: Tensor


def dequantized_constant(emit: Rewriter, x: QTensor) -> Value:
    return emit.constants(_dequantized, x).weight


def to_float(
    graph: Graph, rules: Mapping[str, Rule] = {}, constant: Callable[[Rewriter, QTensor], Value] = dequantized_constant
) -> Graph:
    """`rules` replace the usual ones for some operators. `constant` adds the real values of a quantized constant."""
    made_by: dict[Value, Node] = {}

    def with_real_constants(emit: Rewriter, *args: Any) -> Any:
        def real(x: Any) -> Any:
            if not (isinstance(x, Value) and isinstance(x.const, QTensor)):
                return x
            values = emit.call(_same, constant(emit, x.const), result=x.type)
            values.storage, values.producer = x.storage, emit.node  # it is still a constant
            return values

        emit.node.args = map_leaves(real, emit.node.args)
        results = every.get(emit.node.op, _aten_operator)(emit, *emit.node.args.values())
        made_by.update(dict.fromkeys(values_in(results) or emit.node.outputs, emit.node))
        return results

    every = RULES | {"make_quantized": partial(_make_quantized, made_by), "part": partial(_part, made_by)} | dict(rules)
    return rewritten(graph, {"cond": lambda *_: None}, with_real_constants)


def real_value(integer: float, qparams: QParams) -> float:
    return float((integer - qparams.zero_point) * qparams.scale)


def _same(x: Tensor) -> Tensor:
    return x


def _dequantized(x: QTensor) -> Constant:
    return Constant(x.dequantize())


def _quantize_linear(emit: Rewriter, values: Value, result_of: str) -> Value:
    qparams = qparams_of(emit.node.result.type)
    if op_def(result_of).stays_in_range:
        return emit.call(_same, values)
    return emit.call(lambda x: x.float().clamp(*(real_value(end, qparams) for end in qparams.bounds)), values)


def _clamp(emit: Rewriter, x: Value, low: float | None, high: float | None) -> Value:
    qparams = qparams_of(x.type)
    if high is None and not low and qparams.zero_point == qparams.bounds[0]:  # a ReLU with nothing left to do
        return emit.call(torch.clone, x)
    bounds = [None if each is None else real_value(quantize_scalar(each, qparams), qparams) for each in (low, high)]
    return emit.call(torch.clamp, x, *bounds)


def _clamp_per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    shape = along_axis(axis, x.ndim)
    low, high = (((end - zero_point.float()) * scale.float()).view(shape) for end in QParams(1, 0, dtype).bounds)
    return x.float().maximum(low).minimum(high)


def _clamp_dynamic(values: Tensor, x: Tensor, reduce_range: bool) -> Tensor:
    axes = list(range(x.ndim))
    low, high = x.amin(axes).clamp(max=0.0), x.amax(axes).clamp(min=0.0)
    return values.maximum(low).minimum(low + (high - low) * (255 / 127) if reduce_range else high)


def _aten_operator(emit: Rewriter, x: Any = None, *_: Any) -> Any:
    """An adapter moves a quantized tensor by `int_repr`, ATen operators and `make_quantized`.

    Here the real values take that way in place of the integers. They keep their quantized type until its end.
    """
    node = emit.node
    if not (isinstance(x, Value) and x.type.is_quantized and (node.op.startswith("aten::") or node.op == "cast")):
        return None
    if node.op == "cast":  # adapters cast only for kernels that take no integers
        return x
    changes = (
        {"value": real_value(node.args["value"], qparams_of(x.type))} if node.op.partition(".")[0] in FILLING else {}
    )
    results = emit.again(**changes)
    for value in results if isinstance(results, list) else [results]:
        value.type = value.type if value.type.dtype in ("bool", "int64") else x.type
    return results


def _make_quantized(made_by: dict[Value, Node], emit: Rewriter, data: Value, scale: float, zero_point: int) -> Value:
    if data.type.scale is not None:
        return (
            emit.call(_same, data) if scale == data.type.scale else emit.call(torch.mul, data, scale / data.type.scale)
        )
    if data in made_by and made_by[data].op == "aten::full":
        value = real_value(made_by[data].args["fill_value"], qparams_of(emit.node.result.type))
        return emit.call(lambda like: torch.full(like.shape, value), data)
    return emit.call(_from_integers, data, scale, zero_point)


def _from_integers(*parts: Any) -> Tensor:
    return QTensor(*parts).dequantize()


def _assign(target: Tensor, source: Tensor) -> Tensor:
    return target.copy_(source) if target.numel() else source.clone()  # an empty `out` is resized


def _part(made_by: dict[Value, Node], emit: Rewriter, x: Value, name: str) -> Value:
    if x in made_by and name in (given := made_by[x].args) and name != "data":  # the scales or the zero points
        return emit.call(lambda part: (part.double() if name == "scale" else part).clone(), given[name])
    raise Unsupported(
        "it reads the integers of a quantized tensor, and this kind of export does not keep them",
        "Export it as .onnx or .pt2, without --weights float or --target.",
        layer=emit.node.layer or None,
    )


RULES: dict[str, Rule] = {
    "quantize_linear": _quantize_linear,
    # The model gets a copy, since it may write to either tensor.
    "dequantize_linear": lambda emit, x, is_for_model: emit.call(
        torch.clone if is_for_model else _same, x, result=FLOATS
    ),
    "quantized_relu": calling(torch.relu),
    "clamp": _clamp,
    "quantize_per_channel": calling(_clamp_per_channel),
    "fake_quantize_dynamic": calling(_clamp_dynamic),
    "conv_dynamic": lambda emit, x, layer, reduce_range: emit.add("conv_weight_only", x=x, layer=layer),
    "linear_torchao_dynamic": lambda emit, x, layer: emit.add("linear_weight_only", x=x, layer=layer),
    "int_repr": lambda emit, x: x,
    "assemble": calling(_from_integers),
    "assign": calling(_assign),
}


def _float_weights(layer: Dense | HalfLinear, transpose: bool = False) -> Weights:
    values = layer.weight if isinstance(layer, HalfLinear) else layer.weight.dequantize()
    return Weights.of(np.asarray(values.T if transpose else values, np.float32), None, None, layer.bias)


def _whole_table(table: Table) -> Constant:
    return Constant(table.rows(torch.arange(len(table.values))))


# What `lower` takes, so that the weights are floats too.
FLOAT_WEIGHTS = Primitives(
    weights=_float_weights, matrix=lambda emit, layer: emit.constants(_float_weights, layer, True)
)
FLOAT_TABLES: dict[str, Rule] = {
    "look_up": lambda emit, table, indices: emit.call(
        functional.embedding, indices, *emit.constants(_whole_table, table)
    )
}
lower_to_float = partial(lower, primitives=FLOAT_WEIGHTS, rules=FLOAT_TABLES)
