"""Describes a model as JSON-ready data, for `qconvert inspect`."""

import re
from collections import defaultdict
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from qconvert.engines import ENGINES, unsupported_layers
from qconvert.formats.artifact.manifest import described_input
from qconvert.formats.checkpoint.prepared import outline
from qconvert.model import Convolution, FloatInputLinear, HalfLinear, Layer, Model
from qconvert.model.arrays import Array
from qconvert.model.catalog import unsupported_operators
from qconvert.shapes import InputSignature

NO_WEIGHT = re.compile(r"(^|\.)scale$|_scale_\d+$|activation_post_process|fake_quant|^_bundled_inputs")


def describe(model: Model, method: str = "forward") -> dict[str, Any]:
    outlined, origin = outline(model), model.origin
    layers = outlined.layers
    return {
        "file": model.path,
        "artifact": model.engine and {"format_version": model.format_version, "engine": model.engine},
        "like_torch": model.like_torch,
        "container": origin.container,
        "form": origin.form,
        "sha256": origin.sha256,
        "key": origin.key,
        "archive_version": model.program and model.program.version,
        "old_forms": origin.upgrades,
        "lacks": model.lacks or None,
        "methods": model.methods,
        **_inputs(model, method),
        "layers": [_layer(name, layer) for name, layer in layers.items()],
        "float_layers": _float_layers(outlined),
        "engines": {name: unsupported_layers(engine, layers) for name, engine in ENGINES.items()},
        "unsupported_operators": unsupported_operators(model.program) if model.program else [],
    }


def _inputs(model: Model, method: str) -> dict[str, Any]:
    if method not in model.methods:
        return {"inputs": [], "optional_inputs": [], "example": None}
    signature = InputSignature(model, method)
    example = next((each for each in islice(signature.examples(), 1) if each.is_sure and each.inputs), None)
    return {
        "inputs": list(map(asdict, signature.inputs)),
        "optional_inputs": signature.optional,
        "example": example
        and {"inputs": list(map(asdict, example.inputs)), "guessed": example.guessed, "options": example.options},
    }


def _float_layers(model: Model) -> list[dict[str, Any]]:
    """The float tensors of each module, without the scales of activations."""
    found = defaultdict[str, dict[str, Array]](dict)
    for path, value in model.walk():
        owner, _, name = path.rpartition(".")
        if isinstance(value, np.ndarray) and "float" in value.dtype.name and value.ndim and not NO_WEIGHT.search(path):
            found[path if owner == "CONSTANTS" else owner][name] = value
    return [
        {
            "name": owner,
            "dtype": next(iter(tensors.values())).dtype.name,
            "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        }
        for owner, tensors in found.items()
    ]


def _layer(name: str, layer: Layer) -> dict[str, Any]:
    if isinstance(layer, HalfLinear):
        shape, dtype, granularity, asymmetric = layer.weight.shape, "float16", None, False
    else:
        weight = layer.weight
        shape, dtype = weight.shape, weight.values.dtype.name.replace("8", str(weight.bits))
        granularity, asymmetric = "per tensor" if weight.axis is None else "per channel", bool(weight.zero_point.any())
    geometry = layer.geometry if isinstance(layer, Convolution) else None
    return {
        "name": name,
        "kind": layer.kind,
        "shape": shape,
        "dtype": dtype,
        "granularity": granularity,
        "asymmetric": asymmetric,
        "bias": layer.bias is not None,
        "geometry": geometry and asdict(geometry),
        **({"input": described_input(layer)} if isinstance(layer, FloatInputLinear) else {}),
    }
