"""Lets torch.export trace a finished graph, after a target's passes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.traceback import annotate, preserve_node_meta

from qconvert.backends import Backend
from qconvert.errors import Unsupported
from qconvert.export.encodings import Encoding
from qconvert.export.example import Axis, Example, unique_name
from qconvert.export.failures import reraise_own_bug, untraceable
from qconvert.export.input_checks import SIZES_REFUSED, SizeCheck, checked
from qconvert.export.layer_outputs import as_layer_name, marked
from qconvert.export.names import identifier
from qconvert.export.operators import cond, layer_output
from qconvert.export.passes.decompositions import Decompositions
from qconvert.export.sizes.dynamic import DynamicSizes
from qconvert.ir import Graph, Node
from qconvert.runtime.executor import GraphInterpreter
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import SYMBOLS, QTensor, storage_of
from qconvert.torch_compat import cond_operator, is_fake


@dataclass
class Trace:
    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]
    labels: dict[str, tuple[str, str]]  # the layer and role of each buffer
    sizes: DynamicSizes
    encodings: dict[str, Encoding] = field(default_factory=dict)  # for the writer to declare, by input or output


def trace(
    graph: Graph,
    example: Example,
    outputs: list[str],
    sizes: DynamicSizes,
    axes: set[Axis],
    decompositions: Mapping[str, Callable[..., Any]],
    size_checks: Sequence[SizeCheck] = (),
) -> Trace:
    """`sizes` are those that the graph was captured with. Of its dynamic axes, `axes` stay dynamic."""
    tracer, axes = _Tracer(example.model.backend, decompositions), axes & sizes.formulas.keys()

    class Traced(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> Any:
            sizes.assume_relations(named := dict(zip(example.inputs, inputs, strict=True)))
            conditions = [each.condition(named) for each in size_checks]
            first, *others = tracer.run(graph, inputs)
            for condition in conditions:
                first = checked(first, condition, SIZES_REFUSED)
            return (first, *others) if others else first

    # Torch names a program's inputs after the parameters of `forward`.
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *example.inputs)]
    Traced.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    shapes = tuple({index: Dim.AUTO for owner, index in axes if owner == name} for name in example.inputs)
    inputs = tuple(each.detach() for each in example.inputs.values())  # a failed trace leaves its marks on them
    try:
        program = torch.export.export(Traced().eval(), inputs, dynamic_shapes=shapes if axes else None, strict=False)
    except Unsupported:
        raise
    except Exception as error:
        reraise_own_bug(error, has_symbols=bool(axes))
        raise untraceable(error, tracer.layer) from error
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            layer = node.meta.pop("custom", {}).get("layer")
            node.meta["stack_trace"] = as_layer_name(layer) if layer else ""  # torch copies it to each ONNX node
    labels = _as_buffers(program, dict(reversed(list(_constant_names(graph)))))
    return Trace(program, list(example.inputs), outputs, labels, sizes.as_traced(example.inputs, program))


def _constant_names(graph: Graph) -> Iterator[tuple[int, str]]:
    """Each constant's storage, and its name as LAYER.ROLE. The operands of a `cond` hold those of its sides."""
    values = (value for node in graph.nodes for value in node.inputs)
    return ((storage_of(value.const), value.name) for value in values if value.const is not None and value.name)


def _as_buffers(program: ExportedProgram, names: dict[int, str]) -> dict[str, tuple[str, str]]:
    """Turns the program's constant tensors into named buffers, or later passes would fold int8 weights into floats."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    labels: dict[str, tuple[str, str]] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.target:
            tensor: Any = program.constants.pop(spec.target)
            layer, _, role = names.get(storage_of(tensor), "constant").rpartition(".")
            name = unique_name(identifier(f"{layer or 'model'}_{role}"), labels)
            spec.kind, spec.target, spec.persistent = InputKind.BUFFER, name, True
            program.state_dict[name], labels[name] = tensor.detach(), (layer, role)
            nodes[spec.arg.name].meta["val"].constant = None
    return labels


class _Tracer(GraphInterpreter):
    def __init__(self, backend: Backend, decompositions: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(backend)
        self._decompositions = Decompositions(decompositions)
        self.layer = ""  # of the node that is being traced

    def run_node(self, node: Node, args: dict[str, Any]) -> Any:
        self.layer = node.layer
        if node.op == cond.name:
            return self._cond(**args)
        if node.op == layer_output.name:
            return marked(args["x"], args["name"])
        with self._decompositions, preserve_node_meta(), annotate({"layer": node.layer}):
            return super().run_node(node, args)

    def _cond(self, condition: Any, operands: list[Any], sides: list[Graph]) -> Any:
        """A side of `torch.cond` can use only the tensors and sizes that are passed to it, and those once each."""
        parts = map_leaves(lambda x: [x.data, x.scale, x.zero_point, x.axis] if isinstance(x, QTensor) else x, operands)
        passed = {id(x): x for x in leaves(parts) if isinstance(x, (Tensor, *SYMBOLS))}

        def side(graph: Graph) -> Callable[..., tuple[Tensor, ...]]:
            def run(*inner: Any) -> tuple[Tensor, ...]:
                own = {key: _received(x, passed[key]) for key, x in zip(passed, inner, strict=True)}
                given = [
                    QTensor(*x) if isinstance(outer, QTensor) else x
                    for x, outer in zip(map_leaves(lambda x: own.get(id(x), x), parts), operands, strict=True)
                ]
                # The two sides' results must be laid out alike, and share memory with no operand.
                return tuple(x.clone(memory_format=torch.contiguous_format) for x in self.run(graph, given))

            return run

        storages: set[int] = set()
        sent = tuple(_sent(x, storages) for x in passed.values())
        return cond_operator()(torch.scalar_tensor(condition, dtype=torch.bool), *map(side, sides), sent)


def _sent(x: Any, storages: set[int]) -> Any:
    """An operand as `torch.cond` takes it: a size, or a traced tensor that shares its memory with no other."""
    if not isinstance(x, Tensor):
        return x if isinstance(x, torch.SymInt) else torch.scalar_tensor(x, dtype=torch.float64)
    is_shared = storage_of(x) in storages
    storages.add(storage_of(x))
    return x.clone() if is_shared else x if is_fake(x) else torch.ops.aten.alias(x)


def _received(x: Any, outer: Any) -> Any:
    return x.item() if isinstance(outer, torch.SymFloat) else x
