"""Builds a compiled model and its example arguments from the options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from qconvert.cli import options, terminal
from qconvert.evaluate.runners import ModelRunner
from qconvert.formats import read
from qconvert.frontends import compile_model
from qconvert.frontends.input_scale import Arguments, quantized_if_needed, with_floats_quantized
from qconvert.model import Model
from qconvert.runtime import CompiledModel
from qconvert.runtime.agreement import Tolerance
from qconvert.runtime.inputs import bind, read_inputs, seeded_inputs


def open_model(file: Path, *, key: str | None = None, **choices: Any) -> CompiledModel:
    return compiled_model(read(file, key=key), **choices)


def compiled_model(model: Model, architecture: str | None = None, **choices: Any) -> CompiledModel:
    """`architecture` is the PKG:NAME of --model. `choices` are the device, backend, engine, module and like_torch."""
    if architecture is None:
        return compile_model(model, **choices)
    from qconvert.frontends.eager import import_architecture

    return compile_model(model, import_architecture(architecture), **choices)


def example_call(
    compiled: CompiledModel, method: str, input_path: Path | None, shapes: Sequence[tuple[tuple[int, ...], str]] = ()
) -> tuple[list[Any], dict[str, Any]]:
    """The method's args and kwargs, from `--input` or `--shape`. Both are empty if neither option is given."""
    return binder(compiled, method)(example_values(input_path, shapes))


def binder(compiled: CompiledModel, method: str) -> Callable[[dict[str, Any]], Arguments]:
    """A function from an input file's values to the method's arguments. It looks for a submodule's scale only once."""
    module, is_first, qparams = compiled.source.root_name, True, None

    def arguments(values: dict[str, Any]) -> Arguments:
        nonlocal is_first, qparams
        given = bind(values, compiled.parameters(method))
        if not (module and is_first):
            return with_floats_quantized(compiled, given, qparams) if qparams else given
        is_first = False
        given, qparams = quantized_if_needed(compiled, method, given)
        if qparams:
            terminal.note(
                f"{module} takes quantized input, so the floats are quantized as in the whole model: "
                f"scale {qparams.scale:.6g}, zero point {qparams.zero_point}"
            )
        return given

    return arguments


def example_values(input_path: Path | None, shapes: Sequence[tuple[tuple[int, ...], str]] = ()) -> dict[str, Any]:
    options.check_example(input_path, shapes)
    return read_inputs(input_path) if input_path else seeded_inputs(shapes)


def required_call(
    compiled: CompiledModel, method: str, input_path: Path | None, shapes: Sequence[tuple[tuple[int, ...], str]]
) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = example_call(compiled, method, input_path, shapes)
    if not (args or kwargs) and (parameters := compiled.parameters(method)):
        raise click.UsageError(f"Give an example of {', '.join(parameters)}, by --input or --shape.")
    return args, kwargs


def tolerance_of(mean_error: float | None, worst_error: float | None) -> Tolerance:
    return Tolerance(**{name: x for name, x in (("mean", mean_error), ("worst", worst_error)) if x is not None})


def runner_of(compiled: CompiledModel, method: str) -> ModelRunner:
    return ModelRunner(compiled, method, binder(compiled, method), choices(compiled))


def choices(compiled: CompiledModel) -> str:
    return f"engine {compiled.engine.describe()}, backend {compiled.backend.name}, device {compiled.device}"
