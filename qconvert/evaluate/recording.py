"""Records one call of a float or quantized model as a graph in which every value keeps its tensor, in `const`.

The graph is for comparing two models, so it is coarser than the one that `CompiledModel.capture` gives. It leaves out
the nodes that compute constants or change no value, and a recurrent layer is one node, as it is in a float model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from qconvert.evaluate.kinds import IGNORING_VALUES, RECURRENT_AND_BAGS, SAME_VALUES, WEIGHTED, kind_of
from qconvert.ir import Graph, Node, Storage, Value
from qconvert.runtime import CompiledModel, QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.inference import call_for_inference
from qconvert.runtime.registry import Operator
from qconvert.script.values import map_leaves
from qconvert.tensors import AnyTensor, is_plain_tensor, storage_of, tensors_in, type_of
from qconvert.torch_compat import DispatchMode, below_autograd, schema_of, without_dispatch_modes

OVERWRITTEN = "overwritten"  # the operator of a node that gives a view its new value, when its storage is written


def activations(node: Node) -> list[Value]:
    """The node's inputs that depend on the model's input, or come from a layer."""
    return [value for value in node.inputs if not value.is_constant]


def record(model: CompiledModel, method: str, args: Any, kwargs: Any) -> Graph:
    call = model.prepare(method, args, kwargs)
    recorder = Recorder((call.args, call.kwargs))
    with recorder.watching_torch():
        call_for_inference(model.device, model.source.run, _RecordingDispatcher(model, recorder), call)
    return recorder.graph


class Recorder:
    def __init__(self, inputs: Any) -> None:
        # The latest value of each activation, by its storage and then by its `id`.
        self._latest: dict[int, dict[int, tuple[AnyTensor, Value]]] = defaultdict(dict)
        self._is_in_node = False
        self.graph = Graph(list(map(self._new_value, _plain_tensors(inputs))), [], [])

    @contextmanager
    def watching_torch(self, layer: Callable[[], str] = str) -> Iterator[None]:
        """Records the operators that Python code calls in the block. `layer` names the module that is running."""
        with below_autograd(), _TorchOperators(self, layer):
            yield

    def add(self, node: Node, run: Callable[[], Any]) -> Any:
        """Returns `run()`, and records it as `node`, whose arguments are still tensors."""
        if self._is_in_node:
            return run()
        self._is_in_node = True
        try:
            with without_dispatch_modes():
                written = _plain_tensors([node.args.get(name) for name in node.writes])
                node.args = map_leaves(self._argument, node.args)
                for tensor in written:
                    self._before_write(tensor, node)
                self._append(node, _plain_tensors(result := run()))
            return result
        finally:
            self._is_in_node = False

    def _argument(self, leaf: Any) -> Any:
        if not is_plain_tensor(leaf):
            return leaf
        latest = self._latest[storage_of(leaf)].get(id(leaf))
        return latest[1] if latest else Value(type_of(leaf), Storage(depends_on_input=False), leaf)

    def _append(self, node: Node, results: list[AnyTensor]) -> None:
        kind, inputs = kind_of(node), activations(node)
        if not results or kind in IGNORING_VALUES or not (inputs or kind in WEIGHTED):
            return
        if kind in SAME_VALUES:
            self._latest[storage_of(results[0])][id(results[0])] = results[0], inputs[0]
        else:
            node.outputs = list(map(self._new_value, results))
            self.graph.nodes.append(node)

    def _before_write(self, target: AnyTensor, writer: Node) -> None:
        """Gives each view of `target` a new value. Its old value keeps a copy of the tensor."""
        for view, old in list(self._latest[storage_of(target)].values()):
            if old.const is view:
                old.const = replace(view, data=view.data.clone()) if isinstance(view, QTensor) else view.clone()
            args = {"view": old, "sources": activations(writer)}
            self.graph.nodes.append(Node(OVERWRITTEN, args, [self._new_value(view)], writer.layer))

    def _new_value(self, tensor: AnyTensor) -> Value:
        value = Value(type_of(tensor), Storage(depends_on_input=True), tensor)
        self._latest[storage_of(tensor)][id(tensor)] = tensor, value
        return value


class _RecordingDispatcher(Dispatcher):
    def __init__(self, model: CompiledModel, recorder: Recorder) -> None:
        super().__init__(model.backend, model.names)
        self._recorder = recorder

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(super().call, name, *args, **kwargs)
        if name not in RECURRENT_AND_BAGS:
            return run()
        return self._recorder.add(Node(name, {"args": args, **kwargs}, [], self.layer), run)

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = Node(operator.name, operator.named(args, kwargs), [], self.layer_of(args), operator.writes)
        return self._recorder.add(node, partial(super().apply, operator, args, kwargs))


class _TorchOperators(DispatchMode):
    """Records each call of a torch operator, even a custom one or one that follows a branch on a tensor's values."""

    def __init__(self, recorder: Recorder, layer: Callable[[], str]) -> None:
        super().__init__()
        self._recorder, self._layer = recorder, layer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, getattr(schema_of(func), "arguments", ())
        named = {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs
        writes = tuple(each.name for each in parameters if each.alias_info and each.is_write)
        return self._recorder.add(Node(func.name(), named, [], self._layer(), writes), partial(func, *args, **kwargs))


def _plain_tensors(values: Any) -> list[AnyTensor]:
    return list(filter(is_plain_tensor, tensors_in(values)))
