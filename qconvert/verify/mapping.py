"""Checks that each of torch's quantized operators becomes the right nodes, with the right arguments.

An oracle sees only the node, so it would pass a correct `mul` where the program asked for `add`. So the nodes that
ran are compared with those that `expected_nodes.py` lists for the operator.
"""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from qconvert.ir.ops import op_def
from qconvert.model import Layer, catalog
from qconvert.runtime.dispatcher import ExecutedNode
from qconvert.runtime.operators.prim_ops import DROPOUTS
from qconvert.script.values import leaves
from qconvert.tensors import AnyTensor, QTensor, data_of, is_tensor, tensors_in
from qconvert.verify.expected_nodes import on_floats, rule_of

FUSED_FLOAT_OPERATORS = ("aten::add", "aten::leaky_relu", "aten::linear", "aten::relu", "aten::tanh")
# Operators without a rule, each with another operator that the runtime may run in its place.
EQUIVALENTS = {
    "aten::copy_": "assign",
    "aten::pad": "aten::constant_pad_nd",
    "aten::zero_": "aten::fill_",
    **{f"aten::{name}": f"aten::{name}_" for name in ("index_put", "masked_fill")},
    **{f"aten::{name}_as": f"aten::{name}" for name in ("expand", "reshape")},
    **{
        f"aten::{pattern.format(name)}": "aten::full"
        for pattern in ("new_{}", "{}_like")
        for name in ("full", "ones", "zeros")
    },
    **{name: "aten::clone" for name in catalog.FLOAT if "upsample_nearest" in name},  # if the size stays
}
MAY_RUN_NOTHING = {"aten::equal", "aten::type_as", *DROPOUTS}


def is_quantized(name: str, args: object) -> bool:
    """Whether this call of a torch operator works on quantized tensors or layers, or is computed by our own code."""
    is_ours = name in catalog.QUANTIZED_ONLY or name in catalog.TORCHVISION
    return is_ours or any(isinstance(leaf, QTensor) for leaf in leaves(args))


def fault(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], executed: Sequence[ExecutedNode], result: Any
) -> str | None:
    """What is wrong, if anything, with the nodes that the runtime ran for this torch operator, or with its result."""
    executed = [each._replace(op=each.op.partition(".")[0]) for each in executed]  # any ATen overload will do
    arithmetic = list(filter(_is_arithmetic, executed))
    rule = rule_of(name)
    if rule is None:
        return _movement_fault(name, executed)
    expected = rule(*args, **{key: value for key, value in kwargs.items() if key in signature(rule).parameters})
    if not arithmetic and len(expected) == 1:
        arithmetic = [each for each in executed if each.op in expected[0].operators]
    ran = [each.op for each in arithmetic]
    if len(ran) != len(expected) or any(one not in two.operators for one, two in zip(ran, expected, strict=True)):
        wanted = ", ".join(each.operators[0] for each in expected)
        return f"it ran {', '.join(ran) or 'nothing'}, and should run {wanted or 'nothing'}"
    for each, wanted_node in zip(arithmetic, expected, strict=True):
        given = each.args
        for key, value in wanted_node.arguments.items():
            if (key in given or len(wanted_node.operators) == 1) and not _is_same(given[key], value):
                return f"it ran {each.op} with the wrong {key}{_shown(given[key], value)}"
    return None if _returns(name, arithmetic, result) else "it does not return what its last node computed"


def fallback_fault(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], executed: Sequence[ExecutedNode], result: Any
) -> str | None:
    """The same for a call that stock torch refuses. It must dequantize its operands, and run the float operator."""
    operands = [x for x in tensors_in((args, kwargs)) if isinstance(x, QTensor)]
    made = [each for each in executed if each.op == "dequantize"][: len(operands)]
    if not _is_same([each.args["x"] for each in made], operands):
        return "it did not dequantize each of its quantized operands"
    rest = [each for each in executed if not any(each is one for one in made)]
    ran = [each.op.partition(".")[0] for each in rest if each.op != "aten::contiguous"]
    expected = on_floats(name)
    if expected is None:
        return f"it did not run {name}" if name in catalog.FLOAT and name not in ran else None
    if [op.removesuffix("_") for op in ran] != expected:
        return f"it ran {', '.join(ran) or 'nothing'}, and should run {', '.join(expected)}"
    layers = [value for value in args if isinstance(value, Layer)]
    if [each.args["layer"] for each in rest if "layer" in each.args] != layers:
        return "it ran the wrong layer"
    return None if result is rest[-1].result else "it does not return what its last node computed"


def _movement_fault(name: str, executed: Sequence[ExecutedNode]) -> str | None:
    """An operator without a rule only moves or compares values, so the same ATen operator must run on plain tensors."""
    ran = [each.op for each in executed]
    extra = [each.op for each in executed if _is_arithmetic(each)]
    if extra := [each for each in extra if each not in ("quantize", "dequantize")]:
        return f"it ran {', '.join(extra)}, and should do no arithmetic"
    if name in catalog.FLOAT - MAY_RUN_NOTHING and name not in ran and EQUIVALENTS.get(name) not in ran:
        return f"it did not run {EQUIVALENTS.get(name, name)} on the tensor's values"
    return None


def _is_arithmetic(each: ExecutedNode) -> bool:
    return each.op in FUSED_FLOAT_OPERATORS or op_def(each.op).computes


def _is_same(given: Any, wanted: Any) -> bool:
    """Compares tensors and layers by identity. `wanted` may hold a number as a tensor, or one size for all axes."""
    if isinstance(given, QTensor) and isinstance(wanted, QTensor) and given is not wanted:
        return given.data is wanted.data and given.qparams == wanted.qparams
    if is_tensor(given) or isinstance(given, Layer):
        return given is wanted
    if isinstance(given, list | tuple):
        items = list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]
        items *= len(given) if len(items) == 1 and isinstance(given, list) else 1
        return len(given) == len(items) and all(map(_is_same, given, items))
    wanted = wanted.dequantize() if isinstance(wanted, QTensor) else wanted
    return bool(given == (wanted.item() if isinstance(wanted, Tensor) else wanted))


def _shown(given: object, wanted: object) -> str:
    is_plain = not any(is_tensor(leaf) or isinstance(leaf, Layer) for leaf in leaves((given, wanted)))
    return f": {given} for {wanted}" if is_plain else ""


def _returns(name: str, arithmetic: Sequence[ExecutedNode], result: Any) -> bool:
    """Whether `result` is the last node's. For an RNN it is the last layer's outputs, then all the final states."""
    if layers := [each for each in arithmetic if each.op == "rnn_layer"]:
        directions = 1 + layers[-1].args["reverse"]
        outputs = torch.cat([each.result[0] for each in layers[-directions:]], -1)
        states = [torch.stack(parts) for parts in zip(*(each.result[1] for each in layers), strict=True)]
        layouts = [outputs, outputs.transpose(0, 1)]  # the latter with `batch_first`
        return any(_are_equal(result, [each, *states]) for each in layouts)
    if not arithmetic or arithmetic[-1].op in ("bilinear", "aten::clone"):  # the result may be cropped afterwards
        return True
    if arithmetic[-1].op == "dequantize" and name != "aten::dequantize":  # a float operator follows
        return True
    if name == "torchvision::qroi_align":
        return result is arithmetic[-1].result.data
    return _are_equal(tensors_in(result)[-1:], tensors_in(arithmetic[-1].result)[-1:])


def _are_equal(ours: Sequence[AnyTensor], theirs: Sequence[AnyTensor]) -> bool:
    def is_equal(a: Any, b: Any) -> bool:
        if a is b or isinstance(a, QTensor) != isinstance(b, QTensor) or a.shape != b.shape:
            return a is b
        has_same_qparams = not isinstance(a, QTensor) or a.qparams == b.qparams
        return has_same_qparams and torch.allclose(data_of(a), data_of(b), rtol=0, atol=0, equal_nan=True)

    return len(ours) == len(theirs) and all(map(is_equal, ours, theirs))
