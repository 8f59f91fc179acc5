from pathlib import Path
from typing import Any

import click

from qconvert.cli import options, terminal
from qconvert.errors import about
from qconvert.formats.tensor_files import OUTPUT_SUFFIXES, write_arrays
from qconvert.messages import counted
from qconvert.model.arrays import Array


@click.command()
@options.file
@options.inputs
@options.shape
@options.output("The file for the outputs, in order and dequantized: .npz, .safetensors, or .npy for one output.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    help="Read and run this many samples at a time, along the first axis. Default: all in one call.",
)
@options.runtime
def run(file: Path, output: Path, batch_size: int | None, **values: Any) -> None:
    """Run a model on the inputs in a file, and save its outputs.

    FILE is a model, or a file that `export` wrote. A .onnx and a .tflite run without torch. Without --input or
    --shape, it runs on the example that the file holds, or on seeded values of a shape that it takes.

    \b
    Examples:
      qconvert run old.pt --input images.npz -o logits.npz
      qconvert run model.onnx --input images.npz --batch-size 32 -o logits.npz
    """
    shared = options.SharedOptions(**values)
    options.protect(output, file, shared.input_path)
    if output.suffix.lower() not in ("", *OUTPUT_SUFFIXES):
        raise click.UsageError(f"run writes {', '.join(OUTPUT_SUFFIXES)} files, and not {output.suffix}.")
    if batch_size and not shared.input_path:
        raise click.UsageError("--batch-size needs --input.")
    from qconvert.evaluate.batches import Batches
    from qconvert.evaluate.runners import ExportRunner, Runner
    from qconvert.evaluate.samples import open_samples
    from qconvert.export.file_calls import state_path

    if options.is_export(file):
        options.refuse_model_options(file)
        options.protect(output, state_path(file))
        runner: Runner = ExportRunner(file)
        inputs = options.with_declared_shapes(shared, file).given_inputs
    else:
        from qconvert.cli import opening  # only now, since it imports torch

        opened = opening.open_with_input(file, shared)
        runner, inputs = opening.model_runner(opened.compiled, shared), opened.inputs
    if batch_size and shared.input_path:
        with open_samples(shared.input_path) as samples:
            batches = Batches(runner, samples, batch_size)
            with terminal.progress("Running", len(batches)) as advance:
                arrays = batches.joined(advance)
    else:
        with about(file=file):
            arrays = runner.outputs(inputs())
    write_arrays(arrays, output)
    if with_nan := [str(index) for index, array in enumerate(arrays) if (array != array).any()]:
        terminal.show_warning(f"{output}: output {', '.join(with_nan)} holds NaN. Check the inputs for infinities.")
    terminal.note(runner.setting)
    shapes = ", ".join(map(_described, arrays[:8]))
    terminal.say(f"{output}: {counted(len(arrays), 'output')}" + (f" ({shapes})" if arrays else ""))


def _described(array: Array) -> str:
    return "x".join(map(str, array.shape)) or ("a string" if array.dtype.kind == "U" else "a number")
