"""The call of a float class that is in progress on this thread."""

from contextvars import ContextVar
from dataclasses import dataclass

from qconvert.frontends.eager.noted import Run
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.plans import Plans


@dataclass
class Scope:
    ops: Dispatcher
    layer: str = ""  # the innermost module that is running, or that has raised
    owner: object = None  # tells one loaded model from another that it calls
    plans: Plans | None = None  # without them, as for a tool that watches each operator, none is noted
    noted: Run | None = None
    is_in_runtime: bool = False
    runtime_error: Exception | None = None  # the latest error raised by qconvert rather than the user's code
    has_read_state_dict: bool = False

    def compute_noted(self) -> None:
        if (run := self.noted) is not None:
            self.noted = None
            run.compute()


CURRENT: ContextVar[Scope | None] = ContextVar("qconvert.frontends.eager", default=None)
