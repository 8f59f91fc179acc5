"""Routes a call of one of torch's operators, by name, through its adapter to the runtime's operators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from qconvert.backends import Backend
from qconvert.errors import Unsupported
from qconvert.model import catalog
from qconvert.runtime.aten import call_float
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.registry import ADAPTERS, OPERATORS, QUANTIZED_ADAPTERS, Operator
from qconvert.script.values import leaves
from qconvert.tensors import AnyTensor, QTensor, is_tensor, tensors_in


class UnknownOperator(Unsupported):
    usual_remedy = (
        "Take the parts that do not use it, with --module or --method. The file can still be packed and migrated."
    )


class Dispatcher:
    """Runs the operators of one call of a model. With a `builder`, each is also added to a graph as a node.

    `names` gives the names of modules and packed layers by their `id`.
    """

    def __init__(self, backend: Backend, names: Mapping[int, str] = {}, builder: GraphBuilder | None = None) -> None:
        self.backend: Backend = backend
        self.names, self.builder = names, builder
        self.layer = ""  # the name of the module that is running
        self.before_write: Callable[[AnyTensor], None] = lambda tensor: None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the operator that TorchScript knows by this name."""
        if name in ADAPTERS:
            return ADAPTERS[name](self, *args, **kwargs)
        is_quantized = any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))
        if is_quantized and name in QUANTIZED_ADAPTERS:
            return QUANTIZED_ADAPTERS[name](self, *args, **kwargs)
        if name not in catalog.FLOAT:
            raise UnknownOperator(f"the operator {name} is not supported")
        if is_quantized:
            raise Unsupported(f"{name} is given a quantized tensor, which torch refuses too", "Dequantize it first.")
        return call_float(self, name, args, kwargs)

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.writes:
            for tensor in tensors_in(list(map(operator.named(args, kwargs).get, operator.writes))):
                self.before_write(tensor)
        if self.builder is None:
            return operator.run(self.backend, args, kwargs)
        return self.builder.add(operator, operator.named(args, kwargs), self.layer_of(args))

    def number(self, value: Any) -> Any:
        """Reads the number in a one-element tensor. Any other value is returned unchanged."""
        return OPERATORS["item"](self, value) if is_tensor(value) else value

    def layer_of(self, args: Iterable[object]) -> str:
        """The name of the packed layer among these arguments, or else of the module that is running."""
        return next((self.names[id(value)] for value in args if id(value) in self.names), self.layer)


class ExecutedNode(NamedTuple):
    """An operator that has just run, with the tensors (not copies) that it was given and that it returned."""

    op: str
    args: dict[str, Any]
    result: Any
    layer: str


class WatchedDispatcher(Dispatcher):
    """Calls `watch` after each operator, before the model's code goes on. So it also works on calls with no graph."""

    def __init__(self, *args: Any, watch: Callable[[ExecutedNode], None]) -> None:
        super().__init__(*args)
        self._watch = watch

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().apply(operator, args, kwargs)
        self._watch(ExecutedNode(operator.name, operator.named(args, kwargs), result, self.layer_of(args)))
        return result
