"""onnxruntime's operators as functions of NumPy arrays."""

from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from qconvert.model.arrays import Array

OPSET, IR_VERSION = 20, 9
MICROSOFT = "com.microsoft"
MICROSOFT_OPERATORS = frozenset(
    """MatMulIntegerToFloat QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu
    QLinearMul QLinearSigmoid""".split()
)
FATAL_ONLY = 4


class NoAnswer(Exception):
    """The node has no defined result on this input."""


def run(operator: str, *inputs: Any, **attributes: Any) -> Array:
    """Run one ONNX operator. None marks an omitted optional input, and a Python float becomes float32."""
    arrays = {
        f"in{index}": np.asarray(value, np.float32 if type(value) is float else None, order="C")
        for index, value in enumerate(inputs)
        if value is not None
    }
    types = tuple(
        (name, arrays[name].dtype) if name in arrays else None for name in map("in{}".format, range(len(inputs)))
    )
    settings = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in attributes.items())
    return _session(operator, types, settings).run(None, arrays)[0]


@lru_cache(256)
def _session(
    operator: str, types: tuple[Any, ...], attributes: tuple[tuple[str, Any], ...]
) -> onnxruntime.InferenceSession:
    names = [each[0] if each else "" for each in types]
    domain = MICROSOFT if operator in MICROSOFT_OPERATORS else ""
    node = helper.make_node(operator, names, ["out"], domain=domain, **dict(attributes))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in filter(None, types)
    ]
    graph = helper.make_graph([node], operator, inputs, [helper.make_empty_tensor_value_info("out")])
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    # Many sessions stay open, so none may keep threads or memory of its own.
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
