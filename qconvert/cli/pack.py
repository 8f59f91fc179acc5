import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from qconvert.cli import batch, options
from qconvert.cli.destinations import Destination, destinations, is_artifact
from qconvert.engines import choose_engine
from qconvert.errors import BadFile, QconvertError, about
from qconvert.formats import artifact, read
from qconvert.formats.checkpoint.prepared import outline
from qconvert.formats.containers.files import is_same_file
from qconvert.formats.containers.shard_index import model_parts
from qconvert.formats.reader import collector_paused
from qconvert.messages import counted
from qconvert.model import Model
from qconvert.model.tree import FOLDED


@click.command()
@options.files
@options.output("The .safetensors file to write, or a folder for several.")
@options.engine
@options.like_torch
@options.key
@options.model
@options.jobs
def pack(paths: tuple[Path, ...], output: Path, jobs: int | None, **values: Any) -> int:
    """Save a model as one safetensors file that qconvert runs.

    That file is called an artifact. It holds the model's code, and its weights in the layout of --engine. A
    checkpoint's other entries are kept, unless --key asks for the model alone.

    A state dict from quantization-aware training that was never converted is kept as it was trained. If it has fused
    batch norms, give --model too, since converting them needs their eps.

    \b
    Example:
      qconvert pack old.pt -o model.safetensors --engine qnnpack
    """
    if output.suffix == ".safetensors" and not os.path.isdir(output):
        paths = batch.as_one_model(paths)
    places = destinations(paths, output, ".safetensors")
    job = partial(pack_file, shared=options.SharedOptions(**values))
    outcomes = batch.work_on(job, list(places.items()), "Packing", jobs)
    batch.show_lines(outcomes)
    return batch.finish(outcomes, "packed")


@collector_paused()  # the garbage collector stays off until the model is freed, so it never scans the model
def pack_file(file: Path, destination: Destination, shared: options.SharedOptions) -> list[str]:
    model, output = read_converted(file, shared), destination.path
    if shared.key is not None and not model.lacks:
        model.trained = {}
    if any(is_same_file(output, each) for each in model_parts(file)):
        _check_in_place(model, output)
    else:
        _check_destination(destination, model)
    layout = outline(model)
    chosen = choose_engine(layout, shared.engine, shared.like_torch)
    artifact.write(model, chosen, output)
    layers = counted(len(layout.layers), "layer")
    done = f"{layers} kept as trained, to be converted with --model" if model.lacks else f"{layers} packed"
    kept = ", with the file's other entries" * bool(model.others)
    return [
        f"{output}: {done} for {chosen.describe()}{kept}",
        *(f"  not kept: {what}" for what in _not_kept(model, shared.key)),
    ]


def read_converted(file: Path, shared: options.SharedOptions) -> Model:
    """Reads the whole file. With --model, it converts a state dict that was saved before torch's `convert`."""
    model = read(file, key=shared.key, whole=True)
    if shared.architecture:
        from qconvert.frontends.eager.architecture import import_architecture  # only now, since it imports torch
        from qconvert.frontends.eager.fitting import convert_for

        with about(file=file):
            convert_for(model, import_architecture(shared.architecture, model))
    return model


def _check_in_place(model: Model, path: Path) -> None:
    """Only an artifact is packed in place, and only if it loses nothing."""
    if not model.engine:
        raise QconvertError("the artifact would replace the file that it is made from", "Choose another output.")
    if _holds_more(read(path, whole=True), model):
        cause = "with --key, packing it in place would lose its other entries"
        raise QconvertError(cause, "Choose another output, or leave out --key.")


def _check_destination(destination: Destination, model: Model) -> None:
    """If qconvert chose the output's name, only an earlier artifact of the same model may be replaced."""
    is_taken = destination.is_in_folder and os.path.exists(destination.path)
    if is_taken and _may_replace(destination.path, model):
        return
    destination.check()
    if is_taken:
        raise destination.holds_something_else()


def _may_replace(path: Path, model: Model) -> bool:
    """Whether the file is an artifact of the same model that holds no more than the new one, or a damaged artifact."""
    try:
        earlier = read(path, whole=True)
    except QconvertError as error:
        return isinstance(error, BadFile) and is_artifact(path)
    is_same = (earlier.origin.sha256, earlier.origin.key) == (model.origin.sha256, model.origin.key)
    return bool(earlier.engine and earlier.origin.sha256) and is_same and not _holds_more(earlier, model)


def _holds_more(earlier: Model, model: Model) -> bool:
    return bool((earlier.others and not model.others) or (earlier.trained and not model.trained))


def _not_kept(model: Model, key: str | None) -> list[str]:
    """Lists what the source held and the artifact does not. None of it is needed to run the model."""
    losses = {
        "all of the file but the model that --key names": key is not None,
        "the float weights and the modules of a graph that only simulated quantization": FOLDED
        in model.origin.upgrades,
        "the bytecode for the lite interpreter, which torch makes again from --to torchscript": (
            model.origin.container == "mobile archive"
        ),
    }
    return [what for what, is_lost in losses.items() if is_lost and not model.engine]
