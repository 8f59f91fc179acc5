"""Completes a prompt to the inputs of an exported decoder's first call."""

import re

import numpy as np

from qconvert.errors import BadInput
from qconvert.export.runner import Port
from qconvert.model.arrays import Array

CACHE_NAME = re.compile(r"past_key_values[._]\d+[._](\w+[._])?(key|value)")  # a .pt2 has underscores for dots


def cache_ports(ports: list[Port]) -> list[Port]:
    """Those of a file from `--method decode`."""
    return [port for port in ports if CACHE_NAME.fullmatch(port.name) and port.shape[2:3] == (None,)]


def with_first_call(arrays: dict[str, Array], ports: list[Port]) -> dict[str, Array]:
    """Adds an empty cache, and the mask and positions that the model's own `decode` would assume."""
    ids, cache = arrays.get("input_ids"), cache_ports(ports)
    if ids is None or ids.ndim != 2 or not cache or any(CACHE_NAME.fullmatch(name) for name in arrays):
        return arrays
    if any(port.name.startswith("encoder_") for port in ports):
        raise BadInput("it is a decoder that needs its encoder's outputs", "Give every input, under its name.")
    mask = arrays.get("attention_mask", np.ones_like(ids))
    usual = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1) * mask}
    usual |= {x.name: np.zeros((len(ids), *(size or 0 for size in x.shape[1:])), x.dtype) for x in cache}
    return {port.name: usual[port.name] for port in ports if port.name in usual} | arrays
