import gc
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from qconvert.cli import batch, options, terminal
from qconvert.cli.destinations import Destination, in_folder
from qconvert.errors import BadInput, QconvertWarning
from qconvert.formats.containers.files import is_same_file, reading
from qconvert.formats.containers.shard_index import model_parts
from qconvert.formats.suffixes import EXPORT_SUFFIXES
from qconvert.messages import counted

if TYPE_CHECKING:
    from qconvert.export.draft import Exported
    from qconvert.export.target import Target

# A process needs torch and the runtime, and several float copies of the int8 weights.
PROCESS_BYTES, BYTES_PER_FILE_BYTE = 1 << 30, 40
OBJECTS_BETWEEN_COLLECTIONS = 200_000


@dataclass(frozen=True, kw_only=True)
class ExportOptions(options.SharedOptions):
    dynamic: list[tuple[str, int]]
    target: str | None
    weights: Literal["int8", "uint8", "float"] | None
    exact: bool
    io: Literal["int8", "uint8"] | None
    channels_last: bool
    opset: int | None
    output_names: list[str]

    @property
    def forms(self) -> dict[str, str]:
        """The given options that choose a form of the format, by the name of that variant."""
        return {
            **({self.target: f"--target {self.target}"} if self.target else {}),
            **({"float": "--weights float"} if self.weights == "float" else {}),
            **({"exact": "--exact"} if self.exact else {}),
        }

    @property
    def choices(self) -> dict[str, Any]:
        """The options that only some targets take, if they are given."""
        return {name: value for name in ("io", "channels_last", "opset") if (value := getattr(self, name))}


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Torch's exporters make many lasting objects. Searching them for garbage would slow a small export by 30%."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _parse_axes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"(.+):(-?\d+)", text) for text in texts]
    if not all(found):
        raise click.BadParameter("write it as an input's name and an axis, such as tokens:1.")
    return [(each[1], int(each[2])) for each in found if each]


def _parse_names(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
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
    "it, or else --input or --shape, or else what its file shows.",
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
    "--exact",
    is_flag=True,
    help="Give a .onnx the model's own rounding, so that its results are the same bit for bit. It runs more slowly. "
    "A .pt2 always has that.",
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
@click.option(
    "--io",
    type=click.Choice(["int8", "uint8"]),
    help="Give a .tflite or a .onnx integer inputs and outputs, and print their scales and zero points.",
)
@click.option("--channels-last", is_flag=True, help="Give a .tflite its images as NHWC.")
@click.option("--opset", type=click.IntRange(13, 20), help="The ONNX opset, for an older runtime. By default 20.")
@click.option("--output-names", metavar="A,B", callback=_parse_names, help="Names for the model's outputs, in order.")
@options.error_limits
@options.module
@options.method
@options.model
@options.engine
@options.like_torch
@options.key
@options.jobs
@_seldom_collecting()
def export(paths: tuple[Path, ...], output: Path, to: str | None, jobs: int | None, **values: Any) -> int:
    """Export a model to ONNX, torch.export, ExecuTorch or LiteRT.

    The suffix of -o chooses the format, and the weights stay in 8 bits. The result needs no qconvert, and takes and
    returns plain tensors. It is written only if it agrees with the model on an example. Without --input or --shape,
    that comes from the file, and the sizes that the model leaves open stay free.

    \b
    Examples:
      qconvert export old.pt -o model.onnx
      qconvert export lstm.pt --input x.npz --dynamic x:1 -o model.pt2
      qconvert export old.ptl --shape 1x3x224x224 -o model.tflite
      qconvert export models/ --to onnx -o exported/
    """
    is_named_as_file = output.suffix in EXPORT_SUFFIXES and not os.path.isdir(output)
    paths = batch.as_one_model(paths) if is_named_as_file else paths
    request, file = ExportOptions(**values), paths[0]
    if batch.is_batch(paths) and (not to or is_named_as_file):
        raise click.UsageError("For several files or a folder, give the format with --to, and a folder with -o.")
    if to and is_named_as_file and output.suffix != f".{to}":
        raise click.UsageError(f"--to {to} does not fit the name {output}.")
    _chosen_target(f".{to}" if to else output.suffix, request)
    if to and not is_named_as_file:
        return export_into(paths, output, f".{to}", request, jobs)
    if to and not request.has_input:
        request = replace(request, input_path=example_beside(file))
    options.protect(output, file, request.input_path)
    with terminal.progress("Exporting"):
        lines = export_file(file, output, request)
    for line in lines:
        terminal.say(line)
    return 0


def _chosen_target(suffix: str, request: ExportOptions) -> "Target":
    from qconvert.export.targets import TARGETS

    if suffix not in EXPORT_SUFFIXES:
        raise click.UsageError(
            f"The output's name must end in {' or '.join(EXPORT_SUFFIXES)}, which chooses the format."
        )
    forms = request.forms
    if len(forms) > 1:
        raise click.UsageError(f"{' and '.join(forms.values())} ask for different files. Give only one of them.")
    variant, option = next(iter(forms.items()), (None, ""))
    if variant == "exact" and TARGETS[suffix, None].exact:
        variant = None
    if (suffix, variant) not in TARGETS:
        having = (each for each in TARGETS.values() if each.variant == variant or (variant == "exact" and each.exact))
        raise click.UsageError(f"{option} is for {_suffixes(having)}, and not for {suffix}.")
    target = TARGETS[suffix, variant]
    if request.weights == "uint8" and not target.takes_uint8:
        raise click.UsageError("--weights uint8 is for ONNX without --target.")
    for name in request.choices.keys() - target.options:
        suffixes = _suffixes(each for each in TARGETS.values() if name in each.options)
        form = option if suffix in suffixes.split() else suffix
        raise click.UsageError(f"--{name.replace('_', '-')} is for {suffixes}, and not for {form}.")
    return target


def _suffixes(targets: Iterable["Target"]) -> str:
    return " or ".join(dict.fromkeys(each.suffix for each in targets))


def example_beside(file: Path) -> Path | None:
    """The example for model.pt is model.pt.npz, or else model.npz."""
    names = (file.name, file.stem, file.name.removesuffix(".pth.tar"))
    return next(filter(os.path.isfile, (file.parent / f"{name}.npz" for name in names)), None)


def export_file(
    file: Path, output: Path, request: ExportOptions, others: Sequence[Path] = (), in_batch: bool = False
) -> list[str]:
    """Export one file, and return the lines to print. `others` are further inputs that must not be replaced."""
    from qconvert.agreement import Tolerance
    from qconvert.backends import available_backends, choose_device
    from qconvert.cli.opening import binder, open_with_input
    from qconvert.export.exporter import export

    # The file is compared with the engine's own bits, which the `fast` backend does not have.
    backend = "native" if "native" in available_backends(choose_device("cpu")) else "exact"
    compiled, inputs, own = open_with_input(file, replace(request, backend=backend), is_one_of_several=in_batch)
    target = _chosen_target(output.suffix, request)
    if own and not (target.has_dynamic_axes or own.is_only_shape):
        raise click.UsageError(f"A {output.suffix} has fixed sizes, and the model leaves some open. {own.suggestion()}")
    done = export(
        compiled,
        output,
        *binder(compiled, request.method)(inputs()),
        method=request.method,
        dynamic=request.dynamic,
        own_example=own,
        target=target.variant,
        weights=request.weights,
        output_names=request.output_names,
        tolerance=Tolerance(**request.error_limits) if request.error_limits else None,
        sources=[path for path in (file, request.input_path, *others) if path],
        **request.choices,
    )
    return _described(done, output, compiled.engine.name)


def export_into(paths: Sequence[Path], folder: Path, suffix: str, request: ExportOptions, jobs: int | None) -> int:
    """Mirror the models under `paths` in `folder`, and return the exit status."""
    from qconvert.cli.workers import affordable_processes

    # A missing package would fail every file, so report it once.
    _chosen_target(suffix, request).require()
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
    largest = max((sum(x.stat().st_size for x in model_parts(file) if os.path.isfile(x)) for file in files), default=0)
    jobs = jobs or affordable_processes(PROCESS_BYTES + BYTES_PER_FILE_BYTE * largest)
    outcomes = batch.work_on(partial(_export_one_of_many, inputs=inputs), calls, "Exporting", jobs)
    batch.show_lines(outcomes)
    return batch.finish(outcomes, "exported")


@_seldom_collecting()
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
    except click.UsageError as error:  # as a usage error, a missing example would stop the other files too
        remedy = f"{error.message} Or save the example as {file.with_suffix('.npz')}."
        raise BadInput("it has no example input", remedy) from error
    finally:
        for message in dict.fromkeys(str(each.message) for each in caught):
            terminal.show_warning(f"{file}: {message.removeprefix(f'{file}: ')}")
        gc.collect()  # a trace has reference cycles, which would keep the weights in memory
    example = request.input_path or ("--shape" if request.shapes else "none given")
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
