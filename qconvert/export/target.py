"""What an export target must provide. The capture, the trace and the self-check are shared by all targets."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qconvert.export.exact.rules import IntegerPrimitives
from qconvert.export.passes.decompositions import FOR_ATEN
from qconvert.export.runner import ExportedFile
from qconvert.export.tracing import Trace
from qconvert.model.arrays import Array
from qconvert.passes import Pass


class Options(NamedTuple):
    """What the user asks of a file, besides its format."""

    weights: Literal["int8", "uint8", "float"] | None = None  # by default int8, and in ONNX uint8 where that saturates
    io: Literal["int8", "uint8"] | None = None  # the dtype of quantized inputs and outputs, which by default are floats
    channels_last: bool = False  # whether images go in and out as NHWC
    opset: int | None = None


class Request(NamedTuple):
    trace: Trace
    path: Path
    inputs: list[Array]  # the example inputs
    options: Options


class Written(NamedTuple):
    file: ExportedFile  # opened in its own runtime, for the self-check
    warning: str | None = None
    notes: Sequence[str] = ()  # lines for the user, such as what was left in float


class Target(NamedTuple):
    suffix: str
    passes: Sequence[Pass]  # from the captured graph to one that torch.export can trace
    write: Callable[[Request], Written]
    variant: str | None = None  # the `--target` that chooses it, or "float" or "exact" for those options
    decompositions: Mapping[str, Callable[..., Any]] = FOR_ATEN  # of float operators, applied in the trace
    exact: IntegerPrimitives | None = None  # if set, quantized operators get the engine's rounding before the passes
    fallback: str | None = None  # the variant that is written if this one is over the default limits
    options: tuple[str, ...] = ()  # those of `Options` that apply, besides `weights`
    takes_uint8: bool = False  # whether `--weights uint8` applies
    has_dynamic_axes: bool = True
    has_branches: bool = True  # on a tensor's values
    has_output_names: bool = True
    shows_layers: bool = True  # false if `run_layers` is slow, and kept for when the outputs disagree
    keeps_rounding: bool = True  # whether each layer rounds to the model's own steps
    require: Callable[[], None] = lambda: None  # raises if a package is missing
