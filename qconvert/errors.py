"""qconvert's exceptions. Each prints as "FILE: layer NAME: cause. remedy", without the parts that are unknown."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class QconvertError(Exception):
    """The base of every error that qconvert raises on purpose."""

    exit_status = 3
    usual_remedy = ""

    def __init__(self, cause: str, remedy: str = "", *, layer: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy or self.usual_remedy
        self.file: str | None = None
        self.layer = layer

    def __str__(self) -> str:
        place = (f"{self.file}: " if self.file else "") + (f"layer {self.layer}: " if self.layer else "")
        return printable(f"{place}{self.cause.rstrip('.')}. {self.remedy}".rstrip())


class BadFile(QconvertError):
    """The file is damaged, or is not in a format that qconvert reads."""

    usual_remedy = "Copy or download the file again, or save it again from torch."


class Unsupported(QconvertError):
    """The file is valid, but qconvert or the chosen engine does not support what was asked."""


class OverLimit(QconvertError):
    """The file exceeds one of the limits in `qconvert.limits`."""


class BadInput(QconvertError):
    """The model cannot be called with these arguments."""

    usual_remedy = "Check the shapes, dtypes and order of the inputs."


class CheckFailed(QconvertError):
    """A result disagrees with its reference."""

    exit_status = 1


class QconvertWarning(UserWarning):
    """The operation continues, but its result may not be what the caller intended."""


@contextmanager
def about(*, file: str | PathLike[str] | None = None, layer: str | None = None) -> Iterator[None]:
    """Add this file and layer to any QconvertError raised in the block, unless the error already has its own."""
    try:
        yield
    except QconvertError as error:
        error.file = error.file or (None if file is None else str(file))
        error.layer = error.layer or layer
        raise


def summary(error: BaseException) -> str:
    """Returns the first line of another library's error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot inject terminal codes or line breaks."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
