"""Runs each module's `__getstate__` to get the state to save, and checks that `__setstate__` restores it."""

import ast
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from qconvert.errors import BadFile, BadInput, Unsupported
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.migrate.report import MigrationReport
from qconvert.model import Model
from qconvert.script.interpreter import Interpreter
from qconvert.script.program import ScriptClass
from qconvert.script.values import Instance

STATE_METHODS = ("__getstate__", "__setstate__")


def module_states(model: Model, report: MigrationReport) -> dict[Instance, Any]:
    """Returns each module's state. If a round trip fails, the class loses both methods and saves its attributes."""
    assert model.program
    program, states = model.program, {}
    saver, restorer = (Interpreter(program, model.constants, StateHost()) for _ in range(2))
    for instance in dict.fromkeys(value for _, value in model.walk() if isinstance(value, Instance)):
        declared = program.class_named(instance.class_name)
        if "__setstate__" not in declared.methods:
            continue
        restored = Instance(instance.class_name)
        try:
            states[instance] = saver.run(Instance(instance.class_name, dict(instance.attributes)), "__getstate__", [])
            restorer.run(restored, "__setstate__", [states[instance]])
            round_trips = _same(restored.attributes, instance.attributes)
        except (BadFile, BadInput, Unsupported):
            round_trips = False
        if not round_trips:
            _drop_state_methods(declared)
            methods = " and ".join(STATE_METHODS)
            report.leave_out(f"{methods} of {declared.name}; its attributes are saved instead")
    restorable = {name for name, declared in program.classes.items() if "__setstate__" in declared.methods}
    return {instance: state for instance, state in states.items() if instance.class_name in restorable}


def _drop_state_methods(declared: ScriptClass) -> None:
    dropped = [declared.methods.pop(name) for name in STATE_METHODS if name in declared.methods]
    declared.node.body = [statement for statement in declared.node.body if statement not in dropped] or [ast.Pass()]
    declared.source.reprint()


def _same(left: Any, right: Any) -> bool:
    if left is right:
        return True
    match left:
        case np.ndarray():
            is_comparable = isinstance(right, np.ndarray) and left.dtype == right.dtype
            return is_comparable and np.array_equal(left, right, equal_nan=left.dtype.kind == "f")
        case dict():
            is_comparable = isinstance(right, dict) and left.keys() == right.keys()
            return is_comparable and all(_same(item, right[key]) for key, item in left.items())
        case list() | tuple():
            return isinstance(right, list | tuple) and len(left) == len(right) and all(map(_same, left, right))
    if is_dataclass(left) and type(left) is type(right):
        # Whether a sparse layer is dynamic is known from the program, not from its state.
        names = (field.name for field in fields(left) if field.name != "dynamic")
        return all(_same(getattr(left, name), getattr(right, name)) for name in names)
    return not isinstance(right, np.ndarray) and bool(left == right)
