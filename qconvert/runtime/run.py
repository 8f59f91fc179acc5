"""One call from outside: the host that gives TorchScript its tensor operators."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from qconvert.errors import STRUCTURE_ERRORS, BadInput, QconvertError, Unsupported, summary
from qconvert.model import catalog
from qconvert.runtime.aten import call_float
from qconvert.runtime.backends import Backend
from qconvert.runtime.calls import Call, Observer, Operator
from qconvert.runtime.operators import FORMS, ON_QUANTIZED
from qconvert.runtime.operators.conversion import read_number
from qconvert.runtime.tensors import QTensor, is_tensor, tensors_in
from qconvert.script.values import Instance, leaves


class UnknownOperator(Unsupported):
    usual_remedy = "Take it out of the model and do its work outside. The file can still be packed and migrated."


class Run:
    """`names` gives the names of modules and packed layers by their `id`.

    `will_change` is told of each object, list, dict and tensor that is about to be written to.
    """

    is_tensor = staticmethod(is_tensor)

    def __init__(
        self,
        backend: Backend,
        names: Mapping[int, str],
        observer: Observer | None = None,
        will_change: Callable[[Any], None] = lambda target: None,
    ) -> None:
        self.backend, self.names, self.observer, self._will_change = backend, names, observer, will_change
        self.layer = ""  # the name of the module at work

    def will_change(self, target: Any) -> None:
        self._will_change(target)

    def operate(self, name: str, args: list[Any], kwargs: dict[str, Any], owner: Instance | None) -> Any:
        self.layer = self.names.get(id(owner), self.layer)
        try:
            return self.call(name, *args, **kwargs)
        except Exception:
            with explained(name, self._layer_of(args), tensors_in(args)):
                raise

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the operator that TorchScript knows by this name."""
        if name in FORMS:
            return FORMS[name](self, *args, **kwargs)
        is_quantized = any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))
        if is_quantized and name in ON_QUANTIZED:
            return ON_QUANTIZED[name](self, *args, **kwargs)
        if name not in catalog.FLOAT:
            raise UnknownOperator(f"the operator {name} is not supported")
        if is_quantized:
            raise Unsupported(f"{name} is given a quantized tensor, which torch refuses too", "Dequantize it first.")
        return call_float(self, name, args, kwargs)

    def apply(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(operator, args, kwargs, self.backend, self.layer if operator.is_float else self._layer_of(args))
        for tensor in call.written:
            self.will_change(tensor)
        return self.observer(call) if self.observer else call()

    def number(self, value: Any) -> Any:
        """The number in a one-element tensor. Other values stay as they are."""
        return read_number(self, value) if isinstance(value, Tensor | QTensor) else value

    def _layer_of(self, args: Any) -> str:
        return next((self.names[id(value)] for value in args if id(value) in self.names), self.layer)


@contextmanager
def explained(operator: str, layer: str, tensors: list[Any]) -> Iterator[None]:
    """Turn torch's complaint about an operator's arguments into an error that names the place."""
    try:
        yield
    except QconvertError as error:
        error.layer = error.layer or layer or None
        raise
    except (RuntimeError, AssertionError, *STRUCTURE_ERRORS) as error:
        if isinstance(error, RecursionError):
            raise
        reason = "there is not enough memory" if "allocate" in str(error) else summary(error)
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors[:3])
        given = f" on input of shape {shapes}" if shapes else ""
        raise BadInput(f"{operator} failed{given} ({reason})", layer=layer or None) from error
