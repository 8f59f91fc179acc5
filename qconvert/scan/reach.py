"""Finds the operators that some call of a TorchScript model can reach, without running it.

Scripted code holds much that inference never runs, such as the losses of a detector. So a branch is left out if a
flag of a module decides it, as `training` does. Both sides of any other branch count.
"""

import ast
from collections import Counter
from typing import Any

from qconvert.model import Model
from qconvert.script.source import dotted, literal_text, operator_name
from qconvert.script.values import Instance

HOOK_LISTS = ("__forward_hooks__", "__forward_pre_hooks__")
Variables = dict[str, Any]  # modules, flags and functions. A name whose value is not known is left out, or is None.


def reachable_operators(model: Model) -> set[str]:
    assert model.program
    methods = model.program.class_named(model.root.class_name).methods
    # A method that another method calls is a helper, and not an entry point.
    helpers = {dotted(node.func) for each in methods.values() for node in ast.walk(each) if isinstance(node, ast.Call)}
    search = _OperatorSearch(model)
    for name in model.methods:
        if name == "forward" or f"self.{name}" not in helpers:
            search.call_method(model.root, name)
    while search.pending:
        search.visit(*search.pending.pop())
    return search.operators


class _OperatorSearch:
    def __init__(self, model: Model) -> None:
        assert model.program
        self.program, self.operators = model.program, set[str]()
        self.pending: list[tuple[ast.FunctionDef, Instance | None]] = []
        self._seen: set[tuple[ast.FunctionDef, Instance | None]] = set()
        self._changing = {
            node.attr
            for declared in self.program.classes.values()
            for name, method in declared.methods.items()
            if name != "__setstate__"
            for node in ast.walk(method)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    def call_method(self, owner: Any, name: str) -> None:
        """Queues a method. If the owner is unknown, it queues the method of that name in every class."""
        if not isinstance(owner, Instance):
            for any_class in self.program.classes.values():
                self._call(any_class.methods.get(name), None)
        elif declared := self.program.classes.get(owner.class_name):
            hooks = [hook for listed in HOOK_LISTS for hook in declared.listed(listed) if name == "forward"]
            for each in (name, *hooks):
                self._call(declared.methods.get(each), owner)

    def visit(self, function: ast.FunctionDef, owner: Instance | None) -> None:
        stored = (node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        assignments = Counter([*(node.id for node in stored), *(each.arg for each in function.args.args)])
        variables: Variables = {"self": owner}
        nodes: list[ast.AST] = [*reversed(function.body)]  # a stack, so that they are visited in order
        while nodes:
            node = nodes.pop()
            inner = list(ast.iter_child_nodes(node))
            match node:
                case ast.If(test, body, orelse) if isinstance(flag := self._value(test, variables), bool):
                    inner = [*(body if flag else orelse)]
                case ast.Assign([ast.Name(name)], value) if assignments[name] == 1:
                    variables[name] = self._value(value, variables)
                case ast.Call(callee):
                    if operator := operator_name(node):
                        self.operators.add(operator)
                    elif isinstance(callee, ast.Attribute) and self._value(callee, variables) is None:
                        self.call_method(self._value(callee.value, variables), callee.attr)
                    else:  # a function, or one that is handed to another, as to `fork`
                        for each in (self._value(each, variables) for each in (callee, *node.args)):
                            self._call(each if isinstance(each, ast.FunctionDef) else None, None)
            nodes += reversed(inner)

    def _call(self, function: ast.FunctionDef | None, owner: Instance | None) -> None:
        if function and (function, owner) not in self._seen:
            self._seen.add((function, owner))
            self.pending.append((function, owner))

    def _value(self, node: ast.expr, variables: Variables) -> Any:
        match node:
            case ast.Name(name):
                return variables.get(name)
            case ast.Attribute() if dotted(node) in self.program.functions:
                return self.program.functions[str(dotted(node))]
            case ast.Attribute(holder, name) | ast.Call(ast.Name("getattr"), [holder, ast.Constant(str(name))]):
                owner = self._value(holder, variables)
                is_fixed = isinstance(owner, Instance) and name not in self._changing
                return owner.attributes.get(literal_text(name)) if is_fixed else None
            case ast.Call(args=[operand]) if operator_name(node) == "aten::__not__":
                flag = self._value(operand, variables)
                return not flag if isinstance(flag, bool) else None
        return None
