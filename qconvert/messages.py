"""Words and issues qconvert's messages, and hides other libraries' messages from the user."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from qconvert.errors import QconvertWarning, printable

STDERR = 2  # the file descriptor


def listed(items: Iterable[object], most: int = 8) -> str:
    """Joins the distinct items with commas. If there are more than `most`, it ends as in "a, b and 3 more"."""
    names = list(dict.fromkeys(map(str, items)))
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def warn(layer: str, message: str) -> None:
    warnings.warn(printable(f"layer {layer}: {message}" if layer else message), QconvertWarning, stacklevel=1)


@contextmanager
def quietly() -> Iterator[io.StringIO]:
    """Hides warnings, logs and prints, including those that C++ writes to stderr. Yields what Python printed."""
    printed = io.StringIO()
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if sys.__stderr__ is not None:  # a process may have been started without one
            saved = os.dup(STDERR)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, STDERR)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), STDERR)
        with redirect_stdout(printed), redirect_stderr(printed):
            yield printed
