"""A model on a device. Its first call is captured as a graph, and later ones run its plan, whatever their sizes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import choose_backend, choose_device
from qconvert.engines import choose_engine
from qconvert.errors import QconvertError, about
from qconvert.forking import ForkSafeLock
from qconvert.formats.inputs import Parameters
from qconvert.ir import Graph
from qconvert.model import Layer, Model, RecurrentCell
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import ExecutionPlan, GraphInterpreter, bind_kernel
from qconvert.runtime.hooks import has_hooks
from qconvert.runtime.inference import call_for_inference, without_tf32
from qconvert.runtime.plans import Plan, Plans, optimized
from qconvert.runtime.sizes import SizeTracker, TrackingDispatcher
from qconvert.runtime.source import Call, ModelSource
from qconvert.script.tracked import Tracked, has_tracked, hint, replaced_within
from qconvert.script.values import Device, EnumMember, map_leaves
from qconvert.tensors import is_plain_tensor, is_tensor, layouts_of, tensors_in
from qconvert.torch_compat import tree_flatten, tree_unflatten

LITERALS = bool | int | float | complex | str | Device | EnumMember | torch.dtype | torch.Size | None
NEW_STATE = "it is the first call to change or return one of the model's attributes"
PACKED = Layer | RecurrentCell


@dataclass
class Capture:
    graph: Graph  # its inputs and outputs are the call's tensors and tracked numbers, followed by the state's
    inputs: list[Any]
    result: Any
    state: list[Any]  # after the call
    unsupported_reason: str | None  # why the graph cannot be reused for other inputs of these shapes


class CompiledModel:
    def __init__(
        self,
        model: Model,
        source: ModelSource,
        device: str | torch.device = "cpu",
        backend: str | None = None,
        engine: str | None = None,
        module: str | None = None,
        like_torch: str | None = None,
    ) -> None:
        """With `module`, that submodule is the root. The default engine is still the whole model's."""
        self.source, self.path, self._backend_name = source, model.path, backend
        with about(file=self.path):
            self.engine = choose_engine(source.open(model), engine, like_torch)
            if module:
                source.select(module)
        self.move_to(device)

    def move_to(self, device: str | torch.device) -> None:
        device = choose_device(device)
        self.backend = choose_backend(self._backend_name, self.engine, device)
        self.source.move_to(device)
        self.device = device
        self.names = {id(value): name for value, name in reversed(self.source.named)}
        self._lock = ForkSafeLock()
        self.plans = Plans()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("source", "path", "_backend_name", "engine", "device")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.move_to(self.device)

    def copy(self) -> "CompiledModel":
        """A copy with its own state, which shares the weights and the code."""
        layers = [value for value, _ in self.source.named if isinstance(value, Layer)]
        return deepcopy(self, {id(part): part for part in (getattr(self.source, "program", None), *layers)})

    def parameters(self, method: str) -> Parameters:
        with about(file=self.path):
            if method == "forward":
                self.source.require_forward()
            return self.source.parameters(self.source.root, method)

    def prepare(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], module: Any = None) -> Call:
        """Converts a caller's arguments to the runtime's types, and moves them to the device."""
        with about(file=self.path):
            return self.source.arguments(Call(self.source.root if module is None else module, method, args, kwargs))

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], module: Any = None) -> Any:
        call = Call(self.source.root if module is None else module, method, args, kwargs)
        try:
            return call_for_inference(self.device, self._call, call)
        except QconvertError:
            with about(file=self.path):
                raise

    def _call(self, call: Call) -> Any:
        call = self.source.arguments(call)
        if not self.source.can_be_replayed:
            return self.interpret(call)
        with self._lock.lock:
            key, inputs = self._key(call)
            for plan in (plans := self.plans[key]):
                if plan.changes_state:  # such a call runs under the lock
                    return self._run_with_state(call, key, inputs)
        found = self.plans.run(key, plans, inputs)
        return found[0].result(found[1]) if found else self._run_without_plan(call)

    def watch_hooks(self, target: torch.nn.Module) -> None:
        """Calls are interpreted for as long as this module has a caller's hook."""
        with self._lock:
            self.source.hooked = tuple(dict.fromkeys([*self.source.hooked, target]))

    def _has_hooks(self) -> bool:
        self.source.hooked = tuple(filter(has_hooks, self.source.hooked))
        return bool(self.source.hooked)

    def plan_in_torch(self, call: Call) -> "Callable[[], Any] | str":
        """Returns the call as a plan of torch's own operators, which a tracer can record, or why it has none."""
        backend = choose_backend("exact", self.engine, self.device)
        with self._lock:
            if self._has_hooks():
                return "a submodule has hooks"
            before = _signature_or_none(state := self.source.get_state())
            capture = self.capture(Call(*call[:2], *deepcopy(call[2:])))
        if capture.unsupported_reason:
            return capture.unsupported_reason
        execution = ExecutionPlan(optimized(capture.graph, self.backend), partial(bind_kernel, backend))
        if (plan := CallPlan(Plan(execution, execution.run, None, False, False), capture, before)).changes_state:
            return "it changes the model's state or an argument"
        return lambda: plan.result(execution.run(tensors_in((call.args, call.kwargs, state))))

    def interpret(self, call: Call, dispatcher: Callable[..., Dispatcher] = Dispatcher) -> Any:
        """Run the model's code. `dispatcher` is the class that runs each of its operators."""
        lock = self._lock if self.source.can_be_replayed else nullcontext()
        with about(file=self.path), torch.no_grad(), without_tf32(self.device), lock:
            return self.source.run(dispatcher(self.backend, self.names), call)

    def capture(self, call: Call) -> Capture:
        """Run the model's code, and build its graph."""
        with about(file=self.path), torch.no_grad(), without_tf32(self.device), self._lock:
            before = self.source.get_state()
            inputs = tensors_in((call.args, call.kwargs, before))
            builder = GraphBuilder(GraphInterpreter(self.backend), inputs, lambda tensor: True)
            result = self.source.capture(Dispatcher(self.backend, self.names, builder), call)
            return self._finished(builder, inputs, result, before)

    def _finished(self, builder: GraphBuilder, inputs: list[Any], result: Any, state_before: list[Any]) -> Capture:
        state = self.source.get_state()
        returned = tree_flatten((result, state))[0]
        if odd := [leaf for leaf in returned if not (_is_output(leaf) or isinstance(leaf, LITERALS | PACKED))]:
            builder.give_up(f"it returns or keeps a {type(odd[0]).__name__}")
        graph = builder.finish(filter(_is_output, returned))
        if len(state) != len(state_before):
            builder.give_up(NEW_STATE)
        if _signature_or_none(state) is None:
            builder.give_up("it keeps a tensor that is quantized per channel, or one list or dict in two attributes")
        return Capture(graph, inputs, result, state, builder.unsupported_reason)

    def graph_of(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Capture:
        """A call's optimized graph, with its sizes fixed, for a tool to look at. The arguments are left as they are."""
        capture = self.capture(self.prepare(method, *deepcopy((args, kwargs))))
        if capture.unsupported_reason == NEW_STATE:
            return self.graph_of(method, args, kwargs)
        return capture if capture.unsupported_reason else replace(capture, graph=optimized(capture.graph, self.backend))

    def _key(self, call: Call) -> tuple[Hashable | None, list[Any]]:
        """Returns the key under which this call's plans are kept, or None if it can have none, and their inputs."""
        inputs: list[Any] = []
        if self.source.hooked and self._has_hooks():
            return None, inputs
        module, method, args, kwargs = call
        key, seen = [id(module), method, len(args)], {}  # type: ignore[var-annotated]
        try:
            for value in args:
                key.append(_signature(value, inputs, seen, True))
            key.append(_signature(kwargs, inputs, seen, True) if kwargs else None)
            for value in self.source.get_state():
                key.append(_signature(value, inputs, seen))
        except TypeError:
            return None, inputs
        return tuple(key), inputs

    def _run_with_state(self, call: Call, key: Hashable, inputs: list[Any]) -> Any:
        plans = self.plans[key]
        try:
            found = self.plans.run(key, plans, inputs)
        except QconvertError:
            if any(plan.writes_in_place for plan in plans):  # a second run would repeat the writes
                raise
            return self.interpret(call)  # it fails too, but keeps what it assigned before the error, as torch does
        if found is None:
            return self._run_without_plan(call)
        result, state = found[0].result_and_state(found[1])
        self.source.set_state(state)
        return result

    def _run_without_plan(self, call: Call) -> Any:
        with self._lock:
            key, inputs = self._key(call)
            if key is None or not self.plans.is_worth_capturing(key, inputs):
                return self.interpret(call)
            state, layouts, tracker = self.source.get_state(), layouts_of(inputs), SizeTracker(self.backend, inputs)
            before, given = _signature_or_none(state), iter(tracker.tracked_inputs)
            args, kwargs = map_leaves(lambda leaf: next(given) if _is_input(leaf) else leaf, (call.args, call.kwargs))
            try:
                with tracker.watching():
                    result = self.source.track(
                        TrackingDispatcher(self.backend, self.names, tracker), Call(*call[:2], args, kwargs)
                    )
                capture, plan = self._finished(tracker, inputs, result, state), None
                if not capture.unsupported_reason:
                    plan = CallPlan(self.plans.make(key, capture.graph, tracker, layouts), capture, before)
                self.plans.add(key, plan)
                return replaced_within(result, hint)
            finally:
                self.source.set_state(replaced_within(self.source.get_state(), hint))


class CallPlan(Plan):
    """A plan that can also rebuild the call's nested result, and the model's new state, from its flat outputs."""

    def __init__(self, plan: Plan, capture: Capture, state_before: Hashable) -> None:
        super().__init__(plan.execution, plan.run, plan.only_for, plan.reads_values, plan.computes_sizes)
        graph, (returned, self._structure) = capture.graph, tree_flatten((capture.result, capture.state))
        self._template = [(_is_output(leaf), None if _is_output(leaf) else leaf) for leaf in returned]
        self._is_one_tensor, count = is_tensor(capture.result), len(tensors_in(capture.state))
        self.writes_in_place = any(value.storage.is_external for node in graph.nodes for value in node.written)
        self.changes_state = (
            has_tracked(capture.state)
            or _signature_or_none(capture.state) != state_before
            or graph.outputs[len(graph.outputs) - count :] != graph.inputs[len(graph.inputs) - count :]
            or self.writes_in_place
        )

    def result(self, outputs: list[Any]) -> Any:
        return outputs[0] if self._is_one_tensor else self.result_and_state(outputs)[0]

    def result_and_state(self, outputs: list[Any]) -> tuple[Any, list[Any]]:
        given = iter(outputs)
        return tree_unflatten(
            [next(given) if is_output else leaf for is_output, leaf in self._template], self._structure
        )


def _is_input(leaf: object) -> bool:
    return is_tensor(leaf) or type(leaf) in (int, float)


def _is_output(leaf: object) -> bool:
    return is_plain_tensor(leaf) or type(leaf) is Tracked


def _signature(value: Any, inputs: list[Any], seen: dict[int, int], with_numbers: bool = False) -> Hashable:
    """Describes what a plan assumes about a value, and appends its tensors and numbers to `inputs`.

    Raises TypeError if no plan can take the value. `seen` numbers the tensors and containers by `id`, since code may
    branch on `query is key`.
    """
    if is_plain_tensor(value):
        inputs.append(value)
        number = seen.setdefault(id(value), len(seen))
        if isinstance(value, Tensor):
            return number, value.ndim, value.dtype
        if value.axis is None:
            return number, _signature(value.data, [], seen), value.scale, value.zero_point
    if type(value) is Tracked or (with_numbers and type(value) in (int, float)):
        inputs.append(value)
        return type(hint(value)).__name__
    if isinstance(value, LITERALS):
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if isinstance(value, list | dict):
        if id(value) in seen:  # a plan would rebuild it as two separate ones
            raise TypeError
        seen[id(value)] = len(seen)
    if isinstance(value, list | tuple):
        return type(value), *(_signature(item, inputs, seen, with_numbers) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value), *((key, _signature(item, inputs, seen, with_numbers)) for key, item in value.items())
    if isinstance(value, PACKED):
        return value
    raise TypeError


def _signature_or_none(state: list[Any]) -> Hashable | None:
    try:
        return _signature(state, [], {})
    except TypeError:
        return None
