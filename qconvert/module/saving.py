"""Writes a loaded model as an artifact."""

import os
from dataclasses import replace
from pathlib import Path

from torch import nn

from qconvert.engines import Engine
from qconvert.errors import BadInput, about
from qconvert.formats import artifact
from qconvert.formats.containers.files import is_same_file
from qconvert.formats.reader import is_other_safetensors
from qconvert.frontends.eager.contents import CONTENTS
from qconvert.model import Model
from qconvert.module.loaded import LoadedModule


def save_loaded(loaded: nn.Module, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"the path is a {type(path).__name__}", 'Give the name of a file, as in "model.safetensors".')
    model, engine = _as_it_is_now(loaded)
    with about(file=path):
        if Path(path).suffix != ".safetensors":
            raise BadInput("an artifact is a safetensors file", "Give a name that ends in .safetensors.")
        if model.path and is_same_file(Path(path), Path(model.path)):
            cause = "it would replace the file that the model was loaded from, which may hold more than the model"
            raise BadInput(cause, "Choose another path.")
        if is_other_safetensors(Path(path)):
            cause = "it would replace a safetensors file that is not an artifact of qconvert"
            raise BadInput(cause, "Choose another path, or move that file away.")
        # The model may have changed since it was loaded. Without the original's hash, `pack` will not overwrite it.
        artifact.write(replace(model, origin=replace(model.origin, sha256="")), engine, Path(path))


def _as_it_is_now(loaded: nn.Module) -> tuple[Model, Engine]:
    if isinstance(loaded, LoadedModule):
        return LoadedModule._as_model(loaded)  # noqa: SLF001
    if (contents := getattr(loaded, "__dict__", {}).get(CONTENTS)) is None:
        raise BadInput(
            f"this {type(loaded).__name__} is not a model that qconvert.load returned",
            "Give the whole of such a model. For one of torch's, save it with torch, and run `qconvert pack`.",
        )
    return contents.as_model(loaded), contents.setup.engine
