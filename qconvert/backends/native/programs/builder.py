"""Collects instructions, checks each against its buffers, and lays the buffers out in an arena."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.library import CKernel, Isa
from qconvert.backends.native.programs.program import NativeProgram
from qconvert.backends.native.programs.sizes import SizeArithmetic, guard, hint, largest_divisor, maximum, where
from qconvert.backends.native.programs.values import (
    ALIGNMENT,
    MOST_BYTES,
    Buffer,
    ByteQParams,
    Shape,
    View,
    dense_strides,
    extent,
    round_up,
    supported,
)
from qconvert.model.arrays import Array

# A program with less work than this is over before other threads have started. The unit is about one CPU cycle.
LEAST_PARALLEL_WORK = 20_000


class KernelCall(NamedTuple):
    kernel: CKernel
    tasks: int
    parameters: structs.Struct
    operands: tuple[View | None, ...]


class Builder:
    """The number of `threads` only decides how finely work is split. Any number gives the same result."""

    def __init__(self, isa: Isa, threads: int = 1) -> None:
        self.isa, self.arithmetic = isa, SizeArithmetic()
        self.threads: int = self.arithmetic.input(threads)
        self.slices = 1
        self.instructions: list[KernelCall] = []
        self.externals: dict[Buffer, None] = {}  # an ordered set
        self.tables: list[Array] = []
        self.scratch_bytes = self.work = 0
        self._input_layouts: list[Shape] = []  # a shape and strides for each input
        self._output_layouts: list[Shape] = []

    def layout(self, shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, Shape]:
        """The shape and strides of the next input, as each call gives them. The arguments are only an example."""
        self._input_layouts += [tuple(map(self.arithmetic.input, part)) for part in (shape, strides)]
        return self._input_layouts[-2], self._input_layouts[-1]

    def slice_batch(self, batch: int, samples: int) -> int:
        """Splits the batch into slices of up to `samples`, if each thread then gets one. Returns the size of a slice.

        Every input and output must then be dense, with its batch axis outermost.
        """
        divisor = largest_divisor(batch, samples)
        is_worthwhile = (4 * divisor > samples) * (batch // divisor >= self.threads)
        self.slices = where(is_worthwhile, batch // divisor, 1)
        return batch // self.slices

    def input(
        self, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any], qparams: ByteQParams | None = None
    ) -> View:
        """Declare the program's next external buffer, which it only reads."""
        buffer = Buffer(extent(shape, strides) * dtype.itemsize)
        self.externals[buffer] = None
        return View(buffer, tuple(shape), tuple(strides), dtype, qparams)

    def can_output(self, value: View) -> bool:
        """Whether the value fills an arena buffer, so that the program can compute it in the caller's memory."""
        is_in_arena = value.buffer.constant is None and value.buffer not in self.externals
        return is_in_arena and value.is_dense(value.order) and value.size * value.dtype.itemsize == value.buffer.nbytes

    def output(self, value: View, order: Shape) -> None:
        """Make the value's buffer the program's next external one."""
        if not (self.can_output(value) and value.is_dense(order)):
            raise ValueError("an output must fill a buffer of its own")
        self.externals[value.buffer] = None
        shape = (value.shape[0] * self.slices, *value.shape[1:]) if value.shape else ()
        self._output_layouts += [shape, dense_strides(shape, order)]

    def keep_to_example(self, strides: Shape) -> None:
        """Gives the latest output these irregular strides. The program then takes only the example's sizes."""
        for size in (size for part in self._input_layouts for size in part):
            guard(size)
        self._output_layouts[-1] = strides

    def table(self, array: Array, dtype: type, count: int) -> int:
        """The address of an array of which a kernel reads `count` elements. The program keeps it alive."""
        if array.dtype != dtype or array.size < count or not array.flags.c_contiguous:
            raise ValueError(f"a table does not hold {count} contiguous values of {dtype.__name__}")
        self.tables.append(array)
        return array.ctypes.data

    def need_scratch(self, nbytes: int) -> None:
        supported(nbytes <= MOST_BYTES, "the padded input is too large")
        self.scratch_bytes = maximum(self.scratch_bytes, nbytes)

    def emit(
        self,
        kernel: CKernel,
        tasks: int,
        parameters: structs.Struct,
        output: View,
        input: View,
        other: View | None = None,
        qparams: View | None = None,
        *,
        work: int,
    ) -> None:
        """Adds an instruction. Each check of an operand's size is a guard, so C repeats it at each call."""
        operands = (output, input, other, qparams)
        for value, needed in zip(operands, kernel.footprint(parameters, other is not None), strict=True):
            available = 0 if value is None else value.buffer.nbytes - value.offset * value.dtype.itemsize
            if needed > available or (hint(available) and not hint(needed)):
                raise ValueError(f"{kernel.name} touches {hint(needed)} bytes of an operand that has {hint(available)}")
        self.instructions.append(KernelCall(kernel, tasks, parameters, operands))
        self.work += work

    def build(self) -> NativeProgram:
        offsets, arena_bytes = self._plan_arena()
        places = {buffer: (structs.BASE_ARENA, offset) for buffer, offset in offsets.items()}
        places |= {buffer: (structs.BASE_FIRST_EXTERNAL + index, 0) for index, buffer in enumerate(self.externals)}

        def operand(value: View | None) -> structs.Struct:
            if value is None:
                return structs.Operand(structs.BASE_CONSTANT, 0)
            constant = value.buffer.constant
            base, offset = places[value.buffer] if constant is None else (structs.BASE_CONSTANT, constant.ctypes.data)
            return structs.Operand(base, offset + value.offset * value.dtype.itemsize)

        header = structs.Program(
            length=len(self.instructions),
            externals=len(self.externals),
            arena_bytes=arena_bytes,
            scratch_bytes=round_up(self.scratch_bytes, ALIGNMENT),
            isa=self.isa.number,
            slices=self.slices,
            threads=where(self.work * self.slices >= LEAST_PARALLEL_WORK, self.threads, 1),
        )
        instructions = [
            (structs.Instruction(kernel.opcode(parameters), tasks, 0, *map(operand, operands)), parameters)
            for kernel, tasks, parameters, operands in self.instructions
        ]
        constants = [value.buffer.constant for each in self.instructions for value in each.operands if value]
        program = NativeProgram(
            self.arithmetic,
            header,
            instructions,
            [buffer.nbytes for buffer in self.externals],
            self._input_layouts,
            self._output_layouts,
            referents=[*constants, *self.tables],
        )
        example = [tuple(map(hint, part)) for part in self._input_layouts]
        supported(program.reshape(example, hint(self.threads)), "a size overflows")
        return program

    def _plan_arena(self) -> tuple[dict[Buffer, int], int]:
        """Returns each buffer's offset and the arena's size. A buffer reuses the free slot that fits it best."""
        uses = [
            [v.buffer for v in each.operands if v and v.buffer.constant is None and v.buffer not in self.externals]
            for each in self.instructions
        ]
        last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        slots: dict[Buffer, int] = {}
        sizes: list[int] = []
        free: list[tuple[int, int]] = []  # the size and number of each free slot, in order
        for index, buffers in enumerate(uses):
            for buffer in (buffer for buffer in buffers if buffer not in slots):
                if not free:
                    free.append((0, len(sizes)))
                    sizes.append(0)
                best = min(bisect_left(free, (hint(buffer.nbytes), 0)), len(free) - 1)
                slot = slots[buffer] = free.pop(best)[1]
                sizes[slot] = maximum(sizes[slot], buffer.nbytes)
            for buffer in dict.fromkeys(buffers):
                if last_use[buffer] == index:
                    insort(free, (hint(sizes[slots[buffer]]), slots[buffer]))
        *starts, end = accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
        supported(end <= MOST_BYTES, "the tensors are too large")
        return {buffer: starts[slot] for buffer, slot in slots.items()}, end
