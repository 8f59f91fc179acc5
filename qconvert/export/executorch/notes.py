"""Tells the user what an ExecuTorch program leaves in float, or outside the XNNPACK delegate."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from qconvert.export.pt2.pairs import LAYERS, name_of
from qconvert.messages import counted, listed

# Between a dequantize and a quantize, the delegate computes these on the integers.
INT8_OPERATORS = "add cat clone hardtanh max_pool2d mean mul permute relu reshape slice".split()


def notes_on(manager: Any, program: ExportedProgram, labels: dict[str, tuple[str, str]]) -> list[str]:
    """`manager` holds the ExecuTorch program that was lowered from `program`."""
    plan = manager.executorch_program.execution_plan[0]
    instructions = [each.instr_args for chain in plan.chains for each in chain.instructions]
    portable = [plan.operators[each.op_index].name for each in instructions if hasattr(each, "op_index")]
    # The delegate takes the weights that it uses out of the program.
    kept = [labels.get(name, ("", "")) for name in manager.exported_program().graph_signature.buffers]
    lists = {
        "weights outside the delegate, used in float": [layer or "model" for layer, role in kept if role == "weight"],
        "operators outside the delegate": [name for name in portable if not name.startswith("executorch_prim")],
        "operators that take a quantized tensor in float": [
            f"aten::{name_of(node)}" for node in program.graph.nodes if _takes_quantized(node) and not _is_int8(node)
        ],
    }
    notes = [f"{title}: {_tallied(names)}" for title, names in lists.items() if names]
    return [counted(len(plan.delegates), "XNNPACK delegate") + ("" if notes else ", with nothing outside"), *notes]


def _tallied(names: Iterable[str]) -> str:
    return listed(name if count == 1 else f"{name} ({count})" for name, count in Counter(names).most_common())


def _takes_quantized(node: Node) -> bool:
    return name_of(node) not in ("", "quantize_per_tensor") and any(map(_is_dequantize, node.all_input_nodes))


def _is_dequantize(node: object) -> bool:
    return name_of(node).startswith("dequantize")


def _is_int8(node: Node) -> bool:
    name = name_of(node)
    if name in LAYERS:
        return _is_dequantize(node.args[1])
    operands = node.args[:2] if name in ("add", "mul") else node.all_input_nodes
    is_requantized = all(name_of(user) in ("quantize_per_tensor", "relu") for user in node.users)
    return name in INT8_OPERATORS and all(map(_is_dequantize, operands)) and is_requantized
