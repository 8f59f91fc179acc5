"""Finds the files of a model in shards. The names in an index are only matched against its folder's listing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qconvert.errors import BadFile, QconvertError, Unsupported, about
from qconvert.messages import listed
from qconvert.model.arrays import require
from qconvert.model.checks import entry, json_object

INDEX_NAME = re.compile(r"\.(safetensors|bin|pth?)\.index(\.[^.]+)?\.json\Z")
SHARD_NAME = re.compile(r"[-_](\d{5,9})-of-(\d{5,9})(\.[^.]+)?\.(safetensors|bin|pth?)\Z")
# In the order in which transformers looks for them.
USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
MOST_LINKS, LARGEST_INDEX = 40, 256 << 20


def is_index(path: Path) -> bool:
    return INDEX_NAME.search(path.name) is not None


def weight_map(index: Path) -> dict[str, str]:
    """Returns the name of each key's shard."""
    with about(file=index):
        if not (os.path.isfile(index) and os.access(index, os.R_OK)):
            raise BadFile("it cannot be read", "Check its path and permissions.")
        require(index.stat().st_size <= LARGEST_INDEX, "it is too large for an index of shards")
        return entry(json_object(index.read_bytes(), "the index"), "weight_map", dict[str, str])


def shards(index: Path, places: dict[str, str]) -> list[Path]:
    """Returns the files that the index names in `places`. Raises BadFile unless they are all of the model."""
    names, present = sorted(set(places.values())), {each.name: each for each in _listing(index.parent)}
    if missing := [name for name in names if name not in present]:
        raise BadFile(f"its folder lacks the shard {listed(missing, 5)}", "Put every shard beside the index.")
    totals = {int(match[2]) for name in names if (match := SHARD_NAME.search(name))}
    if not names or totals - {len(names)}:
        raise BadFile(f"the index names {len(names)} of {max(totals, default='its')} shards")
    return [present[name] for name in names]


def refuse_lone_shard(path: Path) -> None:
    for link in _links(path):
        if (match := SHARD_NAME.search(link.name)) and int(match[2]) > 1:
            raise BadFile(
                f"it is shard {int(match[1])} of {int(match[2])}, and no index beside it names it",
                "Put it beside the other shards and their index, such as model.safetensors.index.json, and give it by "
                "its path. If it is a whole model, rename it.",
            )


class Indexes:
    """Finds the index that names a file. It looks at each folder once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[Path]]] = {}

    def naming(self, path: Path) -> list[Path]:
        """Links are followed one at a time: in Hugging Face's cache, the index is beside a link and not its target."""
        for link in _links(path):
            if link.parent not in self._folders:
                self._folders[link.parent] = _indexes_by_shard(link.parent)
            if found := self._folders[link.parent].get(link.name):
                return found
        return []


def model_file(path: Path) -> Path:
    """The file that stands for the whole model: a shard's index, a folder's weights, or else `path` itself."""
    if os.path.isdir(path):
        inside = _listing(path)
        usual = [each for name in USUAL_NAMES for each in inside if each.name == name]
        found = usual[:1] or list(filter(is_index, inside))
        return model_file(found[0]) if len(found) == 1 and not os.path.isdir(found[0]) else path
    if len(found := Indexes().naming(path)) > 1:
        with about(file=path):
            raise Unsupported(f"it is a shard of several models: {listed(found)}", "Give one of those indexes.")
    return found[0] if found else path


def whole_models(files: Iterable[Path]) -> list[Path]:
    """Puts each shard's index in its place, once. So it does for the file that a shard is a link to."""
    indexes = Indexes()
    named = {file: indexes.naming(file) for file in files}
    targets = {os.path.realpath(file): found for file, found in named.items() if found}
    found = (each for file in named for each in named[file] or targets.get(os.path.realpath(file), [file]))
    return list({os.path.abspath(each): each for each in found}.values())


def model_parts(path: Path) -> list[Path]:
    """Every file that reading `path` may open."""
    parts = {path}
    with suppress(QconvertError):
        parts.add(whole := model_file(path))
        if is_index(whole):
            names = set(weight_map(whole).values())
            parts |= {each for each in _listing(whole.parent) if each.name in names}
    return sorted(parts)


def _indexes_by_shard(folder: Path) -> dict[str, list[Path]]:
    names, found = _names(folder), defaultdict(list)
    for index in (folder / name for name in names if name.endswith(".json") and INDEX_NAME.search(name)):
        try:
            named = set(weight_map(index).values())
        except QconvertError:  # it stands for the shards that are named like it, and reading it gives the cause
            stem = index.name.partition(".")[0]
            named = {name for name in names if name.startswith(stem) and SHARD_NAME.search(name)}
        for name in named - {index.name}:
            found[name].append(index)
    return found


def _names(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        return sorted(os.listdir(folder))
    return []


def _listing(folder: Path) -> list[Path]:
    return [folder / name for name in _names(folder)]


def _links(path: Path) -> list[Path]:
    chain = [path]
    while os.path.islink(chain[-1]) and len(chain) < MOST_LINKS:
        chain.append(chain[-1].parent / os.readlink(chain[-1]))
    return chain
