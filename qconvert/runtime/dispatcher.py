"""Routes a call of one of torch's operators, by name, through its adapter to the runtime's operators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from qconvert.backends import Backend
from qconvert.errors import Unsupported
from qconvert.model import Layer, catalog
from qconvert.runtime.aten import call_float
from qconvert.runtime.builder import GraphBuilder
from qconvert.runtime.fallback_record import NOT_IN_PLACE, Fallbacks
from qconvert.runtime.registry import ADAPTERS, CLIPPING, FALLBACKS, OPERATORS, QUANTIZED_ADAPTERS, Operator
from qconvert.script.values import leaves, map_leaves
from qconvert.tensors import AnyTensor, QTensor, is_tensor, tensors_in


class UnknownOperator(Unsupported):
    usual_remedy = (
        "Take the parts that do not use it, with --module or --method. The file can still be packed and migrated."
    )


def takes_only_floats(name: str, args: Any = ()) -> bool:
    """Whether this is a float operator for which stock torch refuses any quantized tensor."""
    if name == "aten::einsum" and len(tensors_in(args)) == 1:  # it may be a mere transposition
        return False
    is_adapted = name in ADAPTERS or name in QUANTIZED_ADAPTERS
    return name in catalog.FLOAT and not is_adapted and name not in catalog.NOT_ON_QUANTIZED


def _may_clip(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    x = args[0] if name in CLIPPING and args else None
    return isinstance(x, QTensor) and x.axis is None and CLIPPING[name](*args, **kwargs)


class Dispatcher:
    """Runs the operators of one call of a model. With a `builder`, each is also added to a graph as a node.

    `names` gives the names of modules and packed layers by their `id`.
    """

    def __init__(self, backend: Backend, names: Mapping[int, str] = {}, builder: GraphBuilder | None = None) -> None:
        self.backend: Backend = backend
        self.names, self.builder = names, builder
        self.layer = ""  # the name of the module that is running
        self.before_write: Callable[[AnyTensor], None] = lambda tensor: None
        self.fallbacks = Fallbacks()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the operator that TorchScript knows by this name."""
        if self.falls_back(name, args, kwargs):
            return self._call_on_floats(name, args, kwargs)
        if _may_clip(name, args, kwargs):
            self.fallbacks.clipped = name, self.layer
        if name in ADAPTERS:
            return ADAPTERS[name](self, *args, **kwargs)
        is_quantized = any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))
        if is_quantized and name in QUANTIZED_ADAPTERS:
            return QUANTIZED_ADAPTERS[name](self, *args, **kwargs)
        if name not in catalog.FLOAT:
            raise UnknownOperator(f"the operator {name} is not supported")
        if is_quantized:
            raise Unsupported(f"{name} is not supported on a quantized tensor", "Dequantize it first.")
        return call_float(self, name, args, kwargs)

    def falls_back(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether stock torch refuses this call for its kinds of tensors, so that it runs on floats.

        So does one that would clip, once there has been a fallback: torch never gets that far, and has no bits to keep.
        """
        if self.fallbacks and _may_clip(name, args, kwargs):
            return True
        if name in FALLBACKS:
            return FALLBACKS[name].is_needed(self, *args, **kwargs)
        return takes_only_floats(name, args) and any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))

    def _call_on_floats(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        adapter = FALLBACKS[name].adapter if name in FALLBACKS else None
        self.fallbacks.note(name, [value for value in args if adapter and isinstance(value, Layer)])
        args, kwargs = self.dequantized(args, kwargs, name.endswith("_") and not name.endswith("__"))
        return adapter(self, *args, **kwargs) if adapter else self.call(name, *args, **kwargs)

    def dequantized(self, args: Any, kwargs: dict[str, Any], is_in_place: bool) -> Any:
        """The arguments for a float operator. If that `is_in_place`, the first stays float for the rest of the call."""
        if isinstance(kwargs.get("out"), QTensor):
            raise Unsupported("a float operator is given a quantized tensor as its `out`", NOT_IN_PLACE)
        floats = map_leaves(self._dequantize, (args, kwargs))
        if is_in_place and isinstance(args[0], QTensor):
            self.before_write(args[0])
            self.fallbacks.overwrite(args[0], floats[0][0])
        return floats

    def as_floats(self, name: str, x: QTensor) -> Any:
        """Dequantizes the input of the float operator or module of this name."""
        self.fallbacks.note(name)
        return self._dequantize(x)

    def _dequantize(self, x: Any) -> Any:
        """Contiguous, since a float class may call `view` on what follows from it."""
        return self.call("aten::contiguous", OPERATORS["dequantize"](self, x)) if isinstance(x, QTensor) else x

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
