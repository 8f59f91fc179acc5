"""Builds a compiled model and its example arguments from the options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from qconvert.cli import terminal
from qconvert.cli.options import SharedOptions, is_export
from qconvert.errors import about
from qconvert.evaluate.model_runner import ModelRunner
from qconvert.evaluate.runners import ExportRunner, Runner
from qconvert.formats import read
from qconvert.formats.checkpoint.pickled_graph import without_own_program
from qconvert.formats.inputs import bind
from qconvert.frontends import compile_model
from qconvert.frontends.input_scale import Arguments, quantized_if_needed, with_floats_quantized
from qconvert.frontends.own_example import ExampleSearch
from qconvert.messages import listed
from qconvert.model import Model
from qconvert.runtime import CompiledModel
from qconvert.shapes import ExampleCall, InputSignature
from qconvert.shapes.example import doubts


def open_runner(path: Path, shared: SharedOptions, is_one_of_several: bool = False) -> Runner:
    """Opens a model, or an exported file in its own runtime."""
    if is_export(path):
        return ExportRunner(path)
    return model_runner(open_model(path, shared, is_one_of_several), shared)


def model_runner(compiled: CompiledModel, shared: SharedOptions) -> ModelRunner:
    return ModelRunner(compiled, shared.method, binder(compiled, shared.method), describe_setting(compiled))


def open_model(path: Path, shared: SharedOptions, is_one_of_several: bool = False) -> CompiledModel:
    return compiled_model(read(path, key=shared.key), shared, is_one_of_several)


def compiled_model(model: Model, shared: SharedOptions, is_one_of_several: bool = False) -> CompiledModel:
    """If a command opens several models, --model applies only to those that have no code of their own."""
    architecture = None
    program = (without_own_program(model) if shared.module else model).program  # a pickle's has no submodules
    if shared.architecture is not None and not (is_one_of_several and program):
        from qconvert.frontends.eager import import_architecture

        architecture = import_architecture(shared.architecture, model)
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


class OpenedModel(NamedTuple):
    compiled: CompiledModel
    inputs: Callable[[], dict[str, Any]]  # a function, since a large input file may be read in batches instead
    example: ExampleCall | None  # if the inputs are not the user's


def open_with_input(path: Path, shared: SharedOptions, is_one_of_several: bool = False) -> OpenedModel:
    """Without --input and --shape, the input comes from what the file shows."""
    model = read(path, key=shared.key)
    compiled = compiled_model(model, shared, is_one_of_several)
    if shared.shapes and not shared.module and shared.method in model.methods:
        _check_rows(InputSignature(model, shared.method), [shape for shape, _ in shared.shapes], path)
    if shared.has_input or not (parameters := compiled.parameters(shared.method)):
        return OpenedModel(compiled, shared.given_inputs, None)
    with about(file=path):
        example = ExampleSearch(model, compiled, shared.method).find()
    if example is None:
        request = f"Give an example of {listed(parameters, 4)}, by --input or --shape."
        raise click.UsageError(f"{request} The file does not show enough to make one.")
    terminal.note(f"{path}: {describe_example(example)}")
    return OpenedModel(compiled, partial(values_of, example, compiled, shared.method), example)


def _check_rows(signature: InputSignature, shapes: list[Any], path: Path) -> None:
    example = next(signature.examples(), None) if signature.splits_samples(shapes) else None
    if example and not signature.splits_samples([each.shape for each in example.inputs]):  # else rows are meant
        terminal.show_warning(
            f"{path}: at this shape, a view in the model does not give each sample one row."
            + f" It does at {example.options}." * bool(example.options)
        )


def values_of(example: ExampleCall, compiled: CompiledModel, method: str) -> dict[str, Any]:
    args, kwargs = example.call(compiled.parameters(method))
    return {f"arr_{index}": value for index, value in enumerate(args)} | kwargs


def describe_example(example: ExampleCall) -> str:
    shapes = listed((f"{each.name} {'x'.join(map(str, each.shape or ()))}".rstrip() for each in example.inputs), 4)
    if example.has_stored_values:
        return f"no input was given, so the example that the file holds is used ({shapes})"
    if not example.guessed:
        return f"no input was given, so seeded values are used, in the shape that the file shows ({shapes})"
    return (
        f"no input was given, so seeded values are used, in a shape that it takes ({shapes}); {doubts(example.guessed)}"
    )


def describe_setting(compiled: CompiledModel) -> str:
    return f"engine {compiled.engine.describe()}, backend {compiled.backend.name}, device {compiled.device}"
