"""How a file's inputs and outputs hold the model's tensors, after `--io` or `--channels-last`. It needs no torch."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qconvert.errors import BadFile, BadInput, QconvertWarning, printable
from qconvert.export.runner import ExportedFile, Port
from qconvert.model.arrays import Array

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)  # each permutes the other layout into its own


class Encoding(NamedTuple):
    """With a `dtype`, the file's integers stand for `(integer - zero_point) * scale`."""

    dtype: str | None = None
    scale: float = 1.0
    zero_point: int = 0
    is_channels_last: bool = False

    def encoded(self, values: Array) -> Array:
        if self.dtype:
            limits, inverse = np.iinfo(self.dtype), np.float32(1) / np.float32(self.scale)
            # Torch's fused multiply-add, as for quint8, so that a value near a tie goes the same way.
            steps = np.asarray(values, np.float64) * inverse + (self.zero_point - limits.min)
            values = np.asarray(np.rint(np.nan_to_num(steps).clip(0, 255).astype(np.float32)) + limits.min, self.dtype)
        return np.ascontiguousarray(values.transpose(NHWC)) if self.is_channels_last else values

    def decoded(self, values: Array) -> Array:
        if self.dtype:
            values = np.asarray((values.astype(np.float32) - self.zero_point) * np.float32(self.scale))
        return values.transpose(NCHW) if self.is_channels_last else values

    def describe(self) -> str:
        integers = f"{self.dtype}, scale {self.scale:.9g}, zero point {self.zero_point}"
        return ", ".join([integers] * bool(self.dtype) + ["NHWC"] * self.is_channels_last)


PLAIN = Encoding()


def as_metadata(encodings: Mapping[str, Encoding]) -> dict[str, str]:
    """The entries for an ONNX file, whose types have no scales."""
    return {
        f"{name}.{key}": repr(number)
        for name, each in encodings.items()
        for key, number in (("scale", each.scale), ("zero_point", each.zero_point))
    }


def from_metadata(session: Any) -> dict[str, Encoding]:
    """Reads those entries from a session of onnxruntime. Bytes that are not quantized have none."""
    metadata, found = session.get_modelmeta().custom_metadata_map, {}
    for port in (*session.get_inputs(), *session.get_outputs()):
        if port.type in ("tensor(int8)", "tensor(uint8)") and f"{port.name}.scale" in metadata:
            try:
                qparams = float(metadata[f"{port.name}.scale"]), int(metadata[f"{port.name}.zero_point"])
            except (KeyError, ValueError):
                qparams = 0, 0
            found[port.name] = declared(port.name, port.type[len("tensor(") : -1], *qparams)
    return found


def declared(name: str, dtype: str, scale: float, zero_point: int) -> Encoding:
    """The encoding of an input or an output, from the numbers in a file."""
    limits, floats = np.iinfo(dtype), np.finfo(np.float32)
    if not (float(floats.tiny) <= scale <= float(floats.max) and limits.min <= zero_point <= limits.max):
        raise BadFile(f"it gives {name} no valid scale and zero point", "Export the model again.")
    return Encoding(dtype, scale, zero_point)


class DecodedFile(ExportedFile):
    """A file that is made to take and give the model's own tensors, by the encodings that it declares."""

    def __init__(self, file: ExportedFile) -> None:
        self.file, self.outputs = file, file.outputs
        self.runtime = f"{file.runtime}, converted at its ends from and to the model's own tensors"
        self._inputs = [file.encodings.get(port.name, PLAIN) for port in file.inputs]
        self._outputs = [file.encodings.get(name, PLAIN) for name in file.outputs]
        self.inputs = [
            Port(name, "float32" if each.dtype else dtype, permuted(shape, NCHW) if each.is_channels_last else shape)
            for (name, dtype, shape), each in zip(file.inputs, self._inputs, strict=True)
        ]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.decoded(self.file.run(self.encoded(inputs)))

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        shown = self.file.run_layers(self.encoded(inputs))
        return shown and (self.decoded(shown[0]), shown[1])

    def encoded(self, inputs: Sequence[Array]) -> list[Array]:
        return [each.encoded(x) for each, x in zip(self._inputs, inputs, strict=True)]

    def decoded(self, outputs: Sequence[Array]) -> list[Array]:
        return [each.decoded(x) for each, x in zip(self._outputs, outputs, strict=True)]

    def in_model_form(self, place: int, given: Array) -> Array:
        """A user may give an input as the model takes it or as the file does. Its dtype tells which, or its shape."""
        encoding, (name, dtype, shape) = self._inputs[place], self.file.inputs[place]
        if encoding.dtype and given.dtype.kind != "f":
            if given.dtype != dtype or (encoding.is_channels_last and given.shape != shape):
                own = f"{dtype} of the shape {shape}" if encoding.is_channels_last else dtype
                raise BadInput(
                    f"its input {name} takes {own}, and is given {given.dtype} of the shape {given.shape}",
                    "Give that, or the floats that the model takes.",
                )
            return encoding.decoded(given)
        if not (encoding.is_channels_last and given.shape == shape):
            return given
        if shape != self.inputs[place].shape:
            return given.transpose(NCHW)
        message = f"the shape of {name} does not tell NCHW from NHWC. It is read as NCHW, as the model takes it."
        warnings.warn(printable(message), QconvertWarning, stacklevel=1)
        return given


def as_model(file: ExportedFile) -> ExportedFile:
    return DecodedFile(file) if file.encodings else file


def in_model_form(file: ExportedFile, inputs: Mapping[int, Array]) -> dict[int, Array]:
    """`inputs` are by their places. A place that the file lacks is left for the caller to refuse."""
    return {
        place: file.in_model_form(place, x) if isinstance(file, DecodedFile) and place < len(file.inputs) else x
        for place, x in inputs.items()
    }


def permuted(shape: Sequence[int | None], order: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(shape[axis] for axis in order)
