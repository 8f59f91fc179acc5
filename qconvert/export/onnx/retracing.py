"""Spares torch.onnx.export from tracing a program a second time, which would take longer than the first.

It always calls `run_decompositions`. After our passes that usually has nothing to do.
"""

from collections.abc import Container
from copy import copy
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_view
from torch.export import ExportedProgram

from qconvert.export.onnx import detection
from qconvert.torch_compat import is_always_decomposed, to_copy

aten = torch.ops.aten
# Torch would decompose `reshape` into `view`. Only the translation of that keeps a size of 0.
TRANSLATIONS = {aten.reshape.default: aten_view, **detection.TRANSLATIONS}


def decomposed_only_if_needed(program: ExportedProgram) -> ExportedProgram:
    modules = [each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]

    def run_decompositions(table: Container[Any]) -> ExportedProgram:
        for module in modules:
            module.graph.eliminate_dead_code()
        nodes = [node for module in modules for node in module.graph.nodes if node.op == "call_function"]
        operators = {node.target for node in nodes} - {aten.reshape.default, aten.to.dtype}
        is_needed = any(each in table or is_always_decomposed(each) for each in operators)
        for node in nodes:
            if node.target is aten.to.dtype and not is_needed:
                node.target, node.args, node.kwargs = to_copy, node.args[:1], {"dtype": node.args[1]}
        for module in modules:
            module.recompile()
        return program.run_decompositions(table) if is_needed else program

    stand_in: Any = copy(program)
    stand_in.run_decompositions = run_decompositions
    return stand_in
