"""The functions that a .pt2 file may call. None of them touches a file, the network or the process."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qconvert.errors import Unsupported
from qconvert.formats.pt2.program import EXPORT_AGAIN, LIST_ITEM
from qconvert.script.values import leaves
from qconvert.torch_compat import has_kernel, quantized_decomposed, schema_of

# An operator can reach a file only through text. So it may take text only under these names, which choose a mode.
MODES = """UPLO api_name approximate assert_msg driver equation indexing interpolation mode norm ord p pad_mode padding
padding_side reduce rounding_mode side""".split()
ARITHMETIC = "eq ne le ge lt gt neg pos add sub mul truediv floordiv mod pow and_ or_ lshift rshift".split()
SYMBOLIC = "not int float ite max min sum".split()
ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in ARITHMETIC},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil", "sqrt")},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in SYMBOLIC},
    "torch._sym_sqrt": math.sqrt,
}


def function_named(target: str) -> Callable[..., Any]:
    if target == LIST_ITEM:
        return list.__getitem__
    if target in ON_SIZES:
        return partial(_on_sizes, ON_SIZES[target])
    if found := re.fullmatch(r"torch\.ops\.(aten|quantized_decomposed)\.(\w+)\.(\w+)", target):
        namespace = torch.ops.aten if found[1] == "aten" else quantized_decomposed()
        overload: Any = getattr(getattr(namespace, found[2], None), found[3], None)
        if schema_of(overload) and has_kernel(overload) and all(map(_names_no_file, schema_of(overload).arguments)):
            return overload
    raise Unsupported(f"it calls {target}, which qconvert does not run", EXPORT_AGAIN)


def _names_no_file(argument: Any) -> bool:
    return argument.name in MODES or not re.search(r"\b(str|Storage|Any|PyObject)\b", str(argument.type))


def _on_sizes(function: Callable[..., Any], *args: Any) -> Any:
    """Python's integers have no bounds, so a few such nodes could otherwise fill the memory."""
    if not all(isinstance(each, float) or (isinstance(each, int) and each.bit_length() <= 64) for each in leaves(args)):
        raise ValueError("a size is not a number of 64 bits")
    if function is not torch.sym_sum and any(isinstance(each, list) for each in args):
        raise ValueError("a size is a list")
    if function in (operator.pow, operator.lshift) and all(isinstance(each, int) for each in args) and args[-1] > 64:
        raise ValueError("a power of a size is too large")
    return function(*args)
