"""The example of a trace. Since torch 2.0 the archive holds its dtypes and shapes, but none of its values."""

from contextlib import suppress
from typing import Any

from qconvert.errors import QconvertError
from qconvert.formats.containers.decoder import Decoder
from qconvert.formats.containers.records import Record
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer
from qconvert.model.arrays import TensorSpec
from qconvert.script.values import leaves


class _TypeDecoder(Decoder):
    def _decode_record(self, record: Record, path: str) -> Any:
        match record.args:
            case (SavedStorage() as storage, _, [*shape], *_):
                prefix = "q" if storage.kind.name.startswith("Q") else ""
                return TensorSpec(prefix + storage.dtype.name, tuple(shape))
        return super()._decode_record(record, path)


def traced_inputs(container: ZipContainer) -> list[Any]:
    """The arguments of `forward`. The model runs without them, so a damaged example counts as none."""
    with suppress(QconvertError):
        match _TypeDecoder().decode(container.unpickle("traced_inputs")):
            case {"forward": list(arguments)} if all(isinstance(leaf, TensorSpec) for leaf in leaves(arguments)):
                return arguments
    return []
