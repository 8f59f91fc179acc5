"""Operators on each element: quantize, dequantize, add, mul, table look-ups, and `cat`, which looks up as it copies."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qconvert.backends import rounding
from qconvert.backends.triton import formulas, strides
from qconvert.backends.triton.formulas import Binary, BinaryFormula, Operand, Quantizing, as_stored
from qconvert.backends.triton.launch import decoded, device_function, encoded, index_type, kernel, launch
from qconvert.backends.triton.tiles import ELEMENTS, VECTOR_BYTES
from qconvert.engines.releases import ZeroPoint
from qconvert.tensors import QParams
from qconvert.torch_compat import suggests_channels_last


def quantize(values: Tensor, qparams: QParams, zero_point: ZeroPoint) -> Tensor:
    target = Quantizing.of(qparams, zero_point=zero_point)
    return _run("quantize", [values], target, strides.empty_for_elementwise([values], qparams.dtype))


def quantize_dynamic(values: Tensor, qparams: Tensor, zero_point: ZeroPoint) -> Tensor:
    """Quantizes to int8 that holds `q - 128`. `qparams` are those of `dynamic.choose_qparams`."""
    constants = qparams, float(zero_point == "after")
    return _run("quantize dynamic", [values], constants, torch.empty_like(values, dtype=torch.int8))


def dequantize(x: Tensor, qparams: QParams) -> Tensor:
    source = Operand(rounding.single(qparams.scale), float(qparams.zero_point))
    return _run("dequantize", [x], source, torch.empty_like(x, dtype=torch.float32))


def binary(a: Tensor, b: Tensor, constants: Binary, formula: BinaryFormula) -> Tensor:
    result = strides.empty_for_elementwise([a, b], a.dtype)
    if formula == "fixed-point add":  # `exact` takes its result's strides from the sum alone
        result = strides.empty_for_elementwise([result], a.dtype)
    return _run(formula, [a, b], constants, result)


def look_up(x: Tensor, table: Tensor) -> Tensor:
    return _run("look up", [x], table, torch.empty_like(x, dtype=table.dtype))


def cat(parts: Sequence[Tensor], tables: Sequence[Tensor], axis: int) -> Tensor:
    shape = [*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :]]
    is_last = all(map(suggests_channels_last, parts))
    result = strides.empty(shape, is_last, parts[0])
    start, step = 0, result.stride(axis)
    # Unlike other sizes, the numbers of channels rarely change, so the kernel may be compiled for their alignment.
    unit = math.gcd(VECTOR_BYTES, *(x.shape[1] for x in parts)) if is_last else 1
    for x, table in zip(parts, tables, strict=True):
        rows = encoded(*(size * step // unit for size in (x.shape[axis], shape[axis], start)))
        source = strides.with_channels_innermost(x) if is_last else x.contiguous()
        _launch("look up", source, None, table, result, rows, unit)
        start += x.shape[axis]
    return result


def _run(formula: str, operands: list[Tensor], constants: Any, result: Tensor) -> Tensor:
    a, *others = (strides.laid_out_as(x, result) for x in operands)
    _launch(formula, a, others[0] if others else None, constants, result, None, 1)
    return result


def _launch(formula: str, a: Tensor, b: Tensor | None, constants: Any, result: Tensor, rows: Any, unit: int) -> None:
    tensors = {"a": a, "b": b, "constants": constants, "result": result, "count": a.numel(), "rows": rows}
    fixed = {"FORMULA": formula, "UNIT": unit, "BLOCK": ELEMENTS, "INDEX": index_type(result.numel())}
    launch(elementwise, triton.cdiv(a.numel(), ELEMENTS), a.device, **tensors, **fixed)


@kernel
def elementwise(
    a: tl.tensor,
    b: tl.tensor,
    constants: "tl.tuple | tl.tensor",
    result: tl.tensor,
    count: int,
    rows: tl.tuple,
    FORMULA: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """With `rows`, this fills only a part of each row of `result`. `rows` holds the part's length, the row's length
    and the part's start, in `UNIT`s."""
    start = tl.program_id(0).to(INDEX) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if rows is None:
        destination = result + at
    else:
        length = decoded(rows[0]) * UNIT
        destination = result + (at // length * decoded(rows[1]) + decoded(rows[2])) * UNIT + at % length
    if start + BLOCK <= count:  # a mask that may end anywhere would make it load each element on its own
        _block(a, b, constants, destination, at, None, FORMULA)
    else:
        _block(a, b, constants, destination, at, at < count, FORMULA)


@device_function
def _block(
    a: tl.tensor,
    b: tl.tensor,
    constants: "tl.tuple | tl.tensor",
    destination: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    x = tl.load(a + at, mask)
    if FORMULA == "look up":
        y = tl.load(constants + x.to(tl.uint8, bitcast=True).to(tl.int32))
    elif FORMULA == "dequantize":
        y = formulas.dequantize(x.to(tl.float32), constants)
    elif FORMULA == "quantize":
        y = as_stored(formulas.quantize(x.to(tl.float32), constants), destination)
    elif FORMULA == "quantize dynamic":
        target = Quantizing(tl.load(constants[0] + 2), tl.load(constants[0] + 1), 0.0, 255.0, constants[1])
        y = as_stored(formulas.quantize(x, target) - 128.0, destination)
    else:
        other = tl.load(b + at, mask).to(tl.float32)
        y = as_stored(formulas.binary(x.to(tl.float32), other, constants, FORMULA), destination)
    tl.store(destination, y, mask)
