"""The runtime of each format that `export` writes. The self-check, `run`, `bench` and `verify --against` use them."""

from collections.abc import Callable
from pathlib import Path

from qconvert.export.executorch.runner import PteFile
from qconvert.export.litert.runner import LiteRtFile
from qconvert.export.onnx.runner import OnnxFile
from qconvert.export.pt2.runner import Pt2File
from qconvert.export.runner import ExportedFile

RUNTIMES: dict[str, Callable[[Path], ExportedFile]] = {
    ".onnx": OnnxFile,
    ".pt2": Pt2File,
    ".pte": PteFile,
    ".tflite": LiteRtFile,
}
