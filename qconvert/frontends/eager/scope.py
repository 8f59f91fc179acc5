"""The call of a float class that is in progress on this thread."""

from contextvars import ContextVar
from dataclasses import dataclass

from qconvert.runtime.dispatcher import Dispatcher


@dataclass
class Scope:
    ops: Dispatcher
    layer: str = ""  # the innermost module that is running, or that has raised
    owner: object = None  # tells one loaded model from another that it calls
    is_in_runtime: bool = False
    runtime_error: Exception | None = None  # the latest error raised by qconvert rather than the user's code
    has_read_state_dict: bool = False


CURRENT: ContextVar[Scope | None] = ContextVar("qconvert.frontends.eager", default=None)
