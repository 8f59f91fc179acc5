"""Prints results to stdout, and progress and warnings to stderr. Control characters from a file are escaped."""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click

from qconvert.errors import QconvertError, printable

UNWRAPPED = 10_000  # the width of output that is piped
CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # the second is what Windows reports


@contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """If a pipe is closed, as by `head`, discard further output. The command still finishes with its usual status."""
    try:
        yield
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # redirect later writes too, including Python's flush at exit
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and error.errno not in CLOSED_PIPE:
            raise QconvertError(f"stdout cannot be written ({error.strerror})", "Check the redirection.") from error


def _echo(text: str, err: bool = False) -> None:
    with writing_to(sys.stderr if err else sys.stdout):
        click.echo(text, err=err)


def say(text: str) -> None:
    _echo(printable(text))


def say_labelled(label: str, colour: str, text: str) -> None:
    _echo(click.style(label, fg=colour) + printable(text))


def note(text: str) -> None:
    _echo(printable(text), err=True)


def complain(text: str) -> None:
    _echo(click.style("error: ", fg="red", bold=True) + printable(text), err=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _echo(click.style("warning: ", fg="yellow", bold=True) + printable(str(message)), err=True)


def show_json(value: Any) -> None:
    _echo(json.dumps(value, indent=2, allow_nan=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], colours: dict[str, str] | None = None) -> None:
    """`colours` gives the style of cells that hold exactly that text."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    is_terminal = sys.stdout.isatty()
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD if is_terminal else None, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell)), (colours or {}).get(str(cell), "")) for cell in row))
    console = Console(width=None if is_terminal else UNWRAPPED, force_terminal=is_terminal)
    with console.capture() as captured:
        console.print(table)
    _echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a progress bar if stderr is a terminal. Yields a function that advances the bar by one."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)
