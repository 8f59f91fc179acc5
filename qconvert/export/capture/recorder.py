"""Builds the graph of one path through a model's code, as that code runs on fake tensors.

A symbolic number becomes nodes that compute it from the sizes of tensors and from numbers that were read with `item`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.errors import BadInput, Unsupported, summary
from qconvert.export import operators
from qconvert.export.capture.computed_sizes import in_float64, needs_float64
from qconvert.export.capture.paths import Branch, Path
from qconvert.export.capture.shapes import fake_result, without_unknown_size
from qconvert.export.capture.sizes_in_tensors import SizesInTensors
from qconvert.export.failures import ANOTHER_PART, OTHER_PARTS, is_raised_in_library, root_cause
from qconvert.export.input_checks import FAILED
from qconvert.export.packed_sequences import Packing
from qconvert.ir import NUMBER, Node, TensorType, Value
from qconvert.ir.ops import op_def
from qconvert.runtime.aten import aten_operator
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.registry import Operator
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import SYMBOLS, QTensor, data_of, storage_of
from qconvert.torch_compat import (
    SymbolicTensors,
    assume,
    depends_on_values,
    evaluated,
    formula_of,
    hint_of,
    is_data_dependent_error,
    is_fake,
    untraced,
)

MOST_BRANCHES_ON_A_PATH = 16
# These operators are computed at once if their arguments are constant. So are those whose `OpDef` needs constants.
FOLDED = ("assemble", "item", "part", "quantize_per_channel")
# Python raises these when it is given a symbol for a number, so they do not show that the model refuses its input.
ACCIDENTS = (TypeError, AttributeError)


class PathRecorder(GraphBuilder):
    def __init__(
        self, backend: Backend, symbolic: SymbolicTensors, inputs: list[Tensor], choices: list[bool], may_branch: bool
    ) -> None:
        self._sizes: dict[Any, tuple[Value, int]] = {}  # for each symbol that is a size, a tensor and its axis
        self._items: dict[Any, Value] = {}  # for each symbol that was read from a tensor, the result of that node
        self._read: dict[Value, Any] = {}  # the number that each tensor gave, so that a second read gives the same
        self._computed: dict[Any, Any] = {}  # the symbol that stands for each size that `needs_float64`
        self._since_branch: set[Any] = set()  # the symbols that were made after the latest branch on values
        self.constants: list[Value] = []
        super().__init__(GraphInterpreter(backend), inputs, lambda x: not is_fake(data_of(x)))
        self._input_symbols = {symbol for formula in self._sizes for symbol in formula.free_symbols}
        self.symbolic, self.may_branch, self._choices = symbolic, may_branch, choices
        self.layer = ""
        self.branches: dict[Any, Branch] = {}  # those on values, by the formula of their condition
        self.branches_on_sizes: set[Any] = set()  # what the model's own code has found true of sizes, as formulas
        self.recurrent_batches: set[Any] = set()
        # No guard says that `squeeze` kept an axis of symbolic size, or that fixed sizes would make an `item` constant.
        self.has_unguarded_assumptions = False
        self.packings: dict[int, Packing] = {}  # by the storage of the batch sizes
        self.is_in_node = self._is_in_operator = self._is_not_empty = False
        self._operator_error: Exception | None = None
        self._last_read_in: str | None = None  # the latest layer to read a number from its input
        self._sizes_in_tensors = SizesInTensors(self._constant)

    @property
    def deciding_layer(self) -> str:
        return self.layer if self._last_read_in is None else self._last_read_in

    @contextmanager
    def in_operator(self) -> Iterator[None]:
        """Marks torch's or qconvert's code, whose guards and errors are not the model's own."""
        was_in_operator, self._is_in_operator = self._is_in_operator, True
        try:
            yield
        except Exception as error:
            self._operator_error = error
            raise
        finally:
            self._is_in_operator = was_in_operator

    @contextmanager
    def as_if_not_empty(self) -> Iterator[None]:
        """Within, a branch on whether values have left a tensor empty takes the side for one that is not."""
        self._is_not_empty = True
        try:
            yield
        finally:
            self._is_not_empty = False

    # Nodes

    def add(self, operator: Operator, args: dict[str, Any], layer: str) -> Any:
        self.layer, name = layer, operator.name
        if name != operators.call.name:
            args = map_leaves(partial(self._computed_exactly, "upsample" in name), args)
        if name == "aten::reshape":
            args["shape"] = without_unknown_size(args["self"], args["shape"])
        first: Any = next(iter(args.values()), None)
        if "upsample" in name or "pool" in name:
            _assume_not_empty(first.shape, args.get("output_size"))
        packing = self.packings.get(storage_of(first)) if name in ("item", "tolist") else None
        if packing and (name == "tolist" or first.storage_offset() == 0):
            return packing if name == "tolist" else packing[0]
        is_list_literal = name == "new_tensor" and isinstance(first, list | tuple)
        if (name in FOLDED or op_def(name).needs_constants or is_list_literal) and self._are_constant(args):
            result = self._folded(operator, args)
            needs_copy = is_list_literal or name == "part"  # since the model may write to it
            return self.add(aten_operator("aten::clone"), {"self": result}, layer) if needs_copy else result
        if cause := op_def(name).needs_constants:
            raise Unsupported(f"{cause}, which cannot be exported", OTHER_PARTS)
        if name == "item":
            return self._item(first)
        if name.startswith("aten::squeeze"):
            sizes = [first.shape[axis] for axis in leaves(args.get("dim", [*range(first.ndim)])) if first.ndim]
            self.has_unguarded_assumptions |= any(formula_of(size).free_symbols for size in sizes)
        if name == "rnn_layer":
            self.recurrent_batches.add(formula_of(args["state"][0].shape[0]))
            if isinstance(packing := args["batch_sizes"], Packing):
                return super().add(operators.packed_rnn_layer, args | {"batch_sizes": packing.fields()}, layer)
        return super().add(operator, args, layer)

    def _run(self, node: Node, args: dict[str, Any]) -> Any:
        self.is_in_node = True
        try:
            with self.in_operator():
                args.update(map_leaves(self._as_fake, args))  # in place, so that `_record` finds the views of constants
                return fake_result(self.interpreter.backend, node, args)
        finally:
            self.is_in_node = False

    def _as_fake(self, leaf: Any) -> Any:
        if isinstance(leaf, QTensor) and not is_fake(leaf.data):
            return replace(leaf, data=self.symbolic.constant(leaf.data))
        return self.symbolic.constant(leaf) if isinstance(leaf, Tensor) and not is_fake(leaf) else leaf

    def _record(self, node: Node, args: dict[str, Any], result: Any) -> Any:
        for role, value in node.args.items():
            if isinstance(value, Value) and value.const is not None:
                value.name = value.name or f"{node.layer}.{role}"
        number = self._sizes_in_tensors.computed(node, args, result)
        self._bind_outputs(node, args, result)
        if isinstance(result, SYMBOLS):
            node.outputs.append(self._items.setdefault(formula_of(result), Value(TensorType(NUMBER, (), ()))))
            self._since_branch.add(formula_of(result))
        node.is_guard = result is None  # it is an assertion
        self._sizes_in_tensors.track(node, number)
        self._append(node)
        return result

    def _bind(self, tensor: Any, value: Value) -> Value:
        """The graph's types hold the example's sizes, and 0 for a size that depends on values."""
        for axis, size in enumerate(value.type.shape):
            formula = formula_of(size)
            if any(each not in self._sizes and each not in self._items for each in formula.free_symbols):
                self._sizes[formula] = value, axis
                self._since_branch.add(formula)
            elif formula in self._sizes and self._sizes[formula][0] is self.value_of(tensor):
                self._sizes[formula] = value, axis  # an operator such as `t_` may have moved the axis
        shape, strides = map_leaves(hint_of, (value.type.shape, value.type.strides))
        value.type = replace(value.type, shape=shape, strides=strides)
        if value.const is not None:
            self.constants.append(value)
        return super()._bind(tensor, value)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLS):
            return self._number(formula_of(leaf)) if formula_of(leaf).free_symbols else hint_of(leaf)
        return self.value_of(leaf) or super()._argument(leaf)

    def _are_constant(self, args: dict[str, Any]) -> bool:
        if any(isinstance(leaf, SYMBOLS) and formula_of(leaf).free_symbols for leaf in leaves(args)):
            return False
        return all(each.is_constant for each in map(self._argument, leaves(args)) if isinstance(each, Value))

    def _folded(self, operator: Operator, args: dict[str, Any]) -> Any:
        real = map_leaves(lambda x: self._constant(x) if isinstance(x, Value) else x, map_leaves(self._argument, args))
        with untraced():
            return operator.run(self.interpreter.backend, *operator.split(real))

    def _constant(self, value: Value) -> Any:
        with untraced():
            return self.interpreter.evaluate(value)

    # Numbers

    def _item(self, x: Tensor | QTensor) -> Any:
        value = self._argument(x)
        if (size := self._sizes_in_tensors.number_in(value)) is not None:
            return size
        if value not in self._read or value.storage.is_written:
            number = super().add(operators.call, {"function": _read_number, "args": [x], "kwargs": {}}, self.layer)
            self._read[value] = number != 0 if value.type.dtype == "bool" else number
        self._last_read_in, self.has_unguarded_assumptions = self.layer, True
        return self._read[value]

    def _computed_exactly(self, is_resampled: bool, leaf: Any) -> Any:
        if not (isinstance(leaf, torch.SymInt) and needs_float64(formula := formula_of(leaf), is_resampled)):
            return leaf
        if formula not in self._computed:
            numbers = {symbol: self._number(symbol) for symbol in sorted(formula.free_symbols, key=str)}
            with self.in_operator():
                size = self._computed[formula] = self.symbolic.unknown_integer()
            result = self._items[formula_of(size)] = Value(TensorType(NUMBER, (), ()))
            self._append(operators.call_node(in_float64, [formula, numbers], [result], self.layer))
            self._since_branch.add(formula_of(size))
        return self._computed[formula]

    def _number(self, formula: Any) -> Value:
        """Adds the nodes that compute it. They are never shared, so that each path and each side has its own."""
        if formula in self._items:
            return self._items[formula]
        result = Value(TensorType(NUMBER, (), ()))
        if formula in self._sizes:
            x, axis = self._sizes[formula]
            self._append(Node("size", {"x": x, "dim": axis}, [result], self.layer))
        elif formula.is_Symbol:
            raise Unsupported("it uses a size that torch cannot trace back to a tensor", ANOTHER_PART)
        else:
            symbols = {symbol: self._number(symbol) for symbol in sorted(formula.free_symbols, key=str)}
            self._append(operators.call_node(evaluated, [formula, symbols], [result], self.layer))
        return result

    # What the symbolic tensors report

    def on_question(self, formula: Any, answer: Callable[[], Any]) -> Any:
        """Some code needs the value of a formula. `answer` gives that of the example, or raises if it has none."""
        if self.is_in_node:
            return answer()
        if formula in self.branches:
            return self.branches[formula].side
        is_condition = not isinstance(formula, sympy.Expr)
        try:
            value = answer()
        except Exception as error:
            if not (is_data_dependent_error(error) and is_condition):
                raise
            if self._is_not_empty:
                return bool(formula.subs(dict.fromkeys(formula.free_symbols, 1)))
            return self._branch(formula)
        if not self._is_in_operator and formula.free_symbols & self._input_symbols:
            self.branches_on_sizes.add((formula if value else ~formula) if is_condition else sympy.Eq(formula, value))
        return value

    def on_assumption(self, formula: Any) -> None:
        """Keeps a `torch._check`. One about a number from before a branch is dropped: the other side shares that."""
        if not self.is_in_node and formula.free_symbols & self._since_branch:
            self._append(replace(operators.call_node(assume, [self._number(formula)], [], self.layer), is_guard=True))

    def _branch(self, formula: Any) -> bool:
        depth, layer = len(self.branches), self.deciding_layer
        if not self.may_branch:
            raise Unsupported(
                "it branches on the values in a tensor, which this format cannot hold",
                "Export to ONNX or .pt2, or export a part without the branch, with --module or --method.",
                layer=layer or None,
            )
        if depth == MOST_BRANCHES_ON_A_PATH:
            cause = f"it loops on the values in a tensor, or branches on them more than {depth} times"
            raise Unsupported(cause, ANOTHER_PART, layer=layer or None)
        side, condition = self._choices[depth] if depth < len(self._choices) else True, self._number(formula)
        self.branches[formula] = Branch(condition, side, len(self._nodes), layer)
        self._since_branch.clear()
        return side

    # The end of the path

    def is_raised_by_model(self, error: BadInput) -> bool:
        """Whether the error comes from a `raise` or an `assert` in the model's own code."""
        root = root_cause(error)
        is_operators = self._operator_error is not None and root_cause(self._operator_error) is root
        return not (is_operators or isinstance(root, ACCIDENTS) or is_raised_in_library(root))

    def failed_path(self, error: BadInput) -> Path:
        root = root_cause(error)
        message = root.cause if isinstance(root, BadInput) else f"{FAILED}: {summary(root)}"
        return Path(self._inputs, self._nodes, {}, list(self.branches.values()), message)

    def finished_path(self, outputs: dict[str, Tensor]) -> Path:
        graph = self.finish(outputs.values())
        if self.unsupported_reason:
            raise Unsupported(f"{self.unsupported_reason}, so it cannot be exported", OTHER_PARTS)
        return Path(
            graph.inputs, graph.nodes, dict(zip(outputs, graph.outputs, strict=True)), [*self.branches.values()]
        )


def _assume_not_empty(shape: torch.Size, output_size: Any) -> None:
    """Pooling and resampling take no empty image. Torch asks about that, and of a size from values it cannot know."""
    count = math.prod(shape) if not depends_on_values(shape[0]) else None  # a batch of boxes may be empty
    for size in filter(depends_on_values, leaves([*shape[2:], count, output_size])):
        assume(size > 0)
        assume(size != 0)


def _read_number(x: Tensor | QTensor) -> Any:
    """A bool is read as an integer, so that the result is a symbol and not a formula."""
    values = x.dequantize() if isinstance(x, QTensor) else x
    return (values.long() if values.dtype == torch.bool else values).item()
