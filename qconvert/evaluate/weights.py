"""Pairs quantized layers with float ones by their weights, since freezing, FX and wrappers change their names."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from qconvert.evaluate.kinds import kind_of
from qconvert.ir import Node
from qconvert.messages import warn
from qconvert.model import Convolution, Embedding, HalfLinear, Layer, Linear, QuantizedArray
from qconvert.model.arrays import Array
from qconvert.script.values import leaves
from qconvert.tensors import storage_of, to_numpy

COMPARED_ROWS = 32
ALIKE, UNLIKE = 0.9, 0.3  # Cosine similarities. Coarse rounding leaves some real layers between the two.
MARGIN = 0.05  # among layers that are this close to the best, only the name decides
SHORTEST_ROW = 4  # shorter rows of weights are often alike by chance
WITH_ONE_WEIGHT = ("convolution", "linear", "embedding", "embedding_bag")

Calls = list[Node]  # the calls of one layer


class WeightMatcher:
    def __init__(self) -> None:
        self._rows_of = cache(_quantized_rows)

    def match(self, quantized: list[Node], floats: list[Node]) -> tuple[dict[Node, Node], dict[Node, str]]:
        """Returns each quantized call's twin, which is the same call in the float model, and why others have none."""
        ours = _by_layer(quantized, [(node.layer, id(_layer(node))) for node in quantized])
        theirs = _by_layer(floats, [(node.layer, *map(storage_of, _weights(node))) for node in floats])
        found = self._twins([calls[0] for calls in ours], [calls[0] for calls in theirs])
        calls_of = {calls[0]: calls for calls in theirs}
        pairs, unpaired = dict[Node, Node](), dict[Node, str]()
        for calls in ours:
            if calls[0] not in found:
                unpaired |= dict.fromkeys(calls, "neither its weights nor its name single out a float layer")
            elif len(twins := calls_of[found[calls[0]]]) != len(calls):
                unpaired |= dict.fromkeys(calls, "the two models do not call it equally often")
            else:
                pairs |= zip(calls, twins, strict=True)
        return pairs, unpaired

    def _twins(self, ours: list[Node], theirs: list[Node]) -> dict[Node, Node]:
        found, by_name_alone, kinds = {}, {}, {twin: kind_of(twin) for twin in theirs}
        for node in ours:
            own_kind = kind_of(node)
            likeness = {twin: self._likeness(node, twin) for twin, kind in kinds.items() if kind == own_kind}
            best = max(likeness.values(), default=0)
            closest = [twin for twin in likeness if best > ALIKE and likeness[twin] >= best - MARGIN]
            named = [twin for twin in closest or likeness if twin.layer == node.layer]
            if len(closest) == 1 or (closest and len(named) == 1):
                found[node] = (named or closest)[0]
            elif len(named) == 1:
                by_name_alone[node] = named[0]
        taken = set(found.values())
        for node, twin in by_name_alone.items():
            if twin not in taken:
                found[node] = twin
                if self._rows_of(_layer(node)) is not None and self._likeness(node, twin) < UNLIKE:
                    warn(node.layer, "its weights are unlike the float layer's. Was the model quantized from these?")
        return found

    def _likeness(self, node: Node, twin: Node) -> float:
        """The median cosine between the rows of two weights. A folded batch norm scales rows, which keeps cosines."""
        layer, weights = _layer(node), _weights(twin)
        if not weights or (rows := self._rows_of(layer)) is None:
            return 0
        weight = weights[0].T if twin.op.startswith("aten::addmm") else weights[0]
        # The whole shapes are not compared, since old releases keep a 1-d convolution's weight as 2-d.
        if weight.shape[:2] != layer.weight.shape[:2] or weight.numel() != np.prod(layer.weight.shape):
            return 0
        cosines = np.abs(np.sum(rows * _unit_rows(to_numpy(weight), layer), 1))[rows.any(1)]  # pruned rows are zero
        return float(np.median(cosines)) if cosines.size else 0


def _by_layer(nodes: list[Node], keys: list[Any]) -> list[Calls]:
    groups: dict[Hashable, Calls] = defaultdict(list)
    for node, key in zip(nodes, keys, strict=True):
        groups[key].append(node)
    return list(groups.values())


def _layer(node: Node) -> Any:
    """The node's packed layer. A recurrent one has several weights, so it gives None and is matched by name."""
    layers = (leaf for leaf in leaves(node.args) if isinstance(leaf, Layer))
    return next(layers, None) if kind_of(node) in WITH_ONE_WEIGHT else None


def _weights(node: Node) -> list[Any]:
    """A float node's weight, if it has just one. It is the last constant, since the input may be constant too."""
    constants = (value.const for value in node.inputs if value.is_constant and kind_of(node) in WITH_ONE_WEIGHT)
    return [x for x in constants if x.ndim > 1 and x.is_floating_point()][-1:]


def _quantized_rows(layer: Any) -> Array | None:
    if not isinstance(layer, Convolution | Linear | HalfLinear | Embedding):
        return None
    rows = _unit_rows(layer.weight.dequantize() if isinstance(layer.weight, QuantizedArray) else layer.weight, layer)
    return rows if rows.shape[1] >= SHORTEST_ROW else None


def _unit_rows(weight: Array, layer: Layer) -> Array:
    """A sample of the weight's output channels, each flattened and normalized to length 1."""
    channels = weight.swapaxes(0, 1) if isinstance(layer, Convolution) and layer.transposed else weight
    chosen = channels[:: max(1, len(channels) // COMPARED_ROWS)]
    rows = chosen.reshape(len(chosen), -1).astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(float).tiny)
