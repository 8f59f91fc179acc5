"""Calls that stock torch refuses, because an operator is given a quantized tensor for floats, or the reverse.

The dispatcher dequantizes the operands, and calls the adapter here. The result stays float, since rounding it to the
saved output scale as well loses much accuracy. A float operator that never takes a quantized tensor needs no line here.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor

from qconvert.model import catalog
from qconvert.model.catalog import RANKS
from qconvert.runtime.dispatcher import Dispatcher
from qconvert.runtime.operators.weighted import conv_dynamic, linear_dynamic, then_relu, with_rank_check
from qconvert.runtime.registry import CLIPPING, FALLBACKS, Adapter, Fallback
from qconvert.script.tracked import guarded
from qconvert.script.values import leaves
from qconvert.tensors import INTEGERS_OF, QTensor, dtype_name, tensors_in


def _is_any_quantized(ops: Dispatcher, *args: Any, **kwargs: Any) -> bool:
    return any(isinstance(leaf, QTensor) for leaf in leaves((args, kwargs)))


def _has_floats(count: int, ops: Dispatcher, *args: Any, **_: Any) -> bool:
    """Whether there are floats in the first `count` arguments."""
    return any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(args[:count]))


def _is_mixed(ops: Dispatcher, *args: Any, **_: Any) -> bool:
    return len({isinstance(x, QTensor) for x in tensors_in(args)}) == 2


def _is_elementwise(ops: Dispatcher, *args: Any, **_: Any) -> bool:
    """`max` and `min` take a quantized tensor only by itself."""
    return len(tensors_in(args)) > 1 and _is_any_quantized(ops, args)


def _has_float_operand(ops: Dispatcher, *args: Any, **_: Any) -> bool:
    """Without an output scale, a second tensor is a scalar."""
    return _has_floats(2, ops, *args) if len(args) == 4 else not _is_any_quantized(ops, args[:2])


def _is_refused_write(target: Any, source: Any, accumulates: bool = False) -> bool:
    return accumulates if isinstance(target, QTensor) else isinstance(source, QTensor)


def _may_clip(x: QTensor, value: Any, dtype: Any = None) -> bool:
    """Whether the range of `x` may be unable to hold this number or tensor."""
    if dtype is not None and dtype_name(dtype) not in INTEGERS_OF:
        return False
    if isinstance(value, QTensor | Tensor):
        return isinstance(value, Tensor) or (value.axis is None and value.qparams != x.qparams)
    low, high = x.qparams.bounds
    return not low - 1 <= guarded(value) / x.scale + x.zero_point <= high + 1


def _pad_may_clip(x: QTensor, value: Any) -> bool:
    """-inf is the padding of a max pool, for which the lowest integer does as well."""
    return guarded(value) not in (None, -math.inf) and _may_clip(x, value)


def _layer(operator: Adapter, ops: Dispatcher, x: Tensor, layer: Any, *_: Any) -> Tensor:
    """The input gets all 8 bits. `reduce_range` is for kernels that saturate, which qconvert's do not."""
    return operator(ops, x, layer, False)


def _on_first(name: str, count: int = 1) -> Adapter:
    """The float operator, on the arguments before the output's scale and zero point."""
    return lambda ops, *args: ops.call(f"aten::{name}", *args[:count])


def _batch_norm(ops: Dispatcher, x: Tensor, *args: Any) -> Tensor:
    *tensors, eps, _scale, _zero_point = args
    return ops.call("aten::batch_norm", x, *tensors, False, 0.0, eps, False)


def _convolution_add(ops: Dispatcher, x: Tensor, other: Tensor, layer: Any, *_: Any) -> Tensor:
    return ops.call("aten::add", _convolution(ops, x, layer), other)


_convolution, _linear = partial(_layer, conv_dynamic), partial(_layer, linear_dynamic)

# Torch's operators on quantized tensors, by the number of leading arguments that must be quantized.
WITH_RELU_VARIANT: dict[str, tuple[int, Adapter]] = {
    **{f"quantized::conv{rank}d": (1, with_rank_check(rank, _convolution)) for rank in RANKS},
    "quantized::conv2d_add": (2, with_rank_check(2, _convolution_add)),
    "quantized::linear": (1, _linear),
    "sparse::qlinear": (1, _linear),
    **{f"quantized::batch_norm{rank}": (1, _batch_norm) for rank in ("", "1d", "2d", "3d")},
    **{f"quantized::{name}_scalar": (1, _on_first(name, 2)) for name in ("add", "mul")},
    "quantized::cat": (1, _on_first("cat", 2)),
}
GIVEN_FLOATS: dict[str, tuple[int, Adapter]] = {
    **WITH_RELU_VARIANT,
    **{f"{name}_relu": (count, then_relu(adapter)) for name, (count, adapter) in WITH_RELU_VARIANT.items()},
    **{f"quantized::conv_transpose{rank}d": (1, with_rank_check(rank, _convolution)) for rank in RANKS},
    "quantized::linear_leaky_relu": (1, lambda ops, *args: ops.call("aten::leaky_relu", _linear(ops, *args), args[-1])),
    "quantized::linear_tanh": (1, lambda ops, *args: ops.call("aten::tanh", _linear(ops, *args))),
    "quantized::matmul": (2, _on_first("matmul", 2)),
    **{
        f"quantized::{name}": (1, _on_first(name, count))
        for count, names in {
            1: "hardswish sigmoid",
            2: "leaky_relu prelu softmax",
            3: "clamp threshold",
            5: "group_norm layer_norm",
            6: "max_pool1d max_pool2d",
        }.items()
        for name in names.split()
    },
    **{
        f"quantized::{name}": (1, lambda ops, x, *args, name=name: ops.call(f"aten::{name}", x, *args[2:]))
        for name in ("celu", "elu")
    },
    "quantized::instance_norm": (1, lambda ops, x, *args: ops.call("aten::group_norm", x, x.shape[1], *args[:3])),
    "quantized::relu6": (1, lambda ops, x, inplace=False: ops.call("aten::relu6" + "_" * inplace, x)),
}
# Dynamic layers and quantizers, which take floats.
TAKING_FLOATS = [
    name
    for name in catalog.QUANTIZED_ONLY
    if "dynamic" in name or name.startswith(("aten::quantize_per", "aten::quantized_lstm", "aten::quantized_gru"))
]

FALLBACKS |= {
    **{name: Fallback(partial(_has_floats, count), adapter) for name, (count, adapter) in GIVEN_FLOATS.items()},
    **{f"quantized::{name}": Fallback(_has_float_operand, _on_first(name, 2)) for name in ("add", "mul")},
    **{
        f"quantized::{name}_relu": Fallback(_has_float_operand, then_relu(_on_first(name, 2)))
        for name in ("add", "mul")
    },
    **dict.fromkeys(TAKING_FLOATS, Fallback(_is_any_quantized)),
    **{
        f"aten::{name}": Fallback(_is_mixed)
        for name in "cat concat concatenate stack hstack vstack dstack column_stack prelu".split()
    },
    **{f"aten::{name}": Fallback(_is_elementwise) for name in ("max", "min")},
    "aten::copy_": Fallback(lambda ops, target, source, *_, **__: _is_refused_write(target, source)),
    **{
        f"aten::index_put{suffix}": Fallback(
            lambda ops, x, indices, values, accumulate=False: _is_refused_write(x, values, accumulate)
        )
        for suffix in ("", "_")
    },
}
# Torch clips what these write to a quantized tensor. Their parameters have torch's names, since they may be keywords.
CLIPPING |= {
    "aten::copy_": lambda x, src, *_, **__: _may_clip(x, src),
    "aten::fill_": _may_clip,
    **dict.fromkeys(("aten::masked_fill", "aten::masked_fill_"), lambda x, mask, value: _may_clip(x, value)),
    **dict.fromkeys(("aten::index_put", "aten::index_put_"), lambda x, indices, values, *_, **__: _may_clip(x, values)),
    "aten::full_like": lambda x, fill_value, *_, dtype=None, **__: _may_clip(x, fill_value, dtype),
    "aten::new_full": lambda x, size, fill_value, *_, dtype=None, **__: _may_clip(x, fill_value, dtype),
    **dict.fromkeys(("aten::ones_like", "aten::new_ones"), lambda x, *_, dtype=None, **__: _may_clip(x, 1, dtype)),
    "aten::pad": lambda x, pad, mode="constant", value=None: _pad_may_clip(x, value),
    "aten::constant_pad_nd": lambda x, pad, value=0: _pad_may_clip(x, value),
}
