"""Tells an exported file from a model, for the commands that take both."""

from pathlib import Path

import click
from click.core import ParameterSource

from qconvert.cli.batch import has_pytorch_suffix
from qconvert.errors import BadFile, QconvertError
from qconvert.formats import read
from qconvert.formats.suffixes import EXPORT_SUFFIXES

MODEL_OPTIONS = "module method device backend engine like_torch architecture key only with_layers".split()


def is_export(path: Path) -> bool:
    """The suffix chooses a runtime, but a PyTorch file is a model under any name."""
    if path.suffix.lower() not in EXPORT_SUFFIXES or has_pytorch_suffix(path):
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
