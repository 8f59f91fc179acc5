"""What a type annotation says about a value."""

import ast
from collections.abc import Callable
from typing import Any

from qconvert.script.program import Program
from qconvert.script.source import dotted
from qconvert.script.values import Device, EnumMember, Instance, NamedValues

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
    match name, value:
        case "Optional", _ if items and value is not None:
            return conform(value, items[0], program)
        case "List", list() | tuple() if items:
            return [conform(item, items[0], program) for item in value]
        case "Tuple", list() | tuple() if len(items) == len(value):
            return tuple(conform(item, kind, program) for item, kind in zip(value, items, strict=True))
        case "Dict", dict() if items:
            return {key: conform(item, items[-1], program) for key, item in value.items()}
        case "int" | "float" | "bool" | "str", _:
            # A scale that was once loaded from a state dict is a one-element tensor, whatever its declared type.
            plain = value.item() if hasattr(value, "item") else value
            return float(plain) if name == "float" and type(plain) is int else plain
    return value
