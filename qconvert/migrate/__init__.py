"""The way back to stock torch: files in today's serialization versions, written without torch."""

from collections import Counter
from pathlib import Path

from qconvert.engines import ENGINES
from qconvert.errors import Unsupported, about, malformed
from qconvert.formats import artifact
from qconvert.formats.containers import ZipContainer, open_container
from qconvert.formats.files import is_safetensors, reading
from qconvert.formats.pickler import dumps
from qconvert.formats.reader import collector_paused
from qconvert.formats.states import USUAL_CONVOLUTION_VERSION
from qconvert.formats.zip_writer import write_zip
from qconvert.migrate.archive import migrate_archive, write_archive
from qconvert.migrate.checkpoint import migrate_checkpoint
from qconvert.migrate.flatten import flatten_program
from qconvert.migrate.report import Report
from qconvert.migrate.state_dict import new_state_dict
from qconvert.model import Model

__all__ = ["Report", "migrate", "write_state_dict", "write_torchscript"]


def migrate(path: Path, output: Path | None, conv_version: int = USUAL_CONVOLUTION_VERSION) -> Report:
    """Write the same kind of file in today's versions. Without an `output`, only say what would change."""
    with reading(path) as file, malformed("the file"), collector_paused():
        if is_safetensors(file):
            model = artifact.read(path)
            if output:
                artifact.write(model, ENGINES[str(model.engine)], output)
            return Report()
        container = open_container(file)
        if isinstance(container, ZipContainer) and container.is_archive:
            report = migrate_archive(container, output, conv_version)
        else:
            report = migrate_checkpoint(container, output, conv_version)
    report.changes = Counter(dict(sorted((+report.changes).items())))
    return report


def write_torchscript(model: Model, output: Path, conv_version: int = USUAL_CONVOLUTION_VERSION) -> Report:
    """For `torch.jit.load`. The model's program is rewritten on the way."""
    with about(file=model.path), malformed("the model"):
        if model.program is None:
            raise Unsupported(
                f"it comes from a {model.origin.form}, which has weights but no TorchScript program",
                "Use --to state-dict, and load that into the quantized model.",
            )
        return write_archive(model, output, conv_version)


def write_state_dict(model: Model, output: Path, conv_version: int = USUAL_CONVOLUTION_VERSION) -> Report:
    """For `torch.load` and `load_state_dict`."""
    with about(file=model.path), malformed("the model"):
        saved, report = new_state_dict(flatten_program(model) if model.program else model, conv_version)
        write_zip(output, {"data": dumps(saved)})
    return report
