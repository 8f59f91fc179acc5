"""The contenders that run an exported file, on as many threads as torch has."""

import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qconvert.export import export
from qconvert.export.runtimes.calls import FileCall, call_in_order, flat_inputs
from qconvert.runtime import CompiledModel
from qconvert.runtime.agreement import Tolerance

ANY_ERROR = Tolerance(math.inf, math.inf)  # the file is only timed, and the table shows its error


@dataclass
class ExportedModel:
    """It exports when the first runtime asks, and the others share the file."""

    open: Callable[[], CompiledModel]  # a new copy, since tracing a float class ends the use of its graphs
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    folder: Path

    @cached_property
    def call(self) -> FileCall:
        compiled, path = self.open(), self.folder / "model.onnx"
        inputs = flat_inputs(compiled, self.method, self.args, self.kwargs)
        with warnings.catch_warnings(action="ignore"):
            export(compiled, path, self.args, self.kwargs, method=self.method, tolerance=ANY_ERROR)
        return call_in_order(path, inputs)


def in_own_runtime(call: FileCall) -> Callable[[], Any]:
    """Every call starts from the same state."""
    return lambda: call.without_state(call.file.run(call.inputs))


def _openvino(exported: ExportedModel) -> Callable[[], Any]:
    # Importing OpenVINO sends a usage event over the network, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    call = exported.call
    core = openvino.Core()
    model = core.read_model(call.path)
    model.reshape({index: list(x.shape) for index, x in enumerate(call.inputs)})  # it is faster on static shapes
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: call.without_state(request.infer(call.inputs, share_inputs=True).to_tuple())


# The peers that run qconvert's own ONNX export, by the names of their packages.
ONNX_RUNTIMES: dict[str, Callable[[ExportedModel], Callable[[], Any]]] = {
    "onnxruntime": lambda exported: in_own_runtime(exported.call),
    "openvino": _openvino,
}
