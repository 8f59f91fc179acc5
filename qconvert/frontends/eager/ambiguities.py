"""Infers what a state dict does not store, and refuses one whose numbers allow more than one answer."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import torch
from torch import nn

from qconvert.errors import Unsupported
from qconvert.frontends.eager.quantized_modules import Quantize, QuantizedModule, Weighted, is_static
from qconvert.frontends.eager.tensor_subclass import QTensorSubclass
from qconvert.model import Convolution, Linear
from qconvert.tensors import INTEGERS_OF, dtype_name

STATED_TYPES = INTEGERS_OF | {"uint8": torch.uint8, "int8": torch.int8}
SETTLED_BY_STUB = "Set this QuantStub's dtype to torch.uint8 or torch.int8, or give the model its qconfig."
# The zero points of a range that starts at 0, with and without reduce_range.
LOWEST = {torch.uint8: (0,), torch.int8: (-128, -64)}


def choose_dtypes(
    stubs: Sequence[tuple[Quantize, nn.Module]],
    quantized_modules: list[QuantizedModule],
    architecture: nn.Module,
    remedy: str = SETTLED_BY_STUB,
) -> None:
    """A `QuantStub` saves no dtype. Take its observer's or the architecture's, or what the zero points show."""
    static_modules = [each for each in quantized_modules if is_static(each)]
    for stub, original in stubs:
        stated = STATED_TYPES.get(dtype_name(vars(stub).get("dtype") or vars(original).get("dtype", "")))
        integers = stated or _shown_dtype(stub, static_modules) or _configured_dtype(original, architecture)
        if integers is None:
            cause = "its zero points fit both quint8 and qint8 activations, and the file does not say which they were"
            raise Unsupported(cause, remedy, layer=stub.saved_name)
        stub.integers = integers


def _shown_dtype(stub: Quantize, static_modules: list[QuantizedModule]) -> torch.dtype | None:
    zero_points = [each.zero_point for each in static_modules]
    if not zero_points or stub.zero_point > 127:
        return torch.uint8
    if min(zero_points) < 0:
        return torch.int8 if stub.zero_point < 0 or max(zero_points) <= 127 else None
    # Torch's kernels take qint8 activations only with symmetric weights.
    if max(zero_points) > 127 or any(map(_has_asymmetric_weight, static_modules)):
        return torch.uint8
    # Values of both signs have a zero point near 64 or 128 in quint8, and near 0 in qint8. Those after a ReLU have
    # 0 in quint8, and a negative one in qint8. A symmetric qint8 scheme has 0 everywhere.
    has_both_kinds = min(zero_points) == 0 and max(zero_points) >= 16
    return torch.uint8 if has_both_kinds or fmean(zero_points) >= 40 else None


def _has_asymmetric_weight(module: QuantizedModule) -> bool:
    layer = module.layer if isinstance(module, Weighted) else None
    return isinstance(layer, Convolution | Linear) and bool(layer.weight.zero_point.any())


def _configured_dtype(*modules: nn.Module) -> torch.dtype | None:
    """The activations' dtype in the first qconfig. A model has one from just before `prepare` until `convert`."""
    for module in modules:
        with suppress(AttributeError, KeyError):
            return STATED_TYPES[dtype_name(vars(module)["qconfig"].activation().dtype)]
    return None


def watch_relus(root: nn.Module, relus: dict[nn.Module, str], fused_in_float: Sequence[nn.Module]) -> None:
    zero_points = {each.zero_point for each in root.modules() if is_static(each)}
    if zero_points or fused_in_float:
        for layer in fused_in_float:
            layer.register_forward_hook(_mark_as_fused)
        for relu, name in relus.items():
            relu.forward = CheckedRelu(relu, name, is_symmetric=len(zero_points) == 1)


def _mark_as_fused(module: nn.Module, args: Any, result: Any) -> None:
    result.is_fused_with_relu = True


class CheckedRelu:
    """The `forward` of a ReLU module. It refuses one that may have been fused, and also changes another tensor.

    Fusing replaces the module with an Identity, so the saved model skipped all of its other calls. A state dict has the
    same keys either way.
    """

    def __init__(self, module: nn.Module, name: str, is_symmetric: bool) -> None:
        self.module, self.name, self.is_symmetric = module, name, is_symmetric
        self.maybe_fused: set[object] = set()  # the layers before it that may have been fused with it
        self.needed: set[object] = set()  # the layers whose results it changes; None for any other operator

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        self._check(input)
        if isinstance(input, QTensorSubclass) and input.has_fused_relu:
            input.has_had_relu = True
            return input
        return type(self.module).forward(self.module, input)

    def _check(self, x: torch.Tensor) -> None:
        if isinstance(x, QTensorSubclass):
            # A layer's range starts at 0 only if it was calibrated with its ReLU. A symmetric range shows nothing.
            starts_at_zero = x.per_tensor_zero_point() in LOWEST.get(x.integers, ())
            if x.fusable_layer is not None and (starts_at_zero or self.is_symmetric):
                self.maybe_fused.add(x.fusable_layer)
            if not starts_at_zero:
                self.needed.add(x.fusable_layer)
        elif getattr(x, "is_fused_with_relu", False):
            self.maybe_fused.add("a float layer")
        else:
            self.needed.add(None)
        if self.maybe_fused and self.needed and len(self.maybe_fused | self.needed) > 1:
            raise Unsupported(
                "this ReLU is called in several places, and may have been fused into a layer. Torch then skipped its "
                "other calls, and the file does not say whether it was",
                "Give the architecture as fuse_modules left it. If it was not fused, give each call its own ReLU.",
                layer=self.name,
            )
