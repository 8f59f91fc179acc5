"""The checks that all exported formats share: a file must be complete, and its state file must be beside it."""

import zipfile
from collections.abc import Callable, Sequence
from io import BufferedReader
from mmap import ACCESS_READ, mmap
from pathlib import Path

from qconvert.errors import BadFile, QconvertError
from qconvert.formats.containers.torch_files import ZIP_ERRORS
from qconvert.scan.findings import Examiner, Finding, NoModel, unreadable

NEW_STATE_PREFIX = b"next_"  # `export` returns the new value of the state input x as next_x


def mapped(kind: str, examine_content: Callable[[mmap, Path], Finding | NoModel]) -> Examiner:
    """Returns an examiner that maps the file, so that only the pages that it looks at are read from the disk."""

    def examine(file: BufferedReader, path: Path) -> Finding | NoModel:
        with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            try:
                return examine_content(content, path)
            except QconvertError as error:
                return unreadable(error, kind)

    return examine


def whole_export(kind: str, path: Path, inputs: Sequence[bytes] = (), outputs: Sequence[bytes] = ()) -> Finding:
    """Returns the finding for a complete export. Given the names that qconvert wrote, it checks the state file."""
    named_outputs = set(outputs)
    if state := [name.decode(errors="replace") for name in inputs if NEW_STATE_PREFIX + name in named_outputs]:
        _check_state_file(path.with_suffix(".state.npz"), state)
    return Finding(kind, "fine", "it is an export, which needs no torch")


def _check_state_file(path: Path, state: list[str]) -> None:
    remedy = "Put the file that `export` wrote beside it, or export the model again."
    if not path.is_file():
        raise BadFile(f"{path.name} is missing, which holds the first values of its state", remedy)
    try:
        with zipfile.ZipFile(path) as archive:
            held = {name.removesuffix(".npy") for name in archive.namelist()}
    except ZIP_ERRORS as error:
        raise BadFile(f"its state file {path.name} is truncated or damaged", remedy) from error
    if state[-1] not in held:  # state inputs come last, and an earlier name could match by accident
        raise BadFile(f"its state file {path.name} lacks {state[-1][:200]}", remedy)
