"""Which calls of the graph were quantized. The file's keys show it for layers, and a recipe says it for the rest."""

from enum import Enum, auto
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.fx import Graph, Node
from torch.nn import functional as F

from qconvert.formats.checkpoint.state_dict import PACKED_LINEAR
from qconvert.frontends.eager.entries import Entries
from qconvert.frontends.eager.fx import patterns
from qconvert.frontends.eager.fx.patterns import target_of
from qconvert.model.tree import join

MOST_BLOCKS = 4  # with more float blocks than this, all or none are taken to be excluded


class Recipe(NamedTuple):
    """What the qconfig mapping may have been, for the operators of which the file says nothing."""

    excluded: frozenset[str]  # the paths of the modules that had no qconfig; the model's own path is empty
    has_fixed_scales: bool  # a global qconfig alone leaves sigmoid, tanh and softmax in floats, from torch 1.13 on
    is_default: bool  # only the default mapping has entries for `reshape`, `layer_norm` and those three


class Role(Enum):
    UNCONFIGURED = auto()  # it has no qconfig
    FLOAT = auto()  # it has a qconfig, but torch has no quantized form of it for that qconfig
    DYNAMIC = auto()
    STATIC = auto()


def recipes(graph: Graph, entries: Entries, owner: str) -> list[Recipe]:
    """Lists the recipes to try, the default mapping first. Also notes on each node the role that the file shows."""
    for node in graph.nodes:
        node.meta["saved role"] = _saved_role(node, entries, owner)
    saved = {node: role for node in graph.nodes if (role := node.meta["saved role"])}
    quantized = {path for node, role in saved.items() if role is not Role.UNCONFIGURED for path in _scopes(node)}
    with_layers = {path for node in saved for path in _scopes(node)} - quantized - {""}
    others = (node for node in graph.nodes if node not in saved and target_of(node))
    # The outermost modules in which every layer stayed float, and which also hold other operators.
    blocks = sorted({next((path for path in _scopes(node) if path in with_layers), "") for node in others} - {""})
    counts = range(len(blocks) + 1) if len(blocks) <= MOST_BLOCKS else (0, len(blocks))
    choices = [*(chosen for count in counts for chosen in combinations(blocks, count)), [""]]
    flags = (True, True), (False, False), (True, False)
    return [Recipe(frozenset(chosen), *each) for chosen in choices for each in flags]


def role_of(node: Node, recipe: Recipe) -> Role:
    kind = target_of(node)
    if saved := node.meta.get("saved role"):
        return saved
    if node.op == "placeholder" or not recipe.excluded.isdisjoint(_scopes(node)):
        return Role.UNCONFIGURED
    if kind is F.layer_norm and node.kwargs.get("weight") is not None:
        has_pattern = recipe.is_default
    elif kind in patterns.FIXED:
        has_pattern = recipe.has_fixed_scales
    else:
        has_pattern = kind in patterns.SHARING or kind in patterns.OWN_SCALE or kind in patterns.BINARY
    return Role.STATIC if has_pattern else Role.FLOAT


def _saved_role(node: Node, entries: Entries, owner: str) -> Role | None:
    kind, holds, name = target_of(node), entries.holds, join(owner, str(node.target))
    if kind in patterns.WEIGHTED_FUNCTIONS:  # a quantized one's weight is packed, and no longer under its own key
        sources = _sources(node.args[1:2])
        is_float = any(
            each.op == "placeholder" or (each.op == "get_attr" and holds(owner, str(each.target))) for each in sources
        )
        return Role.UNCONFIGURED if is_float or not sources else Role.STATIC
    if kind in patterns.SAVING_SCALES:
        return Role.STATIC if holds(name, "scale") else Role.UNCONFIGURED
    if kind is nn.PReLU:
        return Role.UNCONFIGURED if holds(name, "weight") else Role.STATIC
    if kind in patterns.RECURRENT and (holds(name, "_all_weight_values.0.param") or holds(name, "_packed_weight_ih")):
        return Role.DYNAMIC
    if kind in patterns.TABLES and holds(name, "_packed_params._packed_weight"):
        return Role.FLOAT
    if kind not in patterns.WEIGHTED:
        return None
    if not (holds(name, PACKED_LINEAR) or holds(name, "_packed_params")):
        return Role.UNCONFIGURED
    scale, zero_point = (entries.values.get(join(name, part)) for part in ("scale", "zero_point"))
    return Role.DYNAMIC if np.all(scale == 1) and np.all(zero_point == 0) else Role.STATIC


def _scopes(node: Node) -> list[str]:
    """The paths of the modules that the node is within, outermost first."""
    parts = node.meta.get("scope", "").split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _sources(arguments: Any) -> set[Node]:
    found, pending = set(), [each for each in arguments if isinstance(each, Node)]
    while pending:
        found.add(node := pending.pop())
        pending += [each for each in node.all_input_nodes if each not in found]
    return found
