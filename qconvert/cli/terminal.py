"""Results go to stdout; progress and warnings to stderr. A name from a file is always shown as plain text."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from qconvert.errors import printable

UNWRAPPED = 10_000  # the width of output that is piped


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def complain(text: str) -> None:
    click.echo(click.style("error: ", fg="red", bold=True) + printable(text), err=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(click.style("warning: ", fg="yellow", bold=True) + printable(str(message)), err=True)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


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
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and nothing in a log. Yields the function that moves it on by one."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
