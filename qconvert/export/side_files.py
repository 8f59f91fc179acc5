"""The files beside an export: NAME.state.npz and NAME.onnx.data. Neither records which export it belongs to.

So such a file is replaced or removed only if the export being replaced uses it, and no other file can be using it.
"""

import mmap
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.errors import QconvertError, Unsupported
from qconvert.export.file_calls import first_state, open_exported, state_path
from qconvert.export.state_search import are_equal
from qconvert.export.targets import SUFFIXES
from qconvert.formats.containers.files import PRODUCER, head, is_same_file, reading
from qconvert.formats.pt2.container import Pt2Container, is_pt2
from qconvert.formats.pt2.model import is_own_export
from qconvert.formats.tensor_files import read_values

ONNX_PRODUCER = re.compile(rb"\x08.\x12\x08" + PRODUCER, re.DOTALL)  # its first two fields: IR version and producer


def is_ours(path: Path) -> bool:
    """Whether `export` wrote the file."""
    with suppress(QconvertError), reading(path) as file:
        if path.suffix == ".onnx":  # torch's exports hold source paths, which may contain our name
            return ONNX_PRODUCER.match(head(file)) is not None
        if path.suffix == ".pt2":
            return is_pt2(file) and is_own_export(Pt2Container(file))
        return _contains(path, PRODUCER)
    return False


def own_side_files(path: Path, sources: Sequence[Path]) -> list[Path]:
    """The side files that only the earlier export at `path` uses. `sources` are the new export's input files."""
    users = {state_path(path): _only_user_of_state, path.with_name(f"{path.name}.data"): _only_user_of_weights}
    return [
        side
        for side, is_only_user in users.items()
        if os.path.isfile(side) and not _is_among(side, sources) and is_only_user(path, side, sources)
    ]


def check_side_file(path: Path, draft: Path, own: Sequence[Path], sources: Sequence[Path]) -> None:
    """Raises unless `draft` may take its place beside `path`. `own` is the result of `own_side_files`."""
    side = path.with_name(draft.name)
    if not is_same_file(path.resolve().parent, path.parent):
        raise Unsupported(
            f"it needs the second file {side.name}, which would not be found through the link {path}",
            "Give -o the path that the link points to.",
        )
    if _is_among(side, sources):
        raise Unsupported(f"the export would be written over {side}, which is an input", "Choose another output.")
    if os.path.lexists(side) and side not in own and not (side == state_path(path) and _is_same_state(side, draft)):
        raise Unsupported(
            f"the export would be written over {side}, which another file may need",
            "Choose another name for the output, or remove that file.",
        )


def _only_user_of_state(path: Path, state: Path, sources: Sequence[Path]) -> bool:
    namesakes = [path.with_suffix(suffix) for suffix in SUFFIXES if suffix != path.suffix]
    if not is_ours(path) or any(os.path.exists(each) and not _is_among(each, sources) for each in namesakes):
        return False
    try:
        return bool(first_state(state, open_exported(path).inputs))
    except QconvertError:
        return False


def _only_user_of_weights(path: Path, weights: Path, sources: Sequence[Path]) -> bool:
    """An ONNX file holds the name of its weights' file, and keeps it when it is copied or renamed."""
    users = [each for each in path.parent.glob("*.onnx") if _contains(each, os.fsencode(weights.name))]
    return bool(users) and is_ours(path) and all(each.name == path.name for each in users)


def _is_same_state(first: Path, second: Path) -> bool:
    try:
        old, new = read_values(first), read_values(second)
    except QconvertError:
        return False
    return list(old) == list(new) and are_equal(list(old.values()), list(new.values()))


def _contains(path: Path, text: bytes) -> bool:
    with (
        suppress(QconvertError, ValueError),  # an empty file cannot be mapped
        reading(path) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(text) >= 0
    return False


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return any(is_same_file(path, other) for other in others)
