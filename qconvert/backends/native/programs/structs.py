"""The types of csrc/program.h, which says what each field means."""

from collections.abc import Iterator
from ctypes import Array, Structure, c_float, c_int32, c_int64, c_void_p, sizeof
from enum import IntEnum
from typing import Any, ClassVar

CONV_AXES = 4
BASE_CONSTANT, BASE_ARENA, BASE_FIRST_EXTERNAL = range(3)

Arithmetic = IntEnum("Arithmetic", "ADD_FBGEMM ADD_QNNPACK MUL", start=0)
Formula = IntEnum(
    "Formula", "REQUANTIZE_FBGEMM REQUANTIZE_ONEDNN REQUANTIZE_WIDE_BIAS FLOAT_FUSED FLOAT_UNFUSED", start=0
)
Finish = IntEnum("Finish", "IN_STRIP IN_TILE_FBGEMM IN_TILE_ONEDNN", start=0)
SizeOperator = IntEnum(
    "SizeOperator", "PLUS MINUS TIMES FLOOR_DIVIDE MAXIMUM EQUAL LESS LARGEST_DIVISOR REQUIRE", start=0
)


class Struct:
    """The fields of a struct, kept as Python objects since some are known only at a call. One that is not set is 0."""

    c_type: ClassVar[Any]
    __slots__ = ()

    def __init__(self, *values: Any, **named: Any) -> None:
        for name, value in (*zip(self.__slots__, values, strict=False), *named.items()):
            setattr(self, name, value)

    def scalars(self, start: int = 0) -> Iterator[tuple[int, Any, Any]]:
        """The offset in bytes, the C type and the value of each number within it."""
        for name, kind in self.c_type._fields_:
            if hasattr(self, name):
                yield from _scalars(start + getattr(self.c_type, name).offset, kind, getattr(self, name))

    def in_c(self) -> Any:
        """The ctypes struct. Every field must be a plain number, and no `Size`."""
        made = self.c_type()
        for offset, kind, value in self.scalars():
            kind.from_buffer(made, offset).value = value
        return made


def _scalars(offset: int, kind: Any, value: Any) -> Iterator[tuple[int, Any, Any]]:
    if isinstance(value, Struct):
        yield from value.scalars(offset)
    elif issubclass(kind, Array):
        item_type = kind._type_
        for index, item in enumerate(value):
            yield from _scalars(offset + index * sizeof(item_type), item_type, item)
    else:
        yield offset, kind, value


def struct(name: str, *declarations: tuple[Any, str]) -> Any:
    """Each declaration is a type and the names of the fields that have it. Other names cannot be set."""
    fields = [(field, getattr(kind, "c_type", kind)) for kind, names in declarations for field in names.split()]
    c_type = type(name, (Structure,), {"_fields_": fields})
    return type(name, (Struct,), {"c_type": c_type, "__slots__": tuple(dict(fields))})


Saturation = struct("Saturation", (c_int32, "zero_point low high"))
Span = struct("Span", (c_int64, "count chunk"))
Binary = struct(
    "Binary",
    (Span, "span"),
    (c_int32, "arithmetic"),
    (c_int32 * 2, "zero_points"),
    (c_float * 2, "scales offsets"),
    (c_int32 * 2, "multipliers"),
    (c_int32, "shift"),
    (c_float, "output_multiplier"),
    (Saturation, "saturation"),
)
Epilogue = struct(
    "Epilogue",
    (c_void_p, "integer_bias bias scale"),
    (c_int32, "formula finish"),
    (c_float, "bias_multiplier input_scale output_multiplier"),
    (Saturation, "saturation"),
    (Binary, "add"),
    (c_float, "residual_scale"),
    (c_int32, "residual_zero_point adds_zero_point_after"),
)
Conv = struct(
    "Conv",
    (c_int64 * CONV_AXES, "input_size padding padded_size"),
    (c_int64, "in_channels"),
    (c_int64 * CONV_AXES, "output_size window_pitch"),
    (c_int64, "pixels chunk window_pixels is_staged groups group_inputs group_outputs padded_outputs taps tap_length"),
    (c_int64, "patch_chunk"),
    (c_void_p, "weights overflows weight_sums"),
    (Epilogue, "epilogue"),
    (c_int64 * 0, "tap_offsets"),
)
Operand = struct("Operand", (c_int64, "base offset"))
Instruction = struct("Instruction", (c_int64, "opcode tasks parameters"), (Operand, "output input other qparams"))
Program = struct("Program", (c_int64, "length externals arena_bytes scratch_bytes isa slices threads"))
SizeOperation = struct("SizeOperation", (c_int32, "operator result left right"))
Template = struct(
    "Template",
    (c_void_p, "words operations group_lengths"),
    (c_int64, "word_count operation_count first_input input_groups first_result result_groups"),
)
Table = struct("Table", (c_void_p, "values qparams"), (c_int64, "rows columns bits values_stride qparams_stride"))
Torch = struct(
    "Torch", (c_void_p, "parallel_for tensor_from_blob call_dispatcher delete_tensor"), (c_int32, "float32 cpu")
)
