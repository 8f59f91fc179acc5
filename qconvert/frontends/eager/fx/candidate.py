"""The converted graph that one recipe gives, the keys that it needs, and the module that runs it."""

import copy
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from qconvert.errors import about
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.fx.lowering import QUANTIZE, ObserverReplacer, QuantizedCall
from qconvert.frontends.eager.fx.module import ConvertedGraph
from qconvert.frontends.eager.fx.patterns import FIXED, target_of
from qconvert.frontends.eager.fx.placement import Observer, Placement
from qconvert.frontends.eager.fx.recipes import Recipe
from qconvert.frontends.eager.quantized_modules import Quantize, QuantizedModule
from qconvert.frontends.eager.tensor_subclass import apply
from qconvert.model import Convolution, Linear
from qconvert.model.arrays import check_scale, require
from qconvert.model.tree import join

PARTS = ("scale", "zero_point")


class GraphOperator(QuantizedModule):
    """A quantized operator that the graph calls as a function, with the graph's own scale."""

    operator: str
    after: tuple[Any, ...]
    packed = ""  # the key of `layer`
    layer: Convolution | Linear

    def forward(self, x: Any, *others: Any) -> Tensor:
        layers = [self.layer] if self.packed else []
        return apply(self.operator, x, *layers, *others, *self.output or (), *self.after)


class Candidate:
    def __init__(self, fused: Graph, recipe: Recipe, module: nn.Module, owner: str, entries: Entries) -> None:
        self.graph, self.module, self.owner, self.entries = copy.deepcopy(fused), module, owner, entries
        Placement(self.graph, recipe).run()
        observed = {node.target: _origin(node) for node in self.graph.nodes if isinstance(node.target, Observer)}
        (replacer := ObserverReplacer(self.graph, module)).run()
        nodes, self.faults = list(self.graph.nodes), replacer.faults
        self.calls: dict[Node, QuantizedCall] = {node: node.meta["call"] for node in nodes if "call" in node.meta}
        in_floats = (node for node in nodes if target_of(node) in FIXED and not node.meta.get("is_lowered"))
        self.in_floats = {node.target if node.op == "call_module" else node.name for node in in_floats}
        # Each key that the graph needs, with the node whose result it quantizes.
        self.places = {call.packed: "" for call in self.calls.values() if call.packed}
        self.fixed: dict[str, bool] = {}  # for each scale that is known beforehand, whether the file has that value
        for observer in (call.output for call in self.calls.values() if isinstance(call.output, Observer)):
            self.places |= {observer.key(part): observed[observer] for part in PARTS}
            if isinstance(observer.kind, tuple):
                saved: list[Any] = [entries.values.get(join(owner, observer.key(part))) for part in PARTS]
                self.fixed[join(owner, observer.key("scale"))] = all(map(np.array_equal, saved, observer.kind))

    def misfits(self, keys: set[str]) -> dict[str, list[str]]:
        # `_metadata` lists even the modules without state. One that it lacks was fused into a layer by another backend.
        called = [join(self.owner, str(node.target)) for node in self.graph.nodes if node.op == "call_module"]
        is_listed = self.owner in self.entries.versions
        absent = [name for name in called if is_listed and name not in self.entries.versions]
        return {
            "missing from the file": [*(join(self.owner, key) for key in self.places if key not in keys), *absent],
            "unexpected": [join(self.owner, key) for key in sorted(keys - self.places.keys())],
            "not the fixed scale of its operator": [key for key, fits in self.fixed.items() if not fits],
            "unclear": self.faults,
        }

    def build(self) -> ConvertedGraph:
        for node, call in self.calls.items():
            name = node.name
            while hasattr(self.module, name) or self.entries.holds(join(self.owner, name)):
                name += "_"
            self.module.add_module(name, self._module_for(call, join(self.owner, name)))
            node.op, node.target = "call_module", name
        traced = GraphModule(self.module, self.graph)  # which keeps only what it uses
        return ConvertedGraph(traced, self.module, [str(node.target) for node in self.calls])

    def _module_for(self, call: QuantizedCall, name: str) -> QuantizedModule:
        output = self._output(call.output) if isinstance(call.output, Observer) else call.output
        if call.operator == QUANTIZE:
            return Quantize(nn.Identity(), name, output)
        made = GraphOperator(nn.Identity(), name, output)
        made.operator, made.after = call.operator, call.after
        made.packed = call.packed and join(self.owner, call.packed)
        if call.packed and not self.entries.take(
            self.owner, call.packed, Linear if "linear" in call.operator else Convolution
        ):
            self.entries.miss(made.packed, f"as the weight of {call.operator}")
        return made

    def _output(self, observer: Observer) -> tuple[float, int]:
        scale, zero_point = (self.entries.take(self.owner, observer.key(part), np.ndarray) for part in PARTS)
        with about(layer=join(self.owner, observer.key("scale"))):
            are_numbers = all(each is not None and each.size == 1 for each in (scale, zero_point))
            is_valid = are_numbers and scale.dtype.kind == "f" and zero_point.dtype.kind in "iu"
            require(is_valid, "its scale or zero point is not one number")
            check_scale(scale)
        return float(scale.item()), int(zero_point.item())


def _origin(observer: Node) -> str:
    """The name of the node that is observed. It makes no difference whether that is before or after a `reshape`."""
    node = observer.all_input_nodes[0]
    while target_of(node) == "reshape":
        node = node.all_input_nodes[0]
    return node.name
