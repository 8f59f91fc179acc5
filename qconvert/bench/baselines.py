"""The contenders of `bench`: each of qconvert's backends, and the other runtimes (its peers)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from qconvert.backends import available_backends
from qconvert.backends.stock.engines import stock_engines, with_engine
from qconvert.backends.stock.torch_qtensor import to_torch
from qconvert.bench.exported import ONNX_RUNTIMES, ExportedModel
from qconvert.bench.half import in_float16
from qconvert.bench.requests import Contender, Once, Request
from qconvert.errors import Unsupported
from qconvert.migrate import write_torchscript
from qconvert.model import Model
from qconvert.model.catalog import unsupported_operators
from qconvert.runtime import CompiledModel, QTensor
from qconvert.script.values import map_leaves


@dataclass(frozen=True)
class Job:
    """The model to time, and how to call it."""

    read: Callable[[], Model]
    open: Callable[[str | None], CompiledModel]  # takes a backend's name, or None for the default
    method: str
    bind: Callable[[Request], tuple[list[Any], dict[str, Any]]]  # gives the method's args and kwargs
    example: Request
    changing_axes: list[tuple[int, int]]


def baselines(job: Job, compiled: CompiledModel, folder: Path) -> dict[str, Callable[[], Contender]]:
    """For each backend and peer, a function that sets it up. `compiled`'s backend comes first.

    Peers write their files into `folder`.
    """
    backends = sorted(available_backends(compiled.device), key=lambda name: name != compiled.backend.name)
    found = {name: partial(_backend, job, compiled, name) for name in backends}
    if compiled.device.type == "cuda":
        return found | {"float16": lambda: lambda request: in_float16(compiled, job.method, *job.bind(request))}
    found |= {f"torch-{engine}": partial(_stock, job, compiled, engine, folder) for engine in stock_engines()}
    exported = ExportedModel(lambda: job.open(None), job.method, job.bind, job.example, job.changing_axes, folder)
    return found | {name: partial(start, exported) for name, start in ONNX_RUNTIMES.items() if find_spec(name)}


def _backend(job: Job, compiled: CompiledModel, name: str) -> Contender:
    compiled = compiled if name == compiled.backend.name else job.open(name)
    return lambda request: partial(compiled.call, job.method, *compiled.prepare(job.method, *job.bind(request))[2:])


def _stock(job: Job, compiled: CompiledModel, engine: str, folder: Path) -> Contender:
    """Runs frozen TorchScript. Torch loads code that qconvert has checked and printed, never the untrusted file."""
    model = job.read()
    if model.program is None or not hasattr(torch.jit, "load"):
        raise Unsupported("it needs a TorchScript file, and a torch that still opens them")
    if unknown := unsupported_operators(model.program):
        raise Unsupported(f"the file names {unknown[0]}, which is not known to be safe")
    with warnings.catch_warnings(action="ignore"):
        write_torchscript(model, path := folder / "model.pt")
        module = with_engine(engine, _frozen, path, compiled.source.root_name, job.method)

    def contender(request: Request) -> Once:
        given = compiled.prepare(job.method, *job.bind(request))[2:]
        with warnings.catch_warnings(action="ignore"):
            args, kwargs = map_leaves(lambda leaf: to_torch(leaf) if isinstance(leaf, QTensor) else leaf, given)
        return partial(with_engine, engine, torch.no_grad()(getattr(module, job.method)), *args, **kwargs)

    return contender


def _frozen(path: Path, submodule: str, method: str) -> Any:
    module = torch.jit.load(path)
    module = dict(module.named_modules(remove_duplicate=False))[submodule]
    return torch.jit.freeze(module.eval(), [method]) if hasattr(module, "training") else module
