"""Replaces the observers, and the float operators between them, with quantized operators, as `convert_fx` does."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from qconvert.frontends.eager.fx import patterns
from qconvert.frontends.eager.fx.patterns import FIXED, target_of
from qconvert.frontends.eager.fx.placement import Observer, is_configured, observer_of
from qconvert.frontends.eager.fx.recipes import Role
from qconvert.model.rescaling import RESCALED

QUANTIZE = "quantize"


class QuantizedCall(NamedTuple):
    """The quantized operator that a node will call, and what it needs from the file. It is kept in `meta["call"]`."""

    operator: str
    output: Observer | tuple[float, int] | None = None  # gives the scale and zero point after the arguments
    after: tuple[Any, ...] = ()  # the arguments that follow those
    packed: str = ""  # the key of the packed layer, which follows the input


def _placeholder(*args: Any) -> Tensor:
    """The target of a node with a `QuantizedCall`, until `Candidate.build` puts a module in its place."""
    raise NotImplementedError


class ObserverReplacer:
    """Changes the graph in place. `faults` lists the reasons why no state dict could fit the result."""

    def __init__(self, graph: Graph, modules: nn.Module) -> None:
        self.graph, self.modules, self.faults = graph, modules, list[str]()
        self.integers: dict[Node, Node] = {}  # maps each dequantize to its input
        self._packed_counts: Counter[str] = Counter()

    def run(self) -> None:
        self._drop_unused()
        for node in list(self.graph.nodes):
            if observer := observer_of(node):
                integers = self._quantized(node, node.all_input_nodes[0], observer)
                node.op, node.target, node.args = "call_method", "dequantize", (integers,)
                self.integers[node] = integers
        self._drop_unused()
        for node in list(self.graph.nodes):
            is_static = node.meta.get("role") is Role.STATIC and target_of(node) in patterns.WEIGHTED
            if is_static and not node.meta.get("is_lowered"):
                self.faults.append(f"{node.target} is quantized, and nothing quantizes its input")
            if node.meta.get("has_relu"):
                users = list(node.users)
                with self.graph.inserting_after(node):
                    relu = self.graph.call_function(torch.relu, (node,))
                for user in users:
                    user.replace_input_with(node, relu)

    def _drop_unused(self) -> None:
        for node in reversed(list(self.graph.nodes)):
            is_check = getattr(node.target, "__name__", "") == "_assert"
            if not (node.users or node.op in ("placeholder", "output") or is_check):
                self.graph.erase_node(node)

    def _quantized(self, at: Node, node: Node, observer: Observer) -> Node:
        """Returns a node that gives the result of `node`, quantized. New nodes are inserted before `at`."""
        has_relu = target_of(node) in {*patterns.RELUS, torch.relu} and bool(node.args)
        core: Any = node.args[0] if has_relu else node
        kind, suffix = target_of(core), "_relu" * has_relu
        if kind in patterns.BINARY and is_configured(core) and (operands := self._operands(core.args[:2])):
            output = observer if all(isinstance(each, Node) for each in operands) else None
            return self._add(at, QuantizedCall(f"quantized::{patterns.BINARY[kind]}{suffix}", output), operands)
        if kind in patterns.WEIGHTED_FUNCTIONS and is_configured(core) and (operands := self._operands(core.args[:2])):
            stem = core.meta["scope"].replace(".", "_")
            packed = f"{stem}_packed_weight_{self._packed_counts[stem]}"
            self._packed_counts[stem] += 1
            name = f"quantized::{patterns.WEIGHTED_FUNCTIONS[kind]}{suffix}"
            return self._add(at, QuantizedCall(name, observer, packed=packed), operands[:1])
        if has_relu and kind is nn.Linear and self._single(at, core, observer):
            return core  # torch drops the ReLU, since the layer's range starts at 0
        return self._single(at, node, observer) or self._add(at, QuantizedCall(QUANTIZE, observer), [node])

    def _single(self, at: Node, node: Node, observer: Observer) -> Node | None:
        """Lowers a call whose first argument holds all its quantized inputs. Returns None if it stays float."""
        kind = target_of(node)
        first: Any = next(iter((*node.args, *node.kwargs.values())), None)
        inputs = list(first) if isinstance(first, list | tuple) else [first]
        if not all(isinstance(each, Node) and each in self.integers for each in inputs):
            return None
        if kind in patterns.RESCALING_FUNCTIONS:
            before, after = (names.split() for names in RESCALED[kind.__name__])
            given = dict(zip([*before, *after], node.args[1:], strict=False)) | node.kwargs
            call = QuantizedCall(f"quantized::{kind.__name__}", observer, tuple(given[name] for name in after))
            return self._add(at, call, [self.integers[first], *(given[name] for name in before)])
        if kind is nn.Softmax:
            dim = self.modules.get_submodule(str(node.target)).dim
            if dim is None or node.meta["role"] is not Role.STATIC:
                self.faults.append(
                    f"{node.target} is a Softmax without a dim, or with a scale that torch does not save"
                )
            return self._add(at, QuantizedCall("quantized::softmax", FIXED[kind]), [self.integers[first], dim])
        has_own_scale = node.op == "call_module" and (kind in patterns.OWN_SCALE or kind in patterns.WEIGHTED)
        if not (kind in patterns.ON_INTEGERS or (has_own_scale and node.meta["role"] is Role.STATIC)):
            return None
        for each in inputs:
            node.replace_input_with(each, self.integers[each])
        node.meta["is_lowered"] = True
        return node

    def _operands(self, args: Any) -> list[Any] | None:
        """The two operands, with each `dequantize` replaced by its input. None if any other node is among them."""
        nodes = [each for each in args if isinstance(each, Node)]
        if len(args) != 2 or not nodes or not all(each in self.integers for each in nodes):
            return None
        return [self.integers[each] if isinstance(each, Node) else each for each in args]

    def _add(self, at: Node, call: QuantizedCall, args: list[Any]) -> Node:
        with self.graph.inserting_before(at):
            node = self.graph.create_node("call_function", _placeholder, tuple(args), name=call.operator.split(":")[-1])
        node.meta["call"] = call
        return node
