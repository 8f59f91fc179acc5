"""Places the observers that `prepare_fx` would, and gives each the name under which `convert_fx` saves its scale."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from qconvert.frontends.eager.fx import patterns
from qconvert.frontends.eager.fx.patterns import FIXED, lacks_tensors, sole_user, target_of
from qconvert.frontends.eager.fx.recipes import Recipe, Role, role_of

CALIBRATED, WEIGHT = "calibrated", "weight"  # kinds of observer, besides the values of FIXED


@dataclass(eq=False)
class Observer:
    """The target of a node that stands for a quantize and a dequantize."""

    kind: Any
    stem: str = ""  # its keys are `stem`_scale_`index` and `stem`_zero_point_`index`
    index: int = 0
    __name__ = "observer"

    def __call__(self, x: Any) -> Any:
        return x

    def key(self, part: str) -> str:
        return f"{self.stem}_{part}_{self.index}"


def observer_of(node: Any) -> Observer | None:
    return node.target if isinstance(node, Node) and isinstance(node.target, Observer) else None


def is_configured(node: Node) -> bool:
    return node.meta.get("role") is not Role.UNCONFIGURED


class Placement:
    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self.graph, self.recipe = graph, recipe
        self.nodes = list(graph.nodes)
        self.sizes = {node for node in self.nodes if lacks_tensors(node)}
        self.quantized: set[Node] = set()  # the nodes whose results `prepare_fx` takes to be quantized

    def run(self) -> None:
        for node in self.nodes:
            node.meta["role"] = role_of(node, self.recipe)
            for argument in node.args[patterns.UNOBSERVED.get(target_of(node), slice(0))]:
                map_arg(argument, self.sizes.add)
        joined: set[Node] = set()
        for node in self.nodes:
            if node.meta["role"] is Role.DYNAMIC:
                self.quantized.add(node)
            elif node.meta["role"] is Role.STATIC and node not in self.sizes and node not in joined:
                joined.add(last := self._last_of_pattern(node))
                self._observe(node, last)
        counts: Counter[str] = Counter()
        for node in self.graph.nodes:
            if observer := observer_of(node):
                observer.stem = _stem(node).replace(".", "_")
                observer.index = counts[observer.stem]
                counts[observer.stem] += 1

    def _last_of_pattern(self, node: Node) -> Node:
        """The ReLU that is quantized together with this node, if `fuse` has left one. Otherwise the node itself."""
        if target_of(node) is nn.Linear and not node.meta.get("has_relu"):
            return sole_user(node, patterns.RELUS) or node
        name = patterns.BINARY.get(target_of(node)) or patterns.WEIGHTED_FUNCTIONS.get(target_of(node))
        if name is None or name == "matmul" or "transpose" in name:
            return node
        return sole_user(node, patterns.RELUS | ({torch.relu} if name in ("add", "mul") else set())) or node

    def _observe(self, node: Node, last: Node) -> None:
        target = target_of(node)
        kind = FIXED.get(target, CALIBRATED) if self.recipe.is_default else CALIBRATED
        reuses_input = target == "reshape" and self.recipe.is_default
        operands = sum(isinstance(each, Node) and each not in self.sizes for each in node.args)
        is_sharing = target in patterns.SHARING or (patterns.BINARY.get(target) in ("add", "mul") and operands == 1)
        if target in patterns.WEIGHTED_FUNCTIONS:
            node.args = (self._input(node.args[0], kind), self._input(node.args[1], WEIGHT), *node.args[2:])
        elif target in patterns.NORM_FUNCTIONS:
            node.args = (self._input(node.args[0], kind), *node.args[1:])
        elif not reuses_input:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda each: self._input(each, kind))
        self.quantized.add(last)
        if not is_sharing or _follows_an_observer(node):
            users, observed = list(last.users), self._insert(last, kind)
            for user in users:
                user.replace_input_with(last, observed)

    def _input(self, node: Any, kind: Any) -> Any:
        if node in self.sizes or (kind != WEIGHT and (node in self.quantized or observer_of(node))):
            return node
        existing = (user for user in node.users if (found := observer_of(user)) and _is_alike(found.kind, kind))
        return next(existing, None) or self._insert(node, kind)

    def _insert(self, node: Node, kind: Any) -> Node:
        with self.graph.inserting_after(node):
            return self.graph.call_function(Observer(kind), (node,))


def _is_alike(kind: Any, other: Any) -> bool:
    """`prepare_fx` reuses any observer of the same class."""
    return kind == other or (isinstance(kind, tuple) and isinstance(other, tuple))


def _follows_an_observer(node: Node) -> bool:
    """Whether the chain of first arguments leads to an observer. If not, `prepare_fx` has none to share with it."""
    value: Any = next((each for each in node.args if isinstance(each, Node | list | tuple)), None)
    value = value[0] if isinstance(value, list | tuple) else value
    while isinstance(value, Node) and not observer_of(value):
        value = next((each for each in value.args if isinstance(each, Node)), None)
    return isinstance(value, Node)


def _stem(node: Node) -> str:
    observed = node.all_input_nodes[0]
    if is_configured(observed):
        return observed.meta.get("scope", "")
    users = [user for user in node.users if user.target is F.linear] or list(node.users)
    return f"{users[0].meta.get('scope', '')}_input"
