"""The way in: any model file to a `Model`."""

import gc
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qconvert.errors import Unsupported, malformed
from qconvert.formats import artifact
from qconvert.formats.archive import read_archive
from qconvert.formats.checkpoint import read_checkpoint
from qconvert.formats.containers import ZipContainer, open_container
from qconvert.formats.files import is_safetensors, reading
from qconvert.model import Model


def read(path: str | os.PathLike[str], *, key: str | None = None) -> Model:
    """Read a quantized PyTorch file or an artifact. `key` chooses among the models of a checkpoint."""
    with reading(Path(path)) as file, malformed("the file"), collector_paused():
        if is_safetensors(file):
            model = artifact.read(Path(path))
        else:
            container = open_container(file)
            if isinstance(container, ZipContainer) and container.is_archive:
                model, _ = read_archive(container)
            else:
                model = read_checkpoint(container, key)
            file.seek(0)
            model.origin.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if key is not None and key != model.origin.key:
            raise Unsupported(f"it holds one model, and none under the key {key!r}", "Leave out --key.")
    model.path = str(path)
    return model


@contextmanager
def collector_paused() -> Iterator[None]:
    """Syntax trees are millions of objects that all stay alive. Searching them for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
