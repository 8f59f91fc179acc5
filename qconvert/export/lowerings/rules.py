"""Lowers each node to operators that torch.export can trace. The default is dequantize, float operator, quantize."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.export.lowerings.base import Lowering, Weights
from qconvert.export.lowerings.packed import Packing
from qconvert.ir import Node
from qconvert.model import Embedding
from qconvert.runtime.backends.embedding_tables import Table, fused_table, table_of
from qconvert.runtime.backends.exact import Weighted
from qconvert.runtime.executor import operator_of
from qconvert.runtime.operators import activations, recurrent
from qconvert.runtime.operators.recurrent import GATES, State
from qconvert.runtime.tensors import QTensor
from qconvert.torch_compat import scan


class Rows(NamedTuple):
    """An embedding `Table`, under the names that its parts have in the file."""

    weight: Tensor
    weight_scale: Tensor
    weight_offset: Tensor


def _static(lowering: Lowering, x: QTensor, layer: Weighted, scale: float, zero_point: int, relu: bool) -> QTensor:
    return lowering.weighted(layer, x, x.with_qparams(scale, zero_point), relu)(x)


def _rnn_layer(
    lowering: Lowering,
    from_input: Tensor,
    state: State,
    hidden_layer: Any,
    kind: str,
    reduce_range: bool,
    reverse: bool,
    batch_sizes: Packing | list[int] | None,
) -> tuple[Tensor, State]:
    """A scan of one time step, so that the graph's size does not grow with the sequence length."""
    if isinstance(batch_sizes, list):  # a packed sequence with constant lengths, which is unrolled
        return recurrent.rnn_layer.function(
            lowering, from_input, state, hidden_layer, kind, reduce_range, reverse, batch_sizes
        )
    parts = lowering.matrix(hidden_layer)._asdict()
    # A scan's body can use only the tensors passed to it, and they must be traced values: hence the aliases.
    aliases = {role: torch.ops.aten.alias(each) for role, each in parts.items() if each is not None}

    sequences = [batch_sizes.unpack(from_input), batch_sizes.present[..., None]] if batch_sizes else [from_input]

    def step(*operands: Tensor) -> list[Tensor]:
        before, (gates, *present) = list(operands[: len(state)]), operands[len(state) : -len(aliases)]
        given: dict[str, Any] = dict.fromkeys(parts) | dict(zip(aliases, operands[-len(aliases) :], strict=True))
        hidden = before[0] * present[0] if present else before[0]  # finished sequences must not affect the scale
        after = GATES[kind](gates, lowering.dynamic_linear(hidden, Weights(**given), reduce_range), before)
        if present:
            after = [torch.where(present[0], new, old) for new, old in zip(after, before, strict=True)]
        return [*after, after[0].clone()]

    first = [part.clone(memory_format=torch.contiguous_format) for part in state]
    *last, outputs = scan(step, first, [each.flip(0) if reverse else each for each in sequences], (*aliases.values(),))
    outputs = outputs.flip(0) if reverse else outputs
    return batch_sizes.pack(outputs) if batch_sizes else outputs, last


def layer_rows(layer: Embedding) -> Rows:
    return _rows_of(table_of(layer, torch.device("cpu")))


def fused_rows(fused: Tensor, bits: int) -> Rows:
    return _rows_of(fused_table(fused, bits))


def _rows_of(table: Table) -> Rows:
    return Rows(*(part.clone(memory_format=torch.contiguous_format) for part in table.parts()))


def _look_up(rows: Rows, indices: Tensor, bits: int) -> Tensor:
    """Dequantize only the selected rows."""
    values, scale, offset = (functional.embedding(indices, part).float() for part in rows)
    return expand_rows(values, scale, offset, bits)


def expand_rows(values: Tensor, scale: Tensor, offset: Tensor, bits: int) -> Tensor:
    """`values` are bytes, as floats. Sub-byte values are unpacked by division, since some runtimes lack shifts."""
    if bits < 8:
        shifted = [values, *((values / 2.0**shift).floor() for shift in range(bits, 8, bits))]
        fields = [low - high * 2.0**bits for low, high in zip(shifted, shifted[1:], strict=False)]  # noqa: RUF007
        values = torch.stack([*fields, shifted[-1]], -1).flatten(-2)
    return values * scale + offset


def _embedding_fused(lowering: Lowering, fused: Tensor, indices: Tensor, bits: int) -> Tensor:
    return _look_up(lowering.cached(fused_rows, fused, bits), indices, bits)


def _embedding_bag(
    lowering: Lowering,
    table: Embedding | Tensor,
    bits: int | None,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mapping: Tensor | None,
    include_last_offset: bool,
) -> Tensor:
    rules, factors = RULES | lowering.rules, [] if weights is None else [weights.reshape_as(indices)]
    if mapping is not None and mapping.numel() > 1:
        factors.append((mapped := mapping[indices]) >= 0)
        indices = mapped.clamp_min(0)
    if isinstance(table, Embedding):
        rows = rules["embedding"](lowering, table, indices)
    else:
        rows = rules["embedding_fused"](lowering, table, indices, bits)
    for factor in factors:
        rows = rows * factor.unsqueeze(-1)
    return rules["sum_bags"](lowering, rows, offsets, include_last_offset)


def _sum_bags(lowering: Lowering, rows: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    if offsets is None or rows.ndim == 3:
        return rows.sum(1)
    offsets, (count, width) = offsets.long(), rows.shape
    starts = offsets.new_zeros(count + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0)[:count, None] - 1
    sums = rows.new_zeros(offsets.shape[0], width).scatter_add(0, bags.expand(count, width), rows)
    return sums[:-1] if include_last_offset else sums


def new_tensor(lowering: Lowering, values: Any, dtype: torch.dtype | None) -> Tensor:
    if isinstance(values, list | tuple):
        return torch.tensor(values, dtype=dtype)
    kinds = {bool: torch.bool, torch.SymBool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
    return torch.scalar_tensor(values, dtype=dtype or kinds.get(type(values), torch.float32))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["conv", "linear"], _static),
    **dict.fromkeys(
        ["conv_to_float", "linear_to_float"], lambda lowering, x, layer: lowering.weighted(layer, x, None, False)(x)
    ),
    "clamp": lambda lowering, *args: activations.clamp.run(lowering, args, {}),  # clamps the integers directly
    "fake_quantize_dynamic": lambda lowering, *args: lowering.fake_quantize_dynamic(*args),
    "rnn_layer": _rnn_layer,
    "embedding": lambda lowering, layer, indices: _look_up(
        lowering.cached(layer_rows, layer), indices, layer.weight.bits
    ),
    "embedding_fused": _embedding_fused,
    "embedding_bag": _embedding_bag,
    "sum_bags": _sum_bags,  # no operator, but the part of `embedding_bag` that a lowering may replace
    "new_tensor": new_tensor,
}


def lower(lowering: Lowering, node: Node, args: dict[str, Any]) -> Any:
    return lowering.intercept(node, args, partial(_by_rule, lowering, node))


def _by_rule(lowering: Lowering, node: Node, args: dict[str, Any]) -> Any:
    operator = operator_of(node)
    if rule := lowering.rules.get(node.op) or RULES.get(node.op):
        return rule(lowering, *args.values())
    if operator.float_op:
        return lowering.apply_relu(operator.through_float(lowering, args), args.get("relu", False))
    return operator.run(lowering, *operator.split(args))
