"""How kernels are defined and launched, so that none is compiled again for a new size."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from qconvert.forking import ForkSafeLock

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
# Triton would otherwise fuse a product with a sum, and take subnormal numbers for zero.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
MOST_FOR_INT32 = 2**31 - 2**20  # the last tile reaches past the end
_interpreter = ForkSafeLock()  # it keeps the running kernel in global variables


def kernel(function: Callable[..., None]) -> Any:
    """Makes a kernel whose `int` parameters stay variables. Triton would compile again for 1, and multiples of 16."""
    sizes = [name for name, annotation in function.__annotations__.items() if annotation is int]
    for name in sizes:  # Triton takes `int` for 32 bits, and would cut off a larger number
        del function.__annotations__[name]
    return triton.jit(function, do_not_specialize=sizes)


def device_function(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def launch(function: Any, programs: int, device: torch.device, **arguments: Any) -> None:
    if IS_INTERPRETED:
        with _interpreter, np.errstate(all="ignore"):
            function[(programs,)](**arguments)
    else:
        with _on(device):
            function[(programs,)](**arguments, **OPTIONS)


def compile_ahead(function: Any, device: torch.device, **arguments: Any) -> None:
    if not IS_INTERPRETED:
        with _on(device):
            function.warmup(grid=(1,), **arguments, **OPTIONS)


def _on(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device, in its current stream."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def index_type(*counts: int) -> Any:
    """The type for offsets up to these counts. A GPU divides int64 slowly, so only huge tensors get it."""
    return tl.int32 if max(counts) <= MOST_FOR_INT32 else tl.int64


def encoded(*sizes: int) -> tuple[int, ...]:
    """Disguises sizes as odd numbers above 1. Triton always specializes a kernel for other integers in a tuple."""
    return tuple(4 * size + 3 for size in sizes)


@device_function
def decoded(size: tl.tensor) -> tl.tensor:
    return size >> 2
