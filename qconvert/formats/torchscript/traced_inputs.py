"""The example that `torch.jit.trace` has stored in the archive since torch 2.0."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from qconvert.errors import QconvertError
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.files import head, reading
from qconvert.formats.containers.records import Record
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer
from qconvert.model.arrays import TensorType
from qconvert.script.values import leaves

MEMBER = "traced_inputs"


class _TypeDecoder(Decoder):
    """Reads no tensor's values, since the example may be larger than the model."""

    def _decode_record(self, record: Record, path: str) -> Any:
        match record.args:
            case (SavedStorage() as storage, _, [*shape], *_):
                prefix = "q" if storage.kind.name.startswith("Q") else ""
                return TensorType(prefix + storage.dtype.name, tuple(shape))
        return super()._decode_record(record, path)


def traced_types(container: ZipContainer) -> list[Any]:
    example = _arguments(container, _TypeDecoder())
    return example if all(isinstance(leaf, TensorType) for leaf in leaves(example)) else []


def traced_values(path: Path) -> list[Any]:
    """Empty for any other kind of file."""
    with suppress(QconvertError), reading(path) as file:
        return _arguments(ZipContainer(file), Decoder()) if head(file).startswith(b"PK") else []
    return []


def _arguments(container: ZipContainer, decoder: Decoder) -> list[Any]:
    """Those of `forward`. The model runs without them, so a damaged example counts as none."""
    with suppress(QconvertError):
        match decoder.decode(container.unpickle(MEMBER)):
            case {"forward": list(arguments)}:
                return arguments
    return []
