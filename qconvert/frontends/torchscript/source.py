"""Runs a file's own TorchScript in the interpreter.

A graph holds the model's attributes as constants. So an attribute becomes *state* as soon as it is assigned, written
in place or handed to the caller. From then on it is an input and an output of every graph.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, cast

import torch

from qconvert.errors import BadInput, QconvertError, Unsupported, about
from qconvert.formats.inputs import Parameters
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.frontends.torchscript.tree import Inlined, ModuleTree
from qconvert.frontends.torchscript.watched_tensor import watched
from qconvert.model import Layer, Model, RecurrentCell
from qconvert.model.catalog import unsupported_operators
from qconvert.model.tree import join, layer_name
from qconvert.runtime.dispatcher import Dispatcher, UnknownOperator
from qconvert.runtime.failures import explained
from qconvert.runtime.fallback_record import NOT_IN_PLACE, FallbackWarning
from qconvert.runtime.sizes import SizeTracker
from qconvert.runtime.source import Call, ModelSource
from qconvert.script.annotations import conform, parts
from qconvert.script.interpreter import Interpreter
from qconvert.script.tracked import TrackingInterpreter
from qconvert.script.values import Instance, map_leaves
from qconvert.tensors import is_tensor, storage_of, tensors_in, to_runtime, to_saved

Slot = tuple[Any, Any]  # an object's attributes and one name, or the program's constants and one index
MISSING = object()
QUANTIZED_ELU = re.compile(r"__torch__\.torch\.(ao\.)?nn\.quantized\.modules\.activation\.(\w+\.)?ELU")


class ScriptSource(ModelSource):
    can_be_replayed = True

    def open(self, model: Model) -> Model:
        assert model.program is not None
        copies: dict[int, Any] = {}
        self.program, self.device = model.program, torch.device("cpu")
        self.root, self.constants = _copied((model.root, model.constants), _onto(self.device), copies)
        self._rest_of_file = replace(model, root=Instance("", {}), constants=[])
        self.named = [
            (copies.get(id(value), value), layer_name(path))
            for path, value in model.walk()
            if isinstance(value, Instance | Layer | RecurrentCell)
        ]
        self._state: list[Slot] = []
        self._leading_tensors: dict[tuple[str, str], int] = {}  # by class and method: how many come first
        self.tree, self.versions = ModuleTree(self.program, self.root), model.versions
        self._hook_targets: dict[Instance, torch.nn.Module] = {}
        self._fallback_warning = FallbackWarning()
        return model

    def move_to(self, device: torch.device) -> None:
        holders = [value.attributes for value in _reachable([self.root, self.constants]) if type(value) is Instance]
        slots: list[Slot] = [(holder, name) for holder in holders for name in holder]
        slots += [(self.constants, index) for index in range(len(self.constants))]
        copies: dict[int, Any] = {id(value): value for value, _ in self.named}
        moved = _copied([holder[key] for holder, key in slots], _onto(device), copies) if device != self.device else ()
        for (holder, key), value in zip(slots, moved, strict=False):
            holder[key] = value
        self.device, self._own_attributes = device, set(map(id, holders))
        self._is_on_cpu = device.type == "cpu"
        self._constant_slots: dict[int, list[Slot]] = defaultdict(list)  # those not yet state, by `_identity`
        for holder, key in slots:
            for value in _reachable([holder[key]], into_objects=False):
                self._constant_slots[_identity(value)].append((holder, key))

    def as_model(self) -> Model:
        """A copy of the model, with the attributes as they are now."""
        root, constants = _copied((self.root, self.constants), to_saved, {})
        return replace(self._rest_of_file, root=root, constants=constants)

    def submodules(self) -> dict[str, Instance]:
        """The module that wraps a layer's packed params has the same name as the layer, and is left out."""
        found: dict[str, Instance] = {}
        for value, name in self.named:
            if isinstance(value, Instance) and not name.startswith("CONSTANTS."):
                found.setdefault(name, value)
        return found

    def methods(self, module: Instance) -> list[str]:
        return [name for name in self.tree.class_of(module).methods if not name.startswith("__")]

    def parameters(self, module: Instance, method: str) -> Parameters:
        if isinstance(module, Inlined):
            raise Unsupported(
                "it cannot be called: its code is folded into the model's", "Call the model.", layer=module.path
            )
        methods = self.tree.class_of(module).methods
        if method not in methods:
            offered = ", ".join(self.methods(module))
            raise BadInput(f"the model has no method {method}", f"It has {offered or 'none'}.")
        return {each.arg: each.annotation for each in methods[method].args.args[1:]}

    def arguments(self, call: Call) -> Call:
        if self._needs_no_conversion(call):
            return call
        declared = self.parameters(call.module, call.method)
        leading = takewhile(lambda kind: parts(kind)[0] in ("Tensor", "Any"), declared.values())
        self._leading_tensors[call.module.class_name, call.method] = len(list(leading))
        kinds = [*declared.values(), *[None] * len(call.args)]
        args = [conform(value, kind, self.program) for value, kind in zip(call.args, kinds, strict=False)]
        kwargs = {key: conform(value, declared.get(key), self.program) for key, value in call.kwargs.items()}
        return Call(*call[:2], *map_leaves(lambda leaf: to_runtime(leaf, self.device), (args, kwargs)))

    def _needs_no_conversion(self, call: Call) -> bool:
        """Whether the arguments are all plain CPU tensors. Converting them takes as long as running a small model."""
        module, method, args, kwargs = call
        if kwargs or type(module) is Inlined or len(args) > self._leading_tensors.get((module.class_name, method), -1):
            return False
        for x in args:
            if type(x) is not torch.Tensor or x.is_quantized or not x.is_cpu:
                return False
        return self._is_on_cpu

    def run(self, ops: Dispatcher, call: Call) -> Any:
        host = _Host(ops)
        return self._run(self._interpreter(host), host, call)

    def track(self, ops: Dispatcher, call: Call) -> Any:
        host, tracker = _Host(ops), cast(SizeTracker, ops.builder)
        return self._run(TrackingInterpreter(self.program, self.constants, host, tracker), host, call)

    def _run(self, interpreter: Interpreter, host: "_Host", call: Call) -> Any:
        ops = host.ops
        try:
            result = self._run_with_hooks(interpreter, call)
        except QconvertError as error:
            if isinstance(error, UnknownOperator) and len(unknown := unsupported_operators(self.program)) > 1:
                error.cause += f"; in all, the file names these unsupported ones: {', '.join(unknown)}"
            with about(layer=ops.names.get(id(interpreter.owner)) or None):
                raise
        finally:
            for holder, before in host.assigned.values():
                if id(holder) in self._own_attributes:
                    changed = [name for name, now in holder.items() if not _is_same(now, before.get(name, MISSING))]
                    self._add_state((holder, name) for name in changed)
            self._add_state_holding([*host.written, *map(_identity, _reachable(self.get_state()))])
        if ops.fallbacks.overwritten:
            if any(ops.fallbacks.current(x) is not x for x in tensors_in(self.get_state())):
                raise Unsupported("a float operator changes one of its quantized attributes in place", NOT_IN_PLACE)
            result = map_leaves(ops.fallbacks.current, result)
        self._fallback_warning.give(ops.fallbacks)
        self._add_state_holding(map(storage_of, filter(is_tensor, _reachable([result]))))
        return map_leaves(self._detached, result)  # as in torch, the caller gets copies of lists and dicts

    def _interpreter(self, host: "_Host") -> Interpreter:
        if not self.hooked:
            return Interpreter(self.program, self.constants, host)
        from qconvert.frontends.torchscript.hooks import HookedInterpreter

        return HookedInterpreter(self.program, self.constants, host, host.ops, self._hook_targets, self._lend)

    def _lend(self, value: Any) -> None:
        """Turns into state each attribute that holds this value, since the caller may now change it."""
        if is_tensor(value) or isinstance(value, list | dict):
            self._add_state_holding([_identity(value)])

    def _run_with_hooks(self, interpreter: Interpreter, call: Call) -> Any:
        """A program calls the hooks of its inner modules itself, but not those of the one that is called."""
        module, method, args, kwargs = call
        declared = self.tree.class_of(module)
        before, after = (declared.listed(f"__forward{kind}_hooks__") * (method == "forward") for kind in ("_pre", ""))
        for hook in before:
            if (changed := interpreter.run(module, hook, [tuple(args)])) is not None:
                args = changed if isinstance(changed, tuple) else [changed]
        result = interpreter.run(module, method, args, kwargs)
        for hook in after:
            if (changed := interpreter.run(module, hook, [tuple(args), result])) is not None:
                result = changed
        return result

    def _detached(self, value: Any) -> Any:
        """A copy of one of the model's own objects, which the caller could otherwise change unseen."""
        is_own = isinstance(value, Instance) and id(value.attributes) in self._own_attributes
        return _copied(value, _onto(self.device), {}) if is_own else value

    def get_state(self) -> list[Any]:
        return [holder[key] for holder, key in self._state] if self._state else []

    def set_state(self, values: list[Any]) -> None:
        for (holder, key), value in zip(self._state, values, strict=False):
            holder[key] = value

    def _add_state(self, slots: Iterable[Slot]) -> None:
        known = {(id(holder), key) for holder, key in self._state}
        new = {(id(holder), key): (holder, key) for holder, key in slots}
        self._state = self._state + [slot for place, slot in new.items() if place not in known]

    def _add_state_holding(self, identities: Iterable[int]) -> None:
        """Turns into state each attribute that holds one of these containers or storages."""
        if slots := [slot for identity in identities for slot in self._constant_slots.pop(identity, ())]:
            self._add_state(slots)

    # `LoadedModule` reads and assigns a module's attributes through these methods.

    def _place(self, module: Instance, name: str) -> tuple[dict[str, Any], str]:
        if isinstance(module, Inlined):
            return self.tree.root.attributes, join(module.path, name)
        return module.attributes, name

    def get_attribute(self, module: Instance, name: str) -> Any:
        """Returns an attribute, a submodule or a constant of the class. Raises AttributeError if there is none."""
        holder, key = self._place(module, name)
        if key in holder:
            self._add_state_holding(map(storage_of, tensors_in(holder[key])))
            return map_leaves(lambda leaf: leaf, holder[key])
        if name in (children := self.tree.children(module)):
            return children[name]
        if isinstance(module, Inlined) or name not in (constants := self.tree.class_of(module).constants):
            raise AttributeError(name)
        return Interpreter(self.program, self.constants, StateHost()).evaluate(constants[name], {})

    def set_attribute(self, module: Instance, name: str, value: Any) -> bool:
        """Assigns the attribute. Returns False if the module has no such attribute."""
        if name in self.tree.children(module):
            if not isinstance(value, Instance) or isinstance(value, Inlined) or self.tree.is_folded:
                remedy = "Change its result with a forward hook, or load its state dict with model=."
                raise Unsupported(f"the submodule {name} of a TorchScript program cannot be replaced", remedy)
            self.tree = ModuleTree(self.program, self.tree.root)  # the old one has cached which modules are called
        holder, key = self._place(module, name)
        if key in holder:
            holder[key] = map_leaves(lambda leaf: to_runtime(leaf, self.device), value)
            self._add_state([(holder, key)])
        return key in holder

    def member(self, module: Instance, name: str) -> Any:
        """Like `get_attribute`, but a tensor becomes state only once the caller uses its values."""
        if type(value := module.attributes.get(name)) is torch.Tensor:
            return watched(value, partial(self._lend, value))
        return self.get_attribute(module, name)

    def hook_target(self, module: Instance) -> torch.nn.Module:
        """The module on which a caller's hook for this submodule is registered. Raises if it could not fire."""
        if module not in self._hook_targets:
            self.tree.require_hooks_to_fire(module)
            self._hook_targets[module] = torch.nn.Module()
        return self._hook_targets[module]


class _Host:
    """Gives the interpreter its tensor operators, and notes what the program changes."""

    is_tensor = staticmethod(is_tensor)

    def __init__(self, ops: Dispatcher) -> None:
        self.ops, ops.before_write = ops, self.will_change
        self.assigned: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # an object's attributes, and a copy
        self.written: set[int] = set()  # the containers and storages that were changed in place

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        ops = self.ops
        ops.layer = ops.names.get(id(owner), ops.layer)
        if name == "prim::is_quantized" and owner and QUANTIZED_ELU.fullmatch(owner.class_name):
            return True  # alone among torch's modules, it refuses floats before its operator is reached
        try:
            if ops.fallbacks.overwritten:
                args, kwargs = map_leaves(ops.fallbacks.current, (args, kwargs))
            return ops.call(name, *args, **kwargs)
        except Exception:
            with explained(name, ops.layer_of(args), args, kwargs):
                raise

    def will_change(self, target: Any) -> None:
        if not isinstance(target, Instance):
            self.written.add(_identity(target))
        elif id(target) not in self.assigned:
            self.assigned[id(target)] = target.attributes, dict(target.attributes)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | float | str) and repr(a) == repr(b))


def _identity(value: Any) -> int:
    return storage_of(value) if is_tensor(value) else id(value)


def _reachable(start: list[Any], into_objects: bool = True) -> list[Any]:
    """The objects, containers and tensors within these values, each once."""
    found, pending = {}, list(start)
    while pending:
        value = pending.pop()
        is_holder = isinstance(value, dict | list | tuple) or (into_objects and isinstance(value, Instance))
        if id(value) not in found and (is_holder or is_tensor(value)):
            found[id(value)] = value
            held = value.attributes if isinstance(value, Instance) else value
            pending += held.values() if isinstance(held, dict) else held if is_holder else ()
    return list(found.values())


def _onto(device: torch.device) -> Callable[[Any], Any]:
    return partial(to_runtime, device=device)


def _copied(value: Any, convert: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A copy with its arrays or tensors converted, and every module in eval mode. What is shared stays shared."""
    return map_leaves(partial(_copied_leaf, convert, copies), value)


def _copied_leaf(convert: Callable[[Any], Any], copies: dict[int, Any], leaf: Any) -> Any:
    if id(leaf) not in copies:
        if isinstance(leaf, Instance):
            copies[id(leaf)] = made = Instance(leaf.class_name, _copied(leaf.attributes, convert, copies))
            if "training" in made.attributes:
                made.attributes["training"] = False
        else:
            copies[id(leaf)] = convert(leaf)
    return copies[id(leaf)]
