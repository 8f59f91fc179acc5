"""How many bytes of each operand an instruction touches, derived from the very struct that C will read.

The builder checks these against the buffers of every instruction, whichever operator made it. Each check is a
guard, so C repeats it with the sizes of each call.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from qconvert.native.structs import Formula, Opcode
from qconvert.native.values import ceil_div, extent

QPARAMS_BYTES = MIN_MAX_BYTES = 8


class Footprint(NamedTuple):
    """An operand with a size of 0 must be absent, and any other present."""

    output: int
    input: int
    other: int = 0
    qparams: int = 0


def _conv(conv: Any, has_other: bool) -> Footprint:
    outputs = conv.pixels * conv.groups * conv.group_outputs
    is_float = conv.epilogue.formula in (Formula.FLOAT_FUSED, Formula.FLOAT_UNFUSED) and not has_other
    output_bytes = outputs * (4 if is_float else 1)
    return Footprint(output_bytes, prod(conv.input_size) * conv.in_channels, outputs * has_other, QPARAMS_BYTES)


def _pool(pool: Any, _: bool) -> Footprint:
    images = ceil_div(pool.span.count, prod(axis.output_size for axis in pool.axes))
    pixels = images * prod(axis.input_size for axis in pool.axes)
    return Footprint(pool.span.count * pool.channels, pixels * pool.channels)


def _copy(copy: Any, _: bool) -> Footprint:
    size, sides = copy.size[: copy.axes], (copy.output_strides, copy.input_strides)
    return Footprint(*(extent(size, strides[: copy.axes]) - 1 + copy.element_bytes for strides in sides))


# Each takes the parameters, and whether the instruction has an `other` operand.
FOOTPRINTS: dict[Opcode, Callable[[Any, bool], Footprint]] = {
    Opcode.CONV: _conv,
    Opcode.DEPTHWISE: _conv,
    Opcode.DEPTHWISE_3X3: _conv,
    Opcode.BINARY: lambda op, _: Footprint(op.span.count, op.span.count, op.span.count),
    Opcode.CLAMP: lambda op, _: Footprint(op.span.count, op.span.count),
    Opcode.LOOK_UP: lambda span, _: Footprint(span.count, span.count, 256),
    Opcode.QUANTIZE: lambda op, _: Footprint(op.span.count, 4 * op.span.count, 0, QPARAMS_BYTES),
    Opcode.DEQUANTIZE: lambda span, _: Footprint(4 * span.count, span.count, 0, QPARAMS_BYTES),
    Opcode.MIN_MAX: lambda span, _: Footprint(MIN_MAX_BYTES * ceil_div(span.count, span.chunk), 4 * span.count),
    Opcode.CHOOSE_QPARAMS: lambda op, _: Footprint(QPARAMS_BYTES, MIN_MAX_BYTES * op.ranges),
    Opcode.MAX_POOL: _pool,
    Opcode.AVG_POOL: _pool,
    Opcode.COPY: _copy,
}
