"""Arguments for single operator calls, and `checked`, which runs one call under `verify`'s checks."""

import numpy as np
import torch
from draws import CPU

from qconvert.backends import choose_backend
from qconvert.engines import ENGINES
from qconvert.ir.ops import op_def
from qconvert.model import Convolution, Embedding, Geometry, Linear, QuantizedArray, RecurrentCell
from qconvert.runtime import QTensor
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.verify.nodes import CheckedDispatcher, Checker
from qconvert.verify.report import Report


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


def activations(*shape, scale=0.031, zero_point=101, dtype=torch.uint8):
    values = torch.from_numpy(np.random.default_rng([zero_point % 256, *shape]).integers(256, size=shape))
    return QTensor((values - 128 * (dtype == torch.int8)).to(dtype), scale, zero_point)


def weight(*shape, axis=0, asymmetric=False):
    random, channels = np.random.default_rng(shape), () if axis is None else (shape[axis],)
    values = random.integers(-128, 128, shape).astype(np.int8)
    return QuantizedArray(
        values, random.uniform(0.001, 0.003, channels), random.integers(-9, 9, channels) * asymmetric, axis
    )


def linear(outputs, inputs, **kind):
    return Linear(weight(outputs, inputs, **kind), normal(outputs).numpy())


def convolution(*shape, stride=1, padding=0, dilation=1, extra=0, groups=1, transposed=False, **kind):
    axes = ((size,) * (len(shape) - 2) for size in (stride, padding, dilation, extra))
    bias = normal(shape[1] * groups if transposed else shape[0]).numpy()
    return Convolution(weight(*shape, axis=int(transposed), **kind), bias, Geometry(*axes, groups, transposed))


def table(bits):
    values = activations(9, 8).data.numpy()
    return Embedding(QuantizedArray(values, np.linspace(0.01, 0.1, 9), np.linspace(0.5, 7, 9), 0, bits))


def cells(gates, count):
    return [RecurrentCell(linear(gates * 6, 5), linear(gates * 6, 6), True) for _ in range(count)]


X, Y, OUT = activations(2, 6, 9, 7), activations(2, 6, 9, 7, scale=0.017, zero_point=30), (0.043, 120)
STATE, INDICES = normal(2, 3, 6), torch.tensor([[0, 8], [3, 3]])


def checked(name, *args, backend=None, engine="cuda", spoil=None):
    """The report of one call. The cuda engine takes any layer, on any device."""
    report = Report("model", engine, "", "cpu", max_steps=1, strict=False)

    class Spoiling(Dispatcher):
        def apply(self, operator, args, kwargs):
            result = super().apply(operator, args, kwargs)
            return spoil(result) if spoil and op_def(operator.name).computes else result

    class SpoiltDispatcher(CheckedDispatcher, Spoiling): ...

    checker = Checker(report, choose_backend(backend, ENGINES[engine], CPU))
    SpoiltDispatcher(checker.backend, checker=checker).call(name, *args)
    return report
