"""ONNX and .pt2 files without a quantized operator, for a runtime or converter that has none."""

from functools import partial

import torch

from qconvert.export.passes.decompositions import FOR_ONNX
from qconvert.export.passes.lower import lower
from qconvert.export.passes.to_float import FLOAT_TABLES, FLOAT_WEIGHTS, to_float
from qconvert.export.passes.to_qdq import to_qdq
from qconvert.export.targets import onnx_file, pt2_file
from qconvert.export.targets.base import Request, Target, Written


def write_onnx(request: Request) -> Written:
    onnx_file.save(onnx_file.convert(request.trace), request.path)
    return Written(onnx_file.load(request.path), notes=_notes(request))


def write_pt2(request: Request) -> Written:
    return pt2_file.write(request)._replace(notes=_notes(request))


def _notes(request: Request) -> list[str]:
    values = (node.meta.get("val") for node in request.trace.program.graph.nodes if node.users)
    if any(getattr(value, "dtype", None) in (torch.int8, torch.uint8) for value in values):
        return ["the model's own code uses 8-bit integers that are not quantized tensors, and those stay"]
    return []


PASSES = to_qdq, to_float, partial(lower, primitives=FLOAT_WEIGHTS, rules=FLOAT_TABLES)
ONNX = Target(".onnx", PASSES, write_onnx, "float", FOR_ONNX, keeps_rounding=False)
PT2 = Target(".pt2", PASSES, write_pt2, "float", keeps_rounding=False)
