"""The runtime of each format that `export` writes. The self-check, `run`, `bench` and `verify --against` use them."""

# By name, so that opening a file imports no other format's runtime. Two of them need torch.
RUNTIMES = {
    ".onnx": "qconvert.export.onnx.runner:OnnxFile",
    ".pt2": "qconvert.export.pt2.runner:Pt2File",
    ".pte": "qconvert.export.executorch.runner:PteFile",
    ".tflite": "qconvert.export.litert.runner:LiteRtFile",
}
