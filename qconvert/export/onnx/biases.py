"""Stores each static layer's bias as int32, for an older onnxruntime.

A recent one rounds a float bias in this way when it loads the file. An older one runs that layer in float instead,
which takes five times as long.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from qconvert.export.onnx.saturation import add_initializer

INT32_MAX = 2**31 - 1


def round_biases(graph: ir.Graph) -> None:
    layers: list[Any] = [node for node in graph.all_nodes() if node.op_type in ("Conv", "Gemm")]
    for node in layers:
        x, weight, bias = (*node.inputs, None)[:3]
        input_scale, weight_scale = _scale(x), _scale(weight)
        if input_scale is None or weight_scale is None or not (bias and bias.is_initializer()):
            continue
        scale, floats = input_scale * weight_scale, bias.const_value.numpy()
        if floats.ndim == 1 and _is_quantized_next(node) and (np.abs(floats) < scale * np.float64(INT32_MAX)).all():
            steps = np.rint(floats / scale.astype(np.float64)).astype(np.int32)
            parts = {"int32": steps, "scale": scale, "zero_point": np.zeros_like(scale, np.int32)}
            operands = [add_initializer(graph, f"{bias.name}_{role}", part) for role, part in parts.items()]
            node.prepend(dequantized := ir.node("DequantizeLinear", operands, {"axis": 0}))
            node.replace_input_with(2, dequantized.outputs[0])


def _scale(value: Any) -> Any:
    """The scale of the DequantizeLinear that gives this value, if there is one and that is constant."""
    node = value.producer()
    is_known = node and node.op_type == "DequantizeLinear" and node.inputs[1].is_initializer()
    return node.inputs[1].const_value.numpy() if is_known else None


def _is_quantized_next(node: ir.Node) -> bool:
    users = node.outputs[0].consumers()
    return bool(users) and all(
        user.op_type == "QuantizeLinear" or (user.op_type == "Relu" and _is_quantized_next(user)) for user in users
    )
