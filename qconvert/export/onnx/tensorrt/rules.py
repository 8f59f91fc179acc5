"""What TensorRT's documentation requires of an ONNX file with explicit quantization. TensorRT itself is never run.

The sources are the developer guide's "Working with Quantized Types", and the operator support matrix of the ONNX
parser of TensorRT 10.15.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qconvert.export.onnx.tensorrt.symmetric import constant

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
UNSUPPORTED = set(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique""".split()
)
TYPES = {ir.DataType[name] for name in "DOUBLE FLOAT FLOAT16 BFLOAT16 INT32 INT64 BOOL".split()}
LARGEST_TOP_K = 3839


def _has_dilations(node: ir.Node) -> bool:
    return any(gap != 1 for gap in node.attributes.get_ints("dilations", ()))


def _has_more_outputs(node: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


def _takes_many(node: Any) -> bool:
    return node.inputs[1].is_initializer() and constant(node.inputs[1]).max() > LARGEST_TOP_K


def _has_rank_five(node: ir.Node) -> bool:
    return any(value and value.shape is not None and len(value.shape) == 5 for value in node.inputs)


# For each operator, the forms of it that are not supported.
RESTRICTIONS: dict[str, dict[str, Callable[[ir.Node], object]]] = {
    "AveragePool": {"with dilation": _has_dilations},
    "MaxPool": {"with dilation": _has_dilations, "with indices": _has_more_outputs},
    "GridSample": {"of a volume": _has_rank_five},
    "LayerNormalization": {"with its statistics": _has_more_outputs},
    "Resize": {
        "in cubic mode": lambda node: node.attributes.get_string("mode", "") == "cubic",
        "with antialiasing": lambda node: node.attributes.get_int("antialias", 0),
    },
    "ScatterND": {"with a reduction": lambda node: node.attributes.get_string("reduction", "none") != "none"},
    "TopK": {
        "without sorting": lambda node: not node.attributes.get_int("sorted", 1),
        f"of more than {LARGEST_TOP_K} values": _takes_many,
    },
}
# The axis along which a weight may have several scales, by the operator that takes it.
CHANNEL_AXES: dict[str, Callable[[ir.Node], int | None]] = {
    "Conv": lambda node: 0,
    "ConvTranspose": lambda node: None,
    "Gemm": lambda node: 0 if node.attributes.get_int("transB", 0) else 1,
    "MatMul": lambda node: 1,
}


def unsupported(graph: ir.Graph) -> list[str]:
    """The operators, and forms of operators, that the graph uses and TensorRT lacks."""
    found = []
    for node in graph.all_nodes():
        if node.op_type in UNSUPPORTED:
            found.append(node.op_type)
        found += [f"{node.op_type} {form}" for form, has in RESTRICTIONS.get(node.op_type, {}).items() if has(node)]
        if node.op_type not in (QUANTIZE, DEQUANTIZE):
            values = [value for value in (*node.inputs, *node.outputs) if value and not _is_allowed(value, node)]
            found += [f"{node.op_type} on {str(value.dtype).lower()}" for value in values]
    return list(dict.fromkeys(found))


def quantization_faults(graph: ir.Graph) -> Iterator[str]:
    for node in graph.all_nodes():
        if node.op_type in (QUANTIZE, DEQUANTIZE) and (fault := _fault(node)):
            yield f"{node.op_type} {node.name} {fault}"


def _is_allowed(value: ir.Value, node: ir.Node) -> bool:
    if value.dtype == ir.DataType.UINT8:
        return node.op_type == "Cast" and (value.is_graph_input() or value.is_graph_output())
    return value.dtype is None or value.dtype in TYPES


def _fault(node: Any) -> str | None:
    source, *qparams = node.inputs
    if not all(each.is_initializer() for each in qparams):
        return "has a scale or zero point that is not constant"
    scale, zero_point = map(constant, qparams)
    if zero_point.dtype != np.int8 or zero_point.any() or zero_point.shape != scale.shape:
        return "has a zero point that is not an int8 0 for each scale"
    if not (np.isfinite(scale) & (scale > 0)).all():
        return "has a scale that is not positive and finite"
    if scale.ndim and (node.op_type == QUANTIZE or not source.is_initializer()):
        return "quantizes an activation per channel"
    for user, place in node.outputs[0].uses() if scale.ndim else ():
        axis = CHANNEL_AXES.get(user.op_type) if place == 1 else None
        if axis and axis(user) != node.attributes.get_int("axis", 1):
            return f"has scales along an axis that {user.op_type} does not take"
    return None
