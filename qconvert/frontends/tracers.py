"""Calls of a loaded model that one of torch's tracers or transforms is watching.

The fast kernels work where no tracer sees them, so a trace would hold the results of one call as constants.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Proxy

from qconvert.errors import Unsupported, about
from qconvert.runtime.model import CompiledModel
from qconvert.script.values import leaves
from qconvert.tensors import data_of, tensors_in
from qconvert.torch_compat import (
    is_fake,
    is_jit_tracing,
    is_making_fx,
    is_recording,
    is_transforming,
    without_any_modes,
)

USE_EXPORT = "Write it as ONNX or .pt2 with `qconvert export`, or call it outside the part that is traced."
NO_FULL_GRAPH = (
    "A model from qconvert.load runs outside the graphs of torch.compile. Leave out fullgraph=True, "
    "or write the model with `qconvert export -o model.pt2` and compile that."
)
ONLY_TENSORS = frozenset([torch.Tensor])
NOT_SCRIPTED = "a loaded model cannot be scripted, frozen or optimized by torch.jit", USE_EXPORT
NOT_REPLICATED = "DataParallel cannot copy a loaded model to several GPUs", "Load it once for each device."


def may_be_followed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return is_recording() or is_transforming() or _has_proxy(args, kwargs)


def is_followed_by_make_fx(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Raises for any other tracer. A mode that only watches, such as a FLOP counter, is none."""
    if not may_be_followed(args, kwargs):
        return False
    if is_jit_tracing():
        raise Unsupported("torch.jit.trace cannot follow a loaded model", USE_EXPORT)
    if is_transforming():
        remedy = "Give it the whole batch in one call. It has no gradients."
        raise Unsupported("torch.vmap and the transforms of torch.func cannot follow a loaded model", remedy)
    if not is_making_fx():
        if _has_proxy(args, kwargs):
            raise Unsupported("torch.fx.symbolic_trace cannot follow a loaded model", USE_EXPORT)
        return False
    if any(is_fake(data_of(tensor)) for tensor in tensors_in((args, kwargs))):
        cause = "torch.export, torch.onnx.export and other tracers with fake tensors cannot follow a loaded model"
        raise Unsupported(cause, USE_EXPORT)
    return True


def _has_proxy(args: Any, kwargs: Any) -> bool:
    """Where the loaded model itself is traced, `*args` and `**kwargs` are proxies too."""
    if isinstance(args, Proxy):
        return True
    if ONLY_TENSORS.issuperset(map(type, args)) and not kwargs:  # the usual call, answered quickly
        return False
    return any(isinstance(leaf, Proxy) for leaf in leaves((args, kwargs)))


def refuse_old_onnx_exporter(model: CompiledModel) -> None:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        with about(file=model.path):
            raise Unsupported("torch.onnx.export cannot follow a loaded model", USE_EXPORT)


def call_for_make_fx(model: CompiledModel, method: str, args: Any, kwargs: Any, module: Any) -> Any:
    call = model.prepare(method, args, kwargs, module)
    with without_any_modes():
        plan = model.plan_in_torch(call)
    if isinstance(plan, str):
        raise Unsupported(f"make_fx cannot follow this call, since {plan}", USE_EXPORT)
    with torch.no_grad():
        return plan()
