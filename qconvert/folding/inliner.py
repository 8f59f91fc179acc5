"""Turns TorchScript into graphs, by interpreting it with a `Value` for each input and for all that depends on one."""

import ast
from collections.abc import Iterable
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.errors import QconvertError
from qconvert.folding.constants import NUMBERS, KnownValues
from qconvert.folding.graphs import CHECK, GET_ITEM, MethodInput, ModelGraphs, NodeRecorder, call
from qconvert.folding.in_place import changing
from qconvert.ir import Node, Value
from qconvert.model import Model, QuantizedArray
from qconvert.model.tree import STORED
from qconvert.script.builtins import ACCEPTS_TENSORS, MUTATING
from qconvert.script.interpreter import Interpreter, Variables
from qconvert.script.source import dotted, operator_name, printed
from qconvert.script.values import EnumMember, Instance, leaves, map_leaves

# These look at a list or a dict, and not at the values in it.
STRUCTURAL = {*MUTATING, GET_ITEM, *(f"aten::{name}" for name in "len list slice keys values get add".split())}
STRUCTURAL -= {"aten::remove", "aten::sort"}
READ_VALUES = {f"aten::{name}" for name in "Int Float Bool item".split()}
RESHAPE_IN_PLACE = {f"aten::{name}" for name in "squeeze_ unsqueeze_ t_ transpose_".split()}
HARMLESS = {f"aten::{name}" for name in "eq ne lt le gt ge __not__ dim numel".split()}  # these never fail
CHANGES_A_LIST = "it changes a list that depends on its input"


class NotStraight(Exception):
    """The code cannot become one straight-line graph, as when it branches on its input or keeps state."""


def inline(model: Model) -> ModelGraphs:
    assert model.program is not None
    declared, graphs = model.program.class_named(model.root.class_name), ModelGraphs()
    if declared.listed("__forward_hooks__") or declared.listed("__forward_pre_hooks__"):
        raise NotStraight("it has hooks")
    paths: dict[int, str] = {}
    for path, value in model.walk():
        paths.setdefault(id(value), path)
        if isinstance(value, STORED):
            graphs.name(value, path)
    for name, value in model.root.attributes.items():
        is_plain = all(isinstance(leaf, bool | int | float | str | None) for leaf in leaves(value))
        if is_plain and name in declared.declarations and not name.startswith("_"):
            annotation = printed(declared.attribute_type(name))
            graphs.attributes |= {} if "__torch__" in annotation else {name: (value, annotation)}
    answered: list[Node] = []
    for name in model.methods:
        signature = declared.methods[name].args
        defaults = [None] * len(signature.args) + list(map(printed, signature.defaults))
        parameters = [
            MethodInput(name=each.arg, annotation=printed(each.annotation or ast.Name("Tensor")), default=default)
            for each, default in zip(signature.args, defaults[-len(signature.args) :], strict=False)
        ][1:]
        if any(
            word in f"{each.annotation}{each.default}" for each in parameters for word in ("__torch__", "CONSTANTS")
        ):
            raise NotStraight(f"its {name} takes an object of one of its own classes")
        inliner = _Inliner(model, graphs, paths)
        try:
            result = inliner.run(model.root, name, parameters)
        except QconvertError as error:  # a call that takes another path, or another method, may still run
            raise NotStraight(error.cause) from error
        inliner.emit.finish(name, parameters, _as_operand(result))
        answered += inliner.answered
    _check_changes(graphs, answered)
    return graphs


def _check_changes(graphs: ModelGraphs, answered: list[Node]) -> None:
    """Refuses writes in place that make the graph wrong. They are known only once all the code has been seen."""
    nodes = graphs.nodes
    used = {id(each) for node in nodes for each in node.operands}
    if any(node.op == "aten::sort" and id(node.result) not in used for node in nodes):  # it sorts a list in place
        raise NotStraight(CHANGES_A_LIST)
    stale, reshapes = changing(nodes), any(node.op in RESHAPE_IN_PLACE for node in nodes)
    for node in nodes:
        if not stale.isdisjoint(map(id, node.operands)):
            stale.add(id(node.result))
    if any((reshapes or node.op in READ_VALUES) and not stale.isdisjoint(map(id, node.operands)) for node in answered):
        raise NotStraight("it takes a number from a tensor that it changes in place")


def _as_operand(value: Any) -> Any:
    if any(isinstance(leaf, Instance | EnumMember | complex) or callable(leaf) for leaf in leaves(value)):
        raise NotStraight("it passes on an object of one of its own classes")
    return map_leaves(lambda leaf: leaf, value)  # a copy, since the code may go on to change a list


class _Inliner(Interpreter):
    """An interpreter that records each operator as a node instead of running it."""

    def __init__(self, model: Model, graphs: ModelGraphs, paths: dict[int, str]) -> None:
        assert model.program is not None
        super().__init__(model.program, model.constants, self)
        self.paths, self.values, self.emit = paths, KnownValues(graphs), NodeRecorder(graphs)
        self.answered: list[Node] = []  # the nodes that read a number from a constant, and were replaced by it
        self._optional: set[Value] = set()  # the values that may be None, or may hold None
        self._budget = limits.Budget(limits.LISTED_CALLS)

    @staticmethod
    def is_tensor(value: Any) -> bool:
        return isinstance(value, Value | np.ndarray | QuantizedArray)

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        self._budget.spend()
        node = call(name.removesuffix(".old"), _as_operand(args), _as_operand(kwargs), self.paths.get(id(owner), ""))
        may_take_tensor = name in ("aten::add_", "aten::mul_", "aten::sort") and list not in map(type, args[:1])
        if name in MUTATING and not may_take_tensor:
            raise NotStraight(CHANGES_A_LIST)
        is_item = name in (GET_ITEM, "aten::slice", "aten::list", "aten::values", "aten::items")
        if name == "aten::get" or (is_item and any(x is None or self._may_be_none(x) for x in leaves(args[:1]))):
            self._optional.add(node.result)
        self.values.add(node)
        if name in NUMBERS and (number := self.values.of(node.result)) is not None:
            self.answered.append(node)
            return number
        self.emit.nodes.append(node)
        return node.result

    def will_change(self, target: Any) -> None:
        if id(target) in self.paths:
            raise NotStraight("it changes its own attributes")

    def _operate(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._workload.count(operands := [*args, *kwargs.values()])
        if name in ("aten::__is__", "aten::__isnot__") and any(map(self._may_be_none, args)):
            raise NotStraight("it has an optional argument")
        is_container = args and isinstance(args[0], list | tuple | dict) and not _has_value(args[1:2])
        is_structural = (name in STRUCTURAL and is_container) or (
            name == "aten::append" and list in map(type, args[:1])
        )
        reads_nothing = name in ACCEPTS_TENSORS and name != "aten::str"
        if reads_nothing or is_structural or not _has_value(leaves(operands)):
            return super()._operate(name, args, kwargs)
        return self.operate(name, args, kwargs, self.owner)

    def _may_be_none(self, value: Any) -> bool:
        if isinstance(value, MethodInput):
            return any(word in value.annotation for word in ("Optional", "Union", "Any"))
        return isinstance(value, Value) and value in self._optional

    def evaluate(self, node: ast.expr, variables: Variables) -> Any:
        if isinstance(node, ast.Dict):
            if _has_value(leaves(list(entries := self._dict(node, variables)))):
                raise NotStraight("it has a key that depends on its input")
            return entries
        if not isinstance(node, ast.Subscript):
            return super().evaluate(node, variables)
        container, index = self.evaluate(node.value, variables), self.evaluate(node.slice, variables)
        if isinstance(index, slice) and _has_value((container, index.start, index.stop, index.step)):
            return self.operate("aten::slice", [container, index.start, index.stop, index.step or 1], {}, self.owner)
        if _has_value((container, index)):
            self._workload.count([container, index])
            return self.operate(GET_ITEM, [container, index], {}, self.owner)
        return self._item(container, index)

    def _store(self, target: ast.expr, value: Any, variables: Variables) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, Value):
            value = [self.operate(GET_ITEM, [value, index], {}, self.owner) for index in range(len(target.elts))]
        super()._store(target, value, variables)

    def _isinstance(self, variables: Variables, node: ast.expr, annotation: ast.expr) -> bool:
        raise NotStraight("it tests the type of a value")

    def _truth(self, node: ast.expr, variables: Variables) -> bool:
        if isinstance(truth := super()._truth(node, variables), Value):
            raise NotStraight("it loops on its input")
        return truth

    def _if(self, node: ast.If, variables: Variables) -> None:
        """A branch on the input is kept only if one side just raises an error, or it is an `and` or an `or`."""
        condition = super()._truth(node.test, variables)
        if isinstance(condition, Value):
            raised = [raised_message(side) for side in (node.body, node.orelse)]
            if raised == [None, None]:
                return self._both_sides(node, condition, variables)
            expected = raised[0] is None
            self.emit.nodes.append(call(CHECK, [condition, expected, raised[expected]]))
            condition = expected
        self._block(node.body if condition else node.orelse, variables)

    def _both_sides(self, node: ast.If, condition: Value, variables: Variables) -> None:
        """Torch writes `a and b` as a branch. Its sides only compare, so both can run."""
        sides = [dict(variables), dict(variables)]
        for block, own in zip((node.orelse, node.body), sides, strict=True):
            if not all(map(_only_sets_variables, block)):
                raise NotStraight("it branches on its input")
            self._block(block, own)
        for name in [name for name in sides[0] if name in sides[1] and sides[0][name] is not sides[1][name]]:
            values = [side[name] for side in sides]
            if not all(isinstance(each, bool | Value) for each in values):
                raise NotStraight("it branches on its input")
            index = self.operate("aten::Int", [condition], {}, self.owner)
            variables[name] = self.operate(GET_ITEM, [values, index], {}, self.owner)
        variables.update({name: x for name, x in sides[0].items() if sides[1].get(name, sides) is x})


def _has_value(items: Iterable[Any]) -> bool:
    """Whether one of these is a value of the graph, and so is known only when the model is called."""
    return any(isinstance(item, Value) for item in items)


def raised_message(block: list[ast.stmt]) -> str | None:
    """Returns the message of the error that the block always raises. It is empty unless it is a plain string."""
    for statement in block:
        match statement:
            case ast.Expr(ast.Call() as call) if operator_name(call) == "prim::RaiseException":
                first = call.args[0] if call.args else None
                return first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""
    return None


def _only_sets_variables(statement: ast.stmt) -> bool:
    calls = [each for each in ast.walk(statement) if isinstance(each, ast.Call)]
    is_plain = all(operator_name(call) in HARMLESS or dotted(call.func) == "bool" for call in calls)
    others = ast.Return | ast.For | ast.While | ast.With | ast.Subscript  # an index may be valid on one side only
    return is_plain and not any(
        isinstance(each, others) or (isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
        for each in ast.walk(statement)
    )
