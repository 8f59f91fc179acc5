"""One model's verification, from its steps to its outputs."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.engines import choose_engine
from qconvert.errors import QconvertWarning, about
from qconvert.model import Convolution, Layer, Linear, Model, SparseLinear
from qconvert.model.arrays import Array
from qconvert.runtime.agreement import Tolerance
from qconvert.runtime.backends import choose_backend, choose_device
from qconvert.runtime.calls import Observer
from qconvert.runtime.run import explained
from qconvert.runtime.runnable import Runnable
from qconvert.runtime.tensors import flat_arrays
from qconvert.verify import end_to_end, hazards
from qconvert.verify.layouts import has_right_layout
from qconvert.verify.report import Report
from qconvert.verify.seeded import UNUSED_GRID, Seeder
from qconvert.verify.steps import Checker


@dataclass
class Example:
    """A model that runs, and a caller's arguments for it."""

    runner: Runnable
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def inputs(self) -> list[Array]:
        """As an exported model takes them."""
        from qconvert.export import ports

        return flat_arrays(ports.Example.of(self.runner, self.method, self.args, self.kwargs).inputs)

    def outputs(self, observer: Observer) -> list[Array]:
        with warnings.catch_warnings(), about(file=self.runner.path):
            warnings.filterwarnings("ignore", ".*torch.cat is given", QconvertWarning)  # it becomes a hazard
            given = self.runner.arguments(self.method, self.args, self.kwargs)
            return flat_arrays(self.runner.interpret(self.method, *given, observer))


def verify(
    model: Model,
    example: Example | None = None,
    *,
    expect: Path | None = None,
    against: Example | Model | Path | None = None,
    tolerance: Tolerance = Tolerance(),  # noqa: B008
    max_steps: int = 1,
    strict: bool = False,
    engine: str | None = None,
    backend: str | None = None,
    device: str = "cpu",
) -> Report:
    """With an `example`, its runner decides the engine, backend and device.

    `against` is another model's example, or an ONNX file; or, without an example, a model to compare weights with.
    """
    if example:
        kernels = example.runner.backend
    else:
        kernels = choose_backend(backend, choose_engine(model, engine), choose_device(device))
    report = Report(str(model.path), kernels.engine.name, kernels.name, str(kernels.device), max_steps, strict)
    checker = Checker(report, kernels.engine)
    if example:
        _check_example(example, checker, expect, against, tolerance)
    elif isinstance(against, Model):
        report.comparisons.append(end_to_end.same_weights(model, against))
    # A layer that is held under several names is checked under the first.
    first_names = {layer: name for name, layer in reversed(model.layers.items())}
    layers = {name: layer for name, layer in model.layers.items() if first_names[layer] == name}
    unreached = {name: layer for name, layer in layers.items() if not checker.has_reached(name, layer)}
    _check_alone(unreached, checker, Seeder(model, kernels), has_input=example is not None)
    for name, layer in layers.items():
        if isinstance(layer, Convolution | Linear) and not has_right_layout(kernels.engine, layer):
            reason = f"its packed weight is not in the layout of {report.engine}"
            checker.add(layer=name, operator="layout", verdict="failed", reason=reason)
    if any((step.oracle or "").startswith("float") for step in report.steps):
        report.notes.append(
            "An oracle marked float is onnxruntime's float operator, between DequantizeLinear and QuantizeLinear "
            "where the step takes integers: onnxruntime has no quantized one that fits."
        )
    return report


def _check_example(example: Example, checker: Checker, expect: Path | None, against: Any, tolerance: Tolerance) -> None:
    comparisons, trace = checker.report.comparisons, end_to_end.Trace(checker)
    expected = end_to_end.recorded_outputs(expect) if expect else None
    outputs = example.outputs(trace if isinstance(against, Example) else checker)
    if expected is not None:
        comparisons.append(end_to_end.comparison("expect", str(expect), outputs, expected, tolerance))
    if isinstance(against, Path):
        theirs = end_to_end.onnx_outputs(against, example.inputs())
        comparisons.append(end_to_end.comparison("against", str(against), outputs, theirs, tolerance))
    elif isinstance(against, Example):
        other, reference = end_to_end.Trace(), f"{against.runner.path} on {against.runner.engine.name}"
        comparisons.append(end_to_end.comparison("against", reference, outputs, against.outputs(other), tolerance))
        comparisons[-1].first_difference = trace.first_difference(other)


def _check_alone(layers: dict[str, Layer], checker: Checker, seeder: Seeder, has_input: bool) -> None:
    for name, layer in layers.items():
        with explained("the check on seeded inputs", name, []):
            for call in seeder.calls(name, layer):
                checker(call, seeded=True)
        # Which scale feeds a layer is not known, so the worst that the model has stands in.
        scales = [grid[0] for owner, grid in seeder.grids.items() if owner != name and grid != UNUSED_GRID]
        if scales and isinstance(layer, Convolution | Linear | SparseLinear) and False in seeder.ways(name, layer):
            checker.warn(hazards.bias_overflow(name, layer, min(scales), "the model's least activation scale"))
    notes = checker.report.notes
    if not has_input:
        notes.append(
            "Each layer was checked alone, on seeded inputs that include the extremes. "
            "With --input, the steps between layers and any weights that are packed as the model runs are checked too."
        )
    elif layers:
        notes.append(f"The input did not reach {len(layers)} of the layers. They were checked on seeded inputs.")
    if any(isinstance(layer, Convolution) and not layer.geometry for layer in layers.values()):
        notes.append(
            "A state dict holds no geometry, so its convolutions were checked with stride 1 and one group. "
            "--model with --input checks the true geometry."
        )
