"""Python's operators and subscripts, whose meaning depends on the kind of value that they are applied to."""

import ast
from types import EllipsisType
from typing import Any

from qconvert.folding.fx.calls import Emit, Kind, Untranslatable
from qconvert.folding.graphs import GET_ITEM
from qconvert.ir import Value

BINARY: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv"},
    **{ast.Mod: "remainder", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "__lshift__"},
    **{ast.RShift: "__rshift__", ast.BitAnd: "__and__", ast.BitOr: "__or__", ast.BitXor: "__xor__"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
# The operator that gives the same result with the operands swapped, since ATen takes the tensor first.
SWAPPED = {"sub": "rsub", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"} | {
    name: name for name in "add mul eq ne __and__ __or__ __xor__".split()
}


def binary(emit: Emit, name: str, left: Any, right: Any) -> Value:
    kinds = emit.kind(left), emit.kind(right)
    if Kind.TENSOR not in kinds:
        sequences = (kind for kind in kinds if kind is not Kind.NUMBER and name in ("add", "mul"))
        return emit.mark(emit(name, left, right), next(sequences, Kind.NUMBER))
    if kinds[0] is not Kind.NUMBER or name in ("pow", "remainder"):
        return emit("floor_divide" if name == "floordiv" else name, left, right)
    if name == "div":
        return emit("mul", emit("reciprocal", right), left)
    return emit(SWAPPED[name], right, left)


def unary(emit: Emit, operator: ast.unaryop, value: Any) -> Any:
    match operator:
        case ast.UAdd():
            return value
        case ast.USub():
            return -value if isinstance(value, int | float) else emit.mark(emit("neg", value), emit.kind(value))
        case ast.Invert() if emit.kind(value) is Kind.TENSOR:
            return emit("bitwise_not", value)
    raise Untranslatable(f"its code applies {type(operator).__name__} to a number")


def subscript(emit: Emit, value: Any, index: Any) -> Any:
    kind = emit.kind(value)
    if isinstance(value, list | tuple | dict) and isinstance(index, int | str):
        return value[index]  # type: ignore[index]
    if isinstance(index, slice) and kind is not Kind.TENSOR:
        return emit.mark(emit("slice", value, *_bounds(index)), kind)
    # One integer means the same for a tensor as for the several results of an operator.
    if kind is not Kind.TENSOR or (_is_integer(emit, index) or isinstance(index, str)):
        return emit.mark(emit(GET_ITEM, value, index), Kind.NUMBER if kind is Kind.NUMBERS else Kind.TENSOR)
    return _index(emit, value, index if isinstance(index, tuple) else (index,))


def _index(emit: Emit, x: Any, parts: tuple[Any, ...]) -> Any:
    """Integers and slices are applied first, as in torch. After an ellipsis the axes count from the end."""
    ellipsis = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    indices: list[Any] = []  # a tensor or None for each axis so far
    for part in parts[:ellipsis]:
        if any(each is not None for each in indices) and not isinstance(part, slice) and not _is_array(emit, part):
            # A mask would take up as many axes as it has, which is not known here.
            raise Untranslatable("its code has an integer or None after a tensor in one subscript")
        if _is_array(emit, part):
            indices.append(emit("tensor", part) if isinstance(part, list) else part)
        else:
            x = _along(emit, x, len(indices), part, is_after_tensor=any(each is not None for each in indices))
            indices += [] if _is_integer(emit, part) else [None]
    has_tensors, axis = any(each is not None for each in indices), -1
    for part in reversed(parts[ellipsis + 1 :]):
        if _is_array(emit, part) or has_tensors:
            raise Untranslatable("its code has both a tensor and an ellipsis in one subscript")
        x = _along(emit, x, axis, part)
        axis -= not _is_integer(emit, part)
    return emit("index", x, indices) if has_tensors else x


def _along(emit: Emit, x: Any, axis: int, part: Any, is_after_tensor: bool = False) -> Any:
    if isinstance(part, slice):
        if _bounds(part) == (None, None, 1):
            return x
        if is_after_tensor:
            raise Untranslatable("its code has a slice after a tensor in one subscript")
        return emit("slice", x, axis, *_bounds(part))
    if part is not None and not _is_integer(emit, part):
        raise Untranslatable(f"its code has a {type(part).__name__} in a subscript")
    return emit("unsqueeze", x, axis) if part is None else emit("select", x, axis, part)


def _bounds(part: slice) -> tuple[Any, Any, Any]:
    return part.start, part.stop, 1 if part.step is None else part.step


def _is_integer(emit: Emit, part: Any) -> bool:
    return type(part) is int or (isinstance(part, Value) and emit.kind(part) is Kind.NUMBER)


def _is_array(emit: Emit, part: Any) -> bool:
    return not isinstance(part, slice | EllipsisType | tuple) and emit.kind(part) in (Kind.TENSOR, Kind.NUMBERS)
