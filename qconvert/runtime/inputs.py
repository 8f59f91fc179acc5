"""From a file of tensors to a method's arguments."""

import ast
import warnings
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.errors import BadInput, QconvertWarning, printable
from qconvert.formats.tensor_files import read_values
from qconvert.script.annotations import parts
from qconvert.script.values import map_leaves

# A method's parameters, each with its annotation if it has one.
Parameters = dict[str, ast.expr | None]


def read_inputs(path: Path) -> dict[str, Any]:
    """The values of an input file. NumPy's default float64 becomes the float32 that models take."""
    return {name: map_leaves(lambda leaf: _tidied(leaf, path), value) for name, value in read_values(path).items()}


def seeded_inputs(shapes: Sequence[tuple[tuple[int, ...], str]]) -> dict[str, Any]:
    """Floats are normal. Other types are 0 or 1, which suit any table of tokens and any mask."""
    random = np.random.default_rng(0)
    return {
        f"#{index}": np.asarray(random.normal(size=shape) if "float" in dtype else random.random(shape) < 0.8, dtype)
        for index, (shape, dtype) in enumerate(shapes)
    }


def bind(values: dict[str, Any], parameters: Parameters) -> tuple[list[Any], dict[str, Any]]:
    """By name if every name is a parameter's, and else in order. A flat run of tensors fills a tuple or a list."""
    if values.keys() <= parameters.keys():
        return [], values
    known = [name for name in values if name in parameters]
    if any(name != parameter for name, parameter in zip(values, parameters, strict=False) if name in known):
        raise BadInput(
            f"the inputs are named {', '.join(values)}, and the model takes {', '.join(parameters)}",
            "Name every input as the model does, or none.",
        )
    pending = deque(values.values())
    args = [_take(pending, annotation) for annotation in parameters.values() if pending]
    return [*args, *pending], {}


def _take(pending: deque[Any], annotation: ast.expr | None) -> Any:
    kind, items = parts(annotation)
    if kind == "Optional":
        return _take(pending, items[0])
    if isinstance(pending[0], list | tuple | dict) or kind not in ("Tuple", "List"):
        return pending.popleft()
    if kind == "Tuple":
        return tuple(_take(pending, item) for item in items if pending)
    if parts(items[0])[0] != "Tensor":
        return pending.popleft().tolist()
    return [pending.popleft() for _ in range(len(pending))]


def _tidied(value: Any, path: Path) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    if np.isnan(value).any():
        message = f"{printable(str(path))} holds NaN, which quantizes to an arbitrary integer."
        warnings.warn(message, QconvertWarning, stacklevel=1)
    with np.errstate(over="ignore"):
        return value.astype(np.float32) if value.dtype == np.float64 and value.ndim else value
