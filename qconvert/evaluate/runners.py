"""Calls a model or an exported file on the values of an input file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.errors import about
from qconvert.evaluate.recording import record
from qconvert.frontends.input_scale import Arguments
from qconvert.ir import Graph
from qconvert.messages import listed
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.runtime.failures import warn
from qconvert.script.values import leaves, named_leaves
from qconvert.tensors import output_arrays


class Runner(ABC):
    file: str
    setting: str  # names the engine and backend, or the runtime, for the user
    has_state = False  # whether it is known to carry values from one call to the next
    # The batch sizes to try if the model refuses the requested one. A trace does not declare a fixed batch size.
    batch_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32)

    @abstractmethod
    def outputs(self, values: dict[str, Any]) -> list[Array]:
        """The outputs of one call, flattened in order and dequantized."""


class ModelRunner(Runner):
    def __init__(
        self, model: CompiledModel, method: str, arguments: Callable[[dict[str, Any]], Arguments], setting: str
    ) -> None:
        self.model, self.method, self.arguments = model, method, arguments
        self.file, self.setting = str(model.path), setting

    def outputs(self, values: dict[str, Any]) -> list[Array]:
        with about(file=self.file):
            return arrays_of(self.model.call(self.method, *self.arguments(values)))

    def record(self, values: dict[str, Any]) -> Graph:
        with about(file=self.file):
            return record(self.model, self.method, *self.arguments(values))


class ExportRunner(Runner):
    def __init__(self, path: Path) -> None:
        from qconvert.export import file_calls as calls  # only now, since the runtimes are slow to import

        exported = calls.open_exported(path)
        self._call_with, self._state_path = partial(calls.call_with, path, file=exported), calls.state_path(path)
        self.file, self.setting = str(path), f"runtime {exported.runtime}"
        self.batch_sizes = [size for port in exported.inputs for size in port.shape[:1] if size]

    def outputs(self, values: dict[str, Any]) -> list[Array]:
        call = self._call_with(values)
        if call.state_count and not self.has_state:
            self.has_state, self.setting = True, f"{self.setting}, first state from {self._state_path}"
        return list(map(np.asarray, leaves(call.outputs())))


def arrays_of(result: Any) -> list[Array]:
    outputs = [(name, output_arrays(leaf)) for name, leaf in named_leaves("output", result)]
    if left_out := [name for name, arrays in outputs if not arrays]:
        warn("", f"{listed(left_out)} is left out: it is neither a tensor, a number nor a string.")
    return [array for _, arrays in outputs for array in arrays]
