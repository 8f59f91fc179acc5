"""Interprets a method on tensors that have only shapes, once for each path that the sizes of its inputs may take."""

import ast
import math
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from qconvert.errors import BadInput, QconvertError
from qconvert.folding.inliner import raised_message
from qconvert.model import Model
from qconvert.model.packing import PACKING
from qconvert.script.builtins import ARGUMENT_ERRORS
from qconvert.script.interpreter import Interpreter, Variables
from qconvert.script.values import Device, Instance, leaves, map_leaves
from qconvert.script.workload import Workload
from qconvert.shapes import layer_rules, tensor_rules
from qconvert.shapes.sizes import Allowance, Argument, Conditions, Lost, Rejected, SymSize, require
from qconvert.shapes.tensor_rules import number_in
from qconvert.shapes.tensors import TENSORS, Input, Shaped

UNPACKING = {
    name: function for name, function in PACKING.items() if name.startswith("method::") or "cell_params" in name
}
RULES = layer_rules.RULES | tensor_rules.RULES | UNPACKING
MOST_PATHS, MOST_FOUND, MOST_STATEMENTS = 100, 16, 200_000
# What these give is not known from shapes. Code that branches on it is followed down both sides.
PROPERTIES = {
    *(f"prim::{name}" for name in "dtype layout is_quantized requires_grad is_sparse".split()),
    *(f"aten::{name}" for name in "is_floating_point is_contiguous q_scale q_zero_point".split()),
}
NUMBERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("aten::Int", "aten::IntImplicit"), math.trunc),
    **dict.fromkeys(("aten::Float", "aten::FloatImplicit"), lambda number: number * 1.0),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), lambda number: number),
    "aten::Bool": lambda number: number != 0,
}
CONSTANTS = {"prim::device": Device("cpu"), "prim::is_cuda": False, "prim::is_nested": False, "prim::is_mkldnn": False}


def walk(
    model: Model, module: Instance, method: str, arguments: Callable[[Conditions], dict[str, Any]]
) -> list[tuple[Conditions, Any]]:
    """The conditions of each path on which the model may succeed, with the result if the path was followed to its end.

    Together they admit every input that the model takes.
    """
    pending, found, statements = [Conditions()], list[tuple[Conditions, Any]](), Allowance(MOST_STATEMENTS)
    workload = Workload()
    for _ in range(MOST_PATHS):
        if not pending or len(found) == MOST_FOUND or statements.left < 0:
            break
        conditions, result = pending.pop(0).again(), None
        try:
            walker = _Walker(model, conditions, statements, workload)
            result = walker.run_and_undo(module, method, arguments(conditions))
            conditions.settle()
        except (Rejected, BadInput):  # the second is the model's own `raise`
            pass
        except (Lost, QconvertError, RecursionError, *ARGUMENT_ERRORS):  # the last for an overload without a rule
            conditions.is_complete = False
            found.append((conditions, None))
        else:
            found.append((conditions, result))
        pending += conditions.others  # the early forks come first, since least is known at them
    return [*found, *((conditions, None) for conditions in pending)]


class _Walker(Interpreter):
    def __init__(self, model: Model, conditions: Conditions, statements: Allowance, workload: Workload) -> None:
        assert model.program is not None
        super().__init__(model.program, model.constants, self)
        self._conditions, self._statements, self._workload = conditions, statements, workload
        self._changed: dict[int, tuple[Any, Any]] = {}  # each list or dict, and a copy of it as it was

    def run_and_undo(self, module: Instance, method: str, arguments: dict[str, Any]) -> Any:
        """The code may change the module's attributes."""
        try:
            return map_leaves(lambda leaf: leaf, self.run(module, method, [], arguments))
        finally:
            for container, items in self._changed.values():
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(items)

    @staticmethod
    def is_tensor(value: Any) -> bool:
        return isinstance(value, TENSORS)

    def will_change(self, target: Any) -> None:
        container = target.attributes if isinstance(target, Instance) else target
        if isinstance(container, list | dict) and id(container) not in self._changed:
            self._workload.count_allocated(container)
            self._changed[id(container)] = container, copy(container)

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        self._statements.spend()
        if name in CONSTANTS:
            return CONSTANTS[name]
        if name in PROPERTIES or (name in NUMBERS and args and number_in(args[0]) is None):
            return SymSize(self._conditions)
        is_in_place = name.removesuffix(".old").endswith("_") and not name.endswith("__")
        if is_in_place and args and isinstance(args[0], np.ndarray) and args[0].size == 1:
            raise Lost  # its value would be stale
        if name in NUMBERS:
            return NUMBERS[name](number_in(args[0]))
        if name not in RULES:
            raise Lost
        result = RULES[name](*map(self._plain, args), **self._plain(kwargs))
        self._statements.spend(len(result) if isinstance(result, list) else 0)
        if is_in_place and isinstance(args[0], Shaped):
            args[0].number = result.number
        return args[0] if is_in_place else result

    def _plain(self, value: Any) -> Any:
        """Makes a number of each size that is fixed by now, also within a tensor's shape."""
        for leaf in leaves(value):
            self._conditions.computed.spend(500)
            if isinstance(leaf, Shaped | Input):
                leaf.resolve(self._conditions)
        return map_leaves(self._conditions.resolved, value)

    def _call_builtin(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        args = list(map(self._conditions.resolved, args))
        if name == "aten::warn":
            return None
        if args and isinstance(args[0], SymSize) and name in ("aten::__not__", *NUMBERS):
            return args[0].negated() if name == "aten::__not__" else NUMBERS[name](args[0])
        if name in ("aten::__is__", "aten::__isnot__") and (
            all(isinstance(arg, (SymSize, *TENSORS)) for arg in args) or any(isinstance(arg, Argument) for arg in args)
        ):
            return SymSize(self._conditions)
        if name in ("aten::eq", "aten::ne") and any(map(self.is_tensor, leaves(args))):
            raise Lost  # two lists of tensors
        return super()._call_builtin(name, args, kwargs)

    def _builtin(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only a missing item is the model's own failure. Any other may come from a SymSize in place of a number."""
        try:
            return function(*args, **kwargs)
        except ARGUMENT_ERRORS as error:
            raise Rejected if isinstance(error, IndexError) else Lost from error

    def _failure(self, cause: str) -> BadInput:
        raise Lost

    def _store(self, target: ast.expr, value: Any, variables: Variables) -> None:
        """`n, c, h, w = x.size()` fixes the rank."""
        require(not (isinstance(target, ast.Tuple) and isinstance(value, list)) or len(value) == len(target.elts))
        super()._store(target, value, variables)

    def _has_type(self, value: Any, annotation: ast.expr) -> bool:
        if any(isinstance(leaf, SymSize) for leaf in leaves(value)):
            value = map_leaves(lambda leaf: self._like_number(leaf) if isinstance(leaf, SymSize) else leaf, value)
        return super()._has_type(value, annotation)

    def _like_number(self, size: SymSize) -> Any:
        if not size.axes:
            raise Lost
        return np.asarray(self._conditions.evaluate(size, dict.fromkeys(size.axes, 1))).item()

    def _block(self, statements: list[ast.stmt], variables: Variables) -> None:
        self._statements.spend(1 + len(statements))
        super()._block(statements, variables)

    def _if(self, node: ast.If, variables: Variables) -> None:
        """A side that only raises an error needs no path of its own."""
        condition: Any = self._truth(node.test, variables)
        raises = [raised_message(side) is not None for side in (node.body, node.orelse)]
        if isinstance(condition, SymSize) and any(raises):
            require(condition.negated() if raises[0] else condition)
            condition = not raises[0]
        self._block(node.body if condition else node.orelse, variables)
