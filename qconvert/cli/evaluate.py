import math
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qconvert.cli import evaluate_output, options, terminal
from qconvert.cli.evaluate_output import Evaluation
from qconvert.engines import ENGINES
from qconvert.errors import CheckFailed, Unsupported, about
from qconvert.formats.containers.files import is_same_file

if TYPE_CHECKING:
    from qconvert.evaluate.runners import Runner

BATCH_SIZE = 32
LAYER_BATCH_SIZE = 8  # comparing layers holds every activation of both models


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(options.SharedOptions):
    file: Path
    input_path: Path
    labels_path: Path | None
    batch_size: int | None
    float_path: Path | None
    scores: int | None
    threshold: float | None


def _parse_accuracy(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    try:
        share = options.parse_share(context, option, text)
    except click.BadParameter:
        raise click.BadParameter("give a share of the samples, such as 75% or 0.75.") from None
    return share and round(share, 12)  # as floats, 70.1 / 100 and 701 / 1000 differ in the last bit


@click.command()
@options.file
@click.option(
    "--input",
    "input_path",
    type=options.PATH,
    required=True,
    help="The samples, along the first axis of each argument, in a .npz, .npy, .pt or .safetensors file.",
)
@click.option("--labels", "labels_path", type=options.PATH, help="Each sample's class, from 0, in a file like --input.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    help=f"Samples in each call. Default: {BATCH_SIZE}, or {LAYER_BATCH_SIZE} while --float compares layers.",
)
@click.option("--min-top1", metavar="SHARE", callback=_parse_accuracy, help="Exit 1 below this accuracy, such as 75%.")
@options.against
@click.option(
    "--float",
    "float_path",
    metavar="WEIGHTS",
    type=options.PATH,
    help="Compare each layer with the float model: a state dict for the class of --model, or a TorchScript file.",
)
@click.option("--scores", metavar="INDEX", type=click.IntRange(0), help="Which of several outputs holds the scores.")
@click.option("--threshold", type=float, help="If the model gives one score, a score above this means class 1.")
@options.runtime
@click.option("--all", "show_all", is_flag=True, help="List every layer and differing sample, not only the first 20.")
@options.as_json
@click.option("--plot", type=options.PATH, help="Draw the errors that --float finds: .png or .svg. Needs matplotlib.")
def evaluate(min_top1: float | None, show_all: bool, as_json: bool, plot: Path | None, **values: Any) -> None:
    """Measure accuracy on a data set, or each layer's error.

    FILE is a model, or a file that `export` wrote. Compare it with --labels for its accuracy, with --against for the
    samples on which two models differ, or with --float for the layers that quantization harms most.

    \b
    Examples:
      qconvert evaluate old.pt --input images.npy --labels labels.npy
      qconvert evaluate model.onnx --input images.npy --labels labels.npy --against old.pt --min-top1 75%
      qconvert evaluate old.pt --input images.npy --float float.pth --model net:Net --plot layers.png
    """
    request = EvaluateOptions(**values)
    _check_usage(request, min_top1, plot)
    with redirect_stdout(sys.stderr):  # the class of --model may print, and stdout is for results
        found = _evaluate(request)
    if as_json:
        terminal.show_json(evaluate_output.as_json(found, min_top1))
    else:
        evaluate_output.show(found, show_all)
    if plot:
        evaluate_output.draw(found, plot)
    if not found.reaches(min_top1):
        with about(file=request.file):
            raise CheckFailed(evaluate_output.shortfall(found, min_top1))


def _check_usage(request: EvaluateOptions, min_top1: float | None, plot: Path | None) -> None:
    if min_top1 is not None and not request.labels_path:
        raise click.UsageError("--min-top1 needs --labels.")
    if not (request.labels_path or request.against or request.float_path):
        raise click.UsageError("Give something to compare with: --labels, --against or --float.")
    if request.threshold is not None and not math.isfinite(request.threshold):
        raise click.UsageError("--threshold takes a finite number.")
    if plot and not request.float_path:
        raise click.UsageError("--plot needs --float.")
    options.check_plot(plot)
    options.protect(plot, request.file, request.input_path, request.labels_path, request.float_path, request.other_file)


def _evaluate(request: EvaluateOptions) -> Evaluation:
    from qconvert.evaluate.accuracy import Accuracy, class_scores, measure
    from qconvert.evaluate.batches import Batches
    from qconvert.evaluate.clipping import warn_if_clipped
    from qconvert.evaluate.float_model import open_float
    from qconvert.evaluate.labels import read_labels
    from qconvert.evaluate.layers import LayerComparison
    from qconvert.evaluate.model_runner import ModelRunner
    from qconvert.evaluate.samples import open_samples

    model, other = _runners(request)
    labels = read_labels(request.labels_path) if request.labels_path else None
    among_inputs = labels.name if labels and is_same_file(labels.path, request.input_path) else None
    floats = request.float_path and open_float(
        request.float_path, request.architecture, request.module, request.method, request.device
    )
    scores_of = partial(class_scores, index=request.scores, threshold=request.threshold)

    def accuracy_of(runner: "Runner", like: Accuracy | None = None) -> Accuracy:
        batches = Batches(runner, samples, request.batch_size or BATCH_SIZE, scores_of)
        if like and batches.shapes != [(like.classes,)]:
            with about(file=runner.file):
                cause = f"it has {batches.shapes[0][0]} classes, and {like.file} has {like.classes}"
                raise Unsupported(cause, "Compare two forms of one model.")
        with terminal.progress("Evaluating", len(batches)) as advance:
            accuracy = measure(batches, labels, advance)
        if like is None:
            warn_if_clipped(runner, batches.first_values())
        return accuracy

    with open_samples(request.input_path, without=among_inputs) as samples:
        found = Evaluation(str(request.file), samples.count, floats.file if floats else None)
        if labels:
            labels.check_count(samples.count)
        if labels or other:
            found.model = accuracy_of(model)
        if other:
            found.other = accuracy_of(other, found.model)
        if floats and labels:
            found.floats = accuracy_of(floats, found.model)
        if floats and isinstance(model, ModelRunner):
            found.layers = LayerComparison(model, floats, samples, request.batch_size or LAYER_BATCH_SIZE)
            with terminal.progress("Comparing layers", len(found.layers)) as advance:
                found.layers.finish(advance)
    return found


def _runners(request: EvaluateOptions) -> "tuple[Runner, Runner | None]":
    """The runners of FILE and of --against. --engine and --key apply to the first that is not an export."""
    from qconvert.cli import opening

    file, other = request.file, request.other_file
    open_runner = partial(opening.open_runner, is_one_of_several=bool(request.float_path or other))
    if not options.is_export(file):
        model = open_runner(file, request)
        if request.against in ENGINES:
            return model, open_runner(file, replace(request, engine=request.against))
        return model, open_runner(other, replace(request, engine=None, key=None)) if other else None
    if request.float_path or request.against in ENGINES:
        option = "--float" if request.float_path else f"--against {request.against}"
        raise click.UsageError(f"{option} is for a PyTorch file or an artifact. Give the model that {file} came from.")
    if other is None or options.is_export(other):
        options.refuse_model_options(file)
    return open_runner(file, request), open_runner(other, request) if other else None
