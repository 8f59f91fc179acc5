"""Traces the float architecture and fuses its layers, as `prepare_fx` does before it places any observer."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from qconvert.errors import Unsupported, summary
from qconvert.frontends.eager.entries import Mismatch
from qconvert.frontends.eager.fx.patterns import BATCH_NORMS, CONVOLUTIONS, RELUS, WEIGHTED, sole_user, target_of
from qconvert.model.tree import join


class _ScopeTracer(torch.fx.Tracer):
    """Gives each node the path of the module in which it was made, after which its scale is named."""

    def __init__(self) -> None:
        super().__init__()
        self.paths = [""]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m.__module__.startswith(("torch.nn", "torch.ao.nn")) and (
            _is_fused(m) or not isinstance(m, nn.Sequential)
        )

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m)
        if path.endswith(".activation_post_process"):  # `prepare_fx` swaps a FloatFunctional for one without it
            return args[0]
        self.paths.append(path)
        result = super().call_module(m, forward, args, kwargs)
        self.paths.pop()
        return result

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(kind, target, *args, **kwargs)
        if kind == "placeholder" and target.startswith("*"):
            raise TypeError(f"its forward takes {target}")
        node.meta = {"scope": self.paths[-1]}
        if kind == "call_module":
            module: Any = self.root.get_submodule(target)
            layer = module[0] if _is_fused(module) else module
            node.meta["class"] = type(layer).__base__ if hasattr(layer, "parametrizations") else type(layer)
        return node


def _is_fused(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and ".intrinsic." in type(module).__module__


def for_evaluation(architecture: nn.Module, shares_tensors: bool = True) -> nn.Module:
    """Makes a copy in eval mode. It does not call `eval`, since an overridden `train` may change shared tensors."""
    held = (each for module in architecture.modules() for each in vars(module).values() if isinstance(each, Tensor))
    shared = {id(each): each for each in (*architecture.parameters(), *architecture.buffers(), *held)}
    if not shares_tensors:  # deepcopy still fails on a lazy buffer, and on what weight_norm or pruning computed
        shared = {key: each for key, each in shared.items() if nn.parameter.is_lazy(each) or not each.is_leaf}
    try:
        made = copy.deepcopy(architecture, shared)
    except Exception as error:  # the user's own __deepcopy__ or __reduce__ may raise anything
        cause = f"the architecture cannot be copied ({summary(error)})"
        raise Unsupported(cause, "Give a module that copy.deepcopy can copy.") from error
    for module in made.modules():
        module.training = False
    return made


def traced(module: nn.Module) -> Graph:
    try:
        return _ScopeTracer().trace(module)
    except Exception as error:  # it runs the user's `forward`
        raise Unsupported(
            f"FX graph mode wrote it, and torch.fx cannot trace the architecture ({summary(error)})",
            "Give the result of convert_fx as the model, or the model saved whole or as TorchScript as the file.",
        ) from error


def fuse(graph: Graph, owner: str, holds: Callable[[str], bool]) -> None:
    """Drops each batch norm that was folded, which has no keys, and marks each layer that took in its ReLU."""
    fusions: dict[Any, tuple[Any, bool]] = {}
    for node in list(graph.nodes):
        kind = target_of(node)
        if not node.users or kind not in {*WEIGHTED, nn.BatchNorm2d, nn.BatchNorm3d}:
            continue
        norm = sole_user(node, BATCH_NORMS) if kind in WEIGHTED else None
        if norm := None if norm is None or holds(join(owner, str(norm.target))) else norm:
            _skip(graph, norm, node)
        takes_relu = kind in {*CONVOLUTIONS, *BATCH_NORMS} or (kind is nn.Linear and not norm)
        if relu := sole_user(node, RELUS) if takes_relu else None:
            _skip(graph, relu, node)
        node.meta["has_relu"], fusion = bool(relu), (norm and norm.target, bool(relu))
        if fusions.setdefault(node.target, fusion) != fusion:
            raise Mismatch(
                f"FX graph mode wrote it, and fused {join(owner, str(node.target))} in only some of its calls",
                "Give the result of convert_fx as the model, or the model saved whole or as TorchScript as the file.",
            )


def _skip(graph: Graph, node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    graph.erase_node(node)
