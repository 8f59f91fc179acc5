"""Examines a safetensors file. An artifact is read whole, since it may be the only copy of its model."""

from io import BufferedReader
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qconvert.errors import BadFile, QconvertError, summary
from qconvert.formats import artifact
from qconvert.formats.containers.checkpoints import WholeSafetensors
from qconvert.formats.reader import is_artifact
from qconvert.messages import listed
from qconvert.migrate.repairs import check_recurrent_weights
from qconvert.model import Model
from qconvert.model.catalog import SUPPORTED, unsupported_operators
from qconvert.scan.checkpoints import examine_checkpoint
from qconvert.scan.findings import Finding, NoModel, unreadable
from qconvert.scan.reach import reachable_operators

KEEP_ORIGINAL = "Keep the file that it was packed from, and the torch that runs it."


def examine_safetensors(file: BufferedReader, path: Path) -> Finding | NoModel:
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        return unreadable(BadFile(f"it is truncated or damaged ({summary(error)})"), "safetensors")
    if not is_artifact(file):
        return examine_checkpoint(WholeSafetensors(file))
    try:
        model = artifact.read(path)
    except QconvertError as error:
        return unreadable(error, "artifact")
    if model.program is None:
        return Finding("artifact", "fine", "qconvert.load reads it into its float class, on any torch")
    if obstacle := _why_it_cannot_run(model):
        return Finding("artifact", "stranded", f"qconvert cannot run it: {obstacle}. {KEEP_ORIGINAL}")
    return Finding("artifact", "fine", "qconvert.load reads it, on any torch")


def _why_it_cannot_run(model: Model) -> str | None:
    assert model.program
    try:
        check_recurrent_weights(model)
    except QconvertError as error:
        return error.cause.rstrip(".")
    if unsupported_operators(model.program) and (names := sorted(reachable_operators(model) - SUPPORTED)):
        return f"a call can reach the unsupported {listed(names, 5)}"
    return None
