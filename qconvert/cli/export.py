import os
import re
from pathlib import Path
from typing import Any

import click

from qconvert.cli import batch, options, terminal
from qconvert.cli.export_jobs import ExportOptions, example_beside, export_file, export_into
from qconvert.formats.suffixes import EXPORT_SUFFIXES


def _parse_axes(context: Any, option: Any, texts: tuple[str, ...]) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"(.+):(-?\d+)", text) for text in texts]
    if not all(found):
        raise click.BadParameter("write it as an input's name and an axis, such as tokens:1.")
    return [(each[1], int(each[2])) for each in found if each]


def _parse_names(context: Any, option: Any, text: str | None) -> list[str]:
    names = [] if text is None else [name.strip() for name in text.split(",")]
    if not all(name and name.isprintable() for name in names):
        raise click.BadParameter("write it as names with commas between, such as logits,hidden.")
    return names


@click.command()
@options.files
@options.output("The model to write: NAME.onnx, NAME.pt2, NAME.pte or NAME.tflite. With --to, a folder.")
@click.option(
    "--to",
    type=click.Choice([suffix[1:] for suffix in EXPORT_SUFFIXES]),
    help="The format, when exporting several files or a folder. Each model's example input is then NAME.npz beside "
    "it, or else --input or --shape.",
)
@options.inputs
@options.shape
@click.option(
    "--dynamic",
    metavar="NAME:AXIS",
    multiple=True,
    callback=_parse_axes,
    help="An input's axis whose size may vary besides the batch axis, such as tokens:1. May be repeated.",
)
@click.option(
    "--target",
    type=click.Choice(["tensorrt", "pt2e"]),
    help="tensorrt: a .onnx in symmetric int8. pt2e: a .pt2 in the quantize/dequantize form of PyTorch's compilers.",
)
@click.option(
    "--weights",
    type=click.Choice(["int8", "uint8", "float"]),
    help="The type of the weights. float leaves no quantized operator. By default they are int8, and an ONNX file "
    "switches to uint8 on a CPU whose int8 kernels would saturate. Naming int8 or uint8 turns that switch off.",
)
@click.option("--output-names", metavar="A,B", callback=_parse_names, help="Names for the model's outputs, in order.")
@options.error_limits
@options.module
@options.method
@options.model
@options.engine
@options.key
@options.jobs
def export(paths: tuple[Path, ...], output: Path, to: str | None, jobs: int | None, **settings: Any) -> int:
    """Export a model to ONNX, torch.export, ExecuTorch or LiteRT.

    The suffix of -o chooses the format, and the weights stay in 8 bits. The result needs no qconvert, and takes and
    returns plain tensors. It is written only if it agrees with the model on the example from --input or --shape.

    \b
    Examples:
      qconvert export old.pt --shape 1x3x224x224 -o model.onnx
      qconvert export lstm.pt --input x.npz --dynamic x:1 -o model.pt2
      qconvert export old.ptl --shape 1x3x224x224 -o model.tflite
      qconvert export models/ --to onnx -o exported/
    """
    request, file = ExportOptions(**settings), paths[0]
    is_named_as_file = output.suffix in EXPORT_SUFFIXES and not os.path.isdir(output)
    if batch.is_batch(paths) and (not to or is_named_as_file):
        raise click.UsageError("For several files or a folder, give the format with --to, and a folder with -o.")
    if to and is_named_as_file and output.suffix != f".{to}":
        raise click.UsageError(f"--to {to} does not fit the name {output}.")
    _check_format(f".{to}" if to else output.suffix, request.target, request.weights)
    if to and not is_named_as_file:
        return export_into(paths, output, f".{to}", request, jobs)
    if to and not (request.input_path or request.shapes):
        request.input_path = example_beside(file)
    options.protect(output, file, request.input_path)
    with terminal.progress("Exporting"):
        lines = export_file(file, output, request)
    for line in lines:
        terminal.say(line)
    return 0


def _check_format(suffix: str, target: str | None, weights: str | None) -> None:
    from qconvert.export import TARGETS

    if suffix not in EXPORT_SUFFIXES:
        raise click.UsageError(
            f"The output's name must end in {' or '.join(EXPORT_SUFFIXES)}, which chooses the format."
        )
    if target and weights == "float":
        raise click.UsageError(f"--target {target} keeps int8 weights. Leave out either it or --weights float.")
    variant, option = ("float", "--weights") if weights == "float" else (target, "--target")
    if (suffix, variant) not in TARGETS:
        suffixes = " or ".join(each.suffix for each in TARGETS.values() if each.variant == variant)
        raise click.UsageError(f"{option} {variant} is for {suffixes}, and not for {suffix}.")
    if weights == "uint8" and not TARGETS[suffix, variant].takes_uint8:
        raise click.UsageError("--weights uint8 is for ONNX without --target.")
