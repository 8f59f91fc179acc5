"""Opens a user's exported file, and matches arguments to its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from qconvert.errors import BadInput, about
from qconvert.export.encodings import as_model, in_model_form
from qconvert.export.first_call import cache_ports, with_first_call
from qconvert.export.names import identifier
from qconvert.export.runner import ExportedFile, Port
from qconvert.export.runners import RUNTIMES
from qconvert.formats.containers.files import reading
from qconvert.formats.inputs import bind
from qconvert.formats.tensor_files import is_unnamed, read_values
from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array, named_dtype
from qconvert.script.values import named_leaves


@dataclass(frozen=True)
class FileCall:
    """An exported file, with an array for each of its inputs."""

    path: Path
    file: ExportedFile
    inputs: list[Array]
    state_count: int  # how many of the last inputs came from NAME.state.npz; as many outputs are new state

    def outputs(self) -> list[Array]:
        with about(file=self.path):
            return self.file.run(self.inputs)

    def with_inputs(self, arrays: Sequence[Array]) -> "FileCall":
        return _completed(self.path, self.file, dict(enumerate(arrays)))

    def without_state(self, outputs: Sequence[Any]) -> list[Any]:
        return list(outputs[: len(outputs) - self.state_count])


def state_path(path: Path) -> Path:
    return path.with_suffix(".state.npz")


def open_exported(path: Path) -> ExportedFile:
    with reading(path):
        return as_model(resolve_name(RUNTIMES[path.suffix.lower()])(path))


def call_in_order(path: Path, arrays: Sequence[Array]) -> FileCall:
    """Opens the file for arrays that its model has already accepted. They are cast to the file's dtypes."""
    file = open_exported(path)
    with about(file=path):
        return _completed(path, file, dict(enumerate(arrays)))


def declared_shapes(path: Path) -> list[tuple[tuple[int, ...], str]]:
    """The shape and dtype of each input but the state, with one sample. Empty if any other size is open."""
    ports = open_exported(path).inputs
    with about(file=path):
        own = ports[: len(ports) - len(first_state(state_path(path), ports))] if state_path(path).exists() else ports
    if any(None in port.shape[1:] for port in own):
        return []
    return [(tuple(1 if size is None else size for size in port.shape), port.dtype) for port in own]


def call_with(path: Path, values: dict[str, Any], file: ExportedFile | None = None) -> FileCall:
    """Matches the values of an input file to the export's inputs, by name or in order, as for a model."""
    file = file or open_exported(path)
    names = [port.name for port in file.inputs]
    with about(file=path):
        arrays = with_first_call(_flattened(values, names), file.inputs)
        if not _has_names(file.inputs) and arrays.keys().isdisjoint(names):
            names = [f"#{index + 1}" for index in range(len(names))]  # so input_ids is not read as a typo for input_1
        args, kwargs = bind(arrays, dict.fromkeys(names))
        given = dict(enumerate(args)) | {names.index(name): value for name, value in kwargs.items()}
        call = _completed(path, file, given := in_model_form(file, given))
        for index, array in given.items():
            _check_dtype(file.inputs[index], array)
    return call


def _has_names(ports: list[Port]) -> bool:
    """A runtime numbers the inputs of a format that keeps no names."""
    return any(port.name != f"input_{index}" for index, port in enumerate(ports))


def _flattened(values: dict[str, Any], names: list[str]) -> dict[str, Array]:
    """One array for each tensor, named as `export` names an input."""
    found: dict[str, Array] = {}
    for outer, value in values.items():
        for name, leaf in named_leaves(outer, value):
            if leaf is None:
                continue
            if not isinstance(leaf, QuantizedArray | np.ndarray | int | float | complex):
                raise BadInput(f"the input {name} is a {type(leaf).__name__}", "An export takes only tensors.")
            name = f"arr_{len(found)}" if is_unnamed(outer) else identifier(name) if identifier(name) in names else name
            if name in found:
                raise BadInput(f"the input {name} is given twice", "Name every input differently, or none.")
            found[name] = leaf.dequantize() if isinstance(leaf, QuantizedArray) else np.asarray(leaf)
    return found


def _completed(path: Path, file: ExportedFile, given: dict[int, Array]) -> FileCall:
    """`given` maps positions to arrays. If it has only the model's own inputs, the initial state is appended."""
    ports, state = file.inputs, list[Array]()
    if len(given) < len(ports) and state_path(path).exists():
        state = first_state(state_path(path), ports)
    own = len(ports) - len(state)
    state = list(in_model_form(file, dict(enumerate(state, own))).values())
    if sorted(given) != list(range(own)):
        names = [port.name for port in ports]
        remedy = f"Give {', '.join(names[:own]) or 'none'}"
        if cache_ports(ports):
            remedy = "It is a decoder with a cache. Name each input as it does, and give a model --method decode."
        elif state:
            remedy += f", and either all or none of the state {', '.join(names[own:])}."
        elif given and len(given) < own:
            remedy += f". If the last are state, put {state_path(path).name} from the same export beside it."
        else:
            remedy += "."
        raise BadInput(f"it takes {own} input{'s' * (own != 1)}, and is given {len(given)}", remedy)
    inputs = [*(given[index] for index in range(own)), *state]
    for port, array in zip(ports, inputs, strict=True):
        _check_shape(port, array)
    return FileCall(path, file, inputs, len(state))


def first_state(path: Path, ports: list[Port]) -> list[Array]:
    """Reads the initial state from `path`. Raises unless its arrays fit the last of these inputs."""
    state = read_values(path)
    last = [port.name for port in ports[max(len(ports) - len(state), 0) :]]
    if not _has_names(ports) and len(state) == len(last):
        last = list(state)
    if sorted(state) != sorted(last) or not all(isinstance(each, np.ndarray) for each in state.values()):
        with about(file=path):
            raise BadInput(
                f"it holds {', '.join(state)}, which are not the last inputs of the export beside it",
                "Export the model again, or give every input.",
            )
    for port, name in zip(ports[len(ports) - len(last) :], last, strict=True):
        _check_shape(port, state[name])
    return [state[name] for name in last]


def _check_shape(port: Port, array: Array) -> None:
    pairs = zip(port.shape, array.shape, strict=False)
    if array.ndim != len(port.shape) or any(wanted not in (None, size) for wanted, size in pairs):
        raise BadInput(
            f"its input {port.name} takes {_shown(port.shape)}, and is given {_shown(array.shape)}",
            "Give an input of that shape, or export the model again with this one.",
        )


def _shown(shape: Sequence[int | None]) -> str:
    return " x ".join("any" if size is None else str(size) for size in shape) or "a number"


def _check_dtype(port: Port, array: Array) -> None:
    """Floats may change their width. Integers and flags may stand for each other if no value changes."""
    wanted = named_dtype(port.dtype)
    if wanted.kind in "biu" and array.dtype.kind in "biu":
        is_right = np.array_equal(array.astype(wanted), array)
    else:
        is_right = wanted.kind.replace("V", "f") == array.dtype.kind.replace("V", "f")  # V is bfloat16's
    if not is_right:
        raise BadInput(
            f"its input {port.name} takes {port.dtype}, and is given {array.dtype}",
            f"Save it as {port.dtype}, or add the type to --shape.",
        )
