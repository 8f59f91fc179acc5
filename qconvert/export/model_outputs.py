"""Runs the model on real tensors, for the outputs that its export must give."""

from collections.abc import Sequence

from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.export.example import Example
from qconvert.export.failures import ANOTHER_PART
from qconvert.export.state.values import FROM_SIZES, MoreState, UnfitState
from qconvert.export.state_search import are_equal, attributes_read, run
from qconvert.model.arrays import Array


def outputs_of(example: Example, inputs: Sequence[Tensor]) -> list[Array]:
    """The model's outputs, and then its new state. Any attribute that the call writes is restored.

    Raises if these inputs reveal more state than the example has.
    """
    snapshot = example.snapshot()
    try:
        with snapshot:
            outputs = run(example, inputs)
        written = example.state.without(snapshot.written(), inputs)
    finally:
        snapshot.restore()
    if read := [each.name for each in attributes_read(example, written, inputs)]:
        is_resized = [each.shape for each in inputs] != [each.shape for each in example.inputs.values()]
        raise UnfitState(read, FROM_SIZES) if is_resized else MoreState(read)
    return outputs


def repeatable_outputs(example: Example) -> list[Array]:
    """The outputs on the example. Raises if there are none, or if a second call gives others."""
    inputs, method = list(example.inputs.values()), example.call.method
    outputs = outputs_of(example, inputs)
    if not (own := outputs[: len(outputs) - len(example.state_inputs)]):
        raise Unsupported(f"{method} returns no tensor", "Choose another method with --method.")
    if not any(each.size for each in own):
        cause = f"{method} returns only empty tensors for the example, so an export could not be checked"
        raise Unsupported(cause, "Give an --input for which it returns something, such as an image with objects in it.")
    if not are_equal(outputs_of(example, inputs), outputs):
        cause = "with the same input differ, so it draws random numbers or keeps state outside the model"
        raise Unsupported(f"two calls of {method} {cause}", ANOTHER_PART)
    return outputs
