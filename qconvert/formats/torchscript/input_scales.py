"""Follows each activation's scale through a program to the static layers, without torch and without an input."""

import ast
import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from qconvert.folding.constants import KnownValues
from qconvert.folding.graphs import GET_ITEM
from qconvert.folding.in_place import changing
from qconvert.folding.inliner import inline
from qconvert.formats.torchscript.activation_scales import SCALE_POSITIONS
from qconvert.ir import Graph, Node, Value
from qconvert.ir.ops import NEAREST, REARRANGING, VIEWING
from qconvert.model import Model
from qconvert.model.catalog import RANKS
from qconvert.model.static_calls import Quantization, StaticCall, StaticCalls, Weighted
from qconvert.script.program import Program
from qconvert.script.values import DTYPE_NAMES

_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg", "_adaptive_avg") for rank in RANKS]
_ACTIVATIONS = "clamp clamp_max clamp_min clip dropout feature_dropout gelu hardtanh leaky_relu relu relu6 threshold"
_OTHERS = "__interpolate cat concat constant_pad_nd expand_as mean pad reshape_as stack upsample_bilinear2d view_as"
# The result of each has the scale and zero point of its first tensor.
KEEPING = {
    *(f"aten::{name}" for name in (*REARRANGING, *VIEWING, *NEAREST, *_POOLS, *_OTHERS.split())),
    *(f"aten::{name}{end}" for name in (*_ACTIVATIONS.split(), "squeeze", "unsqueeze") for end in ("", "_")),
    *(f"quantized::{name}" for name in ("clamp", "dropout", "relu6", "threshold")),
    GET_ITEM,
}
# Torch fixes the scale of each of these, and its zero point as quint8.
FIXED = {"aten::sigmoid": (2**-8, 0), "aten::hardsigmoid": (2**-8, 0), "aten::tanh": (2**-7, 128)}
FIXED["aten::hardsigmoid_"] = FIXED["aten::hardsigmoid"]  # the other two give floats in place
# Torch's own functions that keep the scale, and whose code loops over the input's axes.
RESAMPLING = re.compile(r"__torch__\.torch\.nn\.functional\.(\w+\.)?(interpolate|adaptive_avg_pool\dd)")
QUANTIZE = "aten::quantize_per_tensor"
_LAYERS = ["quantized::linear", "sparse::qlinear", *(f"quantized::conv{rank}d" for rank in RANKS)]
STATIC = {*_LAYERS, *(f"{name}_relu" for name in _LAYERS), *(f"quantized::conv_transpose{rank}d" for rank in RANKS)}
TO_FLOAT = {
    *(f"quantized::{name}" for name in ("conv2d_add", "conv2d_add_relu", "linear_leaky_relu", "linear_tanh")),
    *(f"qconvert::{name}_to_float" for name in ("conv", "linear")),
}
QUANTIZING = {f"quantized::linear_with_input_q_dq_qweight_dq{relu}_output_fp32" for relu in ("", "_relu")}
WITH_QUANTIZED_INPUT = STATIC | TO_FLOAT | QUANTIZING
LOST, COMPUTED = "the scale is not followed through {}", "the program computes the scale, or it is not of 8 bits"


def calls_in_code(model: Model) -> StaticCalls:
    """Raises NotStraight if the code needs an input. Other methods count only for layers that `forward` leaves out."""
    graphs, found = inline(_without_resampling(model)), StaticCalls()
    names = {id(layer): name for name, layer in reversed(model.layers.items())}
    constants = KnownValues(graphs, changing(graphs.nodes))
    for method in sorted(graphs.methods, key=lambda name: name != "forward"):
        for layer, calls in _Flow(constants).calls(graphs.methods[method]).items():
            if (name := names.get(id(layer))) is None or name in found.known or name in found.unknown:
                continue
            if causes := [each for each in calls if isinstance(each, str)]:
                found.unknown[name] = causes[0]
            else:
                found.known[name] = [each for each in calls if isinstance(each, StaticCall)]
    return found


def _without_resampling(model: Model) -> Model:
    """A copy in which each of those functions only passes its input on."""
    assert model.program is not None
    program = Program(model.program.texts, model.program.version)
    for name in filter(RESAMPLING.fullmatch, program.functions):
        program.functions[name].body = ast.parse("return torch.alias(input)").body
    return replace(model, program=program)


class _Flow:
    def __init__(self, constants: KnownValues) -> None:
        self._constants = constants
        self._known: dict[Value, Quantization] = {}
        self._causes: dict[Value, str] = {}  # why each of the others is not known

    def calls(self, graph: Graph) -> dict[Weighted, list[StaticCall | str]]:
        found = defaultdict[Weighted, list[StaticCall | str]](list)
        for node in graph.nodes:
            self._constants.add(node)
            x = self._of(node.positional[0] if node.positional else None)
            y = self._result(node, x)
            if _may_rescale_in_place(node):
                self._causes |= dict.fromkeys(self._known, LOST.format(node.op))
                self._known.clear()
            if isinstance(y, str):
                self._causes[node.result] = y
            else:
                self._known[node.result] = y
            if node.op in WITH_QUANTIZED_INPUT:
                for layer in (each for each in node.positional if isinstance(each, Weighted)):
                    found[layer].append(_call(node, layer, y if node.op in QUANTIZING else x, y))
        return found

    def _of(self, operand: Any) -> Quantization | str:
        items = operand if isinstance(operand, list | tuple) else ()
        if causes := [self._causes[x] for x in items if isinstance(x, Value) and x in self._causes]:
            return causes[0]  # it may be float, which makes the result float too
        first = operand[0] if isinstance(operand, list | tuple) and operand else operand
        found = isinstance(first, Value) and (self._known.get(first) or self._causes.get(first))
        return found or "the input arrives quantized, or is a constant"

    def _result(self, node: Node, x: Quantization | str) -> Quantization | str:
        op, unknown = node.op, LOST.format(node.op)
        if op == GET_ITEM and not isinstance(node.positional[0], Value):  # the items of a list may differ
            return unknown
        if op in KEEPING:
            return x
        if op == QUANTIZE or op in QUANTIZING:
            dtype = "quint8" if op in QUANTIZING else dict(enumerate(DTYPE_NAMES)).get(self._number(node, 3, "dtype"))
            return (dtype in ("quint8", "qint8") and self._given(node, dtype == "qint8")) or COMPUTED
        if isinstance(x, str):
            return x
        if (fixed := FIXED.get(op)) is not None:
            return Quantization(fixed[0], fixed[1] - 128 * x.is_signed, x.is_signed)
        return (op.startswith(("quantized::", "sparse::")) and self._given(node, x.is_signed)) or unknown

    def _given(self, node: Node, is_signed: bool) -> Quantization | None:
        """The scale and zero point among the node's arguments, if they are constants."""
        if (at := SCALE_POSITIONS.get(node.op)) is None:
            return None
        match self._number(node, at, "scale"), self._number(node, at + 1, "zero_point"):
            case float(scale), int(zero) if 0 < scale < math.inf and 0 <= zero + 128 * is_signed <= 255:
                return Quantization(scale, zero, is_signed)
        return None

    def _number(self, node: Node, position: int, name: str) -> Any:
        value = self._constants.of(node.argument(position, name))
        value = value.item() if getattr(value, "size", None) == 1 else value
        return value if isinstance(value, int | float) else None


def _may_rescale_in_place(node: Node) -> bool:
    """Whether it may give another scale to a tensor that exists already."""
    has_out = "out" in node.keywords or (
        node.op.startswith(("quantized::add", "quantized::mul")) and len(node.positional) == 3
    )
    return has_out or bool(node.writes and node.op not in KEEPING)


def _call(node: Node, layer: Weighted, x: Quantization | str, y: Quantization | str) -> StaticCall | str:
    if isinstance(x, str):
        return x
    if node.op not in STATIC:
        return StaticCall(layer, x, None, False)
    return COMPUTED if isinstance(y, str) else StaticCall(layer, x, y, node.op.endswith("relu"))
