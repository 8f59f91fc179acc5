"""A safetensors file of another program, as the records that `torch.save` would give for the same state dict.

The header is parsed here, since the library reads no file object and no float8, and cannot put off reading a tensor.
"""

import io
from functools import partial
from math import prod
from typing import Any

from qconvert.formats.containers.files import SAFETENSORS_DTYPES, safetensors_header
from qconvert.formats.containers.records import ORDERED_DICT, Global, Record, Vocabulary
from qconvert.formats.containers.torch_files import FLOAT8_DTYPES, PLAIN_STORAGES, Container, SavedStorage
from qconvert.model.arrays import contiguous_strides, named_dtype, require
from qconvert.model.checks import checked, entry, json_object

FLOAT8_NAMES = ("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0")
DTYPES = SAFETENSORS_DTYPES | dict(zip(FLOAT8_NAMES, FLOAT8_DTYPES, strict=True))
MAX_AXES = 64


class PlainTensors(dict[str, Any]):
    """A state dict from safetensors. It holds none of torch's quantized tensors, whatever its keys suggest."""


class SafetensorsContainer(Container):
    kind = "safetensors"

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, size = file, file.seek(0, io.SEEK_END)
        text = safetensors_header(file)
        self._start, self._tensors = 8 + len(text), json_object(text, "its header")
        self.metadata = checked(self._tensors.pop("__metadata__", None) or {}, dict[str, str], "its metadata")
        checked(self._tensors, dict[str, dict[str, Any]], "its header")
        position = 0
        for begin, end in sorted(entry(each, "data_offsets", tuple[int, int]) for each in self._tensors.values()):
            require(position == begin <= end, "it is damaged: its tensors overlap, or leave a gap")
            position = end
        require(self._start + position == size, "it is truncated or damaged: its length does not fit its header")

    def unpickle(self, name: str = "data") -> PlainTensors:
        saved = PlainTensors({key: self._tensor(key, fields) for key, fields in self._tensors.items()})
        self.vocabulary, self.storages = Vocabulary(), [record.args[0] for record in saved.values()]
        return saved

    def _tensor(self, key: str, fields: dict[str, Any]) -> Record:
        code, shape = entry(fields, "dtype", str), tuple(entry(fields, "shape", list[int]))
        (begin, end), dtype = fields["data_offsets"], DTYPES.get(code, code.lower())
        require(len(shape) < MAX_AXES and min(shape, default=0) >= 0, f"it is damaged: the shape of {key} is malformed")
        is_whole = code not in DTYPES or prod(shape) * named_dtype(dtype).itemsize == end - begin
        require(is_whole, f"it is damaged: the length of {key} does not fit its shape")
        view = (0, shape, contiguous_strides(shape), False, ORDERED_DICT())
        storage = partial(SavedStorage, key=key, location="cpu", load=partial(self._read, begin, end))
        if dtype in PLAIN_STORAGES and code in DTYPES:
            typed = storage(Global("torch", PLAIN_STORAGES[dtype]), count=prod(shape))
            return Global("torch._utils", "_rebuild_tensor_v2")(typed, *view)
        untyped = storage(Global("torch.storage", "UntypedStorage"), count=end - begin)
        return Global("torch._utils", "_rebuild_tensor_v3")(untyped, *view, Global("torch", dtype))

    def _read(self, begin: int, end: int) -> bytes:
        self._file.seek(self._start + begin)
        return self._file.read(end - begin)
