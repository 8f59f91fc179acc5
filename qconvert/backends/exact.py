"""The `exact` backend: int32 accumulation, then the engine's own rounding. Other backends override parts of it."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import averages, rounding
from qconvert.backends.embedding_tables import Bags, Table, sum_as_fbgemm, sum_in_any_order, table_of
from qconvert.backends.graphs import NodeByNode
from qconvert.backends.int_gemm import Accumulator
from qconvert.backends.torchao_dynamic import dynamic_kernel
from qconvert.engines import Engine
from qconvert.engines.base import Dense
from qconvert.ir import Graph, Node
from qconvert.model import Convolution, Embedding, FloatInputLinear, Geometry, HalfLinear, Layer, Linear, SparseLinear
from qconvert.model.static_calls import Weighted
from qconvert.tensors import AnyTensor, QParams, QTensor, from_array
from qconvert.torch_compat import is_recording

PLANS_PER_LAYER, SHARED_PLANS = 8, 1024
Kernel = Callable[..., Any]
MAX_POOLS: tuple[Callable[..., Tensor], ...] = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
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


class Backend:
    """A method that returns a `Kernel` reads only shapes and qparams, so the kernel can be reused on other data."""

    name = "exact"
    precision = torch.float64  # wide enough that summation order does not change a quantized result
    fuses_operators = False  # whether a run of operators is faster as one plan
    aten_functions: Mapping[str, Kernel] = {}  # what a plan calls in place of these ATen overloads

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine, self.device = engine, device
        self._layer_plans: WeakKeyDictionary[Layer, Callable[..., Any]] = WeakKeyDictionary()
        self.shared_plan = lru_cache(SHARED_PLANS)(lambda make, *key: make(*key))

    def plan(self, layer: Layer, make: Callable[..., Any], *key: Hashable) -> Any:
        """`make(layer, *key)`, cached. Each layer has its own LRU cache, which is freed with the layer."""
        plans = self._layer_plans.get(layer)
        if plans is None:
            clone = copy.copy(layer)  # a reference to the layer itself would keep the weak key alive
            plans = self._layer_plans[layer] = lru_cache(PLANS_PER_LAYER)(lambda make, *key: make(clone, *key))
        return plans(make, *key)

    def prepare(self, layer: Layer) -> None:
        """Packs the layer's weights now and not at the first call, so that processes forked later share them."""
        if isinstance(layer, Embedding):
            self.plan(layer, table_of, self.device)
        elif isinstance(layer, HalfLinear):
            self.plan(layer, self._half_plan)
        elif isinstance(layer, FloatInputLinear):
            self.torchao_dynamic(layer) if layer.quantizer else self.plan(layer, self._weight_only_plan)

    def optimize(self, graph: Graph) -> Graph:
        """Runs the backend's own passes, which follow the common ones."""
        return graph

    def bind(self, node: Node, fallback: NodeByNode) -> Kernel | None:
        """The kernel of a node that `optimize` made, or None for any other node."""
        return None

    def replaying(self, graph: Graph, run: Kernel) -> Kernel:
        """Wraps `run`, which runs the graph and reads no value on the host, so that a GPU can replay its calls."""
        return run

    # Layers

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        """A static convolution or linear layer on uint8. Without a `target`, its result is float."""
        layer, threads = self.dense(layer, x.data.ndim - 2), torch.get_num_threads()
        return self.plan(layer, self._static_plan, x.qparams, target, relu, tuple(x.shape), threads)

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        """A dynamically quantized or float16 layer: its input and its result are float."""
        if isinstance(layer, HalfLinear):
            return self.plan(layer, self._half_plan)
        layer, threads = self.dense(layer, x.ndim - 2), torch.get_num_threads()
        return self.plan(layer, self._dynamic_plan, self.reduces(reduce_range), tuple(x.shape), threads)

    def dynamic_at_once(self, layer: Weighted, x: Tensor, reduce_range: bool) -> Tensor | None:
        """A shortcut: runs the layer if a kernel that checks its own input is ready for `x`. Otherwise returns None."""
        return None

    def time_steps(self, layer: Linear | HalfLinear, reduce_range: bool, *args: Any) -> Any:
        """The result of `rnn_layer`, if the backend runs all of its time steps in one call. Otherwise None."""
        return None

    def sum_bags(self, table: Table, bags: Bags) -> Tensor:
        """Only fbgemm's order gives its bits. It reads the offsets on the host, which would stall a GPU or a tracer."""
        is_exact = self.precision == torch.float64 and self.device.type == "cpu" and not is_recording()
        return (sum_as_fbgemm if is_exact else sum_in_any_order)(table, bags)

    def weight_only(self, layer: Weighted, x: Tensor) -> Kernel:
        """A float input times the dequantized weight."""
        return self.plan(self.dense(layer, x.ndim - 2), self._weight_only_plan)

    def torchao_dynamic(self, layer: FloatInputLinear) -> Kernel:
        return self.plan(layer, dynamic_kernel, self.weighted, self.device)

    def reduces(self, reduce_range: bool) -> bool:
        return reduce_range and not self.engine.ignores_reduce_range

    def dense(self, layer: Weighted, rank: int) -> Dense:
        if isinstance(layer, SparseLinear):
            return self.plan(layer, SparseLinear.dense)
        if isinstance(layer, Convolution) and layer.rank != rank:
            return self.plan(layer, Convolution.with_rank, rank)
        return layer

    def _static_plan(
        self, layer: Dense, source: QParams, target: QParams | None, relu: bool, shape: tuple[int, ...], threads: int
    ) -> Kernel:
        accumulate = self.plan(layer, Accumulator, self.device)
        channels, rule = rounding.Channels.of(layer, self.device), self.engine.rounding(layer)
        axis = -1 if channels.is_linear else 1
        if target is None:
            epilogue = partial(rounding.to_float, channels=channels, input_scale=source.scale, rounding=rule)
            return lambda x: epilogue(accumulate(x.data, x.zero_point)).movedim(-1, axis)
        scaling = rounding.SCALINGS[rule](channels, source, target)
        requantize = partial(rounding.requantize, scaling=scaling, target=target, relu=relu, rounding=rule)
        return lambda x: QTensor.of(target, requantize(accumulate(x.data, x.zero_point)).movedim(-1, axis))

    def _dynamic_plan(self, layer: Dense, reduce_range: bool, shape: tuple[int, ...], threads: int) -> Kernel:
        accumulate = self.plan(layer, Accumulator, self.device)
        channels, rule = rounding.Channels.of(layer, self.device), self.engine.rounding(layer)

        is_fused = self.engine.input_rounding(layer) == "fused"

        def kernel(x: Tensor) -> Tensor:
            scale, zero_point = rounding.dynamic_qparams(x, reduce_range)
            zero_point = zero_point.nan_to_num()  # -inf in `x` makes it NaN, whose conversion to int32 is undefined
            inverse = scale.reciprocal()
            steps = rounding.fma(x, inverse.double(), zero_point) if is_fused else (x * inverse).round_() + zero_point
            integers = rounding.to_integers(steps, QParams(1, 0))
            values = rounding.to_float(accumulate(integers, zero_point.int()), channels, scale, rule)
            return values if channels.is_linear else values.movedim(-1, 1)

        return kernel

    def _half_plan(self, layer: HalfLinear) -> Kernel:
        weight = from_array(layer.weight, self.device).float()
        bias = None if layer.bias is None else from_array(layer.bias, self.device)
        return lambda x: functional.linear(x, weight, bias)

    def _weight_only_plan(self, layer: Dense) -> Kernel:
        # Torch's grouped convolution misreads a channels-last weight whose axis of size 1 has an unusual stride.
        weight = from_array(layer.weight.dequantize(), self.device).contiguous()
        bias = None if layer.bias is None else from_array(layer.bias, self.device)
        return float_layer(layer, weight, bias)

    # Other operators

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        return QTensor.of(qparams, rounding.quantize(values, qparams, self.engine.input_rounding()))

    def dequantize(self, x: QTensor) -> Tensor:
        return x.dequantize()

    def add(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> Kernel:
        rule = self.engine.rounding()
        return lambda a, b: QTensor.of(target, rounding.add(a, b, target, relu, rule))

    def mul(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> QTensor:
        return QTensor.of(target, rounding.mul(a, b, target, relu))

    def cat(self, tensors: list[QTensor], dim: int, target: QParams, relu: bool) -> Kernel:
        how = target, relu, rounding.is_along_last_channels(tensors, dim), self.engine.input_rounding()
        requantizers = [self.shared_plan(self._cat_plan, x.qparams, *how) for x in tensors]

        def kernel(*tensors: QTensor) -> QTensor:
            parts = [requantize(x).data for requantize, x in zip(requantizers, tensors, strict=True)]
            return QTensor.of(target, torch.cat(parts, dim))

        return kernel

    def _cat_plan(self, source: QParams, target: QParams, relu: bool, *how: Any) -> Kernel:
        if source.dtype == torch.int32 or (source == target and not relu):
            return lambda x: QTensor.of(target, rounding.for_cat(x, target, relu, *how))
        return self.look_up(rounding.for_cat(rounding.every_byte(source), target, relu, *how), target)

    def elementwise(self, function: Kernel, parameters: tuple[Any, ...], source: QParams, target: QParams) -> Kernel:
        """Applies `function(value, *parameters)` to each element. For 8 bits, it uses a table of all 256 results."""
        if source.dtype == torch.int32:
            return lambda x: self.in_float(lambda values: function(values, *parameters), target, x)
        return self.shared_plan(self._table_plan, function, parameters, source, target)

    def _table_plan(self, function: Kernel, parameters: tuple[Any, ...], source: QParams, target: QParams) -> Kernel:
        results = function(rounding.every_byte(source).dequantize(), *parameters)
        return self.look_up(rounding.quantize(results, target), target)

    def look_up(self, table: Tensor, target: QParams) -> Kernel:
        """`table` has 256 results, indexed by the input's bytes. An int8 input is reinterpreted as uint8."""
        table = table.to(self.device)

        def kernel(x: QTensor) -> QTensor:
            # Indexing alone can lose the memory format of a batch of one, which torch's own kernels keep.
            result = torch.empty_like(x.data, dtype=table.dtype)
            return QTensor.of(target, result.copy_(table[x.data.view(torch.uint8).int()]))

        return kernel

    def in_float(self, function: Kernel, target: QParams, *operands: AnyTensor) -> QTensor:
        """Dequantize, apply a float function, and quantize."""
        values = (self.dequantize(x) if isinstance(x, QTensor) else x for x in operands)
        return self.quantize(function(*(x.to(self.precision) for x in values)).float(), target)

    def on_int_repr(self, function: Kernel, x: QTensor) -> QTensor:
        """Apply a float function to `q - zero_point`. Dequantizing first adds error, which changes how ties round."""
        is_wide = x.qparams.dtype == torch.int32
        values = function(x.data.to(torch.float64 if is_wide else self.precision).sub_(x.zero_point))
        return x.with_data(rounding.to_integers(values if is_wide else values.float(), x.qparams, shift=x.zero_point))

    def max_pool(self, x: QTensor, rank: int, *window: Sequence[int] | bool) -> QTensor:
        """`window` is the kernel size, stride, padding, dilation and ceil_mode."""
        pool = MAX_POOLS[rank - 1]
        values = x.data.double() if x.qparams.dtype == torch.int32 else x.data.float()
        if (rank, x.ndim) == (3, 4):  # torch would mistake a channels-last volume for a batch of images, and refuse it
            values = values.contiguous()
        return x.with_data(pool(values, *window).clamp_(min=x.qparams.bounds[0]).to(x.data.dtype))

    def avg_pool(self, x: QTensor, windows: averages.Windows) -> QTensor:
        return x.with_data(averages.avg_pool(x, windows, self.engine.rounding()))

    def adaptive_avg_pool(self, x: QTensor, size: Sequence[int]) -> QTensor:
        return x.with_data(averages.adaptive_avg_pool(x, size, self.engine.rounding()))

    def mean(self, x: QTensor, dims: list[int], keepdim: bool) -> QTensor:
        return x.with_data(averages.mean(x, dims, keepdim, self.engine.rounding()))


def float_layer(layer: Weighted | HalfLinear, weight: Tensor, bias: Tensor | None) -> Kernel:
    """Torch's float convolution or linear layer, with the layer's geometry and these tensors."""
    if not isinstance(layer, Convolution):
        return lambda x: functional.linear(x, weight, bias)
    shape = layer.geometry or Geometry.plain(layer.rank)
    window = (shape.stride, shape.padding, shape.dilation, shape.transposed, shape.output_padding)
    return lambda x: torch.convolution(x, weight, bias, *window, shape.groups)
