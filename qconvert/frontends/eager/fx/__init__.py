"""Runs the state dict of a model that was converted in FX graph mode, given only its float class.

Its scales belong to a graph, and are named after their places in it. So the graph is worked out again for each qconfig
mapping that may have been used, without torch.ao, and one is taken only if it has exactly the file's keys.
"""

import re
from typing import Any

from torch import nn

from qconvert.frontends.eager.ambiguities import choose_dtypes
from qconvert.frontends.eager.assembly import Assembled, assemble
from qconvert.frontends.eager.entries import MOST_LISTED, Entries, Mismatch
from qconvert.frontends.eager.fx.candidate import Candidate, GraphOperator
from qconvert.frontends.eager.fx.module import ConvertedGraph
from qconvert.frontends.eager.fx.recipes import recipes
from qconvert.frontends.eager.fx.tracing import for_evaluation, fuse, traced
from qconvert.frontends.eager.quantized_modules import Quantize, QuantizedModule, Weighted
from qconvert.frontends.eager.saved_entries import SavedEntries
from qconvert.messages import listed, warn
from qconvert.model.tree import join
from qconvert.torch_compat import COMPILED_MODULE, children_of

PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
GRAPH_KEY = re.compile(r"(?:(.*)\.)?([^.]*_(?:scale|zero_point|packed_weight)_\d+)")
REMEDY = (
    "Give the class that was quantized, built with the same arguments. If this is it, give the result of convert_fx as "
    "the model, or the model saved whole or as TorchScript as the file."
)
SETTLED_BY_GRAPH = "Give the result of convert_fx as the model, or set the float model's qconfig attribute."


def assemble_with_graphs(architecture: nn.Module, entries: Entries) -> Assembled:
    """Calls `assemble` with a graph in place of the model, or of each part of it that was converted by itself."""
    root: Any = architecture
    while isinstance(root, PARALLEL_WRAPPERS) or COMPILED_MODULE in children_of(root):
        root = children_of(root).get(COMPILED_MODULE, children_of(root).get("module"))
    modules, graph_keys = dict(root.named_modules()), dict[str, set[str]]()
    for owner, key in (match.groups("") for name in entries.values if (match := GRAPH_KEY.fullmatch(name))):
        if owner in modules and not hasattr(modules[owner], key):
            graph_keys.setdefault(owner, set()).add(key)
    if not graph_keys:
        return assemble(root, entries)
    root = for_evaluation(root)
    for owner in sorted(graph_keys, key=len, reverse=True):
        converted = _chosen(root.get_submodule(owner), owner, graph_keys[owner], entries).build()
        if owner:
            root.set_submodule(owner, converted)
        else:
            root = converted
    root, names, _ = assembled = assemble(root, entries)
    for module in root.modules():
        if isinstance(module, GraphOperator) and module.packed:
            module.layer = entries.values[module.packed]  # set after `assemble`, which would copy the weights
        for layer in module.layers_with_relu() if isinstance(module, ConvertedGraph) else ():
            if isinstance(layer, Weighted):
                layer.fused = "_relu"
    for owner, keys in graph_keys.items():
        saved = {key: entries.values[join(owner, key)] for key in sorted(keys)}
        SavedEntries(saved, {}).register_on(root.get_submodule(owner))
    graphs = [module for module in root.modules() if isinstance(module, ConvertedGraph)]
    functions = {function for graph in graphs for function in graph.functions()}
    quantized = [module for module in names if isinstance(module, QuantizedModule)]
    stubs = [(module, module) for module in quantized if isinstance(module, Quantize) and module in functions]
    choose_dtypes(stubs, quantized, architecture, SETTLED_BY_GRAPH)
    for graph in graphs:
        graph.show_only_the_users_modules(names)
    return assembled


def _chosen(module: nn.Module, owner: str, keys: set[str], entries: Entries) -> Candidate:
    fuse(graph := traced(module), owner, entries.holds)
    candidates = [Candidate(graph, recipe, module, owner, entries) for recipe in recipes(graph, entries, owner)]
    # The fewest misfits win, and then the most fixed scales: calibration would not give exactly such a value.
    ranks = [(sum(map(len, each.misfits(keys).values())), -len(each.fixed)) for each in candidates]
    best, *others = (each for each, rank in zip(candidates, ranks, strict=True) if rank == min(ranks))
    if min(ranks)[0]:
        groups = (f"{title}: {listed(names, MOST_LISTED)}" for title, names in best.misfits(keys).items() if names)
        raise Mismatch(
            f"FX graph mode wrote it, and it does not fit the architecture's graph; {'; '.join(groups)}", REMEDY
        )
    for other in others:
        if moved := [key for key, place in best.places.items() if other.places[key] != place]:
            places = f"{best.places[moved[0]]} or of {other.places[moved[0]]}"
            raise Mismatch(
                f"its {join(owner, moved[0])} may belong to the result of {places}, depending on the qconfigs", REMEDY
            )
    if unclear := sorted({name for other in others for name in other.in_floats ^ best.in_floats}):
        warn(
            join(owner, unclear[0]),
            "the file does not say whether it was quantized, which changes its result by up to 1/128. "
            "It runs as with the default qconfig mapping. To settle it, give the result of convert_fx as the model.",
        )
    return best
