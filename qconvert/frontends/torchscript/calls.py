"""Finds out, without running a program, which of its modules' methods it calls."""

import ast
import re
from collections import defaultdict
from itertools import pairwise
from typing import Any

from qconvert import limits
from qconvert.script.program import Program
from qconvert.script.source import literal_text, operator_name
from qconvert.script.values import Instance

# Tracing numbers a module's later calls. Scripting numbers the overloads of `forward`, or names them for an LSTM.
FORWARD = re.compile(r"forward(\d*|__\d+|_tensor|_packed)")
UNUSED = (1.0, 0)  # the qparams of a module that never needs any
Variables = dict[str, list[Instance]]  # for each variable, the modules that it may hold
LiteralQParams = tuple[float, int]


def literal_qparams(call: ast.Call) -> LiteralQParams | None:
    """The scale and zero point of a quantizing operator's result, if the code states them."""
    name = operator_name(call) or ""
    if not name.startswith(("quantized::", "sparse::", "aten::quantize_per_tensor")) or "scalar" in name:
        return None
    values = [_number(argument) for argument in call.args]
    pairs = [pair for pair in pairwise(values) if tuple(map(type, pair)) == (float, int)]
    return pairs[-1] if pairs else None


def _number(node: ast.expr) -> Any:
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
    return node.value if isinstance(node, ast.Constant) else None


class Calls:
    """Follows the code from each method of the root, into both sides of every branch."""

    def __init__(self, program: Program, root: Instance) -> None:
        self.methods: dict[Instance, set[str]] = defaultdict(set)
        # For each module, the qparams of the last quantized operator before each of its calls.
        self.qparams_before: dict[Instance, set[LiteralQParams | None]] = defaultdict(set)
        self._last_qparams: LiteralQParams | None = None
        self._program, budget = program, limits.Budget(limits.STEPS)
        self._pending: list[tuple[Instance, str]] = []
        for name in program.class_named(root.class_name).methods:
            if not name.startswith("__"):
                self._note_call(root, name)
        while self._pending:
            module, name = self._pending.pop()
            function, self._last_qparams = program.class_named(module.class_name).methods[name], None
            budget.spend(len(function.body))
            self._modules_in(function, {parameter.arg: [module] for parameter in function.args.args[:1]})

    def _note_call(self, module: Instance, name: str) -> None:
        if name in self._program.class_named(module.class_name).methods:
            self.qparams_before[module].add(self._last_qparams)
            self._pending += [(module, name)] * (name not in self.methods[module])
            self.methods[module].add(name)

    def _modules_in(self, node: ast.AST, variables: Variables) -> list[Instance]:
        """The modules that an expression may evaluate to. Its parts are visited in the order in which they run."""
        match node:
            case ast.Name(name):
                return variables.get(name, [])
            case ast.Attribute(owner, name):
                return self._members(self._modules_in(owner, variables), name)
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return self._members(self._modules_in(owner, variables), literal_text(name))
            case ast.Subscript(owner, index):  # a ModuleList or a ModuleDict, so it may be any of the children
                self._modules_in(index, variables)
                held = [each for one in self._modules_in(owner, variables) for each in one.attributes.values()]
                return [each for each in held if isinstance(each, Instance)]
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                variables[name] = list(dict.fromkeys(variables.get(name, []) + self._modules_in(value, variables)))
                return []
            case ast.Call(function, arguments):
                given = [each for argument in arguments for each in self._modules_in(argument, variables)]
                self._modules_in(function, variables)
                if operator := operator_name(node):
                    is_scalar = operator.startswith("quantized::") and "scalar" in operator
                    self._last_qparams = UNUSED if is_scalar else literal_qparams(node) or self._last_qparams
                elif not (isinstance(function, ast.Name) and function.id in ("annotate", "unchecked_cast")):
                    for module in given:  # passed on as a module interface
                        self._note_call(module, "forward")
                return given if isinstance(function, ast.Name) else []
        for child in ast.iter_child_nodes(node):
            self._modules_in(child, variables)
        return []

    def _members(self, owners: list[Instance], name: str) -> list[Instance]:
        for owner in owners:
            self._note_call(owner, name)
        return [member for owner in owners if isinstance(member := owner.attributes.get(name), Instance)]
