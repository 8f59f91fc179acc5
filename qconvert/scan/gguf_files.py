"""Examines a GGUF file, whose header says where its tensors end."""

import struct
from math import prod
from mmap import mmap
from pathlib import Path

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.model.arrays import require
from qconvert.scan.exports import whole_export
from qconvert.scan.findings import Finding

GGUF_MODEL, DAMAGED = "GGUF model", "it is truncated or damaged"
VERSIONS, USUAL_ALIGNMENT, MOST_AXES = (2, 3), 32, 8
# The types of a value in the metadata.
UINT32, STRING, ARRAY = 4, 8, 9
VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, UINT32: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# For each of ggml's types of tensor: the values in a block, and its bytes.
BLOCKS = {
    **{kind: (1, size) for kind, size in {0: 4, 1: 2, 24: 1, 25: 2, 26: 4, 27: 8, 28: 8, 30: 2}.items()},
    **{kind: (32, size) for kind, size in {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 20: 18, 39: 17}.items()},
    **{kind: (256, size) for kind, size in {10: 84, 11: 110, 12: 144, 13: 176, 14: 210, 15: 292}.items()},
    **{kind: (256, size) for kind, size in {16: 66, 17: 74, 18: 98, 19: 50, 21: 110, 22: 82, 23: 136, 29: 56}.items()},
    **{kind: (256, size) for kind, size in {34: 54, 35: 66}.items()},
}
SMALLEST_BLOCK = (8, 1)  # a type that is not listed has at least a bit for each value


class _Header:
    def __init__(self, content: mmap) -> None:
        self.content, self.position = content, len(b"GGUF")

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        self.position += size
        require(self.position <= len(self.content), DAMAGED)
        return self.position - size

    def number(self, code: str) -> int:
        return struct.unpack_from(code, self.content, self.skip(struct.calcsize(code)))[0]

    def text(self) -> bytes:
        return self.content[self.skip(self.number("<Q")) : self.position]

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        limits.NESTING.check(depth)
        if kind in VALUE_BYTES:
            self.skip(count * VALUE_BYTES[kind])
            return
        require(kind in (STRING, ARRAY), DAMAGED)
        for _ in range(count):
            if kind == STRING:
                self.skip(self.number("<Q"))
            else:
                self.skip_values(self.number("<I"), self.number("<Q"), depth + 1)


def examine_gguf(content: mmap, path: Path) -> Finding:
    header, alignment, end = _Header(content), USUAL_ALIGNMENT, 0
    if header.number("<I") not in VERSIONS:
        raise Unsupported("it is damaged, or its version or byte order is one that qconvert does not know")
    tensors, entries = header.number("<Q"), header.number("<Q")
    for _ in range(entries):
        key, kind = header.text(), header.number("<I")
        if (key, kind) == (b"general.alignment", UINT32):
            alignment = header.number("<I") or USUAL_ALIGNMENT
        else:
            header.skip_values(kind)
    for _ in range(tensors):
        _name, rank = header.text(), header.number("<I")
        require(rank <= MOST_AXES, DAMAGED)
        count = prod(header.number("<Q") for _ in range(rank))
        values, size = BLOCKS.get(header.number("<I"), SMALLEST_BLOCK)
        end = max(end, header.number("<Q") + count // values * size)
    if tensors:
        header.skip(-header.position % alignment + end)
    return whole_export(GGUF_MODEL, path)
