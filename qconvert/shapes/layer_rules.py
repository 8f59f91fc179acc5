"""The shapes that layers take and give: convolutions, pools, linear and recurrent layers, norms and resampling.

A rule has the operator's arguments, and requires no more than torch does. The exception is that an input of a
convolution or a recurrent layer is taken to have a batch axis.
"""

import math
from functools import partial
from typing import Any

from qconvert.model import Convolution, Layer, RecurrentCell, SparseLinear
from qconvert.model.catalog import QUANTIZED_ONLY, RANKS
from qconvert.shapes.sizes import Lost, SymSize, require
from qconvert.shapes.tensors import (
    Rule,
    Shape,
    Shaped,
    Tensor,
    broadcast,
    dtype_of,
    is_one,
    like,
    per_axis,
    same,
    takes,
)

INDICES, FLOATS, QUANTIZED = "int64", "float32", "quint8"


def _windows(size: Any, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> Any:
    if is_one(stride) and 2 * padding == dilation * (kernel - 1):
        return size
    count = (size + (2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * ceil_mode)) // stride + 1
    if ceil_mode:  # the last window must start within the input
        count = count - 1 * ((count - 1) * stride >= size + padding)
    require(count >= 1)
    return count


def _convolved(shape: Shape, weight: Any, geometry: list[Any], groups: int, transposed: bool) -> Shaped:
    """`geometry` is the stride, padding, dilation and output padding."""
    first, second, *kernel = weight.shape
    require(len(shape) == len(weight.shape))
    same(shape[1], first if transposed else second * groups)
    if isinstance(geometry[1], str):
        if geometry[1] == "same":
            return Shaped([shape[0], first, *shape[2:]])
        geometry[1] = 0
    axes = zip(shape[2:], kernel, *(per_axis(part, len(kernel)) for part in geometry), strict=True)
    if transposed:
        sizes = [n * stride + (dil * (k - 1) - 2 * pad + more + 1 - stride) for n, k, stride, pad, dil, more in axes]
        return Shaped([shape[0], second * groups, *sizes])
    return Shaped([shape[0], first, *(_windows(*each[:-1]) for each in axes)])


def _packed_convolution(rank: int | None, dtype: str, x: Tensor, *args: Any, **_: Any) -> Shaped:
    (layer,) = (each for each in args if isinstance(each, Convolution))
    layer = layer.with_rank(rank or layer.rank)
    of: Any = layer.geometry
    geometry = [of.stride, of.padding, of.dilation, of.output_padding]
    return _convolved(takes(x, dtype), layer.weight, geometry, layer.groups, layer.transposed)


def _convolution(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Shaped:
    transposed, output_padding, groups, *_ = rest
    geometry = [stride, padding, dilation, output_padding]
    return _convolved(takes(x, dtype_of(weight)), weight, geometry, groups, transposed)


def _conv(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Shaped:
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Shaped:
    return _convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _spatial(x: Tensor, rank: int) -> tuple[Shape, Shape]:
    require(len(x.shape) in (rank + 1, rank + 2))
    return list(x.shape[:-rank]), list(x.shape[-rank:])


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Shaped:
    outer, sizes = _spatial(x, rank)
    settings = (per_axis(part, rank) for part in (kernel_size, stride or kernel_size, padding, dilation))
    return like(x, [*outer, *(_windows(*each) for each in zip(sizes, *settings, [ceil_mode] * rank, strict=True))])


def _avg_pool(
    rank: int, x: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, *_: Any
) -> Shaped:
    return _max_pool(rank, x, kernel_size, stride, padding, 1, ceil_mode)


def _adaptive_pool(rank: int, x: Tensor, output_size: Any) -> Shaped:
    return like(x, [*_spatial(x, rank)[0], *per_axis(output_size, rank)])


def twice(rule: Rule) -> Rule:
    """For a pool that also returns indices."""
    return lambda *args, **kwargs: (result := rule(*args, **kwargs), Shaped(result.shape))


def _resampled(x: Tensor, size: Any = None, *rest: Any, **_: Any) -> Shaped:
    """Without a size, the scale factors are the first of the other arguments that is a float or a list."""
    require(len(x.shape) > 2)
    sizes = x.shape[2:]
    if size is not None:
        require(not isinstance(size, list) or len(size) in (1, len(sizes)))
        return like(x, [*x.shape[:2], *per_axis(size, len(sizes))])
    factors = next((each for each in rest if isinstance(each, float | list)), None)
    require(not isinstance(factors, list) or len(factors) in (1, len(sizes)))
    scaled = [math.floor(n * factor) for n, factor in zip(sizes, per_axis(factors, len(sizes)), strict=True)]
    return like(x, [*x.shape[:2], *scaled])


def weight_shape(weight: Any) -> tuple[Any, ...]:
    return tuple((weight.weight if isinstance(weight, Layer) and type(weight) is not SparseLinear else weight).shape)


def _linear(dtype: str | None, x: Tensor, *args: Any, **_: Any) -> Shaped:
    weight = next((each for each in args if isinstance(each, Layer)), args[0])
    shape, (outputs, inputs) = takes(x, dtype or dtype_of(weight)), weight_shape(weight)
    require(len(shape) > 0)
    same(shape[-1], inputs)
    return Shaped([*shape[:-1], outputs])


def _matmul(x: Tensor, other: Tensor, *_: Any) -> Shaped:
    left, right = takes(x, dtype_of(other)), takes(other, dtype_of(x))
    require(left and right)
    same(left[-1], right[-2:][0])
    return Shaped([*broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())])


def _of_rank(rank: int, x: Tensor, other: Tensor) -> Shaped:
    require(len(x.shape) == len(other.shape) == rank)
    return _matmul(x, other)


def _embedding(table: Any, indices: Tensor, *_: Any, **__: Any) -> Shaped:
    return Shaped([*takes(indices, INDICES), weight_shape(table)[1]])


def _embedding_bag(table: Any, indices: Tensor, offsets: Tensor = None, *_: Any, **__: Any) -> Shaped:
    shape = takes(indices, INDICES)
    require(len(shape) in (1, 2))
    if len(shape) == 2:
        return Shaped([shape[0], weight_shape(table)[1]])
    require(len(takes(offsets, INDICES)) == 1)
    raise Lost  # the number of bags depends on include_last_offset, and on the release


def _recurrent(x: Tensor, state: Any, weights: list[Any], *settings: Any, **_: Any) -> tuple[Shaped, ...]:
    _has_biases, layers, _dropout, _train, bidirectional, batch_first, *_rest = settings
    first, directions = weights[0], 2 if bidirectional else 1
    ih, hh = map(weight_shape, (first.ih, first.hh) if isinstance(first, RecurrentCell) else weights[:2])
    dtype = dtype_of(first) or FLOATS
    shape, states = takes(x, dtype), state if isinstance(state, list) else [state]
    require(len(shape) == 3 and all(len(takes(each, dtype)) == 3 for each in states))
    same(shape[2], ih[1])
    batch = shape[0 if batch_first else 1]
    for size in (batch, *(each.shape[1] for each in states)):
        if isinstance(size, SymSize):
            size.conditions.batch |= size.axes
    for each, width in zip(states, (hh[1], hh[0] // 4), strict=False):  # an LSTM may project its hidden state
        for size, wanted in zip(each.shape, (layers * directions, batch, width), strict=True):
            same(size, wanted)
    return Shaped([*shape[:2], hh[1] * directions]), *(Shaped(each.shape) for each in states)


def _cell(x: Tensor, state: Any, w_ih: Any, w_hh: Any, *_: Any) -> Any:
    dtype, states = dtype_of(w_ih) or FLOATS, state if isinstance(state, list) else [state]
    for each, weight in [(x, w_ih), *((each, w_hh) for each in states)]:
        require(len(takes(each, dtype)) == 2)
        shape = [same(x.shape[0], each.shape[0]), same(each.shape[1], weight_shape(weight)[1])]
    return (Shaped(shape), Shaped(shape)) if isinstance(state, list) else Shaped(shape)


def _normalized(place: int, x: Tensor, *args: Any, **_: Any) -> Shaped:
    """The argument at `place` has one value for each channel, or is None."""
    require(len(x.shape) > 1)
    if args[place] is not None:
        same(x.shape[1], args[place].shape[0])
    return like(x, x.shape)


def _layer_norm(x: Tensor, normalized_shape: Shape, *_: Any, **__: Any) -> Shaped:
    require(len(x.shape) >= len(normalized_shape) > 0)
    for size, wanted in zip(x.shape[-len(normalized_shape) :], normalized_shape, strict=True):
        same(size, wanted)
    return like(x, x.shape)


def _stft(x: Tensor, n_fft: int, hop_length: int | None, win_length: Any, window: Any, *rest: Any) -> Shaped:
    """The form without `center`, whose padding is in the caller's code."""
    _normalized, onesided, return_complex = (*rest, None, None, None)[:3]
    if any(isinstance(each, str) for each in rest):
        raise Lost
    *batch, length = takes(x, FLOATS) or [0]
    require(len(batch) <= 1)
    frames = _windows(length, n_fft, hop_length or n_fft // 4, 0, 1)
    return Shaped([*batch, n_fft if onesided is False else n_fft // 2 + 1, frames, *([] if return_complex else [2])])


def _packed_rule(name: str) -> Rule | None:
    """The rule for a quantized convolution or linear layer, whose name tells its rank and what it takes."""
    short = name.partition("::")[2]
    dtype = FLOATS if any(word in short for word in ("dynamic", "weight_only", "with_input")) else QUANTIZED
    if short.startswith("conv"):
        return partial(_packed_convolution, next((rank for rank in RANKS if f"{rank}d" in short), None), dtype)
    return partial(_linear, dtype) if short.startswith(("linear", "qlinear")) else None


def _by_rank(names: str, rule: Rule) -> dict[str, Rule]:
    return {name.format(rank): partial(rule, rank) for name in names.split() for rank in RANKS}


def named(names: str, rule: Rule) -> dict[str, Rule]:
    """A name without a namespace is ATen's."""
    return {name if "::" in name else f"aten::{name}": rule for name in names.split()}


_UPSAMPLING = "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d".split()
_BAGS = " ".join(f"quantized::embedding_bag_{rate}" for rate in ("byte", "4bit"))
_CELLS = " ".join(
    f"{kind}_cell quantized::quantized_{kind}_cell_dynamic" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
)
_QUANTIZED_NORMS = " ".join(name for name in QUANTIZED_ONLY if name.startswith("quantized::batch_norm"))

RULES: dict[str, Rule] = {
    **{name: rule for name in QUANTIZED_ONLY if (rule := _packed_rule(name))},
    **named("conv1d conv2d conv3d", _conv),
    **named("conv_transpose1d conv_transpose2d conv_transpose3d", _conv_transpose),
    **named("convolution _convolution", _convolution),
    "aten::_convolution_mode": _conv,
    **_by_rank("aten::max_pool{}d aten::quantized_max_pool{}d quantized::max_pool{}d", _max_pool),
    **_by_rank("aten::max_pool{}d_with_indices", twice(_max_pool)),
    **_by_rank("aten::avg_pool{}d", _avg_pool),
    **_by_rank("aten::adaptive_avg_pool{}d aten::_adaptive_avg_pool{}d", _adaptive_pool),
    **_by_rank("aten::adaptive_max_pool{}d", twice(_adaptive_pool)),
    **named(" ".join(["__interpolate", *(f"upsample_{kind}" for kind in _UPSAMPLING)]), _resampled),
    "aten::linear": partial(_linear, None),
    **named("matmul quantized::matmul", _matmul),
    "aten::mm": partial(_of_rank, 2),
    "aten::bmm": partial(_of_rank, 3),
    "aten::addmm": lambda bias, x, other, **_: _of_rank(2, x, other),
    "aten::baddbmm": lambda bias, x, other, **_: _of_rank(3, x, other),
    **named("embedding quantized::embedding_byte quantized::embedding_4bit", _embedding),
    **named(_BAGS, _embedding_bag),
    "aten::embedding_bag": lambda *args, **_: (_embedding_bag(*args), None, None, None),
    **named("lstm gru rnn_tanh rnn_relu quantized_lstm quantized_gru", _recurrent),
    **named(_CELLS, _cell),
    **named(f"batch_norm {_QUANTIZED_NORMS}", partial(_normalized, 2)),
    **named("instance_norm quantized::instance_norm", partial(_normalized, 0)),
    **named("group_norm quantized::group_norm", partial(_normalized, 1)),
    **named("layer_norm rms_norm quantized::layer_norm", _layer_norm),
    "aten::scaled_dot_product_attention": lambda q, k, v, *_, **__: Shaped(
        [*broadcast(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], v.shape[-1]]
    ),
    "aten::stft": _stft,
}
