"""Lowers a trace to an ExecuTorch program. Importing this module imports ExecuTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.transforms.remove_clone_ops import RemoveCloneOpsTransform
from executorch.backends.xnnpack._passes.remove_noop_expand_copy_pass import RemoveNoopExpandCopyPass
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from qconvert.export.example import unique_name
from qconvert.export.executorch import portable
from qconvert.export.executorch.wide_types import refuse_rounding_kernels
from qconvert.export.layer_outputs import remove_marks
from qconvert.export.pt2.pairs import add_pairs, name_of
from qconvert.export.pt2.writer import decomposed
from qconvert.torch_compat import is_metadata_assertion, tree_flatten

aten = torch.ops.aten
LAYERS = "convolution linear quantize_per_tensor dequantize_per_tensor".split()
# What the delegate is offered, from most to least. The partitioner takes some operators that XNNPACK then rejects,
# such as some uses of `max.dim`.
SCOPES: dict[str, list[Any]] = {
    "everything": [each for each in ALL_PARTITIONER_CONFIGS if each.target_name != "max.dim"],
    "layers": [each for each in ALL_PARTITIONER_CONFIGS if each.target_name.partition(".")[0] in LAYERS],
    "nothing": [],
}


def prepared(traced: ExportedProgram, with_layer_outputs: bool = False) -> tuple[ExportedProgram, list[str]]:
    """Returns a copy of the trace in the PT2E form, and the names of any layer outputs that were added to it."""
    program = decomposed(traced, portable.for_delegate())
    refuse_rounding_kernels(program.graph)
    add_pairs(program)
    marked = remove_marks(program)
    for node in list(program.graph.nodes):
        _simplify(program.graph, node)
    if with_layer_outputs:
        _add_outputs(program, list(marked))
    program.graph.eliminate_dead_code()
    for name, tensor in program.state_dict.items():  # the delegate writes a tensor's whole storage, whatever its view
        program.state_dict[name] = tensor.clone(memory_format=torch.contiguous_format)
    for node in program.graph.find_nodes(op="placeholder"):
        node.meta["val"] = node.meta["val"].clone(memory_format=torch.contiguous_format)  # a stride of 0 is refused
    _unshare_constants(program)
    program.graph_module.recompile()
    return program, list(marked.values()) if with_layer_outputs else []


def lowered(program: ExportedProgram, scope: str) -> Any:
    """Lowers the program with this one of `SCOPES`, and returns an `ExecutorchProgramManager`."""
    partitioners = [XnnpackPartitioner(SCOPES[scope])] if SCOPES[scope] else []
    if not partitioners:
        program = decomposed(program, portable.without_delegate())
    passes = [RemoveNoopExpandCopyPass(), RemoveCloneOpsTransform(preserve_input_output_copies=True)]
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(program, passes, partitioners, compile_config=config).to_executorch()


def _simplify(graph: torch.fx.Graph, node: Any) -> None:
    """Rewrites a node for ExecuTorch. Most portable kernels refuse channels last, and without it a `view` may fail."""
    if is_metadata_assertion(node.target):
        graph.erase_node(node)
    elif node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        node.update_kwarg("memory_format", torch.contiguous_format)
    elif node.target == aten.view.default:
        node.target = aten.reshape.default
    elif name_of(node) == "alias":
        node.target = aten.clone.default
    elif node.target == aten.slice.Tensor and len(node.args) > 2 and type(node.args[2]) is int:
        length = node.args[0].meta["val"].shape[node.args[1]]
        node.update_arg(2, max(node.args[2], -length))  # the delegate does not clip the start


def _unshare_constants(program: ExportedProgram) -> None:
    """Copies each constant for each user, since the partitioner fails on one used inside and outside a delegate.

    The file stores equal constants once. An unrolled RNN's weights stay shared, since more nodes slow the export.
    """
    graph, specs = program.graph, []
    for node, spec in zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        users = list(node.users)
        if spec.kind == InputKind.BUFFER and {name_of(user) for user in users} - {"dequantize_per_channel", "linear"}:
            for user in users[1:]:
                with graph.inserting_before(node):
                    copy = graph.node_copy(node)
                copy.name = copy.target = unique_name(node.name, {each.name for each in graph.nodes})
                user.replace_input_with(node, copy)
                program.state_dict[copy.name] = program.state_dict[str(spec.target)].clone()
                specs.append(InputSpec(InputKind.BUFFER, TensorArgument(copy.name), copy.name, persistent=True))
        specs.append(spec)
    program.graph_signature.input_specs = specs


def _add_outputs(program: ExportedProgram, nodes: Sequence[Node]) -> None:
    output: Any = program.graph.output_node()
    with program.graph.inserting_before(output):
        # A second user of a dequantize would keep it from being fused into the first.
        added = [program.graph.node_copy(node) if "dequantize" in name_of(node) else node for node in nodes]
    output.args = ((*output.args[0], *added),)
    specs = program.graph_signature.output_specs
    specs.extend(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in added)
    signature: Any = program.module_call_graph[0].signature
    signature.out_spec = tree_flatten(tuple(range(len(specs))))[1]
