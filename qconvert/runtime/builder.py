"""Builds the graph of a call while that call runs, and works out which of its values are constant."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from qconvert.ir import Graph, Node, Storage, Value
from qconvert.runtime.aten import has_data_dependent_shape, is_random
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.registry import Operator
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import SYMBOLS, AnyTensor, QTensor, data_of, is_tensor, storage_of, tensors_in, type_of

MOST_NODES = 50_000


def varies(node: Node) -> bool:
    """Whether the node's result may differ from one call to the next."""
    return node.is_random or any(value.storage.depends_on_input for value in node.inputs)


class GraphBuilder:
    """Runs each operator that it is given, and records it as a node.

    `is_constant` says whether a tensor that is neither an input nor a node's output belongs to the model.
    """

    def __init__(
        self, interpreter: GraphInterpreter, inputs: Iterable[Any], is_constant: Callable[[Any], bool]
    ) -> None:
        self.interpreter, self.is_constant = interpreter, is_constant
        self.around_node: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered while a node runs
        self.unsupported_reason: str | None = None  # why the graph does not hold for other inputs of these shapes
        self._values: dict[int, tuple[weakref.ref[Any], Value]] = {}  # by the tensor's id
        self._constant_storages: dict[int, Storage] = {}
        self._inputs = [self._new_input(tensor) for tensor in inputs]
        self._nodes: list[Node] = []

    def give_up(self, reason: str) -> None:
        self.unsupported_reason = self.unsupported_reason or reason

    def add(self, operator: Operator, args: dict[str, Any], layer: str) -> Any:
        """Add a node, and return its result on these arguments."""
        node = Node(operator.name, map_leaves(self._argument, args), [], layer, operator.writes)
        node.is_random = is_random(node.op)
        has_symbols = any(isinstance(leaf, SYMBOLS) for leaf in leaves(args))
        node.is_constant = not (has_symbols or node.writes or varies(node)) and all(x.is_constant for x in node.inputs)
        result = self._run(node, args)
        if any(data.is_nested or data.layout != torch.strided for data in map(data_of, tensors_in(result))):
            self.give_up(f"it calls {node.op}, whose result is not a dense tensor")
            return result
        return self._record(node, args, result)

    def _run(self, node: Node, args: dict[str, Any]) -> Any:
        with self.around_node():
            return self.interpreter.run_node(node, args)

    def _record(self, node: Node, args: dict[str, Any], result: Any) -> Any:
        self._bind_outputs(node, args, result)
        place = f"layer {node.layer}" if node.layer else "it"
        if varies(node) and not all(
            is_tensor(leaf) or (leaf is None and (node.outputs or node.writes)) for leaf in leaves(result)
        ):
            self.give_up(f"{place} reads a number from a tensor that depends on the input")
        if varies(node) and has_data_dependent_shape(node.op, args):
            self.give_up(f"{place} calls {node.op}, whose result's shape depends on the input's values")
        self._append(node)
        return result

    def _bind_outputs(self, node: Node, args: dict[str, Any], result: Any, viewed: Storage | None = None) -> None:
        """Makes a value for each tensor of the result. If `viewed` is given, even new memory counts as that storage."""
        is_varying, given = varies(node), zip(tensors_in(args), node.tensor_inputs, strict=True)
        storages = {storage_of(tensor): value.storage for tensor, value in given}
        for value in node.written:
            value.storage.is_written = True
            value.storage.depends_on_input |= is_varying
        for tensor in tensors_in(result):
            storage = storages.setdefault(storage_of(tensor), viewed or Storage(is_varying))
            # A view chosen by an input may cover other elements on the next call, so its whole storage varies.
            storage.depends_on_input |= is_varying
            node.outputs.append(
                self._bind(tensor, Value(type_of(tensor), storage, None, node if node.is_constant else None))
            )

    def _append(self, node: Node) -> None:
        if len(self._nodes) < MOST_NODES:
            self._nodes.append(node)
        else:
            self.give_up(f"it has more than {MOST_NODES:,} nodes")

    def finish(self, outputs: Iterable[Any]) -> Graph:
        values = list(map(self._argument, outputs))
        return Graph(self._inputs, self._nodes, values)

    def value_of(self, leaf: Any) -> Value | None:
        """The value of a tensor that the graph already has, or None."""
        reference, value = self._values.get(id(leaf), (lambda: None, None))
        return value if reference() is leaf else None

    def _argument(self, leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        if value := self.value_of(leaf):
            if isinstance(leaf, QTensor) and type_of(leaf) != value.type:  # only its integers got a new value
                self.give_up("it changes the shape of a quantized tensor in place")
            return value
        if not self.is_constant(leaf):
            self.give_up("it uses a tensor that is neither an input, nor the model's, nor made by an operator")
            self._inputs.append(self._new_input(leaf))
            return self._inputs[-1]
        storage = self._constant_storages.setdefault(storage_of(leaf), Storage(False, is_external=True))
        return self._bind(leaf, Value(type_of(leaf), storage, const=leaf))

    def _new_input(self, tensor: Any) -> Value:
        return self._bind(tensor, Value(type_of(tensor), Storage(depends_on_input=True, is_external=True)))

    def _bind(self, tensor: AnyTensor, value: Value) -> Value:
        self._values[id(tensor)] = weakref.ref(tensor), value  # weakly, or every activation would stay in memory
        return value
