"""Gathers the nodes that have native kernels, and compiles each run of them into one call."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from qconvert import passes
from qconvert.backends.exact import Kernel
from qconvert.backends.graphs import GuardFailed, NodeByNode
from qconvert.backends.native import programs
from qconvert.backends.native.backend import NativeOperators
from qconvert.backends.native.calls import (
    Compiled,
    NativeCall,
    declare_input,
    declare_output,
    guard_layout,
)
from qconvert.backends.native.lowering import (
    PERMUTES,
    RESHAPES,
    RULES,
    SPLITS,
    NativeLowering,
    permutation,
    split_axis,
)
from qconvert.backends.native.programs.sizes import guard, maximum
from qconvert.backends.native.programs.values import extent, supported
from qconvert.ir import Graph, Node, TensorType, Value
from qconvert.ir.ops import op_def
from qconvert.tensors import AnyTensor, type_of

VIEWS = RESHAPES.keys() | PERMUTES | SPLITS  # each gives a view, unless the strides force a copy
SLICE_BYTES = 1 << 19  # the size of a slice's largest tensor, chosen so that it stays in a core's own cache
MOST_SLICED_WEIGHTS = 1 << 25  # each slice reads all weights, which is cheap only from the shared cache
PAIRED_WEIGHTS = 8  # if the weights are so many times a sample's largest tensor, a slice holds two samples
# These call the same kernels as `torch.ops.aten` does, and parse their arguments in half the time.
PYTHON_BINDINGS = {
    **{
        f"aten::{overload}": getattr(torch, overload.partition(".")[0])
        for overload in """add.Tensor batch_norm cat chunk conv1d conv2d div.Scalar div.Tensor embedding index_select
        layer_norm log1p matmul mul.Scalar mul.Tensor neg permute pow.Tensor_Scalar relu reshape select.int sigmoid
        softmax.int sqrt squeeze.dim stack sub.Tensor tanh transpose.int unsqueeze""".split()
    },
    **{
        f"aten::{name}": getattr(torch.Tensor, name.partition(".")[0]) for name in ("add_.Tensor", "contiguous", "view")
    },
    **{f"aten::{name}": getattr(functional, name) for name in ("gelu", "linear", "scaled_dot_product_attention")},
}
Types = dict[Value, TensorType]


class Native(NativeOperators):
    fuses_operators = True
    aten_functions = PYTHON_BINDINGS

    def optimize(self, graph: Graph) -> Graph:
        can_compile = partial(_has_kernel, self)
        fuse = partial(passes.fuse_float_residuals, can_compile=can_compile)
        partition = partial(passes.partition, can_compile=can_compile, is_view=_is_view)
        return passes.run_passes(graph, [fuse, passes.gather_dynamic_layers, partition])

    def bind(self, node: Node, fallback: NodeByNode) -> Kernel | None:
        if node.op != "subgraph":
            return None
        first, *others = (graph := node.args["graph"]).nodes
        if not others and first.op == "linear_dynamic":  # its own kernel is the same program, and is built already
            x, layer, reduce_range = first.args.values()
            call, checked = self.dynamic_call(layer, len(x.type.shape), reduce_range), fallback.bind(graph)
            return lambda x: (call(x) or checked([x]))[0]
        return Subgraph(self, graph, fallback)


class Subgraph:
    """The kernel of a `subgraph` node.

    Sizes of 1 and memory formats change how torch rounds, and the strides of its results. So for each new pattern of
    them the nodes run one by one, and a program is built from what they gave.
    """

    def __init__(self, backend: NativeOperators, graph: Graph, fallback: NodeByNode) -> None:
        self._backend, self._fallback = backend, fallback
        self._fused = passes.run_passes(graph, [passes.fuse_epilogues])
        parts = (node.args["graph"].nodes if node.op == "float_residual" else [node] for node in graph.nodes)
        self._graph = Graph(graph.inputs, [node for nodes in parts for node in nodes], graph.outputs)
        self.call = NativeCall()
        self._add_program({value: value.type for value in self._graph.last_uses()})

    def __call__(self, *tensors: AnyTensor) -> Any:
        results = self.call(*tensors) or self._run_and_compile(tensors)
        return results[0] if len(results) == 1 else results

    def seconds_of_nodes(self, *tensors: AnyTensor) -> dict[Node, float]:
        """Runs the program, and times each node that has instructions. Empty if no program takes the tensors."""
        seconds = defaultdict[Node, float](float)
        self.call(*tensors, seconds=seconds)
        return seconds

    def _run_and_compile(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        given = tuple(map(type_of, tensors))
        results, types = self._fallback.run_noting_types(self._graph, tensors)
        if self.call.takes(*tensors):
            self._add_program(types | dict(zip(self._graph.inputs, given, strict=True)))
            if self.call.programs and given in self.call.refused:
                raise GuardFailed  # a node has no kernel at these sizes, and the plan made for them will leave it out
        return results

    def _add_program(self, types: Types) -> None:
        self.call.add_program(tuple(types[value] for value in self._graph.inputs), partial(self._compile, types))

    def _compile(self, types: Types) -> Compiled:
        builder, graph = programs.Builder(self._backend.isa, torch.get_num_threads()), self._fused
        layouts = [builder.layout(types[value].shape, types[value].strides) for value in graph.inputs]
        for layout in layouts:
            guard_layout(*layout)
        batch = samples = layouts[0][0][0]
        if is_sliced := _is_sliceable(self._graph, types):
            # The largest tensor is taken to grow as the first input does.
            largest, first = max(math.prod(x.shape) for x in types.values()), math.prod(types[graph.inputs[0]].shape)
            largest_sample = maximum(math.prod(layouts[0][0][1:]) * largest // first, 1)
            in_pairs = (PAIRED_WEIGHTS * largest_sample < _weight_count(self._graph)) * (batch >= 2 * builder.threads)
            samples = builder.slice_batch(batch, maximum(SLICE_BYTES // largest_sample, 1 + in_pairs))
            is_dense = (_has_batch_outermost(*layout) for layout in layouts)
            supported(all(shape[0] == batch for shape, _ in layouts) and all(is_dense), "a sample is not a whole slice")
            layouts = [((samples, *shape[1:]), strides) for shape, strides in layouts]
        inputs = zip(graph.inputs, layouts, strict=True)
        lowering = NativeLowering(
            self._backend, builder, types, {x: declare_input(builder, types[x], *at) for x, at in inputs}
        )
        nodes: list[Node] = []
        for node in graph.nodes:
            for value in lowering.lower(node):
                supported(not is_sliced or value.shape[0] == samples, "it changes the batch size")
                for size in lowering.whole_shape(value):
                    guard(size == 1)
            nodes += [node] * (len(builder.instructions) - len(nodes))
        outputs = [declare_output(builder, lowering.values[x], types[x]) for x in graph.outputs]
        nodes += graph.nodes[-1:] * (len(builder.instructions) - len(nodes))  # the copies of results
        return replace(Compiled.of(builder, [types[x] for x in graph.inputs], outputs), nodes=nodes)


def _is_view(node: Node) -> bool:
    return node.op in VIEWS and node.outputs[0].storage is node.inputs[0].storage


def _has_kernel(backend: NativeOperators, node: Node) -> bool:
    """Whether the node has a native kernel, which is found by trying to lower it alone."""
    if node.op not in RULES or any(value.is_number for value in node.inputs):
        return False
    nodes = node.args["graph"].nodes if "graph" in node.args else [node]
    builder = programs.Builder(backend.isa)
    types = {value: value.type for each in nodes for value in (*each.inputs, *each.outputs)}
    try:
        values = {x: declare_input(builder, x.type, x.type.shape, x.type.strides) for x in node.inputs}
        results = NativeLowering(backend, builder, types, values).lower(node)
    except programs.NoKernel:
        return False
    return results[0].shape == node.outputs[0].type.shape  # they differ if its input was later reshaped in place


def _weight_count(graph: Graph) -> int:
    return sum(math.prod(node.args["layer"].weight.shape) for node in graph.nodes if "layer" in node.args)


def _is_sliceable(graph: Graph, types: Types) -> bool:
    """Whether each thread can run the whole program on one slice of the batch at a time."""
    batch = types[graph.inputs[0]].shape[0]
    return (
        batch > 1
        and _weight_count(graph) <= MOST_SLICED_WEIGHTS
        and all(len(each.shape) > 1 and each.shape[0] == batch for each in types.values())
        and all(_has_batch_outermost(types[x].shape, types[x].strides) for x in (*graph.inputs, *graph.outputs))
        and not any(map(_mixes_samples, graph.nodes))
    )


def _has_batch_outermost(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return strides[0] == math.prod(shape[1:]) == extent(shape[1:], strides[1:])


def _mixes_samples(node: Node) -> bool:
    """Whether a sample's result depends on other samples, even though the batch keeps its size."""
    if node.op in PERMUTES:
        return permutation(node)[0] != 0
    if node.op in SPLITS:
        return split_axis(node) == 0
    broadcasts = op_def(node.op).is_elementwise and len({len(value.type.shape) for value in node.inputs}) > 1
    return broadcasts or op_def(node.op).mode == "dynamic"
