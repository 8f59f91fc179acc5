"""Copies whatever a file holds besides its model into the migrated file, or reports that it is lost."""

import io
import re
from io import BufferedReader
from typing import Any

from qconvert import limits
from qconvert.formats.containers import StreamContainer, ZipContainer, is_ignored_member, open_zip
from qconvert.formats.files import head
from qconvert.formats.pt2_container import Pt2Container
from qconvert.formats.records import unpickle
from qconvert.formats.zip_writer import ZipContents
from qconvert.migrate.report import Report

VERSIONS = ("version", ".data/version")
# The members that are written anew, and torch's own notes on how it laid out the old file.
REWRITTEN = re.compile(
    r"(data|constants)(\.pkl|/.*)|code/.*\.py|version|byteorder"
    r"|\.data/(version|serialization_id)|\.format_version|\.storage_alignment"
)
MOBILE = re.compile(r"bytecode(\.pkl|/.*)|mobile_debug\w*\.pkl|callstack_debug_map\.pkl")
BYTECODE = "the mobile bytecode: for the lite interpreter, load the result and save it for mobile again"
DEBUG_RECORDS = "the debug records of the code that was rewritten, which show the original Python in error messages"
PICKLES_UP_TO_OBJECT = 4  # in a stream: the magic number, the protocol, the system, and the saved object


def zip_fault(names: list[str], top: str) -> str | None:
    """Why torch's zip reader refuses the file. This happens to one that was extracted and zipped again."""
    if top.count("/") != 1 or not all(name.startswith(top) for name in names):
        return "torch opens a zip file only if all of it lies in one top folder"
    return None if any(top + name in names for name in VERSIONS) else "it lacks the version record that torch requires"


def check_top_folder(file: BufferedReader, container: ZipContainer | Pt2Container, report: Report) -> None:
    names, inside = open_zip(file).namelist(), {member.filename for member in container.members.values()}
    if outside := [name for name in names if name not in inside and not is_ignored_member(name)]:
        report.lose(f"what lies outside the model's folder in the zip file: {', '.join(outside[:5])}")
    if not (isinstance(container, Pt2Container) and container.is_flat):
        name, member = next(iter(container.members.items()))
        report.changes["zip file that torch does not open"] += bool(
            zip_fault(names, member.filename.removesuffix(name))
        )


def copy_other_members(container: ZipContainer, contents: ZipContents, report: Report) -> None:
    """Copies members such as a trace's example inputs, or a file that someone added."""
    is_big_endian = "byteorder" in container.members and container.read("byteorder") == b"big"
    for name in sorted(container.members):
        if REWRITTEN.fullmatch(name) or name in contents.members:
            continue
        if MOBILE.fullmatch(name):
            report.lose(BYTECODE)
        elif name.startswith("code/") and name.endswith(".debug_pkl"):
            _copy_debug_records(name, container, contents, report)
        elif name.startswith("traced_inputs") and is_big_endian:
            report.lose("the example inputs of the trace, which are big-endian")
        else:
            contents.members[name] = container.read(name)


def _copy_debug_records(name: str, container: ZipContainer, contents: ZipContents, report: Report) -> None:
    """Debug records hold offsets in a source file, so they fit only the same text. Empty sources are not written."""
    source = name.removesuffix(".debug_pkl")
    if source not in contents.members or source not in container.members:
        return
    if contents.members[source] == container.read(source):
        contents.members[name] = container.read(name)
    else:
        report.leave_out(DEBUG_RECORDS)


def check_stream(file: BufferedReader, container: StreamContainer, report: Report) -> None:
    """Reports what a pickle stream would lose. The container must have been unpickled."""
    if container.unread_bytes:
        report.lose(
            f"the {container.unread_bytes:,} bytes after the saved object, as from a second torch.save to the file"
        )

    def note_source(identity: Any) -> Any:
        match identity:
            case ("module", module_class, *_):
                if not str(module_class).startswith("torch."):
                    report.lose("the source code that torch saved with the classes of its modules")
                return module_class
        return None

    stream = io.BytesIO(head(file, limits.PICKLE_BYTES.value))
    for _ in range(PICKLES_UP_TO_OBJECT):
        unpickle(stream, note_source)
