"""Runs a .pt2 file by walking its graph through torch's operators. `torch.export.load` would execute text from it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert import limits
from qconvert.errors import BadFile, BadInput, QconvertError, summary
from qconvert.export.pt2.allowed_operators import function_named
from qconvert.export.runner import ExportedFile, Port
from qconvert.formats.pt2.program import TorchConstant, read_pt2
from qconvert.formats.pt2.sizes import SMALLEST_TRACED
from qconvert.ir import Graph, Node, Value
from qconvert.model.arrays import Array, named_dtype
from qconvert.script.values import Device, leaves, map_leaves
from qconvert.tensors import flat_arrays, from_array

CPU = torch.device("cpu")


class Pt2File(ExportedFile):
    runtime = "torch"

    def __init__(self, path: Path) -> None:
        program = read_pt2(path)
        self._declared, self._ranges, self._walk = program.inputs, program.ranges, _Walk(program.graph)
        self._layer_outputs = program.layer_outputs
        self._weights = {name: from_array(array, CPU) for name, array in program.weights.items()}
        self.inputs = [
            Port(name, dtype, tuple(size if isinstance(size, int) else None for size in shape))
            for name, dtype, shape in program.inputs
        ]
        self.outputs = [""] * len(program.graph.nodes[-1].positional)  # the file's names are only those of operators

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(inputs, {})[0]

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        outputs, layers = self._run(inputs, self._layer_outputs)
        return (outputs, layers) if layers else None

    def _run(self, inputs: Sequence[Array], wanted: dict[Value, str]) -> tuple[list[Array], dict[str, Array]]:
        self._check_sizes(inputs)
        given = self._weights | {
            port.name: from_array(np.asarray(x, named_dtype(port.dtype), order="C"), CPU)
            for port, x in zip(self.inputs, inputs, strict=True)
        }
        with torch.no_grad():
            call = _Call(limits.Budget(limits.LOOP_TURNS), wanted, {})
            return flat_arrays(self._walk.run(call, [given[each.name] for each in self._walk.inputs])), call.layers

    def _check_sizes(self, inputs: Sequence[Array]) -> None:
        """The graph is correct only for the sizes that it declares. On others it may run, and give wrong numbers."""
        symbols: dict[str, int] = {}
        for (name, _, shape), x in zip(self._declared, inputs, strict=True):
            if x.ndim != len(shape):
                raise BadInput(f"its input {name} has {len(shape)} axes, and is given {x.ndim}")
            for axis, (declared, size) in enumerate(zip(shape, x.shape, strict=True)):
                wanted = declared if isinstance(declared, int) else symbols.setdefault(declared, size)
                least, most = self._ranges.get(str(declared), (None, None))
                wanted = max(wanted, least) if least is not None and least > SMALLEST_TRACED else wanted
                wanted = wanted if most is None else min(wanted, most)
                if size != wanted:
                    raise BadInput(f"axis {axis} of its input {name} cannot have the size {size}; try {wanted}")


class _Call(NamedTuple):
    turns: limits.Budget
    wanted: dict[Value, str]  # the values to keep, with the names of their layers
    layers: dict[str, Array]  # the kept values, by their layers' names


class _Walk:
    """A graph with each node's function looked up, so that a file is refused before any of it runs."""

    def __init__(self, graph: Graph) -> None:
        self.inputs, self._outputs = graph.inputs, graph.nodes[-1].positional
        released: list[list[Value]] = [[] for _ in graph.nodes]
        for value, index in graph.last_uses().items():
            released[index].append(value)
        self._steps = [
            (node, _function(node), map_leaves(_constant, (node.positional, node.keywords)), unused)
            for node, unused in zip(graph.nodes[:-1], released, strict=False)
        ]

    def run(self, call: _Call, inputs: Sequence[Any]) -> tuple[Any, ...]:
        values = dict(zip(self.inputs, inputs, strict=True))

        def value_of(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Value) else leaf

        for node, function, arguments, released in self._steps:
            args, kwargs = map_leaves(value_of, arguments)
            try:
                result = function(call, *args, **kwargs)
            except (QconvertError, MemoryError):
                raise
            except Exception as error:  # the file chooses the function and its arguments
                raise BadInput(f"torch cannot run it on this input ({node.op}: {summary(error)})") from error
            results = result if isinstance(result, tuple) else (result,)
            if len(results) < len(node.outputs):
                raise BadFile(f"it is damaged: {node.op} does not give {len(node.outputs)} results")
            for value, each in zip(node.outputs, results, strict=False):
                values[value] = each
                if value in call.wanted and type(each) is Tensor:
                    call.layers[call.wanted[value]] = flat_arrays(each)[0].copy()
            for value in released:
                del values[value]
        return tuple(leaves(map_leaves(value_of, self._outputs)))


def _constant(leaf: Any) -> Any:
    match leaf:
        case TorchConstant(name):
            return getattr(torch, name)
        case Device():
            return CPU
        case Graph():
            return _Walk(leaf)
    return leaf


def _function(node: Node) -> Callable[..., Any]:
    return HIGHER_ORDER.get(node.op) or partial(_apply, function_named(node.op))


def _apply(function: Callable[..., Any], call: _Call, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _cond(call: _Call, condition: Any, if_true: _Walk, if_false: _Walk, operands: list[Any]) -> tuple[Any, ...]:
    return (if_true if condition else if_false).run(call, operands)


def _scan(call: _Call, body: _Walk, carry: Sequence[Any], sequences: list[Any], others: list[Any]) -> tuple[Any, ...]:
    """The body takes the carry and one row of each sequence. It gives the next carry, then a row of each output."""
    call.turns.spend(len(sequences[0]))
    rows = []
    for row in zip(*sequences, strict=True):
        results = body.run(call._replace(wanted={}), [*carry, *row, *others])
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    if not rows:
        raise ValueError("the sequence is empty")
    return *carry, *map(torch.stack, zip(*rows, strict=True))


HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "torch.ops.higher_order.cond": _cond,
    "torch.ops.higher_order.scan": _scan,
}
