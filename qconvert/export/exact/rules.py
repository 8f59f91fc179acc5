"""The pass that gives each quantized operator its engine's rounding. The target's own passes lower what it leaves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.backends import Backend, rounding
from qconvert.backends.averages import pool_input, with_height_of_one
from qconvert.backends.exact import ACTIVATIONS
from qconvert.backends.torchao_dynamic import TorchaoChannels, channels_of, quantize_rows
from qconvert.backends.torchao_dynamic import rescaled as rescaled_as_torchao
from qconvert.engines import pooling
from qconvert.engines.base import Dense
from qconvert.engines.pooling import AveragingRule, PoolInput
from qconvert.export.exact import averages, formulas, in_float64, layers
from qconvert.export.exact.layers import CPU, Product
from qconvert.export.exact.layouts import operands_as_held
from qconvert.export.passes import embeddings, lower
from qconvert.export.passes.rewrite import FLOATS, Rewriter, rewritten
from qconvert.export.passes.to_qdq import FLOAT_OPS, with_fused_relu
from qconvert.ir import Graph, Node, Value
from qconvert.model import FloatInputLinear, HalfLinear
from qconvert.runtime.registry import OUTPUT_ARGUMENTS
from qconvert.tensors import QParams, QTensor, is_channels_last, qparams_of

Steps = Tensor | tuple[Tensor, int]  # with what to add once they are rounded. Steps alone include their zero point.


def to_integers(steps: Tensor, shift: int, dtype: torch.dtype) -> Tensor:
    whole = steps.round().double() if dtype == torch.int32 else steps.round()
    return (whole + shift if shift else whole).clamp(*map(float, QParams(1, 0, dtype).bounds)).to(dtype)


class IntegerPrimitives(NamedTuple):
    """What a target does in operators of its own. The defaults are core ATen's."""

    to_integers: Callable[[Tensor, int, torch.dtype], Tensor] = to_integers  # rounds to even, adds a shift, and clamps
    product: Callable[[Dense, int], Product] = layers.product_in_floats  # also takes the input's highest integer


class _Table(NamedTuple):
    table: Tensor


class EngineRounding:
    """The rules for one captured graph. A rule's arguments are a `Rewriter` and then those of its node."""

    def __init__(self, graph: Graph, backend: Backend, inputs: list[Tensor], primitives: IntegerPrimitives) -> None:
        self._backend, self._engine, self._primitives = backend, backend.engine, primitives
        self._operands = operands_as_held(graph, backend, inputs)
        self._rules: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(FLOAT_OPS, self._in_float64),
            **dict.fromkeys(("conv", "linear", "conv_to_float", "linear_to_float"), self._static),
            **dict.fromkeys(("conv_dynamic", "linear_dynamic"), self._dynamic),
            **dict.fromkeys(("cat", "unequal_cat"), self._cat),
            "linear_torchao_dynamic": self._torchao_dynamic,
            "rnn_layer": partial(self._rnn_layer, "rnn_layer"),
            "packed_rnn_layer": partial(self._rnn_layer, "packed_rnn_layer"),
            "fake_quantize_dynamic": lambda emit, *args: emit.call(formulas.fake_quantize_dynamic, *args),
            "quantize": lambda emit, x, *_: self._quantized(emit, x),
            "dequantize": lambda emit, x: emit.call(lambda x: lower.dequantize(x).contiguous(), x),
            "look_up": partial(embeddings.look_up, fma=formulas.fma),
            "activation": self._activation,
            "add": self._add,
            "mul": lambda emit, a, b, *_: self._rounded(emit, _with_zero_point(formulas.mul), a, b, _target(emit)),
            "max_pool": partial(self._in_float64, dtype=torch.float32),  # which is exact too, since it only compares
            "avg_pool": self._avg_pool,
            "adaptive_avg_pool": self._adaptive_avg_pool,
            "mean": self._mean,
        }

    def applied(self, graph: Graph) -> Graph:
        """`graph` is the captured one after `settle_layers`."""
        return rewritten(graph, self._rules)

    def keeps_bits(self, node: Node) -> bool:
        """Whether the node has a rule, and all of that rule's arithmetic is the same in every runtime."""
        if node.op in ("embedding", "embedding_fused"):  # the model's own `addcmul` is fused only on these CPUs
            return torch.backends.cpu.get_cpu_capability().startswith("AVX")
        is_float = node.op.endswith("rnn_layer") or isinstance(node.args.get("layer"), HalfLinear)
        is_summed_in_floats = (dims := _dims_of_mean(node)) is not None and not self._mean_rule(node, dims)
        return node.op in self._rules and not (is_float or is_summed_in_floats)

    def _rounded(self, emit: Rewriter, steps: Callable[..., Steps], *args: Any) -> Value:
        """Adds `steps(*args)`, rounded to the result of the node that is being replaced."""
        target = _target(emit)

        def function(*args: Any) -> QTensor:
            found = steps(*args)
            values, shift = found if isinstance(found, tuple) else (found, 0)
            return QTensor.of(target, self._primitives.to_integers(values, shift, target.dtype))

        return with_fused_relu(emit, emit.call(function, *args))

    def _quantized(self, emit: Rewriter, x: Value) -> Value:
        return self._rounded(emit, formulas.quantized, x, _target(emit), self._engine.input_rounding())

    # Layers

    def _static(self, emit: Rewriter, x: Value, layer: Dense, *output_qparams: Any) -> Value:
        source, rule = qparams_of(x.type), self._engine.rounding(layer)
        product = emit.constants(self._primitives.product, layer, 255)
        sums = emit.call(lambda x, product: layers.sums_of(x.data, x.zero_point, product), x, product, result=FLOATS)
        if not output_qparams:
            vectors = emit.constants(layers.rescaling, layer, rule)
            return emit.call(lambda *args: layers.rescaled(*args).contiguous(), sums, source.scale, vectors)
        vectors = emit.constants(layers.requantization, layer, source, _target(emit), rule)
        return self._rounded(emit, partial(layers.requantized, target=_target(emit)), sums, vectors)

    def _dynamic(self, emit: Rewriter, x: Value, layer: Dense | HalfLinear, reduce_range: bool) -> Value | None:
        if isinstance(layer, HalfLinear):
            return None
        constants = self._dynamic_constants(emit, layer)
        return emit.call(layers.dynamic, self._primitives.to_integers, x, constants, reduce_range)

    def _rnn_layer(self, name: str, emit: Rewriter, *args: Any) -> Any:
        if isinstance(emit.node.args["hidden_layer"], HalfLinear):
            return None
        dynamic = partial(layers.dynamic, self._primitives.to_integers)
        return lower.LAYER_RULES[name](lower.Primitives(matrix=self._dynamic_constants, dynamic_linear=dynamic), emit)

    def _dynamic_constants(self, emit: Rewriter, layer: Any) -> Any:
        product = emit.constants(self._primitives.product, layer, 127 if emit.node.args["reduce_range"] else 255)
        vectors = emit.constants(layers.rescaling, layer, self._engine.rounding(layer))
        return product, vectors, self._engine.input_rounding(layer)

    def _torchao_dynamic(self, emit: Rewriter, x: Value, layer: FloatInputLinear) -> Value:
        def linear(x: Tensor, product: Product, channels: TorchaoChannels) -> Tensor:
            assert layer.quantizer is not None
            rows = quantize_rows(x, layer.quantizer)
            sums = layers.sums_of(self._primitives.to_integers(rows.integers, 128, torch.uint8), 128, product)
            return rescaled_as_torchao(sums.float(), rows, channels)

        product = emit.constants(self._primitives.product, layer, 255)
        return emit.call(linear, x, product, emit.constants(channels_of, layer, CPU))

    # Elementwise operators

    def _activation(self, emit: Rewriter, x: Value, scale: float, zero_point: int, name: str, parameters: Any) -> Value:
        if x.type.dtype == "qint32":
            return self._in_float64(emit)
        kernel = self._backend.elementwise(ACTIVATIONS[name], tuple(parameters), qparams_of(x.type), _target(emit))
        return _looked_up(emit, x, lambda every: kernel(every).data)

    def _cat(self, emit: Rewriter, tensors: list[Value], dim: int, scale: float, zero_point: int, relu: bool) -> Value:
        target, is_last = _target(emit), rounding.is_along_last_channels(self._operands[emit.node.result], dim)

        def requantized(x: QTensor) -> Tensor:
            if x.qparams == target:
                return x.data
            values = formulas.vector_dequantized(x) if is_last else lower.dequantize(x)
            steps = formulas.quantized(values, target, "after" if is_last else self._engine.input_rounding())
            return self._primitives.to_integers(*steps, target.dtype)

        joined = emit.call(lambda parts: QTensor.of(target, torch.cat(list(map(requantized, parts)), dim)), tensors)
        return with_fused_relu(emit, joined)

    def _add(self, emit: Rewriter, a: Value, b: Value, *_: Any) -> Value:
        target, shapes = _target(emit), (a.type.shape, b.type.shape)
        fixed = rounding.fixed_point(qparams_of(a.type), qparams_of(b.type), target, self._engine.rounding())
        fixed = fixed if len(shapes[0]) == len(shapes[1]) else None
        add: Any = formulas.add_if_not_broadcast if fixed and shapes[0] != shapes[1] else formulas.add
        return self._rounded(emit, _with_zero_point(add), a, b, target, fixed)

    def _in_float64(self, emit: Rewriter, *_: Any, dtype: torch.dtype = torch.float64) -> Value:
        """As `Operator.through_float`."""
        node, function = emit.node, in_float64.FUNCTIONS[emit.node.op]
        operands = [value for name, value in node.args.items() if name not in OUTPUT_ARGUMENTS]

        def on_integers(x: QTensor, *others: Any) -> Steps:
            values = function(formulas.centered(x, dtype), *others)
            return values if x.data.dtype == torch.int32 else values.float(), x.zero_point

        def on_values(*args: Any) -> Tensor:
            floats = (lower.dequantize(x) if isinstance(x, QTensor) else x for x in args)
            return function(*(x.to(dtype) if isinstance(x, Tensor) else x for x in floats))

        if "scale" not in node.args:
            return self._rounded(emit, on_integers, *operands)
        return self._quantized(emit, emit.call(on_values, *operands, result=FLOATS))

    # Averages

    def _avg_pool(self, emit: Rewriter, x: Value, kernel: list[int], *window: Any) -> Value:
        held = self._pool_input(emit.node, len(kernel))
        rule = pooling.avg_pool_rule(held, max(len(kernel), 2), emit.node.args["ceil_mode"])
        return self._rounded(emit, averages.avg_pool, rule, x, kernel, *window)

    def _adaptive_avg_pool(self, emit: Rewriter, x: Value, size: list[Any]) -> Value:
        if dims := _dims_of_mean(emit.node):
            return self._mean(emit, x, dims, True)
        held, ones = self._pool_input(emit.node, len(size)), [1] * max(len(size), 2)
        rules = (pooling.adaptive_rule(each, ones) for each in (held, held._replace(is_on_qnnpack=False)))
        return self._rounded(emit, averages.adaptive_avg_pool, *rules, x, size)

    def _mean(self, emit: Rewriter, x: Value, dims: list[int], keepdim: bool) -> Value:
        if rule := self._mean_rule(emit.node, dims):
            return self._rounded(emit, averages.mean, rule, x, dims, keepdim)
        is_last = is_channels_last(self._operands[emit.node.result][0].data)

        def in_floats(x: QTensor) -> Steps:
            """The memory format sets the order in which torch adds them."""
            values = lower.dequantize(x)
            values = values.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else values.contiguous()
            return formulas.quantized(values.mean(dims, keepdim), x.qparams, "fused")

        return self._rounded(emit, in_floats, x)

    def _mean_rule(self, node: Node, dims: list[int]) -> AveragingRule | None:
        return pooling.mean_rule(self._pool_input(node), dims)

    def _pool_input(self, node: Node, rank: int | None = None) -> PoolInput:
        x = self._operands[node.result][0]
        return pool_input(with_height_of_one(x) if rank == 1 else x, self._engine.rounding())


def _target(emit: Rewriter) -> QParams:
    return qparams_of(emit.node.result.type)


def _dims_of_mean(node: Node) -> list[int] | None:
    """Torch pools a whole volume with `mean` too."""
    if node.op == "adaptive_avg_pool" and node.args["size"] == [1, 1, 1]:
        return [-1, -2, -3]
    return node.args["dims"] if node.op == "mean" else None


def _with_zero_point(formula: Callable[..., Tensor]) -> Callable[..., Steps]:
    """For a formula of two operands and the result's qparams, whose zero point is added after the rounding."""
    return lambda a, b, target, *rest: (formula(a, b, target, *rest), target.zero_point)


def _looked_up(emit: Rewriter, x: Value, kernel: Callable[[QTensor], Tensor]) -> Value:
    """Replaces an elementwise kernel with the table of its 256 results."""
    source, target = qparams_of(x.type), _target(emit)
    every = QTensor.of(source, (torch.arange(256) + source.bounds[0]).to(source.dtype))
    constants = emit.constants(lambda: _Table(kernel(every)))
    return emit.call(lambda x, table: QTensor.of(target, formulas.looked_up(x, table)), x, constants.table)
