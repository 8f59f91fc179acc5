"""Reads or generates a model's inputs, and matches them to a method's parameters."""

import ast
from collections import deque
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.errors import BadInput, about, summary
from qconvert.formats.tensor_files import are_numbered, is_unnamed, read_values
from qconvert.messages import warn
from qconvert.model.arrays import named_dtype
from qconvert.script.annotations import parts
from qconvert.script.values import map_leaves

# A method's parameters, each with its annotation if it has one.
Parameters = dict[str, ast.expr | None]
SIMILAR_NAMES = 0.7  # from this difflib ratio up, an input's name counts as a misspelled parameter


def read_inputs(path: Path) -> dict[str, Any]:
    """Reads an input file. NumPy's default float64 becomes float32, and an array of text becomes Python strings."""
    return {name: map_leaves(lambda leaf: narrowed(leaf, path), value) for name, value in read_values(path).items()}


def seeded_inputs(shapes: Sequence[tuple[tuple[int, ...], str]]) -> dict[str, Any]:
    """Floats are drawn from a normal distribution. Other dtypes get 0 or 1, which are valid token ids and masks."""
    random, values = np.random.default_rng(0), {}
    for index, (shape, dtype) in enumerate(shapes):
        try:
            drawn = random.normal(size=shape) if "float" in dtype else random.random(shape) < 0.8
        except (MemoryError, OverflowError, ValueError) as error:
            cause = f"an input of shape {'x'.join(map(str, shape))} cannot be made ({summary(error)})"
            raise BadInput(cause, "Give a smaller --shape.") from error
        values[f"arr_{index}"] = np.asarray(drawn, named_dtype(dtype))
    return values


def bind(values: dict[str, Any], parameters: Parameters) -> tuple[list[Any], dict[str, Any]]:
    """A method's positional and keyword arguments. Consecutive tensors fill a tuple or list parameter.

    Values are passed by name if every name is a parameter's or NumPy's default (`arr_0`), and otherwise by position,
    if their names show an order. The other names fill a dict parameter.
    """
    values = _with_dicts(values, parameters)
    is_by_name = all(name in parameters or is_unnamed(name) for name in values)
    kwargs = {name: value for name, value in values.items() if is_by_name and name in parameters}
    names = [name for name in values if name not in kwargs]
    pending, args, targets = deque(values[name] for name in names), [], list[str]()
    for parameter, annotation in parameters.items():
        if pending:
            args.append(_take(pending, annotation))
            targets += [parameter] * (len(names) - len(pending) - len(targets))
    if twice := kwargs.keys() & targets:
        raise BadInput(f"{min(twice)} is given both by name and by position", "Name every input, or none.")
    _check_names(dict(zip(names, targets, strict=False)), parameters)
    return [*args, *pending], kwargs


def _with_dicts(values: dict[str, Any], parameters: Parameters) -> dict[str, Any]:
    """Gathers the inputs that name no parameter into a dict parameter. A name such as `batch.mask` says which one."""
    unfilled = [name for name, annotation in parameters.items() if _is_dict(annotation) and name not in values]
    strays = [name for name in values if not (name in parameters or is_unnamed(name))]
    if not unfilled or any(isinstance(values[name], dict) for name in values if name not in parameters):
        return values
    filled = {name: value for name, value in values.items() if name not in strays}
    for name in strays:
        owner, _, key = name.partition(".")
        if not (key and owner in unfilled):
            if len(unfilled) > 1:
                cause = f"the input {name} could belong to any of the dicts {', '.join(unfilled)}"
                raise BadInput(cause, f"Name it as in {unfilled[0]}.{name}.")
            owner, key = unfilled[0], name
        filled.setdefault(owner, {})[key] = values[name]
    return filled


def _is_dict(annotation: ast.expr | None) -> bool:
    kind, items = parts(annotation)
    return kind == "Dict" and (not items or parts(items[0])[0] == "str")


def _check_names(targets: dict[str, str], parameters: Parameters) -> None:
    """`targets` maps each input to the parameter that it would fill. Raises unless the names confirm that order."""
    folded, unexplained = {parameter.casefold(): parameter for parameter in parameters}, []
    for name, target in targets.items():
        if name == target or is_unnamed(name):
            continue
        closest = [folded[match] for match in get_close_matches(name.casefold(), folded, 1, SIMILAR_NAMES)]
        if name in parameters or closest not in ([], [target]):
            raise BadInput(
                f"the input {name} would be passed as {target}, and the model takes {', '.join(parameters)}",
                "Name every input exactly as the model does, or none.",
            )
        unexplained += [] if closest else [name]
    is_only_one_left = len(unexplained) == 1 and not any(map(is_unnamed, targets))
    if is_only_one_left and (len(targets) == len(parameters) or unexplained == list(targets)[:1]):
        return
    if unexplained and len(targets) > 1 and not are_numbered(list(targets)):
        raise BadInput(
            f"nothing says in which order to pass {', '.join(targets)}: the model takes {', '.join(parameters)}",
            "Name every input exactly as the model does, or number them in order: arr_0, arr_1.",
        )


def _take(pending: deque[Any], annotation: ast.expr | None) -> Any:
    kind, items = parts(annotation)
    if kind == "Optional":
        return _take(pending, items[0])
    if isinstance(pending[0], list | tuple | dict) or kind not in ("Tuple", "List"):
        return pending.popleft()
    if kind == "Tuple":
        return tuple(_take(pending, item) for item in items if pending)
    if parts(items[0])[0] != "Tensor":
        return value.tolist() if isinstance(value := pending.popleft(), np.ndarray) else value
    return [pending.popleft() for _ in range(len(pending))]


def narrowed(value: Any, path: Path) -> Any:
    """Converts a float64 array to float32, and an array of text to strings. Warns of NaN."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.tolist()
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    if np.isnan(value).any():
        warn("", f"{path} holds NaN, which quantizes to an arbitrary integer.")
    if value.dtype.itemsize <= 4:
        return value
    with np.errstate(over="ignore"):
        narrow = value.astype(np.float32 if value.ndim else np.float64)  # a 0-d array may be a Python float
    if (np.isinf(narrow) & np.isfinite(value)).any():
        with about(file=path):
            raise BadInput(f"it holds a number that is too large for {narrow.dtype}", "Check how the input was made.")
    return narrow
