"""A finished program, which any number of threads may run at once, each on inputs of its own sizes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from qconvert.backends.native.programs import structs
from qconvert.backends.native.programs.library import kernels, torch_parallel_for
from qconvert.backends.native.programs.sizes import Size, SizeArithmetic
from qconvert.backends.native.programs.values import Shape, aligned_empty
from qconvert.model.arrays import Array

Memory = tuple[int, int]  # an address, and a size in bytes
MOST_IDLE_BYTES = 1 << 28  # a larger workspace is freed, or one huge call would hold its memory for ever
WORD = ctypes.sizeof(ctypes.c_int64)

# All programs share these, so there is one for each concurrent call, and its pages are already mapped.
_idle_workspaces: list[tuple[Memory, Array | None]] = []


class NativeProgram:
    def __init__(
        self,
        arithmetic: SizeArithmetic,
        header: structs.Struct,
        instructions: Sequence[tuple[structs.Struct, structs.Struct]],
        external_bytes: Sequence[int],
        input_layouts: Sequence[Shape],
        output_layouts: Sequence[Shape],
        referents: object,
    ) -> None:
        """Each instruction comes with its parameters. `referents` owns the memory to which they point."""
        words = _Words()
        words.add_struct(header)
        starts = [words.add_struct(instruction) for instruction, _ in instructions]
        words.add_numbers(external_bytes)
        for start, (_, parameters) in zip(starts, instructions, strict=True):
            words.put(
                start + structs.Instruction.c_type.parameters.offset, ctypes.c_int64, words.add_struct(parameters)
            )
        first_result = words.add_numbers([size for part in output_layouts for size in part]) // WORD
        first_input, operations = words.add_arithmetic(arithmetic)
        lengths = np.array([len(part) for part in (*input_layouts, *output_layouts)], np.int64)
        content = np.frombuffer(words.content, np.int64).copy()
        self._referents = content, operations, lengths, referents
        self._template = structs.Template(
            words=content.ctypes.data,
            operations=operations.ctypes.data,
            group_lengths=lengths.ctypes.data,
            word_count=len(content),
            operation_count=len(operations),
            first_input=first_input,
            input_groups=len(input_layouts),
            first_result=first_result,
            result_groups=len(output_layouts),
        ).in_c()
        self.address = ctypes.addressof(self._template)

    def reshape(self, layouts: list[Shape], threads: int) -> tuple[bytearray, list[Shape]] | None:
        """Takes each input's shape and strides. Returns the program for that call, and each output's shape and strides.

        Returns None if a guard fails. Otherwise every size fits its buffer, except the caller's, which `run` checks.
        """
        return kernels.reshape(self.address, layouts, threads if torch_parallel_for() else 1)


def run(reshaped: bytearray, externals: list[Memory], *seconds: Memory) -> None:
    """`externals` are the inputs and outputs, in the order in which they were declared."""
    try:
        workspace = _idle_workspaces.pop()
    except IndexError:
        workspace = (0, 0), None
    while needed := kernels.run(reshaped, externals, workspace[0], torch_parallel_for(), *seconds):
        workspace = (0, 0), None  # freed first, so that the old and the new never add up
        try:
            memory = aligned_empty(needed)
        except MemoryError as error:  # torch raises RuntimeError for this too
            raise RuntimeError(f"cannot allocate {needed} bytes") from error
        workspace = (memory.ctypes.data, needed), memory
    if workspace[0][1] <= MOST_IDLE_BYTES:
        _idle_workspaces.append(workspace)


def timed_run(reshaped: bytearray, externals: list[Memory]) -> list[float]:
    """Returns the seconds that each instruction took."""
    seconds = np.zeros(structs.Program.c_type.from_buffer(reshaped).length)
    run(reshaped, externals, (seconds.ctypes.data, seconds.nbytes))
    return seconds.tolist()


class _Words:
    """The memory of a Template, with a hole for each number that is known only at a call."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._holes: list[tuple[int, Size]] = []

    def put(self, offset: int, kind: Any, value: Any) -> None:
        end = offset + ctypes.sizeof(kind)
        self._grow(end)
        if isinstance(value, Size):
            assert kind is ctypes.c_int64
            self._holes.append((offset // WORD, value))
        else:
            self.content[offset:end] = bytes(kind(value))

    def _grow(self, end: int) -> None:
        if end > len(self.content):
            self.content += bytes(end + -end % WORD - len(self.content))

    def add_struct(self, struct: structs.Struct) -> int:
        """Returns its offset in bytes."""
        start = len(self.content)
        self._grow(start + ctypes.sizeof(struct.c_type))
        for scalar in struct.scalars(start):
            self.put(*scalar)
        return start

    def add_numbers(self, numbers: Sequence[int]) -> int:
        start = len(self.content)
        for number in numbers:
            self.put(len(self.content), ctypes.c_int64, number)
        return start

    def add_arithmetic(self, arithmetic: SizeArithmetic) -> tuple[int, Array]:
        """Gives each variable a word, the inputs first. Returns the first word, and the operations for C to run."""
        plus = structs.SizeOperator.PLUS
        filling = [(index, size.variable, arithmetic.variable(size.offset)) for index, size in self._holes]
        first, variables = len(self.content) // WORD, dict.fromkeys([*arithmetic.inputs, *range(len(arithmetic.hints))])
        word = {variable: first + index for index, variable in enumerate(variables)}
        limit = np.iinfo(np.int64).max  # C refuses a constant that is so large
        self.content += np.array([max(min(arithmetic.hints[v], limit), -limit) for v in variables], np.int64).tobytes()
        operations = [
            (op, word[result], word[left], word[right]) for (op, left, right), result in arithmetic.operations.items()
        ]
        operations += [(plus, index, word[left], word[right]) for index, left, right in filling]
        return first, np.array(operations, np.int32)
