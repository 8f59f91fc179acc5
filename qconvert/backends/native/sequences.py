"""The two kernels that are not programs, since their work depends on values: embedding bags, and recurrent layers."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.embedding_tables import Bags, Table
from qconvert.backends.native import programs
from qconvert.backends.native.calls import CPU, is_plain, memory_of
from qconvert.backends.native.programs import bags, movement, weighted
from qconvert.backends.native.programs.library import kernels, torch_functions, torch_threads
from qconvert.backends.native.programs.program import Memory
from qconvert.engines import Engine
from qconvert.model import Linear
from qconvert.torch_compat import is_recording


def native_table(table: Table) -> bags.TableInMemory | None:
    """Describes the table to C, or returns None. The result holds only addresses, so it must not outlive `table`."""
    parts = table.values, table.qparams
    if not all(
        is_plain(x) and x.dtype == torch.uint8 and x.numel() and x.stride(0) and x.stride(1) == 1 for x in parts
    ):
        return None
    values, qparams = (bags.ByteRows(memory_of(x), x.shape[0], x.shape[1], x.stride(0)) for x in parts)
    return bags.TableInMemory(values, qparams, table.bits)


def sum_bags(isa: programs.Isa, table: bags.TableInMemory, given: Bags) -> Tensor | None:
    """Returns None if the kernel does not take the arguments, whether they are valid or not."""
    indices, offsets, count, weights, is_pruned = given
    has_weights = weights is None or (is_plain(weights) and weights.dtype == torch.float32)
    if is_recording() or not (is_plain(indices) and is_plain(offsets) and has_weights):
        return None
    indices, offsets = indices.contiguous(), offsets.contiguous()
    weights = None if weights is None else weights.contiguous()
    output = torch.empty(count, table.columns, dtype=torch.float32, device=CPU)
    memories = _exactly(indices), _exactly(offsets), _exactly(weights), (output.data_ptr(), output.nbytes)
    return output if table.sum_bags(isa, *memories, is_pruned) else None


def hidden_product(layer: Linear, isa: programs.Isa, engine: Engine, reduce_range: bool) -> programs.NativeProgram:
    builder = programs.Builder(isa)
    x = builder.input(*builder.layout((2, layer.in_channels), (layer.in_channels, 1)), programs.FLOAT32)
    result = weighted.dynamic(builder, x, layer, engine.rounding(layer), reduce_range, engine.input_rounding(layer))
    movement.output(builder, result, (0, 1))
    return builder.build()


def time_steps(
    product: programs.NativeProgram,
    from_input: Tensor,
    state: Sequence[Tensor],
    batch_sizes: list[int] | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]] | None:
    """Runs an LSTM (two tensors of state) or a GRU (one). Returns None if the kernel does not take the arguments."""
    functions, tensors = torch_functions(), (from_input, *state)
    if (
        not functions
        or is_recording()
        or not all(is_plain(x) and x.dtype == torch.float32 and x.numel() for x in tensors)
    ):
        return None
    hidden, *cell = last = [part.clone(memory_format=torch.contiguous_format) for part in state]
    counts = np.full(len(from_input), len(hidden), np.int64) if batch_sizes is None else np.array(batch_sizes, np.int64)
    from_input, output = from_input.contiguous(), from_input.new_empty(*from_input.shape[:-1], hidden.shape[1])
    is_done = kernels.recurrent(
        ctypes.addressof(functions),
        product.address,
        (counts.ctypes.data, counts.nbytes),
        _exactly(from_input),
        _exactly(output),
        _exactly(hidden),
        _exactly(cell[0] if cell else None),
        hidden.shape[1],
        torch_threads(),
        reverse,
    )
    return (output, last) if is_done else None


def _exactly(x: Tensor | None) -> Memory:
    """The memory of a contiguous tensor, without the rest of its storage."""
    if x is None:
        return bags.ABSENT
    address, available = memory_of(x)
    if (needed := x.nbytes) and needed > available:
        raise ValueError("a buffer is too small")
    return address, needed
