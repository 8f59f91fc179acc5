"""Calls an exported file on the values of an input file. `model_runner` does so for a model, which needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.model.arrays import Array
from qconvert.script.values import leaves


class Runner(ABC):
    file: str
    setting: str  # names the engine and backend, or the runtime, for the user
    has_state = False  # whether it is known to carry values from one call to the next
    # The batch sizes to try if the model refuses the requested one. A trace does not declare a fixed batch size.
    batch_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32)

    @abstractmethod
    def outputs(self, values: dict[str, Any]) -> list[Array]:
        """The outputs of one call, flattened in order and dequantized."""


class ExportRunner(Runner):
    def __init__(self, path: Path) -> None:
        from qconvert.export import file_calls as calls  # only now, since the runtimes are slow to import

        exported = calls.open_exported(path)
        self._call_with, self._state_path = partial(calls.call_with, path, file=exported), calls.state_path(path)
        self.file, self.setting = str(path), f"runtime {exported.runtime}"
        self.batch_sizes = [size for port in exported.inputs for size in port.shape[:1] if size]

    def outputs(self, values: dict[str, Any]) -> list[Array]:
        call = self._call_with(values)
        if call.state_count and not self.has_state:
            self.has_state, self.setting = True, f"{self.setting}, first state from {self._state_path}"
        return list(map(np.asarray, leaves(call.outputs())))
