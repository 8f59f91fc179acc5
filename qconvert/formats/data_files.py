"""Opens a file of inputs that may be larger than memory. Its arrays are mapped, or streamed if they are compressed."""

import json
import math
import mmap
import os
import struct
import zipfile
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np

from qconvert import limits
from qconvert.formats import tensor_files
from qconvert.formats.containers.files import head, in_natural_order, is_safetensors, reading
from qconvert.formats.containers.torch_files import (
    ZipContainer,
    check_inflated,
    member_errors,
    open_member,
    parse_zip,
    read_member,
)
from qconvert.formats.tensor_files import array_in, npy_header
from qconvert.model.arrays import Array, require

CHUNK_BYTES = 1 << 20
LOCAL_HEADER = struct.Struct("<26xHH")  # a zip member's header ends with the lengths of the next two fields


class StreamedArray:
    """A compressed array. Its rows are cheap to read only in order."""

    def __init__(
        self,
        stream: IO[bytes],
        member: zipfile.ZipInfo,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        file_bytes: int,
    ) -> None:
        self._stream, self._member, self._start = stream, member, stream.tell()
        self.shape, self.dtype, self._file_bytes = shape, dtype, file_bytes

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        check_inflated((stop - start) * row_bytes, self._file_bytes)
        with member_errors(self._member):
            self._stream.seek(self._start + start * row_bytes)
            content = self._stream.read((stop - start) * row_bytes)
        require(len(content) == (stop - start) * row_bytes, "it is truncated: it ends within an array")
        return array_in(content, 0, (stop - start, *self.shape[1:]), False, self.dtype)


class DataFile:
    """`values` is like the result of `read_values`, but the caller must pass each slice of an array to `usable`."""

    def __init__(self, path: Path, closing: ExitStack) -> None:
        self.path = path
        self._mapping: mmap.mmap | None = None
        self._held_bytes = 0  # counts the arrays in a .npz that are not streamed
        with reading(path):
            # The file stays open outside `reading`, which would otherwise blame it for any later OSError.
            self._file = closing.enter_context(path.open("rb"))
            self._file_bytes = self._file.seek(0, os.SEEK_END)
            self.values = tensor_files.in_argument_order(self._values(self._file))

    def release(self) -> None:
        """Give back the pages that were read. They would otherwise count as this process's memory."""
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | memoryview:
        """Returns a member's bytes, as a view of the memory map if the member is not compressed."""
        if member.compress_type != zipfile.ZIP_STORED:
            return read_member(archive, member)
        with open_member(archive, member) as stream, member_errors(member):
            length = sum(map(len, iter(lambda: stream.read(CHUNK_BYTES), b"")))  # reading it checks its CRC
            start = member.header_offset + LOCAL_HEADER.size
            start += sum(LOCAL_HEADER.unpack_from(self._mapped(), member.header_offset))
        require(length == member.file_size, f"its member {member.filename} is cut short")
        return self._mapped()[start : start + length]

    def _mapped(self) -> memoryview:
        if self._mapping is None:
            self._mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(self._mapping)

    def _values(self, file: BufferedReader) -> dict[str, Any]:
        start = head(file)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            header = npy_header(file, len(self._mapped()))
            return {"arr_0": array_in(self._mapped(), file.tell(), *header)}
        if is_safetensors(file):
            return self._safetensors()
        if not start.startswith(b"PK"):
            return tensor_files.read_values(self.path)
        # The limit of `open_zip` would count streamed arrays too, and one-hot labels shrink a thousandfold.
        archive = parse_zip(file)
        limits.ZIP_MEMBERS.check(len(archive.infolist()))
        if all(name.endswith(".npy") for name in archive.namelist()):
            return {member.filename[:-4]: self._npy_member(archive, member) for member in archive.infolist()}
        return tensor_files.saved_values(_MappedCheckpoint(file, self))

    def _npy_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array | StreamedArray:
        stream = open_member(archive, member)
        shape, fortran_order, dtype = npy_header(stream, member.file_size)
        if member.compress_type != zipfile.ZIP_STORED and shape and not fortran_order:
            return StreamedArray(stream, member, shape, dtype, self._file_bytes)
        self._held_bytes += member.file_size
        check_inflated(self._held_bytes, self._file_bytes)
        with stream:
            return array_in(self.member(archive, member), stream.tell(), shape, fortran_order, dtype)

    def _safetensors(self) -> dict[str, Array]:
        """safetensors validates the header. We map the file ourselves, so that `release` can free the pages."""
        content, found = self._mapped(), {}
        start = 8 + int.from_bytes(content[:8], "little")
        with tensor_files.checked_safetensors(self.path) as file:
            header, names = json.loads(bytes(content[8:start])), file.keys()
            for name in names:
                shape, offset = tuple(header[name]["shape"]), start + header[name]["data_offsets"][0]
                is_small = math.prod(shape) <= 1
                dtype = (file.get_tensor(name) if is_small else file.get_slice(name)[(slice(1),) * len(shape)]).dtype
                found[name] = array_in(content, offset, shape, False, dtype)
        return in_natural_order(found)


class _MappedCheckpoint(ZipContainer):
    def __init__(self, file: BufferedReader, data_file: DataFile) -> None:
        super().__init__(file)
        self._data_file = data_file

    def read(self, name: str, limit: limits.Limit | None = None) -> Any:
        if name.startswith("data/") and name in self.members:
            return self._data_file.member(self.zip, self.members[name])
        return super().read(name, limit)
