"""Finds the scales with which a model calls its static layers, by running it."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch

from qconvert.errors import BadInput
from qconvert.frontends.input_scale import Arguments
from qconvert.ir.ops import op_def
from qconvert.model import Layer
from qconvert.model.static_calls import Quantization, StaticCall, StaticCalls, Weighted
from qconvert.runtime import CompiledModel, QTensor
from qconvert.runtime.dispatcher import ExecutedNode, WatchedDispatcher
from qconvert.script.values import map_leaves


def calls_on(model: CompiledModel, given: Arguments, layers: Mapping[str, Layer]) -> StaticCalls:
    """`layers` are the file's. A second call, on another range, shows a scale that varies."""
    (first, reached), found = _watched(model, given), StaticCalls()
    second = first
    with suppress(BadInput):
        second, _ = _watched(model, map_leaves(_on_another_range, given))
    for name, calls in first.items():
        if {call[1:] for call in second.get(name, calls)} == {call[1:] for call in calls}:
            found.known[name] = calls
        else:
            found.unknown[name] = "the scale depends on the input's values"
    idle = (name for name, layer in layers.items() if isinstance(layer, Weighted) and name not in reached)
    found.unknown |= dict.fromkeys(idle, "this input does not reach there")
    return found


def _watched(model: CompiledModel, given: Arguments) -> tuple[dict[str, list[StaticCall]], set[str]]:
    calls, reached = dict[str, list[StaticCall]](), set[str]()

    def watch(node: ExecutedNode) -> None:
        reached.add(node.layer)
        if op_def(node.op).mode in ("static", "static_to_float") and isinstance(layer := node.args["layer"], Weighted):
            output = _quantization(node.result) if isinstance(node.result, QTensor) else None
            call = StaticCall(layer, _quantization(node.args["x"]), output, bool(node.args.get("relu")))
            calls.setdefault(node.layer, []).append(call)

    model.interpret(model.prepare("forward", *deepcopy(given)), partial(WatchedDispatcher, watch=watch))
    return calls, reached


def _quantization(x: QTensor) -> Quantization:
    return Quantization(float(x.scale), int(x.zero_point), x.integer_type == torch.int8)


def _on_another_range(leaf: Any) -> Any:
    return np.asarray(3 * leaf + 1) if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" else leaf
