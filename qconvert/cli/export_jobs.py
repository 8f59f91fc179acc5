"""Exports one file, or each of many into a folder."""

import gc
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from qconvert.cli import batch, options, terminal
from qconvert.cli.destinations import Destination, in_folder
from qconvert.errors import BadInput, QconvertWarning
from qconvert.formats import read
from qconvert.formats.files import is_same_file, reading
from qconvert.formats.suffixes import EXPORT_SUFFIXES
from qconvert.messages import counted

if TYPE_CHECKING:
    from qconvert.export import Exported

# A process needs torch and the runtime, and several float copies of the int8 weights.
PROCESS_BYTES, BYTES_PER_FILE_BYTE = 1 << 30, 40


@dataclass
class ExportOptions:
    """The options that apply to each file."""

    input_path: Path | None
    shapes: list[tuple[tuple[int, ...], str]]
    dynamic: list[tuple[str, int]]
    target: str | None
    weights: Literal["int8", "uint8", "float"] | None
    output_names: list[str]
    mean_error: float | None
    worst_error: float | None
    module: str | None
    method: str
    architecture: str | None
    engine: str | None
    key: str | None


def example_beside(file: Path) -> Path | None:
    """The example for model.pt is model.pt.npz, or else model.npz."""
    names = (file.name, file.stem, file.name.removesuffix(".pth.tar"))
    return next(filter(os.path.isfile, (file.parent / f"{name}.npz" for name in names)), None)


def export_file(
    file: Path, output: Path, request: ExportOptions, others: Sequence[Path] = (), in_batch: bool = False
) -> list[str]:
    """Returns the lines to print. `others` are more inputs that must not be replaced."""
    from qconvert.cli.opening import compiled_model, required_call, tolerance_of
    from qconvert.export import export

    model = read(file, key=request.key)
    architecture = None if in_batch and model.program else request.architecture
    compiled = compiled_model(model, architecture, engine=request.engine, module=request.module)
    del model  # the compiled model keeps what it needs
    args, kwargs = required_call(compiled, request.method, request.input_path, request.shapes)
    has_limits = (request.mean_error, request.worst_error) != (None, None)
    done = export(
        compiled,
        output,
        args,
        kwargs,
        method=request.method,
        dynamic=request.dynamic,
        target=request.target,
        weights=request.weights,
        output_names=request.output_names,
        tolerance=tolerance_of(request.mean_error, request.worst_error) if has_limits else None,
        sources=[path for path in (file, request.input_path, *others) if path],
    )
    return _described(done, output, compiled.engine.name)


def export_into(paths: Sequence[Path], folder: Path, suffix: str, request: ExportOptions, jobs: int | None) -> int:
    """Mirror the models under `paths` in `folder`, and return the exit status."""
    from qconvert.cli.workers import affordable_processes
    from qconvert.export import TARGETS

    # What would fail for every file is said once.
    options.check_example(request.input_path, request.shapes)
    TARGETS[suffix, "float" if request.weights == "float" else request.target].require()
    files = batch.model_files(paths, expected=(".npz", ".onnx.data", *EXPORT_SUFFIXES))
    if given := request.input_path:
        with reading(given):
            files = {file: name for file, name in files.items() if file in paths or not is_same_file(file, given)}
        if not files:
            raise click.UsageError("The folder holds no model besides the file of --input.")
    examples = {file: example_beside(file) for file in files}
    inputs = [path for path in (*files, *examples.values(), given) if path]
    calls = [
        (file, place, replace(request, input_path=examples[file], shapes=[]) if examples[file] else request)
        for file, place in in_folder(files, folder, suffix).items()
    ]
    largest = max((file.stat().st_size for file in files if os.path.isfile(file)), default=0)
    jobs = jobs or affordable_processes(PROCESS_BYTES + BYTES_PER_FILE_BYTE * largest)
    outcomes = batch.work_on(partial(_export_one_of_many, inputs=inputs), calls, "Exporting", jobs)
    batch.show_lines(outcomes)
    return batch.finish(outcomes, "exported")


def _export_one_of_many(file: Path, place: Destination, request: ExportOptions, inputs: list[Path]) -> list[str]:
    from qconvert.export.side_files import is_ours

    if os.path.exists(place.path) and any(is_same_file(place.path, each) for each in inputs):
        raise place.refusal("which is one of the inputs")
    if os.path.isfile(place.path) and not is_ours(place.path):
        raise place.refusal("which qconvert did not write")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", QconvertWarning)
            first, *rest = export_file(file, place.path, request, inputs, in_batch=True)
    except click.UsageError as error:  # it would stop the other files
        remedy = f"Save one as {file.with_suffix('.npz')}, or give --input or --shape."
        raise BadInput("it has no example input", remedy) from error
    finally:
        for message in dict.fromkeys(str(each.message) for each in caught):
            terminal.show_warning(f"{file}: {message.removeprefix(f'{file}: ')}")
        gc.collect()  # a trace is full of cycles, which hold the weights
    example = request.input_path or ("--shape" if request.shapes else "none")
    return [first, *(f"  {line}" for line in (f"example: {example}", *rest))]


def _described(done: "Exported", output: Path, engine: str) -> list[str]:
    lines = [f"{output.with_name(name)}: {size:,} bytes" for name, size in done.files.items()]
    for name, shape in done.inputs.items():
        sizes = " x ".join("any" if size is None else str(size) for size in shape)
        lines.append(f"input {name}: {sizes or 'a number'}")
    lines.append(f"outputs: {', '.join(done.outputs)}")
    if done.state:
        first_values = output.with_suffix(".state.npz").name
        lines.append(f"state: {', '.join(done.state)}. Start with {first_values}, then pass in the last outputs.")
    layers = f"; {counted(done.layers, 'layer')} compared one by one" if done.layers else ""
    return [*lines, *done.notes, f"checked against engine {engine}: {done.agreement.describe()}{layers}"]
