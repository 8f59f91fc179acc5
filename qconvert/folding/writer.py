"""Writes a model's graphs as a TorchScript program of one module, which the rest of qconvert takes like any other."""

import ast
import keyword
import math
from typing import Any, cast

from qconvert.folding.graphs import CHECK, GET_ITEM, OR_ELSE, MethodInput, ModelGraphs
from qconvert.ir.graph import RETURN, Graph, Node, Value
from qconvert.model import Model, Origin
from qconvert.model.arrays import require
from qconvert.model.packing import packed_class
from qconvert.model.tree import STORED, unused_name
from qconvert.script.program import Program
from qconvert.script.source import printed
from qconvert.script.values import Device, Instance, NamedValues

SOURCE, CLASS = "__torch__.qconvert", "Model"
ARCHIVE_VERSION = 10  # every operator has today's meaning
CONVERSIONS = {"aten::Int": "int", "aten::Float": "float", "aten::Bool": "bool"}
RESERVED = {"self", "torch", "ops", "CONSTANTS", "inf", "nan", "getattr", "annotate", "unchecked_cast"}
RESERVED |= set(CONVERSIONS.values())


def as_model(graphs: ModelGraphs, origin: Origin, version: int = ARCHIVE_VERSION) -> Model:
    """Each array and layer becomes an attribute, under its whole path."""
    writer = _SourceWriter(graphs)
    methods = [line for name, graph in graphs.methods.items() for line in writer.method(name, graph)]
    declared = [f"  __annotations__[{_text(name)}] = {kind}" for name, (_, kind) in writer.attributes.items()]
    buffers = [name for name, (_, kind) in writer.attributes.items() if kind == "Tensor"]
    header = [f"class {CLASS}(Module):", "  __parameters__ = []", f"  __buffers__ = [{', '.join(map(_text, buffers))}]"]
    text = "\n".join([*writer.tuples.values(), *header, "  __annotations__ = []", *declared, *methods, ""])
    root = Instance(f"{SOURCE}.{CLASS}", {name: value for name, (value, _) in writer.attributes.items()})
    return Model(root, origin, Program({SOURCE: text}, version))


class _SourceWriter:
    def __init__(self, graphs: ModelGraphs) -> None:
        self.graphs, self.attributes = graphs, {"training": (False, "bool")} | graphs.attributes
        self.tuples: dict[tuple[str, ...], str] = {}  # the source of a class for each kind of named tuple
        self._attribute_names: dict[int, str] = {}
        self._variables: dict[Value, str] = {}

    def method(self, name: str, graph: Graph) -> list[str]:
        self._variables, signature = {}, [f"self: {SOURCE}.{CLASS}"]
        for each in cast(list[MethodInput], graph.inputs):
            word = _identifier(each.name)
            is_taken = word in RESERVED or word in self._variables.values() or word.startswith("_v")
            self._variables[each] = word = f"input_{len(signature)}" if is_taken else word
            signature.append(f"{word}: {each.annotation}" + (f"={each.default}" if each.default else ""))
        lines = [line for node in graph.nodes for line in self._statement(node)]
        return [f"  def {_identifier(name)}({', '.join(signature)}):", *(f"    {line}" for line in lines)]

    def _statement(self, node: Node) -> list[str]:
        args = list(map(self._value, node.positional))
        if node.op == RETURN:
            return [f"return {args[0]}"]
        if node.op == CHECK:
            failed = f"torch.__not__({args[0]})" if node.positional[1] else args[0]
            return [f"if {failed}:", f"  ops.prim.RaiseException({args[2]})"]
        if node.op == OR_ELSE:
            kind = node.positional[0].annotation.removeprefix("Optional[").removesuffix("]")
            self._variables[node.result] = name = f"_v{len(self._variables)}"
            given = f"  {name} = unchecked_cast({kind}, {args[0]})"
            return [f"if torch.__is__({args[0]}, None):", f"  {name} = {args[1]}", "else:", given]
        listed = ", ".join([*args, *(f"{_identifier(key)}={self._value(each)}" for key, each in node.keywords.items())])
        namespace, _, name = node.op.partition("::")
        if node.op == GET_ITEM and len(args) == 2:
            expression = f"{args[0]}[{args[1]}]"
        elif namespace == "method" and args:
            expression = f"{args[0]}.{_identifier(name)}({', '.join(args[1:])})"
        else:
            function = "torch" if namespace == "aten" else f"ops.{_identifier(namespace)}"
            expression = f"{CONVERSIONS.get(node.op) or f'{function}.{_identifier(name)}'}({listed})"
        self._variables[node.result] = f"_v{len(self._variables)}"
        return [f"{self._variables[node.result]} = {expression}"]

    def _value(self, value: Any) -> str:
        match value:
            case Value():
                require(value in self._variables, "it is damaged: its code uses a value before it is made")
                return self._variables[value]
            case NamedValues():
                return f"{self._tuple_class(value._fields)}({', '.join(map(self._value, value))})"
            case tuple():
                return f"({''.join(f'{self._value(each)}, ' for each in value)})"
            case [] if isinstance(value, list):
                return "annotate(List[int], [])"
            case list():
                return f"[{', '.join(map(self._value, value))}]"
            case dict():
                return f"{{{', '.join(f'{self._value(key)}: {self._value(each)}' for key, each in value.items())}}}"
            case Device():
                return 'torch.device("cpu")'
            case str():
                return _text(value)
            case float() if not math.isfinite(value):
                return str(value)
            case bool() | int() | float() | None:
                return repr(value)
        return f"getattr(self, {_text(self._attribute(value))})"

    def _attribute(self, value: Any) -> str:
        require(isinstance(value, STORED), f"its code holds a {type(value).__name__} as a constant")
        if id(value) not in self._attribute_names:
            name = unused_name(self.graphs.path_of(value) or f"constant{len(self.attributes)}", self.attributes)
            self._attribute_names[id(value)], self.attributes[name] = name, (value, packed_class(value) or "Tensor")
        return self._attribute_names[id(value)]

    def _tuple_class(self, fields: tuple[str, ...]) -> str:
        if fields not in self.tuples:
            declared = "".join(f"\n  {_identifier(each)} : Tensor" for each in fields)
            self.tuples[fields] = f"class Output{len(self.tuples)}(NamedTuple):{declared or ' pass'}"
        return f"{SOURCE}.Output{list(self.tuples).index(fields)}"


def _identifier(name: str) -> str:
    """Names come from a file, and must not add code to the source."""
    is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    require(is_name, f"it is damaged: its code uses {name!r} as a name")
    return name


def _text(text: str) -> str:
    return printed(ast.Constant(text.encode(errors="backslashreplace").decode("latin-1")))
