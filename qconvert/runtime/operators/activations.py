"""Functions of one quantized value."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.errors import QconvertWarning, printable
from qconvert.runtime.backends import Backend, Kernel
from qconvert.runtime.calls import Caller, Form, operator, planned
from qconvert.runtime.operators.movement import in_place, level, unwrap, with_out, wrap
from qconvert.runtime.tensors import QTensor

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "elu": torch.ops.aten.elu.default,
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "hardsigmoid": functional.hardsigmoid,
    "hardswish": functional.hardswish,
    "leaky_relu": functional.leaky_relu,
    "mul": torch.mul,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "threshold": torch.threshold,
}
# Where torch puts the results of functions that range over 0..1 and -1..1.
UNIT_GRIDS = {torch.uint8: (2**-8, 0), torch.int8: (2**-8, -128), torch.int32: (2**-32, 0)}
SIGNED_UNIT_GRIDS = {torch.uint8: (2**-7, 128), torch.int8: (2**-7, 0), torch.int32: (2**-31, 0)}
PRELU_TOLERANCE = 0.05


@planned
def activation(backend: Backend, x: QTensor, scale: float, zero_point: int, function: str, *parameters: Any) -> Kernel:
    return backend.elementwise(FUNCTIONS[function], parameters, x.grid, x.regrid(scale, zero_point))


@planned
def clamp(backend: Backend, x: QTensor, low: float | None = None, high: float | None = None) -> Kernel:
    grid = x.grid
    bounds = [
        bound if value is None else level(value, grid) for value, bound in zip((low, high), grid.bounds, strict=True)
    ]
    return lambda x: QTensor.on(grid, x.data.clamp(*bounds))


@operator
def prelu(backend: Backend, x: QTensor, weight: QTensor, scale: float, zero_point: int) -> QTensor:
    return backend.in_float(
        lambda x, weight: functional.prelu(x, weight.flatten()), x.regrid(scale, zero_point), x, weight
    )


@operator
def softmax(backend: Backend, x: QTensor, dim: int, scale: float, zero_point: int) -> QTensor:
    return backend.in_float(partial(torch.softmax, dim=dim), x.regrid(scale, zero_point), x)


def _keeping_grid(function: str, run: Caller, x: QTensor, *parameters: Any) -> QTensor:
    return activation(run, x, x.scale, x.zero_point, function, *map(run.number, parameters))


def _on_fixed_grid(function: str, grids: dict[torch.dtype, tuple[float, int]], run: Caller, x: QTensor) -> QTensor:
    return activation(run, x, *grids[x.grid.dtype], function)


def _leaky_relu(run: Caller, x: QTensor, slope: float, inplace: bool, scale: float, zero_point: int) -> QTensor:
    return activation(run, x, scale, zero_point, "leaky_relu", slope)  # torch ignores `inplace` too


def _elu(
    run: Caller, x: QTensor, scale: float, zero_point: int, alpha: float = 1, gain: float = 1, input_gain: float = 1
) -> QTensor:
    return activation(run, x, scale, zero_point, "elu", alpha, gain, input_gain)


def _celu(run: Caller, x: QTensor, scale: float, zero_point: int, alpha: float = 1) -> QTensor:
    return _elu(run, x, scale, zero_point, alpha, 1, 1 / alpha)


def _prelu(run: Caller, x: QTensor, weight: QTensor, scale: Any, zero_point: Any) -> QTensor:
    """Torch multiplies positive values by the 1 of the weight's grid, and its users' models were judged with that."""
    one = (level(1.0, weight.grid) - weight.zero_point) * weight.scale
    if abs(one - 1) > PRELU_TOLERANCE:
        place = f"layer {printable(run.layer)}: " if run.layer else ""
        message = f"{place}PReLU multiplies positive values by {one:.3g}, as in torch, since its weight cannot hold 1."
        warnings.warn(f"{message} Keep it in float, or widen its weight's range.", QconvertWarning, stacklevel=1)
    if one == 0:
        return prelu(run, clamp(run, x, None, 0.0), weight, scale, zero_point)
    slopes = wrap(run, unwrap(run, weight), weight.scale / one, weight.zero_point)
    return prelu(run, wrap(run, unwrap(run, x), x.scale * one, x.zero_point), slopes, scale, zero_point)


relu: Form = partial(clamp, low=0.0)
WITH_IN_PLACE_FORM: dict[str, Form] = {
    "relu": relu,
    "relu6": lambda run, x: clamp(run, x, 0.0, 6.0),
    "hardtanh": lambda run, x, min_val=-1.0, max_val=1.0: clamp(run, x, min_val, max_val),
    "clamp": lambda run, x, min=None, max=None: clamp(run, x, min, max),
    "clip": lambda run, x, min=None, max=None: clamp(run, x, min, max),
    "clamp_min": clamp,
    "clamp_max": lambda run, x, high: clamp(run, x, None, high),
    "leaky_relu": lambda run, x, negative_slope=0.01: _keeping_grid("leaky_relu", run, x, negative_slope),
    "gelu": lambda run, x, approximate="none": _keeping_grid("gelu", run, x, approximate),
    "threshold": partial(_keeping_grid, "threshold"),
    "sigmoid": partial(_on_fixed_grid, "sigmoid", UNIT_GRIDS),
    "hardsigmoid": partial(_on_fixed_grid, "hardsigmoid", UNIT_GRIDS),
    "tanh": partial(_on_fixed_grid, "tanh", SIGNED_UNIT_GRIDS),
}
ON_QUANTIZED: dict[str, Form] = {
    **{f"aten::{name}": with_out(form) for name, form in WITH_IN_PLACE_FORM.items()},
    **{f"aten::{name}_": in_place(form) for name, form in WITH_IN_PLACE_FORM.items()},
    "aten::prelu": lambda run, x, weight: _prelu(run, x, weight, x.scale, x.zero_point),
}
FORMS: dict[str, Form] = {
    "aten::_prelu_kernel": lambda run, x, weight: run.call("aten::prelu", x, run.call("aten::flatten", weight)),
    "quantized::celu": _celu,
    "quantized::clamp": WITH_IN_PLACE_FORM["clamp"],
    "quantized::dropout": lambda run, x, *_, **__: x,
    "quantized::elu": _elu,
    "quantized::hardswish": lambda run, x, scale, zero_point: activation(run, x, scale, zero_point, "hardswish"),
    "quantized::leaky_relu": _leaky_relu,
    "quantized::prelu": _prelu,
    "quantized::relu6": lambda run, x, inplace=False: run.call("aten::relu6_" if inplace else "aten::relu6", x),
    "quantized::sigmoid": lambda run, x, scale, zero_point: activation(run, x, scale, zero_point, "sigmoid"),
    "quantized::softmax": softmax,
    "quantized::threshold": WITH_IN_PLACE_FORM["threshold"],
}
