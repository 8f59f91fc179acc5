"""Opens a checkpoint in any of its forms: a file of `torch.save`, a safetensors file, or shards of either."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

from qconvert.errors import BadFile, QconvertError, about
from qconvert.formats.containers import shard_index, torchao
from qconvert.formats.containers.files import in_natural_order, is_safetensors, reading
from qconvert.formats.containers.records import ORDERED_DICT, Record, Vocabulary, mapping
from qconvert.formats.containers.safetensors_file import PlainTensors, SafetensorsContainer
from qconvert.formats.containers.torch_files import Container, SavedStorage, StreamContainer, open_container
from qconvert.messages import counted, listed
from qconvert.model.arrays import require

SAME_SAVE = "Take the index and all shards from one save of the model."


class WholeSafetensors(SafetensorsContainer):
    def unpickle(self, name: str = "data") -> PlainTensors:
        return _state_dict(super().unpickle(), self.metadata)


class Shards(Container):
    """The parts of one state dict. As in a single file, a tensor's bytes are read on first use."""

    def __init__(self, places: dict[str, str], parts: dict[Path, Container]) -> None:
        self.places, self.parts = places, parts
        self.kind = f"{listed(part.kind for part in parts.values())} in {counted(len(parts), 'shard')}"
        self.is_before_2_1 = any(part.is_before_2_1 for part in parts.values())

    def unpickle(self, name: str = "data") -> Any:
        entries: dict[Any, Any] = {}
        found: dict[Any, str] = {}
        versions: dict[Any, Any] = {}
        metadata: dict[str, str] = {}
        self.vocabulary, self.storages = Vocabulary(), []
        for path, part in self.parts.items():
            with in_shard(path):
                saved = part.unpickle()
                is_more = isinstance(part, StreamContainer) and part.unread_bytes
                require(mapping(saved) is not None and not is_more, "it holds something other than one state dict")
            for key, value in (mapping(saved) or {}).items():
                if not isinstance(key, str) or key not in self.places:
                    what = key if isinstance(key, str) else "a key that is not a string"
                    raise BadFile(f"its shard {path.name} holds {what}, which the index lacks", SAME_SAVE)
                if key in found:
                    raise BadFile(f"{key} is in two shards, {found[key]} and {path.name}", SAME_SAVE)
                entries[key], found[key] = value, path.name
            versions |= mapping((mapping(getattr(saved, "state", None)) or {}).get("_metadata")) or {}
            metadata |= part.metadata if isinstance(part, SafetensorsContainer) else {}
            self.vocabulary.globals |= part.vocabulary.globals
            self.storages += part.storages
            for storage in part.storages:
                storage.load = partial(_loaded, path, replace(storage))
        for key, shard in self.places.items():
            if found.get(key) != shard:
                raise BadFile(f"its shard {shard} lacks {key}, which the index puts there", SAME_SAVE)
        if all(isinstance(part, SafetensorsContainer) for part in self.parts.values()):
            return _state_dict(entries, metadata)  # only now, since a weight of torchao can span shards
        return Record(ORDERED_DICT, (), entries=entries, state={"_metadata": versions})


def open_checkpoint(file: BufferedReader, path: Path) -> Container:
    """Opens a file that is to hold a whole model. It may also be a TorchScript archive."""
    container = WholeSafetensors(file) if is_safetensors(file) else open_container(file)
    if not container.is_archive:
        shard_index.refuse_lone_shard(path)
    return container


@contextmanager
def open_shards(index: Path) -> Iterator[Shards]:
    places, parts = shard_index.weight_map(index), {}
    with about(file=index), ExitStack() as files:
        for path in shard_index.shards(index, places):
            with in_shard(path), reading(path):  # for its checks, without giving later errors this shard's name
                file = files.enter_context(path.open("rb"))
                parts[path] = SafetensorsContainer(file) if is_safetensors(file) else open_container(file)
                require(not parts[path].is_archive, "it is TorchScript, and not a part of a state dict")
        yield Shards(places, parts)


@contextmanager
def in_shard(path: Path) -> Iterator[None]:
    """Names the shard in an error's cause, since the error's file is the index."""
    try:
        yield
    except QconvertError as error:
        error.cause, error.file = f"its shard {path.name}: {error.cause}", None
        raise


def _state_dict(tensors: dict[str, Any], metadata: dict[str, str]) -> PlainTensors:
    return PlainTensors(in_natural_order(torchao.from_safetensors(tensors, metadata)))  # the format keeps no order


def _loaded(path: Path, storage: SavedStorage) -> bytes | memoryview:
    with in_shard(path):
        return storage.load()
