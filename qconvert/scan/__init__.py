"""Finds the files that the newest torch no longer loads, and the command that rescues each. It imports no torch."""

import os
from pathlib import Path

from qconvert.errors import QconvertError
from qconvert.formats.containers.files import head, reading
from qconvert.formats.containers.torch_files import STREAM_START, StreamContainer
from qconvert.formats.reader import collector_paused
from qconvert.scan.checkpoints import examine_checkpoint
from qconvert.scan.findings import Finding, NoModel, is_named_as_model, unreadable
from qconvert.scan.signatures import examine_by_signature
from qconvert.scan.zip_files import examine_zip

__all__ = ["examine"]


def examine(path: Path) -> Finding | NoModel:
    """Classifies a file. An unreadable file gives a finding, and raises no error."""
    try:
        with reading(path) as file, collector_paused():
            start = head(file)
            if start.startswith(b"PK\3\4"):
                found = examine_zip(file, path.name)
            elif STREAM_START.match(start):
                found = examine_checkpoint(StreamContainer(file))
            else:
                found = examine_by_signature(file, path)
    except QconvertError as error:
        is_broken_link = os.path.islink(path) and not os.path.exists(path)
        return NoModel.BROKEN_LINK if is_broken_link and not is_named_as_model(path.name) else unreadable(error)
    return NoModel.NAMED_AS_MODEL if found is NoModel.OTHER and is_named_as_model(path.name) else found
