"""Fuses the quantized operators of a float class, whose Python code runs at every call.

An operator on a quantized tensor is only noted, until some value is needed. The run of noted operators is then the
key of a plan, so the result is right whatever the code did in between.
"""

import threading
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from qconvert.backends import Backend
from qconvert.errors import QconvertError
from qconvert.model import Convolution, Linear
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.failures import explained
from qconvert.runtime.plans import Plans
from qconvert.runtime.sizes import SizeTracker, TrackingDispatcher
from qconvert.tensors import QTensor, layouts_of, storage_of

AS_INPUT, FIXED = -1, -2
LAYERS = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)]
# The operators that give a new quantized tensor, each with the place of its zero point among the other arguments.
NOTED = {
    **{f"quantized::{name}{relu}": 2 for name in (*LAYERS, "cat") for relu in ("", "_relu")},
    **{f"quantized::{name}": 1 for name in ("add", "add_relu", "mul", "hardswish", "elu")},
    "quantized::leaky_relu": 3,
    **{f"aten::{name}": AS_INPUT for name in (*POOLS, "hardtanh", "leaky_relu", "relu", "relu6")},
    **{f"aten::{name}": FIXED for name in ("hardsigmoid", "sigmoid", "tanh")},
    **{f"quantized::{name}_scalar": FIXED for name in ("add", "mul")},
}
LITERALS = frozenset({bool, int, float, type(None), Convolution, Linear})


class NotedCall(NamedTuple):
    name: str
    layer: str
    operands: tuple[int, ...]  # for each tensor, the position of the call that gives it, or -1 - n for input n
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


class Run:
    """Noted operators. Each result is an object with the attributes `run`, `position` and `computed`."""

    def __init__(self, backend: Backend, plans: Plans) -> None:
        self.backend, self.plans = backend, plans
        self.calls: list[NotedCall] = []
        self.is_closed = False
        self.lock = threading.RLock()  # the code may hand a tensor to another thread
        self._inputs: dict[QTensor, int] = {}
        self._results: list[weakref.ref[Any]] = []
        _runs[id(self)] = self

    def operand(self, x: Any) -> int:
        return x.position if x.run is self else -1 - self._inputs.setdefault(x.value, len(self._inputs))

    def add(self, call: NotedCall, result: Any) -> None:
        result.run, result.position = self, len(self.calls)
        self.calls.append(call)
        self._results.append(weakref.ref(result))

    def compute(self) -> None:
        """Gives a value to each result that the code still holds. The others need never be in memory."""
        with self.lock:
            self.is_closed = True
            if not self._results:  # it is empty, or has been computed
                return
            results = (reference() for reference in self._results)
            held = [x for index, x in enumerate(results) if x is not None and x.run is self and x.position == index]
            # An unused result is computed too, so that its layer's error is raised as in torch.
            unused = set(range(len(self.calls))).difference(*(call.operands for call in self.calls))
            wanted = tuple(sorted(unused.union(x.position for x in held)))
            try:
                values = dict(zip(wanted, self._values(wanted), strict=True))
            except QconvertError:
                for x in held:  # those before the call that fails have a value all the same
                    x.computed = self._interpret(Dispatcher(self.backend), list(self._inputs), (x.position,))[0]
                    x.run = None
                raise
            for x in held:
                x.computed, x.run = values[x.position], None
            self._results, self._inputs = [], {}

    def reads(self, storage: int) -> bool:
        return any(storage_of(x) == storage for x in self._inputs.copy())

    def _values(self, wanted: tuple[int, ...]) -> list[Any]:
        inputs = list(self._inputs)
        key: Hashable = tuple(self.calls), wanted, *((x.ndim, x.qparams) for x in inputs)
        if found := self.plans.run(key, self.plans[key], inputs):
            return found[1]
        if not self.plans.is_worth_capturing(key, inputs):
            return self._interpret(Dispatcher(self.backend), inputs, wanted)
        tracker = SizeTracker(self.backend, inputs)
        with tracker.watching():
            values = self._interpret(TrackingDispatcher(self.backend, builder=tracker), inputs, wanted)
        graph = tracker.finish(values)
        plan = None if tracker.unsupported_reason else self.plans.make(key, graph, tracker, layouts_of(inputs))
        self.plans.add(key, plan)
        return values

    def _interpret(self, ops: Dispatcher, inputs: list[Any], wanted: tuple[int, ...]) -> list[Any]:
        values = {-1 - index: x for index, x in enumerate(inputs)}
        last_use = {operand: index for index, call in enumerate(self.calls) for operand in call.operands}
        for index, (name, layer, operands, others, named) in enumerate(self.calls[: wanted[-1] + 1]):
            tensors, ops.layer = [values[operand] for operand in operands], layer
            args, kwargs = [*([tensors] if "::cat" in name else tensors), *others], dict(named)
            with explained(name, layer, args, kwargs):
                values[index] = ops.call(name, *args, **kwargs)
            for operand in set(operands).difference(wanted):
                if last_use[operand] == index:
                    del values[operand]
        return [values[index] for index in wanted]


_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


def compute_readers_of(tensor: Any) -> None:
    """Call this before a write in place. A run may be another thread's, or left over from a call that raised."""
    for reference in _runs.valuerefs():
        if (run := reference()) is not None and run.reads(storage_of(tensor)):
            with suppress(QconvertError):  # it is raised again for whoever needs the result
                run.compute()


def as_literals(args: Any) -> tuple[Any, ...] | None:
    """The arguments in hashable form, or None if one of them is no literal, such as a tensor."""
    if LITERALS.issuperset(map(type, args)):
        return tuple(args)
    items = [tuple(arg) if isinstance(arg, list | tuple) else arg for arg in args]
    leaves = (leaf for item in items for leaf in (item if type(item) is tuple else [item]))
    return tuple(items) if LITERALS.issuperset(map(type, leaves)) else None
