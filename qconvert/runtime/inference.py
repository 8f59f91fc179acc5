"""Shields a model from the caller's settings: autocast, TF32, a default device, and gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from operator import attrgetter
from typing import Any

import torch

from qconvert.forking import ForkSafeLock
from qconvert.torch_compat import has_autocast, has_function_modes, set_grad_enabled


class _WithoutTf32:
    """Turns off TF32, which has 10 bits of precision and is cuDNN's default.

    Torch's settings apply to the whole process, so they are restored only when the last running call ends.
    """

    SETTINGS = attrgetter("cuda.matmul", "cudnn.conv", "cudnn.rnn")(torch.backends)

    def __init__(self) -> None:
        self._lock, self._calls, self._restoring = ForkSafeLock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            with suppress(RuntimeError):  # torch will not read the older flag where the newer settings contradict it
                if torch.backends.cudnn.allow_tf32:  # the older flag is read by `cudnn.flags`, which a model may call
                    self._restoring.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                    torch.backends.cudnn.allow_tf32 = False
            for setting in self.SETTINGS:
                if setting.fp32_precision == "tf32":
                    self._restoring.callback(_allow_tf32, setting)
                    setting.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._restoring.close()


def _allow_tf32(setting: Any) -> None:
    setting.fp32_precision = "none"  # so that it inherits TF32 again, if it came from a parent setting
    if setting.fp32_precision != "tf32":
        setting.fp32_precision = "tf32"


_without_tf32 = _WithoutTf32()


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    return _without_tf32 if device.type == "cuda" else nullcontext()


def call_for_inference(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` without the caller's settings. Context managers are slow, so each is entered only if needed."""
    if had_gradients := torch.is_grad_enabled():
        set_grad_enabled(False)
    try:
        if not (has_autocast() or has_function_modes() or device.type == "cuda"):
            return function(*args)
        with ExitStack() as settings:
            settings.enter_context(torch.autocast(device.type, enabled=False))
            settings.enter_context(without_tf32(device))
            if has_function_modes():
                settings.enter_context(torch.device("cpu"))
            return function(*args)
    finally:
        if had_gradients != torch.is_grad_enabled():
            set_grad_enabled(had_gradients)
