"""Finds the models in a `torch.package`. Its Python source is never run."""

import io
import re
from typing import Any

from qconvert import limits
from qconvert.errors import BadFile, Unsupported
from qconvert.formats.containers.files import head
from qconvert.formats.containers.records import Global, Record, Vocabulary, named_children, unpickle
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer, ZipMembers, open_zip
from qconvert.messages import listed
from qconvert.model.arrays import require
from qconvert.model.checks import fits
from qconvert.model.tree import Model, join, unused_name

MARKER = ".data/extern_modules"
SCRIPT_MODULE = "torch.jit._script.unpackage_script_module"
SCRIPTS = ".data/ts_code/"
CLASS_NAME = re.compile(rb"__torch__(?:\.\w+)*")


def is_package(file: io.BufferedReader) -> bool:
    return head(file).startswith(b"PK") and any(f"/{name}".endswith(f"/{MARKER}") for name in open_zip(file).namelist())


class Package(ZipContainer):
    """Acts as a checkpoint whose keys are the package's pickles, or after `choose`, as one model's archive."""

    kind = "torch.package"
    chosen: Record

    def __init__(self, file: io.BufferedReader) -> None:
        ZipMembers.__init__(self, file)
        self._storages: dict[tuple[str, str], SavedStorage] = {}
        self._reduced: dict[Any, Record] = {}
        self.vocabulary = Vocabulary()
        pickles = [name for name in self.members if not name.startswith(".data/") and self._is_pickle(name)]
        limits.PICKLE_BYTES.check(sum(self.members[name].file_size for name in pickles))
        self._resources = {name: self._unpickled(name) for name in pickles}

    def _top_folder(self) -> str:
        return min((name.removesuffix(MARKER) for name in self.names if name.endswith(MARKER)), key=len, default="")

    def files(self) -> dict[str, bytes]:
        """Returns the Python source, and the files that `save_text` and `save_binary` added."""
        names = (name for name in sorted(self.members) if name not in self._resources and name != "byteorder")
        return {name: self.read(name) for name in names if not name.startswith(".data/")}

    def scripted_models(self) -> dict[str, Record]:
        """Finds the scripted modules at any depth, by key. Each record's only argument names the module's folder."""
        models: dict[str, Record] = {}
        pending, seen = [(name, value, 0) for name, value in reversed(self._resources.items())], set()
        while pending:
            path, value, depth = pending.pop()
            if id(value) in seen or not isinstance(value, dict | list | tuple | Record):
                continue
            seen.add(id(value))
            limits.NESTING.check(depth)
            if isinstance(value, Record) and value.name == SCRIPT_MODULE:
                require(fits(value.args, tuple[str]), "it is damaged: a scripted module has no number")
                models[unused_name(path, models)] = value
                continue
            pending += [(join(path, str(name)), child, depth + 1) for name, child in reversed(named_children(value))]
        return models

    def choose(self, key: str | None) -> str | None:
        """Selects a scripted model and returns its key. Returns None if the package has no scripted model."""
        if not (models := self.scripted_models()):
            return None
        if key not in models and (key is not None or len(models) > 1):
            cause = "it holds several models" if key is None else f"it has no scripted model under the key {key!r}"
            raise Unsupported(cause, f"Choose one with --key: {listed(map(repr, models), 20)}.")
        key = key or next(iter(models))
        self.chosen = models[key]
        self.members = {name: each for name, each in self.members.items() if name.startswith((".data/", "byteorder"))}
        for name in ("data.pkl", "constants.pkl"):
            if member := self.members.get(f"{SCRIPTS}{self.chosen.args[0]}/{name}"):
                self.members[name] = member
        self.is_archive = True
        self._add_sources()
        return key

    def unpickle(self, name: str = "data") -> Any:
        return self._unpickled(f"{name}.pkl") if self.is_archive else self._resources

    def _add_sources(self) -> None:
        """Adds the source files that the chosen model uses, directly or not, from the folder that all models share."""
        pending = [self.read("data.pkl", limits.PICKLE_BYTES)]
        size = limits.Budget(limits.SOURCE_BYTES)
        while pending:
            for dotted in set(CLASS_NAME.findall(pending.pop())):
                parts = dotted.decode().split(".")
                # A pickle names the file itself. Source names a class or a function in it, or an enum's member.
                for name in (f"code/{'/'.join(parts[:end])}.py" for end in (None, -1, -2)):
                    if name not in self.members and SCRIPTS + name in self.members:
                        self.members[name] = self.members[SCRIPTS + name]
                        size.spend(self.members[name].file_size)
                        pending.append(self.read(name, limits.SOURCE_FILE_BYTES))

    def _is_pickle(self, name: str) -> bool:
        data = self.read(name) if self.members[name].file_size <= limits.PICKLE_BYTES.value else b""
        return re.match(rb"\x80[\x02-\x05]", data) is not None and data.endswith(b".")

    def _unpickled(self, member: str) -> Any:
        return unpickle(io.BytesIO(self.read(member, limits.PICKLE_BYTES)), self._persistent, self.vocabulary)

    def _persistent(self, identity: Any) -> Any:
        match identity:
            case ("reduce_package", int(number), Global() as maker, tuple(args)):
                return self._reduced.setdefault(number, Record(maker, args))
            case ("reduce_package", Global() as maker, tuple(args)):  # torch 1.9
                return Record(maker, args)
            case ("storage", kind, int(number), *rest):
                identity = ("storage", kind, f"{number}.storage", *rest)
            case ("reduce_package", *_):
                raise BadFile("it is damaged: a pickle refers to an object that is malformed")
        return self._storage(".data", self._storages, identity)


def drop_others_constants(model: Model) -> None:
    """Zeroes unused constants. In a package, a model's table also holds those of the models saved before it."""
    assert model.program is not None
    used = set(re.findall(r"CONSTANTS\.c(\d+)", "\n".join(model.program.texts.values())))
    model.constants = [value if str(index) in used else 0 for index, value in enumerate(model.constants)]
