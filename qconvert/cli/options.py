"""The arguments and options that several commands share, and the checks of their usage."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from qconvert import limits
from qconvert.cli import terminal
from qconvert.cli.batch import has_pytorch_suffix
from qconvert.engines import ENGINES
from qconvert.engines.releases import DEFAULT_RELEASE, release_of
from qconvert.errors import BadFile, QconvertError
from qconvert.formats import read
from qconvert.formats.containers.files import is_same_file
from qconvert.formats.containers.shard_index import model_parts
from qconvert.formats.inputs import read_inputs, seeded_inputs
from qconvert.formats.suffixes import EXPORT_SUFFIXES
from qconvert.messages import listed
from qconvert.shapes.example import SHAPE_DTYPES

# The reader checks that a file exists, so that a missing file exits as bad input (3), not as wrong usage (2).
PATH = click.Path(path_type=Path, readable=False)
MODEL_OPTIONS = "module method device backend engine like_torch architecture key only with_layers".split()

file = click.argument("file", type=PATH)
files = click.argument("paths", metavar="FILE...", type=PATH, nargs=-1, required=True)
key = click.option("--key", help="The key of the model to use, if a checkpoint holds several.")
engine = click.option(
    "--engine",
    type=click.Choice(list(ENGINES)),
    help="The quantized engine of torch whose weight layout and rounding to use. "
    "Default: the one that FILE was packed for, else the first that supports every layer.",
)


def _release(context: click.Context, option: click.Parameter, version: str | None) -> str | None:
    try:
        return None if version is None else release_of(version)
    except QconvertError as error:
        raise click.BadParameter(str(error)) from error


like_torch = click.option(
    "--like-torch",
    metavar="RELEASE",
    callback=_release,
    help="Quantize inputs with the rounding of this release of torch, such as 2.16. "
    f"Default: the one that FILE was packed for, else {DEFAULT_RELEASE}.",
)
backend = click.option(
    "--backend",
    type=click.Choice(["native", "fast", "exact", "triton", "legacy"]),
    help="The kernels that do the arithmetic. Default: native on a CPU, exact on a GPU.",
)
device = click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
method = click.option(
    "--method",
    default="forward",
    show_default=True,
    help="Which method of the model to call. A generating model of transformers also has encode, and decode, "
    "which takes and returns its cache.",
)
module = click.option(
    "--module", metavar="NAME", help="Use only this submodule: a dotted path, as in the names of layers."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
jobs = click.option("--jobs", type=click.IntRange(1), help="How many files to work on at once. Default: one per core.")
markdown = click.option("--markdown", type=PATH, help="Also write the report to this file as Markdown, for a CI job.")
against = click.option(
    "--against",
    metavar="OTHER",
    help="Compare with another model file, an exported file, or an engine such as qnnpack.",
)
inputs = click.option(
    "--input",
    "input_path",
    type=PATH,
    help="The model's inputs, in order or by name, in a .npz, .npy, .pt or .safetensors file.",
)
model = click.option(
    "--model",
    "architecture",
    metavar="PKG:NAME|FOLDER",
    help="The float model that a state dict belongs to, such as nets.vision:MyNet: a class, or a function that "
    "makes the module. It is imported and called, which is the only case in which qconvert runs your code. "
    "For a Hugging Face model, its folder with config.json.",
)


def _parse_shapes(context: Any, option: Any, texts: tuple[str, ...], size: str) -> list[tuple[Any, str]]:
    pattern = rf"({size}(?:[x,]{size})*)(?::({'|'.join(SHAPE_DTYPES)}))?"
    found = [re.fullmatch(pattern, text) for text in texts]
    if not all(found):
        raise click.BadParameter("write it as 1x3x224x224, or as 1x128:int64 with a type.")
    return [(tuple(map(_parse_size, re.split("[x,]", each[1]))), each[2] or "float32") for each in found if each]


def _parse_size(text: str) -> int | range:
    low, _, high = text.partition("..")
    if high and not int(low) <= int(high) < 2**63:
        raise click.BadParameter(f"{text} is no range of sizes. Write the smaller first, as in 5..200.")
    return range(int(low), int(high) + 1) if high else int(low)


def _shape(size: str, more_help: str) -> Callable[[Any], Any]:
    callback = partial(_parse_shapes, size=size)
    text = "Use seeded random input of this shape in place of --input, once per input. TYPE defaults to float32"
    return click.option(
        "--shape", "shapes", metavar="1x3x224x224[:TYPE]", multiple=True, callback=callback, help=text + more_help
    )


shape = _shape(r"\d+", "; for tokens, try 1x128:int64.")
changing_shape = _shape(r"\d+(?:\.\.\d+)?", ". With a range, as in 1x5..200:int64, each call gets another size.")


def parse_share(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    share = click.FLOAT(text.removesuffix("%"), option, context) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise click.BadParameter("give a share of the output's range, such as 4% or 0.04.")
    return share


def error_limits(command: Any) -> Any:
    share = partial(click.option, metavar="SHARE", callback=parse_share)
    mean = share("--mean-error", help="The mean error allowed in an output, as a share of its range. Default: 4%.")
    worst = share("--worst-error", help="The error allowed in any one value, as a share of that range. Default: 20%.")
    return mean(worst(command))


def runtime(command: Any) -> Any:
    """The options that choose which model runs, and how."""
    return module(method(device(backend(engine(like_torch(model(key(command))))))))


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """The values of the options above that choose a model and its input. A command need not have all of them."""

    input_path: Path | None = None
    shapes: Sequence[tuple[tuple[Any, ...], str]] = ()  # each size is an int, or for `bench` also a range
    module: str | None = None
    method: str = "forward"
    device: str = "cpu"
    backend: str | None = None
    engine: str | None = None
    like_torch: str | None = None
    architecture: str | None = None  # the PKG:NAME of --model
    key: str | None = None
    against: str | None = None
    mean_error: float | None = None
    worst_error: float | None = None

    def __post_init__(self) -> None:
        if self.input_path and self.shapes:
            raise click.UsageError("Give either --input or --shape.")

    @property
    def has_input(self) -> bool:
        return bool(self.input_path or self.shapes)

    def given_inputs(self) -> dict[str, Any]:
        """The values from --input or --shape. There are none if neither option is given."""
        return read_inputs(self.input_path) if self.input_path else seeded_inputs(self.shapes)

    @property
    def error_limits(self) -> dict[str, float]:
        """The limits that the user gave, as arguments for `Tolerance`."""
        return {name: x for name, x in (("mean", self.mean_error), ("worst", self.worst_error)) if x is not None}

    @property
    def other_file(self) -> Path | None:
        return Path(self.against) if self.against is not None and self.against not in ENGINES else None


Options = TypeVar("Options", bound=SharedOptions)


def output(what: str, required: bool = True) -> Callable[[Any], Any]:
    return click.option("-o", "--output", type=PATH, required=required, help=what)


def is_export(path: Path) -> bool:
    """Whether the file is for another runtime. The suffix tells, but a PyTorch file is a model under any name."""
    if path.suffix.lower() not in EXPORT_SUFFIXES or has_pytorch_suffix(path):
        return False
    try:
        read(path)
    except QconvertError as error:
        return isinstance(error, BadFile)
    return False


def with_declared_shapes(shared: Options, export: Path) -> Options:
    """An export that is given no input gets seeded values, if it declares their sizes."""
    from qconvert.export.file_calls import declared_shapes, open_exported

    if shared.has_input:
        return shared
    if not (shapes := declared_shapes(export)):
        if names := [port.name for port in open_exported(export).inputs if None in port.shape[1:]]:
            raise click.UsageError(f"{export} leaves sizes of {listed(names, 4)} open. Give --input or --shape.")
        return shared
    limits.VIEW_BYTES.check(sum(4 * math.prod(shape) for shape, _ in shapes))
    sizes = listed(("x".join(map(str, shape)) for shape, _ in shapes), 4)
    terminal.note(f"{export}: no input was given, so seeded values are used, in the shape that it declares ({sizes})")
    return replace(shared, shapes=shapes)


def refuse_model_options(path: Path) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in MODEL_OPTIONS and context.get_parameter_source(option.name) != ParameterSource.DEFAULT:
            raise click.UsageError(
                f"{option.opts[0]} is for a PyTorch file or an artifact. {path} runs as it is, in its own runtime."
            )


def check_plot(plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in (".png", ".svg"):
        raise click.UsageError("--plot writes .png or .svg.")
    if plot and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: pip install 'qconvert[plot]'.")


def protect(output: Path | None, *sources: Path | None) -> None:
    """Refuse an output path that is also one of the input files."""
    parts = (part for source in sources if source for part in model_parts(source))
    if output and os.path.exists(output) and any(is_same_file(output, part) for part in parts):
        raise click.UsageError(f"{output} is also an input, and would be lost. Choose another output.")


def keep_apart(outputs: dict[str, Path | None]) -> None:
    """Refuse two options that name one output file, whether or not it exists yet."""
    given = [(option, path) for option, path in outputs.items() if path]
    for (option, path), (other_option, other) in combinations(given, 2):
        # On Windows and macOS, names that differ only in case are one file.
        if os.path.realpath(path).casefold() == os.path.realpath(other).casefold() or is_same_file(path, other):
            raise click.UsageError(f"{option} and {other_option} both name {path}. Give each a file of its own.")
