"""Finds, for each quantized node, the nodes of the float model that it stands for.

A layer is found by its weights or its name. Any other node is found by the layers that its inputs come from, since
tracing and FX lose its name.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from qconvert.evaluate.kinds import RECURRENT_AND_BAGS, WEIGHTED, kind_of
from qconvert.evaluate.recording import OVERWRITTEN, activations
from qconvert.evaluate.weights import WeightMatcher
from qconvert.ir import Graph, Node, Value
from qconvert.runtime import QTensor
from qconvert.runtime.executor import GraphInterpreter, with_tensors
from qconvert.tensors import tensors_in


@dataclass
class Pair:
    node: Node
    result: Value  # in the quantized model
    chain: list[Node]  # the float nodes, each fed by the one before. It is empty for a quantize node.
    expected: Value  # in the float model


class Pairing:
    """Each node with weights or a scale of its own is in `pairs`, or in `unpaired` with the reason."""

    def __init__(self, quantized: Graph, floats: Graph, matcher: WeightMatcher, interpreter: GraphInterpreter) -> None:
        self.pairs: dict[Node, Pair] = {}
        self._quantized, self._floats, self._interpreter = quantized, floats, interpreter
        self._producers = {value: node for node in quantized.nodes for value in node.outputs}
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in (*quantized.nodes, *floats.nodes):
            for value in activations(node) if node.op != OVERWRITTEN else ():
                self._users[value].append(node)

        nodes = list(filter(is_quantized, quantized.nodes))
        layers = [node for node in nodes if kind_of(node) in WEIGHTED]
        twins, self.unpaired = matcher.match(layers, [node for node in floats.nodes if kind_of(node) in WEIGHTED])
        for node, twin in twins.items():
            self._pair(node, twin)
        self._twins = self._by_data_flow(twins)
        for node in (node for node in nodes if kind_of(node) not in WEIGHTED):
            if node.op == "quantize":
                self._pair_quantize(node)
            elif node in self._twins:
                self._pair(node, self._twins[node])
            else:
                self.unpaired[node] = f"the layers before it do not single out a float {kind_of(node)}"

    def rerun(self, node: Node, inputs: list[Tensor]) -> Tensor:
        """Runs a float node on other inputs, and returns its first output. It gets copies, as it may work in place."""
        given = iter(inputs)

        def tensor_of(value: Value) -> Tensor:
            if not value.is_constant:
                return next(given).clone()
            return value.const if kind_of(node) in WEIGHTED else value.const.clone()

        return tensors_in(self._interpreter.run_node(node, with_tensors(node, tensor_of)))[0]

    def _pair(self, node: Node, twin: Node) -> None:
        chain, result = [twin], node.outputs[0]
        if rounding := self._user(result, "fake_quantize_dynamic"):
            result = rounding.outputs[0]
        if norm := self._folded_norm(node, result, twin):
            chain.append(norm)
        relu, has_relu = self._sole_user(chain[-1], "clamp"), node.args.get("relu")
        # A state dict or PT2E shows a fused ReLU only by a range that starts at zero.
        if relu and (has_relu or _starts_at_zero(result.const)) and self._is_relu_or_relu6(relu):
            chain.append(relu)
            result = clamp.outputs[0] if (clamp := self._user(result, "clamp")) else result
        elif has_relu:
            self.unpaired[node] = "it has a fused ReLU, and none follows it in the float model"
            return
        if _shapes([node.outputs[0], *activations(node)]) != _shapes([chain[-1].outputs[0], *activations(twin)]):
            self.unpaired[node] = "its input or output has another shape in the float model"
        else:
            self.pairs[node] = Pair(node, result, chain, chain[-1].outputs[0])

    def _pair_quantize(self, node: Node) -> None:
        given = activations(node)[0]
        source = self._producers.get(given)
        if source is None:  # it quantizes an input of the model
            expected = given
        elif source in self.pairs and given is source.outputs[0]:
            expected = self.pairs[source].expected
        elif twin := self._twins.get(source):
            norm = self._folded_norm(source, given, twin)
            expected = norm.outputs[0] if norm else twin.outputs[source.outputs.index(given)]
        else:
            self.unpaired[node] = "the tensor that it quantizes was not found in the float model"
            return
        self.pairs[node] = Pair(node, node.outputs[0], [], expected)

    def _by_data_flow(self, layers: dict[Node, Node]) -> dict[Node, Node]:
        """Pairs nodes of the same kind and shape that the same layers feed, in order, if both models have as many."""
        numbers = {node: number for number, pair in enumerate(layers.items()) for node in pair}
        fused = {node for pair in self.pairs.values() for node in pair.chain}
        ours, theirs = (_grouped(each, numbers, fused) for each in (self._quantized, self._floats))
        alike = ((nodes, theirs[key]) for key, nodes in ours.items() if len(nodes) == len(theirs[key]))
        return layers | {node: twin for nodes, twins in alike for node, twin in zip(nodes, twins, strict=True)}

    def _folded_norm(self, node: Node, result: Value, twin: Node) -> Node | None:
        """The batch norm that follows the float layer, if none follows the quantized one."""
        may_hold_norm = kind_of(node) in ("convolution", "linear") and not self._user(result, "batch_norm")
        return self._sole_user(twin, "batch_norm") if may_hold_norm else None

    def _user(self, value: Value, kind: str) -> Node | None:
        """A node of this kind that takes the value, as it is or quantized."""
        users = self._users[value]
        later = [node for user in users if user.op == "quantize" for node in self._users[user.outputs[0]]]
        return next((node for node in (*users, *later) if kind_of(node) == kind), None)

    def _sole_user(self, node: Node, kind: str) -> Node | None:
        users = self._users[node.outputs[0]]
        return users[0] if len(users) == 1 and kind_of(users[0]) == kind and len(activations(users[0])) == 1 else None

    def _is_relu_or_relu6(self, clamp: Node) -> bool:
        return len(clamp.inputs) == 1 and self.rerun(clamp, [torch.tensor(-1.0)]).item() == 0


def is_quantized(node: Node) -> bool:
    """Whether the node has quantized weights, or rounds to a scale of its own."""
    if "::" in node.op:
        return node.op in RECURRENT_AND_BAGS
    is_rescaling = "scale" in node.args and node.op not in ("make_quantized", "assemble")
    return kind_of(node) in WEIGHTED or (is_rescaling and node.outputs[0].type.scale is not None)


def _grouped(graph: Graph, layers: dict[Node, int], left_out: set[Node]) -> dict[Hashable, list[Node]]:
    """Groups the nodes other than `layers` by their kind, the layers that their inputs come from, and their shapes."""
    sources = dict.fromkeys(graph.inputs, 0)  # each value's bit mask of the nearest paired layers that feed it
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        inputs = [sources[value] for value in activations(node)]
        sources |= dict.fromkeys(node.outputs, 1 << layers[node] if node in layers else reduce(or_, inputs, 0))
        if node not in layers and node not in left_out and node.op != OVERWRITTEN:
            order = sorted(inputs) if kind_of(node) in ("add", "mul") else inputs
            groups[kind_of(node), tuple(order), tuple(_shapes(node.outputs))].append(node)
    return groups


def _shapes(values: list[Value]) -> list[tuple[int, ...]]:
    """A tensor of indices counts as flat, since a float EmbeddingBag flattens it."""
    tensors = (value.const for value in values)
    return [(x.numel(),) if isinstance(x, Tensor) and not x.is_floating_point() else tuple(x.shape) for x in tensors]


def _starts_at_zero(x: Tensor | QTensor) -> bool:
    return isinstance(x, QTensor) and x.zero_point == x.qparams.bounds[0]
