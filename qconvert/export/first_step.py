"""Completes a prompt to the inputs of an exported decoder's first step."""

import numpy as np

from qconvert.export.runner import Port
from qconvert.model.arrays import Array


def cache_ports(ports: list[Port]) -> list[Port]:
    """Those of a file from `--method decode`. A .pt2 has underscores for the dots in their names."""
    return [port for port in ports if port.name.startswith("past_key_values") and port.shape[2:3] == (None,)]


def with_first_step(arrays: dict[str, Array], ports: list[Port]) -> dict[str, Array]:
    """Adds an empty cache, and the mask and positions that the model's own `decode` would assume."""
    ids, cache = arrays.get("input_ids"), [port for port in cache_ports(ports) if "encoder" not in port.name]
    if ids is None or ids.ndim != 2 or not cache or any(port.name in arrays for port in cache):
        return arrays
    mask = arrays.get("attention_mask", np.ones_like(ids))
    usual = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1) * mask}
    usual |= {x.name: np.zeros((len(ids), *(size or 0 for size in x.shape[1:])), x.dtype) for x in cache}
    return {port.name: usual[port.name] for port in ports if port.name in usual} | arrays
