"""Runs a .pte file in ExecuTorch's stock runtime."""

import faulthandler
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qconvert.errors import BadFile, BadInput, Unsupported, summary
from qconvert.export.runner import ExportedFile, Port, require
from qconvert.formats.containers.files import reading
from qconvert.messages import quietly
from qconvert.model.arrays import Array
from qconvert.tensors import dtype_name, flat_arrays

EXPORT_AGAIN = "Copy the file again, or export the model again."


@cache
def runtime() -> Any:
    """Imports ExecuTorch and returns its runtime. Raises Unsupported if it does not load."""
    require("executorch", "executorch", ".pte")
    is_first_use = "executorch.extension.pybindings.portable_lib" not in sys.modules
    try:
        with quietly():
            from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
            from executorch.runtime import Runtime

            # ExecuTorch uses every core by default. Resetting its pool later would break programs already loaded.
            if is_first_use:
                _unsafe_reset_threadpool(torch.get_num_threads())
            return Runtime.get()
    except Exception as error:  # such as an undefined symbol, since it links to one release of torch
        raise Unsupported(
            f"executorch {version('executorch')} does not load beside torch {torch.__version__} ({summary(error)})",
            "Install the release of executorch that was built for this torch, or qconvert[executorch] in a new "
            "environment.",
        ) from error


class PteFile(ExportedFile):
    runtime = "executorch"

    def __init__(self, path: Path, example: Sequence[Array] | None = None) -> None:
        """ExecuTorch ends its process on some faults, so a child first tries the file on `example`, or on zeros."""
        runtime()
        with reading(path) as file:
            data = file.read()
        if stopped_by := _crash_of(lambda: self._try(path, example)):
            raise BadFile(f"ExecuTorch crashes on it ({stopped_by})", EXPORT_AGAIN)
        self._load(data)  # loading by path would keep the file open

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if len(inputs) != len(self.inputs):
            raise BadInput(f"it takes {len(self.inputs)} inputs, but is given {len(inputs)}")
        arrays = [np.array(x, port.dtype, order="C") for port, x in zip(self.inputs, inputs, strict=True)]
        with quietly() as log:
            try:
                results = self._method.execute([torch.from_numpy(x) for x in arrays])
            except Exception as error:
                shapes = " and ".join(str(port.shape) for port in self.inputs)
                raise BadInput(
                    f"ExecuTorch cannot run it on this input ({_reason(error, log)})",
                    f"Check the inputs' values and order. The file was exported for {shapes}.",
                ) from error
        return flat_arrays(list(results))

    def _load(self, source: Path | bytes) -> None:
        with quietly() as log:
            try:
                self._program = runtime().load_program(source)
                self._method = self._program.load_method("forward")
                meta = self._method.metadata
                tensors = [meta.input_tensor_meta(index) for index in range(meta.num_inputs())]
                self.inputs = [
                    Port(f"input_{index}", dtype_name(each.dtype()), tuple(each.sizes()))
                    for index, each in enumerate(tensors)
                ]
                self.outputs = [""] * meta.num_outputs()
            except Exception as error:
                raise BadFile(f"ExecuTorch cannot open its forward ({_reason(error, log)})", EXPORT_AGAIN) from error

    def _try(self, path: Path, example: Sequence[Array] | None) -> None:
        """Loads the file by path, as apps do, since only then does ExecuTorch free the weights that it has packed."""
        self._load(path)
        self.run(example or [np.zeros([size or 0 for size in port.shape], port.dtype) for port in self.inputs])


def _crash_of(work: Callable[[], None]) -> str | None:
    """Runs `work` in a forked child, and names any signal that kills it. The caller will meet any exception itself."""
    if not hasattr(os, "fork"):
        return None
    with warnings.catch_warnings(action="ignore"):  # newer Pythons warn when a process with threads forks
        child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            work()
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return signal.strsignal(-status) if status < 0 else None


def _reason(error: Exception, log: io.StringIO) -> str:
    """The exception has only a code. The log says what went wrong."""
    lines = [line.partition("] ")[2] for line in log.getvalue().splitlines() if "cpuinfo" not in line]
    return next((line[:300] for line in lines if line), summary(error))
