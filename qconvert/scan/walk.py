"""Lists the files under some paths, and accounts for everything that it leaves out."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qconvert.errors import BadFile
from qconvert.formats.containers.shard_index import whole_models
from qconvert.scan.findings import Finding, unreadable


@dataclass
class FoundFiles:
    files: list[Path] = field(default_factory=list)
    unreadable_folders: dict[Path, Finding] = field(default_factory=dict)
    skipped: dict[tuple[str, str], list[Path]] = field(default_factory=lambda: defaultdict(list))  # by noun and reason


def list_files(paths: Sequence[Path]) -> FoundFiles:
    """Lists each file once, even if the paths overlap. A path that the user gave is never skipped.

    An index stands for its shards.
    """
    found, given = FoundFiles(), set(map(os.path.abspath, paths))

    def add_unreadable(error: OSError) -> None:
        cause = BadFile(f"it cannot be listed ({error.strerror})", "Check its permissions.")
        found.unreadable_folders[Path(error.filename)] = unreadable(cause, "folder")

    def is_taken(path: Path, noun: str, reason: str | None) -> bool:
        if os.path.abspath(path) in given:
            return False  # the user gave this path too, so the outer loop handles it
        if reason:
            found.skipped[noun, reason].append(path)
        return not reason

    for path in {os.path.abspath(each): each for each in paths}.values():
        if not os.path.isdir(path):
            found.files.append(path)
            continue
        for parent, folders, names in os.walk(path, onerror=add_unreadable):
            inside = {name: Path(parent, name) for name in (*folders, *names)}
            folders[:] = [name for name in folders if is_taken(inside[name], "folder", _why_not_enter(inside[name]))]
            found.files += [
                inside[name] for name in names if is_taken(inside[name], "file", _why_not_open(inside[name]))
            ]
    found.files = sorted(whole_models(found.files))
    return found


def _why_not_enter(folder: Path) -> str | None:
    if folder.name.startswith("."):
        return "with a hidden name"
    return "behind a symbolic link" if os.path.islink(folder) else None


def _why_not_open(file: Path) -> str | None:
    """Only regular files are opened, since reading a pipe can wait forever."""
    return "of a special type, such as a pipe" if os.path.exists(file) and not os.path.isfile(file) else None
