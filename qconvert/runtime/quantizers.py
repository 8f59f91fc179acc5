"""Finds the float tensors that a model quantizes, to compare an input with the range that was calibrated for it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import takewhile
from typing import Any

from torch import Tensor

from qconvert.ir import Graph, Node
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.inference import call_for_inference
from qconvert.runtime.model import CompiledModel
from qconvert.tensors import QParams, tensors_in


def quantizer_inputs(
    model: CompiledModel, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], until_float: bool = False
) -> list[tuple[Tensor, QParams]]:
    """The input and qparams of each `quantize` node of a call. `until_float` stops at the first dequantize."""
    call = model.prepare(method, *deepcopy((args, kwargs)))
    inputs = deepcopy(tensors_in((call.args, call.kwargs, model.source.get_state())))  # the call may write to them
    graph = model.capture(call).graph
    nodes = list(takewhile(_stays_quantized, graph.nodes)) if until_float else graph.nodes
    places = [index for index, node in enumerate(nodes) if node.op == "quantize" and not node.is_constant]
    wanted = [value for index in places for value in (nodes[index].args["x"], nodes[index].outputs[0])]
    start = Graph(graph.inputs, nodes[: max(places, default=-1) + 1], wanted)
    found = call_for_inference(model.device, GraphInterpreter(model.backend).run, start, inputs)
    return [(x, result.qparams) for x, result in zip(found[::2], found[1::2], strict=True)]


def _stays_quantized(node: Node) -> bool:
    return node.is_constant or not node.op.endswith(("dequantize", "_to_float"))
