"""A model's outputs with their names, and how two lists of outputs are paired."""

import re
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from qconvert.model import QuantizedArray
from qconvert.model.arrays import Array
from qconvert.script.values import named_leaves
from qconvert.tensors import output_arrays


class Output(NamedTuple):
    name: str  # the keys, fields and indices that lead to it, as in `state_0`
    values: Array


class NameMismatch(Exception):
    """Two lists of outputs have similar names that are not the same."""


def named_outputs(result: object) -> list[Output]:
    """Dequantized copies of the tensors, numbers and strings in a call's result, or in a file's values."""
    found = []
    for path, leaf in named_leaves("output", result):
        # Drop the prefixes that NumPy and `export` add, and replace punctuation with `_` as `export` does.
        name = re.sub(r"^((output|arr)(_|$))+", "", re.sub(r"\W", "_", path))
        leaf = leaf.dequantize() if isinstance(leaf, QuantizedArray) else leaf
        arrays = [leaf] if isinstance(leaf, np.ndarray) else output_arrays(leaf)
        found += [Output(name, array.copy()) for array in arrays]
    return found


def has_names(outputs: list[Output]) -> bool:
    return any(not re.fullmatch(r"[\d_]*", each.name) for each in outputs)


def by_name(ours: list[Output], theirs: list[Output]) -> list[Output] | None:
    """`theirs` in the order of `ours`, or None if the names do not say how to pair them."""
    our_names, their_names = ([each.name for each in outputs] for outputs in (ours, theirs))
    if our_names == their_names:
        return theirs
    if sorted(our_names) == sorted(set(their_names)) == sorted(their_names):
        return sorted(theirs, key=lambda each: our_names.index(each.name))
    is_ambiguous = has_names(ours) and has_names(theirs) and max(len(ours), len(theirs)) > 1
    lowered = [name.lower() for name in our_names]
    if is_ambiguous and any(get_close_matches(name.lower(), lowered) for name in their_names):
        raise NameMismatch(
            f"its outputs are named {names_of(theirs)}, and the model's {names_of(ours)}. Name them as the model does"
        )
    return None


def names_of(outputs: list[Output]) -> str:
    return ", ".join(each.name or "output" for each in outputs)
