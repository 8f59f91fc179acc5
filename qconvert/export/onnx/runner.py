"""Runs an ONNX file in onnxruntime."""

import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper

from qconvert.errors import BadFile, BadInput, summary
from qconvert.export.encodings import from_metadata
from qconvert.export.names import is_layer_output
from qconvert.export.runner import ExportedFile, Port, thread_count
from qconvert.model.arrays import Array

KEEP_QPARAMS = ("Reshape", "Clip", "Max", "Transpose", "Identity")  # may follow a layer's QuantizeLinear


class OnnxFile(ExportedFile):
    runtime = "onnxruntime"
    settings: ClassVar[dict[str, str]] = {}  # config entries for the session

    def __init__(self, path: Path) -> None:
        self.path, self._session = path, _session(path, self.settings)
        self.inputs = [
            Port(each.name, _dtype(each.type), tuple(size if isinstance(size, int) else None for size in each.shape))
            for each in self._session.get_inputs()
        ]
        self.outputs = [each.name for each in self._session.get_outputs()]
        self.encodings = from_metadata(self._session)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self._session, inputs)

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        """Runs a copy of the file in which each layer's output is an output of the graph too."""
        if self._with_layers is None:
            return None
        session, outputs, marked, shown = self._with_layers
        results = self._run(session, inputs)
        found = dict(zip(outputs, results, strict=True))
        arrays = {value: found[out] if out is value else np.moveaxis(found[out], -1, 1) for value, out in shown.items()}
        return results[: len(self.outputs)], {name: _real(value, arrays[value]) for value, name in marked.items()}

    @cached_property
    def _with_layers(self) -> tuple[Any, list[ir.Value], dict[ir.Value, str], dict[ir.Value, ir.Value]] | None:
        """That copy's session and outputs, and each layer's name and output. It takes seconds to make."""
        model = ir.load(self.path, format="protobuf")
        # A layer's output that is one of the graph's has the layer's name as its doc string.
        names = {value: value.doc_string or value.name for node in model.graph for value in node.outputs}
        marked = {value: name for value, name in names.items() if name and is_layer_output(name)}
        if not marked:
            return None
        shown = {value: _exposed(model.graph, value) for value in marked}
        weakref.finalize(self, (folder := tempfile.TemporaryDirectory()).cleanup)
        ir.save(model, copy := Path(folder.name, "model.onnx"), external_data="weights")
        return _session(copy, self.settings), list(model.graph.outputs), marked, shown

    def _run(self, session: Any, inputs: Sequence[Array]) -> list[Array]:
        feeds = {port.name: np.asarray(x, port.dtype, order="C") for port, x in zip(self.inputs, inputs, strict=True)}
        try:
            return session.run(None, feeds)
        except Exception as error:  # onnxruntime's errors have no common base
            raise BadInput(f"onnxruntime cannot run it on this input ({summary(error)})") from error


def _session(path: Path, settings: dict[str, str]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, thread_count()
    # Its threads would otherwise keep spinning after a call, while `bench` times the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base
        raise BadFile(f"onnxruntime cannot open it ({summary(error)})", "Export the model again.") from error


def _dtype(declared: str) -> str:
    """NumPy's name for a type of onnxruntime's, such as `tensor(float)`."""
    if not declared.startswith("tensor("):
        raise BadInput(f"it takes a {declared}, and qconvert gives only tensors", "Export it with tensors as inputs.")
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(declared[len("tensor(") : -1].upper())).name


def _exposed(graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Adds the value to the graph's outputs. An image is output channels last, as onnxruntime computes it.

    Otherwise onnxruntime would move the float operators around it to another layout, where they round differently.
    """
    if value.is_graph_output():
        return value
    if value.shape is not None and (rank := len(value.shape)) > 2:
        graph.append(node := ir.node("Transpose", [value], {"perm": [0, *range(2, rank), 1]}))
        value, node.outputs[0].name = node.outputs[0], f"{value.name}.channels_last"
    graph.outputs.append(value)
    return value


def _real(value: ir.Value, array: Array) -> Array:
    """Dequantizes the array with the file's own scale and zero point, which for TensorRT differ from the model's."""
    node = value.producer()
    while node and node.op_type in KEEP_QPARAMS and node.inputs[0]:
        node = node.inputs[0].producer()
    if not node or node.op_type != "QuantizeLinear":
        return array
    qparams = [each.const_value.numpy() for each in node.inputs[1:] if each and each.const_value is not None]
    if len(qparams) != 2 or (qparams[0] == 1 and all(user.op_type != "DequantizeLinear" for user in value.consumers())):
        return array  # an exact file uses QuantizeLinear only to round
    return (array.astype(np.float32) - qparams[1]) * qparams[0]
