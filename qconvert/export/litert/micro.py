"""What TFLite Micro has of the operators that the converter writes, as found by running each in it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qconvert.export.litert.graph import BuiltinOperator, LiteGraph, Tensor
from qconvert.export.litert.passes import subgraphs
from qconvert.messages import listed

# The operators, by the types that they take. The type of a shape, an axis or a bias does not count.
_BY_TYPES = {
    "float32": """ABS AVERAGE_POOL_2D BATCH_MATMUL CEIL COS CUMSUM EXP FLOOR FLOOR_DIV FLOOR_MOD HARD_SWISH LOG
        LOG_SOFTMAX NEG ROUND RSQRT SIN SOFTMAX SQRT SUM""",
    "float32 int8": """CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED GATHER LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN REDUCE_MAX
        REDUCE_MIN RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR TANH TRANSPOSE_CONV""",
    "float32 int8 uint8": "DEQUANTIZE QUANTIZE",
    "float32 int8 int16": "SELECT_V2 TRANSPOSE",
    "float32 int8 int32": "ADD ARG_MAX ARG_MIN DIV MUL SUB WHILE",
    "float32 int8 int16 int32": "DYNAMIC_UPDATE_SLICE PAD PADV2",
    "float32 int8 int16 int32 bool": "CAST SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 int64": "MAXIMUM MINIMUM",
    "float32 int8 int16 int32 int64 bool": "BROADCAST_TO CONCATENATION RESHAPE",
    "float32 int8 int32 int64 bool": "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR",
}
TYPES = {code: types.split() for types, codes in _BY_TYPES.items() for code in codes.split()}
HIGHEST_RANKS = {
    **dict.fromkeys(["BROADCAST_TO", "PAD", "PADV2", "SLICE", "TRANSPOSE"], 5),
    **{"CONCATENATION": 6, "DYNAMIC_UPDATE_SLICE": 6, "STRIDED_SLICE": 4},
}
MOST_CONCATENATED = 10


def _type(tensor: Tensor) -> str:
    return str(tensor.as_written.dtype).removeprefix("torch.")


def _is_per_channel(operator: Any) -> bool:
    element = operator.inputs[0].element
    return bool(np.ptp(element.scale) or np.ptp(element.zero_point))


# The other uses that it lacks, each with the words for it.
LACKING: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "CONCATENATION": (f"of more than {MOST_CONCATENATED} tensors", lambda each: len(each.inputs) > MOST_CONCATENATED),
    "DEQUANTIZE": ("per channel (it gives wrong numbers, and no error)", _is_per_channel),
    "FULLY_CONNECTED": ("of a dynamic layer", lambda each: _type(each.inputs[0]) != _type(each.inputs[1])),
    "GATHER": ("with int64 indices", lambda each: _type(each.inputs[1]) == "int64"),
}


def micro_note(graph: LiteGraph, lists_operators: bool) -> Iterator[str]:
    """A program for Micro registers each operator by its name, so with `lists_operators` those are given."""
    operators = [operator for each in subgraphs(graph) for operator in each.operators]
    if lacking := sorted(filter(None, map(_lacking_use, operators))):
        yield f"TFLite Micro lacks: {listed(lacking, len(lacking))}"
    elif lists_operators:
        yield f"TFLite Micro has its operators: {', '.join(sorted({each.code for each in operators}))}"


def _lacking_use(operator: BuiltinOperator) -> str | None:
    if (code := operator.code) not in TYPES:
        return code
    has_data_first = code not in ("SELECT_V2", "TRANSPOSE_CONV")
    tensors = [each for each in (*operator.inputs[:has_data_first], *operator.outputs) if each]
    if odd := [_type(each) for each in tensors if _type(each) not in TYPES[code]]:
        return f"{code} with {odd[0]}"
    if code in HIGHEST_RANKS and (rank := len(tensors[0].shape)) > HIGHEST_RANKS[code]:
        return f"{code} of {rank} axes"
    return f"{code} {LACKING[code][0]}" if code in LACKING and LACKING[code][1](operator) else None
