"""Runs a .tflite file in LiteRT. The package is imported only when a file is opened."""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.errors import BadFile, BadInput
from qconvert.export.encodings import PLAIN, Encoding, declared
from qconvert.export.runner import ExportedFile, Port, require, thread_count
from qconvert.messages import quietly
from qconvert.model.arrays import Array

# The file's metadata of this name is JSON. For each layer's output it gives the index of a tensor, torch's shape, and
# the order in which the tensor holds those axes.
LAYER_OUTPUTS = "qconvert.layer_outputs"
CHANNELS_LAST = "qconvert.channels_last"  # and this lists the inputs and outputs that are NHWC
ALIGNMENT = 16  # of each buffer, as the schema demands
EXPORT_AGAIN = "Export the model again."


def require_litert() -> None:
    require("ai_edge_litert", "litert", ".tflite")


class LiteRtFile(ExportedFile):
    runtime = "LiteRT"

    def __init__(self, path: Path) -> None:
        require_litert()
        self._content = path.read_bytes()
        self._interpreter = _interpreter(self._content)
        with _reading():
            inputs, outputs = self._interpreter.get_input_details(), self._interpreter.get_output_details()
            self.inputs = [
                Port(each["name"], np.dtype(each["dtype"]).name, tuple(each["shape"].tolist())) for each in inputs
            ]
            self.outputs = [each["name"] for each in outputs]
            images = _metadata(self._content, CHANNELS_LAST) or ()
            encodings = {each["name"]: _encoding(each, images) for each in (*inputs, *outputs)}
        self.encodings = {name: each for name, each in encodings.items() if each != PLAIN}
        self._input_indices, self._output_ports = [each["index"] for each in inputs], outputs
        self._with_layers: tuple[Any, dict[str, Any]] | None = None

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self._interpreter, inputs)

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        """Runs a copy of the file in which each layer's output is an output of the graph too."""
        self._with_layers = self._with_layers or _with_layer_outputs(self._content)
        if self._with_layers is None:
            return None
        interpreter, layers = self._with_layers
        outputs = self._run(interpreter, inputs)
        with _reading():
            qparams = {each["index"]: each["quantization"] for each in interpreter.get_output_details()}
            return outputs, {name: _real(interpreter, qparams, **layer) for name, layer in layers.items()}

    def _run(self, interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
        if len(inputs) != len(self.inputs):
            raise BadInput(f"it takes {len(self.inputs)} inputs, but is given {len(inputs)}")
        for port, x in zip(self.inputs, inputs, strict=True):
            if np.shape(x) != port.shape:
                raise BadInput(f"its input {port.name} has the fixed shape {port.shape}, but is given {np.shape(x)}")
        try:
            for index, port, x in zip(self._input_indices, self.inputs, inputs, strict=True):
                interpreter.set_tensor(index, np.asarray(x, port.dtype, order="C"))
            interpreter.invoke()
            return [_output(interpreter, port) for port in self._output_ports]
        except (RuntimeError, ValueError) as error:
            raise BadInput(f"LiteRT cannot run it on this input ({_message(error)})") from error


def serialized(model: Any) -> bytes:
    """The bytes of a `ModelT`, whose own `Pack` does not align the buffers."""
    import flatbuffers

    class Aligning(flatbuffers.Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, x: Array) -> int:
            if x.dtype == np.uint8:
                self.Prep(ALIGNMENT, x.size)
            return super().CreateNumpyVector(x)

    builder = Aligning(sum(len(each.data) for each in model.buffers if each.data is not None) + 2**20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _interpreter(content: bytes) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    with _reading(), quietly():  # LiteRT logs from C++, and has no setting to stop that
        if content[4:8] != b"TFL3":
            raise ValueError("it is not a .tflite file")
        interpreter = Interpreter(model_content=content, num_threads=thread_count())
        interpreter.allocate_tensors()
    return interpreter


def _metadata(content: bytes, name: str) -> Any:
    from ai_edge_litert.schema_py_generated import Model

    model = Model.GetRootAs(content)
    entries = {each.Name(): each.Buffer() for each in map(model.Metadata, range(model.MetadataLength()))}
    return json.loads(bytes(model.Buffers(entries[name.encode()]).DataAsNumpy())) if name.encode() in entries else None


def _encoding(port: dict[str, Any], images: Container[str]) -> Encoding:
    name, dtype, (scale, zero_point) = port["name"], np.dtype(port["dtype"]).name, port["quantization"]
    integers = declared(name, dtype, scale, zero_point) if scale and dtype in ("int8", "uint8") else PLAIN
    return integers._replace(is_channels_last=name in images and len(port["shape"]) == 4)


def _with_layer_outputs(content: bytes) -> tuple[Any, dict[str, Any]] | None:
    from ai_edge_litert.schema_py_generated import ModelT

    with _reading():
        if not (layers := _metadata(content, LAYER_OUTPUTS)):
            return None
        model = ModelT.InitFromPackedBuf(content, 0)
        graph, added = model.subgraphs[0], [layer["tensor"] for layer in layers.values()]
        graph.outputs = list(dict.fromkeys([*graph.outputs.tolist(), *added]))
        return _interpreter(serialized(model)), layers


def _output(interpreter: Any, port: dict[str, Any]) -> Array:
    """LiteRT refuses to return an empty tensor."""
    is_empty = 0 in port["shape_signature"]
    return np.empty(port["shape"], port["dtype"]) if is_empty else np.asarray(interpreter.get_tensor(port["index"]))


def _real(interpreter: Any, qparams: dict[int, Any], tensor: int, shape: list[int], order: list[int]) -> Array:
    values, (scale, zero_point) = interpreter.get_tensor(tensor), qparams[tensor]
    values = np.reshape(values, [shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    return (values.astype(np.float32) - zero_point) * np.float32(scale) if scale else values


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadFile:
        raise
    except Exception as error:  # damage shows as almost any error, in LiteRT and in the schema's reader
        raise BadFile(f"LiteRT cannot open it ({_message(error)})", EXPORT_AGAIN) from error


def _message(error: Exception) -> str:
    """LiteRT names the operator at the end of its message."""
    return " ".join(str(error).split())[-300:] or type(error).__name__
