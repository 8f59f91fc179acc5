"""Tells the zip files that torch writes from each other, and from ordinary ones, by the names of their members."""

import re
from io import BufferedReader

from qconvert import limits
from qconvert.errors import BadFile, QconvertError
from qconvert.formats.containers.files import head
from qconvert.formats.containers.package import MARKER, Package
from qconvert.formats.containers.torch_files import VERSION_MEMBERS, ZipContainer, is_ignored_member, parse_zip
from qconvert.formats.pt2.container import FLAT_PROGRAM, FORMAT, Pt2Container
from qconvert.scan.archives import ZIP_OF_TORCH, examine_ordinary_zip
from qconvert.scan.checkpoints import examine_checkpoint, examine_package
from qconvert.scan.commands import PACK
from qconvert.scan.findings import NEWEST_TORCH, Finding, NoModel, is_named_as_model, unreadable
from qconvert.scan.programs import examine_pt2

OLD_SCRIPT = "model.json"
# The member that marks each format, and companions of which one must be beside it, since the marks are common names.
MARKS = {
    MARKER: (MARKER,),
    FLAT_PROGRAM: (FLAT_PROGRAM,),
    FORMAT: ("archive_version", *VERSION_MEMBERS),
    "data.pkl": ("constants.pkl", "data/0", *VERSION_MEMBERS),
    OLD_SCRIPT: VERSION_MEMBERS,
}
MARK = re.compile(rf"(.*/|)({'|'.join(map(re.escape, MARKS))})", re.DOTALL)


def examine_zip(file: BufferedReader, name: str) -> Finding | NoModel:
    try:
        archive = parse_zip(file)
    except BadFile as error:
        is_model = is_named_as_model(name) or re.match(ZIP_OF_TORCH, head(file), re.DOTALL)
        return unreadable(error, "zip file") if is_model else NoModel.OTHER
    names = archive.namelist()
    present = set(names)
    found = (MARK.fullmatch(each) for each in names if each.endswith(tuple(MARKS)) and not is_ignored_member(each))
    marks = [each.groups() for each in found if each and any(each[1] + other in present for other in MARKS[each[2]])]
    if not marks:
        return examine_ordinary_zip(archive)
    top, mark = min(marks, key=lambda each: len(each[0]))
    try:
        limits.ZIP_MEMBERS.check(len(names))
        return _examine_marked(file, mark, names, top)
    except QconvertError as error:
        return unreadable(error, "zip file")


def _examine_marked(file: BufferedReader, mark: str, names: list[str], top: str) -> Finding | NoModel:
    if mark == MARKER:
        return examine_package(Package(file))
    if mark == OLD_SCRIPT:
        reason = f"neither {NEWEST_TORCH} nor qconvert loads it. Load and save it with torch 1.3, and scan that."
        return Finding("TorchScript of torch 1.2 or earlier", "stranded", reason)
    if mark == FORMAT and any(name.startswith(f"{top}data/aotinductor/") for name in names):
        return Finding("AOTInductor package", "fine", "it is an export, compiled for one torch and one platform")
    if mark in (FORMAT, FLAT_PROGRAM):
        return examine_pt2(Pt2Container(file))
    container = ZipContainer(file)
    if container.is_archive:
        return Finding(container.kind, "stranded", f"{NEWEST_TORCH} loads no TorchScript", PACK, has_program=True)
    return examine_checkpoint(container)
