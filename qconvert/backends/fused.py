"""Takes apart the nodes of `fuse_epilogues` and `fuse_float_residuals`, for a backend that has kernels for them."""

from itertools import pairwise
from typing import NamedTuple

from qconvert.backends.rounding import clamp_bounds
from qconvert.ir import Node, Value
from qconvert.tensors import QParams, qparams_of

Bounds = tuple[int, int]


class Clamped(NamedTuple):
    """A node with a quantized result, and the range of integers left by its own ReLU and any clamp after it."""

    node: Node
    qparams: QParams
    bounds: Bounds

    @classmethod
    def of(cls, node: Node, clamp: Node | None = None) -> "Clamped":
        qparams = qparams_of(node.result.type)
        bounds = relu_bounds(qparams, node.args.get("relu", False))
        if clamp is not None:
            low, high = clamp_bounds(qparams, clamp.args["low"], clamp.args["high"])
            bounds = min(max(bounds[0], low), high), min(max(bounds[1], low), high)
        return cls(node, qparams, bounds)


class Fused(NamedTuple):
    first: Clamped  # a layer, or an add
    add: Clamped | None  # adds `other` to the layer's result
    other: Value | None

    @classmethod
    def of(cls, node: Node) -> "Fused":
        graph = node.args["graph"]
        clamp_after = {first: second for first, second in pairwise(graph.nodes) if second.op == "clamp"}
        first, *adds = (Clamped.of(each, clamp_after.get(each)) for each in graph.nodes if each.op != "clamp")
        if not adds:
            return cls(first, None, None)
        return cls(first, adds[0], next(value for value in adds[0].node.inputs if value in graph.inputs))


class FloatResidual(NamedTuple):
    layer: Node
    other: Value  # still quantized
    qparams: QParams
    bounds: Bounds

    @classmethod
    def of(cls, node: Node) -> "FloatResidual":
        layer, dequantize, _add, *relu, quantize = node.args["graph"].nodes
        qparams = qparams_of(quantize.result.type)
        return cls(layer, dequantize.inputs[0], qparams, relu_bounds(qparams, bool(relu)))


def relu_bounds(qparams: QParams, relu: bool) -> Bounds:
    return (qparams.zero_point, qparams.bounds[1]) if relu else qparams.bounds
