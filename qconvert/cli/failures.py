"""The message and exit status for any exception that ends a command, or its work on one file."""

import traceback

from qconvert.cli import terminal
from qconvert.errors import QconvertError, summary


class InternalError(QconvertError):
    """A bug in qconvert, not a fault of the file."""

    exit_status = 70  # not Python's usual 1, which here means that a check failed
    usual_remedy = "This is a fault in qconvert. Please report it, with the traceback above."


def as_qconvert_error(error: Exception) -> QconvertError:
    """Convert any exception to a QconvertError. For an unexpected exception, also print its traceback."""
    if isinstance(error, QconvertError):
        return error
    if isinstance(error, MemoryError):
        return QconvertError("the machine ran out of memory", "Use a smaller input, or a larger machine.")
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "torch":
        remedy = "Run pip install torch. Without it, `run` takes only a .onnx or a .tflite."
        return QconvertError("this needs torch, which is not installed", remedy)
    for line in "".join(traceback.format_exception(error)).splitlines():
        terminal.note(line)
    return InternalError(f"internal error ({type(error).__name__}: {summary(error)})")
