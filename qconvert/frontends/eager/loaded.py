"""Makes an assembled module behave as `qconvert.load` promises, while it stays an instance of the user's class.

The class is left as it is. Its methods are hidden by attributes of the one object, copied and pickled with it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qconvert.backends import device_after
from qconvert.errors import Unsupported, about
from qconvert.frontends import tracers
from qconvert.frontends.eager.calls import LoadedMethod, Setup
from qconvert.frontends.eager.quantized_modules import QuantizedModule
from qconvert.torch_compat import apply_to_tensors

REFUSED = {"__prepare_scriptable__": tracers.NOT_SCRIPTED, "_replicate_for_data_parallel": tracers.NOT_REPLICATED}


def make_loaded(names: dict[nn.Module, str], setup: Setup) -> None:
    """`names` has every module of the model, with its name in the file."""
    for module, name in names.items():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        attributes = vars(module)
        attributes |= {method: LoadedMethod(module, method, name, setup) for method in _methods(type(module))}
        attributes |= {method: partial(_refuse, setup, *refusal) for method, refusal in REFUSED.items()}
        attributes |= {"train": partial(_train_only_additions, module), "_apply": partial(_move, module, setup)}
        if not isinstance(module, QuantizedModule) and not hasattr(module, "original_name"):
            attributes["original_name"] = type(module).__name__


def _methods(cls: type) -> list[str]:
    """`forward`, and the public methods that the user's classes add to torch's."""
    if cls is nn.Identity:  # every fused batch norm is one, and it runs nothing
        return []
    added = {name for base in cls.__mro__ if not base.__module__.startswith("torch.") for name in vars(base)}
    public = (name for name in sorted(added) if not name.startswith("_") and not hasattr(nn.Module, name))
    own = [name for name in public if inspect.isfunction(inspect.getattr_static(cls, name))]
    return own if cls.forward is nn.Module.forward else ["forward", *own]  # type: ignore[attr-defined]


def _refuse(setup: Setup, cause: str, remedy: str) -> NoReturn:
    with about(file=setup.path):
        raise Unsupported(cause, remedy)


def _train_only_additions(module: nn.Module, mode: bool = True) -> nn.Module:
    """The loaded modules stay in evaluation. One that the caller has added is trained as in torch."""
    for child in module.children():
        child.train(mode)
    return module


def _move(module: nn.Module, setup: Setup, convert: Callable[[Tensor], Tensor], *options: Any, **named: Any) -> Any:
    """Torch calls this from `to`, `cuda` and `half`. A cast is refused before any tensor has changed."""
    setup.move_to(device_after(convert, setup.device))
    attributes = vars(module)
    # `Module.to` skips tensors that are plain attributes.
    attributes |= {name: value.to(setup.device) for name, value in attributes.items() if type(value) is Tensor}
    return apply_to_tensors(module, convert, *options, **named)
