"""The two containers of PyTorch files, zip files and pickle streams. Sizes and CRCs are checked here."""

import io
import re
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from qconvert import limits
from qconvert.errors import BadFile, Unsupported, summary
from qconvert.formats.containers import wrong_format
from qconvert.formats.containers.files import head
from qconvert.formats.containers.records import Global, Vocabulary, unpickle
from qconvert.messages import listed
from qconvert.model.arrays import Array, named_dtype, require
from qconvert.model.checks import fits

STREAM_MAGIC = 0x1950A86A20F9469CFC6C
STREAM_START = re.compile(rb"\x80.(\x95.{8})?\x8a\n" + re.escape(STREAM_MAGIC.to_bytes(10, "little")), re.DOTALL)
FIRST_STREAM_BYTES = 1 << 17
ALLOWED_COMPRESSION_RATIO = 32
# zipfile raises these for a damaged file.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)

VERSION_MEMBERS = ("version", ".data/version")
# The members that torch itself writes.
TORCHS_MEMBER = re.compile(
    r"(data|constants|bytecode|traced_inputs)(\.pkl|/.*)|(code|extra|\.data)/.*|\w*debug\w*\.pkl"
    r"|version|byteorder|\.format_version|\.storage_alignment",
    re.DOTALL,
)

STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "QUInt4x2Storage": "uint8",
    "QUInt2x4Storage": "uint8",
    "UntypedStorage": "uint8",
}
# The storage class for each dtype. Reversed, so that the non-quantized class, which is listed first, wins.
PLAIN_STORAGES = {dtype: name for name, dtype in reversed(STORAGE_TYPES.items())}
# Newer dtypes have no storage class. Such a tensor is saved as an UntypedStorage and a dtype.
FLOAT8_DTYPES = [f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
UNTYPED_DTYPES = ["uint16", "uint32", "uint64", *FLOAT8_DTYPES]
NARROW_STORAGES = {"QUInt4x2Storage": 4, "QUInt2x4Storage": 2}


@dataclass(eq=False)
class SavedStorage:
    """A torch storage. Its bytes are read on first use, so unused parts of a checkpoint cost nothing."""

    kind: Global
    key: str
    location: str
    count: int
    load: Callable[[], bytes | memoryview]
    big_endian: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind.name not in STORAGE_TYPES:
            raise Unsupported(f"it holds a tensor in a {self.kind}", "Save the model with tensors of common dtypes.")
        return named_dtype(STORAGE_TYPES[self.kind.name])

    def check_size(self, size: int) -> None:
        # A 4-bit or 2-bit storage's `count` may be in values, not bytes. The decoder checks each tensor's bounds.
        needed = 0 if self.kind.name in NARROW_STORAGES else self.count * self.dtype.itemsize
        if size < needed:
            raise BadFile(f"the storage {self.key} is too short: it has {size} bytes and needs {needed}")

    @cached_property
    def data(self) -> Array:
        return self.read()

    def read(self) -> Array:
        """Return the elements, little-endian. Unlike `data`, this does not cache them."""
        if "data" in vars(self):
            return self.data
        raw = self.load()
        self.check_size(len(raw))
        elements = np.frombuffer(raw, self.dtype, len(raw) // self.dtype.itemsize)
        return elements.byteswap() if self.big_endian else elements


class Container(ABC):
    kind: str
    is_archive = False
    is_before_2_1 = False  # a zip file without the `byteorder` record that torch 2.1 added
    # Each call of `unpickle` sets these two.
    vocabulary: Vocabulary
    storages: Collection[SavedStorage]

    @abstractmethod
    def unpickle(self, name: str = "data") -> Any:
        """Return the saved object as `Record`s, with a `SavedStorage` in each tensor's record."""


class ZipMembers(ABC):
    """A zip file that torch wrote. The keys of `members` are relative to its top folder, whatever that is called."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.zip = open_zip(file)
        self.names = [name for name in self.zip.namelist() if not is_ignored_member(name)]
        self.top = top = self._top_folder()
        self.members = {name[len(top) :]: self.zip.getinfo(name) for name in self.names if name.startswith(top)}

    @abstractmethod
    def _top_folder(self) -> str: ...

    def read(self, name: str, limit: limits.Limit | None = None) -> bytes:
        require(name in self.members, f"its member {name} is missing")
        if limit:
            limit.check(self.members[name].file_size)
        return read_member(self.zip, self.members[name])

    @cached_property
    def is_big_endian(self) -> bool:
        return "byteorder" in self.members and self.read("byteorder") == b"big"

    def extra_files(self) -> dict[str, bytes]:
        """Returns the files that the caller of `torch.jit.save` or `torch.export.save` stored beside the model."""
        names = (name for name in sorted(self.members) if name.startswith("extra/"))
        return {name.removeprefix("extra/"): self.read(name) for name in names}

    def zip_fault(self) -> str | None:
        """Returns why torch's zip reader refuses the file, as it may after the file was extracted and zipped again."""
        if self.top.count("/") != 1 or not all(name.startswith(self.top) for name in self.zip.namelist()):
            return "torch opens a zip file only if all of it lies in one top folder"
        return None if self.members.keys() & VERSION_MEMBERS else "it lacks the version record that torch requires"


class ZipContainer(ZipMembers, Container):
    """A zip checkpoint or a TorchScript archive."""

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self.is_archive = "constants.pkl" in self.members or any(name.startswith("code/") for name in self.members)
        self.is_before_2_1 = "byteorder" not in self.members
        archive_kind = "mobile archive" if "bytecode.pkl" in self.members else "TorchScript archive"
        self.kind = archive_kind if self.is_archive else "zip checkpoint"

    def _top_folder(self) -> str:
        tops = [name.removesuffix("data.pkl") for name in self.names if f"/{name}".endswith("/data.pkl")]
        wrong_format.reject_foreign_zip([name for name in self.names if not tops or "/extra/" not in name])
        if not tops:
            cause = f"it is a zip file of {listed(self.names, 5) or 'nothing'}, not a model"
            raise BadFile(cause, wrong_format.EXTRACT)
        return min(tops, key=len)

    def added_files(self) -> dict[str, bytes]:
        """Returns the members that someone added to the zip file later, within the model's folder or outside it."""
        torchs = {member.filename for name, member in self.members.items() if TORCHS_MEMBER.fullmatch(name)}
        return {name: read_member(self.zip, self.zip.getinfo(name)) for name in sorted(set(self.names) - torchs)}

    def unpickle(self, name: str = "data") -> Any:
        storages: dict[tuple[str, str], SavedStorage] = {}
        stream = io.BytesIO(self.read(f"{name}.pkl", limits.PICKLE_BYTES))
        self.vocabulary, self.storages = Vocabulary(), storages.values()
        return unpickle(stream, partial(self._storage, name, storages), self.vocabulary)

    def _storage(self, folder: str, storages: dict[tuple[str, str], SavedStorage], identity: Any) -> SavedStorage:
        kind, key, location, count = storage_fields(identity)
        member = f"{folder}/{key}"
        made = SavedStorage(
            kind, member, location, count, lambda: self.read(member) if count else b"", self.is_big_endian
        )
        # Share one SavedStorage per member, so it is read once. Only an empty member may serve several dtypes.
        return storages.setdefault((key, kind.name if count == 0 else ""), made)


class StreamContainer(Container):
    """The format of `torch.save` before 1.6: five pickles, then each storage's element count and bytes."""

    kind = "pickle stream"
    unread_bytes = 0  # after the saved object, as from a second torch.save to the same file
    has_user_source = False  # whether torch saved the source code of a module class that is not its own

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)

    def unpickle(self, name: str = "data") -> Any:
        """The file does not say where its pickles end, so this tries longer and longer parts of it."""
        size, most = FIRST_STREAM_BYTES, limits.PICKLE_BYTES.value
        while True:
            stream = io.BytesIO(head(self._file, size := min(size, most, self._size)))
            try:
                return self._unpickled(stream)
            except BadFile:
                if stream.tell() < size or size == self._size:
                    raise
            limits.PICKLE_BYTES.check(size + 1)
            size *= 8

    def _unpickled(self, stream: io.BytesIO) -> Any:
        storages: dict[str, SavedStorage] = {}
        starts: dict[str, int] = {}

        def storage(identity: Any) -> Any:
            match identity:
                case ("module", module_class, *_):  # the rest is the class's source code, which is not needed
                    self.has_user_source |= not str(module_class).startswith("torch.")
                    return module_class
            kind, key, location, count = storage_fields(identity)
            return storages.setdefault(key, SavedStorage(kind, key, location, count, partial(load, key)))

        def load(key: str) -> bytes:
            self._file.seek(starts[key])
            if int.from_bytes(self._file.read(8), "little") != storages[key].count:
                raise BadFile(f"it is damaged: the storage {key} does not have the size that its tensors give")
            return self._file.read(storages[key].count * storages[key].dtype.itemsize)

        self.vocabulary, self.storages = Vocabulary(), storages.values()
        _magic, _protocol, _system, saved, keys = (unpickle(stream, storage, self.vocabulary) for _ in range(5))
        if not fits(keys, list[str]) or set(keys) != set(storages):
            raise BadFile("it is damaged: its list of storages does not match its tensors")
        position = stream.tell()
        for key in keys:
            starts[key], position = position, position + 8 + storages[key].count * storages[key].dtype.itemsize
            if position > self._size:
                raise BadFile(f"it is truncated or damaged: it ends within the storage {key}")
        self.unread_bytes = self._size - position
        return saved


def open_container(file: io.BufferedReader) -> Container:
    """Detect the container from the file's first bytes, never from its extension."""
    start = head(file)
    if start.startswith(b"PK"):
        return ZipContainer(file)
    if STREAM_START.match(start):
        return StreamContainer(file)
    raise wrong_format.foreign_file(start)


def parse_zip(file: io.BufferedReader) -> zipfile.ZipFile:
    """Opens a zip file without applying the limits of `open_zip`."""
    with zip_errors("the zip file is truncated or damaged"):
        return zipfile.ZipFile(file)


def open_zip(file: io.BufferedReader) -> zipfile.ZipFile:
    opened = parse_zip(file)
    limits.ZIP_MEMBERS.check(len(opened.infolist()))
    check_inflated(sum(member.file_size for member in opened.infolist()), file.seek(0, io.SEEK_END))
    return opened


def check_inflated(inflated_bytes: int, file_bytes: int) -> None:
    limits.INFLATED_BYTES.check(inflated_bytes - ALLOWED_COMPRESSION_RATIO * file_bytes)


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise BadFile("its members are encrypted, or compressed by an unusual method", "Zip it again with deflate.")
    if getattr(member, "CRC", None) == 0:  # torch.save can skip CRCs; zipfile then must not check them
        del member.CRC
    with member_errors(member):
        return archive.open(member)


def member_errors(member: zipfile.ZipInfo) -> AbstractContextManager[None]:
    return zip_errors(f"its member {member.filename} is damaged")


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with open_member(archive, member) as stream, member_errors(member):
        data = stream.read(member.file_size)  # bounded, in case the header understates the size
        if len(data) < member.file_size:
            raise EOFError("it is cut short")
        return data


@contextmanager
def zip_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise BadFile(f"{cause} ({summary(error)})") from error


def storage_fields(identity: Any) -> tuple[Global, str, str, int]:
    match identity:
        case ("storage", Global() as kind, str(key), str(location), int(count), *view) if (
            not any(view) and 0 <= count < 2**63
        ):
            return kind, key, location, count
    raise BadFile("it is damaged: a tensor refers to something other than a storage")


def is_ignored_member(name: str) -> bool:
    """Whether to ignore this zip member: a folder, macOS metadata, or a path that contains `..`."""
    parts = re.split(r"[/\\]", name)
    return parts[-1] in ("", ".DS_Store") or "__MACOSX" in parts or ".." in parts or parts[-1].startswith("._")
