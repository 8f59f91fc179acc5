"""The classes and functions in a TorchScript archive's source, by qualified name."""

import ast
import re
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

from qconvert import limits
from qconvert.errors import BadFile
from qconvert.script.source import Source, dotted, literal_text, operator_name


@dataclass
class ScriptClass:
    name: str
    base: str | None  # Module, NamedTuple, Enum or ModuleInterface; None for a plain class
    source: Source
    node: ast.ClassDef
    declarations: dict[str, ast.AnnAssign | ast.Assign] = field(default_factory=dict)
    constants: dict[str, ast.expr] = field(default_factory=dict)  # also enum members, and lists such as __buffers__
    methods: dict[str, ast.FunctionDef] = field(default_factory=dict)

    def attribute_type(self, name: str) -> ast.expr:
        declaration = self.declarations[name]
        return declaration.annotation if isinstance(declaration, ast.AnnAssign) else declaration.value

    def declare(self, name: str, annotation: ast.expr) -> None:
        """Change an attribute's declared type. The caller must then call `self.source.reprint()`."""
        declaration = self.declarations[name]
        setattr(declaration, "annotation" if isinstance(declaration, ast.AnnAssign) else "value", annotation)

    def listed(self, name: str) -> list[str]:
        """The names in `__parameters__`, `__buffers__` or a list of hooks."""
        items = getattr(self.constants.get(name), "elts", [])
        return [literal_text(str(item.value)) for item in items if isinstance(item, ast.Constant)]


class Program:
    """All source files of an archive. `version` is the archive version, on which a few operators' semantics depend."""

    def __init__(self, texts: dict[str, str], version: int) -> None:
        limits.SOURCE_BYTES.check(sum(map(len, texts.values())))
        self.version = version
        self.sources: dict[str, Source] = {}
        self.classes: dict[str, ScriptClass] = {}
        self.functions: dict[str, ast.FunctionDef] = {}
        # Python functions that run in place of some of these. Each takes the original, and then its arguments.
        self.stand_ins: dict[ast.FunctionDef, Callable[..., Any]] = {}
        self._bodies: dict[str, Source] = {}
        for name, text in sorted(texts.items()):
            self.add(name, text)

    def __reduce__(self) -> tuple[type["Program"], tuple[dict[str, str], int]]:
        return Program, (self.texts, self.version)

    @property
    def texts(self) -> dict[str, str]:
        return {name: self.sources[name].text for name in sorted(self.sources)}

    @property
    def operators(self) -> set[str]:
        """Every operator that the program names, whether or not a call reaches it."""
        return {name for source in self.sources.values() for call in source.calls if (name := operator_name(call))}

    def add(self, name: str, text: str) -> None:
        if not all(part.isidentifier() for part in name.split(".")):
            raise BadFile(f"{name!r} is not the name of a TorchScript source")
        # Share method bodies only where no upgrade will edit them: in torch's own classes, from 1.6 (version 3) on.
        may_share = self.version >= 3 and name.startswith("__torch__.torch.")
        source = self.sources[name] = Source(name, text, self._bodies if may_share else None)
        for node in source.tree.body:
            if isinstance(node, ast.FunctionDef):
                self.functions[f"{name}.{node.name}"] = node
            elif isinstance(node, ast.ClassDef):
                self.classes[f"{name}.{node.name}"] = _script_class(source, node)

    def class_named(self, name: str) -> ScriptClass:
        if name not in self.classes:
            raise BadFile(f"the source of the class {name} is missing")
        return self.classes[name]


def constant_index(name: str, constants: Sized) -> int:
    """The index that `CONSTANTS.c3` refers to, given "c3", checked against the number of constants."""
    if not re.fullmatch("c[0-9]{1,9}", name) or int(name[1:]) >= len(constants):
        raise BadFile(f"the program uses CONSTANTS.{name}, which the file does not hold")
    return int(name[1:])


def _script_class(source: Source, node: ast.ClassDef) -> ScriptClass:
    declared = ScriptClass(f"{source.name}.{node.name}", dotted(node.bases[0]) if node.bases else None, source, node)
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name):
                declared.methods[name] = statement
            case ast.AnnAssign(ast.Name(name), _, value) if value is None or declared.base == "NamedTuple":
                declared.declarations[name] = statement
            case ast.Assign([ast.Subscript(ast.Name("__annotations__"), ast.Constant(str(name)))]):
                declared.declarations[literal_text(name)] = statement
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign([ast.Name(name)], value):
                declared.constants[name] = value
    return declared
