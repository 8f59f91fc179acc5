"""Operators that cannot be passed straight to torch: tensor metadata, casts, and those that only TorchScript has.

Every tensor is reported as a dense CPU tensor, so that a model's code takes the same branches on any device.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert.backends import Backend
from qconvert.errors import BadInput
from qconvert.messages import warn
from qconvert.runtime.aten import MEMORY_FORMATS, call_float, plain_dtype
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.registry import ADAPTERS, Adapter, define
from qconvert.script.builtins import BUILTINS
from qconvert.script.tracked import guarded, hint
from qconvert.script.values import DTYPE_NAMES, Device
from qconvert.tensors import INTEGERS_OF, QUANTIZED_NAMES, AnyTensor, Dtype, QTensor, data_of, dtype_name, is_tensor

RESAMPLERS = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    "area": "adaptive_avg_pool{}d",
    "linear": "upsample_linear{}d",
    "bilinear": "upsample_bilinear{}d",
    "trilinear": "upsample_trilinear{}d",
    "bicubic": "upsample_bicubic{}d",
}
DROPOUTS = [
    f"aten::{kind}dropout{suffix}" for kind in ("", "alpha_", "feature_", "feature_alpha_") for suffix in ("", "_")
]
CASTS = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
}
# The operators that read the number in a tensor, each with the builtin that then converts it.
NUMBER_CASTS = {f"aten::{name}": f"aten::{name}" for name in ("Bool", "Float", "Int", "ScalarImplicit")} | {
    "aten::FloatImplicit": "aten::Float",
    "aten::IntImplicit": "aten::Int",
    "aten::item": "aten::ScalarImplicit",
}
ALWAYS_FALSE = "is_cuda is_meta is_mkldnn is_mps is_nested is_sparse is_vulkan is_xla is_xpu requires_grad".split()


@define()
def tolist(backend: Backend, x: Tensor) -> Any:
    return x.tolist()


@define()
def new_tensor(backend: Backend, values: Any, dtype: torch.dtype | None) -> Tensor:
    """A 0-d tensor stays on the CPU, since it is usually a size."""
    return torch.tensor(values, dtype=dtype, device=backend.device if isinstance(values, list | tuple) else "cpu")


@define()
def cast(backend: Backend, x: Tensor, dtype: torch.dtype, copy: bool, memory_format: torch.memory_format) -> Tensor:
    return x.to(dtype, copy=copy, memory_format=memory_format)


@define()
def reinterpret(backend: Backend, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(dtype)


@define()
def to_host(backend: Backend, x: Tensor) -> Tensor:
    return x.cpu()


def _dtype(ops: Dispatcher, x: AnyTensor) -> int:
    return DTYPE_NAMES.index(QUANTIZED_NAMES[x.integer_type]) if isinstance(x, QTensor) else _dtype_code(x.dtype)


def _dtype_code(dtype: torch.dtype) -> int:
    return DTYPE_NAMES.index(dtype_name(dtype))


def _cast_to(dtype: torch.dtype, ops: Dispatcher, x: AnyTensor, non_blocking: bool = False) -> Any:
    return _to(ops, x, dtype)


def _to(ops: Dispatcher, x: AnyTensor, *args: Any, **kwargs: Any) -> Any:
    """Handles every overload of `to`. The device is ignored, since all tensors stay on the model's device."""
    if args and (isinstance(args[0], Device | torch.device | str) or (args[0] is None and len(args) == 4)):
        args = args[1:]
    names = ["dtype", "non_blocking", "copy", "memory_format"][bool(args) and isinstance(args[0], bool) :]
    given = dict(zip(names, args, strict=False)) | kwargs
    dtype, memory_format = given.get("dtype"), given.get("memory_format")
    dtype = _dtype(ops, x) if dtype is None else _dtype(ops, dtype) if is_tensor(dtype) else dtype
    if isinstance(x, QTensor) != (dtype_name(dtype) in INTEGERS_OF):  # torch refuses both
        if isinstance(x, QTensor):
            x = ops.as_floats("to", x)
        elif ops.fallbacks or is_tensor(given.get("dtype")):
            ops.fallbacks.note("to")
            dtype = torch.float32  # the dtype of a quantized tensor, which had this one in the float model
    if isinstance(x, QTensor):
        if dtype_name(dtype) != QUANTIZED_NAMES[x.integer_type]:
            raise BadInput(f"it casts a quantized tensor to {dtype_name(dtype)}", "Dequantize it first.")
        return ops.call("aten::clone", x) if given.get("copy") else x
    memory_format = MEMORY_FORMATS[memory_format] if isinstance(memory_format, int) else memory_format
    wanted = plain_dtype(dtype), given.get("copy", False), memory_format or torch.preserve_format
    return x if wanted == (x.dtype, False, torch.preserve_format) else cast(ops, x, *wanted)


def _tensor(ops: Dispatcher, values: Any, *, dtype: Dtype | None = None, **_: Any) -> Tensor:
    if is_tensor(values):
        return _to(ops, values, dtype=dtype)
    return new_tensor(ops, values, None if dtype is None else plain_dtype(dtype))


def _view(ops: Dispatcher, x: AnyTensor, size: Any) -> AnyTensor:
    """Runs as `reshape`, since a tensor's strides here may differ from those that it had in stock torch."""
    if isinstance(hint(size), int | torch.dtype):
        return reinterpret(ops, x, plain_dtype(guarded(size)))
    return ops.call("aten::reshape", x, size)


def _interpolate(
    ops: Dispatcher,
    x: AnyTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> AnyTensor:
    rank = x.ndim - 2
    size, scales = (part if part is None or isinstance(part, list) else [part] * rank for part in (size, scale_factor))
    scales = scales and [float(scale) for scale in scales]
    if scales and (recompute_scale_factor or mode == "area"):
        size, scales = [math.floor(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)], None
    name = RESAMPLERS[mode].format(rank)
    if mode == "area":
        return ops.call(f"aten::{name}", x, size)
    corners = [] if "nearest" in mode else [bool(align_corners)]
    return ops.call(f"aten::_{name}_aa" if antialias else f"aten::{name}", x, size, *corners, scales)


def _stft(ops: Dispatcher, *args: Any, **kwargs: Any) -> Tensor:
    """Avoids two of torch's warnings: for a missing window, and for the deprecated `return_complex=False`."""
    if len(args) > 4 and args[4] is None:
        window = ops.call("aten::ones", [args[3] or args[1]], dtype=args[0].dtype.to_real())
        args = (*args[:4], window, *args[5:])
    position = 9 if len(args) > 6 and isinstance(args[6], str) else 7  # where this overload has `return_complex`
    if len(args) <= position or args[position] or args[0].is_complex():
        return call_float(ops, "aten::stft", args, kwargs)
    complex_result = call_float(ops, "aten::stft", (*args[:position], True, *args[position + 1 :]), kwargs)
    return ops.call("aten::view_as_real", complex_result)


def _dropout(name: str, ops: Dispatcher, x: AnyTensor, p: float, train: bool) -> AnyTensor:
    """Modules run in eval mode, so `train` is true only if the model's code or a trace hard-coded it."""
    if not (train and p):
        return x
    if isinstance(x, QTensor):
        raise BadInput(
            "dropout would zero a quantized tensor's values at random", "Save the model after calling eval()."
        )
    cause = "dropout was saved switched on, so results are random, as in torch"
    warn(ops.layer, f"{cause}. If that is not intended, call eval() before saving the model.")
    return call_float(ops, name, (x, p, train), {})


def _old_div(name: str, ops: Dispatcher, a: Any, b: Any, **kwargs: Any) -> Tensor:
    is_float = any(x.is_floating_point() if is_tensor(x) else isinstance(x, float) for x in (a, b))
    return ops.call(name, a, b, **(kwargs if is_float else {"rounding_mode": "trunc"} | kwargs))


def _old_full(ops: Dispatcher, size: list[int], value: float, *, dtype: Dtype | None = None, **kwargs: Any) -> Tensor:
    return ops.call("aten::full", size, value, dtype=torch.float32 if dtype is None else dtype, **kwargs)


def _old_linspace(
    name: str, ops: Dispatcher, start: float, end: float, steps: int | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    return ops.call(name, start, end, 100 if steps is None else steps, *args, **kwargs)


def _as_number(name: str, ops: Dispatcher, x: Any) -> Any:
    return BUILTINS[name](ops.number(x))


def _same_as(name: str) -> Adapter:
    return lambda ops, *args, **kwargs: ops.call(name, *args, **kwargs)


def _unchanged(ops: Dispatcher, x: AnyTensor, *_: Any, **__: Any) -> AnyTensor:
    return x


ADAPTERS |= {
    "aten::size": lambda ops, x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "aten::stride": lambda ops, x, dim=None: list(data_of(x).stride()) if dim is None else data_of(x).stride(dim),
    "aten::dim": lambda ops, x: x.ndim,
    "aten::len": lambda ops, x: x.shape[0],
    "aten::numel": lambda ops, x: data_of(x).numel(),
    "aten::element_size": lambda ops, x: data_of(x).element_size(),
    "aten::is_complex": lambda ops, x: data_of(x).is_complex(),
    "aten::is_floating_point": lambda ops, x: data_of(x).is_floating_point(),
    "aten::is_contiguous": lambda ops, x, memory_format=0: data_of(x).is_contiguous(
        memory_format=MEMORY_FORMATS[memory_format]
    ),
    "prim::shape": lambda ops, x: list(x.shape),
    "prim::dtype": _dtype,
    "prim::device": lambda ops, x: Device("cpu"),
    "prim::layout": lambda ops, x: 0,
    "prim::is_quantized": lambda ops, x: isinstance(x, QTensor),
    "prim::is_cpu": lambda ops, x: True,
    **{f"prim::{name}": lambda ops, x: False for name in ALWAYS_FALSE},
    "prim::itemsize": _same_as("aten::element_size"),
    "prim::nbytes": lambda ops, x: data_of(x).numel() * data_of(x).element_size(),
    "prim::abs": _same_as("aten::abs"),
    "aten::get_device": lambda ops, x: -1,
    "aten::is_leaf": lambda ops, x: True,
    "aten::is_signed": lambda ops, x: data_of(x).is_signed(),
    "aten::is_same_size": lambda ops, a, b: a.shape == b.shape,
    "aten::result_type": lambda ops, a, b: _dtype_code(torch.result_type(a, b)),
    "aten::promote_types": lambda ops, a, b: _dtype_code(torch.promote_types(plain_dtype(a), plain_dtype(b))),
    **{f"aten::_cast_{name}": partial(_cast_to, dtype) for name, dtype in CASTS.items()},
    **{name: partial(_as_number, builtin) for name, builtin in NUMBER_CASTS.items()},
    "method::tolist": tolist,
    "prim::NumToTensor": lambda ops, number: new_tensor(
        ops, number, torch.float64 if type(hint(number)) is float else None
    ),
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
    "aten::to": _to,
    **{name: partial(_dropout, name) for name in DROPOUTS},
    **dict.fromkeys(["aten::cpu", "aten::cuda", "aten::detach_", "aten::requires_grad_"], _unchanged),
    "prim::data": _unchanged,
    "aten::view": _view,
    "aten::view_as": _same_as("aten::reshape_as"),
    "aten::_unsafe_view": _view,
    "aten::_reshape_alias": lambda ops, x, size, stride: _view(ops, x, size),
    # Zeros, so that no result depends on uninitialized memory.
    "aten::empty": lambda ops, size, memory_format=None, **options: ops.call("aten::zeros", size, **options),
    "aten::empty_like": _same_as("aten::zeros_like"),
    "aten::new_empty": _same_as("aten::new_zeros"),
    "aten::_convolution": lambda ops, *args: ops.call("aten::convolution", *args[:9]),
    "aten::_pack_padded_sequence": lambda ops, x, lengths, batch_first: call_float(
        ops, "aten::_pack_padded_sequence", (x, to_host(ops, lengths), batch_first), {}
    ),
    "aten::stft": _stft,
    "aten::__interpolate": _interpolate,
    "aten::__upsample": partial(_interpolate, recompute_scale_factor=True),
    "aten::__upsample_nearest": partial(_interpolate, recompute_scale_factor=True),
    "aten::__upsample_bilinear": partial(_interpolate, mode="bilinear", align_corners=True),
    **{f"aten::{name}.old": partial(_old_div, f"aten::{name}") for name in ("div", "div_")},
    **{f"aten::{name}.old": partial(_old_linspace, f"aten::{name}") for name in ("linspace", "logspace")},
    "aten::full.old": _old_full,
}
