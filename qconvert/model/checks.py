"""Checks a value from a file against a type annotation, before a reader takes the value apart."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from qconvert.errors import BadFile, summary

_signature = cache(inspect.signature)


def fits(value: Any, kind: Any) -> bool:
    """`isinstance` for annotations such as `tuple[str, list[int] | None]`.

    A bool is not an `int`. Lists and tuples are interchangeable, since torch releases differ in which they save.
    """
    if kind is Any:
        return True
    if type(kind) is type:
        return type(value) is int if kind is int else isinstance(value, kind)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        return any(fits(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(all(map(fits, pair, parts)) for pair in value.items())
    if origin is tuple:
        return isinstance(value, list | tuple) and len(value) == len(parts) and all(map(fits, value, parts))
    if origin in (list, Sequence):
        return isinstance(value, list | tuple) and all(fits(item, parts[0]) for item in value)
    return isinstance(value, np.ndarray if kind == NDArray[Any] else kind)


def checked(value: Any, kind: Any, what: str) -> Any:
    """Return the value if it has the type `kind`. Otherwise raise BadFile, calling the value `what`."""
    if not fits(value, kind):
        raise BadFile(f"it is damaged: {what} has the wrong type or length")
    return value


def entry(entries: dict[str, Any], key: str, kind: Any = Any) -> Any:
    """Return `entries[key]` if it exists and has the type `kind`. Otherwise raise BadFile."""
    if key not in entries:
        raise BadFile(f"it is damaged: the entry {key!r} is missing")
    return checked(entries[key], kind, f"the entry {key!r}")


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return checked(json.loads(text), dict, what)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"it is truncated or damaged: {what} is not JSON ({summary(error)})") from error


def checked_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> Any:
    """Call a function with arguments from a file, after checking them against its signature and annotations."""
    signature = _signature(function)
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise BadFile(f"it is damaged: {what} has the wrong arguments ({error})") from error
    for name, value in arguments.items():
        if (kind := signature.parameters[name].annotation) is not signature.empty:
            checked(value, kind, f"the argument {name} of {what}")
    return function(*args, **kwargs)
