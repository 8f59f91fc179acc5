"""Torch's own quantized engines: which of them work on this machine, and how to select one for a call."""

import platform
from collections.abc import Callable
from typing import Any

import torch

from qconvert.forking import ForkSafeLock

# `torch.backends.quantized.engine` is one setting for the whole process.
_lock = ForkSafeLock()


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def stock_engines() -> list[str]:
    """The usable engines, best first. Torch for ARM Linux also lists the x86 engines, but their kernels fail there."""
    if not (hasattr(torch, "quint8") and hasattr(torch.ops.quantized, "conv2d_prepack")):
        return []
    usable = ("fbgemm", "qnnpack", "x86", "onednn") if is_x86() else ("qnnpack",)
    return [name for name in usable if name in torch.backends.quantized.supported_engines]


def with_engine(engine: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` while torch's engine is `engine`, and then restore the caller's."""
    setting = torch.backends.quantized
    with _lock:
        before = setting.engine
        if before == engine:
            return function(*args, **kwargs)
        setting.engine = engine
        try:
            return function(*args, **kwargs)
        finally:
            if before != "none":  # the initial value on Apple silicon, which torch refuses to set
                setting.engine = before
