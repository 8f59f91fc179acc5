"""The result of each node on fake tensors. For a quantized operator only its shape and qparams are worked out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.backends.embedding_tables import fused_table
from qconvert.backends.windows import Window
from qconvert.export.operators import tensor_from
from qconvert.export.passes.decompositions import FOR_ATEN, Decompositions
from qconvert.ir import Node
from qconvert.ir.ops import ops_where
from qconvert.model import Convolution, Embedding, Layer
from qconvert.runtime.executor import operator_of
from qconvert.tensors import AnyTensor, QParams, QTensor, data_of, tensors_in
from qconvert.torch_compat import depends_on_values, formula_of, with_function_modes


def fake_result(backend: Backend, node: Node, args: dict[str, Any]) -> Any:
    operator = operator_of(node)
    if rule := RULES.get(node.op):
        return rule(*args.values())
    # The shape that torch gives some pools holds only for sizes like the example's. Their decompositions hold for all.
    with with_function_modes(), Decompositions(FOR_ATEN):
        if operator.float_op is None:
            return operator.run(backend, *operator.split(args))
        x, *_ = tensors = tensors_in(args)
        result = operator.float_kernel(args)(
            *(_floats(each) if isinstance(each, QTensor) else each for each in tensors)
        )
    return _quantized(result, x.with_qparams(args["scale"], args["zero_point"]) if "scale" in args else x.qparams)


def without_unknown_size(x: Tensor, shape: Sequence[Any]) -> Sequence[Any]:
    """Works out the -1 of a `reshape` beside a size that depends on values. If that is 0, no runtime can."""
    known = [size for size in shape if not (isinstance(size, int) and size == -1)]
    if len(known) == len(shape) or not any(map(depends_on_values, known)):
        return shape
    missing = formula_of(x.numel() // math.prod(known))
    if not missing.is_Integer:
        return shape
    return [int(missing) if isinstance(size, int) and size == -1 else size for size in shape]


def _floats(like: AnyTensor, *shape: Any) -> Tensor:
    return data_of(like).new_empty(shape or like.shape, dtype=torch.float32)


def _quantized(like: Tensor, qparams: QParams) -> QTensor:
    return QTensor.of(qparams, like.new_empty(like.shape, dtype=qparams.dtype))


def _layer(x: AnyTensor, layer: Layer, *options: Any) -> AnyTensor:
    """`options` of a static layer start with its output's scale and zero point."""
    if isinstance(layer, Convolution):
        window = Window.of(layer.with_rank(x.ndim - 2))
        result = _floats(x, x.shape[0], layer.out_channels, *window.output_size(x.shape[2:]))
    else:
        result = _floats(x, *x.shape[:-1], layer.weight.shape[0])
    return _quantized(result, x.with_qparams(*options[:2])) if isinstance(x, QTensor) and options else result


def _rnn_layer(from_input: Tensor, state: list[Tensor], *_: Any) -> tuple[Tensor, list[Tensor]]:
    return _floats(from_input, *from_input.shape[:-1], state[0].shape[-1]), list(map(_floats, state))


def _row_length(table: Embedding | Tensor, bits: int | None) -> int:
    if isinstance(table, Embedding):
        return table.weight.shape[1]
    return fused_table(table, bits or 8).values.shape[1] * 8 // (bits or 8)


def _embedding(table: Embedding | Tensor, indices: Tensor, bits: int | None = None) -> Tensor:
    return _floats(indices, *indices.shape, _row_length(table, bits))


def _embedding_bag(
    table: Embedding | Tensor, bits: int | None, indices: Tensor, offsets: Tensor, *options: Any
) -> Tensor:
    *_, include_last_offset = options
    count = indices.shape[0] if indices.ndim == 2 else offsets.shape[0] - include_last_offset
    return _floats(indices, count, _row_length(table, bits))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ops_where(lambda op: op.mode), _layer),
    "quantize": lambda x, scale, zero_point, dtype: _quantized(x, QParams(scale, int(zero_point), dtype).checked()),
    "dequantize": _floats,
    "fake_quantize_dynamic": lambda result, *_: _floats(result),
    "rnn_layer": _rnn_layer,
    "packed_rnn_layer": _rnn_layer,
    "embedding": _embedding,
    "embedding_fused": _embedding,
    "embedding_bag": _embedding_bag,
    "new_tensor": tensor_from,
}
