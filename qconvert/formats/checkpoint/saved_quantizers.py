"""Finds the `FakeQuantize` modules among the entries of a state dict or a pickled module."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from qconvert.errors import Unsupported, about
from qconvert.folding.fake_quantizers import CONVERT_IT, FakeQuantizer, Scheme
from qconvert.formats.checkpoint.state_dict import Entries
from qconvert.formats.containers.records import Global
from qconvert.model.arrays import Array, require
from qconvert.model.checks import checked, fits
from qconvert.model.tree import join

# Each module's plain attributes, by its name. A pickled module has them all, and a state dict none.
Settings = dict[str, dict[str, Any]]

# A module's name, its quantizer, and the key within that. Torch 1.3 called an output's quantizer `observer`.
QUANTIZER_KEY = re.compile(r"(?:(.*?)\.)??(weight_fake_quant|activation_post_process|observer)\.(.+)", re.DOTALL)
INNER_OBSERVER = re.compile(r"^(activation_post_process|observer)\.")
OWN_KEYS = {"scale", "zero_point", "fake_quant_enabled", "observer_enabled"}
# The observers whose formulas are known.
RANGE_OBSERVER = re.compile(r"torch\..*\.(MovingAverage)?(PerChannel)?MinMaxObserver")
CALIBRATED = "it was calibrated but never converted, and its observers do not save how they would quantize"


def read_quantizers(entries: Entries, settings: Settings) -> tuple[dict[str, FakeQuantizer], dict[str, FakeQuantizer]]:
    """Returns the weight quantizers and the output quantizers, each by the name of the module that owns it."""
    groups: dict[tuple[str, str], Entries] = defaultdict(dict)
    for key, value in entries.items():
        if match := QUANTIZER_KEY.fullmatch(key):
            groups[match[1] or "", match[2]][match[3]] = value
    weights: dict[str, FakeQuantizer] = {}
    outputs: dict[str, FakeQuantizer] = {}
    for (name, role), saved in groups.items():
        is_weight = role == "weight_fake_quant"
        with about(layer=name):
            quantizer = _quantizer(saved, is_weight)
            _take_settings(quantizer, settings.get(join(name, f"{role}.activation_post_process"), {}))
        (weights if is_weight else outputs)[name] = quantizer
    if not any(each.has_range for each in outputs.values()):
        cause = "it was prepared for quantization, but its observers have seen no data, so it has no scales"
        raise Unsupported(cause, "Give a checkpoint that was saved after training began.")
    return weights, outputs


def floats(value: Any, name: str) -> Array:
    is_real = isinstance(value, np.ndarray) and (value.dtype.kind in "iuf" or "float" in value.dtype.name)
    require(is_real or type(value) in (int, float), f"its {name} is missing, or is not a tensor of real numbers")
    return np.asarray(value, np.float32)


def _quantizer(saved: Entries, is_weight: bool) -> FakeQuantizer:
    if "scale" not in saved:
        raise Unsupported(CALIBRATED, CONVERT_IT)
    if unknown := [key for key in saved if key not in OWN_KEYS and not INNER_OBSERVER.match(key)]:
        raise Unsupported(
            f"it was never converted, and has a quantizer of an unknown kind, with {unknown[0]}", CONVERT_IT
        )
    # Before torch 1.10, a range per channel was in `min_vals` and `max_vals`.
    observer = {INNER_OBSERVER.sub("", key).replace("_vals", "_val"): value for key, value in saved.items()}
    smallest, largest = (floats(observer.get(key, np.zeros(0)), key) for key in ("min_val", "max_val"))
    scale, zero_point = (floats(saved.get(key), key).reshape(-1) for key in ("scale", "zero_point"))
    require(smallest.shape == largest.shape and smallest.ndim < 2, "its observer's minimum and maximum do not fit")
    require(scale.shape == zero_point.shape, "its scales and zero points differ in number")
    if is_weight and np.asarray(saved["zero_point"]).dtype.kind == "f":
        raise Unsupported("it is an embedding table that was never converted", CONVERT_IT)
    quantizer = FakeQuantizer(scale, zero_point, smallest, largest, is_weight)
    if (flag := saved.get("observer_enabled")) is not None:
        quantizer.is_observing = bool(floats(flag, "observer_enabled").any())
        quantizer.is_fused = np.asarray(flag).dtype == np.int64  # the plain class has uint8
    if (eps := observer.get("eps")) is not None:
        require(floats(eps, "eps").size == 1, "its observer's eps is not one number")
        quantizer.eps = floats(eps, "eps").item()
    return quantizer


def _take_settings(quantizer: FakeQuantizer, observer: dict[str, Any]) -> None:
    if observer.get("is_dynamic") is True:
        raise Unsupported("it was trained for dynamic quantization, and never converted", CONVERT_IT)
    if not RANGE_OBSERVER.fullmatch(observer.get("__class__", "")):
        return
    constant = checked(observer.get("averaging_constant"), float | int | None, "an averaging constant")
    quantizer.averaging_constant = constant
    bounds: Any = observer.get("quant_min"), observer.get("quant_max")
    if fits(bounds, tuple[int, int]) and isinstance(qscheme := observer.get("qscheme"), Global):
        is_8_bit = -128 <= bounds[0] < 0 < bounds[1] <= 127 or (0 == bounds[0] < bounds[1] <= 255)
        if not is_8_bit:
            cause = f"it was trained for integers from {bounds[0]} to {bounds[1]}, which no engine takes"
            raise Unsupported(cause, "Give a model that was trained for 8 bits.")
        quantizer.stated = Scheme(bounds, qscheme.name.endswith("symmetric"))
