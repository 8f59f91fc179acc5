"""Recognizes the files that are neither zip files nor pickle streams, by their first bytes."""

import bz2
import lzma
import re
import zlib
from io import BufferedReader
from pathlib import Path

from qconvert.formats.containers import wrong_format
from qconvert.formats.containers.files import head
from qconvert.scan import commands
from qconvert.scan.archives import ONNX, SAFETENSORS, TAR, compressed, examine_tar
from qconvert.scan.artifacts import examine_safetensors
from qconvert.scan.commands import Command
from qconvert.scan.exports import mapped
from qconvert.scan.findings import Examiner, Finding, NoModel, is_named_as_model, unread, unreadable
from qconvert.scan.gguf_files import GGUF_MODEL, examine_gguf
from qconvert.scan.mobile_files import EXECUTORCH, LITERT, MOBILE, examine_executorch, examine_litert, examine_mobile
from qconvert.scan.onnx_files import ONNX_MODEL, examine_onnx

PICKLE_PEEK_BYTES = 1 << 16


def examine_by_signature(file: BufferedReader, path: Path) -> Finding | NoModel:
    start = head(file)
    for signature, examiner in EXAMINERS:
        if re.match(signature, start, re.DOTALL):
            return examiner(file, path)
    return NoModel.OTHER


def _in_place_of_model(kind: str, command: Command | None = None) -> Examiner:
    """Examines a file that stands in for another, such as a pointer. Only its name shows whether that is a model."""

    def examine(file: BufferedReader, path: Path) -> Finding | NoModel:
        error = wrong_format.foreign_file(head(file))
        return unreadable(error, kind, command) if is_named_as_model(path.name) else NoModel.OTHER

    return examine


def _pickle(file: BufferedReader, path: Path) -> Finding | NoModel:
    """Examines a plain pickle. Outside torch.save, a tensor pickles itself as a call of `_load_from_bytes`."""
    if b"_load_from_bytes" in head(file, PICKLE_PEEK_BYTES):
        reason = "pickle.dump wrote it, and torch.load does not read that"
        return unread("pickle of tensors", reason, "pickle.load")
    return NoModel.OTHER


EXAMINERS: list[tuple[bytes, Examiner]] = [
    (SAFETENSORS, examine_safetensors),
    (rb"....PTMF", mapped(MOBILE, examine_mobile)),
    (rb"....ET\d\d", mapped(EXECUTORCH, examine_executorch)),
    (rb"....TFL3", mapped(LITERT, examine_litert)),
    (rb"GGUF", mapped(GGUF_MODEL, examine_gguf)),
    (ONNX, mapped(ONNX_MODEL, examine_onnx)),
    (TAR, examine_tar),
    (rb"\x1f\x8b", compressed("gzip", lambda: zlib.decompressobj(wbits=31))),
    (rb"BZh\d", compressed("bzip2", bz2.BZ2Decompressor)),
    (rb"\xfd7zXZ", compressed("xz", lambda: lzma.LZMADecompressor(memlimit=256 << 20))),
    (rb"\x28\xb5\x2f\xfd", compressed("zstd")),
    (rb"version https://git-lfs", _in_place_of_model("Git LFS pointer", commands.PULL_FROM_LFS)),
    (rb"/annex/objects/", _in_place_of_model("git-annex pointer", commands.GET_FROM_ANNEX)),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", _in_place_of_model("web page")),
    (
        rb"\x80.(\x95.{8,9})?\x8a\r\n",
        lambda file, path: unreadable(wrong_format.foreign_file(head(file)), "pickle stream"),
    ),
    (rb"\x80[\x02-\x05]", _pickle),
    (rb"\Z|\0{512}|7z\xbc\xaf|Rar!", _in_place_of_model("unknown")),
]
