"""The modules that replace the user's float modules. They behave as those that torch's `convert` makes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import Unsupported
from qconvert.frontends.eager.scope import CURRENT
from qconvert.frontends.eager.stand_ins import LayerTensor
from qconvert.frontends.eager.tensor_subclass import apply
from qconvert.model import Convolution, Embedding, HalfLinear, Linear
from qconvert.model.rescaling import RESCALED, RESCALED_BY_CLASS
from qconvert.runtime.operators.conversion import quantize
from qconvert.tensors import QTensor, to_runtime

Output = tuple[float, int]  # a result's scale and zero point
UNIT_OUTPUT = (1.0, 0)  # the default, which a dynamic layer saves but never uses
LOWEST_ZERO_POINTS = (0, -64, -128)  # of a range that starts at 0, as that of a layer with a fused ReLU does
KEEP_THE_SCALES = "Give the quantized model as TorchScript, or saved whole with torch.save(model)."


class QuantizedModule(nn.Module):
    """Keeps the plain attributes of `original`, such as `in_features`, since a `forward` may read them."""

    def __init__(self, original: nn.Module, name: str, output: Output | None = None) -> None:
        super().__init__()
        for key, value in vars(original).items():
            is_plain = isinstance(value, int | float | str | tuple | None)
            if is_plain and not key.startswith("_") and not hasattr(type(self), key):
                vars(self)[key] = value
        self.saved_name, self.original_name, self.has_output = name, type(original).__name__, bool(output)
        if output:
            self.scale, self.zero_point = output

    def extra_repr(self) -> str:
        return self.original_name + (f", scale={self.scale}, zero_point={self.zero_point}" if self.has_output else "")

    @property
    def output(self) -> Output | None:
        return (self.scale, self.zero_point) if self.has_output else None


def is_static(module: nn.Module) -> bool:
    """Whether the module has a calibrated output scale and zero point."""
    return isinstance(module, QuantizedModule) and module.output not in (None, UNIT_OUTPUT)


def is_quantized(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_quantized


def dequantized(operator: str, x: Any) -> Any:
    """The input for an operator that takes floats."""
    return apply(lambda ops, x: ops.as_floats(operator, x), x) if is_quantized(x) else x


def dequantize_inputs(module: nn.Module, args: Any) -> Any:
    """A pre-hook for a float module that looks at its input's dtype before it calls any operator."""
    if any(map(is_quantized, args)):
        return tuple(dequantized(type(module).__name__, x) for x in args)
    return None


class Quantize(QuantizedModule):
    integers = torch.uint8

    def forward(self, x: Tensor) -> Tensor:
        return apply(quantize, dequantized("quantize_per_tensor", x), self.scale, self.zero_point, self.integers)


class Dequantize(QuantizedModule):
    def forward(self, x: Any) -> Any:
        return x.dequantize() if is_quantized(x) else x


class Packed(QuantizedModule):
    """A module with a packed weight. Its `weight` and `bias` are float tensors, and can be called as in torch."""

    layer: Any

    @property
    def weight(self) -> Tensor:
        return self.layer_tensor("weight")

    @property
    def bias(self) -> Tensor | None:
        if isinstance(self.layer, Embedding):
            raise AttributeError("bias")
        return self.layer_tensor("bias")

    # These are public so that they run within a call of the model, whoever calls them.

    def layer_tensor(self, part: str) -> Tensor:
        backend = scope.ops.backend if (scope := CURRENT.get()) else None
        return LayerTensor(self.layer, part, backend, partial(self.saved_tensor, part))

    def saved_tensor(self, part: str) -> Any:
        return apply(lambda ops: to_runtime(getattr(self.layer, part), ops.backend.device))


class Weighted(Packed):
    """A convolution or a linear layer. Static and dynamic layers save the same keys, so the saved scale decides."""

    operator: str
    fused = ""  # the operator's suffix, such as `_relu` in `linear_relu`
    reduce_range = True
    outer_padding: tuple[Sequence[int], str] | None = None  # `pad` arguments, for asymmetric or non-zero padding

    def forward(self, input: Tensor, *addend: Tensor) -> Tensor:
        if self.outer_padding:
            input = nn.functional.pad(input, list(self.outer_padding[0]), self.outer_padding[1])
        if not is_static(self) and not self._is_uncalibrated(input):
            return self._dynamic(input)
        slope = [self.negative_slope] if self.fused == "_leaky_relu" else []
        result: Any = None if self.fused else self._at_once(input, is_fallback=True)
        if result is None:
            result = apply(self.operator + self.fused, input, *addend, self.layer, self.scale, self.zero_point, *slope)
        if is_quantized(result):
            result.fusable_layer, result.has_had_relu = self.saved_name, bool(self.fused)
            return result
        result = result.contiguous()
        result.is_fused_with_relu = self.zero_point in LOWEST_ZERO_POINTS
        return result

    def _is_uncalibrated(self, x: Tensor) -> bool:
        """Whether a layer with the default output scale is static. Only a dynamic one has `reduce_range`."""
        if not (is_quantized(x) and self.has_output):
            return False
        return not (self.reduce_range and isinstance(self.layer, Linear | HalfLinear) and x.q_scale() != 1)

    def _dynamic(self, x: Tensor) -> Tensor:
        result = self._at_once(x, is_fallback=False) if type(self.layer) is Linear else None
        if result is None:
            result = apply(f"{self.operator}_dynamic", x, self.layer, self.reduce_range).contiguous()
        return result.relu() if self.fused == "_relu" else result

    def _at_once(self, x: Tensor, is_fallback: bool) -> Tensor | None:
        """The result for floats, without the cost of the dispatcher. None until the backend has a kernel ready."""
        scope = CURRENT.get() if type(x) is Tensor and type(self.layer) in (Convolution, Linear) else None
        if scope is None or scope.plans is None:
            return None
        result = scope.ops.backend.dynamic_at_once(self.layer, x, self.reduce_range and not is_fallback)
        if is_fallback and result is not None:
            scope.ops.fallbacks.note(self.operator, [self.layer])
        return result


class EmbeddingTable(Packed):
    layer: Embedding

    def forward(self, input: Tensor) -> Tensor:
        return apply("quantized::embedding_byte", self.layer, input)


class EmbeddingBag(Packed):
    layer: Embedding
    include_last_offset: bool

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = {"per_sample_weights": per_sample_weights, "include_last_offset": self.include_last_offset}
        return apply("quantized::embedding_bag_byte", self.layer, input, offsets, **options)


class Functional(QuantizedModule):
    """A `FloatFunctional`. In a float part of the model it has no output scale, and runs the float operator."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._binary("add", torch.add, x, y)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return self._binary("add_relu", lambda x, y: torch.add(x, y).relu(), x, y)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._binary("mul", torch.mul, x, y)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._binary("matmul", torch.matmul, x, y)

    def cat(self, x: list[Tensor], dim: int = 0) -> Tensor:
        return self._binary("cat", torch.cat, x, dim)

    def add_scalar(self, x: Tensor, y: float) -> Tensor:
        return apply("quantized::add_scalar", x, y) if is_quantized(x) else torch.add(x, y)

    def mul_scalar(self, x: Tensor, y: float) -> Tensor:
        return apply("quantized::mul_scalar", x, y) if is_quantized(x) else torch.mul(x, y)

    def _binary(self, name: str, float_op: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
        if not all(map(is_quantized, x if isinstance(x, list | tuple) else (x, y))):
            return float_op(x, y)
        if self.output is None:
            raise missing_scale_error(self.saved_name)
        return apply(f"quantized::{name}", x, y, *self.output)


def _passing_attributes(name: str) -> Callable[..., Tensor]:
    operator, (before, after) = f"quantized::{name}", map(str.split, RESCALED[name])
    return lambda self, x: apply(
        operator, x, *[getattr(self, key) for key in before], *self.output, *[getattr(self, key) for key in after]
    )


def _softmax(self: Any, x: Tensor) -> Tensor:
    dim = int(x.ndim not in (0, 1, 3)) if self.dim is None else self.dim
    return apply("quantized::softmax", x, dim, *self.output)


# The modules that have an output scale of their own and no packed weight, each with its `forward`.
RESCALING: dict[str, Callable[..., Tensor]] = {
    **{kind: _passing_attributes(name) for kind, name in RESCALED_BY_CLASS.items()},
    **{f"BatchNorm{rank}d": _passing_attributes("batch_norm") for rank in (1, 2, 3)},
    "LeakyReLU": lambda self, x: apply("quantized::leaky_relu", x, self.negative_slope, False, *self.output),
    "PReLU": lambda self, x: apply("quantized::prelu", x, QTensor.of(self.weight_qparams, self.weight), *self.output),
    "Softmax": _softmax,
}


class Rescaling(QuantizedModule):
    kind: str
    has_relu = False

    def forward(self, input: Tensor) -> Tensor:
        result = RESCALING[self.kind](self, input)
        if self.kind.startswith("BatchNorm"):
            result.fusable_layer = self.saved_name  # type: ignore[attr-defined]
        return result.relu_() if self.has_relu else result


def missing_scale_error(name: str) -> Unsupported:
    return Unsupported(
        "it works on quantized tensors, but the file lacks its output's scale and zero point, "
        "which torch leaves out of some state dicts",
        KEEP_THE_SCALES,
        layer=name,
    )


def refuse_quantized(name: str, module: nn.Module, args: Any) -> None:
    """A pre-hook that rejects quantized input to a module whose output scale is not in the file."""
    if any(map(is_quantized, args)):
        raise missing_scale_error(name)
