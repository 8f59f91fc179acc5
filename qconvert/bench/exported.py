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

from qconvert.agreement import Tolerance
from qconvert.bench.requests import Contender, Once, Request
from qconvert.errors import about
from qconvert.export.encodings import DecodedFile
from qconvert.export.example import Example, flat_inputs
from qconvert.export.exporter import export
from qconvert.export.file_calls import FileCall, call_in_order
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel

ANY_ERROR = Tolerance(math.inf, math.inf)  # the file is only timed, and the table shows its error


@dataclass
class ExportedModel:
    """Exports the model when the first runtime asks for it. The other runtimes share that file."""

    open: Callable[[], CompiledModel]  # a new copy, whose state the other contenders do not change
    method: str
    bind: Callable[[Request], tuple[list[Any], dict[str, Any]]]
    example: Request
    changing_axes: list[tuple[int, int]]
    folder: Path

    @cached_property
    def compiled(self) -> CompiledModel:
        return self.open()

    @cached_property
    def call(self) -> FileCall:
        path, example = self.folder / "model.onnx", self.bind(self.example)
        names = list(Example.of(self.compiled, self.method, *example).inputs)
        inputs, dynamic = self.inputs(self.example), [(names[index], axis) for index, axis in self.changing_axes]
        with warnings.catch_warnings(action="ignore"):
            export(self.compiled, path, *example, method=self.method, dynamic=dynamic, tolerance=ANY_ERROR)
        return call_in_order(path, inputs)

    def inputs(self, request: Request) -> list[Array]:
        return flat_inputs(self.compiled, self.method, *self.bind(request))


def in_own_runtime(
    first: FileCall, inputs: Callable[[Request], list[Array]], run: Callable[..., Any] | None = None
) -> Contender:
    """A contender that runs an exported file, always from the same state. `run` replaces the file's own runtime."""

    def contender(request: Request) -> Once:
        with about(file=first.path):
            call = first.with_inputs(inputs(request))
        if isinstance(file := call.file, DecodedFile):  # its user has the inputs in its form, so that is not timed
            encoded = file.encoded(call.inputs)
            return lambda: call.without_state(file.decoded(file.file.run(encoded)))
        return lambda: call.without_state((run or call.file.run)(call.inputs))

    return contender


def _openvino(exported: ExportedModel) -> Contender:
    # Importing OpenVINO sends a usage event over the network, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    call = exported.call
    core = openvino.Core()
    model = core.read_model(call.path)
    if not exported.changing_axes:
        model.reshape({index: list(x.shape) for index, x in enumerate(call.inputs)})  # it is faster on static shapes
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return in_own_runtime(call, exported.inputs, lambda arrays: request.infer(arrays, share_inputs=True).to_tuple())


# The peers that run qconvert's own ONNX export, by the names of their packages.
ONNX_RUNTIMES: dict[str, Callable[[ExportedModel], Contender]] = {
    "onnxruntime": lambda exported: in_own_runtime(exported.call, exported.inputs),
    "openvino": _openvino,
}
