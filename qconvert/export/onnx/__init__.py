"""ONNX files, for onnxruntime and its like."""
