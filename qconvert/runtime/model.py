"""A model on a device. The first call with given shapes is captured as a graph, and later ones run its plan."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert import passes
from qconvert.engines import choose_engine
from qconvert.errors import QconvertError, about
from qconvert.ir import Graph
from qconvert.model import Layer, Model, RecurrentCell
from qconvert.runtime.backends import choose_backend, choose_device
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import ExecutionPlan, GraphInterpreter, bind_kernel
from qconvert.runtime.forking import ForkSafeLock
from qconvert.runtime.hooks import has_hooks
from qconvert.runtime.inputs import Parameters
from qconvert.runtime.source import Call, Source
from qconvert.runtime.tensors import data_of, is_plain_tensor, is_tensor, tensors_in
from qconvert.script.values import Device, EnumMember
from qconvert.torch_compat import has_function_modes, is_fake, tree_flatten, tree_unflatten

MOST_PLANS = 16
LITERALS = bool | int | float | complex | str | Device | EnumMember | torch.dtype | torch.Size | None
NEW_STATE = "it is the first call to change or return one of the model's attributes"
PACKED = Layer | RecurrentCell


@dataclass
class Capture:
    graph: Graph  # its inputs and outputs are the call's tensors, and then those of the state
    inputs: list[Any]
    result: Any
    state: list[Any]  # after the call
    unsupported_reason: str | None  # why the graph cannot be reused for other inputs of these shapes


class CompiledModel:
    def __init__(
        self,
        model: Model,
        source: Source,
        device: str | torch.device = "cpu",
        backend: str | None = None,
        engine: str | None = None,
        module: str | None = None,
    ) -> None:
        """With `module`, that submodule is the root. The default engine is still the whole model's."""
        self.source, self.path, self._backend_name = source, model.path, backend
        with about(file=self.path):
            self.engine = choose_engine(source.open(model), engine)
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
        self._plans: OrderedDict[Hashable, CompiledCall | None] = OrderedDict()  # None if it cannot be captured
        self._misses: deque[int] = deque(maxlen=16 * MOST_PLANS)  # the hashes of the keys since a plan last ran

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
        """From a caller's arguments to the runtime's, on the device."""
        with about(file=self.path):
            return self.source.arguments(Call(self.source.root if module is None else module, method, args, kwargs))

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], module: Any = None) -> Any:
        with about(file=self.path), torch.no_grad(), default_settings(self.device):
            call = self.source.arguments(Call(self.source.root if module is None else module, method, args, kwargs))
            if not self.source.can_be_replayed:
                return self.interpret(call)
            with self._lock:
                state = self.source.get_state()
                key = None if self.source.hooked and self._has_hooks() else self._key(call, state)
                if key is not None and key not in self._plans and self._is_worth_capturing(key):
                    return self._compile(key, call)
                if (plan := self._plans.get(key)) is not None:
                    self._misses.clear()
                    if plan.changes_state:
                        return self._run_with_state(plan, call, state)
            return self.interpret(call) if plan is None else plan.run(call, state)[0]

    def watch_hooks(self, target: torch.nn.Module) -> None:
        """Calls are interpreted for as long as this module has a caller's hook."""
        with self._lock:
            self.source.hooked = tuple(dict.fromkeys([*self.source.hooked, target]))

    def _has_hooks(self) -> bool:
        self.source.hooked = tuple(filter(has_hooks, self.source.hooked))
        return bool(self.source.hooked)

    def plan_in_torch(self, call: Call) -> "CompiledCall | str":
        """A plan whose kernels are all torch's own operators, for a tracer to watch. Or why there is none."""
        backend = choose_backend("exact", self.engine, self.device)
        with self._lock:
            if self._has_hooks():
                return "a submodule has hooks"
            before = _signature_or_none(self.source.get_state())
            capture = self.capture(Call(*call[:2], *deepcopy(call[2:])))
        if capture.unsupported_reason:
            return capture.unsupported_reason
        plan = CompiledCall(ExecutionPlan(self.optimize(capture.graph), partial(bind_kernel, backend)), capture, before)
        return "it changes the model's state or an argument" if plan.changes_state else plan

    def interpret(
        self, call: Call, interpreter: GraphInterpreter | None = None, dispatcher: type[Dispatcher] = Dispatcher
    ) -> Any:
        """Run the model's code. `interpreter` runs each node as it is made, so it serves a call of any kind."""
        inputs = tensors_in((call.args, call.kwargs))
        builder = GraphBuilder(interpreter, inputs, lambda x: not is_fake(data_of(x))) if interpreter else None
        with about(file=self.path), torch.no_grad(), self._lock if self.source.can_be_replayed else nullcontext():
            return self.source.run(dispatcher(self.backend, self.names, builder), call)

    def capture(self, call: Call) -> Capture:
        """Run the model's code, and build its graph."""
        with about(file=self.path), torch.no_grad(), self._lock:
            before = self.source.get_state()
            inputs = tensors_in((call.args, call.kwargs, before))
            builder = GraphBuilder(GraphInterpreter(self.backend), inputs, lambda tensor: True)
            result = self.source.capture(Dispatcher(self.backend, self.names, builder), call)
            after = self.source.get_state()
        returned = tree_flatten((result, after))[0]
        if odd := [leaf for leaf in returned if not (is_plain_tensor(leaf) or isinstance(leaf, LITERALS | PACKED))]:
            builder.give_up(f"it returns or keeps a {type(odd[0]).__name__}")
        graph = builder.finish(filter(is_plain_tensor, returned))
        if len(after) != len(before):
            builder.give_up(NEW_STATE)
        if _signature_or_none(after) is None:
            builder.give_up("it keeps a tensor that is quantized per channel, or one list or dict in two attributes")
        return Capture(graph, inputs, result, after, builder.unsupported_reason)

    def graph_of(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Capture:
        """A call's optimized graph, for a tool to look at. The arguments are left as they are."""
        capture = self.capture(self.prepare(method, *deepcopy((args, kwargs))))
        if capture.unsupported_reason == NEW_STATE:
            return self.graph_of(method, args, kwargs)
        return capture if capture.unsupported_reason else replace(capture, graph=self.optimize(capture.graph))

    def optimize(self, graph: Graph) -> Graph:
        fold_constants = partial(passes.fold_constants, evaluate=GraphInterpreter(self.backend).evaluate)
        steps = passes.eliminate_dead_code, fold_constants, passes.functionalize, passes.eliminate_dead_code
        return passes.run_passes(graph, steps)

    def _run_with_state(self, plan: "CompiledCall", call: Call, state: list[Any]) -> Any:
        try:
            result, state = plan.run(call, state)
        except QconvertError:
            if plan.writes_in_place:  # a second run would repeat the writes
                raise
            return self.interpret(call)  # it fails too, but keeps what it assigned before the error, as torch does
        self.source.set_state(state)
        return result

    def _key(self, call: Call, state: list[Any]) -> Hashable | None:
        """The cache key of a call's plan: all that its graph may depend on. None if the call can have no plan."""
        if (signature := _signature_or_none((call.args, call.kwargs, state))) is None:
            return None
        return id(call.module), call.method, signature, torch.get_num_threads()

    def _is_worth_capturing(self, key: Hashable) -> bool:
        """After many misses in a row, as with a model that counts its calls, only a repeated key is captured."""
        is_repeated = hash(key) in self._misses
        self._misses.append(hash(key))
        return is_repeated or len(self._misses) <= 2 * MOST_PLANS

    def _compile(self, key: Hashable, call: Call) -> Any:
        before = _signature(self.source.get_state(), {})
        capture = self.capture(call)
        self._plans[key] = None
        if not capture.unsupported_reason:
            graph = self.backend.optimize(self.optimize(capture.graph))
            plan = ExecutionPlan(graph, partial(bind_kernel, self.backend))
            self._plans[key] = CompiledCall(plan, capture, before)
        if len(self._plans) > MOST_PLANS:
            self._plans.popitem(last=False)
        return capture.result


class CompiledCall:
    """A plan, with what turns its flat outputs back into a result and a state."""

    def __init__(self, plan: ExecutionPlan, capture: Capture, state_before: Hashable) -> None:
        self.plan, graph = plan, capture.graph
        returned, self._structure = tree_flatten((capture.result, capture.state))
        self._template = [(is_tensor(leaf), None if is_tensor(leaf) else leaf) for leaf in returned]
        count = len(tensors_in(capture.state))
        self.writes_in_place = any(value.storage.is_external for node in graph.nodes for value in node.written)
        self.changes_state = (
            _signature(capture.state, {}) != state_before
            or graph.outputs[len(graph.outputs) - count :] != graph.inputs[len(graph.inputs) - count :]
            or self.writes_in_place
        )

    def run(self, call: Call, state: list[Any]) -> tuple[Any, list[Any]]:
        outputs = iter(self.plan.run(tensors_in((call.args, call.kwargs, state))))
        return tree_unflatten(
            [next(outputs) if is_output else leaf for is_output, leaf in self._template], self._structure
        )


def _signature(value: Any, seen: dict[int, int]) -> Hashable:
    """Equal for values that differ only in their tensors' contents. Raises TypeError if a plan cannot handle one.

    `seen` numbers the tensors and containers by `id`, since code may branch on `query is key`.
    """
    if is_plain_tensor(value):
        number = seen.setdefault(id(value), len(seen))
        if isinstance(value, Tensor):
            return number, value.shape, value.stride(), value.dtype, value.requires_grad
        if value.axis is None:
            return number, _signature(value.data, seen), value.scale, value.zero_point
    if isinstance(value, LITERALS):
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if isinstance(value, list | dict):
        if id(value) in seen:  # a plan would rebuild it as two separate ones
            raise TypeError
        seen[id(value)] = len(seen)
    if isinstance(value, list | tuple):
        return type(value), *(_signature(item, seen) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value), *((key, _signature(item, seen)) for key, item in value.items())
    if isinstance(value, PACKED):
        return value
    raise TypeError


def _signature_or_none(value: Any) -> Hashable | None:
    try:
        return _signature(value, {})
    except TypeError:
        return None


def default_settings(device: torch.device) -> AbstractContextManager[Any]:
    """Disables a caller's autocast and default device. The kernels take float32, and place their own tensors."""
    settings = ExitStack()
    if torch.is_autocast_enabled(device.type):
        settings.enter_context(torch.autocast(device.type, enabled=False))
    if has_function_modes():
        settings.enter_context(torch.device("cpu"))
    return settings
