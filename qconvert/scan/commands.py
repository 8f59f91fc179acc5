"""The commands that a scan suggests, as text that can be pasted into a POSIX shell."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple


class Command(NamedTuple):
    template: str
    suffix: str = ".safetensors"  # the suffix of the command's output


PACK = Command("qconvert pack {file}{key} -o {output}")
UNPACK_TENSORS = Command("qconvert unpack {file}{key} --to tensors -o {output}")
EXPORT = Command("qconvert export {file} -o {output}", ".onnx")
MIGRATE_PT2 = Command("qconvert migrate {file} -o {output}", ".migrated.pt2")
PULL_FROM_LFS = Command("git -C {folder} lfs pull")
GET_FROM_ANNEX = Command("git -C {folder} annex get")
UNZIP = Command("python -m zipfile -e {file} {output} && qconvert scan {output}", ".extracted")
UNTAR = Command("mkdir {output} && tar -xf {file} -C {output} && qconvert scan {output}", ".extracted")


def decompress(program: str) -> Command:
    return Command(f"{program} -dc < {{file}} > {{output}} && qconvert scan {{output}}", ".extracted")


class CommandWriter:
    """Writes out commands. Each gets an output path beside its input that no file or earlier command has taken."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def write(self, command: Command, file: Path, keys: Sequence[str | None], float_keys: Sequence[str | None]) -> str:
        lines, parts = [], [*((command, key) for key in keys), *((UNPACK_TENSORS, key) for key in float_keys)]
        for part, key in parts:
            output = self._free_output(file, key if len(parts) > 1 else None, part.suffix)
            paths = {"file": file, "output": output, "folder": file.parent}
            words = {name: quoted_path(path) for name, path in paths.items()}
            lines.append(part.template.format(**words, key="" if key is None else f" --key {quoted(key)}"))
        return " && ".join(lines)

    def _free_output(self, file: Path, key: str | None, suffix: str) -> Path:
        part = "." + re.sub(r"[^\w.-]", "_", key, flags=re.ASCII)[:40] if key else ""
        stems = chain([file.stem + part, file.name + part], (f"{file.stem}{part}.{number}" for number in count(2)))
        outputs = (file.parent / f"{stem}{suffix}" for stem in stems)
        output = next(each for each in outputs if not os.path.lexists(each) and _identity(each) not in self._taken)
        self._taken.add(_identity(output))
        return output


def _identity(path: Path) -> str:
    return os.path.abspath(path).lower()  # some file systems ignore case


def quoted_path(path: Path) -> str:
    """Quotes a path. A leading `./` keeps it from being taken for an option, or by tar for `host:path`."""
    return quoted(f"./{path}" if re.match(r"-|[^/]*:", str(path)) and not path.is_absolute() else str(path))


def quoted(text: str) -> str:
    """Quotes text as one shell word. Control characters become escapes, since they cannot be shown or pasted."""
    if text.isprintable():
        return shlex.quote(text)
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:  # a key can hold a surrogate that stands for no byte
        raw = text.encode(errors="replace")
    escaped = re.sub(rb"[^\w./ -]", lambda byte: b"\\%03o" % byte[0][0], raw)
    return f"$'{escaped.decode()}'"
