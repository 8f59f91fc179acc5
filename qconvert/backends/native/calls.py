"""Calls native programs on torch tensors."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.budget import CompileBudget
from qconvert.backends.native import programs
from qconvert.backends.native.programs import movement, program
from qconvert.backends.native.programs.sizes import guard
from qconvert.backends.native.programs.values import Shape, dense_strides, memory_order, supported
from qconvert.ir import Node, TensorType
from qconvert.tensors import PLAIN_TYPES, AnyTensor, QTensor, data_of
from qconvert.torch_compat import is_recording

DTYPES: dict[str, np.dtype[Any]] = {"quint8": programs.UINT8, "uint8": programs.UINT8, "float32": programs.FLOAT32}
TORCH_DTYPES = {programs.UINT8: torch.uint8, programs.FLOAT32: torch.float32}
CPU = torch.device("cpu")
MOST_PROGRAMS = 16


def declare_input(builder: programs.Builder, tensor: TensorType, shape: Shape, strides: Shape) -> programs.View:
    supported(tensor.dtype in DTYPES and tensor.channel_axis is None and shape, "it has no kernel for this type")
    qparams = None if tensor.scale is None else programs.ByteQParams(tensor.scale, tensor.zero_point or 0)
    return builder.input(shape, strides, DTYPES[tensor.dtype], qparams)


def guard_layout(shape: Shape, strides: Shape) -> None:
    """Guards all that torch looks at when it chooses a memory format, or the strides of a result."""
    for size, stride in zip(shape, strides, strict=True):
        guard(size == 1, stride == 0, stride == 1)
    for outer, inner in product(range(len(shape)), repeat=2):
        for other in (strides[inner], strides[inner] * shape[inner]) if outer != inner else ():
            guard(strides[outer] == other, strides[outer] < other)


def declare_output(builder: programs.Builder, value: programs.View, example: TensorType) -> programs.View:
    """Declares a program's output, with the same order of axes in memory as the example."""
    order = memory_order(example.shape, example.strides)
    strides = dense_strides(example.shape, order)
    axes = zip(example.shape, strides, example.strides, strict=True)
    supported(all(size == 1 or ours == torchs for size, ours, torchs in axes), "a result is not dense")
    value = movement.output(builder, value, order)
    if strides != example.strides:
        builder.keep_to_example(example.strides)
    return value


@dataclass(frozen=True)
class Compiled:
    program: programs.NativeProgram
    dtypes: list[torch.dtype]  # of the inputs
    outputs: list[tuple[torch.dtype, programs.ByteQParams | None]]
    nodes: Sequence[Node] = ()  # for a subgraph, the node that each instruction belongs to

    @classmethod
    def of(
        cls, builder: programs.Builder, inputs: Sequence[TensorType], outputs: Sequence[programs.View]
    ) -> "Compiled":
        dtypes = [TORCH_DTYPES[DTYPES[each.dtype]] for each in inputs]
        return cls(builder.build(), dtypes, [(TORCH_DTYPES[value.dtype], value.qparams) for value in outputs])


class NativeCall:
    """The programs of one operator or subgraph. Usually one serves all sizes. Several threads may call it at once."""

    def __init__(self) -> None:
        self.programs: tuple[Compiled, ...] = ()
        # The latest call's program with its sizes, which most calls can use again. It holds the `Compiled` too, and so
        # keeps alive the memory to which that program points, even after the program has been dropped from `programs`.
        self._latest: tuple[Any, Any] = None, None
        self._budget, self.refused = CompileBudget(MOST_PROGRAMS), deque[Hashable](maxlen=MOST_PROGRAMS)

    def add_program(self, inputs: tuple[TensorType, ...], compile: Callable[[], Compiled]) -> None:
        """Compiles a program for these inputs, unless they have no kernel or the budget for compiling is spent."""
        if any(0 in each.shape for each in inputs) or inputs in self.refused or not self._budget.allows(inputs):
            return
        try:
            self.programs = (compile(), *self.programs)[:MOST_PROGRAMS]
        except programs.NoKernel:
            self.refused.append(inputs)

    @staticmethod
    def takes(*tensors: AnyTensor) -> bool:
        """Whether a program could run on these tensors."""
        return not is_recording() and all(is_plain(data_of(x)) for x in tensors)

    def __call__(self, *tensors: Any, seconds: defaultdict[Node, float] | None = None) -> list[Any] | None:
        """Returns None, and runs nothing, if no program takes the tensors. Each node's time is added to `seconds`."""
        if is_recording():  # a trace would hold only the allocation of the results
            return None
        traits: list[Any] = [torch.get_num_threads()]
        externals = []
        for tensor in tensors:
            if not is_plain(data := tensor.data if type(tensor) is QTensor else tensor):
                return None
            traits += data.dtype, data.shape, data.stride()
            externals.append(memory_of(data))
        known, sized = self._latest
        if traits != known:
            if (sized := self._with_sizes(traits)) is None:
                return None
            self._latest = traits, sized
        compiled, reshaped, outputs = sized
        results = []
        for shape, strides, dtype, qparams in outputs:
            data = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
            externals.append((data.data_ptr(), data.nbytes))
            results.append(data if qparams is None else QTensor(data, *qparams))
        if seconds is None:
            program.run(reshaped, externals)
        else:
            for node, taken in zip(compiled.nodes, program.timed_run(reshaped, externals), strict=True):
                seconds[node] += taken
        return results

    def _with_sizes(self, traits: list[Any]) -> tuple[Compiled, bytearray, list[Any]] | None:
        """Finds a program for `traits`: the number of threads, and then each input's dtype, shape and strides."""
        dtypes, layouts = traits[1::3], traits[1:]
        del layouts[::3]
        for compiled in self.programs:
            if dtypes == compiled.dtypes and (found := compiled.program.reshape(layouts, traits[0])):
                sizes = iter(found[1])
                return compiled, found[0], [(next(sizes), next(sizes), *output) for output in compiled.outputs]
        return None


def is_plain(data: Tensor) -> bool:
    """Whether C may read the tensor's memory for its values."""
    return type(data) in PLAIN_TYPES and data.is_cpu and not data.is_neg()


def memory_of(data: Tensor) -> program.Memory:
    """The memory from the tensor's first element to the end of its storage."""
    skipped: Any = data.storage_offset()
    return data.data_ptr(), data.untyped_storage().nbytes() - (skipped and skipped * data.element_size())


def has_usual_strides(tensor: TensorType) -> bool:
    """Whether torch surely gives an elementwise result the same strides. Inner axes of length 1 make that unsure."""
    order = memory_order(tensor.shape, tensor.strides)
    is_dense = tensor.strides == dense_strides(tensor.shape, order)
    return is_dense and order[:1] == (0,) and 1 not in tensor.shape[1:]
