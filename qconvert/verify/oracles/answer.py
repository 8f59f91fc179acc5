"""The argument and result types of oracles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qconvert.ir.ops import OPS
from qconvert.model.arrays import Array
from qconvert.verify.oracles import ort

# A value this close to halfway between two integers may round either way in float32.
TIE = 1e-3


class OracleQParams(NamedTuple):
    scale: float
    zero_point: int
    dtype: type[np.integer[Any]] = np.uint8

    @property
    def inputs(self) -> tuple[np.float32, np.integer[Any]]:
        """Scale and zero point as inputs of an onnxruntime operator."""
        return np.float32(self.scale), self.dtype(self.zero_point)


@dataclass
class Integers:
    """A quantized tensor. int8 is shifted by an `offset` of 128 to uint8, for which onnxruntime has more operators."""

    values: Array
    qparams: OracleQParams
    offset: int = 0

    @classmethod
    def of(cls, values: Array, scale: float, zero_point: int) -> "Integers":
        if values.dtype == np.int8:
            return cls(unsigned(values), OracleQParams(scale, zero_point + 128), 128)
        return cls(values, OracleQParams(scale, zero_point, values.dtype.type))

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.values, *self.qparams.inputs

    @property
    def is_bytes(self) -> bool:
        return self.qparams.dtype is np.uint8

    def with_qparams(self, scale: float, zero_point: int) -> OracleQParams:
        return OracleQParams(scale, zero_point + self.offset, self.qparams.dtype)

    def real(self) -> Array:
        if self.is_bytes:
            return ort.run("DequantizeLinear", *self.inputs)
        # DequantizeLinear takes no zero point for int32.
        return ((self.values.astype(np.float64) - self.qparams.zero_point) * self.qparams.scale).astype(np.float32)


@dataclass
class Answer:
    """An oracle's result. `real` is its value before rounding, which distinguishes a tie from a rounding bug."""

    oracle: str
    real: Array
    qparams: OracleQParams | None = None  # None for a float result
    integers: Array | None = None  # the result of onnxruntime's quantized operator, if there is one
    margin: Array | float = 0.0  # how far a correct kernel may be from `real` before rounding
    relu: bool = False
    operand: Integers | None = None  # the quantized input of a convolution or linear layer
    time_steps: Sequence["Answer"] = ()  # a recurrent layer's hidden-state product at each time step
    states: Sequence["Answer"] = ()  # the outputs after the first, such as a recurrent layer's hidden and cell states
    name: str = "final state"  # what a report calls this answer, if it is one of another's `states`

    def rounded(self, real: Array | None = None) -> Array:
        """The expected integers or, if `real` is given, that array quantized in the same way."""
        assert self.qparams is not None
        if real is None and self.integers is not None:
            integers = self.integers
        else:
            integers = quantize(self.real if real is None else real, self.qparams)
        return np.maximum(integers, self.qparams.inputs[1]) if self.relu else integers


@dataclass
class Context:
    rounding: str  # the engine's rounding rule
    result: Any  # the runtime's result; only the RNN oracle may read it, for each time step's hidden state

    def reduces(self, reduce_range: bool) -> bool:
        return reduce_range and self.rounding != "qnnpack"


Oracle = TypeVar("Oracle", bound=Callable[..., Answer])
ORACLES: dict[str, Callable[..., Answer]] = {}


def oracle(*names: str) -> Callable[[Oracle], Oracle]:
    """Registers a function as the oracle of the `OpDef`s with these names, or else of the one with its own name."""

    def register(function: Oracle) -> Oracle:
        ORACLES.update({OPS[name].name: function for name in names or [function.__name__]})
        return function

    return register


def in_float(operator: str, real: Array, qparams: OracleQParams, relu: bool = False) -> Answer:
    return Answer(f"float {operator}", real, qparams, relu=relu)


def unsigned(values: Array) -> Array:
    """int8 shifted to uint8. Without VNNI, onnxruntime saturates on uint8 times int8, but not on uint8 times uint8."""
    return values.view(np.uint8) ^ np.uint8(128)


def quantize(real: Array, qparams: OracleQParams) -> Array:
    if qparams.dtype is np.uint8:
        return ort.run("QuantizeLinear", np.asarray(real, np.float32), *qparams.inputs)
    bounds = np.iinfo(qparams.dtype)
    return (np.rint(np.asarray(real, np.float64) / qparams.scale) + qparams.zero_point).clip(bounds.min, bounds.max)


def is_tie(steps: Array) -> Array:
    return np.abs(steps - np.floor(steps) - 0.5) < TIE


def dynamic_qparams(x: Array, reduce_range: bool) -> OracleQParams:
    """Computed by hand, since DynamicQuantizeLinear lacks torch's `reduce_range` and minimum scale."""
    low, high, top = float(x.min(initial=0)), float(x.max(initial=0)), 127 if reduce_range else 255
    if not np.isfinite(high - low):
        raise ort.NoAnswer("its input holds NaN or infinity")
    scale = (high - low) / top
    scale = scale if scale > 1 / float(np.finfo(np.float32).max) else 0.1
    return OracleQParams(max(scale, 6.1e-5), min(round(-low / scale), top))
