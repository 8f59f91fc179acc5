"""The passes for TensorRT, which takes 8-bit tensors only between QuantizeLinear and DequantizeLinear.

They give the float network, with such a pair before each quantized operator, and with its weights behind
DequantizeLinear. The qparams are still the model's own: `symmetric` replaces them in the converted graph.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends.embedding_tables import Table
from qconvert.export.onnx.lowering import ONNX
from qconvert.export.passes import to_float
from qconvert.export.passes.embeddings import Rows, expanded, rows_of
from qconvert.export.passes.lower import Weights, dynamic_linear, lower
from qconvert.export.passes.rewrite import FLOATS, Rewriter
from qconvert.ir import Value
from qconvert.model import HalfLinear, Linear
from qconvert.tensors import QTensor, qparams_of


def _rounded(emit: Rewriter, x: Value, is_for_model: bool) -> Value:
    """A constant already comes from a DequantizeLinear."""
    if x.type.scale is None or x.type.dtype == "qint32" or x.is_constant:
        return to_float.RULES["dequantize_linear"](emit, x, is_for_model)
    qparams = qparams_of(x.type)
    return emit.call(lambda values: ONNX.dequantize(ONNX.quantize(values, qparams)), x)


def _parts(x: QTensor) -> Weights:
    scale, zero_point = torch.as_tensor(x.scale).float(), torch.as_tensor(x.zero_point).to(x.data.dtype)
    return Weights(x.data.contiguous(), scale, zero_point, None)


def _constant(emit: Rewriter, x: QTensor) -> Value:
    if x.data.dtype == torch.int32 or (x.axis is not None and x.zero_point.is_floating_point()):
        return to_float.dequantized_constant(emit, x)
    return emit.call(ONNX.dequantize_weight, emit.constants(_parts, x), x.axis or 0, result=FLOATS)


def _matrix(emit: Rewriter, layer: Linear | HalfLinear) -> Any:
    """It is dequantized here, so that a recurrent layer does not do that at each time step."""
    stored = ONNX.matrix(emit, layer)
    if isinstance(layer, HalfLinear):
        return stored
    return Weights(emit.call(ONNX.dequantize_weight, stored, 1, result=FLOATS), None, None, stored.bias)


def _signed_rows(table: Table) -> Rows:
    rows = rows_of(table)
    return rows._replace(weight=(rows.weight ^ 128).view(torch.int8))


def _selected_rows(rows: Rows, indices: Tensor, bits: int) -> Tensor:
    """Each row has an offset, and a byte may hold several values, so DequantizeLinear only turns bytes into floats."""
    table = ONNX.dequantize(QTensor(rows.weight, 1.0, 0))
    values, scale, offset = (functional.embedding(indices, part).float() for part in (table, *rows[1:]))
    return expanded(values + 128.0, scale, offset, bits)


def _look_up(emit: Rewriter, table: Table, indices: Value) -> Value:
    return emit.call(_selected_rows, emit.constants(_signed_rows, table), indices, table.bits)


to_fake_quantized = partial(to_float.to_float, rules={"dequantize_linear": _rounded}, constant=_constant)
TENSORRT = ONNX._replace(matrix=_matrix, dynamic_linear=dynamic_linear)
lower_to_tensorrt = partial(lower, primitives=TENSORRT, rules={"look_up": _look_up})
