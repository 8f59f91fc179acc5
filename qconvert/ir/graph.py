"""A flat list of nodes in SSA form, as one call ran them. Each type has that call's shape and strides.

If the graph is to be reused for other calls, those shapes are only an example. Sizes are then values, and `guard` nodes
check that the graph holds for them. Ranks, dtypes and scales are the same at every call.

A graph that is read from a file has no types, since nothing has run. Nor are its operators' parameters known, so each
node has just the two arguments `args` and `kwargs`. It has no outputs: its last node is a RETURN of the nested result.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qconvert.script.values import leaves, map_leaves

NUMBER = "number"  # the dtype of a Python number or string
RETURN = "return"


@dataclass(frozen=True)
class TensorType:
    dtype: str  # torch's name, such as float32 or quint8, or NUMBER
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # some of torch's kernels round differently in each memory format
    scale: float | None = None  # set, like `zero_point`, if the tensor is quantized per tensor
    zero_point: int | None = None
    channel_axis: int | None = None  # set if the tensor is quantized per channel

    @property
    def is_quantized(self) -> bool:
        return self.dtype.startswith("q")


@dataclass(eq=False)
class Storage:
    """A tensor's memory. Values that are views of each other share one `Storage`."""

    depends_on_input: bool
    is_external: bool = False  # it belongs to the caller or to the model, and so outlives the call
    is_written: bool = False  # whether some node changes it in place


@dataclass(eq=False)
class Value:
    type: TensorType = TensorType("", (), ())  # empty in a graph without types
    storage: Storage = field(default_factory=lambda: Storage(depends_on_input=True))
    const: Any = None  # the tensor itself, if it is the model's own or was folded
    producer: "Node | None" = field(default=None, repr=False)  # set only if the producing node is constant
    name: str = ""  # its name in the file that the graph was read from

    @property
    def is_number(self) -> bool:
        return self.type.dtype == NUMBER

    @property
    def is_constant(self) -> bool:
        """Whether every call gives it the same contents."""
        is_known = self.const is not None or self.producer is not None
        return is_known and not (self.storage.depends_on_input or self.storage.is_written)


@dataclass(eq=False)
class Node:
    op: str  # one of the runtime's operators, such as conv, or an ATen overload, such as aten::add.Tensor
    args: dict[str, Any]  # by parameter name: values, packed layers, literals, and lists of these
    outputs: list[Value]  # the tensors of its result, flattened
    layer: str  # the name of the packed layer that it is given, or else of the module that calls it
    writes: tuple[str, ...] = ()  # the parameters whose tensors it changes in place
    is_constant: bool = False  # whether every call gives it the same arguments, and gets the same result
    is_random: bool = False  # whether it advances a random number generator
    is_guard: bool = False  # whether later nodes rely on its check, or on how many results it has and on their ranks

    @property
    def inputs(self) -> list[Value]:
        return values_in(self.args)

    @property
    def tensor_inputs(self) -> list[Value]:
        return [value for value in self.inputs if not value.is_number]

    @property
    def written(self) -> list[Value]:
        return values_in([self.args.get(name) for name in self.writes])

    @property
    def result(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> Iterator[Any]:
        """All of the node's arguments, flattened: its input values, literals and packed layers."""
        return leaves(self.args)

    # The following are for a graph without types.

    @property
    def positional(self) -> list[Any]:
        return self.args["args"]

    @property
    def keywords(self) -> dict[str, Any]:
        return self.args["kwargs"]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.positional[position] if position < len(self.positional) else self.keywords.get(name, default)


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def substituted(self, replacements: Mapping[Value, Value]) -> "Graph":
        """A copy in which each key is replaced, wherever it is defined or used."""

        def replaced(values: Any) -> Any:
            return map_leaves(lambda leaf: replacements.get(leaf, leaf) if isinstance(leaf, Value) else leaf, values)

        if not replacements:
            return self
        nodes = [replace(node, args=replaced(node.args), outputs=replaced(node.outputs)) for node in self.nodes]
        return Graph(self.inputs, nodes, replaced(self.outputs))

    def use_counts(self) -> Counter[Value]:
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    def last_uses(self) -> dict[Value, int]:
        """The index of the last node that makes or reads each value. For an output it is the number of nodes."""
        found = {value: index for index, node in enumerate(self.nodes) for value in (*node.inputs, *node.outputs)}
        return found | dict.fromkeys(self.outputs, len(self.nodes))


def values_in(arguments: object) -> list[Value]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, Value)]
