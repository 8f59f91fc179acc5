"""The command line. Commands import what they need when they run, so that most never load torch."""

import signal
import sys
import traceback
import warnings

import click

from qconvert.cli.bench import bench
from qconvert.cli.export import export
from qconvert.cli.inspect import inspect
from qconvert.cli.migrate import migrate
from qconvert.cli.pack import pack
from qconvert.cli.run import run
from qconvert.cli.terminal import complain, show_warning
from qconvert.cli.unpack import unpack
from qconvert.cli.verify import verify
from qconvert.errors import QconvertError, QconvertWarning

# Python's own 1 would read as a failed check.
INTERNAL_ERROR, INTERRUPTED = 70, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="qconvert")
def qconvert() -> None:
    """Open, repack, migrate, verify, run and export quantized PyTorch models.

    Exit status: 0 done, 1 a check failed, 2 wrong usage, 3 the input is unreadable, unsupported or over a limit.
    """


for command in (inspect, pack, unpack, migrate, run, verify, export, bench):
    qconvert.add_command(command)


def main(arguments: list[str] | None = None) -> None:
    # Unwinding, unlike being killed, removes a half-written output.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with warnings.catch_warnings(action="default", category=QconvertWarning):
        warnings.showwarning = show_warning
        sys.exit(_status(arguments))


def _status(arguments: list[str] | None) -> int:
    try:
        return qconvert.main(arguments, "qconvert", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return INTERRUPTED
    except QconvertError as error:
        complain(str(error))
        return error.exit_status
    except MemoryError:
        complain("the machine ran out of memory. Use a smaller input, or a larger machine.")
        return QconvertError.exit_status
    except Exception:
        traceback.print_exc()
        complain("this is a fault in qconvert. Please report it, with the lines above.")
        return INTERNAL_ERROR
