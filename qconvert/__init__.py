"""Open, repack, migrate, verify, run and export quantized PyTorch models."""

import os
from collections.abc import MutableMapping
from typing import IO, TYPE_CHECKING, Any

from qconvert.errors import BadInput, QconvertError, QconvertWarning

if TYPE_CHECKING:
    import torch

    from qconvert.model import Model

__all__ = ["QconvertError", "QconvertWarning", "load", "read", "save"]

# onnxruntime reads this when it is imported. qconvert opens no connection unless the user has chosen to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def read(path: str | os.PathLike[str] | IO[bytes], *, key: str | None = None) -> "Model":
    """Read a quantized PyTorch file or an artifact into NumPy arrays, without importing torch.

    `path` may be a file object. `key` chooses among the models of a checkpoint that holds several.
    """
    from qconvert import formats

    return formats.read(path, key=key)


def load(
    path: str | os.PathLike[str] | IO[bytes],
    map_location: "str | torch.device | None" = None,
    _extra_files: dict[str, Any] | None = None,
    *,
    model: "torch.nn.Module | str | os.PathLike[str] | None" = None,
    device: "str | torch.device | None" = None,
    backend: str | None = None,
    engine: str | None = None,
    like_torch: str | None = None,
    key: str | None = None,
) -> "torch.nn.Module":
    """Open a quantized PyTorch file or an artifact as a module that runs on plain tensors.

    The first three arguments are those of `torch.jit.load`, and `device` is another name for `map_location`.
    A state dict needs `model`, its float architecture, and gives a copy of that with its layers replaced.
    For a Hugging Face model, `model` may be its folder with config.json.
    `engine` says whose rounding to follow, and `backend` which kernels do the arithmetic.
    `like_torch` names the release of torch, such as "2.16", whose rounding of float inputs to follow.
    """
    from qconvert.frontends import compile_model
    from qconvert.module import loaded_module

    if not isinstance(_extra_files, MutableMapping | None):
        remedy = 'Give a dict to fill, such as {"labels.txt": ""}.'
        raise BadInput(f"_extra_files is a {type(_extra_files).__name__}", remedy)
    device, saved = _device(map_location, device), read(path, key=key)
    loaded = loaded_module(compile_model(saved, model, device, backend, engine, like_torch=like_torch))
    if _extra_files:
        _extra_files.update({name: saved.extra_files.get(name, b"") for name in _extra_files})
    return loaded


def save(model: "torch.nn.Module", path: str | os.PathLike[str]) -> None:
    """Write a model that `load` returned as an artifact, for its engine, with the values that it has now."""
    from qconvert.module.saving import save_loaded

    save_loaded(model, path)


def _device(map_location: Any, device: Any) -> "str | torch.device":
    import torch

    from qconvert.backends import choose_device

    if map_location is None:
        return "cpu" if device is None else device
    if not isinstance(map_location, str | torch.device):
        remedy = 'Give one device, as a string such as "cpu" or a torch.device. A float architecture goes in model=.'
        raise BadInput(f"map_location is a {type(map_location).__name__}", remedy)
    if device is not None:
        kinds = {str(each).partition(":")[0] for each in (map_location, device)}
        if len(kinds) > 1 or choose_device(map_location) != choose_device(device):
            raise BadInput(f"map_location is {map_location}, but device is {device}", "Give only one of them.")
    return map_location
