"""What a type annotation says about a value."""

import ast
import enum
from collections.abc import Callable
from typing import Any

from qconvert.script.program import Program, ScriptClass
from qconvert.script.source import dotted, literal_text
from qconvert.script.values import DTYPE_NAMES, Device, EnumMember, Instance, NamedValues

PLAIN_TYPES: dict[str, type] = {
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
    "Device": Device,
    "List": list,
    "list": list,
    "Dict": dict,
    "dict": dict,
    "None": type(None),
    "NoneType": type(None),
}


def parts(annotation: ast.expr | None) -> tuple[str, list[ast.expr]]:
    """`Dict[str, int]` as ("Dict", [str, int])."""
    match annotation:
        case ast.Subscript(ast.Name(name), ast.Tuple(items)):
            return name, items
        case ast.Subscript(ast.Name(name), item):
            return name, [item]
        case ast.Constant(None):
            return "None", []
    return (annotation and dotted(annotation)) or "Any", []


def has_type(value: Any, annotation: ast.expr, is_tensor: Callable[[Any], bool]) -> bool:
    """TorchScript's `isinstance`."""
    name, items = ("Union", annotation.elts) if isinstance(annotation, ast.Tuple) else parts(annotation)
    match name:
        case "Any":
            return True
        case "Tensor":
            return is_tensor(value)
        case "number":
            return type(value) in (int, float, complex)
        case "Optional" | "Union":
            return (name == "Optional" and value is None) or any(has_type(value, item, is_tensor) for item in items)
        case "Tuple" | "tuple":
            if not isinstance(value, tuple) or (items and len(items) != len(value)):
                return False
            return all(has_type(item, kind, is_tensor) for item, kind in zip(value, items, strict=False))
        case "List" | "Dict" if items and type(value) is PLAIN_TYPES[name]:
            held: Any = value.values() if isinstance(value, dict) else value
            return all(has_type(item, items[-1], is_tensor) for item in held)
    if isinstance(value, Instance | EnumMember):
        return value.class_name == name
    return type(value) is PLAIN_TYPES.get(name)


def conform(value: Any, annotation: ast.expr | None, program: Program) -> Any:
    """Give a value from outside the program its declared form: a named tuple its names, a number its type."""
    name, items = parts(annotation)
    declared = program.classes.get(name)
    if declared and declared.base == "NamedTuple" and isinstance(value, tuple):
        fields = list(declared.declarations)
        pairs = zip(value, fields, strict=True)
        return NamedValues([conform(item, declared.attribute_type(field), program) for item, field in pairs], fields)
    if declared and declared.base == "Enum" and not isinstance(value, EnumMember):
        return _member(declared, value.value if isinstance(value, enum.Enum) else _plain(value))
    match name, value:
        case "Optional", _ if items and value is not None:
            return conform(value, items[0], program)
        case "List", list() | tuple() if items:
            return [conform(item, items[0], program) for item in value]
        case "Tuple", list() | tuple() if len(items) == len(value):
            return tuple(conform(item, kind, program) for item, kind in zip(value, items, strict=True))
        case "Dict", dict() if items:
            return {key: conform(item, items[-1], program) for key, item in value.items()}
        case "Device", _ if isinstance(value, str) or _is_of_torch(value, "device"):
            return Device(str(value))
        case "int", _ if _is_of_torch(value, "dtype"):
            return DTYPE_NAMES.index(str(value).removeprefix("torch."))
        case "int" | "float" | "bool" | "str", _:
            # A scale that was once loaded from a state dict is a one-element tensor, whatever its declared type.
            plain = _plain(value)
            return PLAIN_TYPES[name](plain) if name != "str" and type(plain) in (bool, int, float) else plain
    return value


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _is_of_torch(value: Any, class_name: str) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", class_name)


def _member(declared: ScriptClass, value: Any) -> EnumMember:
    for name, node in declared.constants.items():
        held = ast.literal_eval(node)
        if (literal_text(held) if isinstance(held, str) else held) == value:
            return EnumMember(declared.name, name, value)
    raise ValueError(f"no member of {declared.name} has the given value")
