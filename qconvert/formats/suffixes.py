"""The suffixes that model files usually have. They only choose files from a folder: a format is told by its content."""

PYTORCH_SUFFIXES = (".pt", ".pth", ".ptl", ".jit", ".bin", ".ckpt", ".pth.tar", ".torchscript", ".safetensors")
EXPORT_SUFFIXES = (".onnx", ".pt2", ".pte", ".tflite")  # as in `export.TARGETS`, which cannot be imported without torch
