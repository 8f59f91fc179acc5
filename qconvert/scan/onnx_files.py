"""Examines an ONNX file by stepping over its protobuf fields, and looks for the files that hold its weights."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from mmap import mmap
from pathlib import Path, PureWindowsPath

from qconvert import limits
from qconvert.errors import BadFile
from qconvert.formats.containers.files import PRODUCER
from qconvert.model.arrays import require
from qconvert.scan.exports import whole_export
from qconvert.scan.findings import Finding, NoModel, is_named_as_model

ONNX_MODEL, DAMAGED = "ONNX model", "it is truncated or damaged"
VARINT, LENGTH_DELIMITED, FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # the wire types
# The numbers of fields in onnx.proto: of a model, of a graph, of a tensor, and of a named thing or a pair of strings.
PRODUCER_NAME, GRAPH, OPSET_IMPORT = 2, 7, 8
INPUT, OUTPUT = 11, 12
EXTERNAL_DATA, DATA_LOCATION, EXTERNAL = 13, 14, 1
NAME, VALUE = 1, 2
# For each kind of message, the fields that can lead to a tensor, and their kinds.
INNER_MESSAGES: dict[str, dict[int, str]] = {
    "model": {GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse tensor", 23: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
}


class _Messages:
    """Reads protobuf messages. A message or a string is represented by the slice of the file that holds it."""

    def __init__(self, content: mmap) -> None:
        self.content, self.budget = content, limits.Budget(limits.ITEMS)

    def fields(self, message: slice) -> Iterator[tuple[int, int | slice]]:
        """Yields each field's number and value. A field that is cut off is still yielded, before the error."""
        position = message.start
        while position < message.stop:
            self.budget.spend()
            key, position = self._varint(position)
            number, wire_type = divmod(key, 8)
            require(number and wire_type in (VARINT, LENGTH_DELIMITED, *FIXED_BYTES), DAMAGED)
            if wire_type in FIXED_BYTES:
                position += FIXED_BYTES[wire_type]
                continue
            value, position = self._varint(position)
            yield number, value if wire_type == VARINT else slice(position, position := position + value)
        require(position == message.stop, DAMAGED)

    def parts(self, message: slice, number: int) -> list[slice]:
        return [held for found, held in self.fields(message) if found == number and isinstance(held, slice)]

    def text(self, message: slice, number: int) -> bytes:
        parts = self.parts(message, number)
        return self.content[parts[-1]] if parts else b""

    def external_tensors(self, model: slice) -> Iterator[dict[bytes, bytes]]:
        """Yields the location, offset and length of each tensor whose data is in another file."""
        pending = [("model", model)]
        while pending:
            kind, message = pending.pop()
            fields = list(self.fields(message))
            if kind != "tensor":
                inner = INNER_MESSAGES[kind]
                pending += [(inner[n], held) for n, held in fields if n in inner and isinstance(held, slice)]
            elif (DATA_LOCATION, EXTERNAL) in fields:
                yield {self.text(pair, NAME): self.text(pair, VALUE) for pair in self.parts(message, EXTERNAL_DATA)}

    def _varint(self, position: int) -> tuple[int, int]:
        """Returns the number at `position`, and the position after it."""
        value = 0
        for index, byte in enumerate(self.content[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
        raise BadFile(DAMAGED)


def examine_onnx(content: mmap, path: Path) -> Finding | NoModel:
    messages, model, numbers = _Messages(content), slice(0, len(content)), set()
    with suppress(BadFile):
        for number, _ in messages.fields(model):
            numbers.add(number)
    if GRAPH not in numbers and not is_named_as_model(path.name):
        return NoModel.OTHER  # other formats begin with the same bytes
    require({GRAPH, OPSET_IMPORT} <= numbers, DAMAGED)
    sizes: dict[bytes, int] = defaultdict(int)
    for place in messages.external_tensors(model):
        # Without a length, a tensor has at least a byte.
        offset, length, location = place.get(b"offset", b"0"), place.get(b"length", b"1"), place.get(b"location", b"")
        require(all(each.isdigit() and len(each) < 20 for each in (offset, length)), DAMAGED)
        sizes[location] = max(sizes[location], int(offset) + int(length))
    for location, size in sizes.items():
        _check_weights_file(path, location.decode(errors="replace"), size)
    if messages.text(model, PRODUCER_NAME) != PRODUCER:
        return whole_export(ONNX_MODEL, path)
    graphs = messages.parts(model, GRAPH)
    inputs, outputs = (
        [messages.text(port, NAME) for graph in graphs for port in messages.parts(graph, side)]
        for side in (INPUT, OUTPUT)
    )
    return whole_export(ONNX_MODEL, path, inputs, outputs)


def _check_weights_file(model: Path, location: str, needed: int) -> None:
    """Checks that a weights file lies within the model's folder and is long enough. Its content is not read."""
    shown, remedy = location[:200], "Put the file that was exported with it beside it, or export the model again."
    as_written = PureWindowsPath(location)  # a Windows path takes either slash
    if as_written.anchor or ".." in as_written.parts or "\0" in location or not _stays_inside(model, location):
        raise BadFile(f"its weights file {shown} lies outside its folder", "Export the model again.")
    if not os.path.isfile(weights := model.parent / location):
        raise BadFile(f"its weights file {shown} is missing", remedy)
    if (size := weights.stat().st_size) < needed:
        raise BadFile(f"its weights file {shown} is cut short: it has {size:,} bytes and needs {needed:,}", remedy)


def _stays_inside(model: Path, location: str) -> bool:
    """Whether `location` is in the model's folder. In a download cache, both are links into one other folder."""
    folders = os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model))
    return any(map(Path(os.path.realpath(model.parent / location)).is_relative_to, folders))
