"""Passes that change the packed layers of a graph, and leave what it computes."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends.embedding_tables import Table, fused_table, table_of
from qconvert.engines.base import Dense, bias_in_accumulator_steps
from qconvert.errors import Unsupported
from qconvert.export.failures import OTHER_PARTS
from qconvert.export.passes.rewrite import FLOATS, Rewriter, Rule, rewritten
from qconvert.ir import Graph, Value
from qconvert.ir.ops import layers_in, ops_where
from qconvert.model import Convolution, Embedding, QuantizedArray
from qconvert.model.layers import per_output_channel
from qconvert.runtime.executor import GraphInterpreter
from qconvert.tensors import QTensor

LARGEST_BIAS = 2**30  # in units of the int32 accumulator, leaving room for the products
QUANTIZED_INPUT = (*layers_in("static"), *layers_in("static_to_float"))


def settle_layers(graph: Graph, backend: Backend) -> Graph:
    """The first pass of every export. Later ones need to know neither the engine nor the many forms of a layer.

    Each layer becomes dense, with the rank at which it is called. `reduce_range` becomes what the engine makes of it.
    Each embedding becomes a `look_up` in a `Table`, and each embedding bag that and a `sum_bags`.
    """

    def with_plain_layer(emit: Rewriter, *_: Any) -> Any:
        return emit.again(**_settled(emit, backend, emit.node.args))

    def table(emit: Rewriter, source: Embedding | Value, bits: int | None) -> Table:
        if isinstance(source, Embedding):
            return emit.cached(table_of, source, backend.device)
        if not source.is_constant:
            raise Unsupported(
                "its table depends on the input, which cannot be exported", OTHER_PARTS, layer=emit.node.layer
            )
        return emit.cached(fused_table, evaluate(source), bits or 8)

    def embedding(emit: Rewriter, source: Embedding | Value, indices: Value, bits: int | None = None) -> Value:
        return emit.add("look_up", table=table(emit, source, bits), indices=indices)

    def embedding_bag(emit: Rewriter, source: Embedding | Value, bits: int | None, *args: Any) -> Value:
        return _bags(emit, table(emit, source, bits), *args)

    evaluate = GraphInterpreter(backend).evaluate
    with_layer = (*ops_where(lambda op: op.mode), "rnn_layer", "packed_rnn_layer", "fake_quantize_dynamic")
    embeddings: dict[str, Rule] = {"embedding": embedding, "embedding_fused": embedding, "embedding_bag": embedding_bag}
    return rewritten(graph, {**dict.fromkeys(with_layer, with_plain_layer), **embeddings})


def _settled(emit: Rewriter, backend: Backend, args: dict[str, Any]) -> dict[str, Any]:
    rank = len(emit.node.outputs[0].type.shape) - 2
    changes = {name: emit.cached(backend.dense, args[name], rank) for name in ("layer", "hidden_layer") if name in args}
    return changes | ({"reduce_range": backend.reduces(args["reduce_range"])} if "reduce_range" in args else {})


def _bags(
    emit: Rewriter,
    table: Table,
    indices: Value,
    offsets: Value | None,
    weights: Value | None,
    mapping: Value | None,
    include_last_offset: bool,
) -> Value:
    """`mapping` gives each index its row in a pruned table, or -1 if it has none."""
    factors = [] if weights is None else [emit.call(Tensor.reshape_as, weights, indices, result=FLOATS)]
    if mapping is not None and prod(mapping.type.shape) > 1:
        mapped = emit.call(Tensor.__getitem__, mapping, indices, result=mapping.type)
        factors.append(emit.call(torch.ge, mapped, 0, result=FLOATS))
        indices = emit.call(torch.clamp_min, mapped, 0, result=mapping.type)
    rows = emit.add("look_up", FLOATS, table=table, indices=indices)
    for factor in factors:
        rows = emit.call(lambda rows, factor: rows * factor.unsqueeze(-1), rows, factor, result=FLOATS)
    return emit.add("sum_bags", rows=rows, offsets=offsets, include_last_offset=include_last_offset)


def fit_biases(graph: Graph) -> Graph:
    """For a runtime that holds the bias of a static layer in int32."""

    def rule(emit: Rewriter, x: Value, layer: Dense, *_: Any) -> Value:
        return emit.again(layer=emit.cached(with_room_for_bias, layer, x.type.scale))

    return rewritten(graph, dict.fromkeys(QUANTIZED_INPUT, rule))


def with_room_for_bias(layer: Dense, input_scale: float) -> Dense:
    """An int32 bias overflows in a channel whose weights are nearly zero.

    Such a channel gets a larger weight scale. The error that this adds is far below the output's scale.
    """
    if layer.bias is None or (isinstance(layer, Convolution) and layer.transposed):
        return layer
    scale, zero_point = per_output_channel(layer)
    excess = np.maximum(bias_in_accumulator_steps(layer, input_scale) / LARGEST_BIAS, 1)
    if excess.max() == 1:
        return layer
    values, zeros = layer.weight.values.T, zero_point.astype(np.float64)
    coarse = (np.rint((values - zeros) / excess) + zeros).astype(np.int8).T
    return replace(layer, weight=QuantizedArray(coarse, scale * excess, zero_point, 0))


def moved(emit: Rewriter, move: Any, x: Value, *others: Value) -> Value:
    """Adds `move(x, *others)`, which rearranges the elements of `x`. Of a quantized tensor it gets the integers."""
    return emit.call(partial(_on_data, move), x, *others, result=x.type)


def _on_data(move: Any, x: Tensor | QTensor, *others: Tensor | QTensor) -> Tensor | QTensor:
    return x.with_data(move(x.data, *others)) if isinstance(x, QTensor) else move(x, *others)
