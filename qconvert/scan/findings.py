"""What a scan can say about one file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from io import BufferedReader
from pathlib import Path
from typing import Literal

from qconvert.errors import QconvertError
from qconvert.formats.suffixes import EXPORT_SUFFIXES, PYTORCH_SUFFIXES
from qconvert.scan.commands import Command

NEWEST_TORCH = "torch 2.16"
Status = Literal["stranded", "unreadable", "fine"]
STATUSES: tuple[Status, ...] = ("stranded", "unreadable", "fine")
SUFFIXES = "|".join(re.escape(each) for each in (*PYTORCH_SUFFIXES, *EXPORT_SUFFIXES, ".gguf") if each != ".bin")
# Too many other files end in .bin, so it counts only in a name such as pytorch_model.bin.
MODEL_NAME = re.compile(rf"(?i)({SUFFIXES}|(model|weights)[^/]{{0,50}}\.bin)(\.(tar|zip|gz|bz2|xz|zst)){{0,2}}\Z")


@dataclass(frozen=True)
class Finding:
    kind: str
    status: Status
    reason: str
    command: Command | None = None
    keys: Sequence[str | None] = (None,)  # the command is given once for each --key
    float_keys: Sequence[str | None] = ()  # the keys to give `unpack --to tensors`. None is the whole file.
    has_program: bool = False  # whether `export` needs nothing but the file


def unread(kind: str, reason: str, loader: str) -> Finding:
    """Returns the finding for a format that qconvert does not read. `loader` is unsafe, so it is not a command."""
    remedy = f"Only if you trust it, since that runs its code: open it with {loader}, and save it again"
    return Finding(kind, "stranded", f"{reason}. {remedy}")


class NoModel(Enum):
    """Why a file is not listed. A value that is not empty is the text under which such files are counted."""

    OTHER = ""
    DATA = None
    NAMED_AS_MODEL = "with a model's suffix and other content"
    STRANDED_DATA = f"of saved tensors or objects that {NEWEST_TORCH} does not load"
    BROKEN_LINK = "behind a broken link"
    UNSEARCHED_ARCHIVE = "whose compressed content was not searched to the end"


Examiner = Callable[[BufferedReader, Path], Finding | NoModel]


def is_named_as_model(name: str) -> bool:
    """Whether the name suggests a model. Use it only where the content cannot tell, as for a pointer file."""
    return MODEL_NAME.search(name) is not None


def unreadable(error: QconvertError, kind: str = "unknown", command: Command | None = None) -> Finding:
    return Finding(kind, "unreadable", f"{error.cause.rstrip('.')}. {error.remedy}".rstrip(), command)
