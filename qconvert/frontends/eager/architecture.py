"""Imports the user's float architecture, reads the signatures of its methods, and calls it as plain PyTorch."""

import importlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import reduce
from types import NoneType, UnionType
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.errors import BadInput, summary
from qconvert.formats.inputs import Parameters, bind
from qconvert.frontends.eager.model_folder import from_folder
from qconvert.model import Model
from qconvert.runtime.failures import bad_arguments
from qconvert.script.source import expression
from qconvert.script.values import map_leaves
from qconvert.tensors import QTensor, to_runtime

DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
MAKE_A_FUNCTION = "Name a class or a function that takes no arguments and returns the float module."


def import_architecture(reference: str, model: Model | None = None) -> nn.Module:
    """What --model names: the module that `package.module:name` makes, or that a Hugging Face folder describes.

    The working directory is searched first, as by `python -m`. The keys of `model` choose among a folder's classes.
    """
    if is_folder(reference):
        return from_folder(reference, model)
    match = re.fullmatch(rf"([\w-]+(?:\.[\w-]+)*)(?<!\.py):({DOTTED_NAME})", reference)
    if not match:
        raise BadInput(
            f"--model {reference} is not of the form package.module:name, and is no folder",
            "For the class Net in models/net.py, write models.net:Net. For a Hugging Face model, give its folder with "
            "config.json, since nothing is downloaded.",
        )
    source, name = match.groups()
    directory = os.getcwd()
    if directory not in sys.path:
        sys.path.insert(0, directory)  # never removed, since `forward` may import too
    importlib.invalidate_caches()
    with _users_code(f"{source} cannot be imported", "Install it, or run qconvert in the directory that holds it."):
        imported = importlib.import_module(source)
    with _users_code(f"{source} has no {name}", MAKE_A_FUNCTION):
        found: Any = reduce(getattr, name.split("."), imported)
    with _users_code(f"calling {reference} failed", MAKE_A_FUNCTION):
        module = found if isinstance(found, nn.Module) else found()
    if not isinstance(module, nn.Module):
        raise BadInput(f"{reference} gives the type {type(module).__name__}, not a torch.nn.Module", MAKE_A_FUNCTION)
    return module


def is_folder(reference: str) -> bool:
    return os.path.isdir(reference) or (reference.endswith(".json") and os.path.isfile(reference))


@contextmanager
def _users_code(cause: str, remedy: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            yield
    except (Exception, SystemExit) as error:
        raise BadInput(f"{cause} ({type(error).__name__}: {summary(error)})", remedy) from error


def float_arguments(values: dict[str, Any], parameters: Parameters, device: torch.device) -> Any:
    """The args and kwargs for a float model, from an input file's values. Quantized tensors are dequantized."""

    def as_float(leaf: Any) -> Any:
        return tensor.dequantize() if isinstance(tensor := to_runtime(leaf, device), QTensor) else tensor

    return map_leaves(as_float, bind(values, parameters))


def call_float_class(module: nn.Module, method: str, args: Any, kwargs: Any) -> Any:
    """A `forward` is called through its module, so that its hooks run."""
    try:
        with torch.no_grad():
            return (module if method == "forward" else getattr(module, method))(*args, **kwargs)
    except Exception as error:  # it runs the user's code
        raise bad_arguments(f"the float model's {method}", "", (args, kwargs), error) from error


def parameters_of(method: Callable[..., Any]) -> Parameters:
    hints: dict[str, Any] = {}
    with suppress(Exception):  # an annotation may name what is imported only for a type checker
        hints = typing.get_type_hints(method)
    return {
        name: expression(_as_script(hints[name])) if name in hints else None
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _as_script(hint: Any) -> str:
    """A type hint as a TorchScript annotation, with only the detail needed to group inputs into tuples and lists."""
    origin, items = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType) and len(items) == 2 and NoneType in items:
        return f"Optional[{_as_script(next(item for item in items if item is not NoneType))}]"
    if origin is tuple and items and ... not in items:
        return f"Tuple[{', '.join(map(_as_script, items))}]"
    if origin in (list, tuple) and items and items[0] in (Tensor, int, float):
        return f"List[{items[0].__name__}]"
    if origin is dict and items[:1] == (str,):
        return "Dict[str, Tensor]"
    return "Tensor"
