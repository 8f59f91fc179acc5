from functools import partial
from pathlib import Path

import click

from qconvert.cli import batch, options, terminal
from qconvert.engines import choose_engine
from qconvert.errors import QconvertError
from qconvert.formats import artifact, read
from qconvert.formats.reader import collector_paused


@click.command()
@options.files
@options.output("The artifact, or a folder for several.")
@options.engine
@options.key
@options.jobs
def pack(paths: tuple[Path, ...], output: Path, engine: str | None, key: str | None, jobs: int | None) -> int:
    """Write a model as one safetensors file, in an engine's layout.

    \b
    Example:
      qconvert pack old.pt -o model.safetensors --engine qnnpack
    """
    places = batch.destinations(paths, output, ".safetensors")
    outcomes = batch.work_on(partial(pack_file, engine=engine, key=key), list(places.items()), "Packing", jobs)
    for outcome in outcomes:
        if outcome.result:
            terminal.say(outcome.result)
    return batch.finish(outcomes, "packed")


@collector_paused()  # until the model is gone again
def pack_file(file: Path, output: Path, engine: str | None, key: str | None) -> str:
    model = read(file, key=key)
    if not model.engine and output.exists() and output.samefile(file):  # an artifact loses nothing by it
        raise QconvertError("the artifact would replace the file that it is made from", "Choose another output.")
    chosen = choose_engine(model, engine)
    artifact.write(model, chosen, output)
    return f"{output}: {terminal.counted(len(model.layers), 'layer')} packed for {chosen.name}"
