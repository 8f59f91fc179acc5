"""Runs single operators, each as a native program of its own. Operators without a kernel fall back to `exact`."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qconvert.backends.embedding_tables import Bags, Table
from qconvert.backends.exact import Backend, Kernel
from qconvert.backends.native import programs, sequences
from qconvert.backends.native.calls import (
    Compiled,
    NativeCall,
    declare_input,
    guard_layout,
    has_usual_strides,
)
from qconvert.backends.native.programs import elementwise, movement, pooling, weighted
from qconvert.backends.native.programs.values import aligned, channels_last, memory_order, supported
from qconvert.backends.native.programs.weights import keep_only_packed, packed
from qconvert.engines import Engine
from qconvert.engines.base import Dense
from qconvert.ir import TensorType
from qconvert.model import Convolution, Embedding, FloatInputLinear, HalfLinear, Layer, Linear
from qconvert.model.static_calls import Weighted
from qconvert.tensors import AnyTensor, QParams, QTensor, type_of

Build = Callable[..., programs.View]
# Takes the inputs' types, and returns the memory order of `exact`'s result. Raises NoKernel if that is not certain.
Order = Callable[..., Sequence[int]]


class NativeOperators(Backend):
    """The native backend for single operators. Its subclass `subgraphs.Native` also compiles graphs."""

    name = "native"

    def __init__(self, engine: Engine, device: torch.device) -> None:
        super().__init__(engine, device)
        self.isa = programs.choose_isa()
        self._tables: WeakKeyDictionary[Table, programs.bags.TableInMemory | None] = WeakKeyDictionary()

    def prepare(self, layer: Layer) -> None:
        if isinstance(layer, Embedding):  # a row then spans fewer cache lines, and NumPy asks for huge pages
            layer.weight = replace(layer.weight, values=aligned(layer.weight.values))
        if isinstance(layer, Embedding | HalfLinear | FloatInputLinear):
            return super().prepare(layer)
        rank = layer.rank if isinstance(layer, Convolution) else 0
        with suppress(programs.NoKernel):
            keep_only_packed(self.dense(layer, rank), self.isa)
            packed(self.dense_layer(layer, rank), self.isa)

    def dense_layer(self, layer: Weighted, rank: int) -> Dense:
        """Returns the layer object that `plan` hands to kernels, so that all of them share its packed weights."""
        return self.plan(self._for_kernels(layer, rank), _itself)

    def _for_kernels(self, layer: Weighted, rank: int) -> Dense:
        """Like `dense`, but leaves a 1-d convolution in torch's packed 2-d form, which the kernels take too."""
        return layer if rank == 1 and weighted.has_height_of_one(layer) else self.dense(layer, rank)  # type: ignore[return-value]

    def weighted(self, layer: Weighted, x: QTensor, target: QParams | None, relu: bool) -> Kernel:
        return self.plan(self._for_kernels(layer, x.ndim - 2), self._static_kernel, x.ndim - 2, x.qparams, target, relu)

    def _static_kernel(self, layer: Dense, rank: int, source: QParams, target: QParams | None, relu: bool) -> Kernel:
        build = partial(weighted.static, **_output_arguments(target, relu)) if target else weighted.static_to_float
        build = partial(build, layer=layer, rounding=self.engine.rounding(layer))
        return self._layer_kernel(
            layer, build, lambda: self._static_plan(self.dense(layer, rank), source, target, relu, (), 1)
        )

    def dynamic(self, layer: Weighted | HalfLinear, x: Tensor, reduce_range: bool) -> Kernel:
        if isinstance(layer, HalfLinear):
            return super().dynamic(layer, x, reduce_range)
        return self.plan(
            self._for_kernels(layer, x.ndim - 2), self._dynamic_kernel, x.ndim - 2, self.reduces(reduce_range)
        )

    def dynamic_at_once(self, layer: Weighted, x: Tensor, reduce_range: bool) -> Tensor | None:
        results = self.dynamic_call(layer, x.ndim, reduce_range)(x)
        return results[0] if results else None

    def dynamic_call(self, layer: Weighted, axes: int, reduce_range: bool) -> NativeCall:
        """The programs that `dynamic` has built for inputs with so many axes."""
        return self.plan(layer, self._dynamic_kernel, axes - 2, self.reduces(reduce_range)).call

    def _dynamic_kernel(self, layer: Dense, rank: int, reduce_range: bool) -> Kernel:
        build = partial(weighted.dynamic, layer=layer, rounding=self.engine.rounding(layer), reduce_range=reduce_range)
        build = partial(build, zero_point=self.engine.input_rounding(layer))
        return self._layer_kernel(
            layer, build, lambda: self._dynamic_plan(self.dense(layer, rank), reduce_range, (), 1)
        )

    def _layer_kernel(self, layer: Dense, build: Build, make_exact: Callable[[], Kernel]) -> Kernel:
        return _Kernel(self.isa, build, partial(_layer_order, layer), make_exact, depends_on_layout=False)

    def time_steps(self, layer: Linear | HalfLinear, reduce_range: bool, *args: Any) -> Any:
        if isinstance(layer, HalfLinear):
            return None
        product = self.plan(layer, sequences.hidden_product, self.isa, self.engine, self.reduces(reduce_range))
        return sequences.time_steps(product, *args)

    def sum_bags(self, table: Table, bags: Bags) -> Tensor:
        found = self._tables.get(table) or self._tables.setdefault(table, sequences.native_table(table))
        sums = sequences.sum_bags(self.isa, found, bags) if found else None
        return super().sum_bags(table, bags) if sums is None else sums

    def quantize(self, values: Tensor, qparams: QParams) -> QTensor:
        return self.shared_plan(self._quantize_plan, qparams)(values)

    def _quantize_plan(self, qparams: QParams) -> Kernel:
        exact = partial(super().quantize, qparams=qparams)
        if qparams.dtype != torch.uint8:
            return exact
        build = partial(
            elementwise.quantize, qparams=programs.ByteQParams(*qparams[:2]), zero_point=self.engine.input_rounding()
        )
        return self._kernel(build, _elementwise_order, lambda: exact)

    def dequantize(self, x: QTensor) -> Tensor:
        return self.shared_plan(self._dequantize_plan, x.qparams)(x) if x.axis is None else x.dequantize()

    def _dequantize_plan(self, source: Hashable) -> Kernel:
        return self._kernel(elementwise.dequantize, _elementwise_order, lambda: QTensor.dequantize)

    def add(self, a: QTensor, b: QTensor, target: QParams, relu: bool) -> Kernel:
        return self.shared_plan(self._add_plan, a.qparams, b.qparams, target, relu)

    def _add_plan(self, a: Hashable, b: Hashable, target: QParams, relu: bool) -> Kernel:
        build = partial(elementwise.add, rounding=self.engine.rounding(), **_output_arguments(target, relu))
        return self._kernel(build, _elementwise_order, lambda: lambda a, b: Backend.add(self, a, b, target, relu)(a, b))

    def look_up(self, table: Tensor, target: QParams) -> Kernel:
        build = partial(elementwise.look_up, table=table.numpy(), qparams=programs.ByteQParams(*target[:2]))
        return self._kernel(build, _elementwise_order, partial(super().look_up, table, target))

    def max_pool(self, x: QTensor, rank: int, *window: Any) -> QTensor:
        hashable = (tuple(part) if isinstance(part, list) else part for part in window)
        return self.shared_plan(self._max_pool_plan, x.qparams, rank, *hashable)(x)

    def _max_pool_plan(self, source: Hashable, rank: int, *window: Any) -> Kernel:
        def build(builder: programs.Builder, x: programs.View) -> programs.View:
            return pooling.max_pool(builder, x, *window)

        return self._kernel(build, _image_order, lambda: lambda x: Backend.max_pool(self, x, rank, *window))

    def _kernel(self, build: Build, order: Order, make_exact: Callable[[], Kernel]) -> Kernel:
        return _Kernel(self.isa, build, order, make_exact, depends_on_layout=True)


class _Kernel:
    """Builds a new program when none takes the inputs. The kernel of `exact` is made only if it is needed."""

    def __init__(
        self, isa: programs.Isa, build: Build, order: Order, make_exact: Callable[[], Kernel], depends_on_layout: bool
    ) -> None:
        """`depends_on_layout` says whether the result's `order` depends on the strides of the inputs."""
        self._isa, self._build, self._order, self._depends_on_layout = isa, build, order, depends_on_layout
        self._exact, self.call = lru_cache(1)(make_exact), NativeCall()

    def __call__(self, *tensors: AnyTensor) -> AnyTensor:
        if (results := self.call(*tensors)) is None and self.call.takes(*tensors):
            types = tuple(map(type_of, tensors))
            self.call.add_program(types, partial(self._compile, types))
            results = self.call(*tensors)
        return results[0] if results else self._exact()(*tensors)

    def _compile(self, types: Sequence[TensorType]) -> Compiled:
        builder, order = programs.Builder(self._isa), tuple(self._order(*types))
        layouts = [builder.layout(each.shape, each.strides) for each in types]
        if self._depends_on_layout:
            guard_layout(*layouts[0])
            supported(all(layout == layouts[0] for layout in layouts), "the inputs differ")
        inputs = [declare_input(builder, each, *layout) for each, layout in zip(types, layouts, strict=True)]
        return Compiled.of(builder, types, [movement.output(builder, self._build(builder, *inputs), order)])


def _itself(layer: Dense) -> Dense:
    return layer


def _output_arguments(target: QParams, relu: bool) -> dict[str, Any]:
    """The `qparams` and `bounds` with which an operator of `programs` describes its result."""
    return {"qparams": programs.ByteQParams(*target[:2]), "bounds": (target.zero_point * relu, 255)}


def _layer_order(layer: Dense, x: TensorType) -> Sequence[int]:
    return channels_last(len(x.shape)) if isinstance(layer, Convolution) else range(len(x.shape))


def _elementwise_order(x: TensorType, *others: TensorType) -> Sequence[int]:
    are_alike = all((other.shape, other.strides) == (x.shape, x.strides) for other in others)
    supported(are_alike and has_usual_strides(x), "torch's strides for the result are not certain")
    return memory_order(x.shape, x.strides)


def _image_order(x: TensorType) -> Sequence[int]:
    order, axes = _elementwise_order(x), len(x.shape)
    supported(order == tuple(range(axes)) or (axes > 3 and order == channels_last(axes)), "it is in neither format")
    return order
