"""The usual suffixes of model files. They only select files in a folder: a file's format is detected by content."""

PYTORCH_SUFFIXES = (".pt", ".pth", ".ptl", ".jit", ".bin", ".ckpt", ".pth.tar", ".torchscript", ".safetensors")
EXPORT_SUFFIXES = (".onnx", ".pt2", ".pte", ".tflite")  # as in `export.TARGETS`, which cannot be imported without torch
