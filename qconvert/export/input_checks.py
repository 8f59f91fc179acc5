"""Keeps a model's own check of its input, such as `assert not x.isnan().any()`, in the export.

It travels through torch's passes as an operator of our own on one of the outputs, so it stays on its path.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.export.example import Axis
from qconvert.export.operators import traced_operator
from qconvert.torch_compat import assertion_operator, evaluated

FAILED = "the model's own check of its input failed"
SIZES_REFUSED = f"{FAILED}: it does not take these sizes"
CHECKED = traced_operator(
    "checked(Tensor x, Tensor condition, str message) -> Tensor", lambda x, *_: torch.empty_like(x)
)
torch.library.register_kernel(CHECKED, "cpu", lambda x, *_: x.clone())  # the self-check runs the graph on real tensors


class SizeCheck(NamedTuple):
    """A condition on sizes without which the model raises an error."""

    guard: Any  # a sympy expression
    axes: dict[Any, Axis]  # for each of its symbols

    def condition(self, inputs: Mapping[str, Tensor]) -> Any:
        """Call it before any operator is traced, since one may make torch take the guard for granted."""
        sizes: dict[Any, Any] = {symbol: inputs[name].shape[index] for symbol, (name, index) in self.axes.items()}
        return evaluated(self.guard, sizes)


def checked(x: Tensor, condition: Any, message: str, expected: bool = True) -> Tensor:
    """`x`, but computing it fails unless the condition, which is a bool or a symbol, is as expected."""
    holds = torch.scalar_tensor(condition, dtype=torch.bool)
    plain = re.sub(r"[^\w .,:'-]", " ", message, flags=re.ASCII)  # torch puts it into Python source
    return CHECKED(x, holds if expected else holds.logical_not(), plain)


def to_assertions(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=CHECKED):
        x, condition, message = node.args
        with graph.inserting_before(node):
            graph.call_function(assertion_operator(), (condition, message)).meta["val"] = None
        node.target, node.args = torch.ops.aten.clone.default, (x,)
