"""Finds the files that the newest torch no longer loads, and the command that rescues each. It imports no torch."""

import os
import re
from dataclasses import replace
from pathlib import Path

from qconvert.errors import QconvertError
from qconvert.formats.containers import shard_index
from qconvert.formats.containers.checkpoints import open_shards
from qconvert.formats.containers.files import head, reading
from qconvert.formats.containers.torch_files import STREAM_START, StreamContainer
from qconvert.formats.reader import collector_paused
from qconvert.messages import counted
from qconvert.scan.checkpoints import examine_checkpoint
from qconvert.scan.commands import PULL_FROM_LFS
from qconvert.scan.findings import Finding, NoModel, is_named_as_model, unreadable
from qconvert.scan.signatures import examine_by_signature
from qconvert.scan.zip_files import examine_zip

__all__ = ["examine"]
# Matches a file's name and kind. Data sets come in numbered parts too, and need no index.
MAY_BE_SHARD = re.compile(r"(?i)(model|weights|quantized|torchao|bitsandbytes).*(state dict|checkpoint|safetensors)$")


def examine(path: Path) -> Finding | NoModel:
    """Classifies a file. An unreadable file gives a finding, and raises no error."""
    try:
        path = shard_index.model_file(path) if shard_index.SHARD_NAME.search(path.name) else path
        with collector_paused():
            found = _examine_shards(path) if shard_index.is_index(path) else _examine_file(path)
        if isinstance(found, Finding) and MAY_BE_SHARD.search(f"{path.name} {found.kind}"):
            shard_index.refuse_lone_shard(path)
    except QconvertError as error:
        is_broken_link = os.path.islink(path) and not os.path.exists(path)
        return NoModel.BROKEN_LINK if is_broken_link and not is_named_as_model(path.name) else unreadable(error)
    return NoModel.NAMED_AS_MODEL if found is NoModel.OTHER and is_named_as_model(path.name) else found


def _examine_file(path: Path) -> Finding | NoModel:
    with reading(path) as file:
        start = head(file)
        if start.startswith(b"PK\3\4"):
            return examine_zip(file, path.name)
        if STREAM_START.match(start):
            return examine_checkpoint(StreamContainer(file))
        return examine_by_signature(file, path)


def _examine_shards(index: Path) -> Finding | NoModel:
    try:
        with open_shards(index) as shards:
            found = examine_checkpoint(shards)
    except QconvertError as error:
        return unreadable(error, "index of shards", PULL_FROM_LFS if "Git LFS pointer" in error.cause else None)
    if isinstance(found, Finding) and found.status != "unreadable":
        return replace(found, kind=f"{found.kind}, in {counted(len(shards.parts), 'shard')}")
    return found
