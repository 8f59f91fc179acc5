"""Describes a model as JSON-ready data, for `qconvert inspect`."""

from dataclasses import asdict
from typing import Any

from qconvert.engines import ENGINES, unsupported_layers
from qconvert.formats.artifact.manifest import described_input
from qconvert.formats.checkpoint.prepared import outline
from qconvert.model import Convolution, HalfLinear, Layer, Model, TorchaoLinear
from qconvert.model.catalog import unsupported_operators


def describe(model: Model) -> dict[str, Any]:
    layers, origin = outline(model).layers, model.origin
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
        "layers": [_layer(name, layer) for name, layer in layers.items()],
        "engines": {name: unsupported_layers(engine, layers) for name, engine in ENGINES.items()},
        "unsupported_operators": unsupported_operators(model.program) if model.program else [],
    }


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
        **({"input": described_input(layer)} if isinstance(layer, TorchaoLinear) else {}),
    }
