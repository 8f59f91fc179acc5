"""What a call has done in floats, where stock torch would have refused it. `operators/fallbacks.py` has the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qconvert.errors import Unsupported
from qconvert.messages import counted, listed, warn
from qconvert.tensors import QTensor, storage_of

NOT_IN_STOCK = "stock torch cannot run this mix of floats and quantized tensors"
NOT_IN_PLACE = "Use the operator's form that returns a new tensor, or put a DeQuantStub before it."


@dataclass
class Fallbacks:
    """The record of one call."""

    operators: dict[str, None] = field(default_factory=dict)  # those that were given the other kind of tensor
    layers: set[object] = field(default_factory=set)  # the static layers that were given floats
    # By storage, each quantized tensor that a float operator has changed in place, with its new values.
    overwritten: dict[int, tuple[QTensor, Tensor]] = field(default_factory=dict)
    clipped: tuple[str, str] | None = None  # an operator that followed torch in clipping what it wrote, and its layer

    def __bool__(self) -> bool:
        return bool(self.operators or self.layers)

    def note(self, name: str, layers: Sequence[object] = ()) -> None:
        if self.clipped:  # the result would be neither stock torch's nor the float model's
            raise Unsupported(
                f"{_short(self.clipped[0])} writes values that the range of its quantized tensor may clip, "
                f"and stock torch cannot run the {_short(name)} that follows",
                "Dequantize the tensor before that write, as a DeQuantStub does.",
                layer=self.clipped[1],
            )
        self.layers.update(layers)
        if not layers:
            self.operators[_short(name)] = None

    def overwrite(self, x: QTensor, values: Tensor) -> None:
        """The old scale would clip the new values, so they stand for `x` from now on."""
        self.overwritten[storage_of(x)] = x, values

    def current(self, leaf: Any) -> Any:
        """The floats that stand for a quantized tensor. Any other value is returned unchanged."""
        if not isinstance(leaf, QTensor) or storage_of(leaf) not in self.overwritten:
            return leaf
        x, values = self.overwritten[storage_of(leaf)]
        if leaf.data is not x.data:
            cause = "it reads a quantized tensor after a float operator has changed another view of it in place"
            raise Unsupported(cause, NOT_IN_PLACE)
        return values

    def summary(self) -> str:
        ran = f"ran {listed(self.operators)} on floats"
        found = f"found the input scale of {counted(len(self.layers), 'static layer')} at each call"
        done = [ran] * bool(self.operators) + [found] * bool(self.layers)
        return f"{NOT_IN_STOCK}. qconvert {', and '.join(done)}."


@dataclass
class FallbackWarning:
    """Tells once for each model what was done."""

    is_given: bool = False

    def give(self, fallbacks: Fallbacks) -> None:
        if fallbacks and not self.is_given:
            self.is_given = True
            warn("", fallbacks.summary())


def _short(name: str) -> str:
    return name.rpartition("::")[2].strip("_")
