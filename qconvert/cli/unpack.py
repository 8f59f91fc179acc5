from pathlib import Path

import click

from qconvert.cli import options, terminal
from qconvert.formats import read
from qconvert.formats.files import write_safetensors
from qconvert.formats.plain import plain_tensors


@click.command()
@options.file
@options.output("The file to write.")
@click.option(
    "--to",
    "target",
    type=click.Choice(["plain", "float"]),
    required=True,
    help="plain: integers, scales and zero points. float: dequantized. Both are safetensors.",
)
@options.key
def unpack(file: Path, output: Path, target: str, key: str | None) -> None:
    """Take a model out of its engine's layout.

    \b
    Example:
      qconvert unpack model.safetensors --to float -o weights.safetensors
    """
    options.protect(output, file)
    tensors = plain_tensors(read(file, key=key), dequantize=target == "float")
    write_safetensors(tensors, output)
    terminal.say(f"{output}: {terminal.counted(len(tensors), 'tensor')}")
