"""The backends, which do the arithmetic. The default is chosen by rule and never by timing, so that results repeat."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from qconvert.backends import triton
from qconvert.backends.exact import Backend, Kernel
from qconvert.backends.native import Native
from qconvert.backends.native.programs import available_isas
from qconvert.backends.stock.engines import is_x86, stock_engines
from qconvert.backends.stock.fast import Fast
from qconvert.backends.stock.legacy import Legacy
from qconvert.engines import Engine
from qconvert.errors import QconvertWarning, Unsupported, summary
from qconvert.torch_compat import onednn_ops

__all__ = ["BACKENDS", "Backend", "Kernel", "available_backends", "choose_backend", "choose_device", "device_after"]


def _has_onednn() -> bool:
    return is_x86() and torch.backends.mkldnn.is_available() and hasattr(onednn_ops, "qconv_pointwise")


def _triton(engine: Engine, device: torch.device) -> Backend:
    from qconvert.backends.triton.fusion import Triton  # it imports Triton, which a CPU build of torch lacks

    return Triton(engine, device)


NATIVE_NEEDS = "a CPU, and a C compiler when qconvert is installed"
# Each backend, whether a device has it, and what it needs. The default is the first that the device has.
BACKENDS: dict[str, tuple[Callable[[Engine, torch.device], Backend], Callable[[torch.device], bool], str]] = {
    "native": (Native, lambda device: device.type == "cpu" and bool(available_isas()), NATIVE_NEEDS),
    "fast": (Fast, lambda device: device.type == "cpu" and _has_onednn(), "an x86 CPU and a torch with oneDNN"),
    "exact": (Backend, lambda device: True, ""),
    "triton": (_triton, triton.is_available, triton.NEEDS),
    "legacy": (Legacy, lambda device: device.type == "cpu" and bool(stock_engines()), "a CPU and torch's old kernels"),
}


def available_backends(device: torch.device) -> list[str]:
    return [name for name, (_, is_available, _) in BACKENDS.items() if is_available(device)]


def choose_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise Unsupported(f"there is no device {name!r} ({summary(error)})", "Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise Unsupported(f"qconvert does not run on {device.type}", "Use cpu, cuda or cuda:N.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise Unsupported(f"this torch sees no GPU {device}", "Use the cpu, or a CUDA build of torch and a GPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_after(convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.device:
    """The device on which `convert`, the function that `Module.to` applies, puts a tensor. A cast is refused."""
    probe = convert(torch.empty(0, dtype=torch.float32, device=device))
    if probe.dtype != torch.float32:
        raise Unsupported(f"a quantized model cannot be cast to {probe.dtype}", "Cast its outputs instead.")
    return choose_device(probe.device)


def _default_backend(available: list[str], device: torch.device) -> str:
    isas = [isa.name for isa in available_isas()]
    if "fast" in available and isas == ["plain"]:  # as in an MSVC build; it is tens of times slower than oneDNN
        _warn_once("the native kernels have no vector instructions on this machine, so this falls back to fast.")
        return "fast"
    name = available[0]  # never `legacy`, whose kernels saturate on x86, and on ARM round as qnnpack for any engine
    if name != "native" and device.type == "cpu":
        _warn_once(f"the native kernels are not built, so this falls back to {name}. Install with a C compiler.")
    return name


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, QconvertWarning, stacklevel=1)


def choose_backend(name: str | None, engine: Engine, device: torch.device) -> Backend:
    available = available_backends(device)
    name = name or _default_backend(available, device)
    if name not in available:
        cause = f"the {name} backend needs {BACKENDS[name][2]}" if name in BACKENDS else f"there is no backend {name!r}"
        raise Unsupported(cause, f"On {device}, use {' or '.join(available)}.")
    return BACKENDS[name][0](engine, device)
