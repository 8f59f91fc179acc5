"""Runs single operators. Cases without a kernel (qint32, empty tensors, bad arguments) fall back to `exact`."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from qconvert.backends import averages, rounding
from qconvert.backends.averages import Windows
from qconvert.backends.embedding_tables import Bags, Table
from qconvert.backends.exact import Backend, Kernel
from qconvert.backends.fused import relu_bounds
from qconvert.backends.triton import bags, dynamic, elementwise, formulas, pooling, strides
from qconvert.backends.triton.cuda_graphs import GraphPool, Run
from qconvert.backends.triton.layers import PADDING_BYTES, LayerInput, PackedLayer
from qconvert.backends.triton.windows import Axis
from qconvert.engines import Engine
from qconvert.engines.base import Dense
from qconvert.engines.pooling import MOST_SUMMED, adaptive_rule, avg_pool_rule, mean_rule
from qconvert.errors import Unsupported, summary
from qconvert.ir import Graph
from qconvert.model import HalfLinear
from qconvert.model.static_calls import Weighted
from qconvert.tensors import PLAIN_TYPES, AnyTensor, QParams, QTensor, data_of
from qconvert.torch_compat import is_recording, suggests_channels_last

BYTES = (torch.uint8, torch.int8)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class TritonOperators(Backend):
    """The Triton backend for single operators. Its subclass `fusion.Triton` also fuses graphs."""

    name = "triton"

    def __init__(self, engine: Engine, device: torch.device) -> None:
        super().__init__(engine, device)
        self._graphs = None
        if device.type == "cuda":
            try:
                triton.runtime.driver.active.get_current_target()  # which builds Triton's own C helpers
            except Exception as error:
                raise Unsupported(f"Triton cannot start ({summary(error)})", "Use the backend exact.") from error
            self._graphs = GraphPool(device)

    def replaying(self, graph: Graph, run: Run) -> Run:
        return self._graphs.replaying(graph, run) if self._graphs else run

    def takes(self, *tensors: AnyTensor, dtypes: Sequence[torch.dtype] = BYTES) -> bool:
        """Whether a kernel can run on these tensors. None may under a tracer, which would not see the kernel."""
        return not is_recording() and all(
            type(x) in PLAIN_TYPES and x.device == self.device and x.dtype in dtypes and x.numel() and not x.is_neg()
            for x in map(data_of, tensors)
        )

    # Layers

    def packed(self, layer: Weighted, rank: int) -> tuple[PackedLayer, Dense]:
        dense = self.dense(layer, rank)
        return self.plan(dense, PackedLayer, self.device), dense

    def static_input(self, packed: PackedLayer, x: Tensor, zero_point: int) -> LayerInput:
        """`x` is quint8, held as uint8 or as int8."""
        padding = self.shared_plan(self._padding, zero_point, x.dtype) if packed.window else None
        return LayerInput(packed.with_channels_on_last_axis(x), padding, zero_point)

    def _padding(self, zero_point: int, dtype: torch.dtype) -> Tensor:
        # Filled on the host, so that it is ready for every stream.
        held = zero_point - 128 * (dtype == torch.int8)
        return torch.full((PADDING_BYTES,), held, dtype=dtype, device="cpu").to(self.device)

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        dense = self.dense(layer, x.ndim - 2)
        return self.plan(dense, self._static_kernel, self.packed(layer, x.ndim - 2)[0], x.qparams, target, relu)

    def _static_kernel(
        self, layer: Dense, packed: PackedLayer, source: QParams, target: QParams | None, relu: bool
    ) -> Kernel:
        rule = self.engine.rounding(layer)
        if target:
            finish = packed.requantizing(source, target, relu_bounds(target, relu), rule)
        else:
            finish = packed.to_float(source.scale, rule)

        def kernel(x: QTensor) -> AnyTensor:
            if not (self.takes(x) and (shape := packed.result_shape(x.shape))):
                return Backend.weighted(self, layer, x, target, relu)(x)
            result = packed.empty_result(shape, x.data, torch.uint8 if target else torch.float32)
            packed.run(self.static_input(packed, x.data, source.zero_point), finish, result)
            return QTensor.of(target, result) if target else result

        return kernel

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        if isinstance(layer, HalfLinear):
            return super().dynamic(layer, x, reduce_range)
        packed, dense = self.packed(layer, x.ndim - 2)
        return self.plan(dense, self._dynamic_kernel, packed, self.reduces(reduce_range))

    def _dynamic_kernel(self, layer: Dense, packed: PackedLayer, reduce_range: bool) -> Kernel:
        finish = packed.to_float(1.0, self.engine.rounding(layer))

        def kernel(x: Tensor) -> Tensor:
            if not (self.takes(x, dtypes=FLOATS) and (shape := packed.result_shape(x.shape))):
                return Backend.dynamic(self, layer, x, reduce_range)(x)
            values = packed.with_channels_on_last_axis(x).contiguous()
            qparams = dynamic.choose_qparams(values, reduce_range)
            padding = (qparams[1] - 128).to(torch.int8).repeat(PADDING_BYTES) if packed.window else None
            integers = elementwise.quantize_dynamic(values, qparams, self.engine.input_rounding(layer))
            return packed.run(
                LayerInput(integers, padding, 0, qparams), finish, packed.empty_result(shape, x, torch.float32)
            )

        return kernel

    def sum_bags(self, table: Table, given: Bags) -> Tensor:
        has_rows = self.takes(table.values, table.qparams) and table.values.stride()[1:] == (1,)
        has_weights = given.weights is None or self.takes(given.weights, dtypes=[torch.float32])
        if has_rows and has_weights and given.bag_count and self.takes(*given[:2], dtypes=[torch.int64]):
            return bags.sum_bags(table, given)
        return super().sum_bags(table, given)

    # Elementwise operators

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        if qparams.dtype in BYTES and self.takes(values, dtypes=FLOATS):
            return QTensor.of(qparams, elementwise.quantize(values, qparams, self.engine.input_rounding()))
        return super().quantize(values, qparams)

    def dequantize(self, x: QTensor) -> Tensor:
        return elementwise.dequantize(x.data, x.qparams) if x.axis is None and self.takes(x) else x.dequantize()

    def add(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> Kernel:
        exact, bounds, rule = super().add(a, b, target, relu), relu_bounds(target, relu), self.engine.rounding()

        def kernel(a: QTensor, b: QTensor) -> QTensor:
            if not self.takes(a, b):
                return exact(a, b)
            how = formulas.addition(a.qparams, b.qparams, target, bounds, rule, broadcasts=a.shape != b.shape)
            return QTensor.of(target, elementwise.binary(a.data, b.data, *how))

        return kernel

    def mul(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> QTensor:
        if not self.takes(a, b):
            return super().mul(a, b, target, relu)
        how = formulas.multiplication(a.qparams, b.qparams, target, relu_bounds(target, relu))
        return QTensor.of(target, elementwise.binary(a.data, b.data, *how))

    def look_up(self, table: Tensor, target: QParams) -> Kernel:
        table = table.to(self.device)
        exact = super().look_up(table, target)
        return lambda x: QTensor.of(target, elementwise.look_up(x.data, table)) if self.takes(x) else exact(x)

    def cat(self, tensors: list[QTensor], dim: int, target: QParams, relu: bool) -> Kernel:
        rank, how = tensors[0].ndim, (target, relu, rounding.is_along_last_channels(tensors, dim))
        other_sizes = {(x.ndim, *x.shape[: dim % rank], *x.shape[dim % rank + 1 :]) for x in tensors}
        is_valid = -rank <= dim < rank and len(other_sizes) == 1 and target.dtype in BYTES
        tables = [self.shared_plan(self._cat_table, x.qparams, *how) for x in tensors] if is_valid else []

        def kernel(*parts: QTensor) -> QTensor:
            if not (is_valid and self.takes(*parts)):
                return Backend.cat(self, list(parts), dim, target, relu)(*parts)
            return QTensor.of(target, elementwise.cat([x.data for x in parts], tables, dim % rank))

        return kernel

    def _cat_table(self, source: QParams, target: QParams, relu: bool, along_last_channels: bool) -> Tensor:
        how = target, relu, along_last_channels, self.engine.input_rounding()
        return rounding.for_cat(rounding.every_byte(source), *how).to(self.device)

    # Pooling

    def max_pool(self, x: QTensor, rank: int, *window: Any) -> QTensor:
        axes = pooling.sliding_axes(x.shape[-rank:], *window)
        if not (axes and self._pools(x, axes)):
            return super().max_pool(x, rank, *window)
        return _like_torch(x, pooling.max_pool(_batch(x, rank), axes))

    def avg_pool(self, x: QTensor, windows: Windows) -> QTensor:
        if (rank := len(windows.kernel)) == 1:
            return _without_height(self.avg_pool(averages.with_height_of_one(x), windows.with_height_of_one()))
        axes = pooling.sliding_axes(x.shape[-rank:], *windows[:3], [1] * rank, windows.ceil_mode)
        if not (axes and self._pools(x, axes) and (windows.divisor is None or windows.divisor > 0)):
            return super().avg_pool(x, windows)
        rule = avg_pool_rule(averages.pool_input(x, self.engine.rounding()), rank, windows.ceil_mode)
        result = pooling.average(_batch(x, rank), axes, x.qparams, rule, windows)
        return _like_torch(x, result, may_be_channels_last=rank == 2)

    def adaptive_avg_pool(self, x: QTensor, size: Sequence[int]) -> QTensor:
        if (rank := len(size)) == 1:
            return _without_height(self.adaptive_avg_pool(averages.with_height_of_one(x), [1, *size]))
        if list(size) == [1, 1, 1]:
            return self.mean(x, [-1, -2, -3], True)
        axes = pooling.adaptive_axes(x.shape[-rank:], size) if min(size) > 0 and x.ndim > rank else None
        if not (axes and self._pools(x, axes)):
            return super().adaptive_avg_pool(x, size)
        rule = adaptive_rule(averages.pool_input(x, self.engine.rounding()), size)
        result = pooling.average(_batch(x, rank), axes, x.qparams, rule, None)
        return _like_torch(x, result, may_be_channels_last=rank == 2 and max(size) > 1 and x.shape[1] > 1)

    def mean(self, x: QTensor, dims: list[int], keepdim: bool) -> QTensor:
        rule, kept = mean_rule(averages.pool_input(x, self.engine.rounding()), dims), x.shape[: x.ndim - len(dims)]
        is_valid = rule and dims and all(-x.ndim <= dim < x.ndim for dim in dims) and self.takes(x)
        if not (rule and is_valid and x.data.numel() // kept.numel() <= MOST_SUMMED):
            return super().mean(x, dims, keepdim)
        rows = x.data.reshape(kept.numel(), 1, -1) if x.data.is_contiguous() else x.data
        axes = pooling.adaptive_axes(rows.shape[2:], [1] * (rows.ndim - 2))
        means = pooling.average(rows, axes, x.qparams, rule, None).flatten()
        return x.with_data(means.view((*kept, *[1] * len(dims) * keepdim)))

    def _pools(self, x: QTensor, axes: list[Axis]) -> bool:
        return x.ndim - len(axes) in (1, 2) and pooling.fits(axes) and self.takes(x)


def _batch(x: QTensor, rank: int) -> Tensor:
    return x.data if x.ndim == rank + 2 else x.data[None]


def _like_torch(x: QTensor, pooled: Tensor, may_be_channels_last: bool = True) -> QTensor:
    """Gives the channels-last batch `pooled` the rank and strides that torch's pooling of `x` would have."""
    is_batch = pooled.ndim == x.ndim
    pooled = pooled if is_batch else pooled[0]
    is_last = is_batch and may_be_channels_last and suggests_channels_last(x.data)
    return x.with_data(strides.in_format(pooled, is_last))


def _without_height(x: QTensor) -> QTensor:
    return x.with_data(x.data.squeeze(-2))
