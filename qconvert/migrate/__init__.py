"""Writes files for stock torch in its current serialization formats, without importing torch."""

import shutil
from collections import Counter
from dataclasses import replace
from io import BufferedReader
from pathlib import Path

from qconvert.errors import Unsupported, about
from qconvert.formats.checkpoint.search import read_checkpoint
from qconvert.formats.containers import shard_index
from qconvert.formats.containers.checkpoints import open_checkpoint, open_shards
from qconvert.formats.containers.files import is_safetensors, is_same_file, reading, replacing
from qconvert.formats.containers.package import is_package
from qconvert.formats.containers.states import USUAL_CONVOLUTION_VERSION
from qconvert.formats.containers.torch_files import StreamContainer, ZipContainer, ZipMembers
from qconvert.formats.containers.zip_writer import ZipContents, write_zip
from qconvert.formats.pt2.container import Pt2Container, is_pt2
from qconvert.formats.reader import collector_paused, read
from qconvert.migrate import leftovers
from qconvert.migrate.archive import migrate_archive, new_archive
from qconvert.migrate.checkpoint import migrate_checkpoint
from qconvert.migrate.pt2 import migrate_pt2
from qconvert.migrate.report import MigrationReport
from qconvert.model import Model

__all__ = ["MigrationReport", "migrate", "write_torchscript"]


def migrate(path: Path, output: Path | None, conv_version: int = USUAL_CONVOLUTION_VERSION) -> MigrationReport:
    """Rewrite a file in the current version of its format. Without an `output`, only report what would change.

    When `output` is `path`, an up-to-date file is left alone, and a file that would lose something is refused.
    """
    is_in_place = output is not None and is_same_file(path, output)
    if shard_index.is_index(path := shard_index.model_file(path)):
        return _check_shards(path, output, is_in_place)
    with reading(path) as file, collector_paused():
        if is_safetensors(file):  # which has no old forms
            read(path)
            if output and not is_in_place:
                with replacing(output) as draft:
                    shutil.copyfile(path, draft)
            return MigrationReport()
        contents, report = _migrated(file, path, conv_version)
        if is_in_place and not report.is_stale:
            return replace(report, not_kept=[], lost=[])
        if is_in_place and report.lost:
            raise Unsupported(
                f"migrating it in place would lose {'; and '.join(report.lost)}",
                "Write to another file with -o, and keep this one if you need that.",
            )
        if output:
            write_zip(output, contents, source=file)
    return report


def _check_shards(index: Path, output: Path | None, is_in_place: bool) -> MigrationReport:
    with open_shards(index) as shards:
        report = MigrationReport(Counter(read_checkpoint(shards, None).origin.upgrades))
        report.changes += {StreamContainer.kind: sum(isinstance(x, StreamContainer) for x in shards.parts.values())}
        if output and (report.is_stale or not is_in_place):
            cause = "qconvert does not rewrite shards" + ", and nothing in these is stale" * (not report.is_stale)
            raise Unsupported(cause, "Copy them, or join them with `qconvert pack`.")
    return report


def _migrated(file: BufferedReader, path: Path, conv_version: int) -> tuple[ZipContents, MigrationReport]:
    if is_package(file):
        raise Unsupported(
            "it is a torch.package, which qconvert does not rewrite",
            "Take a model out of it with `qconvert pack`, and then `qconvert unpack` or `export` that.",
        )
    container = Pt2Container(file) if is_pt2(file) else open_checkpoint(file, path)
    if isinstance(container, Pt2Container):
        contents, report = migrate_pt2(container)
    elif isinstance(container, ZipContainer) and container.is_archive:
        contents, report = migrate_archive(container, conv_version)
    else:
        contents, report = migrate_checkpoint(container, conv_version)
    if isinstance(container, ZipContainer):
        leftovers.copy_other_members(container, contents, report)
    if isinstance(container, ZipMembers):
        leftovers.check_top_folder(container, report)
    elif isinstance(container, StreamContainer):
        leftovers.check_stream(container, report)
    report.changes = Counter(dict(sorted((+report.changes).items())))
    return contents, report


def write_torchscript(model: Model, output: Path, conv_version: int = USUAL_CONVOLUTION_VERSION) -> MigrationReport:
    """Write an archive for `torch.jit.load`. This modifies `model.program` in place."""
    with about(file=model.path):
        if model.program is None:
            raise Unsupported(
                f"it comes from a {model.origin.form}, which has weights but no TorchScript program",
                "Use --to state-dict, and load that into the quantized model.",
            )
        contents, report = new_archive(model, conv_version)
        write_zip(output, contents)
    return report
