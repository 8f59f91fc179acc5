"""Where `pack`, `migrate` and `export` write each file's result, and which files they must not replace."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from qconvert.cli import batch
from qconvert.errors import QconvertError
from qconvert.formats import reader
from qconvert.formats.containers.files import reading, replacing


@dataclass
class Destination:
    path: Path
    is_another_input: bool = False
    is_in_folder: bool = False  # the user named the folder, and qconvert chose the file's name

    def check(self) -> None:
        """Refuse to overwrite another input of the batch, or a safetensors file that is not a qconvert artifact."""
        if reader.is_other_safetensors(self.path):
            raise self.refusal("a safetensors file that is not an artifact of qconvert")
        if self.is_another_input:
            raise self.refusal("which is one of the inputs")

    def refusal(self, what: str, remedy: str = "Choose another output, or move that file away.") -> QconvertError:
        return QconvertError(f"the result would replace {self.path}, {what}", remedy)

    def holds_something_else(self) -> QconvertError:
        return self.refusal("which holds something else", "Move that file away, or replace it by naming it: -o FILE.")


def write_report(content: bytes, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def destinations(paths: Sequence[Path], output: Path, suffix: str = "") -> dict[Path, Destination]:
    """Where each file's result goes: to `output` itself, or into it if it is a folder or there are several files."""
    if not batch.is_batch(paths) and not os.path.isdir(output):
        return {paths[0]: Destination(output)}
    return in_folder(batch.model_files(paths), output, suffix)


def in_folder(files: dict[Path, Path], output: Path, suffix: str = "") -> dict[Path, Destination]:
    """Give each file from `model_files` the same relative path under `output`, and create the folders."""
    places = {file: output / name for file, name in files.items()}
    if suffix:
        places = _with_suffix(places, suffix)
    # Skip an input that is also another input's output path: it could be replaced while it is being read.
    inputs = set(map(_real_path, places))
    taken = inputs & {_real_path(place) for file, place in places.items() if _real_path(file) != _real_path(place)}
    skipped = [file for file in places if _real_path(file) in taken]
    batch.note_skipped(skipped, "file", "at the output path of another input")
    places = {file: place for file, place in places.items() if _real_path(file) not in taken}
    _check_distinct(places)
    try:
        for place in places.values():
            place.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"{output} cannot be made a folder ({error.strerror}).") from error
    return {file: Destination(place, _real_path(place) in taken, True) for file, place in places.items()}


def _with_suffix(places: dict[Path, Path], suffix: str) -> dict[Path, Path]:
    """model.pt becomes model.SUFFIX, or model.pt.SUFFIX if model.pth would get the same name."""
    short = {file: place.with_suffix(suffix) for file, place in places.items()}
    writers = Counter(_real_path(place) for file, place in short.items() if _real_path(file) != _real_path(place))
    return {
        file: place.with_name(place.name + suffix)
        if writers[_real_path(short[file])] > 1 and place.suffix != suffix
        else short[file]
        for file, place in places.items()
    }


def _check_distinct(places: dict[Path, Path]) -> None:
    first_writers: dict[str, Path] = {}
    for file, place in places.items():
        first = first_writers.setdefault(_real_path(place), file)
        if _real_path(first) != _real_path(file):
            raise click.UsageError(
                f"{first} and {file} would both be written to {place}. Give their common folder, or rename one."
            )


def _real_path(path: Path) -> str:
    """A canonical form of a path, which need not exist yet. macOS and Windows usually ignore case."""
    real = os.path.realpath(path)
    return real.casefold() if sys.platform in ("darwin", "win32") else real


def is_artifact(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with reading(path) as file:
        return reader.is_artifact(file)
