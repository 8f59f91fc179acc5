"""LiteRT cannot compute in float64. Such a tensor is held as float32, which is allowed where it changes no result."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from qconvert.export.litert import movement
from qconvert.export.litert.decompositions import name_of
from qconvert.export.litert.rules import NoOperator
from qconvert.ir.ops import NEAREST
from qconvert.script.values import leaves

COPYING = {*movement.RULES, *NEAREST, "_to_copy"}


def check_operator(node: Node, values: Mapping[Node, Any]) -> None:
    """Raises if float32 would change the node's result. `values` holds earlier results, with constants as tensors."""
    dtype = _dtype(node)
    if dtype == torch.float32 or (dtype == torch.float64 and name_of(node.target) in COPYING):
        return  # torch too rounds the operands to float32, now or when the copy is converted
    # A constant without axes is a number of the model's code, and takes the type of the other operand.
    operands = [each for each in node.all_input_nodes if getattr(values[each], "ndim", None) != 0]
    if dtype in (torch.float64, torch.complex128) or any(is_rounded(each, values) for each in operands):
        raise NoOperator("in float64")


def is_rounded(node: Node, values: Mapping[Node, Any]) -> bool:
    """Whether the node's result is float64, and may hold a value that float32 cannot."""
    return _dtype(node) == torch.float64 and _exceeds_float32(node, values)


def _exceeds_float32(node: Node, values: Mapping[Node, Any]) -> bool:
    if isinstance(constant := values[node], torch.Tensor):
        return not torch.allclose(constant.float().double(), constant.double(), rtol=0, atol=0, equal_nan=True)
    if _dtype(node) != torch.float64:
        return _dtype(node) in (torch.int32, torch.int64)
    return node.op == "placeholder" or any(_exceeds_float32(each, values) for each in node.all_input_nodes)


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(next(iter(leaves(node.meta.get("val"))), None), "dtype", None)
