"""Fuses each layer with its ReLU and its residual add. A tensor that only layers read is stored as int8."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from qconvert import passes
from qconvert.backends import rounding
from qconvert.backends.exact import Kernel
from qconvert.backends.fused import FloatResidual, Fused
from qconvert.backends.graphs import NodeByNode
from qconvert.backends.triton import elementwise, formulas, strides
from qconvert.backends.triton.backend import TritonOperators
from qconvert.backends.triton.formulas import Binary, Operand, Quantizing
from qconvert.ir import Graph, Node, Value
from qconvert.ir.ops import op_def
from qconvert.passes.subgraphs import subgraph_node
from qconvert.tensors import QTensor, as_unsigned, qparams_of

FUSED_OPS = ("fused", "float_residual")


class Triton(TritonOperators):
    fuses_operators = True

    def optimize(self, graph: Graph) -> Graph:
        fuse_float_residuals = partial(passes.fuse_float_residuals, can_compile=_is_quint8)
        return passes.run_passes(graph, [fuse_float_residuals, passes.fuse_epilogues, _keep_layers, _hold_as_int8])

    def bind(self, node: Node, fallback: NodeByNode) -> Kernel | None:
        if node.op not in FUSED_OPS:
            return None
        return _FusedKernel(self, node, (_layer_kernel if _is_layer(node) else _add_kernel)(self, node), fallback)


def _is_quint8(node: Node) -> bool:
    return all(value.type.dtype == "quint8" and value.type.scale for value in (*node.inputs, *node.outputs))


def _keep_layers(graph: Graph) -> Graph:
    """Makes each static layer on quint8 a fused node, and unfuses the nodes that have no kernel here."""
    nodes = []
    for node in graph.nodes:
        if op_def(node.op).mode == "static" and _is_quint8(node):
            nodes.append(subgraph_node("fused", [node], node.outputs))
        else:
            nodes += node.args["graph"].nodes if node.op == "fused" and not _is_quint8(node) else [node]
    return replace(graph, nodes=nodes)


def _is_layer(node: Node) -> bool:
    return node.op in FUSED_OPS and node.args["graph"].nodes[0].op != "add"


def _hold_as_int8(graph: Graph) -> Graph:
    """Marks the results that only layers read. Stored as int8, they spare those layers many subtractions of 128."""
    seen_by_others = {*graph.outputs, *(value for node in graph.nodes if not _is_layer(node) for value in node.inputs)}

    def marked(node: Node) -> Node:
        return replace(node, args=node.args | {"as_int8": node.outputs[0] not in seen_by_others})

    return replace(graph, nodes=[marked(node) if _is_layer(node) else node for node in graph.nodes])


Attempt = Callable[[dict[Value, torch.Tensor]], QTensor | None]


class _FusedKernel:
    """Tries the fused kernel. If that does not apply, as for an add that broadcasts, runs the nodes one by one."""

    def __init__(self, backend: TritonOperators, node: Node, attempt: Attempt, fallback: NodeByNode) -> None:
        self._backend, self._graph, self._attempt, self._fallback = backend, node.args["graph"], attempt, fallback

    def __call__(self, *tensors: QTensor) -> QTensor:
        given = {value: x.data for value, x in zip(self._graph.inputs, tensors, strict=True)}
        result = self._attempt(given) if self._backend.takes(*tensors) else None
        return result or self._one_by_one(list(map(as_unsigned, tensors)))[0]

    @cached_property
    def _one_by_one(self) -> Kernel:
        return self._fallback.bind(self._graph)


def _add_kernel(backend: TritonOperators, node: Node) -> Attempt:
    add, rule = Fused.of(node).first, backend.engine.rounding()
    a, b = add.node.inputs
    left, right = qparams_of(a.type), qparams_of(b.type)

    def attempt(given: dict[Value, torch.Tensor]) -> QTensor:
        how = formulas.addition(left, right, *add[1:], rule, given[a].shape != given[b].shape)
        return QTensor.of(add.qparams, elementwise.binary(given[a], given[b], *how))

    return attempt


def _layer_kernel(backend: TritonOperators, node: Node) -> Attempt:
    first, *followers = node.args["graph"].nodes
    x, target = first.inputs[0], qparams_of(node.result.type)
    (packed, layer), source = backend.packed(first.args["layer"], len(x.type.shape) - 2), qparams_of(x.type)
    rule, other = backend.engine.rounding(layer), None
    if node.op == "float_residual":
        _, other, _, bounds = FloatResidual.of(node)
        scale, zero_point, _dtype = qparams_of(other.type)
        residual = Operand(rounding.single(scale), float(zero_point))
        constants = Binary(Operand(1.0, 0.0), residual, Quantizing.of(target, bounds, backend.engine.input_rounding()))
        finish = packed.to_float(source.scale, rule).with_residual(constants, "float add")
    else:
        own, add, other = Fused.of(node)
        finish = packed.requantizing(source, own.qparams, own.bounds, rule)
        if add and other:
            how = formulas.addition(own.qparams, qparams_of(other.type), target, add.bounds, backend.engine.rounding())
            finish = finish.with_residual(*how)
    dtype, shift = (torch.int8, -128) if node.args["as_int8"] else (torch.uint8, 0)

    def attempt(given: dict[Value, torch.Tensor]) -> QTensor | None:
        if not (shape := packed.result_shape(given[x].shape)):
            return None
        result, residual = packed.empty_result(shape, given[x], dtype), given[other] if other else None
        if residual is not None and not strides.is_laid_out_as(residual, result):
            return None
        if followers and 1 in shape:  # a clamp or an add then gives its result other strides than the layer does
            result = strides.empty_for_elementwise([result] if residual is None else [result, residual], dtype)
        packed.run(backend.static_input(packed, given[x], source.zero_point), finish, result, residual)
        return QTensor(result, target.scale, target.zero_point + shift)

    return attempt
