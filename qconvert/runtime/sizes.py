"""Captures a graph that holds for inputs of any size: sizes are values, and each branch on one is a guard.

A missed guard would silently give wrong numbers, so every read of a size is watched. An adapter that reads one becomes
a single node, which runs that adapter again at every call. If a size is read anywhere else, the graph is used only for
the sizes of this call.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qconvert.backends import Backend
from qconvert.backends.graphs import GuardFailed
from qconvert.ir import NUMBER, Graph, Node, Storage, TensorType, Value
from qconvert.ir.ops import REARRANGING, VIEWING
from qconvert.passes import fix_sizes
from qconvert.runtime.aten import changes_shape_in_place, has_data_dependent_shape, may_return_view
from qconvert.runtime.builder import GraphBuilder, varies
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.executor import GraphInterpreter
from qconvert.runtime.operators.prim_ops import NUMBER_CASTS
from qconvert.runtime.registry import ADAPTERS, QUANTIZED_ADAPTERS, Operator, define
from qconvert.script.builtins import ARGUMENT_ERRORS, BUILTINS
from qconvert.script.tracked import SCALARS, Tracked, has_tracked, hint
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import AnyTensor, QTensor, dtype_name, is_tensor, storage_of, tensors_in
from qconvert.torch_compat import with_function_modes, without_function_modes

# The code may ask a tensor for these, since the answer is the same at every call of a plan.
FIXED_TRAITS = set(
    "device dim dtype element_size is_complex is_floating_point is_nested is_quantized is_signed layout ndim "
    "untyped_storage".split()
)
LAYOUT_TRAITS = {"__len__", "is_contiguous", "numel", "shape", "size", "storage_offset", "stride"}
# The rank of these operators' results depends on sizes or numbers, so their nodes count as guards.
SHAPING_ITS_RESULTS = {
    f"aten::{name}" for name in "corrcoef cov flatten.using_ints squeeze squeeze.dim squeeze.dims".split()
}
# At some sizes these return another dtype, as `einsum` of integers does, or return their input itself.
TYPED_BY_SIZES = {"aten::bincount", "aten::sum_to_size"}
TYPE_QUERIES = {"aten::dim", "aten::is_floating_point", "aten::size", "prim::dtype", "prim::shape"}
SIZE_QUERIES = {
    *(f"aten::{name}" for name in "size stride len numel is_contiguous is_same_size".split()),
    *("prim::shape", "prim::nbytes"),
}
# Adapters that pass their numbers on to operators, and never look at them.
PASSING_NUMBERS_ON = {f"aten::{name}" for name in (*REARRANGING, *VIEWING, "empty", "new_empty")}
PASSING_NUMBERS_ON |= {"prim::NumToTensor"}


@define()
def size(backend: Backend, x: AnyTensor, dim: int) -> int:
    return x.shape[dim]


@define()
def guard(backend: Backend, number: object, expected: object) -> None:
    if number != expected or (type(number) is float and repr(number) != repr(expected)):  # 0.0 is not -0.0
        raise GuardFailed


@define()
def builtin(backend: Backend, name: str, args: list[Any], kinds: list[type]) -> Any:
    try:
        result = BUILTINS[name](*args)
    except ARGUMENT_ERRORS as error:  # the call is then interpreted, which reports the error properly
        raise GuardFailed from error
    if [type(leaf) for leaf in leaves(result)] != kinds or (type(result) is int and result.bit_length() > 64):
        raise GuardFailed
    return result


@define()
def adapter(backend: Backend, name: str, args: Any, kwargs: dict[str, Any], traits: Any) -> Any:
    """Runs one of torch's operators by name, with whatever operators its adapter then chooses."""
    result = Dispatcher(backend).call(name, *args, **kwargs)
    if map_leaves(_traits, result) != traits:
        raise GuardFailed
    return result


def _traits(leaf: object) -> object:
    """The properties of a result that later nodes rely on: its dtype and qparams, or a number's type."""
    if isinstance(leaf, QTensor):
        return leaf.data.dtype, leaf.axis, *(() if leaf.axis is not None else (leaf.scale, leaf.zero_point))
    return leaf.dtype if isinstance(leaf, Tensor) else type(leaf)


class SizeTracker(GraphBuilder):
    """A builder that also records the arithmetic and the branches on sizes, as nodes and guards."""

    def __init__(self, backend: Backend, inputs: list[Any]) -> None:
        """`inputs` are tensors and numbers. The model's code runs on `tracked_inputs`, where numbers are `Tracked`."""
        super().__init__(GraphInterpreter(backend), [], lambda tensor: True)
        self._numbers: dict[Value, Any] = {}
        self.tracked_inputs = [x if is_tensor(x) else self._new_number(x, Storage(True)) for x in inputs]
        self._inputs += [self._new_input(x) if is_tensor(x) else x.value for x in self.tracked_inputs]
        self.is_for_these_sizes = False
        self.has_read_values = False  # from then on, any size or number may come from a tensor's values
        self.is_in_adapter = self._adapter_has_read = False
        self._holding_values = {value.storage for value in self._inputs if not value.is_number}
        self._guarded: set[Value] = set()
        self._copies: set[Value] = set()
        self._asked: set[Value] = set()
        self._numbers_in_tensors: dict[Value, Tracked] = {}  # a trace keeps its sizes in tensors

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches for uses of tensors outside operators. The model's code must run within this context."""
        with with_function_modes(), _UsesOfTensors(self._note_use):
            yield

    def rely_on_type_of(self, tensor: AnyTensor) -> None:
        """Notes that the code read this tensor's rank or dtype, so that its node runs even if nothing else needs it."""
        self._asked.add(self._argument(tensor))

    def _note_use(self, name: str) -> None:
        if self.is_in_adapter:
            self._adapter_has_read = True
        elif name in LAYOUT_TRAITS:
            self.tie_to_these_sizes()
        else:
            self.give_up(f"it calls {name} of a tensor, outside any operator")

    def tie_to_these_sizes(self) -> None:
        self.is_for_these_sizes = True
        if self.has_read_values:
            self.give_up("its sizes or numbers depend on the input's values")

    def finish(self, outputs: Iterable[Any]) -> Graph:
        graph = super().finish(outputs)
        copied = {value.storage for value in self._copies}
        for node in graph.nodes:
            node.is_guard |= not self._asked.isdisjoint(node.outputs)
            # At other sizes this copy may be the source tensor itself, whose shape would then change too.
            if changes_shape_in_place(node.op) and any(value.storage in copied for value in node.written):
                self.tie_to_these_sizes()
        lasting = [node for node in graph.nodes if any(value.storage.is_external for value in node.written)]
        is_on_gpu = self.interpreter.backend.device.type != "cpu"
        # A plan cannot undo these after a guard fails.
        if any(changes_shape_in_place(node.op) or node.op == "assign" for node in lasting):
            self.tie_to_these_sizes()
        if is_on_gpu and any(node.is_random for node in graph.nodes):
            self.tie_to_these_sizes()
        # The source tracks which of its tensors are returned or written, and at other sizes a copy may be a view.
        returned = {value.storage for value in graph.outputs}
        if any(storage.is_written or storage in returned for storage in self._constant_storages.values()):
            self.tie_to_these_sizes()
        return graph

    # Nodes

    def add(self, operator: Operator, args: dict[str, Any], layer: str) -> Any:
        if operator.name == "item" and not self.is_in_adapter:
            value = self._argument(args["x"])
            if value in self._numbers_in_tensors and not value.storage.is_written:
                return self._numbers_in_tensors[value]
        with without_function_modes():
            result = super().add(operator, args, layer)
        number = args["values"] if operator.name == "new_tensor" and args["dtype"] is None else None
        if type(number) is Tracked and type(number.hint) is int:
            self._numbers_in_tensors[self._argument(result)] = number
        return result

    def _argument(self, leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf.value if type(leaf) is Tracked else leaf
        with without_function_modes():
            return super()._argument(leaf)

    def _run(self, node: Node, args: dict[str, Any]) -> Any:
        return super()._run(node, map_leaves(hint, args))

    def _record(self, node: Node, args: dict[str, Any], result: Any) -> Any:
        """Where the plain builder gives up on a number that a node returns, this tracks it."""
        viewed = node.tensor_inputs[0].storage if node.tensor_inputs and _may_return_view(node, result) else None
        self._bind_outputs(node, args, result, viewed)
        self._append(node)
        if _updates_statistics(node):
            self.give_up(f"it calls {node.op}, which updates its running statistics")
        if not varies(node):
            return result
        if viewed and is_tensor(result) and storage_of(result) not in map(storage_of, tensors_in(args)):
            self._copies.update(node.outputs)
        node.is_guard = node.op in SHAPING_ITS_RESULTS or isinstance(result, list) or node.op == adapter.name
        if reads_values := node.is_random or any(value.storage in self._holding_values for value in node.inputs):
            self._holding_values.update(value.storage for value in (*node.outputs, *node.written))
            self.has_read_values |= has_data_dependent_shape(node.op, args)
        if node.op in TYPED_BY_SIZES or (node.op == "aten::einsum" and not result.is_floating_point()):
            self.tie_to_these_sizes()
        if not (node.writes or _always_returns_itself(node)):
            self._guard_returned_inputs(node, args, result)
        others = [leaf for leaf in leaves(result) if not (is_tensor(leaf) or leaf is None)]
        has_numbers = bool(others) or (isinstance(result, list) and not node.outputs)  # `tolist` may give none
        self.has_read_values |= reads_values and has_numbers
        if has_numbers and self.is_in_adapter:
            self._adapter_has_read = True
        elif others and not tensors_in(result) and all(isinstance(leaf, SCALARS) for leaf in others):
            return self._with_numbers(node, result, reads_values)
        elif others:
            self.give_up(f"it makes a {type(others[0]).__name__} of a tensor that depends on the input")
        return result

    def _guard_returned_inputs(self, node: Node, args: dict[str, Any], result: Any) -> None:
        """If a node returned its input itself, guards that it still does, since the two are now one value."""
        inputs = zip(tensors_in(args), node.tensor_inputs, strict=True)
        for (tensor, value), (returned, output) in product(inputs, zip(tensors_in(result), node.outputs, strict=True)):
            if tensor is returned:
                self.guard(self._add_numbers(builtin, "aten::__is__", [value, output], [bool], result=True))

    # Numbers

    def _new_number(self, number: Any, storage: Storage) -> Tracked:
        self._numbers[value := Value(TensorType(NUMBER, (), ()), storage)] = number
        return Tracked(number, value, self)

    def computes_sizes(self, graph: Graph) -> bool:
        """Whether `with_fixed_sizes` would take nodes out."""
        return not self.has_read_values and any(value.is_number for node in graph.nodes for value in node.outputs)

    def with_fixed_sizes(self, graph: Graph) -> Graph:
        return graph if self.has_read_values else fix_sizes(graph, self._numbers, self._copies)

    def _with_numbers(self, node: Node, result: Any, are_values: bool) -> Any:
        storage = Storage(depends_on_input=True)
        if are_values:
            self._holding_values.add(storage)
        tracked = map_leaves(lambda leaf: self._new_number(leaf, storage), result)
        node.outputs += [number.value for number in leaves(tracked)]
        node.is_guard |= isinstance(result, list)  # the code knows its length
        return tracked

    def _add_numbers(self, operator: Operator, *args: Any, result: Any) -> Any:
        """Adds a node that reads no tensor's values, and whose result is known."""
        node = Node(operator.name, map_leaves(self._argument, operator.named(args, {})), [], "")
        self._append(node)
        are_values = any(value.is_number and value.storage in self._holding_values for value in node.inputs)
        return self._with_numbers(node, result, are_values)

    def compute(self, name: str, args: list[Any], result: Any) -> Any:
        if name == "aten::ScalarImplicit" or (name == "aten::Int" and type(hint(args[0])) is int):
            return args[0]
        return self._add_numbers(builtin, name, args, [type(leaf) for leaf in leaves(result)], result=result)

    def guard(self, number: Tracked) -> Any:
        if number.value not in self._guarded:
            self._guarded.add(number.value)
            self._append(Node(guard.name, {"number": number.value, "expected": number.hint}, [], "", is_guard=True))
        return number.hint

    # Torch's operators, by name

    def ask_for_sizes(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        """Answers a query such as `aten::size` with tracked numbers, or with plain ones if the tensor is constant."""
        with without_function_modes():
            result = run(name, *map_leaves(hint, args), **map_leaves(hint, kwargs))
        given = [leaf for leaf in leaves(map_leaves(self._argument, (args, kwargs))) if isinstance(leaf, Value)]
        if not any(value.storage.depends_on_input for value in given):
            return result
        if name not in ("aten::size", "prim::shape") or kwargs:
            return self._add_numbers(adapter, name, args, kwargs, map_leaves(_traits, result), result=result)
        if len(args) == 2:
            return self._add_numbers(size, *args, result=result)
        return [self._add_numbers(size, args[0], dim, result=length) for dim, length in enumerate(result)]

    def call_adapter(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[..., Any], layer: str) -> Any:
        """Runs an adapter. If it reads a size or a number that varies, one `adapter` node replaces those it added."""
        given = {"args": args, "kwargs": kwargs}
        node, start = (
            Node(adapter.name, {"name": name, **map_leaves(self._argument, given)}, [], layer),
            len(self._nodes),
        )
        self.is_in_adapter, self._adapter_has_read = True, has_tracked(given)
        try:
            result = run(name, *map_leaves(hint, args), **map_leaves(hint, kwargs))
        finally:
            self.is_in_adapter = False
        inner = self._nodes[start:]
        node.is_random = any(each.is_random for each in inner) or ("dropout" in name and has_tracked(given))
        if not (self._adapter_has_read and varies(node)):
            return result
        if {value.storage for each in inner for value in each.written} & {value.storage for value in node.inputs}:
            self.tie_to_these_sizes()
            return result
        del self._nodes[start:]
        for tensor, value in zip(tensors_in(given), node.tensor_inputs, strict=True):
            self._bind(tensor, value)  # a node that is now dropped may have returned this very tensor
        with without_function_modes():
            node.args["traits"] = map_leaves(_traits, result)
            return self._record(node, given, result)


def _updates_statistics(node: Node) -> bool:
    """The schemas of the batch and instance norms do not say that they write."""
    is_training = node.args.get("training") or node.args.get("use_input_stats")
    return bool(is_training) and node.args.get("running_mean") is not None


def _may_return_view(node: Node, result: Any) -> bool:
    if node.op == "cast":
        return not node.args["copy"] and node.inputs[0].type.dtype == dtype_name(result.dtype)
    return node.op == adapter.name or may_return_view(node.op)


def _always_returns_itself(node: Node) -> bool:
    """Whether only a dtype or a rank, and no size or stride, decides that this operator returns its input."""
    return node.op in ("aten::type_as", "aten::flatten.using_ints")


class TrackingDispatcher(Dispatcher):
    builder: SizeTracker

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        tracker, run = self.builder, super().call
        if tracker.is_in_adapter or self.falls_back(name, args, kwargs):  # a fallback calls other operators by name
            return run(name, *args, **kwargs)
        if name in TYPE_QUERIES and len(args) == 1:
            tracker.rely_on_type_of(args[0])
        if name in SIZE_QUERIES:
            return tracker.ask_for_sizes(name, args, kwargs, run)
        if name in NUMBER_CASTS and type(number := self.number(args[0])) is Tracked:
            return tracker.compute(NUMBER_CASTS[name], [number], BUILTINS[NUMBER_CASTS[name]](number.hint))
        is_quantized = any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))
        has_adapter = name in ADAPTERS or (is_quantized and name in QUANTIZED_ADAPTERS)
        if not has_adapter or name in PASSING_NUMBERS_ON:
            return run(name, *args, **kwargs)
        return tracker.call_adapter(name, args, kwargs, run, self.layer_of(args))


class _UsesOfTensors(TorchFunctionMode):
    """Reports every use of a tensor outside an operator."""

    def __init__(self, on_use: Callable[[str], None]) -> None:
        super().__init__()
        self._on_use = on_use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in FIXED_TRAITS:
            self._on_use(name)
        return func(*args, **kwargs or {})
