"""Prepares a state dict for assembling: takes a prefix off its keys, ties its weights, and converts it if need be."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

from torch import nn

from qconvert.formats.checkpoint.pickled_module import PICKLED_MODULE
from qconvert.formats.checkpoint.prepared import FOLDED_EPS, OUTPUT_DTYPE, converted, outline
from qconvert.formats.checkpoint.saved_quantizers import Settings
from qconvert.frontends.eager.entries import MOST_LISTED, Mismatch
from qconvert.frontends.eager.older_transformers import with_current_keys
from qconvert.frontends.eager.rules import RULES, ModuleInfo, kind_of
from qconvert.matching import WRAPPERS, fitting_prefixes, moved, owners, unwrapped
from qconvert.messages import listed, warn
from qconvert.model import FloatInputLinear, Model
from qconvert.model.tree import join
from qconvert.runtime.submodules import is_within
from qconvert.script.values import Instance
from qconvert.torch_compat import children_of, parameters_of

# These are observed, but `convert` gives them no output scale. The same holds for a module without a rule.
UNCONVERTED_KINDS = ("Softmax",)
# The Sigmoid and Tanh modules that `prepare` puts into an LSTM.
LSTM_GATE = re.compile(r"\.cell\.(input|forget|cell|output)_gate$")
WEIGHTED = ("Conv", "Linear", "Embedding", "LSTM", "GRU", "RNN")


def fitted(model: Model, architecture: nn.Module) -> Model:
    convert_for(model, architecture)
    model = with_current_keys(model, architecture)
    modules = list(_named_modules(architecture))
    prefix = _find_prefix(model, modules)
    if observed := _observed(model, modules, prefix):
        unscaled = [name for name, info in observed.items() if info.kind not in RULES or info.kind in UNCONVERTED_KINDS]
        unscaled += filter(LSTM_GATE.search, _observed_names(model))
        outputs = {join(name, key) for name in unscaled for key in ("scale", "zero_point", OUTPUT_DTYPE)}
        model = _without(model, outputs | {join(name, FOLDED_EPS) for name in observed})
    return _with_tied_weights(_without_prefix(model, prefix) if prefix else model, architecture)


def tied_names(architecture: nn.Module) -> list[list[str]]:
    """All the names of each parameter. One that is tied has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in architecture.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _with_tied_weights(model: Model, architecture: nn.Module) -> Model:
    """safetensors keeps a tied weight under only one of its names."""
    saved, added = model.root.attributes, {}
    quantized = owners(key for key in saved if "_packed_" in key)
    for names in tied_names(architecture):
        absent = [name for name in names if name not in saved and name.rpartition(".")[0] not in quantized]
        for name, other in product(absent, names):
            layer = saved.get(_packed_key(other))
            if other in saved:
                added[name] = saved[other]
            elif isinstance(layer, FloatInputLinear) and layer.bias is None and other.endswith("weight"):
                added[_packed_key(name)] = layer
    return replace(model, root=Instance("", saved | added)) if added else model


def _packed_key(weight: str) -> str:
    return join(weight.rpartition(".")[0], "_packed_params")


def convert_for(model: Model, architecture: nn.Module) -> None:
    """Gives a state dict that was never converted the layers that `convert` makes in this architecture, in place."""
    layout = outline(model)
    if model.origin.form == PICKLED_MODULE or not _observed_names(layout):
        return
    settings = _settings(layout, list(_named_modules(architecture)))
    if model.trained:
        made = converted(model, settings)
        if made.lacks:
            raise Mismatch(f"it was never converted, and neither it nor the architecture shows {made.lacks}")
        model.root, model.lacks = made.root, ""
        return
    for name in _observed_names(model):  # an artifact of the converted layers alone
        used, eps = model.root.attributes.get(join(name, FOLDED_EPS)), settings.get(join(name, "bn"), {}).get("eps")
        if eps is not None and eps != used:
            raise Mismatch(
                f"its batch norm was folded with an eps of {used}, but the architecture's has {eps}",
                "Pack the original file again.",
                layer=name,
            )


def _named_modules(module: nn.Module, name: str = "") -> Iterator[ModuleInfo]:
    """The architecture's modules under their `unwrapped` names, without the members of those that torch replaces."""
    yield (info := ModuleInfo.of(name, module))
    for key, child in () if info.kind else children_of(module).items():
        if child is not None and key != "parametrizations":
            yield from _named_modules(child, unwrapped(join(name, key)))


def _find_prefix(model: Model, modules: list[ModuleInfo]) -> str:
    """The name of the file's module that has all of the architecture's layers. Empty for the root, or if none has."""
    needed = {info.name for info in modules if _saves_weights(info)} - {""}
    found = set(fitting_prefixes(list(map(unwrapped, model.root.attributes)), needed)) - {""}
    layers = list(model.layers)
    fitting = sorted(x for x in owners(layers) if unwrapped(x) in found and x.rpartition(".")[2] not in WRAPPERS)
    if outside := [name for name in layers if fitting and not name.startswith(f"{fitting[0]}.")]:
        keys = listed((repr(join(model.origin.key or "", each)) for each in fitting), MOST_LISTED)
        also = "" if len(fitting) > 1 else f", but there are other quantized layers too: {listed(outside, MOST_LISTED)}"
        raise Mismatch(
            f"the architecture fits the keys under {' and under '.join(fitting[:MOST_LISTED])}{also}",
            f"Choose a part of the PyTorch file with --key: {keys}.",
        )
    return fitting[0] if fitting else ""


def _saves_weights(info: ModuleInfo) -> bool:
    """A batch norm does not count, since it may have been folded into the layer before it."""
    has_parameters = any(each is not None for each in parameters_of(info.module).values())
    return info.kind.startswith(WEIGHTED) or (has_parameters and not info.kind.startswith("BatchNorm"))


def _without_prefix(model: Model, prefix: str) -> Model:
    stub, attributes = join(prefix.rpartition(".")[0], "quant"), model.root.attributes
    # Lightning's own quantization puts the stubs on the wrapper, which then is a QuantWrapper by another name.
    prefixes = {prefix: "module", stub: "quant"} if f"{stub}.scale" in attributes else {prefix: ""}
    others = [key for key in attributes if not any(is_within(key, old) for old in prefixes)]
    if any(key.endswith(".zero_point") for key in others):
        return model  # the wrapper quantizes in a way that the architecture lacks, and the mismatch says where
    ignored = f"; ignored, outside it: {listed((key.partition('.')[0] for key in others), MOST_LISTED)}" * bool(others)
    warn("", f"the prefix {prefix}. is taken off the file's keys{ignored}")
    return replace(model, root=Instance("", moved(attributes, prefixes)), versions=moved(model.versions, prefixes))


def _observed(model: Model, modules: list[ModuleInfo], prefix: str) -> dict[str, ModuleInfo]:
    """The modules that were converted on reading, by their names in the file."""
    by_name = {join(unwrapped(prefix), info.name): info for info in modules}
    return {name: by_name[unwrapped(name)] for name in _observed_names(model) if unwrapped(name) in by_name}


def _observed_names(model: Model) -> list[str]:
    return [key.removesuffix(f".{OUTPUT_DTYPE}") for key in model.root.attributes if key.endswith(f".{OUTPUT_DTYPE}")]


def _settings(model: Model, modules: list[ModuleInfo]) -> Settings:
    """The attributes that `convert` reads from the modules, and that a state dict does not hold."""
    prefix = _find_prefix(model, modules)
    saved = owners(map(unwrapped, model.root.attributes))
    absent = [info for info in modules if _is_norm(info.whole) and join(unwrapped(prefix), info.name) not in saved]
    parents = {info.name: info.whole for info in modules}
    settings: Settings = {}
    for name, info in _observed(model, modules, prefix).items():
        if info.kind.startswith("Conv"):
            settings[name] = {"transposed": info.kind.startswith("ConvTranspose")}
        elif info.kind == "PReLU":
            settings[name] = {"num_parameters": info.module.num_parameters}
        if join(name, FOLDED_EPS) in model.root.attributes and info.kind.startswith(("Conv", "Linear")):
            eps = _folded_eps(name, info, parents.get(info.name.rpartition(".")[0]), absent)
            settings[join(name, "bn")] = {"eps": eps}
    return settings


def _folded_eps(name: str, layer: ModuleInfo, parent: nn.Module | None, absent: list[ModuleInfo]) -> float:
    """The file does not say which batch norm was fused into a layer. It is among those that are `absent` from it."""
    channels = getattr(layer.module, "out_channels", None) or layer.module.out_features
    fitting = [info for info in absent if info.module.num_features == channels]
    row = list(children_of(parent).values()) if isinstance(parent, nn.Sequential) else []
    following = [after for before, after in pairwise(row) if before is layer.whole]
    nearest_first = (
        [each for each in layer.whole.modules() if _is_norm(each)],  # the architecture is fused for training
        [info.module for info in fitting if info.module in following],
        [info.module for info in fitting if info.name.rpartition(".")[0] == layer.name.rpartition(".")[0]],
        [info.module for info in fitting],
    )
    values = sorted({norm.eps for norm in next(filter(None, nearest_first), [])})
    if len(values) != 1:
        found = f"those that may be it have {' and '.join(map(str, values))}" if values else "it has none that fits"
        raise Mismatch(
            f"the eps of its fused batch norm is not in the file, and the architecture does not show it: {found}",
            "Give the architecture as fuse_modules_qat leaves it." if values else "Give the architecture unfused.",
            layer=name,
        )
    return float(values[0])


def _is_norm(module: nn.Module) -> bool:
    return kind_of(module).startswith("BatchNorm")


def _without(model: Model, keys: set[str]) -> Model:
    """A copy without these keys, and without the float weights that it was trained with."""
    kept = {key: value for key, value in model.root.attributes.items() if key not in keys}
    return replace(model, root=Instance("", kept), trained={})
