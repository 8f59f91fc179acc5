"""Copies whatever a file holds besides its model into the migrated file, or reports that it is lost."""

import re

from qconvert.formats.containers.torch_files import StreamContainer, ZipContainer, ZipMembers
from qconvert.formats.containers.zip_writer import ZipContents
from qconvert.formats.pt2.container import Pt2Container
from qconvert.messages import listed
from qconvert.migrate.report import MigrationReport

# The members that are written anew, and torch's own notes on how it laid out the old file.
REWRITTEN = re.compile(
    r"(data|constants)(\.pkl|/.*)|code/.*\.py|version|byteorder"
    r"|\.data/(version|serialization_id)|\.format_version|\.storage_alignment"
)
MOBILE = re.compile(r"bytecode(\.pkl|/.*)|mobile_debug\w*\.pkl|callstack_debug_map\.pkl")
BYTECODE = "the mobile bytecode: for the lite interpreter, load the result and save it for mobile again"
DEBUG_RECORDS = "the debug records of the code that was rewritten, which show the original Python in error messages"


def check_top_folder(container: ZipMembers, report: MigrationReport) -> None:
    inside = {member.filename for member in container.members.values()}
    if outside := [name for name in container.names if name not in inside]:
        report.lose(f"what lies outside the model's folder in the zip file: {listed(outside, 5)}")
    if not (isinstance(container, Pt2Container) and container.is_flat):
        report.changes["zip file that torch does not open"] += bool(container.zip_fault())


def copy_other_members(container: ZipContainer, contents: ZipContents, report: MigrationReport) -> None:
    """Copies members such as a trace's example inputs, or a file that someone added."""
    for name in sorted(container.members):
        if REWRITTEN.fullmatch(name) or name in contents.members:
            continue
        if MOBILE.fullmatch(name):
            report.lose(BYTECODE)
        elif name.startswith("code/") and name.endswith(".debug_pkl"):
            _copy_debug_records(name, container, contents, report)
        elif name.startswith("traced_inputs") and container.is_big_endian:
            report.lose("the example inputs of the trace, which are big-endian")
        else:
            contents.members[name] = container.read(name)


def _copy_debug_records(name: str, container: ZipContainer, contents: ZipContents, report: MigrationReport) -> None:
    """Debug records hold offsets in a source file, so they fit only the same text. Empty sources are not written."""
    source = name.removesuffix(".debug_pkl")
    if source not in contents.members or source not in container.members:
        return
    if contents.members[source] == container.read(source):
        contents.members[name] = container.read(name)
    else:
        report.leave_out(DEBUG_RECORDS)


def check_stream(container: StreamContainer, report: MigrationReport) -> None:
    """Reports what a pickle stream would lose. The container must have been unpickled."""
    if container.unread_bytes:
        report.lose(
            f"the {container.unread_bytes:,} bytes after the saved object, as from a second torch.save to the file"
        )
    if container.has_user_source:
        report.lose("the source code that torch saved with the classes of its modules")
