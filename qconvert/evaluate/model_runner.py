"""Calls a model on the values of an input file."""

from collections.abc import Callable
from typing import Any

from qconvert.errors import about
from qconvert.evaluate.recording import record
from qconvert.evaluate.runners import Runner
from qconvert.frontends.input_scale import Arguments
from qconvert.ir import Graph
from qconvert.messages import listed, warn
from qconvert.model.arrays import Array
from qconvert.runtime import CompiledModel
from qconvert.script.values import named_leaves
from qconvert.tensors import output_arrays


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


def arrays_of(result: Any) -> list[Array]:
    outputs = [(name, output_arrays(leaf)) for name, leaf in named_leaves("output", result)]
    if left_out := [name for name, arrays in outputs if not arrays]:
        warn("", f"{listed(left_out)} is left out: it is neither a tensor, a number nor a string.")
    return [array for _, arrays in outputs for array in arrays]
