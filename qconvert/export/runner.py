"""An exported file, opened in the runtime that it is for."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from qconvert.errors import Unsupported
from qconvert.model.arrays import Array


class Port(NamedTuple):
    """One input of a file."""

    name: str
    dtype: str  # NumPy's name
    shape: tuple[int | None, ...]  # None for a dynamic axis


class ExportedFile(ABC):
    """A subclass opens the file at a path, and raises BadFile if its runtime cannot."""

    runtime: str  # as users know it, such as onnxruntime
    inputs: list[Port]
    outputs: list[str]  # a name is empty if the format keeps none
    encodings: Mapping[str, Any] = {}  # the `Encoding` of each input and output that is not the model's own tensor

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the file with the runtime's default settings, as users will. Raises BadInput if the runtime fails."""

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        """Returns the outputs, and each layer's output by its name from `layer_outputs`, or None if those are hidden.

        A layer's output is in torch's order of axes. It holds real values as floats, or else the model's own integers.
        """
        return None


def thread_count() -> int:
    """As many as torch has, so that `bench` is fair. Without torch, OMP_NUM_THREADS or else one for each core."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked) or cores, cores) if asked.isdecimal() else cores


def require(module: str, extra: str, suffix: str) -> None:
    if find_spec(module) is None:
        raise Unsupported(
            f"a {suffix} file needs the package {module.replace('_', '-')}, which is not installed",
            f"Run pip install 'qconvert[{extra}]', or in a clone pip install '.[{extra}]'.",
        )
