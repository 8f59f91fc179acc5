"""Repairs TorchScript that qconvert can run but stock torch cannot. Each rule returns how often it applied."""

import ast
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qconvert.errors import QconvertWarning
from qconvert.migrate.folded import repair_folded
from qconvert.model import Embedding, HalfLinear, Linear, Model, RecurrentCell, SparseLinear
from qconvert.model.checks import entry
from qconvert.script.program import Program, ScriptClass, constant_index
from qconvert.script.source import dotted, expression, operator_name
from qconvert.script.upgrades import PAIRED
from qconvert.script.values import DTYPE_NAMES, Instance

OLD_HOLDER, NEW_HOLDER = "PackedParameter", "PackedLinearWeight"
FOUR_BIT_OPERATORS = {
    "quantized::embedding_byte": "quantized::embedding_4bit",
    "quantized::embedding_bag_byte": "quantized::embedding_bag_4bit",
}
SPARSE_ATTRIBUTES = {"_packed_params", "training", "dtype"}
SPARSE_STATE = "Tuple[Tensor, Optional[Tensor], int, int, bool, int]"
SPARSE_METHODS = f"""\
def __getstate__(self: {{name}}) -> {SPARSE_STATE}:
    weight, bias, block = ops.sparse.qlinear_unpack(self._packed_params)
    return (weight, bias, block[0], block[1], self.training, self.dtype)
def __setstate__(self: {{name}}, state: {SPARSE_STATE}) -> NoneType:
    self._packed_params = ops.sparse.qlinear_prepack(state[0], state[1], state[2], state[3])
    self.training = state[4]
    self.dtype = state[5]
    return None
"""


@dataclass
class Usage:
    """A scripted class, with its instances in the model and the model's constants."""

    declared: ScriptClass
    instances: list[Instance]
    constants: list[Any]

    def calls(self, wanted: Callable[[ast.Call], bool], position: int) -> Iterator[tuple[ast.Call, list[Any]]]:
        """Yield each matching call, and its argument `position` in each instance (None if computed at run time)."""
        for call, variables in _calls(self.declared):
            if wanted(call) and position < len(call.args):
                path = _path(call.args[position], variables)
                yield call, [self._value(instance, path) for instance in self.instances]

    def constant(self, path: list[str]) -> Any:
        """Returns the constant at a path such as ["CONSTANTS", "c3"]."""
        return self.constants[constant_index(".".join(path[1:2]), self.constants)]

    def _value(self, instance: Instance, path: list[str]) -> Any:
        if path[0] == "CONSTANTS":
            return self.constant(path)
        value: Any = instance if path[0] == "self" else None
        for name in path[1:]:
            value = value.attributes.get(name) if isinstance(value, Instance) else None
        return value


def repair(model: Model) -> Counter[str]:
    assert model.program
    applied = repair_folded(model)
    check_recurrent_weights(model)
    usages = _usages(model, model.program)
    changed = set()
    for usage in usages:
        for description, rule in CLASS_RULES.items():
            if count := rule(usage):
                applied[description] += count
                changed.add(usage.declared.source)
    for source in changed:
        source.reprint()
    applied[f"class named {OLD_HOLDER}"] = _rename_packed_parameter(model.program, usages)
    if any(isinstance(value, SparseLinear) and value.dynamic for value in model.constants):
        warnings.warn(
            "stock torch runs a frozen, dynamic sparse layer only after qnnpack has packed some other layer",
            QconvertWarning,
            stacklevel=1,
        )
    return applied


def explicit_numbers(usage: Usage) -> int:
    """Cast with float() or int(). Torch casts only 0-d tensors implicitly, and batch norm's scale has shape (1,)."""
    if not any(f"annotate({kind}," in usage.declared.source.text for kind in ("float", "int")):
        return 0
    count = 0
    for call, values in usage.calls(lambda call: dotted(call.func) == "annotate", 1):
        if dotted(call.args[0]) in ("float", "int") and any(map(_needs_explicit_cast, values)):
            call.func, call.args = call.args[0], call.args[1:]
            count += 1
    return count


def four_bit_lookups(usage: Usage) -> int:
    """Use the 4-bit embedding operator for 4-bit tables. The 8-bit one would read two values as one."""
    if "embedding" not in usage.declared.source.text:
        return 0
    count, four_bit = 0, DTYPE_NAMES.index("quint4x2")
    chooses_by_dtype = any(usage.calls(lambda call: operator_name(call) in FOUR_BIT_OPERATORS.values(), 0))
    for call, tables in usage.calls(lambda call: operator_name(call) in FOUR_BIT_OPERATORS, 0):
        are_4bit = [isinstance(table, Embedding) and table.weight.bits == 4 for table in tables]
        if chooses_by_dtype and "dtype" in usage.declared.declarations:
            for instance, is_4bit in zip(usage.instances, are_4bit, strict=True):
                if is_4bit and entry(instance.attributes, "dtype", int) != four_bit:
                    instance.attributes["dtype"] = four_bit
                    count += 1
        elif all(are_4bit):
            call.func = expression("ops." + FOUR_BIT_OPERATORS[str(operator_name(call))].replace("::", "."))
            count += 1
    return count


def dense_sparse_state(usage: Usage) -> int:
    """Save a dynamic sparse layer as a dense weight. Loading BCSR does not initialize qnnpack, but prepacking does."""
    declared, attributes = usage.declared, usage.instances[0].attributes
    layer, restore = attributes.get("_packed_params"), declared.methods.get("__setstate__")
    if not (isinstance(layer, SparseLinear) and layer.dynamic and restore and attributes.keys() == SPARSE_ATTRIBUTES):
        return 0
    if "sparse.LinearPackedParamsBase" not in ast.unparse(restore.args) or "__getstate__" not in declared.methods:
        return 0
    for method in ast.parse(SPARSE_METHODS.format(name=declared.name)).body:
        assert isinstance(method, ast.FunctionDef)
        declared.node.body[declared.node.body.index(declared.methods[method.name])] = method
        declared.methods[method.name] = method
    return len(usage.instances)


CLASS_RULES = {
    "one-element tensor used as a number": explicit_numbers,
    "8-bit lookup in a 4-bit table": four_bit_lookups,
    "qnnpack sparse layer as BCSR": dense_sparse_state,
}


def check_recurrent_weights(model: Model) -> None:
    """Reject an LSTM traced by torch 1.3. Its constants hold pointers in place of weights, so nothing can run it."""
    assert model.program
    if not any(PAIRED in source.text for source in model.program.sources.values()):
        return
    for usage in _usages(model, model.program):
        for call, variables in _calls(usage.declared) if PAIRED in usage.declared.source.text else ():
            given = call.args[0] if dotted(call.func) == PAIRED and call.args else None
            items = getattr(variables.get(dotted(given), given), "elts", []) if given else []
            paths = [_path(item, variables) for item in items]
            if len(paths) >= 2 and all(path[0] == "CONSTANTS" for path in paths):
                ih, hh = map(usage.constant, paths[:2])
                RecurrentCell(ih, hh, reduce_range=False)  # raises unless both are linear layers


def _rename_packed_parameter(program: Program, usages: list[Usage]) -> int:
    """Rename PackedParameter, which held LSTM weights up to torch 1.5: torch's loader will not prepack in it."""
    holders = [
        usage
        for usage in usages
        if usage.declared.node.name == OLD_HOLDER
        and isinstance(usage.instances[0].attributes.get("param"), Linear | HalfLinear)
    ]
    names = {usage.declared.name for usage in holders}
    for usage in holders:
        usage.declared.node.name = NEW_HOLDER
        for instance in usage.instances:
            instance.class_name = f"{usage.declared.source.name}.{NEW_HOLDER}"
    for source in [source for source in program.sources.values() if names and OLD_HOLDER in source.text]:
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Attribute) and dotted(node) in names:
                node.attr = NEW_HOLDER
        source.reprint()
        program.add(source.name, source.text)
    return len(holders)


def _usages(model: Model, program: Program) -> list[Usage]:
    usages: dict[str, Usage] = {}
    for instance in dict.fromkeys(value for _, value in model.walk() if isinstance(value, Instance)):
        unused = Usage(program.class_named(instance.class_name), [], model.constants)
        usages.setdefault(instance.class_name, unused).instances.append(instance)
    return list(usages.values())


def _calls(declared: ScriptClass) -> Iterator[tuple[ast.Call, dict[str | None, ast.expr]]]:
    """Yields each call in a class, with the expression that its method assigns to each variable."""
    for method in declared.methods.values():
        nodes = list(ast.walk(method))
        variables = {dotted(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        yield from ((node, variables) for node in nodes if isinstance(node, ast.Call))


def _path(node: ast.expr, variables: dict[str | None, ast.expr]) -> list[str]:
    """Resolve variables: `y.b` after `y = self.a` gives ["self", "a", "b"]. Torch gives each value its own variable."""
    path, seen = (dotted(node) or "").split("."), set()
    while path[0] in variables and path[0] not in seen:
        seen.add(path[0])
        path[:1] = (dotted(variables[path[0]]) or "").split(".")
    return path


def _needs_explicit_cast(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.ndim > 0
