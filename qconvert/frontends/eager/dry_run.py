"""Finds out before the first call whether a module that has no output scale is given quantized tensors.

That depends on `forward`, which is run on FX proxies as far as it gets. A case missed here fails at the first call.
"""

import copy
import inspect
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from qconvert.frontends.eager.quantized_modules import (
    Functional,
    Quantize,
    QuantizedModule,
    is_static,
    missing_scale_error,
)
from qconvert.runtime.registry import QUANTIZED_ADAPTERS
from qconvert.script.values import leaves
from qconvert.torch_compat import hook_tables, parameters_of


def check_scales_by_dry_run(root: nn.Module, unscaled: dict[nn.Module, str]) -> None:
    """Raises for the first of the `unscaled` modules (given with their names) that receives a quantized tensor."""
    if not unscaled or not any(map(is_static, root.modules())):
        return
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    quantized: set[torch.fx.Node] = set()
    found: list[str] = []

    def placeholder() -> torch.fx.Proxy:
        return torch.fx.Proxy(graph.placeholder("x"), tracer)

    def holds_integers(node: torch.fx.Node) -> bool:
        """An operator that torch refuses on a quantized tensor gives floats, and so does every layer after it."""
        name = getattr(node.target, "__name__", node.target)
        keeps = f"aten::{name}" in QUANTIZED_ADAPTERS or name in ("dropout", "interpolate", "view")
        return node in quantized or (keeps and all(map(holds_integers, node.all_input_nodes)))

    def fake_forward(module: nn.Module, *args: Any, **_: Any) -> torch.fx.Proxy:
        inputs = [x.node for x in leaves(args) if isinstance(x, torch.fx.Proxy)]
        result, is_quantized = placeholder(), bool(inputs) and all(map(holds_integers, inputs))
        if is_quantized and module in unscaled:
            found.append(unscaled[module])
        if isinstance(module, Quantize) or (is_quantized and is_static(module)):
            quantized.add(result.node)
        return result

    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # a data-dependent branch raises
        clone, unscaled = copy.deepcopy((root, unscaled))  # `forward` may write to its module
        for module in clone.modules():
            for table in hook_tables(module):
                table.clear()
            is_float_layer = type(module).__module__.startswith("torch.nn.") and any(parameters_of(module))
            if isinstance(module, QuantizedModule) or module in unscaled or is_float_layer:
                module.forward = partial(fake_forward, module)
            if isinstance(module, Functional):
                vars(module).update(dict.fromkeys(("add", "add_relu", "cat", "matmul", "mul"), module.forward))
        parameters = inspect.signature(clone.forward).parameters.values()
        clone(*(placeholder() for parameter in parameters if parameter.default is parameter.empty))
    if found:
        raise missing_scale_error(found[0])
