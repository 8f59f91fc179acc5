"""The formats that `export` writes. Each is a list of passes and a writer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qconvert.export.exact.rules import IntegerPrimitives
from qconvert.export.executorch import lowering as xnnpack
from qconvert.export.executorch import portable
from qconvert.export.executorch import runner as pte_runner
from qconvert.export.executorch import writer as pte
from qconvert.export.litert import lowering as litert
from qconvert.export.litert import writer as tflite
from qconvert.export.litert.runner import require_litert
from qconvert.export.onnx import writer as onnx
from qconvert.export.onnx.exact import ONNX_INTEGERS
from qconvert.export.onnx.lowering import lower_to_onnx
from qconvert.export.onnx.tensorrt import writer as tensorrt
from qconvert.export.onnx.tensorrt.lowering import lower_to_tensorrt, to_fake_quantized
from qconvert.export.passes.decompositions import FOR_EXACT_ONNX, FOR_ONNX, FOR_TENSORRT
from qconvert.export.passes.layers import fit_biases
from qconvert.export.passes.lower import lower
from qconvert.export.passes.to_float import lower_to_float, to_float
from qconvert.export.passes.to_qdq import to_qdq
from qconvert.export.pt2 import writer as pt2
from qconvert.export.pt2.pt2e_lowering import lower_to_pt2e, requantize_concatenated
from qconvert.export.target import Request, Target, Written

TO_FLOAT = to_qdq, to_float, lower_to_float
FOR_PHONES: dict[str, Any] = {"has_dynamic_axes": False, "has_branches": False}


def _noting_own_bytes(write: Callable[[Request], Written], request: Request) -> Written:
    values = (node.meta.get("val") for node in request.trace.program.graph.nodes if node.users)
    has_bytes = any(getattr(value, "dtype", None) in (torch.int8, torch.uint8) for value in values)
    note = "the model's own code uses 8-bit integers that are not quantized tensors, and those stay"
    return write(request)._replace(notes=[note] if has_bytes else [])


_TARGETS = [
    Target(
        ".onnx",
        [fit_biases, to_qdq, lower_to_onnx],
        onnx.write,
        decompositions=FOR_ONNX,
        fallback="exact",
        options=("io", "opset"),
        takes_uint8=True,
    ),
    Target(
        ".onnx",
        [lower_to_onnx],
        onnx.write,
        "exact",
        FOR_EXACT_ONNX,
        exact=ONNX_INTEGERS,
        options=("io", "opset"),
        takes_uint8=True,
    ),
    Target(
        ".onnx",
        TO_FLOAT,
        partial(_noting_own_bytes, onnx.write_as_traced),
        "float",
        FOR_ONNX,
        options=("opset",),
        keeps_rounding=False,
    ),
    Target(
        ".onnx",
        [fit_biases, to_qdq, to_fake_quantized, lower_to_tensorrt],
        tensorrt.write,
        "tensorrt",
        FOR_TENSORRT,
        options=("opset",),
        keeps_rounding=False,
    ),
    Target(".pt2", [lower], pt2.write, exact=IntegerPrimitives(), has_output_names=False),
    Target(".pt2", TO_FLOAT, partial(_noting_own_bytes, pt2.write), "float", keeps_rounding=False),
    Target(".pt2", [fit_biases, requantize_concatenated, to_qdq, lower_to_pt2e], pt2.write_pt2e, "pt2e"),
    Target(
        ".pte",
        [
            xnnpack.convolutions_in_2d,
            xnnpack.within_int8_limits,
            requantize_concatenated,
            to_qdq,
            xnnpack.lower_to_xnnpack,
        ],
        pte.write,
        decompositions=portable.WHILE_TRACING,
        has_output_names=False,
        shows_layers=False,
        require=pte_runner.runtime,
        **FOR_PHONES,
    ),
    Target(
        ".tflite",
        [fit_biases, litert.symmetric_weights, to_qdq, litert.lower_to_int8],
        partial(tflite.write, keeps_integers=True),
        options=("io", "channels_last"),
        require=require_litert,
        **FOR_PHONES,
    ),
    Target(
        ".tflite",
        [to_qdq, to_float, litert.lower_to_float],
        partial(tflite.write, keeps_integers=False),
        "float",
        options=("channels_last",),
        keeps_rounding=False,
        require=require_litert,
        **FOR_PHONES,
    ),
]
TARGETS = {(target.suffix, target.variant): target for target in _TARGETS}
SUFFIXES = list(dict.fromkeys(suffix for suffix, _ in TARGETS))
