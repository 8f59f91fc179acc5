"""Compares a model with an exported file, in that file's own runtime."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from qconvert.agreement import DEFAULT_TOLERANCE, Tolerance
from qconvert.errors import Unsupported, about
from qconvert.export.capture import capture
from qconvert.export.checks.layers import check_layers
from qconvert.export.example import Example
from qconvert.export.file_calls import call_in_order
from qconvert.export.state_search import with_state
from qconvert.messages import quietly
from qconvert.runtime import CompiledModel
from qconvert.tensors import flat_arrays
from qconvert.verify.end_to_end import comparison
from qconvert.verify.outputs import Output, named_outputs
from qconvert.verify.report import Comparison, Difference


def compare_with_export(
    path: Path,
    model: CompiledModel,
    method: str,
    args: list[Any],
    kwargs: dict[str, Any],
    outputs: list[Output],
    tolerance: Tolerance,
) -> Comparison:
    """`outputs` come from the model's first call. `model` must not have been called, so that it has its first state.

    The runtime has its default settings, so that the comparison shows any saturation on this CPU.
    """
    model.move_to("cpu")
    example = Example.of(model, method, args, kwargs)
    call = call_in_order(path, flat_arrays(example.inputs))
    results, names = call.without_state(call.outputs()), call.without_state(call.file.outputs)
    theirs = named_outputs(dict(zip(names, results, strict=True)) if len(set(names) - {""}) == len(names) else results)
    found = comparison("against", str(path), outputs, theirs, tolerance)
    with about(file=path):
        try:
            with quietly():
                graph = capture(_as_exported(example, len(call.inputs)) if call.state_count else example, set()).graph
        except Unsupported:  # qconvert cannot export this model, so the file has no layers to compare
            return found
        layers = check_layers(graph, model.backend, call.file, call.inputs)
        if layers and layers.first_difference:
            found.first_difference = Difference(*layers.first_difference)
        # If the user gave limits, only the outputs decide.
        if found.passed and found.first_difference and tolerance == DEFAULT_TOLERANCE:
            # The file may be for another engine or for TensorRT, so it fails only on differences beyond rounding.
            layers = check_layers(graph, model.backend, call.file, call.inputs, keeps_rounding=False)
            if layers and layers.first_difference:
                found.passed, found.first_difference = False, Difference(*layers.first_difference)
    return found


def _as_exported(example: Example, inputs: int) -> Example:
    """With its state as inputs. An export quantizes quantized state anew, which counts in the names of its layers."""
    initial = example.snapshot()
    with torch.no_grad(), suppress(Unsupported):
        if len((stateful := with_state(example, initial, ())).inputs) == inputs:
            return stateful
    initial.restore()
    return example
