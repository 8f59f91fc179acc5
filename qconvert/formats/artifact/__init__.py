"""The artifact: one safetensors file, with a manifest in its header. docs/artifact.md describes it."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from qconvert import limits
from qconvert.engines import Engine
from qconvert.engines.releases import DEFAULT_RELEASE
from qconvert.errors import BadFile, Unsupported, summary
from qconvert.formats.artifact import manifest
from qconvert.formats.containers.files import SAFETENSORS_DTYPES, write_safetensors
from qconvert.model import FloatInputLinear, Model
from qconvert.model.arrays import Array, named_dtype, require
from qconvert.model.checks import checked, entry
from qconvert.model.own_operators import has_own_operators

FORMAT_VERSIONS = (1, 2, 3, 4)
# Use a single key: safetensors writes several keys in an order that changes from run to run.
METADATA_KEY = "qconvert"


def format_version(model: Model, engine: Engine) -> int:
    """Returns the lowest version that can hold the model, so an older qconvert refuses only what it cannot run."""
    if engine.like_torch != DEFAULT_RELEASE:
        return 4
    if model.others or model.trained:
        return 3
    return 2 if has_own_operators(model) or any(isinstance(each, FloatInputLinear) for _, each in model.walk()) else 1


def write(model: Model, engine: Engine, path: Path) -> None:
    described, tensors = manifest.describe(model, engine)
    version = format_version(model, engine)
    header = {"format_version": version, "checksum": checksum(described, tensors), "manifest": described}
    write_safetensors(tensors, path, {METADATA_KEY: _compact_json(header)})


def read(whole: Path | bytes) -> Model:
    from safetensors import SafetensorError  # not at the top, so that `make gpu` needs nothing but torch

    try:
        header, tensors = _from_bytes(whole) if isinstance(whole, bytes) else _from_path(whole)
        is_intact = checksum(entry(header, "manifest", dict), tensors) == entry(header, "checksum")
    except SafetensorError as error:
        raise BadFile(f"the artifact is truncated or damaged ({summary(error)})") from error
    except RecursionError as error:
        raise limits.NESTING.error() from error
    if not is_intact:
        raise BadFile("the artifact is damaged: its checksum does not match", "Copy it again, or repack the model.")
    model = manifest.restore(header["manifest"], tensors)
    model.format_version = header["format_version"]
    return model


def checksum(described: dict[str, Any], tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(_compact_json(described).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(_compact_json([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _from_path(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        header, names, tensors = parsed_header(file.metadata() or {}), file.keys(), {}
        for name in names:
            with _reading_tensor(name, file.get_slice(name).get_dtype()):
                tensors[name] = file.get_tensor(name)
    return header, tensors


def _from_bytes(content: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    from safetensors import deserialize

    parts, tensors = deserialize(content), {}  # this validates the JSON, but does not return the metadata
    end = 8 + int.from_bytes(content[:8], "little")
    header = parsed_header(json.loads(content[8:end]).get("__metadata__") or {})
    for name, part in parts:
        with _reading_tensor(name, part["dtype"]) as dtype:
            tensors[name] = np.frombuffer(part["data"], dtype).reshape(part["shape"])
    return header, tensors


def parsed_header(metadata: dict[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise BadFile("the artifact is damaged: its header lacks the manifest")
    try:
        header = json.loads(metadata[METADATA_KEY], parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise BadFile(f"the artifact is damaged: its header is not JSON ({summary(error)})") from error
    if entry(checked(header, dict, "its header"), "format_version") not in FORMAT_VERSIONS:
        raise Unsupported(f"the artifact has format version {header['format_version']}", "Upgrade qconvert.")
    return header


def _finite(text: str) -> float:
    require(math.isfinite(float(text)), "the artifact is damaged: its header holds an infinity or NaN")
    return float(text)


@contextmanager
def _reading_tensor(name: str, dtype: str) -> Iterator[np.dtype[Any]]:
    require(dtype in SAFETENSORS_DTYPES, f"the artifact is damaged: its tensor {name} has the dtype {dtype}")
    try:
        yield named_dtype(SAFETENSORS_DTYPES[dtype])  # which also registers bfloat16 with NumPy
    except (ValueError, OverflowError) as error:  # a shape that NumPy cannot hold
        raise BadFile(f"the artifact is damaged: its tensor {name} cannot be read ({summary(error)})") from error


def _compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
