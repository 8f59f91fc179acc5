"""Turns a quantized model back into weights for its float class, and checks them against the model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qconvert.agreement import Tolerance
from qconvert.errors import CheckFailed, Unsupported, about
from qconvert.float_weights.comparison import FloatCheck, NotCompared
from qconvert.float_weights.filling import fill
from qconvert.float_weights.probe import Probe
from qconvert.float_weights.saved import Saved
from qconvert.frontends.eager.entries import Mismatch
from qconvert.frontends.eager.fx.tracing import for_evaluation
from qconvert.frontends.eager.rules import ModuleInfo
from qconvert.model import Model
from qconvert.model.arrays import Array
from qconvert.tensors import to_numpy

__all__ = ["FloatWeights", "float_weights"]


@dataclass(frozen=True)
class FloatWeights:
    tensors: dict[str, Array]  # the float class's whole state dict
    identities: list[str]  # the batch norms that had been folded
    check: str  # describes the result of the check, or why the weights were not checked


def float_weights(
    model: Model, architecture: nn.Module, example: dict[str, Any], is_seeded: bool, tolerance: Tolerance
) -> FloatWeights:
    """If `example` is empty, one is made up. Raises CheckFailed if the class disagrees with the model on it."""
    with about(file=model.path):
        _require_float(architecture)
        filled = for_evaluation(architecture)
        probe = Probe(filled, example)
        saved = Saved(model, filled, probe.called)
        identities = fill(saved, probe)
        tensors = {key: _storable(key, value) for key, value in filled.state_dict().items()}
        try:
            check = FloatCheck(model, architecture, filled, tolerance)
            if example:
                agreement, where = check.on_example(example, is_seeded), ""
            else:
                agreement, (shape, _) = check.on_made_up_inputs(probe.shapes)
                where = f" on a seeded {'x'.join(map(str, shape))}"
            if agreement.ok and agreement.is_constant:
                raise NotCompared(f"the quantized model's output{where} is constant, which shows nothing")
        except NotCompared as reason:
            if saved.doubt:
                cause = f"{saved.doubt}, so the weights need a check, but {reason}"
                raise Unsupported(cause, "Give a real --input, or the model's state dict.") from reason
            return FloatWeights(tensors, identities, f"not checked: {reason}")
        if not agreement.ok:
            raise CheckFailed(
                f"with these weights the float class disagrees with the quantized model{where}: {agreement.describe()}",
                "Nothing was written. Check the class and try a real --input. If quantizing cost that much, "
                "set limits with --mean-error and --worst-error.",
            )
    return FloatWeights(tensors, identities, f"checked against the quantized model{where}: {agreement.describe()}")


def _require_float(architecture: nn.Module) -> None:
    for name, module in architecture.named_modules():
        info = ModuleInfo.of(name, module)
        if info.is_converted and info.kind not in ("", "FloatFunctional"):
            raise Mismatch("it is already quantized in the architecture", "Give the float class.", layer=name)


def _storable(key: str, value: Any) -> Array:
    if not isinstance(value, Tensor) or str(value.layout) != "torch.strided" or str(value.dtype) == "torch.complex128":
        remedy = "Give a class whose state dict holds only dense tensors, or leave out --model."
        raise Unsupported(f"safetensors cannot hold the architecture's {key}", remedy)
    return to_numpy(value)
