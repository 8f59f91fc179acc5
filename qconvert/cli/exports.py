"""Tells an exported file from a model, for the commands that take both."""

from pathlib import Path

import click
from click.core import ParameterSource

from qconvert.cli.batch import is_named_as_model
from qconvert.errors import BadFile, QconvertError
from qconvert.formats import read

MODEL_OPTIONS = "module method device backend engine like_torch architecture key only with_layers".split()


def is_export(path: Path) -> bool:
    """The suffix chooses a runtime, but a PyTorch file is a model under any name."""
    if is_named_as_model(path):
        return False  # without importing the runtimes, which takes a second
    from qconvert.export.runtimes import RUNTIMES

    if path.suffix.lower() not in RUNTIMES:
        return False
    try:
        read(path)
    except QconvertError as error:
        return isinstance(error, BadFile)
    return False


def refuse_model_options(path: Path) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in MODEL_OPTIONS and context.get_parameter_source(option.name) != ParameterSource.DEFAULT:
            raise click.UsageError(
                f"{option.opts[0]} is for a PyTorch file or an artifact. {path} runs as it is, in its own runtime."
            )
