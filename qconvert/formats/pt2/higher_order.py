"""The higher-order nodes of a .pt2's JSON, such as `cond`, and the two ways in which they give a single output.

Such a node returns either a tensor, or a tuple that may hold just one. From torch 2.7 on both are written as one
`as_tensor`, and a flag tells them apart. Before that there is no flag, and the tuple is written as `as_tensors`.
"""

from collections.abc import Iterator
from typing import Any

from qconvert.errors import Unsupported
from qconvert.model.checks import checked, entry

PREFIX = "torch.ops.higher_order."
RETURNS_BARE_TENSOR = "is_hop_single_tensor_return"


def in_todays_form(node: dict[str, Any]) -> dict[str, Any]:
    """Returns the node itself, unless it gives its output as torch 2.6 did, which torch 2.16 does not load."""
    target, outputs = entry(node, "target", str), entry(node, "outputs", list)
    if not target.startswith(PREFIX) or len(outputs) != 1:
        return node
    match outputs[0], node.get(RETURNS_BARE_TENSOR):
        case {"as_tensors": [tensor]}, None:
            return node | {"outputs": [{"as_tensor": tensor}], RETURNS_BARE_TENSOR: False}
        case {"as_tensor": _}, None:
            return node | {RETURNS_BARE_TENSOR: True}
        case (({"as_tensor": _} | {"as_sym_int": _} | {"as_sym_float": _} | {"as_sym_bool": _}), bool()):
            return node
        case {"as_none": _}, _:
            return node
    cause = f"its {target.removeprefix(PREFIX)} gives its output in a form that qconvert does not know"
    raise Unsupported(cause, "Export the model again with a newer torch.")


def old_nodes(program: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the nodes that `in_todays_form` changes, in every graph of the program."""
    return [node for node in _all_nodes(program) if in_todays_form(node) is not node]


def _all_nodes(program: dict[str, Any]) -> Iterator[dict[str, Any]]:
    holders = [entry(program, "graph_module", dict)]
    while holders:
        for node in entry(entry(holders.pop(), "graph", dict), "nodes", list[dict[str, Any]]):
            yield node
            if entry(node, "target", str).startswith(PREFIX):
                arguments = (entry(each, "arg", dict) for each in entry(node, "inputs", list[dict[str, Any]]))
                holders += [checked(each["as_graph"], dict, "a subgraph") for each in arguments if "as_graph" in each]
