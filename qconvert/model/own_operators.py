"""Finds the calls of `qconvert::` operators, which folding writes for layers that torch has no operator for."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from qconvert.errors import BadFile
from qconvert.model.layers import Convolution, Linear
from qconvert.model.tree import Model
from qconvert.script.source import literal_text, operator_name

NAMESPACE = "qconvert::"


class OwnCall(NamedTuple):
    call: ast.Call
    operator: str  # without the namespace
    attribute: str  # the root module's attribute that holds the layer
    layer: Convolution | Linear


def has_own_operators(model: Model) -> bool:
    return model.program is not None and any(name.startswith(NAMESPACE) for name in model.program.operators)


def own_calls(model: Model) -> Iterator[OwnCall]:
    for source in model.program.sources.values() if model.program else ():
        for call in source.calls:
            if (name := operator_name(call) or "").startswith(NAMESPACE):
                attribute = _attribute(call.args[1]) if len(call.args) > 1 else ""
                if not isinstance(layer := model.root.attributes.get(attribute), Convolution | Linear):
                    raise BadFile(f"it is damaged: its program gives {name} no layer")
                yield OwnCall(call, name.removeprefix(NAMESPACE), attribute, layer)


def _attribute(node: ast.expr) -> str:
    match node:
        case ast.Call(ast.Name("getattr"), [ast.Name("self"), ast.Constant(str(name))]):
            return literal_text(name)
    return ""
