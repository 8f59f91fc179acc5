"""Writes a graph in LiteRT's schema."""

import hashlib
import json
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qconvert.errors import Unsupported
from qconvert.export.litert.graph import BYTES, BuiltinOperator, LiteGraph, Tensor
from qconvert.export.litert.passes import subgraphs, tensors_of
from qconvert.export.litert.runner import CHANNELS_LAST, LAYER_OUTPUTS, serialized
from qconvert.export.litert.versions import version_of

SIGNATURE = "serving_default"
SCHEMA_VERSION, LARGEST_WEIGHTS = 3, 2**31 - 2**26  # a flatbuffer holds 2 GB
# The tables of options that are not named after their operator.
OPTIONS = {
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    "BATCH_MATMUL": "BatchMatMul",
}
ENUMS = {
    "fusedActivationFunction": schema.ActivationFunctionType,
    "outputType": schema.TensorType,
    "padding": schema.Padding,
}


def flatbuffer(graph: LiteGraph, inputs: list[str], outputs: list[str], channels_last: list[str]) -> bytes:
    writer = _Writer(graph)
    places = {tensor: index for index, tensor in enumerate(tensors_of(graph))}
    layers = {
        name: {"tensor": places[value.tensor], "shape": value.shape, "order": value.order}
        for name, value in graph.layer_outputs.items()
        if value.tensor in places and value.tensor.data is None
    }
    ports = [
        [schema.TensorMapT(name=name, tensorIndex=places[tensor]) for name, tensor in zip(names, tensors, strict=True)]
        for names, tensors in ((inputs, graph.inputs), (outputs, graph.outputs))
    ]
    entries = {LAYER_OUTPUTS: layers} | ({CHANNELS_LAST: channels_last} if channels_last else {})
    model = schema.ModelT(
        version=SCHEMA_VERSION,
        description="qconvert",
        subgraphs=[writer.subgraph(each) for each in writer.graphs],
        signatureDefs=[schema.SignatureDefT(inputs=ports[0], outputs=ports[1], signatureKey=SIGNATURE)],
        metadata=[schema.MetadataT(name, writer.buffer(json.dumps(entry).encode())) for name, entry in entries.items()],
    )
    model.buffers, model.operatorCodes = writer.buffers, [writer.operator_code(code) for code in writer.codes]
    if sum(len(each.data) for each in writer.buffers[1:]) > LARGEST_WEIGHTS:
        raise Unsupported("its weights exceed the 2 GB of a .tflite", "Export it as .onnx, or its parts with --module.")
    return serialized(model)


class _Writer:
    def __init__(self, graph: LiteGraph) -> None:
        self.graphs = list(subgraphs(graph))
        self.operators = [operator for each in self.graphs for operator in each.operators]
        self.codes = sorted({operator.code for operator in self.operators})
        self.buffers = [schema.BufferT()]  # the first is that of every tensor without data
        self._buffers: dict[bytes, int] = {}

    def buffer(self, data: bytes) -> int:
        """Returns the index of a buffer with this data. Equal constants share one buffer."""
        index = self._buffers.setdefault(hashlib.sha256(data).digest(), len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        return index

    def operator_code(self, code: str) -> Any:
        number = getattr(schema.BuiltinOperator, code)
        small = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        version = max(version_of(operator) for operator in self.operators if operator.code == code)
        return schema.OperatorCodeT(deprecatedBuiltinCode=small, builtinCode=number, version=version)

    def subgraph(self, graph: LiteGraph) -> Any:
        places: dict[Tensor | None, int] = {tensor: index for index, tensor in enumerate(tensors_of(graph))}
        return schema.SubGraphT(
            name=f"loop_{self.graphs.index(graph)}" if self.graphs.index(graph) else "main",
            tensors=[self._tensor(tensor, index) for tensor, index in places.items() if tensor],
            inputs=[places[tensor] for tensor in graph.inputs],
            outputs=[places[tensor] for tensor in graph.outputs],
            operators=[self._operator(operator, places) for operator in graph.operators],
        )

    def _tensor(self, tensor: Tensor, index: int) -> Any:
        (dtype, scale, zero_point, axis), data = tensor.as_written, tensor.data
        is_quantized = (dtype in BYTES and not tensor.is_plain) or isinstance(scale, np.ndarray)
        if data is not None and dtype != tensor.element.dtype:
            data = data ^ 128
        written = schema.TensorT(shape=list(tensor.shape), name=tensor.name or f"t{index}", hasRank=True)
        written.type = getattr(schema.TensorType, str(dtype).removeprefix("torch.").upper())
        if data is not None:
            written.buffer = self.buffer(data.numpy().tobytes())
        if is_quantized:
            scales = np.ravel(scale).astype(np.float32)
            written.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=np.resize(zero_point, len(scales)).astype(np.int64), quantizedDimension=axis
            )
        return written

    def _operator(self, operator: BuiltinOperator, places: dict[Tensor | None, int]) -> Any:
        written = schema.OperatorT(
            opcodeIndex=self.codes.index(operator.code),
            inputs=[places.get(tensor, -1) for tensor in operator.inputs],
            outputs=[places[tensor] for tensor in operator.outputs],
        )
        if operator.options:
            kind = OPTIONS.get(operator.code, operator.code.title().replace("_", "")) + "Options"
            options = {name: self._option(name, value) for name, value in operator.options.items()}
            written.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            written.builtinOptions = getattr(schema, f"{kind}T")(**options)
        return written

    def _option(self, name: str, value: Any) -> Any:
        if isinstance(value, LiteGraph):
            return self.graphs.index(value)
        return getattr(ENUMS[name], value) if name in ENUMS else value
