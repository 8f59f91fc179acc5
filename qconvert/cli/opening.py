"""Builds a compiled model and its example arguments from the options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from qconvert.cli import terminal
from qconvert.cli.options import SharedOptions, is_export
from qconvert.evaluate.model_runner import ModelRunner
from qconvert.evaluate.runners import ExportRunner, Runner
from qconvert.formats import read
from qconvert.formats.inputs import bind, read_inputs, seeded_inputs
from qconvert.frontends import compile_model
from qconvert.frontends.input_scale import Arguments, quantized_if_needed, with_floats_quantized
from qconvert.model import Model
from qconvert.runtime import CompiledModel


def open_runner(path: Path, shared: SharedOptions, is_one_of_several: bool = False) -> Runner:
    """Opens a model, or an exported file in its own runtime."""
    if is_export(path):
        return ExportRunner(path)
    compiled = open_model(path, shared, is_one_of_several)
    return ModelRunner(compiled, shared.method, binder(compiled, shared.method), describe_setting(compiled))


def open_model(path: Path, shared: SharedOptions, is_one_of_several: bool = False) -> CompiledModel:
    return compiled_model(read(path, key=shared.key), shared, is_one_of_several)


def compiled_model(model: Model, shared: SharedOptions, is_one_of_several: bool = False) -> CompiledModel:
    """If a command opens several models, --model applies only to those that have no code of their own."""
    architecture = None
    if shared.architecture is not None and not (is_one_of_several and model.program):
        from qconvert.frontends.eager import import_architecture

        architecture = import_architecture(shared.architecture)
    return compile_model(
        model, architecture, shared.device, shared.backend, shared.engine, shared.module, shared.like_torch
    )


def binder(compiled: CompiledModel, method: str) -> Callable[[dict[str, Any]], Arguments]:
    """Returns a function from an input file's values to the method's arguments. It finds a submodule's scale once."""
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


def example_values(shared: SharedOptions) -> dict[str, Any]:
    """The values from --input or --shape. There are none if neither option is given."""
    return read_inputs(shared.input_path) if shared.input_path else seeded_inputs(shared.shapes)


def required_call(compiled: CompiledModel, shared: SharedOptions) -> Arguments:
    args, kwargs = binder(compiled, shared.method)(example_values(shared))
    if not (args or kwargs) and (parameters := compiled.parameters(shared.method)):
        raise click.UsageError(f"Give an example of {', '.join(parameters)}, by --input or --shape.")
    return args, kwargs


def describe_setting(compiled: CompiledModel) -> str:
    return f"engine {compiled.engine.describe()}, backend {compiled.backend.name}, device {compiled.device}"
