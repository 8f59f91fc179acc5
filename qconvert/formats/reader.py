"""Reads any supported model file into a `Model`."""

import gc
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from io import BufferedReader, BytesIO
from pathlib import Path
from threading import Event
from typing import IO

from qconvert.errors import Unsupported, about
from qconvert.folding import folded_program
from qconvert.formats import artifact
from qconvert.formats.checkpoint.other_entries import Checkpoint, kept_entries
from qconvert.formats.checkpoint.search import read_checkpoint
from qconvert.formats.containers import shard_index
from qconvert.formats.containers.checkpoints import Shards, open_checkpoint, open_shards
from qconvert.formats.containers.files import is_safetensors, name_of, reading, remaining_bytes, safetensors_header
from qconvert.formats.containers.package import Package, drop_others_constants, is_package
from qconvert.formats.containers.torch_files import Container, StreamContainer, ZipContainer
from qconvert.formats.pt2.container import Pt2Container, is_pt2
from qconvert.formats.pt2.model import read_model
from qconvert.formats.torchscript.archive import read_archive
from qconvert.model import Model

# Large, because the hashing thread must reacquire the GIL after each chunk.
HASH_CHUNK_BYTES = 8 << 20
# The artifact's key in the metadata, or else the start of its value.
ARTIFACT_MARK = re.compile(rb'"%s"\s*:\s*"|\\"format_version\\":\d+,\\"checksum\\"' % artifact.METADATA_KEY.encode())


def read(path: str | os.PathLike[str] | IO[bytes], *, key: str | None = None, whole: bool = False) -> Model:
    """Read a quantized PyTorch file or an artifact. `key` chooses among the models of a checkpoint or a package.

    A model in shards is read whole, from its index, its folder or any shard.
    With `whole` and without a key, the result also has the file's other entries.
    """
    if isinstance(path, str | os.PathLike) and (found := shard_index.model_file(Path(path))) != Path(path):
        path = found
    name = str(path) if isinstance(path, str | os.PathLike) else name_of(path)
    whole = whole and key is None
    with _opened(path, name) as (container, sources), collector_paused():
        if container is None:
            model = artifact.read(sources[0])
            model.others = model.others if whole else None
        else:
            with _hashing(sources) as sha256:
                model = _read_container(container, Path(name), key, whole)
                model.origin.sha256 = sha256.result()
            for each in (*(container.parts.values() if isinstance(container, Shards) else ()), container):
                vars(each).clear()  # break the cycle with its storages, so that their bytes are freed at once
        _check_key(model, key)
    model.path = name
    return model


def is_artifact(file: BufferedReader) -> bool:
    """Looks only at the header's text, so a damaged artifact counts too."""
    return is_safetensors(file) and ARTIFACT_MARK.search(safetensors_header(file)) is not None


def is_other_safetensors(path: Path) -> bool:
    """Whether another program's weights are there, which an artifact must not replace."""
    if not os.path.isfile(path):
        return False
    with reading(path) as file:
        return is_safetensors(file) and not is_artifact(file)


@contextmanager
def opened(path: Path) -> Iterator[Container | Pt2Container | None]:
    """Yields the container of the whole model that `path` stands for, or None for an artifact."""
    with _opened(path := shard_index.model_file(path), str(path)) as (container, _):
        yield container


def _check_key(model: Model, key: str | None) -> None:
    if key and key != model.origin.key:
        remedy = "`unpack --to state-dict` gives its whole checkpoint back." if model.others else ""
        raise Unsupported(f"it holds one model, and none under the key {key!r}", f"Leave out --key. {remedy}")


@contextmanager
def _opened(
    path: str | os.PathLike[str] | IO[bytes], name: str
) -> Iterator[tuple[Container | Pt2Container | None, Sequence[Path | bytes]]]:
    """Also yields the paths or the bytes of the container's files, from which a second reader can start."""
    if not isinstance(path, str | os.PathLike):
        with about(file=name):
            content = remaining_bytes(path)
            yield _container(BufferedReader(BytesIO(content)), Path(name)), [content]
    elif shard_index.is_index(Path(path)):
        with open_shards(Path(path)) as shards:
            yield shards, list(shards.parts)
    else:
        with reading(Path(path)) as file:
            yield _container(file, Path(path)), [Path(path)]


def _container(file: BufferedReader, path: Path) -> Container | Pt2Container | None:
    if is_artifact(file):
        return None
    return Pt2Container(file) if is_pt2(file) else Package(file) if is_package(file) else open_checkpoint(file, path)


def _read_container(container: Container | Pt2Container, path: Path, key: str | None, whole: bool) -> Model:
    if isinstance(container, Pt2Container):
        return read_model(container)
    if isinstance(container, Package):
        return _read_package(container, path, key, whole)
    if isinstance(container, ZipContainer) and container.is_archive:
        model, _ = read_archive(container)
        model.path = str(path)
        model = folded_program(model)
    else:
        model = read_checkpoint(container, key, whole)
    if whole and isinstance(container, ZipContainer):
        model.extra_files = container.added_files() | container.extra_files()
    if whole and isinstance(container, StreamContainer) and container.unread_bytes:
        raise Unsupported(
            f"{container.unread_bytes:,} more bytes follow the saved object, as from a second torch.save to the file",
            f"Save each object to a file of its own. Or take this model alone with --key {model.origin.key or ''!r}.",
        )
    return model


def _read_package(package: Package, path: Path, key: str | None, whole: bool) -> Model:
    pickles, files = package.unpickle(), package.files() if whole else {}
    if (scripted_key := package.choose(key)) is None:
        model = read_checkpoint(package, key, whole)
    else:
        model, _ = read_archive(package)
        model.path, model.origin.key = str(path), scripted_key
        drop_others_constants(model)
        model = folded_program(model)
        if whole and list(pickles) != [scripted_key]:
            model.others = kept_entries(Checkpoint(pickles, package.chosen), scripted_key)
    model.extra_files = files
    return model


@contextmanager
def _hashing(sources: Sequence[Path | bytes]) -> Iterator[Future[str]]:
    """Compute one SHA-256 of the files in a background thread, since hashing takes as long as reading the tensors."""
    stop = Event()

    def digest() -> str:
        sha256 = hashlib.sha256()
        for source in sources:
            if isinstance(source, bytes):
                sha256.update(source)
                continue
            chunk = memoryview(bytearray(min(source.stat().st_size, HASH_CHUNK_BYTES)))
            with source.open("rb", buffering=0) as file:
                while not stop.is_set() and (size := file.readinto(chunk)):
                    sha256.update(chunk[:size])
        return sha256.hexdigest()

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(digest)
        finally:
            stop.set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Scanning the millions of live syntax tree nodes would double the reading time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
