"""Keeps a caller's settings from a model. Its kernels take float32, place their own tensors, and have no gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from qconvert.torch_compat import has_autocast, has_function_modes, set_grad_enabled


def call_for_inference(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Context managers are entered only where needed, since they take longer than a small model does."""
    if had_gradients := torch.is_grad_enabled():
        set_grad_enabled(False)
    try:
        if not (has_autocast() or has_function_modes()):
            return function(*args)
        with ExitStack() as settings:
            settings.enter_context(torch.autocast(device.type, enabled=False))
            if has_function_modes():
                settings.enter_context(torch.device("cpu"))
            return function(*args)
    finally:
        if had_gradients != torch.is_grad_enabled():
            set_grad_enabled(had_gradients)
