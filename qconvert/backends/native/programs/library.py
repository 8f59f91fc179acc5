"""Finds the compiled kernels, the instruction set to use, and torch's threads."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from qconvert.backends.native.programs import structs
from qconvert.errors import Unsupported

__all__ = ["Isa", "available_isas", "choose_isa", "kernels", "torch_functions", "torch_parallel_for", "torch_threads"]

try:
    import qconvert.backends.native.programs._kernels as kernels
except ImportError:  # qconvert was installed without a C compiler
    kernels = None  # type: ignore[assignment]

# Setting QCONVERT_ISA to one of these allows the instruction sets up to its rank.
ISA_RANKS = {"plain": 0, "avx2": 1, "neon": 1, "avxvnni": 2, "avx512vnni": 3}
BLOCK_VECTORS = 4
QPARAMS_BYTES = 8
STALE_BUILD = "the native kernels were built from another version of qconvert", "Install qconvert again."


class Isa(NamedTuple):
    """An instruction set, with the sizes that csrc/kernels.h explains. `number` is its index in the C library."""

    number: int
    name: str
    lanes: int
    depth: int
    turn_depth: int
    depthwise_depth: int
    tile_rows: int
    tile_vectors: int
    input_bytes: int
    input_offset: int

    @property
    def block(self) -> int:
        """The number of output channels that a task computes."""
        return BLOCK_VECTORS * self.lanes

    @property
    def has_routes(self) -> bool:
        """Whether its inner loop chooses among several routes, as AVX2's does, and so needs the overflow flags."""
        return self.turn_depth != self.depth

    @property
    def reads_uint8(self) -> bool:
        """Whether its inner product takes activations as they are stored."""
        return (self.input_bytes, self.input_offset) == (1, 0)


class Footprint(NamedTuple):
    """How many bytes an instruction touches. An operand with 0 must be absent, and any other present."""

    output: int
    input: int
    other: int = 0
    qparams: int = 0


class CKernel(NamedTuple):
    """A kernel of csrc/. `footprint` takes the struct that C will read, and whether the operand `other` is given."""

    name: str
    footprint: Callable[[Any, bool], Footprint]

    def opcode(self, parameters: structs.Struct) -> int:
        if (number := kernels.opcode(self.name, ctypes.sizeof(parameters.c_type))) < 0:
            raise Unsupported(*STALE_BUILD)
        return number


@cache
def available_isas() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, slowest first. There are none if the kernels were not built."""
    if kernels is None:
        return ()
    for name, size in kernels.struct_sizes().items():
        if not hasattr(structs, name) or ctypes.sizeof(getattr(structs, name).c_type) != size:
            raise Unsupported(*STALE_BUILD)
    return tuple(Isa(number, *fields) for number, fields in enumerate(kernels.isas()))


def choose_isa() -> Isa:
    """The fastest instruction set that the CPU has and that the environment variable QCONVERT_ISA allows."""
    cap = os.environ.get("QCONVERT_ISA") or "avx512vnni"
    if cap not in ISA_RANKS:
        raise Unsupported(f"QCONVERT_ISA is {cap!r}", f"Set it to one of {', '.join(ISA_RANKS)}, or unset it.")
    return [isa for isa in available_isas() if ISA_RANKS[isa.name] <= ISA_RANKS[cap]][-1]


def torch_threads() -> int:
    """How many threads a program can run on."""
    return sys.modules["torch"].get_num_threads() if torch_parallel_for() else 1


@cache
def torch_parallel_for() -> int:
    """The address of torch's `parallel_for`, or 0 if it has none. Programs then run on one thread."""
    return _torch_function("torch_parallel_for")


@cache
def torch_functions() -> Any:
    """The Torch struct of csrc/recurrent.h, or None if this torch lacks one of its functions."""
    names = "create_tensor_from_blob", "call_dispatcher", "delete_tensor_object", "dtype_float32", "device_type_cpu"
    *functions, float32, cpu = addresses = [_torch_function(f"aoti_torch_{name}") for name in names]
    if not all(addresses):
        return None
    constants = (ctypes.CFUNCTYPE(ctypes.c_int32)(address)() for address in (float32, cpu))
    return structs.Torch(torch_parallel_for(), *functions, *constants).in_c()


def _torch_function(name: str) -> int:
    """The address of a function of torch's stable C interface, or 0."""
    try:
        from qconvert.torch_compat import torch_library

        library = ctypes.CDLL("torch_cpu.dll") if os.name == "nt" else torch_library()
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    except (ImportError, OSError, AttributeError):
        return 0
