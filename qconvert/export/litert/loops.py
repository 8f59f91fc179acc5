"""A scan over time steps, as a WHILE. So neither the file nor the runtime holds a weight once for each step."""

from collections.abc import Callable

from qconvert.export.litert.graph import BOOL, INT32, BuiltinOperator, LiteGraph, LiteValue, Tensor, constant
from qconvert.export.litert.movement import gather

# Takes the state and each sequence's item. Returns the new state and an output.
TimeStep = Callable[[LiteGraph, list[LiteValue]], list[LiteValue]]


def scan(graph: LiteGraph, step: TimeStep, state: list[LiteValue], sequences: list[LiteValue]) -> list[LiteValue]:
    """The loop carries the step's number, the state, the outputs so far and the sequences.

    A step's output has the shape of the first part of the state, as in every recurrent layer.
    """
    length, count = sequences[0].shape[0], len(state)
    blank = graph.expand(constant(0, state[0].element), (length, *state[0].shape))
    first = [graph.stored(each) for each in (constant([0], INT32), *state, blank, *sequences)]

    condition = LiteGraph(graph.keeps_integers, _like(first))
    condition.outputs = [condition.add("LESS", [condition.inputs[0], [length]], [1], BOOL)]

    body = LiteGraph(graph.keeps_integers, _like(first), notes=graph.notes)
    index, *carried = map(LiteValue.of, body.inputs)
    items = [gather(body, each, 0, body.reshape(index, [])) for each in carried[count + 1 :]]
    *after, output = step(body, [*carried[:count], *items])
    start = body.add("PAD", [index.tensor, [[0, output.rank]]], [output.rank + 1], INT32)
    update = [carried[count].tensor, body.stored(body.reshape(output, (1, *output.shape))), start]
    body.outputs = [
        body.add("ADD", [index.tensor, [1]], [1], INT32),
        *map(body.stored, after),
        body.add("DYNAMIC_UPDATE_SLICE", update, blank.shape, blank.element),
        *body.inputs[count + 2 :],
    ]

    final = _like(first)
    graph.operators.append(
        BuiltinOperator("WHILE", [*first], final, {"condSubgraphIndex": condition, "bodySubgraphIndex": body})
    )
    return [LiteValue.of(each) for each in final[1 : count + 2]]


def _like(tensors: list[Tensor]) -> list[Tensor]:
    return [Tensor(each.shape, each.element) for each in tensors]
