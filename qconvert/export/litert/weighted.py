"""Linear layers and convolutions, in float or in int8. Every convolution becomes a 2-d one on NHWC."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qconvert.export.encodings import NHWC
from qconvert.export.litert.elementwise import broadcast
from qconvert.export.litert.graph import FLOAT, INT32, Element, LiteGraph, LiteValue, Tensor, constant, last
from qconvert.export.litert.movement import concatenate, flip, gather, pad
from qconvert.export.litert.rules import NoInt8, NoOperator, Result, Weight
from qconvert.export.passes.pooling import each_axis

LARGEST_BIAS = 1.5 * 2**30  # in steps of the int32 accumulator
LARGEST_MULTIPLIER = 255  # XNNPACK refuses a model if an accumulator's scale is 256 times its output's or more
Sizes = Sequence[int]
Bias = LiteValue | None


def linear(graph: LiteGraph, target: Element, x: LiteValue, weight: Weight | LiteValue, bias: Bias = None) -> LiteValue:
    weight = _as_weight(weight)
    if weight.values.rank == 1:
        column = linear(graph, target, x, graph.reshape(weight.values, [1, -1]), bias)
        return graph.reshape(column, x.shape[:-1])
    if bias is not None and bias.shape != weight.values.shape[:1]:
        return broadcast(graph, "ADD", [linear(graph, target, x, weight), bias])
    return _fully_connected(graph, target, x, *_parameters(graph, target, x, weight, bias, (0, 1)))


def along_axis(graph: LiteGraph, x: LiteValue, axis: int, matrix: torch.Tensor) -> LiteValue:
    """Multiplies each line of `x` along the axis by a constant matrix of (outputs, inputs)."""
    order = last(x, axis)
    product = linear(graph, FLOAT, x.permute(order), constant(matrix, FLOAT))
    return product.permute([order.index(each) for each in range(x.rank)])


def _fully_connected(
    graph: LiteGraph, target: Element, x: LiteValue, weight: Tensor, bias: Tensor | None, **options: Any
) -> LiteValue:
    order, channels = last(x, x.rank - 1), weight.shape[0]
    rows = graph.stored(graph.reshape(x.permute(order), [-1, x.shape[-1]]))
    output = graph.add("FULLY_CONNECTED", [rows, weight, bias], (rows.shape[0], channels), target, **options)
    return LiteValue(output, (*x.shape[:-1], channels), order)


def _hybrid_product(graph: LiteGraph, result: Result, x: LiteValue, zero_point: LiteValue, weight: Weight) -> LiteValue:
    """A dynamic layer's product. LiteRT takes floats, quantizes each row over its own range, and multiplies in int8.

    `x` holds torch's integers. Two more columns, with weights of zero, hold the lowest and the highest integer. So
    LiteRT chooses a scale of 1 for every row, and its product is torch's.

    Without XNNPACK, LiteRT multiplies wrongly by -128. So that becomes -127, and -1 in a repeat of its column.
    """
    values, name, axis = weight.values.constant, weight.values.tensor.name, x.rank - 1
    assert values is not None
    columns = (values == -128).any(0).nonzero().flatten().tolist()
    repeats = [gather(graph, x, axis, columns)] if columns else []
    ends = broadcast(graph, "SUB", [constant(torch.tensor([0, 255]).expand(x.resized(axis, 2)), FLOAT), zero_point])
    x = concatenate(graph, [x, *repeats, ends], axis)
    parts = [values.clamp(min=-127), -(values[:, columns] == -128).char(), values.new_zeros(len(values), 2)]
    widened = constant(torch.cat(parts, 1), Element(torch.int8, weight.scale), name)
    return _fully_connected(graph, FLOAT, x, widened.tensor, None, asymmetricQuantizeInputs=True)


def _batch_matmul(graph: LiteGraph, result: Result, a: LiteValue, b: LiteValue) -> LiteValue:
    if a.element != FLOAT:
        raise NoOperator("on integers")
    return LiteValue.of(graph.add("BATCH_MATMUL", [graph.stored(a), graph.stored(b)], result.shape, FLOAT, adjX=False))


def _addmm(
    graph: LiteGraph,
    result: Result,
    bias: Bias,
    a: LiteValue,
    b: LiteValue,
    beta: float = 1,
    alpha: float = 1,
) -> LiteValue:
    if a.element != FLOAT:
        raise NoOperator("on integers")
    a = a if alpha == 1 else broadcast(graph, "MUL", [a, alpha])
    bias = bias if bias is None or beta == 1 else broadcast(graph, "MUL", [bias, beta])
    return linear(graph, FLOAT, a, b.permute([1, 0]), bias if beta else None)


def convolution(
    graph: LiteGraph,
    target: Element,
    x: LiteValue,
    weight: Weight | LiteValue,
    bias: Bias,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool = False,
    output_padding: Sizes = (0,),
    groups: int = 1,
) -> LiteValue:
    weight, rank = _as_weight(weight), x.rank - 2
    window = [each_axis(rank, each) for each in (stride, padding, dilation, output_padding)]
    if rank == 1:
        weight = weight._replace(values=_with_height(graph, weight.values))
        stride, padding, dilation, extra = ([first, *each] for first, each in zip((1, 0, 1, 0), window, strict=True))
        x = _with_height(graph, x)
        image = convolution(graph, target, x, weight, bias, stride, padding, dilation, transposed, extra, groups)
        return graph.reshape(image, image.shape[:2] + image.shape[3:])
    if transposed:
        return _transposed(graph, target, x, weight, bias, *window, groups)
    return (_planar if rank == 2 else _volumetric)(graph, target, x, weight, bias, *window[:3], groups)


def _planar(graph: LiteGraph, target: Element, x: LiteValue, weight: Weight, bias: Bias, *window: Any) -> LiteValue:
    (stride, padding, dilation, groups), (channels, inputs, *kernel) = window, weight.values.shape
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    sizes = [(n + 2 * p - k) // s + 1 for n, p, k, s in zip(x.shape[2:], padding, spans, stride, strict=True)]
    x, options = windowed(graph, x, sizes, spans, stride, padding)
    options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    code, order = "CONV_2D", NHWC
    if groups > 1 and inputs == 1:
        code, order, options = "DEPTHWISE_CONV_2D", (1, 2, 3, 0), options | {"depthMultiplier": channels // groups}
    parameters = _parameters(graph, target, x, weight, bias, order)
    return graph.like(x, code, parameters, (x.shape[0], channels, *sizes), element=target, **options)


def windowed(
    graph: LiteGraph,
    x: LiteValue,
    sizes: Sizes,
    spans: Sizes,
    stride: Sizes,
    padding: Sizes,
    padded: Callable[..., LiteValue] = pad,
) -> tuple[LiteValue, dict[str, Any]]:
    """Returns `x` as NHWC, and the options for an output of `sizes`. Pads `x`, unless SAME padding does the job."""
    x, needed = graph.in_order(x, NHWC), margins(x.shape[2:], sizes, spans, stride, padding)
    options = {"strideH": stride[0], "strideW": stride[1], "padding": "VALID"}
    is_same = all(
        size == math.ceil(length / step) and before == max((size - 1) * step + span - length, 0) // 2
        for length, size, span, step, before in zip(x.shape[2:], sizes, spans, stride, padding, strict=True)
    )
    if is_same and any(map(sum, needed)):
        return x, options | {"padding": "SAME"}
    return padded(graph, x, needed), options


def margins(lengths: Sizes, sizes: Sizes, spans: Sizes, stride: Sizes, padding: Sizes) -> list[tuple[int, int]]:
    """The padding with which exactly `sizes` windows fit."""
    axes = zip(lengths, sizes, spans, stride, padding, strict=True)
    return [(before, max((size - 1) * step + span - length - before, 0)) for length, size, span, step, before in axes]


def _volumetric(graph: LiteGraph, target: Element, x: LiteValue, weight: Weight, bias: Bias, *window: Any) -> LiteValue:
    """LiteRT's CONV_3D has no int8 and no groups. So each window of planes becomes an image with more channels."""
    (stride, padding, dilation, groups), (batch, _, _, *plane) = window, x.shape
    channels, _, depth, *kernel = weight.values.shape
    x = pad(graph, graph.reshape(x, (*x.shape[:3], -1)), [(padding[0], padding[0]), (0, 0)])
    planes = torch.arange(x.shape[2]).unfold(0, (depth - 1) * dilation[0] + 1, stride[0])[:, :: dilation[0]]
    windows = gather(graph, x, 2, constant(planes, INT32)).permute([0, 2, 1, 3, 4])
    images = graph.reshape(windows, (batch * len(planes), -1, *plane))
    weight = weight._replace(values=graph.reshape(weight.values, (channels, -1, *kernel)))
    images = _planar(graph, target, images, weight, bias, stride[1:], padding[1:], dilation[1:], groups)
    return graph.reshape(images, (batch, -1, *images.shape[1:])).permute([0, 2, 1, 3, 4])


def _transposed(graph: LiteGraph, target: Element, x: LiteValue, weight: Weight, bias: Bias, *window: Any) -> LiteValue:
    (stride, padding, dilation, extra, groups), (inputs, outputs, *kernel) = window, weight.values.shape
    grouped = graph.reshape(weight.values, (groups, inputs // groups, outputs, -1)).permute([0, 2, 1, 3])
    weight = weight._replace(values=graph.reshape(grouped, (groups * outputs, -1, *kernel)))
    if x.rank == 4 and groups == 1 and list(dilation) == [1, 1] and all(np.greater_equal(kernel, stride)):
        # Rows of zeros make the output long enough for an output padding that exceeds the padding.
        rows = [
            (0, math.ceil(max(more - less, 0) / step)) for more, less, step in zip(extra, padding, stride, strict=True)
        ]
        padded = graph.stored(pad(graph, graph.in_order(x, NHWC), rows), NHWC)
        sizes = [(n - 1) * s + k for n, s, k in zip(padded.shape[1:3], stride, kernel, strict=True)]
        shape, parameters = (x.shape[0], *sizes, outputs), _parameters(graph, target, x, weight, bias, NHWC)
        operands = [shape, parameters[0], padded, parameters[1]]
        options = {"strideH": stride[0], "strideW": stride[1], "padding": "VALID"}
        whole = LiteValue.of(graph.add("TRANSPOSE_CONV", operands, shape, target, **options), NHWC)
        crops = [(-p, e - p - added * s) for p, e, (_, added), s in zip(padding, extra, rows, stride, strict=True)]
        return pad(graph, whole, crops)
    # TRANSPOSE_CONV has no groups and no dilation. Spread the input out, and convolve it with the flipped kernel.
    order, x = x.order, x.permute(x.order)  # as it is stored, which needs no transposition
    for axis, step in zip(map(order.index, range(2, x.rank)), stride, strict=True):
        lines = graph.reshape(x, (math.prod(x.shape[: axis + 1]), 1, -1))
        x = graph.reshape(pad(graph, lines, [(0, step - 1), (0, 0)]), x.resized(axis, x.shape[axis] * step))
    x = x.permute([order.index(axis) for axis in range(x.rank)])
    reach = [(k - 1) * d - p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    x = pad(graph, x, [(each, each + e - s + 1) for each, e, s in zip(reach, extra, stride, strict=True)])
    weight = weight._replace(values=flip(graph, weight.values, range(2, x.rank)))
    return convolution(graph, target, x, weight, bias, [1], [0], dilation, groups=groups)


def _parameters(
    graph: LiteGraph, target: Element, x: LiteValue, weight: Weight, bias: Bias, order: Sizes
) -> list[Tensor]:
    """The weight with its axes in this order, and the bias."""
    stored, channels = graph.stored(weight.values, order), weight.values.shape[0]
    if bias is None:
        bias = constant(torch.zeros(channels), FLOAT)
    if weight.scale is not None and weight.zero_point is not None:
        scale, zero_point = (np.resize(each, channels) for each in (weight.scale, weight.zero_point))
        if target != FLOAT:
            return _int8_parameters(target, x, stored, bias, Element(torch.int8, scale, zero_point, order.index(0)))
        stored = replace(stored, element=Element(torch.int8, scale, zero_point, order.index(0)))
    if stored.element != FLOAT:
        stored = graph.add("DEQUANTIZE", [stored], stored.shape, FLOAT)
    return [stored, graph.stored(bias)]


def _int8_parameters(target: Element, x: LiteValue, weight: Tensor, bias: LiteValue, element: Element) -> list[Tensor]:
    assert bias.constant is not None
    if element.zero_point.any():
        raise NoInt8("the weight has a zero point")
    step = element.scale.astype(np.float32) * np.float32(x.element.scale)
    if step.min() < np.finfo(np.float32).tiny or step.max() / target.scale > LARGEST_MULTIPLIER:
        raise NoInt8("the scales are too far apart")
    steps = (bias.constant.double() / torch.tensor(step)).round()
    if steps.abs().max() > LARGEST_BIAS:
        raise NoInt8("the bias does not fit int32")
    return [replace(weight, element=element), constant(steps, Element(torch.int32, step), bias.tensor.name).tensor]


def _as_weight(weight: Weight | LiteValue) -> Weight:
    return weight if isinstance(weight, Weight) else Weight(weight)


def _with_height(graph: LiteGraph, x: LiteValue) -> LiteValue:
    return graph.reshape(x, (*x.shape[:2], 1, x.shape[2]))


RULES: dict[str, Callable[..., Any]] = {
    "addmm": _addmm,
    "bmm": _batch_matmul,
    "convolution": lambda graph, _, *args: convolution(graph, FLOAT, *args),
    "hybrid_product": _hybrid_product,
    "linear": lambda graph, _, *args: linear(graph, FLOAT, *args),
    "mm": lambda graph, result, a, b: _addmm(graph, result, None, a, b),
}
