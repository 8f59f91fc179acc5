"""Converts a trace to a .pt2 file, and loads that file in torch."""

import io
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from qconvert.errors import BadInput, CheckFailed, Unsupported, summary
from qconvert.export.example import unique_name
from qconvert.export.failures import OTHER_PARTS, reraise_own_bug
from qconvert.export.input_checks import to_assertions
from qconvert.export.layer_outputs import remove_marks
from qconvert.export.pt2.pairs import add_pairs
from qconvert.export.runner import ExportedFile
from qconvert.export.target import Request, Written
from qconvert.formats.pt2.program import LAYER_OUTPUT
from qconvert.model.arrays import Array
from qconvert.tensors import flat_arrays
from qconvert.torch_compat import is_metadata_assertion, symbols_in

# Node metadata that contains paths on this machine, and can be larger than a small model's weights.
SOURCE_METADATA = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")


def write(request: Request) -> Written:
    return save(decomposed(request.trace.program), request.path)


def write_pt2e(request: Request) -> Written:
    """Writes the quantize/dequantize form that PyTorch's compilers take."""
    program = decomposed(request.trace.program, {})  # makes it functional, and keeps `linear` and its like whole
    _number_constants(program)
    add_pairs(program)
    return save(program, request.path)


def decomposed(program: ExportedProgram, table: Any = None) -> ExportedProgram:
    """Applies a `table` of decompositions, by default those into core ATen operators."""
    try:
        return program.run_decompositions(table)
    except Exception as error:
        raise Unsupported(
            f"it cannot be decomposed into core ATen operators ({summary(error)})", OTHER_PARTS
        ) from error


def save(program: ExportedProgram, path: Path) -> Written:
    for node, name in remove_marks(program).items():
        node.meta["custom"] = {LAYER_OUTPUT: name}
    _tidy(program)
    program.example_inputs = None  # keep the user's data out of the file
    try:
        torch.export.save(program, content := io.BytesIO())  # its writer aborts the process if a write fails
    except RuntimeError as error:
        raise Unsupported(f"a .pt2 cannot hold it ({summary(error)})", f"Try ONNX. {OTHER_PARTS}") from error
    path.write_bytes(content.getbuffer())
    return Written(_LoadedByTorch(path))


class _LoadedByTorch(ExportedFile):
    """Only for a file that was just written: `torch.export.load` can execute what a stranger's file holds."""

    runtime = "torch"

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self._module = torch.export.load(file).module()
        except Exception as error:
            raise CheckFailed(f"the exported .pt2 file does not load ({summary(error)})", "Try ONNX.") from error

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self._module, inputs)

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]]:
        layers = {}

        class LayerRecorder(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                result = super().run_node(node)
                if name := node.meta.get("custom", {}).get(LAYER_OUTPUT):
                    layers[name] = result.numpy().copy()
                return result

        return self._run(LayerRecorder(self._module).run, inputs), layers

    def _run(self, call: Callable[..., Any], inputs: Sequence[Array]) -> list[Array]:
        try:
            return flat_arrays(call(*map(torch.tensor, inputs)))
        except Exception as error:
            reraise_own_bug(error)
            raise BadInput(f"torch cannot run it on this input ({summary(error)})") from error


def _number_constants(program: ExportedProgram) -> None:
    """Numbers the buffers' nodes, so that a search of targets for `conv` or `linear` finds only operators."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    taken = {node.name for node in program.graph.nodes}
    for index, (node, spec) in enumerate(inputs):
        if spec.kind == InputKind.BUFFER:
            node.name = node.target = spec.arg.name = unique_name(f"b_{index}", taken)


def _rewrite_size_functions(graph: torch.fx.Graph) -> None:
    """A .pt2 cannot hold the `floor`, `ceil` or `abs` of a size, so each is made of functions that it can."""

    def call(function: Callable[..., Any], *operands: torch.fx.Node) -> torch.fx.Node:
        made = graph.call_function(function, operands)
        made.meta["val"] = function(*(each.meta["val"] for each in operands))
        return made

    def rounded(adjust: Callable[..., Any], is_past: Callable[..., Any], x: torch.fx.Node) -> torch.fx.Node:
        whole = call(torch.sym_int, x)
        return graph.call_function(adjust, (whole, call(is_past, call(torch.sym_float, whole), x)))

    rewrites: dict[Any, Callable[[torch.fx.Node], torch.fx.Node]] = {
        math.floor: partial(rounded, operator.sub, operator.gt),
        math.ceil: partial(rounded, operator.add, operator.lt),
        # Torch 2.11 cannot save `trunc` in a process that began with an FX trace, as `prepare_fx` makes one.
        math.trunc: lambda x: graph.call_function(torch.sym_int, (x,)),
        operator.abs: lambda x: graph.call_function(torch.sym_max, (x, call(operator.neg, x))),
    }
    for node in [node for node in graph.nodes if node.target in rewrites]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(rewrites[node.target](*node.all_input_nodes), propagate_meta=True)
        graph.erase_node(node)


def _tidy(program: ExportedProgram) -> None:
    used = set()
    for module in program.graph_module.modules():
        assert isinstance(module, torch.fx.GraphModule)
        _rewrite_size_functions(module.graph)
        to_assertions(module.graph)
        for node in list(module.graph.nodes):
            if is_metadata_assertion(node.target):  # it is not a core operator
                module.graph.erase_node(node)
            for key in SOURCE_METADATA:
                node.meta.pop(key, None)
        module.graph.eliminate_dead_code()
        module.recompile()
        used |= symbols_in([node.meta.get("val") for node in module.graph.nodes])
    for symbol in list(program.range_constraints):  # torch warns of each unused one when it loads the file
        if not symbol.free_symbols <= used:
            del program.range_constraints[symbol]
