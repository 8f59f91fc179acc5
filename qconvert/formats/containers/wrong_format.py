"""Recognizes files that qconvert does not read, so that the error can say what the file is and what to do."""

import re
from collections.abc import Iterable

from qconvert.errors import BadFile, QconvertError, Unsupported

EXTRACT = "Extract it, and give the model file inside."
ORIGINAL = "Give the quantized PyTorch file that it was made from."
SAVE = "Load it in torch, and write the quantized model with torch.save or torch.jit.save."

# Each row: a pattern for the file's first bytes, the cause, and the remedy.
BY_FIRST_BYTES = [
    (rb"\Z", "it is empty", BadFile.usual_remedy),
    (rb"version https://git-lfs", "it is a Git LFS pointer, not the model", "Run `git lfs pull`."),
    (rb"/annex/objects/", "it is a git-annex pointer, not the model", "Run `git annex get`."),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)", "it is a web page (HTML)", "Download the raw file instead."),
    (rb"\x1f\x8b", "it is compressed with gzip", EXTRACT),
    (rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "it is a compressed archive", EXTRACT),
    (rb".{257}ustar", "it is a tar archive", EXTRACT),
    (rb"....PTMF", "it is a mobile flatbuffer", "Save the model again without _use_flatbuffer."),
    (rb"....ET\d\d", "it is an ExecuTorch program", ORIGINAL),
    (rb"....TFL3", "it is a TensorFlow Lite model, not a PyTorch file", ORIGINAL),
    (rb"GGUF", "it is a GGUF model, not a PyTorch file", ORIGINAL),
    (rb'\s*\{\s*"', "it is a JSON file, not a model", "Give the weights, or their NAME.safetensors.index.json."),
    (rb"\x89HDF", "it is an HDF5 file, not a PyTorch file", ORIGINAL),
    (rb"\x93NUMPY", "it is a NumPy array, not a model", "Arrays go after --input."),
    (rb"\x08[\x01-\x20][\x12\x3a]", "it is an ONNX model, not a PyTorch file", ORIGINAL),
    (rb"\x80.(\x95.{8,9})?\x8a\r\n", "it is damaged: its line ends were changed to CRLF", "Copy it in binary mode."),
    (rb"\x80[\x02-\x05]", "it is a pickle that torch.save did not write, or is cut short", SAVE),
]
# Each row: a pattern for the name of a zip member, the cause, and the remedy.
BY_MEMBER = [
    (r"/\.data/extern_modules$", "it is a torch.package, which holds models", "Give it as the model, not as an input."),
    (r"/model\.json$", "it is a TorchScript archive of torch 1.2 or earlier", "Save it again with torch 1.3 or later."),
    (r"\.npy$", "it is a NumPy archive (.npz), not a model", "Arrays go after --input."),
]
OBSERVER_KEY = re.compile(r"(^|\.)(activation_post_process(_\d+)?|weight_fake_quant|observer)\.")
GRAPH_OBSERVER_KEY = re.compile(r"(^|\.)activation_post_process_\d+\.")
# The observer within a FakeQuantize.
FAKE_QUANTIZE_KEY = re.compile(
    r"(^|\.)(activation_post_process|weight_fake_quant|observer)\.(activation_post_process|observer)\.min_vals?$"
)


def foreign_file(start: bytes) -> QconvertError:
    for pattern, cause, remedy in BY_FIRST_BYTES:
        if re.match(pattern, start, re.DOTALL):
            return BadFile(cause, remedy)
    return BadFile("it is not a PyTorch model file", "Give a file that torch.save or torch.jit.save wrote.")


def reject_foreign_zip(members: list[str]) -> None:
    for pattern, cause, remedy in BY_MEMBER:
        if any(re.search(pattern, member) for member in members):
            raise BadFile(cause, remedy)


def unquantized(names: Iterable[str], is_safetensors: bool = False) -> Unsupported:
    """Returns the error for a model with nothing quantized. Its tensor `names` show whether it was prepared."""
    observers = list(filter(OBSERVER_KEY.search, names))
    if any(map(GRAPH_OBSERVER_KEY.search, observers)):
        return Unsupported(
            "the model was prepared in graph mode (prepare_fx, prepare_qat_fx or PT2E) but never converted, and its "
            "observers belong to a graph",
            "Call convert_fx or convert_pt2e on it and save the result, or save a trace if it has fake quantization.",
        )
    if observers:
        return Unsupported(
            "the model was prepared for quantization but never converted: it has float weights, and observers whose "
            "scales cannot be computed from this file",
            "Call torch.ao.quantization.convert on it, and save the result.",
        )
    if is_safetensors:
        return Unsupported(
            "it is a safetensors file of a float model or of plain tensors, with no quantized layer",
            "Give the quantized model. Inputs go after --input.",
        )
    return Unsupported(
        "it is a float model, with no quantized layer",
        "Give its quantized version. If torch no longer loads it, use `qconvert unpack --to tensors`.",
    )
