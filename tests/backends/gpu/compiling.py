"""Compiles the kernels that a call would launch for a GPU that is not there, and runs none of them."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class Compiled(NamedTuple):
    kernel: object
    arguments: dict


@contextmanager
def compiling_for(capability):
    """Gives a list, which gets each compiled kernel that is launched within, or compiled ahead.

    Triton itself decides for which arguments it compiles a kernel anew.
    """
    kernels, run = [], JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernels.append(Compiled(run(function, *args, grid=grid, warmup=True, **kwargs), kwargs))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # the key of a kernel's cache
        get_current_stream=lambda device: 0,
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels
