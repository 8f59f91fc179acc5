"""Operators, and the tables that hold them.

An *operator* is what a node of the graph applies. An *adapter* implements one of torch's operator names: it takes a
`Dispatcher` and torch's arguments, resolves the overload, and calls operators. It never reads a tensor's values.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qconvert.backends import Backend, Kernel
from qconvert.errors import BadInput
from qconvert.ir.ops import OPS
from qconvert.script.values import map_leaves
from qconvert.tensors import AnyTensor, QTensor, data_of, is_tensor, tensors_in

Adapter = Callable[..., Any]
OPERATORS: dict[str, "Operator"] = {}
ADAPTERS: dict[str, Adapter] = {}  # by torch's operator name
QUANTIZED_ADAPTERS: dict[str, Adapter] = {}  # the same, but used only when an argument is a quantized tensor
FALLBACKS: dict[str, "Fallback"] = {}  # the same, but used only for a call that stock torch refuses
CLIPPING: dict[str, Callable[..., bool]] = {}  # whether a call may write values that a quantized tensor cannot hold

NUMBER_TYPES = (int, float, int | None, float | None)
OUTPUT_ARGUMENTS = ("scale", "zero_point", "relu")
OUTPUT_QPARAMS = [
    inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
    for name, kind in (("scale", float), ("zero_point", int))
]


class Fallback(NamedTuple):
    """How an operator runs on floats. Both functions take a `Dispatcher` and torch's arguments."""

    is_needed: Callable[..., bool]
    adapter: Adapter | None = None  # it gets dequantized arguments. By default the same operator does.


class OperatorRunner(Protocol):
    """The part of a `Dispatcher` that an operator needs in order to be called."""

    backend: Backend

    def apply(self, operator: "Operator", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def number(self, value: Any) -> Any: ...


@dataclass(eq=False, frozen=True)
class Operator:
    """How to run an operator: one of `ir.ops.OPS`, or an ATen overload."""

    name: str
    function: Callable[..., Any]  # takes the backend first, unless `is_aten`
    parameters: tuple[inspect.Parameter, ...]
    is_aten: bool = False
    returns_kernel: bool = False  # `function` looks only at shapes and qparams, and returns a function of the tensors
    writes: tuple[str, ...] = ()  # the parameters whose tensors it changes in place
    float_op: Callable[..., Tensor] | None = None  # the float equivalent, which takes no `OUTPUT_ARGUMENTS`

    def __call__(self, ops: OperatorRunner, /, *args: Any, **kwargs: Any) -> Any:
        """Applies the operator. TorchScript may pass a one-element tensor where a number is expected."""
        if any(isinstance(value, Tensor) for index in self._numbers for value in args[index : index + 1]):
            args = tuple(ops.number(value) if index in self._numbers else value for index, value in enumerate(args))
        return ops.apply(self, args, kwargs)

    @cached_property
    def _numbers(self) -> list[int]:
        return [index for index, parameter in enumerate(self.parameters) if parameter.annotation in NUMBER_TYPES]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.Signature(self.parameters)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. Except for an ATen operator, they are in parameter order and include defaults."""
        if self.is_aten or (len(args) == len(self.parameters) and not kwargs):
            return {parameter.name: value for parameter, value in zip(self.parameters, args, strict=False)} | kwargs
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def run(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_aten:
            return self.function(*args, **kwargs)
        result = self.function(backend, *args, **kwargs)
        return result(*tensors_in((args, kwargs))) if self.returns_kernel else result

    def split(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `named`."""
        pairs = zip(self.parameters, named, strict=False)
        leading = takewhile(lambda pair: pair[0].name == pair[1] and pair[0].kind != pair[0].KEYWORD_ONLY, pairs)
        args = tuple(named[name] for _, name in leading)
        return args, dict(list(named.items())[len(args) :])

    def kernel(self, backend: Backend, named: dict[str, Any]) -> Kernel:
        """Returns this call as a function of its tensors alone, which keeps no reference to the tensors in `named`."""
        args, kwargs = self.split(named)
        bound = function_of_tensors(self.function if self.is_aten else partial(self.function, backend), args, kwargs)
        return _bound_for_each_layout(bound, tensors_in(named)) if self.returns_kernel else bound

    def float_kernel(self, named: dict[str, Any]) -> Kernel:
        """`float_op` with these arguments, as a function of their tensors. It applies no ReLU."""
        assert self.float_op is not None
        operands = tuple(value for name, value in named.items() if name not in OUTPUT_ARGUMENTS)
        return function_of_tensors(self.float_op, operands, {})

    def through_float(self, backend: Backend, named: dict[str, Any]) -> QTensor:
        """Dequantize, apply `float_op`, and quantize. Without a `scale`, the result keeps its input's qparams."""
        (x, *others), kernel = tensors_in(named), self.float_kernel(named)
        if not isinstance(x, QTensor):
            raise BadInput("it is given a float tensor where it takes a quantized one", "Quantize the input.")
        if "scale" not in named:
            return backend.on_int_repr(lambda values: kernel(values, *others), x)
        return backend.in_float(kernel, x.with_qparams(named["scale"], named["zero_point"]), x, *others)


def define(*torch_names: str, name: str = "", **traits: Any) -> Callable[[Callable[..., Any]], Operator]:
    """Registers the kernel of the `OpDef` with this name: a function of the backend and the operator's arguments."""

    def decorate(function: Callable[..., Any]) -> Operator:
        _, *parameters = inspect.signature(function).parameters.values()
        return _register(name or function.__name__, function, parameters, torch_names, **traits)

    return decorate


def define_by_float_op(*torch_names: str, keeps_qparams: bool = False) -> Callable[[Callable[..., Tensor]], Operator]:
    """Registers a float function as a kernel. The operator takes its arguments, and then `scale` and `zero_point`.

    With `keeps_qparams` the input's are used instead, and the function must commute with scaling, as a mean does.
    """

    def decorate(float_op: Callable[..., Tensor]) -> Operator:
        def function(backend: Backend, *args: Any, **kwargs: Any) -> QTensor:
            return operator.through_float(backend, operator.named(args, kwargs))

        parameters = [*inspect.signature(float_op).parameters.values(), *([] if keeps_qparams else OUTPUT_QPARAMS)]
        operator = _register(float_op.__name__, function, parameters, torch_names, float_op=float_op)
        return operator

    return decorate


def _register(
    name: str, function: Kernel, parameters: list[inspect.Parameter], torch_names: tuple[str, ...], **traits: Any
) -> Operator:
    operator = OPERATORS[name] = Operator(name, function, tuple(parameters), writes=OPS[name].writes, **traits)
    ADAPTERS.update(dict.fromkeys(torch_names, operator))
    return operator


def function_of_tensors(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
    """Binds every argument of `function` except the tensors, which the returned function takes in order."""
    count, hole = len(tensors_in((args, kwargs))), object()
    args, kwargs = map_leaves(lambda leaf: hole if is_tensor(leaf) else leaf, (args, kwargs))
    if len(args) >= count and all(value is hole for value in args[:count]):  # the usual case, and much faster
        rest = args[count:]
        return lambda *tensors: function(*tensors, *rest, **kwargs)
    # A hole is either a whole argument or an item of a list, such as one size of a shape.
    items = [[index for index, item in enumerate(arg) if item is hole] if type(arg) is list else [] for arg in args]
    places = [(index, inner) for index, inner in enumerate(items) if inner or args[index] is hole]

    def with_positional(*tensors: Any) -> Any:
        filled, given = list(args), iter(tensors)
        for place, inner in places:
            filled[place] = value = args[place].copy() if inner else next(given)
            for index in inner:
                value[index] = next(given)
        return function(*filled, **kwargs)

    def kernel(*tensors: Any) -> Any:
        given = iter(tensors)
        filled = map_leaves(lambda leaf: next(given) if leaf is hole else leaf, (args, kwargs))
        return function(*filled[0], **filled[1])

    return with_positional if sum(len(inner) or 1 for _, inner in places) == count else kernel


def _bound_for_each_layout(bind: Callable[..., Kernel], example: list[AnyTensor]) -> Kernel:
    """A kernel holds for one shape and memory format, so this binds a new one whenever those change."""

    def layouts(tensors: Iterable[AnyTensor]) -> object:
        return [(data.shape, data.stride()) for data in map(data_of, tensors)], torch.get_num_threads()

    latest = layouts(example), bind(*example)

    def kernel(*tensors: AnyTensor) -> Any:
        nonlocal latest
        known, given = latest, layouts(tensors)
        if given != known[0]:
            known = latest = given, bind(*tensors)
        return known[1](*tensors)

    return kernel
