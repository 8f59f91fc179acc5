"""Runs the example on real tensors before tracing, to find its outputs and batch axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.signature import Axis, Example
from qconvert.export.state.search import are_equal, attributes_read, run
from qconvert.export.state.values import ANOTHER_PART, FROM_SIZES, MoreState, UnfitState
from qconvert.ir import Node
from qconvert.model.arrays import Array
from qconvert.runtime.executor import GraphInterpreter

NOT_EXPORTED = {"nms": "torchvision::nms", "roi_align": "torchvision::roi_align"}


def outputs_of(example: Example, inputs: Sequence[Tensor], interpreter: GraphInterpreter | None = None) -> list[Array]:
    """The model's outputs, and then its new state. Any attribute that the call writes is restored.

    Raises if these inputs reveal more state than the example has.
    """
    snapshot = example.snapshot()
    try:
        with snapshot:
            outputs = run(example, inputs, interpreter)
        written = example.state.without(snapshot.written(), inputs)
    finally:
        snapshot.restore()
    if read := [each.name for each in attributes_read(example, written, inputs)]:
        is_resized = [each.shape for each in inputs] != [each.shape for each in example.inputs.values()]
        raise UnfitState(read, FROM_SIZES) if is_resized else MoreState(read)
    return outputs


@dataclass
class Analysis:
    outputs: list[Array] = field(default_factory=list)
    batch_axes: set[Axis] = field(default_factory=set)


def analyze(example: Example) -> Analysis:
    found, inputs = Analysis(), list(example.inputs.values())
    recurrent_batches = set()

    class Analyzer(GraphInterpreter):
        def run_node(self, node: Node, args: dict[str, Any]) -> Any:
            if node.op in NOT_EXPORTED:
                raise Unsupported(f"it calls {NOT_EXPORTED[node.op]}, which cannot be exported", ANOTHER_PART)
            if node.op == "rnn_layer":
                recurrent_batches.add(node.args["state"][0].type.shape[0])
            return super().run_node(node, args)

    found.outputs = outputs_of(example, inputs, Analyzer(example.model.backend))
    if not any(each.size for each in found.outputs[: len(found.outputs) - len(example.state_inputs)]):
        raise Unsupported(f"{example.call.method} returns no tensor", "Choose another method with --method.")
    if not are_equal(outputs_of(example, inputs), found.outputs):
        raise Unsupported(
            f"two calls of {example.call.method} with the same input differ, so it draws random numbers or keeps state "
            "outside the model",
            ANOTHER_PART,
        )
    if example.state_inputs:  # its first values are for one size of batch
        return found
    for name, tensor in example.inputs.items():
        # A recurrent layer's batch is its second axis, unless it was built with batch_first.
        matching = [index for index, size in enumerate(tensor.shape[:2]) if size in recurrent_batches]
        found.batch_axes |= {(name, index) for index in matching or range(min(tensor.ndim, 1))}
    return found
