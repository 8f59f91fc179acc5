"""Tells a model that cannot be exported from a bug in qconvert."""

import traceback

from qconvert.errors import QconvertError, Unsupported, summary
from qconvert.tensors import SYMBOLS

LIBRARIES = ("torch", "sympy", "onnx", "onnx_ir", "onnxscript", "onnxruntime", "executorch")
OTHER_PARTS = "Export the other parts with --module or --method, or run the model with qconvert."
ANOTHER_PART = "Export a part that does not, with --module or --method, or run the model with qconvert."


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def untraceable(error: Exception, layer: str) -> Unsupported:
    cause = error.cause if isinstance(error, QconvertError) else summary(error)
    layer = getattr(error, "layer", None) or layer
    return Unsupported(f"torch.export cannot trace it: {cause}", OTHER_PARTS, layer=layer or None)


def reraise_own_bug(error: Exception, has_symbols: bool = False) -> None:
    """Raises the root cause of `error`, unless torch or another library has refused the model.

    Torch's C++ leaves no Python frames. It raises RuntimeError, or TypeError for a symbol where it needs a number.
    """
    root = root_cause(error)
    if isinstance(root, QconvertError | RuntimeError) or (has_symbols and isinstance(root, TypeError)):
        return
    if isinstance(root, AttributeError) and isinstance(root.obj, SYMBOLS):
        return
    if [name for name in _packages_in(root) if name in ("qconvert", *LIBRARIES)][-1:] == ["qconvert"]:
        raise root from None


def is_raised_in_library(error: BaseException) -> bool:
    return any(name in LIBRARIES for name in _packages_in(error)[-1:])


def _packages_in(error: BaseException) -> list[str]:
    """The package of each frame of its traceback, the innermost last."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
