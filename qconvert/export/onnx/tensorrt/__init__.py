"""ONNX files in the form that TensorRT takes."""
