"""Turns each batch norm that was folded into an identity, which adds the bias if its layer has none."""

from typing import Any

import numpy as np

from qconvert.errors import Unsupported
from qconvert.float_weights.probe import FOLDING_LAYERS, NORMS, Probe
from qconvert.float_weights.saved import Saved
from qconvert.model.arrays import Array
from qconvert.model.tree import join


def fold_out(saved: Saved, probe: Probe) -> list[str]:
    """Adds an identity's tensors to `saved` for each folded batch norm, and returns the names of those batch norms."""
    entries, modules = saved.entries, saved.modules
    paths: dict[Any, list[str]] = {}
    for path, module in modules.items():
        paths.setdefault(module, []).append(path)
    norms = [
        each[0]
        for module, each in paths.items()
        if isinstance(module, NORMS) and all(entries.has_folded(saved.names[path], module) for path in each)
    ]
    biases = {
        each[0]: bias
        for module, each in paths.items()
        if isinstance(module, FOLDING_LAYERS)
        and isinstance(bias := entries.values.get(join(saved.names[each[0]], "bias")), np.ndarray)
    }
    feeders = probe.feeders(norms)
    unknown = [norm for norm in norms if norm not in feeders]
    taken = {layer for norm in norms for layer in feeders.get(norm, ())}
    free = {layer: bias for layer, bias in biases.items() if layer not in taken}
    identities = []
    for norm in norms:
        channels = modules[norm].num_features
        layers = feeders[norm] if norm in feeders else _by_channels(norm, unknown, free, saved)
        if not layers or not all(layer in biases and biases[layer].shape == (channels,) for layer in layers):
            continue
        carried = [layer for layer in layers if layer is not None and modules[layer].bias is None]
        if carried and len(layers) > 1:
            continue  # one batch norm cannot carry a bias for only some of its inputs
        bias = biases[carried[0]] if carried else np.zeros(channels, np.float32)
        for path in paths[modules[carried[0]]] if carried else ():
            entries.ignore(saved.names[path], "bias")
        made = _identity(modules[norm], bias)
        entries.exchange([], {join(saved.names[norm], key): value for key, value in made.items()})
        identities.append(norm)
    return identities


def _by_channels(norm: str, unknown: list[str], free: dict[str, Array], saved: Saved) -> set[str | None]:
    """Finds the layer that a batch norm was folded into by its channel count alone. Raises if that is ambiguous."""
    modules = saved.modules
    rivals = [each for each in unknown if modules[each].num_features == modules[norm].num_features]
    fitting = [layer for layer, bias in free.items() if bias.shape == (modules[norm].num_features,)]
    # If each of these has a bias of its own to keep, then it makes no difference which it was.
    gained = [layer for layer in fitting if modules[layer].bias is None]
    if gained and (len(gained) > 1 or len(rivals) > 1):
        raise Unsupported(
            f"this batch norm was folded, and the class does not show whether into {' or '.join(fitting[:5])}",
            "Give --input or --shape, so that a call shows it.",
            layer=norm,
        )
    return set(gained or fitting[:1]) if len(fitting) >= len(rivals) else set()


def _identity(norm: Any, bias: Array) -> dict[str, Array]:
    """The tensors with which (x - mean) / sqrt(variance + eps) * weight + bias only adds `bias`."""
    zeros, ones = np.zeros_like(bias), np.ones_like(bias)
    made = {"running_mean": zeros, "running_var": ones - norm.eps}
    made |= {} if norm.weight is None else {"weight": ones}
    return made | ({"running_mean": -bias} if norm.bias is None else {"bias": bias})
