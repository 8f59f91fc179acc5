"""Turns a graph's nodes into native instructions. A rule raises `NoKernel` for a node that it does not take."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, product
from operator import mul

import numpy as np
import torch

from qconvert.backends.exact import ACTIVATIONS, Backend
from qconvert.backends.fused import Clamped, FloatResidual, Fused
from qconvert.backends.graphs import ranks_of
from qconvert.backends.native import programs
from qconvert.backends.native.backend import NativeOperators
from qconvert.backends.native.calls import DTYPES
from qconvert.backends.native.programs import elementwise, movement, pooling, weighted
from qconvert.backends.native.programs.elementwise import Bounds
from qconvert.backends.native.programs.sizes import guard
from qconvert.backends.native.programs.values import Shape, ceil_div, memory_order, supported
from qconvert.backends.rounding import clamp_bounds
from qconvert.engines.base import Dense, Rounding
from qconvert.engines.pooling import ON_QNNPACK, PoolInput, mean_rule
from qconvert.ir import Node, TensorType, Value
from qconvert.ir.ops import layers_in
from qconvert.model import HalfLinear
from qconvert.tensors import QTensor, is_channels_last, placeholder, qparams_of


class NativeLowering:
    """Maps a graph's values to a program's views. A view may be one slice of the batch, or in another memory order."""

    def __init__(
        self,
        backend: NativeOperators,
        builder: programs.Builder,
        types: dict[Value, TensorType],
        values: dict[Value, programs.View],
    ) -> None:
        """`types` describes torch's tensors in the example call. Rules may depend only on their memory formats."""
        self.backend, self.builder, self.types, self.values = backend, builder, types, values
        self.exact, self.rounding = Backend(backend.engine, backend.device), backend.engine.rounding()
        # The integers and qparams of each input of dynamic layers, for each way in which they quantize it.
        self.dynamic_inputs: dict[tuple[Value, Hashable], tuple[programs.View, programs.View]] = {}

    def lower(self, node: Node) -> list[programs.View]:
        supported(all(value.type.dtype in DTYPES for value in node.outputs), "it has no kernel for this type")
        results = RULES[node.op](self, node)
        results = results if isinstance(results, list) else [results]
        supported([len(x.shape) for x in results] == ranks_of(node), "its results are not those of the graph")
        self.values.update(zip(node.outputs, results, strict=True))
        return results

    def whole_shape(self, x: programs.View) -> Shape:
        """The shape with the whole batch, of which the program may see only one slice."""
        return (x.shape[0] * self.builder.slices, *x.shape[1:]) if x.shape else ()

    def is_last(self, x: Value) -> bool:
        """Whether torch's tensor is channels last. Torch treats a batch of sequences as images of height 1."""
        data = placeholder(self.types[x]).data
        return is_channels_last(data.unsqueeze(-2) if data.ndim == 3 else data)

    def is_contiguous(self, x: Value) -> bool:
        return placeholder(self.types[x]).data.is_contiguous()

    def input(self, node: Node) -> programs.View:
        return self.values[node.inputs[0]]

    def every_byte(self, x: Value, shape: tuple[int, ...] = (256,)) -> QTensor:
        """The 256 values that `x` can hold. Running `exact` on them gives the table for a look-up."""
        return QTensor(torch.arange(256, dtype=torch.uint8, device="cpu").view(shape), *self.values[x].quantized)


def _qparams(node: Node) -> programs.ByteQParams:
    return programs.ByteQParams(*qparams_of(node.result.type)[:2])


def _target(clamped: Clamped) -> tuple[programs.ByteQParams, Bounds]:
    return _qparams(clamped.node), clamped.bounds


def _layer(lowering: NativeLowering, node: Node) -> tuple[programs.Builder, programs.View, Dense, Rounding]:
    """The arguments with which each function of `weighted` begins."""
    supported(not isinstance(node.args["layer"], HalfLinear), "its weights are floats")
    x = lowering.input(node)
    layer = lowering.backend.dense_layer(node.args["layer"], len(x.shape) - 2)
    return lowering.builder, x, layer, lowering.backend.engine.rounding(layer)


def _static(lowering: NativeLowering, node: Node) -> programs.View:
    return weighted.static(*_layer(lowering, node), *_target(Clamped.of(node)))


def _dynamic(lowering: NativeLowering, node: Node) -> programs.View:
    builder, x, layer, rounding = _layer(lowering, node)
    how = lowering.backend.reduces(node.args["reduce_range"]), lowering.backend.engine.input_rounding(layer)
    key = node.inputs[0], how
    if key not in lowering.dynamic_inputs:
        lowering.dynamic_inputs[key] = elementwise.quantize_dynamic(builder, x, *how)
    return weighted.to_float(builder, *lowering.dynamic_inputs[key], layer, rounding)


def _add(lowering: NativeLowering, add: Clamped) -> programs.View:
    a, b = (lowering.values[value] for value in add.node.inputs)
    return elementwise.add(lowering.builder, a, b, *_target(add), lowering.rounding)


def _mul(lowering: NativeLowering, node: Node) -> programs.View:
    a, b = (lowering.values[value] for value in node.inputs)
    return elementwise.mul(lowering.builder, a, b, *_target(Clamped.of(node)))


def _fused(lowering: NativeLowering, node: Node) -> programs.View:
    first, add, other = Fused.of(node)
    if first.node.op == "add":
        return _add(lowering, first)
    residual = weighted.Residual(lowering.values[other], *_target(add), lowering.rounding) if add and other else None
    return weighted.static(*_layer(lowering, first.node), *_target(first), residual)


def _float_residual(lowering: NativeLowering, node: Node) -> programs.View:
    layer, other, _, bounds = FloatResidual.of(node)
    result = _qparams(node), bounds, lowering.backend.engine.input_rounding()
    return weighted.with_float_residual(*_layer(lowering, layer), lowering.values[other], *result)


def _quantize(lowering: NativeLowering, node: Node) -> programs.View:
    zero_point = lowering.backend.engine.input_rounding()
    return elementwise.quantize(lowering.builder, lowering.input(node), _qparams(node), zero_point)


def _clamp(lowering: NativeLowering, node: Node) -> programs.View:
    bounds = clamp_bounds(qparams_of(node.result.type), node.args["low"], node.args["high"])
    return elementwise.clamp(lowering.builder, lowering.input(node), bounds)


def _activation(lowering: NativeLowering, node: Node) -> programs.View:
    source, function = lowering.every_byte(node.inputs[0]), ACTIVATIONS[node.args["function"]]
    kernel = lowering.exact.elementwise(function, node.args["parameters"], source.qparams, qparams_of(node.result.type))
    table = kernel(source).data.numpy()
    return elementwise.look_up(lowering.builder, lowering.input(node), table, _qparams(node))


def _cat(lowering: NativeLowering, node: Node) -> programs.View:
    # Torch requantizes in another way along the channels of channels-last images, so the tables are made likewise.
    are_last = (len(x.type.shape) == 4 and lowering.is_last(x) for x in node.inputs)
    is_along_channels, result = node.args["dim"] == 1 and all(are_last), lowering.types[node.outputs[0]]
    parts = []
    for x in node.inputs:
        source = lowering.every_byte(x, (1, 256, 1, 1) if is_along_channels else (1, 256))
        kernel = lowering.exact.cat([source], 1, qparams_of(node.result.type), node.args["relu"])
        table = kernel(source).data.flatten().numpy()
        part = replace(lowering.values[x], qparams=_qparams(node))
        is_identity = np.array_equal(table, np.arange(256))
        parts.append(part if is_identity else elementwise.look_up(lowering.builder, part, table, _qparams(node)))
    return movement.cat(lowering.builder, parts, node.args["dim"], memory_order(result.shape, result.strides))


def _max_pool(lowering: NativeLowering, node: Node) -> programs.View:
    _, *window = node.args.values()
    return pooling.max_pool(lowering.builder, lowering.input(node), *window)


def _average(pool: Callable[..., programs.View]) -> "Rule":
    def rule(lowering: NativeLowering, node: Node) -> programs.View:
        x, *window = node.args.values()
        return pool(lowering.builder, lowering.input(node), *window, lowering.rounding, lowering.is_last(x))

    return rule


def _mean(lowering: NativeLowering, node: Node) -> programs.View:
    """Torch sums integers in two cases. Any other mean is a float sum, whose result depends on its order."""
    x, dims = node.inputs[0], node.args["dims"]
    rule = mean_rule(PoolInput(x.type.shape, lowering.rounding == "qnnpack", False, lowering.is_contiguous(x)), dims)
    supported(rule and 0 < len(dims) < len(x.type.shape), "it is a float sum")
    result = pooling.innermost_mean(lowering.builder, lowering.input(node), len(dims), rule == ON_QNNPACK)
    return result.view((*result.shape, *[1] * len(dims))) if node.args["keepdim"] else result


def _reshape(lowering: NativeLowering, node: Node) -> programs.View:
    x, result = lowering.input(node), node.outputs[0].type
    supported(result.shape and x.shape and DTYPES[result.dtype] == x.dtype, "it changes the type")
    x, source = replace(x, qparams=None if result.scale is None else _qparams(node)), lowering.whole_shape(x)
    shape = RESHAPES[node.op](source, **{name: arg for name, arg in node.args.items() if arg is not node.inputs[0]})
    supported(math.prod(shape) == math.prod(source), "the shape does not fit")
    if shape is source:
        return x
    if not lowering.is_contiguous(node.inputs[0]):  # then torch makes a view only if the right axes line up
        for before, after in product(accumulate(source, mul), accumulate(shape, mul)):
            guard(before == after)
    supported(shape[0] % lowering.builder.slices == 0, "it changes the batch size")
    return movement.reshape(lowering.builder, x, (shape[0] // lowering.builder.slices, *shape[1:]))


def _inferred(source: Shape, sizes: Sequence[int]) -> Shape:
    """Replaces a -1 in `sizes`, as `reshape` does."""
    known = math.prod(size for size in sizes if size != -1)
    supported(known > 0, "a size is invalid")
    return tuple(math.prod(source) // known if size == -1 else size for size in sizes)


def _flattened(shape: Shape, start_dim: int = 0, end_dim: int = -1) -> Shape:
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    return (*shape[:start], math.prod(shape[start:end]), *shape[end:])


def _unflattened(shape: Shape, dim: int, sizes: Sequence[int]) -> Shape:
    axis = dim % len(shape)
    return (*shape[:axis], *_inferred(shape[axis : axis + 1], sizes), *shape[axis + 1 :])


def _squeezed(shape: Shape, dim: int | None = None) -> Shape:
    return tuple(
        size for axis, size in enumerate(shape) if not ((dim is None or axis == dim % len(shape)) and size == 1)
    )


def _unsqueezed(shape: Shape, dim: int) -> Shape:
    axis = dim % (len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


def _split(lowering: NativeLowering, node: Node) -> list[programs.View]:
    x, axis, count = lowering.input(node), split_axis(node), len(node.outputs)
    total, lengths = x.shape[axis], node.args.get("split_sizes")
    if lengths is None:
        length = node.args["split_size"] if "split_size" in node.args else ceil_div(total, node.args["chunks"])
        supported(length > 0 and ceil_div(total, length) == count, "it has another number of parts")
        lengths = [*[length] * (count - 1), total - length * (count - 1)]
    supported(sum(lengths) == total, "the parts do not fit")
    return [x.narrow(axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


def split_axis(node: Node) -> int:
    return node.args.get("dim", 0) % len(node.inputs[0].type.shape)


def permutation(node: Node) -> list[int]:
    """For each axis of a transposed or permuted tensor, the axis that it was."""
    axes = list(range(len(node.inputs[0].type.shape)))
    if "dims" in node.args:
        return [axes[dim] for dim in node.args["dims"]]
    first, second = node.args["dim0"], node.args["dim1"]
    axes[first], axes[second] = axes[second], axes[first]
    return axes


Rule = Callable[[NativeLowering, Node], programs.View | list[programs.View]]
# These keep the elements in their order. Each gives the result's shape, from the input's and the other arguments.
RESHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(("int_repr", "make_quantized", "cast", "aten::contiguous"), lambda shape, **_: shape),
    **dict.fromkeys(("aten::squeeze", "aten::squeeze.dim"), _squeezed),
    "aten::flatten.using_ints": _flattened,
    "aten::reshape": lambda source, shape: _inferred(source, shape),
    "aten::unflatten.int": _unflattened,
    "aten::unsqueeze": _unsqueezed,
}
PERMUTES = {"aten::permute", "aten::transpose.int"}
SPLITS = {"aten::chunk", "aten::split.Tensor", "aten::split_with_sizes"}
RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTES, lambda lowering, node: lowering.input(node).permute(permutation(node))),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys(layers_in("static"), _static),
    **dict.fromkeys(("conv_dynamic", "linear_dynamic"), _dynamic),
    **dict.fromkeys(layers_in("static_to_float"), lambda *both: weighted.static_to_float(*_layer(*both))),
    **dict.fromkeys(("cat", "unequal_cat"), _cat),
    "activation": _activation,
    "adaptive_avg_pool": _average(pooling.adaptive_avg_pool),
    "add": lambda lowering, node: _add(lowering, Clamped.of(node)),
    "avg_pool": _average(pooling.avg_pool),
    "clamp": _clamp,
    "dequantize": lambda lowering, node: elementwise.dequantize(lowering.builder, lowering.input(node)),
    "float_residual": _float_residual,
    "fused": _fused,
    "max_pool": _max_pool,
    "mean": _mean,
    "mul": _mul,
    "quantize": _quantize,
}
