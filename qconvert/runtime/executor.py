"""Two ways to run a graph: node by node, for tools that look at each, and as a plan of bound kernels, for speed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from qconvert.backends import Backend, Kernel
from qconvert.backends.graphs import GuardFailed, ranks_of
from qconvert.ir import Graph, Node, TensorType, Value
from qconvert.runtime.aten import aten_operator
from qconvert.runtime.failures import explained
from qconvert.runtime.registry import OPERATORS, Operator
from qconvert.script.values import CONTAINERS, leaves, map_leaves
from qconvert.tensors import data_of, placeholder, tensors_in, type_of, without_repeats


def operator_of(node: Node) -> Operator:
    return OPERATORS.get(node.op) or aten_operator(node.op)


def with_tensors(node: Node, tensor_of: Callable[[Value], Any]) -> dict[str, Any]:
    """A node's arguments, with a tensor for each value."""
    return map_leaves(lambda leaf: tensor_of(leaf) if isinstance(leaf, Value) else leaf, node.args)


class GraphInterpreter:
    """Runs a graph one node at a time. Override `run_node` to check, time or trace each node."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._evaluated: dict[Value, Any] = {}

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        tensors, last_uses = dict(zip(graph.inputs, inputs, strict=True)), graph.last_uses()
        for index, node in enumerate(graph.nodes):
            result = self.run_node(node, with_tensors(node, lambda value: tensors.get(value, value.const)))
            is_number = node.outputs and node.result.is_number
            tensors.update(zip(node.outputs, leaves(result) if is_number else tensors_in(result), strict=True))
            for value in (*node.inputs, *node.outputs):
                if last_uses[value] == index:
                    tensors.pop(value, None)
        return [tensors.get(value, value.const) for value in graph.outputs]

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        operator = operator_of(node)
        return operator.run(self.backend, *operator.split(args))

    def evaluate(self, value: Value) -> Any:
        """The tensor of a constant value."""
        pending = [value]  # not a recursion, since a loop can make a long chain of constants
        while pending:
            node = pending[-1].producer
            if node is None or pending[-1] in self._evaluated:
                pending.pop()
            elif missing := [each for each in node.inputs if each.producer and each not in self._evaluated]:
                pending += missing
            else:
                result = self.run_node(node, with_tensors(node, lambda each: self._evaluated.get(each, each.const)))
                self._evaluated.update(zip(node.outputs, tensors_in(result), strict=True))
        return self._evaluated.get(value, value.const)


def bind_kernel(backend: Backend, node: Node) -> Kernel:
    if kernel := backend.bind(node, _NodeByNode(backend)):
        return kernel
    operator = operator_of(node)
    if node.op in backend.aten_functions:
        operator = replace(operator, function=backend.aten_functions[node.op])
    return operator.kernel(backend, with_tensors(node, lambda value: placeholder(value.type)))


class _NodeByNode(NamedTuple):
    backend: Backend

    def bind(self, graph: Graph) -> Kernel:
        return ExecutionPlan(graph, partial(bind_kernel, self.backend)).run

    def run_noting_types(self, graph: Graph, inputs: Sequence[Any]) -> tuple[list[Any], dict[Value, TensorType]]:
        interpreter = _NotingTypes(self.backend)
        return interpreter.run(graph, inputs), interpreter.types


class _NotingTypes(GraphInterpreter):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.types: dict[Value, TensorType] = {}

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        with explained(node.op.partition(".")[0], node.layer, list(args.values())):
            result = super().run_node(node, args)
        self.types.update(zip(node.outputs, map(type_of, checked_outputs(result, ranks_of(node))), strict=True))
        return result


def checked_outputs(result: Any, ranks: list[int | None]) -> list[Any]:
    """Flattens a result, and checks its count and ranks, which for `unbind` or `squeeze` depend on the sizes."""
    found = [leaf for leaf in leaves(result) if leaf is not None]
    if [getattr(leaf, "ndim", None) for leaf in found] != ranks:
        raise GuardFailed
    return found


def _only_tensors(kernel: Kernel, *inputs: Any) -> list[Any]:
    """Drops the numbers that a constant node returns, since the graph holds them as literals."""
    return tensors_in(kernel(*inputs))


class BoundNode(NamedTuple):
    kernel: Kernel
    inputs: list[int]  # the slots that hold its tensors and numbers
    outputs: list[int]
    ranks: list[int | None]
    released: list[int]  # the slots that no later instruction needs
    overwritten: list[int]  # the slots of the caller's or the model's tensors that it changes
    op: str
    layer: str


class ExecutionPlan:
    """A graph with each node bound to its kernel. Several threads may run it at once."""

    def __init__(self, graph: Graph, bind: Callable[[Node], Kernel], may_fail: bool = False) -> None:
        """With `may_fail`, a failed guard makes the plan undo its writes and restore the random generator's state."""
        last_uses = graph.last_uses()
        slots = {value: slot for slot, value in enumerate(dict.fromkeys([*graph.inputs, *last_uses]))}
        self._constants = [value.const for value in slots][len(graph.inputs) :]
        self._outputs = [slots[value] for value in graph.outputs]
        self._restores_random_state = may_fail and any(node.is_random for node in graph.nodes)
        self.instructions = []
        for index, node in enumerate(graph.nodes):
            inputs, outputs = [slots[value] for value in node.inputs], [slots[value] for value in node.outputs]
            ended = (value for value in {*node.inputs, *node.outputs} if last_uses[value] == index)
            released = [slots[value] for value in ended if not value.is_number]
            overwritten = [slots[value] for value in node.written if may_fail and value.storage.is_external]
            kernel = partial(_only_tensors, bind(node)) if node.is_constant else bind(node)
            op = node.args["name"] if node.op == "adapter" else node.op
            self.instructions.append(
                BoundNode(kernel, inputs, outputs, ranks_of(node), released, overwritten, op, node.layer)
            )

    def run(self, inputs: list[Any]) -> list[Any]:
        slots, backups = inputs + self._constants, []  # type: ignore[var-annotated]
        random_state = torch.get_rng_state() if self._restores_random_state else None
        try:
            self._run(slots, backups)
        except GuardFailed:
            for tensor, before in reversed(backups):
                tensor.copy_(before)
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        return list(map(slots.__getitem__, self._outputs))

    def _run(self, slots: list[Any], backups: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        value_in = slots.__getitem__
        for kernel, inputs, outputs, ranks, released, overwritten, op, layer in self.instructions:
            if overwritten:
                backups += [(data, data.clone()) for data in (without_repeats(data_of(slots[x])) for x in overwritten)]
            try:
                result = kernel(*map(value_in, inputs))
            except GuardFailed:
                raise
            except Exception:
                with explained(op.partition(".")[0], layer, [slots[slot] for slot in inputs]):
                    raise
            if isinstance(result, CONTAINERS):
                for slot, output in zip(outputs, checked_outputs(result, ranks), strict=True):
                    slots[slot] = output
            elif outputs:
                slots[outputs[0]] = result
                if ranks[0] is not None and result.ndim != ranks[0]:
                    raise GuardFailed
            for slot in released:
                slots[slot] = None
