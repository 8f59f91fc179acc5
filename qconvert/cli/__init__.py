"""The command line. Commands import what they need when they run, so that most never load torch."""

import io
import sys
import warnings

import click

from qconvert.cli.bench import bench
from qconvert.cli.evaluate import evaluate
from qconvert.cli.export import export
from qconvert.cli.failures import as_qconvert_error
from qconvert.cli.inspect import inspect
from qconvert.cli.migrate import migrate
from qconvert.cli.pack import pack
from qconvert.cli.run import run
from qconvert.cli.scan import scan
from qconvert.cli.signals import exit_on_stop
from qconvert.cli.terminal import complain, show_warning, writing_to
from qconvert.cli.unpack import unpack
from qconvert.cli.verify import verify
from qconvert.errors import QconvertWarning

INTERRUPTED = 130


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrderOfUse, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="qconvert")
def qconvert() -> None:
    """Open, repack, migrate, verify, run and export quantized PyTorch models.

    Start with `qconvert scan FOLDER` or `qconvert inspect FILE`. Each command's --help has examples.

    Exit status: 0 done, 1 a check failed, 2 wrong usage, 3 the input is unreadable, unsupported or over a limit.
    """


for command in (scan, inspect, pack, run, verify, evaluate, export, bench, unpack, migrate):
    qconvert.add_command(command)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # escape unencodable characters, as stderr does
    with exit_on_stop(), warnings.catch_warnings(action="default", category=QconvertWarning):
        warnings.showwarning = show_warning
        sys.exit(_status(arguments))


def _status(arguments: list[str] | None) -> int:
    try:
        return qconvert.main(arguments, "qconvert", standalone_mode=False) or 0
    except click.ClickException as error:
        with writing_to(sys.stderr):
            error.show()
        return error.exit_code
    except click.Abort:
        return INTERRUPTED
    except Exception as error:
        failure = as_qconvert_error(error)
        complain(str(failure))
        return failure.exit_status
